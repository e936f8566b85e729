"""Writes decoded bands to the disk cache, in the one or two rounds that `planner/disk.py` sets out.

Between the rounds, a group holds one *slab* after another: for each of its rows, the pieces of
a few columns. The slabs' checksums stay in memory, and the second round verifies them.
"""

import time
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Collection
from functools import cached_property, partial
from itertools import pairwise
from math import prod

import numpy as np

from h5prefetch.model.arrays import Array, lots, offsets, run_edges
from h5prefetch.model.status import Tally
from h5prefetch.model.strips import MARK_BYTES, STRIP_SEEDS
from h5prefetch.native import kernel
from h5prefetch.native.records import Link
from h5prefetch.native.runs import Blocks
from h5prefetch.planner.disk import SAVING, DiskTable
from h5prefetch.planner.geometry import Geometry
from h5prefetch.planner.table import Table
from h5prefetch.storage.cache_segment import Segment
from h5prefetch.storage.cache_table import SavedTable, Unfinished


class Saver:
    """For one job. After a fault it writes no more, and the job goes on serving its slots."""

    def __init__(self, table: Table, disk: DiskTable, tally: Tally) -> None:
        self._table, self._disk, self._tally = table, disk, tally
        self._flushes: deque[Callable[[Array, Collection[int]], int]] = deque()
        """Each takes the buffer and the bands that have failed, and gives the bytes finished."""
        self.fault = ""

    def plan(self, links: Array, parts: Array, bands: Array, columns: Array) -> Array:
        """Aim a job's chunks at the buffer that this gives, and mark where `flush` is due."""
        bands, nbytes = bands + self._disk.layout.first_band[parts], 0
        large = self._disk.takes_two_rounds[parts]
        for a, b in pairwise(run_edges(large).tolist()):
            plan = self._plan_slabs if large[a] else self._plan_bands
            nbytes = max(nbytes, plan(links[a:b], parts[a:b], bands[a:b], columns[a:b]))
        # Padding is never copied, and must not carry another client's data to the disk.
        self._buffer = (np.zeros if self._table.rank > 1 else np.empty)(nbytes, np.uint8)
        return self._buffer

    def flush(self, failed: Collection[int]) -> None:
        """The bands of the `failed` units are left out."""
        bands = self._disk.bands(self._table, np.array([*failed])).tolist() if failed else ()
        self._write(self._flushes.popleft(), self._buffer, bands)

    def arrange(self, groups: list[tuple[int, int]]) -> None:
        """Each is a strip, and the group's number there."""
        strips = {n: _LargeStrip(self._table, self._disk, n) for n in dict(groups)}
        for strip, group in groups:
            self._write(strips[strip].arrange, group)

    def _write(self, write: Callable[..., int], *arguments: object) -> None:
        if not (self.fault or self._disk.lost):
            began = time.perf_counter()
            try:
                self._tally.disk_bytes_written += write(*arguments)
            except OSError as error:
                self.fault = str(error)
            self._tally.write_seconds += time.perf_counter() - began

    def _plan_bands(self, links: Array, parts: Array, bands: Array, _: Array) -> int:
        """A few whole bands are flushed at a time."""
        firsts = run_edges(bands)
        whole = _WholeBands(self._disk, bands[firsts[:-1]])
        edges = offsets(whole.sizes)
        cuts = np.array(lots(edges, self._disk.flush_bytes))
        places = edges[:-1] - edges[cuts[:-1]].repeat(cuts[1:] - cuts[:-1])
        links[:, Link.PLACE] = places.repeat(firsts[1:] - firsts[:-1])
        links[:, Link.WIDTH] = self._table.row_bytes[parts]
        links[firsts[cuts[1:]] - 1, Link.LAST] = 1
        self._flushes += [partial(whole.write, a, b) for a, b in pairwise(cuts.tolist())]
        return int((places + whole.sizes).max())

    def _plan_slabs(self, links: Array, _: Array, bands: Array, columns: Array) -> int:
        """A slab is some columns of one strip that follow each other."""
        layout, nbytes = self._disk.layout, 0
        strips = bands * layout.slices + np.searchsorted(layout.cuts, columns, "right")
        breaks = ((strips[1:] != strips[:-1]) | (columns[1:] != columns[:-1] + 1)).nonzero()[0]
        links[:, Link.MODE] = Link.SLAB
        for first, stop in pairwise([0, *(breaks + 1).tolist(), len(links)]):
            strip, column = (
                _LargeStrip(self._table, self._disk, int(strips[first])),
                int(columns[first]),
            )
            edges = strip.geometry.column_edges[column : column + stop - first + 1]
            for a, b in pairwise(lots(edges, strip.slab_width)):
                own, width = links[first + a : first + b], int(edges[b] - edges[a])
                own[:, Link.PLACE], own[:, Link.WIDTH] = edges[a:b] - edges[a], width
                own[-1, Link.LAST], nbytes = 1, max(nbytes, strip.rows * width)
                slab = range(column + a, column + b), int(edges[a]), width
                self._flushes.append(partial(strip.write_slab, *slab))
        return nbytes


