"""Asks a worker for each chunk index once, and shares it."""

import math
import threading
from collections import OrderedDict
from collections.abc import Iterable
from concurrent.futures import Future

import numpy as np

from h5prefetch.chunks.grid import chunk_counts
from h5prefetch.chunks.index import ChunkIndex
from h5prefetch.errors import DamagedError
from h5prefetch.hdf5.requests import ListChunks, Node, Workers
from h5prefetch.model.layout import Layout

IDLE_BYTES = 16 << 20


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
        chunks = math.prod(chunk_counts(layout.shape, layout.chunks or ()))
        if layout.chunk_extents:
            extents, masks = np.frombuffer(layout.chunk_extents, np.int64), bytes(chunks)
            columns = np.arange(chunks), extents[::2], extents[1::2]
            return ChunkIndex([*(column.tobytes() for column in columns), masks], chunks)
        try:
            return ChunkIndex(self._workers.call(ListChunks(Node.of(layout))), chunks)
        except DamagedError:
            return None
