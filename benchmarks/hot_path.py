"""Sections on the daemon's own work. Each one's docstring is printed above its table."""

import contextlib
import dataclasses
import itertools
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import h5py
import imagecodecs
import numpy as np
import psutil

import h5prefetch
from benchmarks import bounds, timing
from benchmarks.daemon import Daemon, loader, running
from benchmarks.options import Options
from benchmarks.report import MIB, Row
from benchmarks.timing import time_epoch
from benchmarks.workloads import SEED, Single, Workload, make_once
from h5prefetch.native import kernel

_GROWTH = {"tiles": 8, "rows": 8, "raw": 4, "pairs-gzip": 12}
"""To 40,000 images, and to more pairs than the budget holds."""
_DISK = 1 << 40
_BAND_ROWS = 250
_THREADS, _BUDGET = 64, 2048 * MIB


def serial(options: Options) -> Iterator[Row]:
    """The daemon's serial time at the users' size, set for 64 threads

    The budget is 2 GiB and the disk cache is on. Serial time is all the processor time of the event
    loop, and that of other threads while they hold the GIL. The cores are how many the daemon's
    whole work would keep busy if the serial part never rested. The time that the GIL takes to pass
    between threads is not counted, so its turns are given too.
    """
    for workload in _grown(options, "tiles", "rows", "raw", "pairs-gzip"):
        with _clocked(int(_BUDGET * min(1, 2 * options.scale))) as (daemon, clocks):
            before = clocks()
            with loader(workload, daemon.socket) as batches:
                for epoch in ("first", "later"):
                    time_epoch(batches, workload.samples)
                    (work, loop, jobs, turns), before = (now := clocks()) - before, now
                    yield {
                        "workload": workload.name,
                        "epoch": epoch,
                        "work s": work,
                        "event loop s": loop,
                        "job threads s": jobs,
                        "turns a second of work": turns / work,
                        "cores": work / (loop + jobs),
                    }


def size(options: Options) -> Iterator[Row]:
    """One file of 40,000 images, with the disk cache on

    Seconds from before `Dataset(...)` to the first batch, and samples a second in the first epoch
    and the next. The budget is the default quarter of memory, or 512 MiB. A virtual machine's pages
    are slowest when first touched, so each budget has the better of two runs, in mirrored order.
    """
    budgets = psutil.virtual_memory().total // 4, 512 * MIB
    for workload in _grown(options, "tiles", "rows"):
        floor = bounds.floor(workload)
        runs = [_at_size(workload, each, options.scale) for each in (*budgets, *budgets[::-1])]
        rows = [max(runs[i], runs[-1 - i], key=lambda row: row["first"]) for i in range(2)]
        for row in rows:
            ratios = row["first"] / floor, row["first"] / rows[1]["first"]
            yield row | dict(zip(("of floor", "vs 512 MiB"), ratios, strict=True))


def _at_size(workload: Workload, budget: int, scale: float) -> Row:
    timing.warm(workload)
    with running(max(64 * MIB, int(budget * min(1, scale))), disk=_DISK) as daemon:
        start = time.perf_counter()
        with loader(workload, daemon.socket) as batches:
            epoch = iter(batches)
            first, waited = next(epoch), time.perf_counter() - start
            time_epoch(itertools.chain([first], epoch), workload.samples)
            rate = workload.samples / (time.perf_counter() - start)
            del first
            later = workload.samples / time_epoch(batches, workload.samples)
        row = {"workload": workload.name, "budget MiB": budget / MIB, "first batch s": waited}
        return row | {"first": rate, "later": later, "peak MiB": daemon.peak_bytes() / MIB}


def casts(options: Options) -> Iterator[Row]:
    """Casts and big-endian data, with memory for a quarter of what is delivered

    Samples a second over two epochs. Each sample is delivered as 128 x 128 x 3 float32, from values
    that are stored as that, or as another type.
    """
    count = _BAND_ROWS * max(1, round(8 * options.scale))
    storages: dict[str, dict[str, Any]] = {
        "contiguous": {},
        "rows": {"chunks": (1, 128, 128, 3), "compression": "gzip"},
        "tiles": {"chunks": (_BAND_ROWS, 16, 16, 1), "compression": "gzip"},
    }
    for name, storage in storages.items():
        rates = {}
        for stored in ("<f4", ">f4", "<f2", ">i2", "u1"):
            path = (
                options.folder
                / f"casts-{name}-{count}-{np.dtype(stored).name}{'-swapped' * ('>' in stored)}.h5"
            )
            make_once(
                path,
                lambda path, stored=stored, storage=storage: _write_numbers(
                    path, count, stored, storage
                ),
            )
            path.read_bytes()
            with running(max(32 * MIB, count * 128 * 128 * 3)) as daemon:
                data = h5prefetch.Dataset(
                    path, (h5prefetch.Field("data", dtype="f4"),), socket=daemon.socket
                )
                with h5prefetch.Loader(data, 32, shuffle=True, seed=SEED) as batches:
                    rates[stored] = 2 * count / sum(time_epoch(batches, count) for _ in range(2))
        plain = rates.pop("<f4")
        yield {"storage": name, "plain": plain} | {
            f"{key} of plain": rate / plain for key, rate in rates.items()
        }


