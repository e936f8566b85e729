"""What every contender shares: the order, the consumer, the page cache and the check."""

import os
import time
from collections.abc import Iterable, Sequence
from typing import Any

import h5py
import numpy as np

from benchmarks.workloads import SEED, Array, Workload
from h5prefetch.system import machine

CORES = machine.cores()
_PAGE = 4096
_CHECK_SECONDS = 0.3


def shuffled(workload: Workload, batch: int, epoch: int = 0) -> list[Array]:
    order = np.random.default_rng([SEED, epoch]).permutation(workload.samples)
    return [order[start : start + batch] for start in range(0, len(order), batch)]


def consume(batch: Sequence[Any]) -> int:
    """Read one byte of every page, so that no one gains by mapping lazily. Returns the samples."""
    for values in batch:
        if isinstance(values, list):
            for value in values:
                bytes(memoryview(value).cast("B")[::_PAGE])
        else:
            np.asarray(values).ravel(order="K").view(np.uint8)[::_PAGE].max()
    return len(batch[0])


def time_epoch(batches: Iterable[Sequence[Any]], samples: int) -> float:
    """The seconds that it takes to consume an epoch, which must have that many samples."""
    start = time.perf_counter()
    delivered = sum(map(consume, batches))
    seconds = time.perf_counter() - start
    if delivered != samples:
        raise SystemExit(f"an epoch had {delivered:,} samples, not {samples:,}")
    return seconds


def check(workload: Workload, who: str, samples: Array, batch: Sequence[Any]) -> None:
    """Compare a batch with h5py, in random order for as long as is cheap: one sample at least."""
    deadline = time.monotonic() + _CHECK_SECONDS
    for place in np.random.default_rng(SEED).permutation(len(samples)).tolist():
        pieces = workload.pieces(int(samples[place]))
        for values, (name, path, index) in zip(batch, pieces, strict=True):
            with h5py.File(name) as file:
                if not np.array_equal(values[place], file[path][index]):
                    raise SystemExit(f"{who} misread sample {samples[place]} of {workload.name}")
        if time.monotonic() > deadline:
            return


def warm(workload: Workload) -> None:
    buffer = bytearray(1 << 20)
    for name in workload.files:
        with open(name, "rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def chill(workload: Workload) -> None:
    """Drop the workload's files from the page cache."""
    for name in workload.files:
        with open(name, "rb") as file:
            # Pages that are still dirty would stay.
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