class _WholeBands:
    """Those of one job that take one round."""

    def __init__(self, disk: DiskTable, bands: Array) -> None:
        self._layout, self._bands = disk.layout, bands
        self._file: SavedTable = disk.file
        self.sizes, self._counts = disk.layout.measure(bands)

    def write(self, first: int, stop: int, data: Array, failed: Collection[int]) -> int:
        if failed:
            places = enumerate(offsets(self.sizes[first:stop])[:-1].tolist(), first)
            sound = [(at, place) for at, place in places if self._bands[at] not in failed]
            return sum(self.write(at, at + 1, data[place:], ()) for at, place in sound)
        draft, index, blocks = self._room
        kernel.loops.write_blocks(blocks[first:stop], data)
        self._file.finish(draft, index[first:stop])
        self._file.count(nbytes := sum(self.sizes[first:stop].tolist()))
        return nbytes

    @cached_property
    def _room(self) -> tuple[Segment, Array, Array]:
        """A draft, their lines for its index, and their `Blocks`."""
        draft, index = self._file.reserve(self._bands, self.sizes, self._counts)
        draft.check_room()
        blocks = np.empty((len(index), Blocks.COLUMNS), np.int64)
        blocks[:, : Blocks.SEED], blocks[:, Blocks.DESCRIPTOR] = index, draft.descriptor
        blocks[:, Blocks.SEED] = self._file.seed + self._bands * STRIP_SEEDS
        blocks[:, Blocks.STEP] = self._layout.block_sizes(self._bands, 0 * self._bands)[0]
        blocks[:, Blocks.SIZE] = self.sizes
        return draft, index, blocks


class _LargeStrip:
    """One that takes two rounds, for one job."""

    def __init__(self, table: Table, disk: DiskTable, number: int) -> None:
        layout, self._table, self._disk, self._number = disk.layout, table, disk, number
        self._file: SavedTable = disk.file
        self._band = number // layout.slices
        self._part = part = bisect_right(layout.first_band, self._band) - 1
        self.geometry = geometry = table.parts[part].geometry
        self.rows = prod(geometry.cached_band_shape(self._band - int(layout.first_band[part])))
        self._group_rows = disk.group_rows(geometry, table.boxes)
        self._groups = -(-self.rows // self._group_rows)
        self.slab_width = min(disk.flush_bytes // self.rows, disk.pass_bytes // self._group_rows)
        """The most bytes of a row in a slab, unless one column has more."""
        self._columns = layout.columns(number, geometry)
        self._start = int(geometry.column_edges[self._columns.start])
        self._width = int(geometry.column_edges[self._columns.stop]) - self._start

    def write_slab(
        self, columns: range, start: int, width: int, data: Array, failed: Collection[int]
    ) -> int:
        if self._disk.strips[self._number] == SAVING and self._band not in failed:
            place, sums = self._place, np.empty(self._groups, np.int64)
            place.groups.clear()
            place.slabs[columns.start], place.order = (columns.stop, sums), None
            strip = place.draft.descriptor, place.offset, self.rows, self._group_rows, self._width
            kernel.loops.write_slab(*strip, start - self._start, width, data, sums)
            self._file.count(self.rows * width)
        return 0

    def arrange(self, group: int) -> int:
        place, first = self._place, group * self._group_rows
        edges, sums, links = place.order = place.order or self._order()
        block_rows = int(self._disk.layout.block_rows[self._part])
        size = min(self._group_rows, self.rows - first) * self._width
        blocks = (
            place.draft.descriptor,
            place.offset + first * self._width,
            place.marks + first // block_rows * MARK_BYTES,
            self._file.seed + self._number * STRIP_SEEDS + first // block_rows,
            block_rows * self._width,
            size,
            0,
        )
        forms = self._table.forms.of_chunks.numbers
        kernel.loops.arrange(np.array(blocks), edges, sums[group], forms, links)
        place.groups.add(group)
        if len(place.groups) == self._groups:
            self._file.finish(place.draft, np.array([[self._number, place.offset, place.marks]]))
        self._file.count(size)
        return size

    @cached_property
    def _place(self) -> Unfinished:
        place = self._file.unfinished(self._number)
        place.draft.check_room()
        return place

    def _order(self) -> tuple[Array, Array, Array]:
        """The slabs' edges in a row, their checksums by group, and a link for each column."""
        cuts, sums = [self._columns.start], []
        while cuts[-1] < self._columns.stop:
            if (slab := self._place.slabs.get(cuts[-1])) is None:
                raise OSError("a part of a band was not written")
            cuts.append(slab[0])
            sums.append(slab[1])
        edges, columns = self.geometry.column_edges, slice(cuts[0], cuts[-1])
        links = np.zeros((len(self._columns), Link.COLUMNS), np.int64)
        links[:, Link.CHUNK] = slabs = np.arange(len(sums)).repeat(np.diff(cuts))
        links[:, Link.AT], links[:, Link.MODE] = edges[columns] - edges[cuts][slabs], Link.FROM_SLAB
        links[:, Link.FORM] = self._table.forms.of_chunks.start[self._part]
        links[:, Link.NUMBER] = self.geometry.column_chunks[columns]
        if channels := _channels(self.geometry):
            heads = np.arange(-cuts[0] % channels, len(links) - channels + 1, channels)
            heads = heads[slabs[heads] == slabs[heads + channels - 1]]
            links[heads, Link.WIDTH] = channels
            links = np.delete(links, (heads[:, None] + np.arange(1, channels)).ravel(), axis=0)
        return edges[cuts], np.array(sums).T.copy(), links


def _channels(geometry: Geometry) -> int:
    """How many single bytes a pixel has, if each is in a column of its own. Otherwise 0."""
    if (
        geometry.dtype.itemsize > 1
        or not geometry.cell
        or geometry.block[geometry.cut.rest[-1]] > 1
    ):
        return 0
    pick = geometry.cut.picks[-1]
    return len(pick) if isinstance(pick, range) and pick.step > 0 and 1 < len(pick) <= 4 else 0
