"""Sections on what a training loop feels. Each one's docstring is printed above its table."""

import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np

import h5prefetch
from benchmarks.daemon import Daemon, check_batches, environment, loader, run_epochs, running
from benchmarks.options import Options
from benchmarks.report import Row
from benchmarks.timing import consume
from benchmarks.workloads import SEED, Workload, make_once, pairs
from h5prefetch.wire.addresses import SYSTEM_SOCKET

_SHORTEST_STEP = 0.01
_CLASSES = 100
_FIRST_BATCH = """
import sys, time
start = time.perf_counter()
import h5prefetch
data = h5prefetch.Dataset(sys.argv[1], "data")
connected = time.perf_counter()
with h5prefetch.Loader(data, 64, shuffle=True) as loader:
    next(iter(loader))
    print(connected - start, time.perf_counter() - start)
"""


def cost(options: Options) -> Iterator[Row]:
    """The trainer's cost

    Microseconds in `next()` for a batch that is ready, with memory for twice the data. Warm: right
    after the call before. Cold: after a step of 20 ms, which empties the processor's caches. Then
    the cold cost of letting go of the batch before, and of `next()` on a generator that slices an
    array in memory. Last, the daemon's share of a core while that loader is open and unused, and
    after it is closed.
    """
    for workload in options.workloads("pairs", "raw"):
        for batch in (max(1, workload.batch // 64), workload.batch):
            with running(2 * workload.nbytes) as daemon:
                with loader(workload, daemon.socket, batch_size=batch) as batches:
                    loop = iter(batches)
                    next(loop)
                    time.sleep(0.5)  # Lets the daemon get ahead.
                    count = max(2, min(200, (len(batches) - 1) // 2))
                    warm = _calls(loop, count, 0.02, 0)[0][1::2]
                    cold, releases = _calls(loop, count, 0.02)
                    paused = _cpu_percent(daemon)
                values = np.zeros(count)
                plain, _ = _calls(((values[at : at + 1],) for at in range(count)), count, 0.02)
                yield {
                    "workload": workload.name,
                    "batch": batch,
                    "warm, median": statistics.median(warm),
                    "warm, mean": statistics.fmean(warm),
                    "cold, median": statistics.median(cold),
                    "cold, mean": statistics.fmean(cold),
                    "release": statistics.median(releases),
                    "generator": statistics.median(plain),
                    "CPU %, paused": paused,
                    "CPU %, no client": _cpu_percent(daemon),
                }


def start(options: Options) -> Iterator[Row]:
    """Start

    Seconds from `import h5prefetch` in a new process, on a small gzip file, with a daemon that
    starts by itself. The median of five.
    """
    if os.path.exists(SYSTEM_SOCKET):
        print("skipping the start: the system's service would answer", file=sys.stderr)
        return
    path = options.folder / "small.h5"
    make_once(path, _write_small)
    dataset, batch = zip(*(_time_start(path) for _ in range(5)), strict=True)
    yield {"to Dataset": statistics.median(dataset), "to first batch": statistics.median(batch)}


def paced(options: Options) -> Iterator[Row]:
    """A trainer that sets the pace, with memory for a quarter of the data

    Its step sleeps twice the loader's own time for a batch, and 10 ms at least. The share of its
    time that it waits after the first batch, over two epochs, and the decodes of a chunk in each.
    """
    for workload in options.workloads("rows", "raw", "tiles"):
        with running(workload.nbytes // 4) as daemon:
            step = max(_SHORTEST_STEP, 2 * workload.batch / run_epochs(daemon, workload).rate())
        with running(workload.nbytes // 4) as daemon, loader(workload, daemon.socket) as batches:
            steps = _paced(batches, step)
            next(steps)
            begun = time.perf_counter()
            waits = list(itertools.islice(steps, 2 * len(batches) - 1))
            seconds, decodes = time.perf_counter() - begun, daemon.status().chunks_decoded
        yield {
            "workload": workload.name,
            "step ms": step * 1e3,
            "waiting %": 100 * sum(waits) / seconds,
            "longest wait ms": max(waits) * 1e3,
            "decodes": decodes / workload.chunks / 2 if workload.chunks else None,
        }


def chunks(options: Options) -> Iterator[Row]:
    """`shuffle="chunks"`, with memory for a tenth of the data and a buffer of half that

    Samples a second, and decodes of each chunk in an epoch, over two epochs.
    """
    for workload in options.workloads("pairs-gzip"):
        for name, order in (("chunks", _by_chunks(workload)), ("full", {})):
            with running(workload.nbytes // 10) as daemon:
                run = run_epochs(daemon, workload, **order)
                check_batches(daemon, workload, **order)
            yield {
                "workload": workload.name,
                "shuffle": name,
                "h5prefetch": run.rate(),
                "decodes": run.decodes_per_chunk,
            }


def mixing(options: Options) -> Iterator[Row]:
    """How well `shuffle="chunks"` mixes

    A file of 1,000 chunks is sorted into 100 classes. The classes in a batch of 256, on average
    and at the least, and the mean entropy of its labels, of 6.64 bits at most.
    """
    path = options.folder / "sorted-by-class.h5"
    make_once(path, _write_sorted)
    with h5py.File(path) as file:
        nbytes = file["data"].nbytes
    orders: dict[str, dict[str, Any]] = {"full": {"shuffle": True}}
    for percent in (50, 20, 5, 1):
        buffer = nbytes * percent // 100
        orders[f"chunks, buffer {percent}%"] = {"shuffle": "chunks", "shuffle_buffer": buffer}
    orders["none"] = {"shuffle": False}
    with running(4 * nbytes) as daemon:
        data = h5prefetch.Dataset(str(path), "data", socket=daemon.socket)
        for name, order in orders.items():
            with h5prefetch.Loader(data, 256, drop_last=True, **order) as batches:
                counts = [np.unique(batch[:, 0], return_counts=True)[1] for batch in batches]
            yield {
                "shuffle": name,
                "classes": statistics.fmean(map(len, counts)),
                "fewest": min(map(len, counts)),
                "entropy": statistics.fmean(each @ np.log2(256 / each) / 256 for each in counts),
            }


def _calls(loop: Iterator[Any], count: int, *steps: float) -> tuple[list[float], list[float]]:
    """The microseconds of each `next()`, and of dropping the batch before. Steps take turns."""
    calls, releases, batch = [], [], None
    for step in itertools.islice(itertools.cycle(steps), count):
        if step:
            time.sleep(step)
        asked = time.perf_counter()
        new = next(loop)
        got = time.perf_counter()
        batch = new
        releases.append((time.perf_counter() - got) * 1e6)
        calls.append((got - asked) * 1e6)
        consume(batch)
    return calls, releases


def _paced(batches: Any, step: float) -> Iterator[float]:
    """Train without end, and yield the wait for each batch: across the end of an epoch too."""
    asked = time.perf_counter()
    while True:
        for batch in batches:
            yield time.perf_counter() - asked
            consume(batch)
            time.sleep(step)
            asked = time.perf_counter()


def _cpu_percent(daemon: Daemon, seconds: float = 2.0) -> float:
    time.sleep(1)  # Reading ahead must end first.
    before = daemon.cpu_seconds()
    time.sleep(seconds)
    return 100 * (daemon.cpu_seconds() - before) / seconds


def _by_chunks(workload: Workload) -> dict[str, Any]:
    return {"shuffle": "chunks", "shuffle_buffer": workload.nbytes // 20}


def _time_start(path: Path) -> list[float]:
    # An empty runtime folder hides the user's own service.
    with tempfile.TemporaryDirectory() as runtime, tempfile.TemporaryFile("w+") as output:
        subprocess.run(
            [sys.executable, "-c", _FIRST_BATCH, str(path)],
            env=environment() | {"XDG_RUNTIME_DIR": runtime},
            stdout=output,
            check=True,
        )
        output.seek(0)
        return [float(word) for word in output.read().split()]


def _write_small(path: Path) -> None:
    values = pairs(np.random.default_rng(SEED), (1000, 256))
    with h5py.File(path, "w") as file:
        file.create_dataset("data", data=values, compression="gzip")


def _write_sorted(path: Path) -> None:
    labels = np.arange(_CLASSES, dtype=np.int32).repeat(2560)
    values = np.repeat(labels[:, None], 64, axis=1)
    with h5py.File(path, "w") as file:
        file.create_dataset("data", data=values, chunks=(256, 64), compression="gzip")
