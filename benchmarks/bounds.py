"""Rates that no loader of a shuffle from files can be expected to pass."""

import itertools
import os
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import imagecodecs
import numpy as np

from benchmarks.timing import CORES, check, chill, consume, shuffled, warm
from benchmarks.workloads import SEED, Single, Workload

_BLOCK = 1 << 20
_SECONDS = 1.0


class _Extent(NamedTuple):
    file: str
    offset: int
    stored: int
    inflated: int
    """0 for bytes that are stored as they are."""


def floor(workload: Workload) -> float:
    """Samples a second with every stored byte read and inflated once, in order, on all cores."""
    extents = _extents(workload)
    shares = [
        extents[len(extents) * core // CORES : len(extents) * (core + 1) // CORES]
        for core in range(CORES)
    ]
    warm(workload)
    passes: list[float] = []
    with ThreadPoolExecutor(CORES) as pool:
        while sum(passes) < _SECONDS:
            start = time.perf_counter()
            list(pool.map(_read, filter(None, shares)))
            passes.append(time.perf_counter() - start)
    return workload.samples / min(passes)


def in_ram(workload: Workload) -> float:
    """Samples a second by `np.take` on one thread, from the whole data held sample-major."""
    take = workload.in_ram()
    order = shuffled(workload, workload.batch)
    check(workload, "np.take", order[0], take(order[0]))
    samples, start = 0, time.perf_counter()
    while (seconds := time.perf_counter() - start) < _SECONDS:
        samples += sum(consume(take(batch)) for batch in order)
    return samples / seconds


def sample_ranges(workload: Workload) -> list[tuple[int, int]]:
    """The offset and size of each chunk, or of each contiguous row, of a single dataset."""
    if not isinstance(workload, Single):
        return []
    extents, size = _extents(workload), workload.nbytes // workload.samples
    if workload.chunks:
        return [(extent.offset, extent.stored) for extent in extents]
    return [(extents[0].offset + row * size, size) for row in range(workload.samples)]


def cold_read(workload: Workload, ranges: list[tuple[int, int]], depth: int) -> float:
    """Samples a second if these ranges are only read, shuffled, with the file out of memory."""
    shuffled_ranges = np.random.default_rng(SEED).permutation(ranges)

    def read(share: Any) -> None:
        buffer = np.empty(share[:, 1].max(initial=0), np.uint8)
        for offset, size in share.tolist():
            os.preadv(file.fileno(), [buffer[:size]], offset)

    chill(workload)
    with open(workload.path, "rb", buffering=0) as file, ThreadPoolExecutor(depth) as pool:
        start = time.perf_counter()
        list(pool.map(read, np.array_split(shuffled_ranges, depth)))
        return workload.samples / (time.perf_counter() - start)


def _extents(workload: Workload) -> list[_Extent]:
    extents = []
    for dataset in workload.datasets():
        name = dataset.file.filename
        if dataset.chunks:
            size = int(np.prod(dataset.chunks)) * dataset.dtype.itemsize
            chunks: list[Any] = []
            dataset.id.chunk_iter(chunks.append)
            extents += [
                _Extent(name, chunk.byte_offset, chunk.size, 0 if chunk.filter_mask else size)
                for chunk in chunks
            ]
        else:
            offset, size = dataset.id.get_offset(), dataset.nbytes
            starts = range(0, size, _BLOCK)
            extents += [_Extent(name, offset + at, min(_BLOCK, size - at), 0) for at in starts]
    return sorted(extents)


def _read(extents: list[_Extent]) -> None:
    stored = np.empty(max(extent.stored for extent in extents), np.uint8)
    inflated = np.empty(max(extent.inflated for extent in extents), np.uint8)
    for name, run in itertools.groupby(extents, key=lambda extent: extent.file):
        with open(name, "rb", buffering=0) as file:
            for extent in run:
                os.preadv(file.fileno(), [stored[: extent.stored]], extent.offset)
                if extent.inflated:
                    imagecodecs.deflate_decode(stored[: extent.stored], out=inflated)