def inflater(options: Options) -> Iterator[Row]:
    """Inflating with and without our own inflater

    MB a second of one thread's processor time, on the first 16 MB of each workload's chunks. Ours
    is the better of its two ways, with libdeflate for the chunks that it leaves.
    """
    for workload in options.workloads("tiles", "rows", "volumes", "pairs-gzip"):
        with h5py.File(workload.path) as file:
            data = file["data"]
            nbytes = int(np.prod(data.chunks)) * data.dtype.itemsize
            corners = itertools.islice(data.iter_chunks(), max(4, 16_000_000 // nbytes))
            streams = [data.id.read_direct_chunk([s.start for s in each])[1] for each in corners]
        library, *ours = (_inflating_rate(streams, nbytes, way) for way in (None, False, True))
        yield {
            "workload": workload.name,
            "libdeflate": library,
            "ours": max(ours),
            "gain": max(ours) / library,
        }


def _inflating_rate(streams: list[bytes], nbytes: int, few_matches: bool | None) -> float:
    outs, times = np.ones((4, nbytes), np.uint8), []
    for _ in range(5):
        start = time.thread_time()
        for first in range(0, len(streams), 4):
            some = streams[first : first + 4]
            done = (
                [False] * 4
                if few_matches is None
                else kernel.loops.inflate(some, outs, few_matches)
            )
            for stream, out, inflated in zip(some, outs, done, strict=False):
                if not inflated:
                    imagecodecs.deflate_decode(stream, out=out)
        times.append(time.thread_time() - start)
    return len(streams) * nbytes / min(times) / 1e6


def _write_numbers(path: Path, count: int, dtype: str, storage: dict[str, Any]) -> None:
    values = np.random.default_rng(SEED).integers(0, 256, (_BAND_ROWS, 128, 128, 3), np.uint8)
    with tempfile.NamedTemporaryFile() as seed:
        with h5py.File(seed.name, "w") as file:
            file.create_dataset("data", data=values.astype(dtype), **storage)
        _repeat(Path(seed.name), path, count)


@contextlib.contextmanager
def _clocked(budget: int) -> Iterator[tuple[Daemon, Callable[[], Any]]]:
    """With a function for the seconds of all work, the event loop and others' GIL, and turns."""
    with tempfile.NamedTemporaryFile() as file, tempfile.NamedTemporaryFile("w") as config:
        print(f"[io]\nthreads = {_THREADS}", file=config, flush=True)
        clock = np.memmap(file, np.int64, "w+", shape=2)
        options = {"disk": _DISK, "preload": "gil_clock.c", "GIL_CLOCK": file.name}
        with running(budget, "--config", config.name, **options) as daemon:

            def clocks() -> Any:
                if not clock[1]:
                    raise SystemExit(
                        "the clock saw no GIL: this Python does not keep it as CPython does"
                    )
                [loop] = (
                    each for each in psutil.Process(daemon.pid).threads() if each.id == daemon.pid
                )
                return np.array(
                    [
                        daemon.cpu_seconds(),
                        loop.user_time + loop.system_time,
                        clock[0] / 1e9,
                        clock[1],
                    ]
                )

            yield daemon, clocks


def _grown(options: Options, *usual: str) -> Iterator[Workload]:
    """Made in seconds, by repeating the stored chunks of the usual file. `--scale` shrinks both."""
    for seed in options.workloads(*usual):
        if not isinstance(seed, Single) or seed.axis:
            raise SystemExit(f"{seed.name} cannot be grown; name one of {', '.join(_GROWTH)}")
        workload = dataclasses.replace(seed, count=seed.count * _GROWTH.get(seed.name, 8))
        workload.path = seed.folder / f"{seed.name}-{workload.count}-repeated.h5"
        make_once(
            workload.path,
            lambda path, seed=seed, count=workload.count: _repeat(seed.path, path, count),
        )
        timing.warm(workload)
        yield workload


def _repeat(source: Path, path: Path, count: int) -> None:
    with h5py.File(source) as old, h5py.File(path, "w") as new:
        seed = old["data"]
        data = new.create_dataset_like("data", seed, shape=(count, *seed.shape[1:]))
        if not seed.chunks:
            for start in range(0, count, len(seed)):
                data[start : start + len(seed)] = seed[...]
            return
        whole = len(seed) // seed.chunks[0] * seed.chunks[0]
        for first, *rest in itertools.product(
            *map(range, [0] * seed.ndim, data.shape, seed.chunks)
        ):
            mask, stored = seed.id.read_direct_chunk((first % whole, *rest))
            data.id.write_direct_chunk((first, *rest), stored, mask)
