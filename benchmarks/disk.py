"""Sections on data many times the memory. Each one's docstring is printed above its table."""

import contextlib
import dataclasses
import os
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import numpy as np

from benchmarks import bounds, timing
from benchmarks.daemon import Daemon, check_batches, loader, run_epochs, running
from benchmarks.options import Options
from benchmarks.report import MIB, Row
from benchmarks.throughput import FIRST, LATER
from benchmarks.workloads import SEED, Single, Workload
from h5prefetch.planner import tuning

_USUAL = "tiles", "volumes", "pairs-gzip"
_RATIO = 16
_DEPTH = 32
"""The daemon's reads in flight."""
_EVICT_SECONDS = 0.02
_COPY_BYTES = 64 << 20


def disk(options: Options) -> Iterator[Row]:
    """Memory for a sixteenth of the data, and a disk cache

    Samples a second from empty caches, opening included: the first epoch, and the next two. The
    disk cache holds all of the data, half of it or none, and with none a single epoch is run.
    Decodes are for each chunk, over all the epochs.
    """
    for workload in options.workloads(*_USUAL):
        floor = bounds.floor(workload)
        for name, share in (("all", 2), ("half", 0.5), ("none", 0)):
            timing.warm(workload)
            row = _measure(workload, workload.nbytes // _RATIO, share, floor)
            yield {"workload": workload.name, "on disk": name, **row}


def ratio(options: Options) -> Iterator[Row]:
    """Memory for a sixty-fourth of the data, and a disk cache

    As at a sixteenth, with the same memory and four times the data.
    """
    for name in options.names or _USUAL:
        workload = options.workload(name, growth=4)
        budget = workload.nbytes // (4 * _RATIO)
        yield {"workload": name, **_measure(workload, budget, 2, bounds.floor(workload))}


def uncached(options: Options) -> Iterator[Row]:
    """The disk cache, with its pages kept out of memory

    The second and third epochs at a sixteenth, while a thread keeps dropping the cache file's
    pages. The disk is the rate of shuffled reads of the same size from the same file, 32 at a
    time, beside the same thread.
    """
    for workload in options.workloads(*_USUAL):
        with running(workload.nbytes // _RATIO, disk=2 * workload.nbytes) as daemon:
            with loader(workload, daemon.socket) as batches:
                timing.time_epoch(batches, workload.samples)
            with _cache_files(daemon) as descriptors, _kept_out_of_memory(*descriptors):
                start = time.perf_counter()
                with loader(workload, daemon.socket, seed=SEED + 1) as batches:
                    for _ in range(2):
                        timing.time_epoch(batches, workload.samples)
                    seconds, stats = time.perf_counter() - start, batches.stats()
                row_bytes = workload.nbytes // workload.samples
                size = row_bytes if row_bytes >= tuning.DISK_ROW_BYTES else _block_bytes(workload)
                plain = _disk_rate(descriptors[0], os.fstat(descriptors[0]).st_size, size)
        yield {
            "workload": workload.name,
            "later": 2 * workload.samples / seconds,
            "read KiB": size / 1024,
            "MiB a second": stats["disk_bytes_read"] / seconds / MIB,
            "the disk": plain / MIB,
            "of the disk": stats["disk_bytes_read"] / seconds / plain,
        }


def converted(options: Options) -> Iterator[Row]:
    """The disk cache, against converting the data

    The conversion copies the data to a contiguous, sample-major file with h5py, whole bands at a
    time, in as much memory as it likes. The best peer then reads that file. Its rate is taken once
    it is under way, and its first epoch is worked out from that rate.

    The `uncached` columns are two epochs while a thread keeps dropping the pages of the disk cache,
    or those of a Zarr copy that tensorstore reads with the same memory. Tiny rows are left out.
    """
    from benchmarks import peers

    for workload in options.workloads(*_USUAL):
        assert isinstance(workload, Single)
        budget = workload.nbytes // _RATIO
        with running(budget, disk=2 * workload.nbytes) as daemon:
            run = run_epochs(daemon, workload, epochs=3)
            by_row = workload.nbytes // workload.samples >= tuning.DISK_ROW_BYTES
            uncached = _against_tensorstore(daemon, workload, budget) if by_row else {}
        with tempfile.TemporaryDirectory(prefix="h5prefetch-bench-") as folder:
            start = time.perf_counter()
            copy = _convert(workload, Path(folder))
            seconds = time.perf_counter() - start
            rate = max(peers.steady_rates(copy, budget, options.peer_seconds).values())
        yield {
            "workload": workload.name,
            "first epoch, s": run.seconds[0],
            "converting and a first epoch, s": seconds + workload.samples / rate,
            "later": run.rate(LATER),
            "later, converted": rate,
        } | uncached


def _against_tensorstore(daemon: Daemon, workload: Single, budget: int) -> Row:
    from benchmarks import zarr_copy

    with _cache_files(daemon) as descriptors, _kept_out_of_memory(*descriptors):
        ours = run_epochs(daemon, workload, seed=SEED + 1).rate()
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="h5prefetch-bench-")))
        shards = [
            stack.enter_context(path.open("rb")) for path in zarr_copy.convert(workload, folder)
        ]
        with _kept_out_of_memory(*(shard.fileno() for shard in shards)):
            theirs = zarr_copy.rate(workload, folder, budget, epochs=2)
    return {"uncached": ours, "uncached tensorstore": theirs, "vs tensorstore": ours / theirs}


