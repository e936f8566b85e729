"""One rank of a launched job. It trains, and writes down what it saw."""

import json
import os
import runpy
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from h5prefetch import Dataset, Loader
from h5prefetch.client.endpoint import fetch_status
from h5prefetch.wire import addresses

folder = Path(sys.argv[1])
data = Dataset(folder / "part-*.h5", "x")
report = {}


def epoch(model, loader):
    seen = []
    for batch in loader:
        model(batch.float()).sum().backward()
        seen.append(batch[:, 0].tolist())
    assert len(seen) == len(loader)
    return seen


def plain_loops():
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
    orders = {"padded": (True, False), "trimmed": (True, True), "chunks": ("chunks", False)}
    for name, (shuffle, drop_last) in orders.items():
        loader = Loader(data, 32, shuffle, drop_last=drop_last, seed=0, shard=True, output="torch")
        report[name] = [epoch(model, loader) for _ in range(3)]
    status = fetch_status(addresses.private_socket(""))
    report["daemon"] = [status.pid, status.private, status.chunks_decoded]
    dist.barrier()


def agreeing():
    """Each loader's samples, or why it was refused."""
    rank, sampler = dist.get_rank(), torch.utils.data.RandomSampler
    own = torch.Generator().manual_seed(rank)
    cases = {
        "drawn seed": {"shuffle": True, "seed": None, "shard": True},
        "own seeds": {"shuffle": True, "seed": rank},
        "sampler": {"sampler": sampler(data), "shard": True},
        "sampler alone": {"sampler": sampler(data), "shard": (0, 1)},
        "own generator": {"sampler": sampler(data, generator=own), "shard": True},
        "one seed, no shard": {"shuffle": True, "seed": 3},
        "own seeds, shard": {"shuffle": True, "seed": rank, "shard": True},
        "one sampler, no shard": {"sampler": sampler(data)},
        "own samplers, shard": {"sampler": range(rank, 60), "shard": True},
    }
    for name, options in cases.items():
        torch.manual_seed(0 if name == "one sampler, no shard" else rank)
        try:
            report[name] = [n for batch in Loader(data, 8, **options) for n in batch[:, 0].tolist()]
        except ValueError as error:
            report[name] = str(error)
        dist.barrier()
    loader = Loader(data, 8, True, seed=0, shard=True)
    if rank == 0:
        next(iter(loader))
    try:
        report["a look on one rank"] = len([*loader, *loader])
    except ValueError as error:
        report["a look on one rank"] = str(error)
    dist.barrier()


def with_lightning():
    import lightning

    model = runpy.run_path(Path(__file__).with_name("test_lightning.py"))["Recorder"]()
    lightning.Trainer(
        accelerator="cpu", strategy="ddp", devices=2, max_epochs=3, barebones=True
    ).fit(model, Loader(data, 32, True, shard=True, output="torch"))
    report["lightning"] = [[row[0] for row in batch] for _, batch in model.seen]


dist.init_process_group("gloo")
plain_loops()
agreeing()
with_lightning()
(folder / f"{os.environ['RANK']}.json").write_text(json.dumps(report))
