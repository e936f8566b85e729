"""The sections on `h5prefetch.DataLoader`. Each one's docstring is printed above its table.

Each pair of loaders runs in a new fork of a process that has only imported torch, torch's first, so
that neither finds the other's hooks, heap or knowledge.
"""

import contextlib
import functools
import importlib
import os
import pickle
import resource
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from benchmarks import daemon, disk, timing
from benchmarks.daemon import run_epochs, running
from benchmarks.options import Options
from benchmarks.report import MIB, Row
from benchmarks.workloads import LAYOUTS, SEED, Single, Workload

_WORKERS = 2
_LEAST_BUDGET = 24 * MIB
_MOST_SAMPLES = (
    {"Pairs": 150_000, "PairsGzip": 16_000, "Srcnn": 6000, "Robomimic": 2400}
    | {"rows": 2000, "raw": 5000, "episodes": 4000, "groups": 3000, "groups-gzip": 3000}
    | {"jpegs": 4000, "text": 20_000, "sparse": 20_000, "patches": 200, "crops": 1000}
)
"""An epoch takes the same ones each time, spread over the data, so that torch's lasts seconds."""
_SLOW_SAMPLES = 96
"""Of torch's epoch on slow storage, where its rate is the same throughout."""

Measure = Callable[..., Row]


def dropin(options: Options) -> Iterator[Row]:
    """`h5prefetch.DataLoader` over classes as people write them

    Samples a second against torch's `DataLoader`, with the same class and two workers, a quarter
    budget and a disk cache. The first epoch, with the daemon running, and then the next two
    (for torch, one).
    """
    from benchmarks import classes

    ratios = []
    with _measuring() as measure:
        for kind in _chosen(*classes.PUBLIC, classes.Pairs, classes.PairsGzip):
            data, name = kind(options.folder, options.scale), kind.__name__
            found = measure(data, kind.batch, *_sizes(_size(data)), most=_MOST_SAMPLES.get(name))
            yield {"class": name, **(row := _against_torch(found))}
            ratios += [row["ratio"]] * (kind in classes.PUBLIC)
    if len(ratios) > 1:
        mean = statistics.geometric_mean(ratios)
        yield {"class": "geometric mean of the public ones", "ratio": mean}


def dropin_slow(options: Options) -> Iterator[Row]:
    """Those classes on slow storage

    2 ms are added to each read of a data file, HDF5's own too. The first epoch, and the second.
    `Act` draws its step at random, so what counts for it is the share of its rate on quick storage.
    """
    from benchmarks import classes

    with _measuring(slow=True) as measure:
        for kind in _chosen(*classes.PUBLIC):
            data, name = kind(options.folder, options.scale), kind.__name__
            job = data, kind.batch, *_sizes(_size(data))
            found = measure(*job, (2, 2), _MOST_SAMPLES.get(name), slow_folder=data.folder)
            row = _against_torch(found)
            if not kind.predictable:
                row["of its warm rate"] = row["later"] / _later(measure(*job, (0, 2))["ours"])
            yield {"class": name, **row}


def dropin_layouts(options: Options) -> Iterator[Row]:
    """`h5prefetch.DataLoader` where there is least to gain

    The class that keeps its datasets open and reads each array once. The first epoch, and the
    second.
    """
    with _measuring() as measure:
        for each in options.workloads("rows", "raw", "episodes", "files", *LAYOUTS):
            most = _MOST_SAMPLES.get(each.name)
            found = measure(each, each.batch, *_sizes(each.nbytes), (2, 2), most)
            yield {"workload": each.name, **_against_torch(found)}


def dropin_chunks(options: Options) -> Iterator[Row]:
    """`h5prefetch.DataLoader` over chunks of many samples

    Samples a second, with two workers. Through a table, with a sixteenth of the data in memory and
    a disk cache: the first epoch against a declared `Loader`'s, and the next two against torch over
    a contiguous copy. By index, with a quarter and no disk cache: two epochs against a `Loader`'s.
    """
    with _measuring() as measure:
        for workload in options.workloads("tiles", "volumes"):
            assert isinstance(workload, Single)
            yield from _chunks(workload, measure)


