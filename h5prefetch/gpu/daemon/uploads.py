"""Fills one loader's device slots, in order, on a thread and a stream of its own.

A row reaches its slot by one of three routes: from the host slot that the planner filled, from
the device cache, or straight from its file. Rows of the disk cache come by the first, since
their checksums are verified on the host.
"""

import contextlib
import logging
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from h5prefetch.errors import BudgetError, DeviceError, Error, Failure
from h5prefetch.gpu.arrays import ALIGNMENT
from h5prefetch.gpu.daemon.memory import Cached, GpuMemory, Ring
from h5prefetch.gpu.device_array import DeviceArray
from h5prefetch.gpu.segment import Pins
from h5prefetch.gpu.streams import Stream
from h5prefetch.model.arrays import Array, round_up, run_edges
from h5prefetch.model.status import Tally
from h5prefetch.planner.demand import Demand
from h5prefetch.planner.table import Table
from h5prefetch.planner.window import Slot, Window
from h5prefetch.storage.kvikio_reader import KvikioReader
from h5prefetch.system.memory import HostSegment
from h5prefetch.user.outputs import is_numeric
from h5prefetch.wire import protocol

log = logging.getLogger(__name__)

_AHEAD_SLOTS = 5
"""Beyond those that the user holds: three announced, and two that the GPU is still reading."""
_PINNED_BYTES = 128 << 10
"""The driver stages smaller copies about as fast as it sends page-locked ones."""


class DirectReads(NamedTuple):
    """How rows go from their files straight to a GPU."""

    reader: KvikioReader
    least_row_bytes: int


@dataclass(slots=True)
class FieldRows:
    """A field's rows in one slot, which the planner forgets."""

    rows: Array
    real: Array
    """False for rows of zeros."""
    skip: Array
    """True for rows that are not in the host slot."""


@dataclass(slots=True, eq=False)
class RoutedSlot(Slot):
    routes: dict[int, FieldRows] = field(default_factory=dict)


@dataclass(slots=True)
class Upload:
    """What became of a slot."""

    slot: RoutedSlot
    place: protocol.DevicePlace | None = None
    descriptor: int | None = None
    """Of a segment that is new to the client. Whoever gets this closes it."""
    retired: list[int] = field(default_factory=list)
    failures: list[tuple[int, int, Failure]] = field(default_factory=list)
    """As `Slot.fail` takes them."""
    hits: int = 0
    tally: Tally = field(default_factory=Tally)


