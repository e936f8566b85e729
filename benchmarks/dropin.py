"""The sections on `h5prefetch.DataLoader`. Each one's docstring is printed above its table.

Each pair of loaders runs in a new process, torch's first, so that neither finds the other's hooks,
heap or knowledge.
"""

import os
import pickle
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import daemon, disk, timing
from benchmarks.daemon import run_epochs, running
from benchmarks.options import Options
from benchmarks.report import MIB, Row
from benchmarks.workloads import LAYOUTS, Single, Workload

_WORKERS = 2
_LEAST_BUDGET = 24 * MIB
_MOST_SAMPLES = {"Pairs": 500_000, "PairsGzip": 60_000}
"""Of an epoch that would take torch minutes."""
_SLOW_BATCHES = 24
"""The same on slow storage, for torch alone, whose rate is the same throughout."""


def dropin(options: Options) -> Iterator[Row]:
    """`h5prefetch.DataLoader` over classes as people write them

    Samples a second against torch's `DataLoader`, with the same class and two workers, a quarter
    budget and a disk cache. The first epoch, with the daemon running, and then the next two.
    """
    from benchmarks import classes

    ratios = []
    for kind in _chosen(*classes.PUBLIC, classes.Pairs, classes.PairsGzip):
        data = kind(options.folder, options.scale)
        row = _against_torch(
            data, kind.batch, _size(data), samples=_MOST_SAMPLES.get(kind.__name__)
        )
        ratios += [row["ratio"]] * (kind in classes.PUBLIC)
        yield {"class": kind.__name__, **row}
    if len(ratios) > 1:
        yield {
            "class": "geometric mean of the public ones",
            "ratio": statistics.geometric_mean(ratios),
        }


