"""The strongest peer: what someone who knows the order can do with h5py alone.

It takes a budget's worth of the shuffle, reads each band of chunks once, a large one in stripes,
and picks the rows. A process for each core fills the one buffer, so more cores add no decodes.
"""

import itertools
import math
import mmap
import multiprocessing
import time
from collections.abc import Iterator
from typing import Any

import h5py
import numpy as np

from benchmarks.timing import CORES, check, consume, warm
from benchmarks.workloads import SEED, Array, Single, Workload

_READ_BYTES = 1 << 20
"""Thin bands are read several at a time, up to this, which the processor's cache holds."""
_SMALL_ROW = 4096
_forked: "Buffer"


def suits(workload: Workload) -> bool:
    """Whether a read for one sample brings in others too. Elsewhere a buffer saves nothing."""
    if not isinstance(workload, Single):
        return False
    chunks = next(dataset.chunks for dataset in workload.datasets())
    return chunks[workload.axis] > 1 if chunks else workload.nbytes < _SMALL_ROW * workload.samples


def rate(workload: Single, budget: int) -> float:
    """Samples a second over a whole epoch, with the better of one process and one a core."""
    rates = []
    for processes in {1, CORES}:
        warm(workload)
        buffer = Buffer(workload, budget, processes)
        start = time.perf_counter()
        samples = sum(consume([values]) for _, values in buffer.epoch())
        rates.append(samples / (time.perf_counter() - start))
        check(workload, "buffered", buffer.last[0], [buffer.last[1]])
    return max(rates)


class Buffer:
    def __init__(self, workload: Single, budget: int, processes: int) -> None:
        self._workload, self._processes = workload, processes
        chunks = next(dataset.chunks for dataset in workload.datasets())
        row_bytes, shape = workload.nbytes // workload.samples, workload.sample_shape
        depth = chunks[workload.axis] if chunks else 1
        self._depth = depth * max(1, _READ_BYTES // (depth * row_bytes))
        across = [*chunks[: workload.axis], *chunks[workload.axis + 1 :]] if chunks else shape
        # Cut along one more axis, until the stripes in hand take a sixteenth of the budget.
        self._stripe = list(shape)
        for axis, length in enumerate(across):
            if self._stripe_bytes > max(_READ_BYTES, budget // 16 // processes):
                self._stripe[axis] = length
        room = (budget - processes * self._stripe_bytes) // row_bytes
        fills = math.ceil(workload.samples / max(room, workload.batch))
        self._size = math.ceil(workload.samples / fills / workload.batch) * workload.batch
        self._values = _shared((self._size, *shape), workload.dtype)
        self._rows = _shared((self._size,), "i8")

    @property
    def _stripe_bytes(self) -> int:
        return self._depth * math.prod(self._stripe) * np.dtype(self._workload.dtype).itemsize

    def epoch(self) -> Iterator[tuple[Array, Array]]:
        global _forked
        _forked, batch = self, self._workload.batch
        order = np.random.default_rng(SEED).permutation(self._workload.samples)
        with multiprocessing.get_context("fork").Pool(self._processes) as pool:
            for first in range(0, len(order), self._size):
                count = min(self._size, len(order) - first)
                self._rows[:count] = order[first : first + count]
                pool.starmap(_fill, [(count, share) for share in range(self._processes)])
                for start in range(0, count, batch):
                    taken = slice(start, min(start + batch, count))
                    self.last = self._rows[taken], self._values[taken]
                    yield self.last

    def fill(self, count: int, share: int) -> None:
        """Processes divide the stripes between them, or the bands if those are read whole."""
        workload, bands = self._workload, self._rows[:count] // self._depth
        cuts = zip(workload.sample_shape, self._stripe, strict=True)
        axes = ([slice(at, at + step) for at in range(0, end, step)] for end, step in cuts)
        stripes = list(itertools.product(*axes))
        if len(stripes) >= self._processes:
            stripes, places = stripes[share :: self._processes], np.arange(count)
        else:
            places = np.flatnonzero(bands % self._processes == share)
        # In the narrowest type, NumPy sorts by radix.
        bands = bands[places].astype(np.min_scalar_type(workload.samples // self._depth))
        places, ends = places[bands.argsort(kind="stable")], np.bincount(bands).cumsum()
        with h5py.File(workload.path, rdcc_nbytes=0) as file:
            data = file["data"]
            for band, own in enumerate(np.split(places, ends[:-1])):
                first = band * self._depth
                for stripe in stripes if len(own) else ():
                    index = list(stripe)
                    index.insert(workload.axis, slice(first, first + self._depth))
                    self._pick(data[tuple(index)], self._rows[own] - first, own, stripe)

    def _pick(self, read: Array, rows: Array, places: Array, stripe: tuple[slice, ...]) -> None:
        if self._workload.axis == 0 and read.shape[1:] == self._values.shape[1:]:
            _whole_rows(self._values)[places] = _whole_rows(read).take(rows)
        else:
            self._values[(places, *stripe)] = np.moveaxis(read, self._workload.axis, 0)[rows]


def _fill(count: int, share: int) -> None:
    _forked.fill(count, share)


def _shared(shape: tuple[int, ...], dtype: Any) -> Array:
    memory = mmap.mmap(-1, math.prod(shape) * np.dtype(dtype).itemsize)
    return np.frombuffer(memory, dtype).reshape(shape)


def _whole_rows(array: Array) -> Array:
    """Each row as one element, which NumPy moves with one copy."""
    return array.reshape(-1).view(f"V{array[0].nbytes}")
