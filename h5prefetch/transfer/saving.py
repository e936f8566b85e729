"""Writes decoded bands to the disk cache, in the one or two rounds that `planner/disk.py` sets out.

Between the rounds, a group holds a *slab* from each pass in turn: for each of its rows, the pieces
of that pass's columns. The slabs' checksums stay in memory, and the second round verifies them.
"""

import time
from bisect import bisect_right
from functools import cached_property
from math import prod

import numpy as np

from h5prefetch.model.arrays import Array
from h5prefetch.model.status import Tally
from h5prefetch.model.strips import MARK_BYTES, STRIP_SEEDS
from h5prefetch.native import kernel
from h5prefetch.native.records import Link
from h5prefetch.native.runs import Blocks
from h5prefetch.planner.disk import SAVING, DiskTable
from h5prefetch.planner.table import Table
from h5prefetch.storage.cache_segment import Segment
from h5prefetch.storage.cache_table import SavedTable


class Saver:
    """For one job's units. After a fault it writes no more, and the job goes on serving slots."""

    def __init__(self, table: Table, disk: DiskTable, tally: Tally, units: Array) -> None:
        self._table, self._disk, self._tally, self._units = table, disk, tally, units
        self._file: SavedTable = disk.file
        self._large: dict[int, _LargeStrip] = {}
        self._written: list[Array] = []
        self._fault = ""

    def save(self, part: int, bands: Array, columns: range, data: Array) -> None:
        """As `decoding.Work.saver` describes."""
        if self._fault or self._disk.lost:
            return
        began, band = time.perf_counter(), int(bands[0] + self._disk.layout.first_band[part])
        try:
            if self._disk.takes_two_rounds[part]:
                self._write_slab(band, columns, data)
            else:
                self._write_bands(band, len(bands), data)
        except OSError as error:
            self._fault = str(error)
        self._tally.write_seconds += time.perf_counter() - began

    def finish(self) -> str:
        """Gives the disk's fault, if there was one."""
        if self._written:
            self._file.finish(self._room[0], np.concatenate(self._written))
        return self._fault

    @cached_property
    def _room(self) -> tuple[Segment, Array, Array]:
        """For all the job's bands that take one round: the draft, its index and the `Blocks`."""
        table, disk, layout = self._table, self._disk, self._disk.layout
        units = self._units[~disk.takes_two_rounds[table.part_of_unit(self._units)]]
        bands = np.sort(disk.bands(table, units))
        sizes, counts = layout.measure(bands)
        draft, index = self._file.reserve(bands, sizes, counts)
        draft.check_room()
        blocks = layout.blocks(bands, 0 * bands, bands)[1]
        blocks[:, : Blocks.SEED], blocks[:, Blocks.DESCRIPTOR] = index, draft.descriptor
        blocks[:, Blocks.SEED] += self._file.seed
        blocks[:, Blocks.SIZE] = sizes
        return draft, index, blocks

    def _write_bands(self, band: int, count: int, data: Array) -> None:
        _, index, blocks = self._room
        first = index[:, 0].searchsorted(band)
        kernel.loops.write_blocks(own := blocks[first : first + count], data)
        self._written.append(index[first : first + count])
        _count(self._file, self._tally, sum(own[:, Blocks.SIZE].tolist()))

    def _write_slab(self, band: int, columns: range, data: Array) -> None:
        layout = self._disk.layout
        number = band * layout.slices + bisect_right(layout.cuts, columns.start)
        if self._disk.strips[number] == SAVING:
            if number not in self._large:
                self._large[number] = _LargeStrip(self._table, self._disk, number)
            self._large[number].write_slab(columns, data)


def arrange(table: Table, disk: DiskTable, groups: list[tuple[int, int]], tally: Tally) -> str:
    """Each is a strip, and the group's number there. Gives the disk's fault, if there is one."""
    began, strip = time.perf_counter(), None
    try:
        for number, group in groups:
            if not disk.lost:
                if strip is None or strip.number != number:
                    strip = _LargeStrip(table, disk, number)
                _count(disk.file, tally, strip.arrange(group))
    except OSError as error:
        return str(error)
    finally:
        tally.write_seconds += time.perf_counter() - began
    return ""


def _count(file: SavedTable, tally: Tally, nbytes: int) -> None:
    file.count(nbytes)
    tally.disk_bytes_written += nbytes


class _LargeStrip:
    """One that takes two rounds, for one job."""

    def __init__(self, table: Table, disk: DiskTable, number: int) -> None:
        layout, self.number = disk.layout, number
        self._file: SavedTable = disk.file
        band = number // layout.slices
        self._table, self._part = table, bisect_right(layout.first_band, band) - 1
        geometry = self._geometry = table.parts[self._part].geometry
        self._rows = prod(geometry.cached_band_shape(band - int(layout.first_band[self._part])))
        self._group_rows = disk.group_rows(geometry, table.boxes)
        self._groups = -(-self._rows // self._group_rows)
        self._block_rows = int(layout.block_rows[self._part])
        self._columns = columns = layout.columns(number, geometry)
        self._start = int(geometry.column_edges[columns.start])
        self._width = int(geometry.column_edges[columns.stop]) - self._start
        self._place = self._file.unfinished(number)
        self._place.segment.check_room()
        _, self._offset, self._marks = self._place.line[0].tolist()

    def write_slab(self, columns: range, data: Array) -> None:
        place, edges, sums = self._place, self._geometry.column_edges, np.empty(self._groups, int)
        start, stop = int(edges[columns.start]), int(edges[columns.stop])
        strip = place.segment.descriptor, self._offset, self._rows, self._group_rows, self._width
        place.groups.clear()
        place.slabs[columns.start], place.order = (columns.stop, sums), None
        kernel.loops.write_slab(*strip, start - self._start, stop - start, data, sums)
        self._file.count(self._rows * (stop - start))

    def arrange(self, group: int) -> int:
        """Gives its size."""
        place, first = self._place, group * self._group_rows
        edges, sums, links = place.order = place.order or self._order()
        block = first // self._block_rows
        size = min(self._group_rows, self._rows - first) * self._width
        line = (
            place.segment.descriptor,
            self._offset + first * self._width,
            self._marks + block * MARK_BYTES,
            self._file.seed + self.number * STRIP_SEEDS + block,
            self._block_rows * self._width,
            size,
            0,
        )
        forms = self._table.forms.of_chunks.numbers
        kernel.loops.arrange(np.array(line), edges, sums[group], forms, links)
        place.groups.add(group)
        if len(place.groups) == self._groups:
            self._file.finish(place.segment, place.line)
        return size

    def _order(self) -> tuple[Array, Array, Array]:
        """The slabs' edges in a row, their checksums by group, and a link for each column."""
        cuts, sums = [self._columns.start], []
        while cuts[-1] < self._columns.stop:
            if (slab := self._place.slabs.get(cuts[-1])) is None:
                raise OSError("a part of a band was not written")
            cuts.append(slab[0])
            sums.append(slab[1])
        edges, columns = self._geometry.column_edges, slice(cuts[0], cuts[-1])
        links = np.zeros((len(self._columns), Link.COLUMNS), np.int64)
        links[:, Link.CHUNK] = slabs = np.arange(len(sums)).repeat(np.diff(cuts))
        links[:, Link.AT], links[:, Link.MODE] = edges[columns] - edges[cuts][slabs], Link.FROM_SLAB
        links[:, Link.FORM] = self._table.forms.of_chunks.start[self._part]
        links[:, Link.NUMBER] = self._geometry.column_chunks[columns]
        return edges[cuts], np.array(sums).T.copy(), links
