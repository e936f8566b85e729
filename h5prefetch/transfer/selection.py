"""One selection of one dataset, read and decoded into host memory on this process's threads."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from h5prefetch.errors import UsageError
from h5prefetch.hdf5.worker.service import LocalWorker
from h5prefetch.model import dtypes, variable
from h5prefetch.model.arrays import Array
from h5prefetch.model.layout import Layout
from h5prefetch.model.selection import Pick, Span, View
from h5prefetch.model.status import Tally
from h5prefetch.model.urls import is_url
from h5prefetch.planner.demand import Pieces, RowPlaces
from h5prefetch.planner.geometry import Geometry
from h5prefetch.planner.table import Table
from h5prefetch.storage.reader import PosixReader
from h5prefetch.storage.remote import current
from h5prefetch.storage.remote.files import WithRemote
from h5prefetch.system import machine
from h5prefetch.system.memory import Region
from h5prefetch.system.threads import RunningWork
from h5prefetch.transfer.decoding import Work, decode
from h5prefetch.transfer.placing import Destination
from h5prefetch.transfer.reading import read_rows
from h5prefetch.transfer.references import VariableValues
from h5prefetch.transfer.store import Store
from h5prefetch.user.progress import ProgressBar

_PASS_BYTES = 1 << 20
_READ_BYTES = 4 << 20
_MOST_VALUES = 1 << 15
_REMOTE_READERS = 32
"""They spend most of their time waiting for the network."""


class Selection:
    def __init__(self, layout: Layout, select: tuple[Pick, ...]) -> None:
        self.layout = layout
        self.dtype = dtypes.native(dtypes.decode(layout.dtype))
        self._whole = self._table(select)
        self.geometry = self._whole.geometries[0]
        self.shape = self.geometry.cut.row_shape
        self.threads = machine.cores()
        self._reader = WithRemote(PosixReader(max_open=1))
        self._store = Store(LocalWorker(), self._reader)
        self.remote = is_url(layout.file.path)
        readers = max(2 * self.threads, _REMOTE_READERS * self.remote)
        self._pool = current.thread_pool(readers, "h5prefetch-read")
        self._running = RunningWork()
        self._bar, self._filled = ProgressBar("h5prefetch: reading", "B"), 0

    def fill(self, memory: Region, select: tuple[Pick, ...] | None = None) -> None:
        """Read the selection into `memory`, or else another one of the same dataset."""
        table = self._whole if select is None else self._table(select)
        geometry = table.geometries[0]
        nbytes, offset = geometry.row_bytes, self.file_offset(geometry)

        def read_bytes(start: int) -> None:
            assert offset is not None
            view = memory.view(start, min(_READ_BYTES, nbytes - start))
            self._reader.read(self.layout.file, [offset + start], [view])

        def decode_unit(unit: int) -> None:
            pieces = Pieces(np.array([unit]), np.array([0]), np.array([0]))
            work = Work(table, pieces.unit, _PASS_BYTES, [Destination(pieces, memory)])
            for error in decode(self._store, [work], Tally()).values():
                raise error

        if offset is None and geometry.as_runs:
            self._fetch(geometry, memory)
        elif offset is None:
            self._in_parallel(decode_unit, range(geometry.units), nbytes)
        else:
            self._in_parallel(read_bytes, range(0, nbytes, _READ_BYTES), nbytes)

    def fill_variable(self, out: Array) -> None:
        """Read a selection of variable-length values into a flat array, as h5py gives them."""
        references, dtype = np.empty(len(out), variable.REFERENCE), dtypes.decode(self.layout.dtype)
        self.fill(Region(references.view(np.uint8)))
        step = min(_MOST_VALUES, 1 + _READ_BYTES // max(1, self.layout.element_bytes))

        def follow(first: int) -> None:
            lot = references[first : first + step]
            parts = np.zeros(len(lot), np.int64)
            values = VariableValues(self._store, [self.layout], parts, None, Tally())
            values.locate(lot, _PASS_BYTES, sys.maxsize)
            values.read(data := np.empty(values.edges[-1], np.uint8))
            if values.failure:
                raise values.failure[1]
            found = variable.from_bytes(data, values.edges.tolist(), dtype)
            out[first : first + step] = variable.as_array(found, dtype, (len(lot),))

        self._filled = 0
        self._in_parallel(follow, range(0, len(out), step), references.nbytes)

    def file_offset(self, geometry: Geometry) -> int | None:
        """Where the values start, if the file holds them as one run of finished bytes."""
        if not geometry.contiguous or geometry.stored != self.dtype:
            return None
        first, spread = 0, False
        for pick, length in zip(geometry.cut.picks, geometry.shape, strict=True):
            run = len(pick) == 1 or (len(pick) > 1 and isinstance(pick, range) and pick.step == 1)
            if not run or (spread and len(pick) < length):
                return None
            first, spread = first * length + pick[0], spread or len(pick) > 1
        return self.layout.offset + first * self.dtype.itemsize

    def check_out(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        if (shape, dtype) != (self.shape, self.dtype):
            raise UsageError(
                f"out is {dtype} of shape {shape}; it must be {self.dtype} of shape {self.shape}"
            )

    def close(self) -> None:
        """Nothing writes to the caller's memory once this returns."""
        self._running.close()
        self._pool.shutdown(cancel_futures=True)
        self._reader.close()
        self._bar.close()

    def _fetch(self, geometry: Geometry, memory: Region) -> None:
        """Threads share the first axis that has several positions."""
        picks, nbytes = geometry.cut.picks, geometry.row_bytes
        axis = next((axis for axis, pick in enumerate(picks) if len(pick) > 1), 0)
        each = nbytes // len(picks[axis])
        step = max(1, _READ_BYTES // each)

        def fetch(first: int) -> None:
            share = (*picks[:axis], picks[axis][first : first + step], *picks[axis + 1 :])
            table = self._table(tuple(map(_as_pick, share)))
            row = RowPlaces(*np.array([[0], [0], [first * each]]))
            for error in read_rows(self._reader, table, row, memory, Tally()).values():
                raise error

        self._in_parallel(fetch, range(0, len(picks[axis]), step), nbytes)

    def _table(self, select: tuple[Pick, ...]) -> Table:
        """The selection as the single row of a table, so that it takes a loader's own path."""
        table = Table([self.layout], View((), select, dtypes.encode(self.dtype)))
        table.bind(table.parts)
        return table

    def _in_parallel(self, work: Callable[[int], None], numbers: range, nbytes: int) -> None:
        if len(numbers) == 1:
            work(numbers[0])
        else:
            finished = self._pool.map(partial(self._running.run, work), numbers)
            for done, _ in enumerate(finished, 1):
                filled = self._filled + nbytes * done // len(numbers)
                self._bar.update(filled, self.geometry.row_bytes)
        self._filled += nbytes


def _as_pick(positions: range | tuple[int, ...]) -> Pick:
    if isinstance(positions, range) and positions.step > 0:
        return Span(positions.start, positions.stop, positions.step)
    return tuple(positions)
