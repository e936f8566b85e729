"""Where each chunk of a dataset is stored."""

import math
import threading
from collections import OrderedDict
from collections.abc import Iterable
from concurrent.futures import Future
from typing import Any

import numpy as np
from numpy.typing import NDArray

from h5prefetch.errors import DamagedError
from h5prefetch.hdf5.grid import cell_counts
from h5prefetch.hdf5.requests import Index, Node, Workers
from h5prefetch.layout import Layout

IDLE_BYTES = 16 << 20
_OVERHEAD_BYTES = 1024  # An index's arrays and its key, however few its chunks.

Entry = tuple[int, int, int, int]
"""A stored chunk: its offset, size and filter mask, and its position in the query."""


class ChunkIndex:
    """Arrays with an entry for each stored chunk, in the order of their cell numbers."""

    __slots__ = ("_masks", "_numbers", "_offsets", "_sizes", "nbytes")

    def __init__(self, frames: list[bytes], cells: int) -> None:
        """Takes over `frames`, the answer to an `Index` request, freeing them as it goes."""
        counts = [len(frame) // 8 for frame in frames[::4]]
        numbers, *columns = (_column(frames, i, counts) for i in range(4))
        if not _ascends(numbers):
            order = np.argsort(numbers)
            numbers = numbers[order]
            columns = [column[order] for column in columns]
            if not _ascends(numbers):
                raise DamagedError("the index lists a chunk twice")
        self._offsets, self._sizes, self._masks = columns
        self._numbers = None if len(numbers) == cells else numbers.view(np.int64)
        self.nbytes = _OVERHEAD_BYTES + sum(column.nbytes for column in columns)
        self.nbytes += 0 if self._numbers is None else numbers.nbytes

    def find(self, numbers: NDArray[np.int64]) -> tuple[list[Entry], list[int]]:
        """The stored cells in file order, and the positions of those never written."""
        positions: Iterable[int]
        if self._numbers is None:
            rows, positions, unwritten = numbers, range(len(numbers)), []
        elif not len(self._numbers):
            return [], list(range(len(numbers)))
        else:
            rows = self._numbers.searchsorted(numbers)
            stored = self._numbers.take(rows, mode="clip") == numbers
            rows = rows[stored]
            positions, unwritten = stored.nonzero()[0].tolist(), (~stored).nonzero()[0].tolist()
        offsets, sizes, masks = self._offsets[rows], self._sizes[rows], self._masks[rows]
        entries = zip(offsets.tolist(), sizes.tolist(), masks.tolist(), positions, strict=True)
        return sorted(entries), unwritten


class ChunkIndexes:
    """Builds each index once, and shares it.

    An index is in use from a `get` until `forget`. After that it is kept while it is among the
    most recent `idle_bytes`.
    """

    def __init__(self, workers: Workers, idle_bytes: int = IDLE_BYTES) -> None:
        self._workers = workers
        self._idle_limit = idle_bytes
        self._lock = threading.Lock()
        self._used: dict[Layout, ChunkIndex | None] = {}
        self._idle: OrderedDict[Layout, ChunkIndex] = OrderedDict()
        self._idle_bytes = 0
        self._building: dict[Layout, Future[ChunkIndex | None]] = {}

    def get(self, layout: Layout) -> ChunkIndex | None:
        """None if the index is damaged. h5py may still reach the chunks in its sound parts."""
        with self._lock:
            if layout in self._used:
                return self._used[layout]
            if layout in self._idle:
                index = self._used[layout] = self._idle.pop(layout)
                self._idle_bytes -= index.nbytes
                return index
            mine: Future[ChunkIndex | None] = Future()
            future = self._building.setdefault(layout, mine)
        if future is mine:
            self._build(layout, mine)
        return future.result()

    def forget(self, layouts: Iterable[Layout]) -> None:
        with self._lock:
            for layout in layouts:
                if (index := self._used.pop(layout, None)) is not None:
                    self._idle[layout] = index
                    self._idle_bytes += index.nbytes
            while self._idle_bytes > self._idle_limit:
                self._idle_bytes -= self._idle.popitem(last=False)[1].nbytes

    def _build(self, layout: Layout, future: Future[ChunkIndex | None]) -> None:
        try:
            index = self._fetch(layout)
        except BaseException as error:
            with self._lock:
                del self._building[layout]
            future.set_exception(error)
        else:
            with self._lock:
                del self._building[layout]
                self._used[layout] = index
            future.set_result(index)

    def _fetch(self, layout: Layout) -> ChunkIndex | None:
        cells = math.prod(cell_counts(layout.shape, layout.chunks or ()))
        try:
            return ChunkIndex(self._workers.call(Index(Node.of(layout))), cells)
        except DamagedError:
            return None


def _column(frames: list[bytes], column: int, counts: list[int]) -> NDArray[Any]:
    pieces = [
        np.frombuffer(frame, f"u{len(frame) // count}")
        for frame, count in zip(frames[column::4], counts, strict=True)
    ]
    frames[column::4] = [b""] * len(counts)
    return np.concatenate(pieces) if pieces else np.empty(0, np.uint64)


def _ascends(numbers: NDArray[Any]) -> bool:
    return bool((numbers[1:] > numbers[:-1]).all())