class Uploader:
    """Only `route` may be called from another thread than the one that made it."""

    def __init__(
        self,
        gpu_memory: GpuMemory,
        direct: DirectReads | None,
        window: Window,
        user: int,
        done: Callable[[Upload], None],
        stuck: Callable[[int], None],
    ) -> None:
        """`stuck` is told of a slot that does not fit unless the client releases others."""
        self._gpu_memory, self._direct, self._done, self._stuck = gpu_memory, direct, done, stuck
        lanes = [lane for lane in window.lanes if is_numeric(lane.table.dtype)]
        self._lanes = {lane.index: lane for lane in lanes}
        self._stream = Stream(gpu_memory.gpu)
        segment: HostSegment = window.memory
        self._host, self._pins = segment.pointer, Pins(gpu_memory.gpu, segment)
        self._queue: deque[RoutedSlot] = deque()
        self._known: set[int] = set()
        self._ring = Ring(gpu_memory, window.hold + _AHEAD_SLOTS)

        sizes = {lane: int(window.batch_samples * lane.sample_bytes) for lane in lanes}
        cacheable = [lane for lane in lanes if gpu_memory.can_cache(lane.table, sizes[lane])]
        keys = {lane.index: _key(user, lane.table) for lane in cacheable}
        size = _lay_out(sizes.values())[-1]
        tables = {keys[lane.index]: lane.table for lane in cacheable}
        segments, kept = gpu_memory.admit(size, self._ring.depth, tables)
        self._ring.adopt(size, segments)
        self._keys = list(kept)
        self._cached = {index: kept[key] for index, key in keys.items() if key in kept}

    def route(self, index: int, demand: Demand) -> FieldRows | None:
        """Keep the planner from the rows that do not go by way of the host."""
        table, cached = demand.table, self._cached.get(index)
        direct = self._direct if index in self._lanes and table.any_to_device else None
        if not (demand.count and (direct or cached)):
            return None
        rows = demand.rows
        real = np.ones(len(rows), bool) if demand.zero is None else ~demand.zero
        skip = cached.valid[rows] if cached else np.zeros(len(rows), bool)
        if direct:
            parts = table.part_of_row(rows)
            skip |= table.to_device[parts] & (table.row_bytes[parts] >= direct.least_row_bytes)
        skip &= real
        demand.skip = skip if skip.any() else None
        return FieldRows(rows, real, skip)

    def add(self, slot: RoutedSlot) -> None:
        self._queue.append(slot)
        self._drain()

    def release(self, numbers: list[int]) -> None:
        for number in numbers:
            self._ring.give(number)
        self._drain()

    def drop_before(self, number: int) -> None:
        while self._queue and self._queue[0].number < number:
            self._done(Upload(self._queue.popleft()))
        self._drain()

    def give_up(self, number: int) -> None:
        if self._queue and self._queue[0].number == number:
            self._drain(patient=False)

    def unpin(self, offset: int) -> None:
        self._pins.unpin(offset)

    def close(self) -> None:
        self._queue.clear()
        self._pins.close()
        self._stream.close()
        self._ring.close()
        self._gpu_memory.leave(self._keys)

    def _drain(self, patient: bool = True) -> None:
        while self._queue:
            upload = Upload(self._queue[0])
            try:
                if not self._try(upload, patient):
                    return
            except Exception as error:
                if not isinstance(error, Error):
                    log.exception("an upload failed")
                upload.failures.append((0, 0, Failure.of(error)))
            self._queue.popleft()
            self._done(upload)
            patient = True

    def _try(self, upload: Upload, patient: bool) -> bool:
        """False if the slot has to wait for room."""
        slot, ring = upload.slot, self._ring
        *starts, size = _lay_out(slot.demands[index].nbytes for index in self._lanes)
        if not (size and slot.size):
            return True
        if size > ring.slot_bytes:
            try:
                ring.widen(size)
            except (BudgetError, DeviceError):
                if not (patient and ring.taken):
                    raise
                self._stuck(slot.number)
                return False
        if not ring.free:
            return False
        number, offset = ring.take(slot.number)
        segment = ring.segments[number]
        places = {index: offset + at for index, at in zip(self._lanes, starts, strict=True)}
        self._fill(upload, segment.view(0, segment.size), places)
        if number not in self._known:
            upload.descriptor = segment.export()
            self._known.add(number)
        upload.place = protocol.DevicePlace(number, segment.size, places, ring.slots)
        upload.retired, ring.retired = ring.retired, []
        return True

    def _fill(self, upload: Upload, memory: DeviceArray, places: dict[int, int]) -> None:
        began, slot = time.perf_counter(), upload.slot
        filled: list[tuple[Cached, Array]] = []
        try:
            for index, place in places.items():
                target = memory.view(place, slot.demands[index].nbytes)
                self._upload(slot, index, target)
                if index in slot.routes:
                    filled += self._complete(upload, index, target)
        finally:
            self._stream.synchronize()
        for cached, rows in filled:
            cached.valid[rows] = True
        upload.tally.copy_seconds = time.perf_counter() - began - upload.tally.read_seconds

    def _upload(self, slot: RoutedSlot, index: int, target: DeviceArray) -> None:
        """One copy, from the first row that the host slot has to the last."""
        demand, route = slot.demands[index], slot.routes.get(index)
        start, stop = 0, demand.nbytes
        if route is not None and route.skip.any():
            present = np.flatnonzero(~route.skip)
            if not len(present):
                return
            edges = np.append(demand.places, stop)
            start, stop = int(edges[present[0]]), int(edges[present[-1] + 1])
        if slot.size >= _PINNED_BYTES:
            with contextlib.suppress(DeviceError):  # The copy is slower, and no less right.
                self._pins.pin(slot.offset, slot.size)
        source = self._host + slot.offset + slot.starts[index] + start
        self._gpu_memory.gpu.copy_to_device(
            target.pointer + start, source, stop - start, self._stream.handle
        )

    def _complete(
        self, upload: Upload, index: int, target: DeviceArray
    ) -> list[tuple[Cached, Array]]:
        """Bring in the skipped rows, and write the new ones through to the cache."""
        slot, cached = upload.slot, self._cached.get(index)
        route, size = slot.routes[index], slot.demands[index].table.uniform_bytes
        rows = route.rows.astype(np.int64, copy=False)
        valid = cached.valid[rows] if cached else np.zeros(len(rows), bool)
        if len(direct := np.flatnonzero(route.skip & ~valid)):
            self._read(upload, index, direct, target)
        if cached is None or cached.memory is None:
            return []
        move, table = self._gpu_memory.mover.move, cached.memory.pointer
        if len(hits := np.flatnonzero(route.skip & valid)):
            move(target.pointer, hits, table, rows[hits], size, self._stream)
            upload.hits += len(hits)
        new = np.flatnonzero(route.real & ~valid)
        if not len(new) or slot.failures or upload.failures:
            return []
        move(table, rows[new], target.pointer, new, size, self._stream)
        return [(cached, rows[new])]

    def _read(self, upload: Upload, index: int, items: Array, target: DeviceArray) -> None:
        """All of a field's reads are in flight together, whichever files they are in."""
        assert self._direct is not None
        began, demand = time.perf_counter(), upload.slot.demands[index]
        table, route = demand.table, upload.slot.routes[index]
        if not route.skip.all():  # kvikio waits for no stream, and the upload may span its rows.
            self._stream.synchronize()
        parts = np.broadcast_to(table.part_of_row(route.rows[items]), len(items))
        rows, sizes = route.rows[items] - table.starts[parts], table.row_bytes[parts]
        files, places = table.file[parts], demand.places[items]
        starts = table.offset[parts] + rows * sizes
        order = np.argsort(files, kind="stable")
        groups = [order[a:b] for a, b in pairwise(run_edges(files[order]).tolist())]
        reads = [
            (table.files[files[own[0]]], *_runs(starts[own], sizes[own], places[own], target))
            for own in groups
        ]
        for number, error in self._direct.reader.read_files(reads).items():
            first = groups[number][0]
            words = f"cannot read row {rows[first]} of {table.parts[parts[first]].layout}: {error}"
            upload.failures.append((index, int(places[first]), Failure.of(type(error)(words))))
        upload.tally.reads += len(items)
        upload.tally.bytes_read += int(sizes.sum())
        upload.tally.read_seconds += time.perf_counter() - began


def _runs(
    starts: Array, sizes: Array, places: Array, target: DeviceArray
) -> tuple[list[int], list[DeviceArray]]:
    """Rows that follow each other both in the file and in the slot are one read."""
    apart = (np.diff(starts) != sizes[:-1]) | (np.diff(places) != sizes[:-1])
    heads = np.flatnonzero(np.append(True, apart))
    views = map(target.view, places[heads].tolist(), np.add.reduceat(sizes, heads).tolist())
    return starts[heads].tolist(), list(views)


def _key(user: int, table: Table) -> Hashable:
    # Rows enter the cache through slots that their client can write to, so users share none.
    return user, frozenset(enumerate(part.key for part in table.parts))


def _lay_out(sizes: Iterable[int]) -> list[int]:
    """Where each field starts, then the slot's size."""
    edges = [0]
    for size in sizes:
        edges.append(edges[-1] + round_up(size, ALIGNMENT))
    return edges
