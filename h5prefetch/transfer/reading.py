"""The second path: reads rows and boxes as runs of bytes, straight into their places."""

import time
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any, Protocol

import numpy as np

from h5prefetch.errors import Error
from h5prefetch.model.arrays import Array, distinct, offsets, run_edges
from h5prefetch.model.layout import Stamp
from h5prefetch.model.status import Tally
from h5prefetch.native import kernel, runs
from h5prefetch.planner import tuning
from h5prefetch.planner.demand import RowPlaces
from h5prefetch.planner.table import Table, TablePart
from h5prefetch.storage.reader import Reader
from h5prefetch.system.memory import Region
from h5prefetch.transfer.placing import Destination, as_numbers, box_links

Reads = Sequence[Array]
"""Starts in the files, sizes, and places in memory."""

_RUNS_AT_ONCE = 1 << 14
"""Their list stays in a core's cache."""


class Memory(Protocol):
    """On the host or on a GPU."""

    def view(self, offset: int, nbytes: int) -> Any: ...


class RunReader:
    """Reads numbered files for one job, and says which failed."""

    def __init__(self, reader: Reader, stamps: Sequence[Stamp], tally: Tally) -> None:
        self._reader, self._stamps, self._tally = reader, stamps, tally
        self.errors: dict[int, Error] = {}
        """By position in `stamps`."""

    def read(self, file: Array, reads: Reads, memory: Memory) -> None:
        """`file` has a number for each run, and is sorted. Runs are best in ascending order."""
        if not (isinstance(memory, Region) and self.read_natively(file, reads, memory, 0)):
            began = time.perf_counter()
            self._ask_reader(file, reads, memory)
            self._count(began, reads)

    def read_natively(self, file: Array, reads: Reads, memory: Region, cast: int) -> bool:
        """False unless all are local files that give no trouble."""
        began, edges, step = time.perf_counter(), run_edges(file), self._reader.most_descriptors
        stamps = [self._stamps[number] for number in file[edges[:-1]].tolist()]
        for first in range(0, len(stamps), step):
            bounds = edges[first : first + step + 1]
            starts, sizes, places = (each[bounds[0] : bounds[-1]] for each in reads)
            with self._reader.descriptors(stamps[first : first + step]) as files:
                if files is None:
                    return False
                files[:, -1] = bounds[1:] - bounds[:-1]
                if not kernel.loops.read(files, starts, sizes, places, memory.bytes, cast):
                    return False
        self._count(began, reads)
        return True

    def _count(self, began: float, reads: Reads) -> None:
        self._tally.reads += len(reads[1])
        self._tally.bytes_read += int(reads[1].sum())
        self._tally.read_seconds += time.perf_counter() - began

    def _ask_reader(self, file: Array, reads: Reads, memory: Memory) -> None:
        edges = run_edges(file)
        numbers, bounds = file[edges[:-1]].tolist(), edges.tolist()
        stamps = [self._stamps[number] for number in numbers]
        if isinstance(memory, Region) and self._reader.read_many(
            stamps, bounds, reads, memory.bytes
        ):
            return
        for number, stamp, (a, b) in zip(numbers, stamps, pairwise(bounds), strict=True):
            starts, sizes, places = (each[a:b] for each in reads)
            try:
                if isinstance(memory, Region) and b - a > 1 and sizes.max() < tuning.OWN_READ_BYTES:
                    self._read_short(stamp, starts, sizes, places, memory)
                else:
                    self._reader.read(stamp, *_buffers(memory, starts, sizes, places))
            except Error as error:
                self.errors.setdefault(number, error)

    def _read_short(
        self, file: Stamp, starts: Array, sizes: Array, places: Array, memory: Region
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


def read_rows(
    reader: Reader,
    table: Table,
    rows: RowPlaces,
    memory: Memory,
    tally: Tally,
    repeat_edges: bool = False,
) -> dict[int, Error]:
    """Returns errors by position in `rows`. Only rows that are one run each can go to a GPU."""
    files = RunReader(reader, table.files, tally)
    if rows.row.ndim == 1 and table.one_run[rows.part].all():
        file, sizes = table.file[rows.part], table.row_bytes[rows.part]
        starts = table.offset[rows.part] + rows.row * sizes
        order = np.lexsort((starts, file))
        files.read(file[order], (starts[order], sizes[order], rows.place[order]), memory)
    else:
        assert isinstance(memory, Region)
        boxes = rows.row if rows.row.ndim > 1 else table.boxes_of_rows(rows.part, rows.row)
        converter = table.converter[rows.part]
        for number in distinct(converter).tolist():
            at = converter == number
            alike = RowPlaces(rows.part[at], boxes[at], rows.place[at])
            _read_boxes(files, table, alike, memory, repeat_edges)
    tally.rows_read += len(rows.part)
    errors: dict[int, Error] = {}
    for number, error in files.errors.items():
        for position in np.flatnonzero(table.file[rows.part] == number).tolist():
            layout, row = table.parts[rows.part[position]].layout, rows.row[position]
            what = f"the box at {tuple(row[0].tolist())}" if row.ndim else f"row {row}"
            errors[position] = type(error)(f"cannot read {what} of {layout}: {error}")
    return errors


def is_sparse(table: Table, units: Array, destinations: list[Destination]) -> bool:
    """Whether the rows that are wanted of these blocks cost less alone than the blocks do."""
    if not table.by_row or table.boxes:
        return False
    parts = table.part_of_unit(units)
    row_cost = 2 * tuning.OWN_READ_BYTES
    if not table.one_run[parts].all():
        row_cost += 2 * int(table.row_bytes[parts].max())
    wanted = sum(len(each.pieces) for each in destinations)
    return bool(row_cost * wanted < table.unit_bytes[parts].sum())


def read_pieces(
    reader: Reader, table: Table, destinations: list[Destination], tally: Tally
) -> dict[int, Error]:
    """Returns errors by unit."""
    errors: dict[int, Error] = {}
    for destination in destinations:
        pieces = destination.pieces
        part, band, _ = table.bands_of(pieces.unit)
        rows = RowPlaces(part, band * table.band_rows[part] + pieces.position, pieces.place)
        failed = read_rows(reader, table, rows, destination.memory, tally)
        errors |= {int(pieces.unit[position]): error for position, error in failed.items()}
    return errors


def _read_boxes(
    files: RunReader, table: Table, boxes: RowPlaces, memory: Region, repeat_edges: bool
) -> None:
    """For parts whose values are converted in one way."""
    file, starts, forms = table.file[boxes.part], table.offset[boxes.part], table.forms.of_files
    order = np.lexsort((*boxes.row[:, 0].T[::-1], starts, file))
    links = box_links(forms.start[boxes.part[order]], starts[order], repeat_edges)
    lines = np.empty((4, _RUNS_AT_ONCE), np.int64)
    flush = partial(_read_listed, files, table.parts[boxes.part[0]], file[order], lines, memory)
    positions, places = as_numbers(boxes.row[order]), as_numbers(boxes.place[order])
    kernel.loops.list_runs(forms.numbers, links, positions, places, memory.bytes, lines, flush)


def _read_listed(
    files: RunReader, part: TablePart, file: Array, lines: Array, memory: Region, count: int
) -> None:
    link, *reads = lines[:, :count]
    cast = part.geometry.cast
    if cast == 0:
        files.read(file[link], reads, memory)
    elif cast is None or not files.read_natively(file[link], reads, memory, cast):
        _read_converting(files, part, file[link], reads, memory)


def _read_converting(
    files: RunReader, part: TablePart, file: Array, reads: Reads, memory: Region
) -> None:
    """The runs pass end to end through a buffer, which cuts some of them in two."""
    geometry, (starts, sizes, places) = part.geometry, reads
    before, after = geometry.conversion.loaded.itemsize, geometry.dtype.itemsize
    bounds, step = offsets(sizes // before), max(1, tuning.TEMPORARY_BYTES // max(before, after))
    # Zeros, since what a failed read leaves must not be another client's data.
    buffer = np.zeros(min(step, bounds[-1]) * before, np.uint8)
    for low, high in pairwise([*range(0, bounds[-1], step), bounds[-1]]):
        a, b = bounds.searchsorted(low, "right") - 1, bounds.searchsorted(high)
        inside = bounds[a : b + 1].clip(low, high)
        skipped, counts, inside = inside[:-1] - bounds[a:b], np.diff(inside), inside[:-1] - low
        some = (starts[a:b] + skipped * before, counts * before, inside * before)
        files.read(file[a:b], some, Region(buffer))
        values = part.convert(buffer[: (high - low) * before].view(geometry.conversion.loaded))
        targets = places[a:b] + skipped * after
        runs.copy(values.view(np.uint8), inside * after, memory.bytes, targets, counts * after)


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
