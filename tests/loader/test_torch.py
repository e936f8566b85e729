"""Beside torch's own `DataLoader`, and inside it."""

import multiprocessing
import re
import runpy
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from daemons import write
from torch.utils import data as td

from h5prefetch import Dataset, Index, Loader

EXAMPLE = Path(__file__).parents[2] / "examples" / "images.py"
ROWS = range(100)
SAMPLERS = {
    "random": lambda: td.RandomSampler(ROWS),
    "own generator": lambda: td.RandomSampler(ROWS, generator=torch.Generator().manual_seed(1)),
    "replacement": lambda: td.RandomSampler(ROWS, True, 70),
    "subset": lambda: td.SubsetRandomSampler(range(5, 60)),
    "weighted": lambda: td.WeightedRandomSampler(ROWS, 130),
    "distributed": lambda: td.DistributedSampler(ROWS, 3, 1),
    "tensor": lambda: torch.randperm(100),
    "generator": lambda: (int(torch.randint(100, ())) for _ in range(45)),
}


def lists(batches):
    return [batch.tolist() for batch in batches]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("make", SAMPLERS.values(), ids=SAMPLERS)
@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("batched", [False, True])
def test_samplers_give_dataloaders_batches_and_leave_its_random_state(
    data, make, drop_last, batched
):
    def run(kind, dataset):
        torch.manual_seed(3)
        if batched:
            loader = kind(dataset, batch_sampler=td.BatchSampler(make(), 10, drop_last))
        else:
            loader = kind(dataset, 10, sampler=make(), drop_last=drop_last)
        return [(lists(iter(loader)), torch.rand(()).item()) for _ in range(3)]

    assert run(Loader, data) == run(td.DataLoader, ROWS)


@pytest.mark.filterwarnings("error")
def test_set_epoch_and_a_loaded_state_reach_the_sampler_and_nothing_else_does(data):
    def make():
        sampler = td.DistributedSampler(ROWS, 2, 1)
        return sampler, Loader(data, batch_sampler=td.BatchSampler(sampler, 10, False))

    sampler, loader = make()
    assert lists(loader) == lists(loader)
    loader.set_epoch(4)
    first, state = next(iter(loader)), loader.state_dict()
    assert sampler.epoch == 4
    _, resumed = make()
    resumed.load_state_dict(state)
    assert torch.tensor(lists([first, *resumed])).ravel().tolist() == list(sampler)


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("count", [2, 65])
def test_shards_are_padded_and_trimmed_as_by_distributed_sampler(data, count, drop_last):
    for rank in range(6):
        sampler = td.DistributedSampler(range(count), 6, rank, False, drop_last=drop_last)
        loader = Loader(data.subset(range(count)), 4, shard=(rank, 6), drop_last=drop_last)
        assert lists(loader) == list(td.BatchSampler(sampler, 4, drop_last))


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_used_dataset_works_in_dataloader_workers(daemon, path, method):
    data = Dataset(path, {"x": "x", "y": "y"})
    running = iter(Loader(data, 10))
    assert (data[3]["y"], next(running)["y"][0]) == (3, 0)
    workers = 2 if method == "fork" else 1
    batches = list(
        td.DataLoader(data, 8, True, num_workers=workers, multiprocessing_context=method)
    )
    assert all((batch["x"] == batch["y"][:, None]).all() for batch in batches)
    assert sorted(torch.cat([batch["y"] for batch in batches]).tolist()) == list(ROWS)
    assert [batch["x"][0, 0] for batch in running] == list(range(10, 100, 10))


def test_a_forked_child_loops_over_the_inherited_loader(data):
    loader, context = Loader(data, 10), multiprocessing.get_context("fork")
    running, results = iter(loader), context.SimpleQueue()
    first = next(running)

    def child():
        with pytest.raises(RuntimeError, match="before the fork"):
            next(running)
        results.put(lists(loader))
        loader.close()

    process = context.Process(target=child)
    process.start()
    process.join()
    assert process.exitcode == 0
    assert results.get() == lists([first, *running]) == lists(td.DataLoader(ROWS, 10))


def test_the_example_learns_with_the_losses_of_a_plain_dataloader(daemon, tmp_path):
    example, path = runpy.run_path(EXAMPLE), tmp_path / "bars.h5"
    example["make_file"](path)
    with h5py.File(path) as file:
        plain = list(zip(file["images"][:], file["labels"][:], strict=True))
    order = Loader(Dataset(None, Index(), length=len(plain)), 64, True, seed=0)

    def losses(loader):
        model, optimizer = example["make_model"]()
        return [example["train_epoch"](model, optimizer, loader) for _ in range(2)]

    ours = losses(example["make_loader"](path))
    assert ours == losses(td.DataLoader(plain, batch_sampler=order))
    assert ours[-1][-1] < ours[0][0] / 10


def test_the_example_goes_on_from_its_checkpoint(daemon, tmp_path, capsys):
    main, path = runpy.run_path(EXAMPLE)["main"], str(tmp_path / "bars.h5")
    main([path, "--epochs", "2"])
    unbroken = capsys.readouterr().out
    for epochs in "12":
        main([path, "--epochs", epochs, "--checkpoint", str(tmp_path / "saved.pt")])
    assert capsys.readouterr().out == unbroken


def test_the_manuals_ways_in_give_the_same_samples(daemon, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    labels = np.arange(100)
    write("train.h5", images=labels.astype("u1").repeat(4).reshape(100, 2, 2), labels=labels)
    page = (EXAMPLE.parents[1] / "docs" / "from-dataloader.md").read_text()
    own_class, processes, declared = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    names = {}
    for code in (own_class, processes, declared):
        exec(code.replace("workers=2", "workers=2, multiprocessing_context='fork'"), names)
        images, seen = map(torch.cat, zip(*names["loader"], strict=True))
        assert sorted(seen.tolist()) == labels.tolist()
        assert torch.equal((images[:, 0, 0] * 255).round().long(), seen)
