"""One GPU's memory in the daemon: rings of slots and cached tables, under one budget.

All of it calls CUDA, so it runs on the upload threads. The event loop only reads the figures.
"""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple, TypeVar

import numpy as np

from h5prefetch.errors import DeviceError
from h5prefetch.gpu.cuda import Gpu
from h5prefetch.gpu.device_array import DeviceArray
from h5prefetch.gpu.rows import best_mover
from h5prefetch.gpu.segment import DeviceSegment, rounded
from h5prefetch.model.arrays import Array
from h5prefetch.model.status import DeviceStatus
from h5prefetch.planner.device import DeviceBudget
from h5prefetch.planner.table import Table

T = TypeVar("T")

_UPLOADED_BYTES = 32 << 10
"""A field with batches this small is uploaded each time. A gather waits for the trainer's turn."""


@dataclass(slots=True, eq=False)
class Cached:
    """A table on the GPU. A row that is `valid` stays so for as long as anyone uses the table."""

    memory: DeviceArray | None
    """None once it is evicted, so that a stray reference neither keeps nor frees it."""
    valid: Array


class GpuMemory:
    def __init__(self, gpu: Gpu, limit: int, cufile_bytes: int = 0) -> None:
        self.gpu = gpu
        self.budget = DeviceBudget(limit, rounded(gpu, 1))
        self.budget.ring_bytes += cufile_bytes  # Its pool is never given back.
        self.mover = best_mover(gpu)
        self._tables: dict[Hashable, Cached] = {}
        self._lock = threading.RLock()

    def status(self) -> DeviceStatus:
        budget = self.budget
        return DeviceStatus(
            uuid=self.gpu.uuid,
            name=self.gpu.name,
            bytes_used=budget.used,
            bytes_limit=max(budget.limit, budget.used),
            cache_bytes=budget.cache_bytes,
        )

    def can_cache(self, table: Table, batch_bytes: int) -> bool:
        fit = table.uniform_bytes >= self.mover.least_row_bytes and table.starts[-1] > 0
        return fit and batch_bytes > _UPLOADED_BYTES

    def admit(
        self, slot_bytes: int, depth: int, tables: Mapping[Hashable, Table]
    ) -> tuple[list[DeviceSegment], dict[Hashable, Cached]]:
        """A ring's segments, and the tables that fit. A crowded GPU gives fewer of both."""
        sizes = {key: int(each.starts[-1]) * each.uniform_bytes for key, each in tables.items()}
        with self._lock:
            planned, kept = self.budget.admit(slot_bytes, depth, sizes)
            self._evict()
            try:
                segments = self._segments(planned)
            except DeviceError:
                tier = self.budget.tables
                for key in kept:
                    (tier.leave if key in self._tables else tier.forget)(key)
                raise
            for key in kept:
                self._keep(key, sizes[key], int(tables[key].starts[-1]))
            return segments, {key: self._tables[key] for key in kept if key in self._tables}

    def free(self, segment: DeviceSegment) -> None:
        with contextlib.suppress(DeviceError):
            self.gpu.synchronize()  # So that it is unmapped here and now.
        segment.close()
        with self._lock:
            self.budget.give_segment(segment.size)

    def leave(self, keys: list[Hashable]) -> None:
        with self._lock:
            for key in keys:
                self.budget.tables.leave(key)
            self._evict()

    def resize(self, limit: int) -> None:
        with self._lock:
            self.budget.limit = limit
            self._evict()

    def _segments(self, sizes: list[int]) -> list[DeviceSegment]:
        segments: list[DeviceSegment] = []
        try:
            for size in sizes:
                segments.append(self._allocate(DeviceSegment.create, size))
        except DeviceError:
            self.budget.give_segment(sum(sizes[len(segments) :]))
            if not segments:
                raise
        return segments

    def _keep(self, key: Hashable, nbytes: int, rows: int) -> None:
        if key not in self._tables:
            try:
                self._tables[key] = Cached(self._allocate(_bytes, nbytes), np.zeros(rows, bool))
            except DeviceError:
                self.budget.tables.forget(key)

    def _allocate(self, make: Callable[[Gpu, int], T], nbytes: int) -> T:
        try:
            return make(self.gpu, nbytes)
        except DeviceError:
            # Others have filled the GPU, and what nobody uses is all that there is to give.
            self._evict(everything=True)
            return make(self.gpu, nbytes)

    def _evict(self, everything: bool = False) -> None:
        for key in self.budget.evict(everything):
            self._tables.pop(key).memory = None


class RingPlace(NamedTuple):
    segment: int
    offset: int


class Ring:
    """One loader's slots on the GPU, all of one size. They come back in any order."""

    def __init__(self, gpu_memory: GpuMemory, depth: int) -> None:
        self._gpu_memory, self.depth = gpu_memory, depth
        self.segments: dict[int, DeviceSegment] = {}
        self.slot_bytes = self.slots = 0
        self.free: deque[RingPlace] = deque()
        self.taken: dict[int, RingPlace] = {}
        """By slot number."""
        self.retired: list[int] = []
        """Segments that the client has yet to be told to let go of."""
        self._live: list[int] = []
        self._numbers = count()

    def adopt(self, slot_bytes: int, segments: list[DeviceSegment]) -> None:
        for segment in segments:
            self._live.append(number := next(self._numbers))
            self.segments[number] = segment
            offsets = range(0, segment.size - slot_bytes + 1, slot_bytes)[: self.depth]
            self.free.extend(RingPlace(number, offset) for offset in offsets)
        self.slot_bytes, self.slots = slot_bytes, len(self.free)

    def widen(self, slot_bytes: int) -> None:
        """Make room for a larger slot. If that raises, the ring has no slots until it succeeds."""
        self.retired += self._live
        self._live, self.slot_bytes, self.slots = [], 0, 0
        self.free.clear()
        self._free_unused()
        # Sizes that vary will soon vary a little more.
        roomy = slot_bytes + slot_bytes // 1024 * 256
        if self._gpu_memory.budget.rounded(roomy) <= self._gpu_memory.budget.room:
            slot_bytes = roomy
        self.adopt(slot_bytes, self._gpu_memory.admit(slot_bytes, self.depth, {})[0])

    def take(self, number: int) -> RingPlace:
        place = self.taken[number] = self.free.popleft()
        return place

    def give(self, number: int) -> None:
        if (place := self.taken.pop(number, None)) is None:
            return
        if place.segment in self._live:
            self.free.append(place)
        else:
            self._free_unused()

    def close(self) -> None:
        """Slots that the client has are its own from here on."""
        self._live = []
        self.taken.clear()
        self._free_unused()

    def _free_unused(self) -> None:
        used = {*self._live, *(place.segment for place in self.taken.values())}
        for number in self.segments.keys() - used:
            self._gpu_memory.free(self.segments.pop(number))


def _bytes(gpu: Gpu, nbytes: int) -> DeviceArray:
    return DeviceArray.empty(gpu, (nbytes,), np.uint8)
