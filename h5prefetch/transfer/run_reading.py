"""Reads runs of bytes from many files, with any reader, and says which files failed."""

import time
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Protocol

import numpy as np

from h5prefetch.errors import Error
from h5prefetch.model.arrays import Array, offsets, run_edges
from h5prefetch.model.layout import Stamp
from h5prefetch.model.memory import Region
from h5prefetch.model.status import Tally
from h5prefetch.native import runs
from h5prefetch.planner import tuning
from h5prefetch.planner.table import Table
from h5prefetch.storage.reader import Reader

Reads = Array | Sequence[Array]
"""Starts in the files, sizes, and places in memory."""


class Memory(Protocol):
    """On the host or on a GPU."""

    def view(self, offset: int, nbytes: int) -> Any: ...


class RunSource(Protocol):
    """Numbered files that hold a table's parts, each in row-major order."""

    errors: dict[int, Error]
    """By file."""

    def locate(self, part: Array) -> tuple[Array, Array]:
        """The file of each part, and where it starts there."""

    def read(self, files: Array, edges: Array, reads: Reads, memory: Memory) -> None:
        """As `RunReader.read`."""


class RunReader:
    """For one job."""

    def __init__(self, reader: Reader, stamps: Sequence[Stamp], tally: Tally) -> None:
        self._reader, self._stamps, self._tally = reader, stamps, tally
        self.errors: dict[int, Error] = {}
        """By position in `stamps`."""

    def read(self, files: Array, edges: Array, reads: Reads, memory: Memory) -> None:
        """The runs of each of `files` lie between its `edges`, and are best in ascending order."""
        began, used = time.perf_counter(), edges[:-1] < edges[1:]
        numbers, bounds = files[used].tolist(), [0, *edges[1:][used].tolist()]
        stamps, on_host = [self._stamps[number] for number in numbers], isinstance(memory, Region)
        if not (
            isinstance(memory, Region)
            and self._reader.read_many(stamps, bounds, reads, memory.bytes)
        ):
            for number, stamp, (a, b) in zip(numbers, stamps, pairwise(bounds), strict=True):
                starts, sizes, places = (each[a:b] for each in reads)
                try:
                    if on_host and sizes.max() < tuning.OWN_READ_BYTES:
                        self._read_short(stamp, starts, sizes, places, memory)
                    else:
                        self._reader.read(stamp, *_buffers(memory, starts, sizes, places))
                except Error as error:
                    self.errors.setdefault(number, error)
        self._tally.reads += bounds[-1]
        self._tally.bytes_read += int(reads[1].sum())
        self._tally.read_seconds += time.perf_counter() - began

    def _read_short(
        self, file: Stamp, starts: Array, sizes: Array, places: Array, memory: Any
    ) -> None:
        """Runs that lie close together are read as one, gaps and all, through a buffer."""
        ends = starts + sizes
        added = np.diff(ends, prepend=starts[0] - tuning.OWN_READ_BYTES)
        apart = (added < sizes) | (added > tuning.OWN_READ_BYTES)
        after = np.where(apart, sizes, added).cumsum()
        for a, b in pairwise(run_edges(after // tuning.TEMPORARY_BYTES).tolist()):
            apart[a] = True
            inside = offsets(np.where(apart[a:b], sizes[a:b], added[a:b]))
            buffer, heads = np.empty(inside[-1], np.uint8), apart[a:b].nonzero()[0]
            views = [buffer[i:j] for i, j in pairwise([*inside[heads].tolist(), len(buffer)])]
            self._reader.read(file, starts[a:b][heads].tolist(), views)
            runs.copy(buffer, inside[1:] - sizes[a:b], memory.bytes, places[a:b], sizes[a:b])


class TableFiles(RunReader):
    """The `RunSource` of a table's own files."""

    def __init__(self, reader: Reader, table: Table, tally: Tally) -> None:
        super().__init__(reader, table.files, tally)
        self._table = table

    def locate(self, part: Array) -> tuple[Array, Array]:
        return self._table.file[part], self._table.offset[part]


def _buffers(memory: Memory, *reads: Array) -> tuple[list[int], list[Any]]:
    """Runs that follow each other both in the file and in memory are one buffer."""
    joined: list[list[int]] = []
    for start, size, place in zip(*(each.tolist() for each in reads), strict=True):
        if joined and start - joined[-1][0] == place - joined[-1][1] == joined[-1][2]:
            joined[-1][2] += size
        else:
            joined.append([start, place, size])
    return [start for start, _, _ in joined], [
        memory.view(place, size) for _, place, size in joined
    ]