def _chunks(workload: Single, measure: Measure) -> Iterator[Row]:
    from benchmarks import classes

    small, quarter = (max(workload.nbytes // n, _LEAST_BUDGET // 2) for n in (16, 4))
    sizes, batch = (small, 2 * workload.nbytes), workload.batch
    with running(sizes[0], disk=sizes[1]) as served:
        declared = run_epochs(served, workload, 1).rate()
    ours = measure(classes.ByTable(workload), batch, *sizes, (0, 3))["ours"]
    yield _compared(workload, "table, first epoch", ours[0], "Loader", declared)
    with tempfile.TemporaryDirectory(prefix="h5prefetch-bench-") as folder:
        copy = classes.ByTable(disk._convert(workload, Path(folder)))
        converted = _later(measure(copy, batch, *sizes, (3, 0))["torch"])
    yield _compared(workload, "table, later", _later(ours), "torch, converted", converted)
    timing.warm(workload)
    with running(quarter) as served:
        declared = run_epochs(served, workload, 2).rate()
    rates = measure(classes.ByIndex(workload), batch, quarter, 0, (0, 2))["ours"]
    yield _compared(workload, "index, no disk", statistics.harmonic_mean(rates), "Loader", declared)


def _chosen(*kinds: Any) -> list[Any]:
    """`H5PREFETCH_BENCH_CLASSES=Act,Srcnn` runs only those."""
    names = os.environ.get("H5PREFETCH_BENCH_CLASSES")
    return [kind for kind in kinds if not names or kind.__name__ in names.split(",")]


def _size(data: Any) -> int:
    """It also brings the files into the page cache."""
    return sum(len(path.read_bytes()) for path in data.folder.iterdir())


def _sizes(nbytes: int) -> tuple[int, int]:
    """Of the memory and disk caches."""
    return max(nbytes // 4, _LEAST_BUDGET), 2 * nbytes


def _compared(workload: Workload, case: str, rate: float, peer: str, theirs: float) -> Row:
    names = {"workload": workload.name, "case": case, "h5prefetch": rate, "against": peer}
    return {**names, "its rate": theirs, "ratio": rate / theirs}


def _later(rates: list[float]) -> float:
    return float(statistics.harmonic_mean(rates[1:] or rates))


def _against_torch(found: Row) -> Row:
    theirs, ours = found["torch"], found["ours"]
    return {
        "torch": _later(theirs),
        "first": ours[0],
        "later": _later(ours),
        "first ratio": ours[0] / theirs[0],
        "ratio": _later(ours) / _later(theirs),
        "first CPU ratio": found["ours by CPU"][0] / found["torch by CPU"][0],
        "CPU ratio": _later(found["ours by CPU"]) / _later(found["torch by CPU"]),
        "served": found["stats"]["served"],
        "prefetched": found["stats"]["foreseen"],
    }


@contextlib.contextmanager
def _measuring(slow: bool = False) -> Iterator[Measure]:
    with tempfile.TemporaryDirectory(prefix="h5prefetch-bench-") as folder:
        preload = {"LD_PRELOAD": daemon._build("slow_files.c", Path(folder))} if slow else {}
        command, env = [sys.executable, "-m", "benchmarks.dropin"], daemon.environment() | preload
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env
        ) as parent:
            yield functools.partial(_measure, parent, preload)


def _measure(
    parent: Any,
    preload: dict[str, str],
    data: Any,
    batch: int,
    budget: int,
    disk_bytes: int,
    epochs: tuple[int, int] = (2, 3),
    most: int | None = None,
    slow_folder: Path | None = None,
) -> Any:
    """`epochs` are torch's and ours."""
    variables = {"SLOW_FOLDER": str(slow_folder)} if slow_folder else {}
    with running(budget, disk=disk_bytes, preload="", **preload, **variables) as served:
        variables["H5PREFETCH_SOCKET"] = served.socket
        pickle.dump((variables, served.pid, data, batch, epochs, most), parent.stdin)
        parent.stdin.flush()
        return pickle.load(parent.stdout)


def _serve() -> None:
    peers = importlib.import_module("benchmarks.peers")
    importlib.import_module("benchmarks.classes")
    while sys.stdin.buffer.peek(1):
        variables, served, data, *job = pickle.load(sys.stdin.buffer)
        if not (pid := os.fork()):
            try:
                os.environ.update(variables)
                collate = peers._as_lists if getattr(data, "ragged", False) else None
                data = peers.UsersClass(data) if isinstance(data, Workload) else data
                os.write(1, pickle.dumps(_run(served, data, collate, *job)))
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        if os.waitpid(pid, 0)[1]:
            sys.exit(1)


def _run(
    served: int, data: Any, collate: Any, batch: int, epochs: tuple[int, int], most: int | None
) -> Row:
    import torch

    found: Row = {}

    def measure(name: str, kind: Any, count: int, epochs: int) -> Any:
        sampler: Any = torch.utils.data.RandomSampler(data)
        if count < len(data):
            chosen = np.random.default_rng(SEED).choice(len(data), count, replace=False)
            sampler = torch.utils.data.SubsetRandomSampler(chosen.tolist())
        loader = kind(data, batch, sampler=sampler, num_workers=_WORKERS, collate_fn=collate)
        for _ in range(epochs):
            cpu, began = _cpu_seconds(served), time.perf_counter()
            for values in loader:
                _touch(values)
            found.setdefault(name, []).append(count / (time.perf_counter() - began))
            found.setdefault(f"{name} by CPU", []).append(count / (_cpu_seconds(served) - cpu))
        return loader

    count = min(most or len(data), len(data))
    theirs = min(count, max(_SLOW_SAMPLES, 8 * batch)) if "SLOW_FOLDER" in os.environ else count
    measure("torch", torch.utils.data.DataLoader, theirs, epochs[0])
    from h5prefetch import DataLoader

    found["stats"] = measure("ours", DataLoader, count, epochs[1]).stats()
    return found


def _touch(values: Any) -> None:
    """Read one byte of every page, so that no one gains by mapping lazily."""
    if isinstance(values, dict | list | tuple):
        for each in values.values() if isinstance(values, dict) else values:
            _touch(each)
    elif not isinstance(values, str | bytes):
        np.asarray(values).ravel(order="K").view(np.uint8)[::4096].max(initial=0)


def _cpu_seconds(served: int) -> float:
    """Of the loop, its workers and the daemon."""
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    family = [process := psutil.Process(served), *process.children(recursive=True)]
    own = sum(usage.ru_utime + usage.ru_stime for usage in usages)
    return own + sum(map(daemon._cpu_seconds, family))


if __name__ == "__main__":
    _serve()
