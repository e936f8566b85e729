"""Finds objects in HDF5's global heaps, where variable-length values are stored.

Only a walk from a heap's start tells where an object lies. All the heaps of a slot are walked
side by side, so that each round of reads is one call, however slow the storage.
"""

import numpy as np

from h5prefetch.chunks.grid import damage
from h5prefetch.errors import Error
from h5prefetch.model.arrays import Array, offsets
from h5prefetch.native import kernel
from h5prefetch.planner import tuning
from h5prefetch.system.memory import Region
from h5prefetch.transfer.reading import RunReader

HEADER_BYTES = 16
"""Of a heap, and of each object in its chain, which is padded to 8 bytes."""
_HEAD = np.dtype([("signature", "S5"), ("", "V3"), ("size", "<i8"), ("first", "V16")])
_SIGNATURE = b"GCOL\x01"
_STRETCH_BYTES = 64 << 10
"""HDF5 grows a heap no further than this, unless a single object needs it."""
_HOPS = 3
"""So many large objects are passed by their headers alone. Each costs a round of reads."""
_PLACE, _LENGTH, _OFFSET, _FIRST, _STOP, _LEFT = range(6)


class HeapSearch:
    """For distinct objects, sorted by file, then their heap's offset, then their index.

    Afterwards each has a start and a size, or else a start of -1 and an `error`.
    """

    def __init__(self, reader: RunReader, file: Array, heap: Array, index: Array) -> None:
        self._reader, self._index = reader, index
        self.starts, self.sizes = np.full(len(index), -1), np.zeros(len(index), np.int64)
        changes = (np.diff(file, prepend=-1) != 0) | (np.diff(heap, prepend=-1) != 0)
        self._edges = np.append(np.flatnonzero(changes), len(index))
        first, stop = self._edges[:-1], self._edges[1:]
        self._file, self._heap = file[first], heap[first]
        self._ends = np.zeros(len(first), np.int64)
        """Zero for a heap that cannot be read."""
        self._lines = np.zeros((len(first), 6), np.int64)
        self._lines[:, _OFFSET:] = np.array(
            [self._heap + HEADER_BYTES, first, stop, stop - first]
        ).T

    def run(self, file_sizes: Array, buffer_bytes: int) -> None:
        lines, hops = self._lines, _HOPS
        before = lines[:, _OFFSET].copy()
        self._open(file_sizes[self._file] - self._heap)
        buffer = np.empty(max(buffer_bytes, _STRETCH_BYTES), np.uint8)
        while True:
            room = self._ends - lines[:, _OFFSET]
            heaps = np.flatnonzero((lines[:, _LEFT] > 0) & (room >= HEADER_BYTES))
            if not len(heaps):
                break
            # Large objects keep company, and are not worth reading through.
            beyond = lines[:, _OFFSET] - before - lines[:, _LENGTH]
            hop = (beyond >= tuning.OWN_READ_BYTES) & (hops > 0)
            lines[:, _LENGTH] = np.where(hop, HEADER_BYTES, room.clip(0, _STRETCH_BYTES))
            before, hops = lines[:, _OFFSET].copy(), hops - 1
            self._walk(heaps, buffer)
        self.starts[self.starts + self.sizes > self._ends.repeat(np.diff(self._edges))] = -1

    def error(self, position: int) -> Error:
        heap = int(self._edges.searchsorted(position, "right")) - 1
        offset = self._heap[heap]
        if error := self._reader.errors.get(self._file[heap]):
            return error
        if not self._ends[heap]:
            return damage(f"there is no heap at offset {offset}")
        return damage(f"the heap at offset {offset} has no sound object {self._index[position]}")

    def _open(self, room: Array) -> None:
        """Read each heap's header, and that of its first object. `room` is what its file leaves."""
        heaps = np.flatnonzero(room >= _HEAD.itemsize)
        heads = np.zeros(len(heaps), _HEAD)
        data, places = heads.view(np.uint8), np.arange(len(heaps)) * _HEAD.itemsize
        sizes = np.full(len(heaps), _HEAD.itemsize)
        self._reader.read(self._file[heaps], (self._heap[heaps], sizes, places), Region(data))
        size = heads["size"]
        sound = (heads["signature"] == _SIGNATURE) & (size > 0) & (size <= room[heaps])
        self._ends[heaps[sound]] = (self._heap[heaps] + size)[sound]
        self._lines[heaps, _PLACE], self._lines[heaps, _LENGTH] = (
            places + HEADER_BYTES,
            HEADER_BYTES,
        )
        self._walk_read(heaps[sound], data)

    def _walk(self, heaps: Array, buffer: Array) -> None:
        edges, first = offsets(self._lines[heaps, _LENGTH]), 0
        while first < len(heaps):
            stop = int(edges.searchsorted(edges[first] + len(buffer), "right")) - 1
            lot = heaps[first:stop]
            self._lines[lot, _PLACE] = edges[first:stop] - edges[first]
            places, sizes, starts = self._lines[lot, :_FIRST].T.copy()
            self._reader.read(self._file[lot], (starts, sizes, places), Region(buffer))
            self._walk_read(lot, buffer)
            first = stop

    def _walk_read(self, heaps: Array, data: Array) -> None:
        lines = self._lines[heaps]
        kernel.loops.walk_heaps(data, lines, self._index, self.starts, self.sizes)
        self._lines[heaps] = lines
        if self._reader.errors:
            self._ends[np.isin(self._file, list(self._reader.errors))] = 0