def dropin_slow(options: Options) -> Iterator[Row]:
    """Those classes on slow storage

    2 ms are added to each read of a data file, HDF5's own too. `Act` draws its step at random, so
    what counts for it is the share of its rate on quick storage.
    """
    from benchmarks import classes

    for kind in _chosen(*classes.PUBLIC):
        data = kind(options.folder, options.scale)
        row = _against_torch(data, kind.batch, _size(data), slow=data.folder)
        if not kind.predictable:
            warm = _measure(data, kind.batch, _size(data) // 4, 2 * _size(data), peer=False)
            row["of its warm rate"] = row["later"] / _later(warm["ours"])
        yield {"class": kind.__name__, **row}


def dropin_layouts(options: Options) -> Iterator[Row]:
    """`h5prefetch.DataLoader` where there is least to gain

    The class that keeps its datasets open and reads each array once, measured in the same way.
    """
    for workload in options.workloads("rows", "raw", "episodes", "files", *LAYOUTS):
        row = _against_torch(_Users(workload), workload.batch, workload.nbytes)
        yield {"workload": workload.name, **row}


def dropin_chunks(options: Options) -> Iterator[Row]:
    """`h5prefetch.DataLoader` over chunks of many samples

    Samples a second, with two workers. Through a table, with a sixteenth of the data in memory and
    a disk cache: the first epoch against a declared `Loader`'s, and the next two against torch over
    a contiguous copy. By index, with a quarter and no disk cache: two epochs against a `Loader`'s.
    """
    from benchmarks import classes

    for workload in options.workloads("tiles", "volumes"):
        assert isinstance(workload, Single)
        small, quarter = (max(workload.nbytes // n, _LEAST_BUDGET // 2) for n in (16, 4))
        sizes, batch = (small, 2 * workload.nbytes), workload.batch
        with running(sizes[0], disk=sizes[1]) as served:
            declared = run_epochs(served, workload, 1).rate()
        ours = _measure(classes.ByTable(workload), batch, *sizes, peer=False)["ours"]
        yield _compared(workload, "table, first epoch", ours[0], "Loader", declared)
        with tempfile.TemporaryDirectory(prefix="h5prefetch-bench-") as folder:
            copy = classes.ByTable(disk._convert(workload, Path(folder)))
            converted = _later(_measure(copy, batch, *sizes, epochs=0)["torch"])
        yield _compared(workload, "table, later", _later(ours), "torch, converted", converted)
        timing.warm(workload)
        with running(quarter) as served:
            declared = run_epochs(served, workload, 2).rate()
        rates = _measure(classes.ByIndex(workload), batch, quarter, 0, 2, peer=False)
        both = statistics.harmonic_mean(rates["ours"])
        yield _compared(workload, "index, no disk", both, "Loader", declared)


class _Users:
    """Made in the measuring process, since its caches cannot be pickled."""

    def __init__(self, workload: Workload) -> None:
        self.workload = workload


def _chosen(*kinds: Any) -> list[Any]:
    """`H5PREFETCH_BENCH_CLASSES=Act,Srcnn` runs only those."""
    names = os.environ.get("H5PREFETCH_BENCH_CLASSES")
    return [kind for kind in kinds if not names or kind.__name__ in names.split(",")]


def _size(data: Any) -> int:
    """It also brings the files into the page cache."""
    return sum(len(path.read_bytes()) for path in data.folder.iterdir())


def _compared(workload: Workload, case: str, rate: float, peer: str, theirs: float) -> Row:
    names = {"workload": workload.name, "case": case, "h5prefetch": rate, "against": peer}
    return {**names, "its rate": theirs, "ratio": rate / theirs}


def _later(rates: list[float]) -> float:
    return float(statistics.harmonic_mean(rates[1:] or rates))


def _against_torch(data: Any, batch: int, nbytes: int, **options: Any) -> Row:
    found = _measure(data, batch, max(nbytes // 4, _LEAST_BUDGET), 2 * nbytes, **options)
    theirs, ours = found["torch"], found["ours"]
    return {
        "torch": _later(theirs),
        "first": ours[0],
        "later": _later(ours),
        "first ratio": ours[0] / theirs[0],
        "ratio": _later(ours) / _later(theirs),
        "CPU ratio": found["torch cpu"] / found["ours cpu"],
        "served": found["stats"]["served"],
        "prefetched": found["stats"]["foreseen"],
    }


def _measure(
    data: Any,
    batch: int,
    budget: int,
    disk_bytes: int,
    epochs: int = 3,
    peer: bool = True,
    samples: int | None = None,
    slow: Path | None = None,
) -> Any:
    with tempfile.TemporaryDirectory(prefix="h5prefetch-bench-") as folder:
        variables = {}
        if slow:
            library = daemon._build("slow_files.c", Path(folder))
            variables = {"LD_PRELOAD": library, "SLOW_FOLDER": str(slow)}
        with running(budget, disk=disk_bytes, preload="", **variables) as served:
            job = data, batch, epochs, peer, samples, bool(slow)
            env = daemon.environment() | variables | {"H5PREFETCH_SOCKET": served.socket}
            command, cpu = [sys.executable, "-m", "benchmarks.dropin"], served.cpu_seconds()
            output = subprocess.check_output(command, input=pickle.dumps(job), env=env)
            found = pickle.loads(output)
            if epochs:
                found["ours cpu"] += (served.cpu_seconds() - cpu) / epochs / found["samples"]
    return found


def _run(data: Any, batch: int, epochs: int, peer: bool, samples: int | None, slow: bool) -> Row:
    import torch

    collate = None
    if hasattr(data, "workload") and not hasattr(data, "__len__"):
        from benchmarks import peers

        collate = peers._as_lists if data.workload.ragged else None
        data = peers.UsersClass(data.workload)
    found: Row = {"samples": min(samples or len(data), len(data))}

    def measure(name: str, kind: Any, count: int, epochs: int) -> Any:
        sampler = torch.utils.data.RandomSampler(data, num_samples=count)
        loader = kind(data, batch, sampler=sampler, num_workers=_WORKERS, collate_fn=collate)
        cpu, found[name] = _cpu_seconds(), []
        for _ in range(epochs):
            began = time.perf_counter()
            for values in loader:
                _touch(values)
            found[name].append(count / (time.perf_counter() - began))
        found[f"{name} cpu"] = (_cpu_seconds() - cpu) / epochs / count
        return loader

    if peer:
        count = min(found["samples"], max(_SLOW_BATCHES * batch, 96)) if slow else found["samples"]
        measure("torch", torch.utils.data.DataLoader, count, 2 if slow else 3)
    if epochs:
        from h5prefetch import DataLoader

        found["stats"] = measure("ours", DataLoader, found["samples"], epochs).stats()
    return found


def _touch(values: Any) -> None:
    """Read one byte of every page, so that no one gains by mapping lazily."""
    if isinstance(values, dict | list | tuple):
        for each in values.values() if isinstance(values, dict) else values:
            _touch(each)
    elif not isinstance(values, str | bytes):
        np.asarray(values).ravel(order="K").view(np.uint8)[::4096].max(initial=0)


def _cpu_seconds() -> float:
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


if __name__ == "__main__":
    sys.stdout.buffer.write(pickle.dumps(_run(*pickle.load(sys.stdin.buffer))))