def _measure(workload: Workload, budget: int, share: float, floor: float) -> Row:
    with running(budget, disk=int(share * workload.nbytes)) as daemon:
        run = run_epochs(daemon, workload, 3 if share else 1)
        used = daemon.status().disk_bytes_used
        check_batches(daemon, workload)
    return {
        "first": run.rate(FIRST),
        "later": run.rate(LATER) if share else None,
        "first, of floor": run.rate(FIRST) / floor,
        "later, of floor": run.rate(LATER) / floor if share else None,
        "decodes": run.decodes[-1] / workload.chunks if workload.chunks else None,
        "budget MiB": budget / MIB,
        "peak MiB": run.peak_bytes / MIB,
        "disk MiB": used / MIB,
    }


@contextlib.contextmanager
def _cache_files(daemon: Daemon) -> Iterator[list[int]]:
    """They have no names, so they are opened through the daemon's own descriptors."""
    prefix = os.path.join(tempfile.gettempdir(), "#")
    links = Path(f"/proc/{daemon.pid}/fd").iterdir()
    with contextlib.ExitStack() as stack:
        own = (each for each in links if os.path.realpath(each).startswith(prefix))
        descriptors = [stack.enter_context(open(each, "rb", 0)).fileno() for each in list(own)]
        for descriptor in descriptors:
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
        yield descriptors


@contextlib.contextmanager
def _kept_out_of_memory(*descriptors: int) -> Iterator[None]:
    def evict() -> None:
        for descriptor in descriptors:
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)

    def keep_evicting() -> None:
        while not stop.wait(_EVICT_SECONDS):
            evict()

    for descriptor in descriptors:
        os.fsync(descriptor)
    evict()
    stop = threading.Event()
    thread = threading.Thread(target=keep_evicting)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def _block_bytes(workload: Workload) -> int:
    """Tiny rows come back a band at a time, or a part of one."""
    depth = next(dataset.chunks[0] for dataset in workload.datasets())
    return int(min(tuning.DISK_BLOCK_BYTES, depth * workload.nbytes // workload.samples))


def _disk_rate(descriptor: int, nbytes: int, size: int) -> float:
    """Bytes a second, over two passes."""

    def read(offsets: np.ndarray) -> int:
        buffer = bytearray(size)
        return sum(os.preadv(descriptor, [buffer], offset) for offset in offsets.tolist())

    rng = np.random.default_rng(SEED)
    offsets = np.concatenate([rng.permutation(nbytes // size) for _ in range(2)]) * size
    start = time.perf_counter()
    with ThreadPoolExecutor(_DEPTH) as pool:
        total = sum(pool.map(read, (offsets[thread::_DEPTH] for thread in range(_DEPTH))))
    return total / (time.perf_counter() - start)


def _convert(workload: Single, folder: Path) -> Single:
    copy = dataclasses.replace(workload, folder=folder, storage={}, axis=0)
    with h5py.File(workload.path) as source, h5py.File(copy.path, "w") as target:
        data = source["data"]
        flat = target.create_dataset("data", (workload.count, *workload.sample_shape), data.dtype)
        depth = data.chunks[workload.axis] if data.chunks else 1
        step = depth * max(1, _COPY_BYTES * workload.count // (depth * data.nbytes))
        for start in range(0, workload.count, step):
            rows = slice(start, start + step)
            flat[rows] = np.moveaxis(data[workload.along(rows)], workload.axis, 0)
    return copy
