"""Writes decoded bands to the disk cache, in the one or two rounds that `planner/disk.py` sets out.

Between the rounds, a group holds a *slab* from each pass in turn: for each of its rows, the pieces
of that pass's columns. The slabs' checksums stay in memory, and the second round verifies them.
"""

import time
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from math import prod
from typing import NamedTuple

import numpy as np

from h5prefetch.model.arrays import Array, lots, ranges
from h5prefetch.model.status import Tally
from h5prefetch.model.strips import StripBlocks
from h5prefetch.native import kernel, runs
from h5prefetch.native.records import Link
from h5prefetch.planner.disk import SAVING, DiskTable
from h5prefetch.planner.geometry import Geometry
from h5prefetch.planner.table import Table
from h5prefetch.storage.cache_table import SavedTable, Unfinished


class _Strip(NamedTuple):
    """One that takes two rounds."""

    place: Unfinished
    part: int
    columns: range
    edges: Array
    """Of all the part's columns, in a row."""
    firsts: Array
    counts: Array
    offsets: Array
    """These three are by group: its first row, how many it has, and where it is in the file."""


class _Pass(NamedTuple):
    """Slabs of a group that are read back together."""

    starts: Array
    """Within the group."""
    sizes: Array
    places: Array
    sums: Array
    """By group."""
    moves: tuple[Array, Array, Array]


class Saver:
    """For one job. After a fault it writes no more, and the job goes on serving its slots."""

    def __init__(self, table: Table, disk: DiskTable, tally: Tally) -> None:
        self._table, self._disk, self._layout, self._tally = table, disk, disk.layout, tally
        self._file: SavedTable = disk.file
        self._strips: dict[int, _Strip] = {}
        self.fault = ""

    def save(self, part: int, bands: Array, columns: range, data: Array) -> None:
        """As `decoding.Work.saver` describes."""
        if self.fault or self._disk.lost:
            return
        with self._writing():
            bands = bands + self._layout.first_band[part]
            if self._disk.takes_two_rounds(geometry := self._table.parts[part].geometry):
                self._write_slab(int(bands[0]), columns, data)
            else:
                self._write_bands(geometry, bands, data)

    def arrange(self, groups: list[tuple[int, int]]) -> None:
        """Each is a strip, and the group's number there."""
        with self._writing():
            for strip, group in groups:
                if not self._disk.lost:
                    self._arrange(self._strip(strip), group)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        began = time.perf_counter()
        try:
            yield
        except OSError as error:
            self.fault = str(error)
        self._tally.write_seconds += time.perf_counter() - began

    def _write_bands(self, geometry: Geometry, bands: Array, data: Array) -> None:
        counts = self._layout.measure(bands)[1]
        starts = np.arange(len(bands)) * (geometry.band_rows * geometry.row_bytes)
        numbers = ranges(np.zeros_like(counts), counts)
        blocks = self._layout.blocks(bands.repeat(counts), numbers, starts.repeat(counts))
        self._file.write(bands, counts, blocks._replace(places=blocks.places + blocks.starts), data)
        self._count(int(blocks.sizes.sum()))

    def _write_slab(self, band: int, columns: range, data: Array) -> None:
        layout = self._layout
        number = band * layout.slices + bisect_right(layout.cuts, columns.start)
        if self._disk.strips[number] != SAVING:
            return
        strip = self._strip(number)
        start, stop = strip.edges[columns.start], strip.edges[columns.stop]
        where = strip.offsets + strip.counts * (start - strip.edges[strip.columns.start])
        sizes, places = strip.counts * (stop - start), strip.firsts * (stop - start)
        place = strip.place
        place.groups.clear()
        place.passes.clear()
        place.slabs[columns.start] = columns.stop, runs.checksums(data, places, sizes, where)
        place.segment.write(where, sizes, places, data)
        self._file.count(int(sizes.sum()))

    def _arrange(self, strip: "_Strip", group: int) -> None:
        place, first_row, rows = strip.place, strip.firsts[group], int(strip.counts[group])
        if (passes := place.passes.get(rows)) is None:
            passes = place.passes[rows] = self._passes(strip, rows)
        edges = strip.edges[[strip.columns.start, strip.columns.stop]]
        row_bytes, forms = int(strip.edges[-1]), self._table.forms.of_chunks.numbers
        finished = np.empty(rows * row_bytes, np.uint8)
        for starts, sizes, places, sums, (links, positions, targets) in passes:
            where = starts + strip.offsets[group]
            slabs = place.segment.read_run(int(where[0]), int(places[-1] + sizes[-1]))
            if runs.checksums(slabs, places, sizes, where).tobytes() != sums[group].tobytes():
                raise OSError("a checksum is wrong")
            kernel.loops.place(forms, links, positions, targets, finished, slabs)

        step, width = self._layout.block_rows[strip.part], edges[-1] - edges[0]
        firsts = np.arange(0, rows, step)
        blocks = StripBlocks(
            strips=np.full(len(firsts), place.strip),
            numbers=(first_row + firsts) // step,
            starts=(first_row + firsts) * width,
            sizes=np.minimum(step, rows - firsts) * width,
            places=firsts * row_bytes + edges[0],
        )
        place.segment.write_blocks(self._file.runs(blocks, place.offset, place.marks), finished)
        self._count(rows * int(width))
        place.groups.add(group)
        if len(place.groups) == len(strip.firsts):
            self._file.finish(place)

    def _passes(self, strip: "_Strip", rows: int) -> list[_Pass]:
        """The same for each of a strip's groups that has so many rows."""
        cuts, sums = [strip.columns.start], []
        while cuts[-1] < strip.columns.stop:
            if (slab := strip.place.slabs.get(cuts[-1])) is None:
                raise OSError("a part of a band was not written")
            cuts.append(slab[0])
            sums.append(slab[1])
        edges = rows * (strip.edges[cuts] - strip.edges[cuts[0]])
        return [
            _Pass(
                edges[a:b],
                np.diff(edges[a : b + 1]),
                edges[a:b] - edges[a],
                np.stack(sums[a:b], 1),
                _moves(self._table, strip.part, np.array(cuts[a : b + 1]), rows),
            )
            for a, b in pairwise(lots(edges, self._disk.pass_bytes))
        ]

    def _strip(self, number: int) -> "_Strip":
        if (strip := self._strips.get(number)) is None:
            layout, band = self._layout, number // self._layout.slices
            part = int(layout.part_of_band(np.array(band)))
            geometry, place = self._table.parts[part].geometry, self._file.unfinished(number)
            rows = prod(geometry.cached_band_shape(band - int(layout.first_band[part])))
            firsts = np.arange(0, rows, self._disk.group_rows(geometry, self._table.boxes))
            columns, edges = layout.columns(number, geometry), geometry.column_edges
            offsets = place.offset + firsts * (edges[columns.stop] - edges[columns.start])
            counts = np.diff(firsts, append=rows)
            strip = self._strips[number] = _Strip(
                place, part, columns, edges, firsts, counts, offsets
            )
        return strip

    def _count(self, nbytes: int) -> None:
        self._file.count(nbytes)
        self._tally.disk_bytes_written += nbytes


def _moves(table: Table, part: int, cuts: Array, rows: int) -> tuple[Array, Array, Array]:
    """Links, positions and places for the rows of slabs that lie end to end, with these cuts."""
    geometry, forms = table.parts[part].geometry, table.forms.of_chunks
    edges, columns, numbers = geometry.column_edges, slice(cuts[0], cuts[-1]), np.arange(rows)
    bounds, slab = edges[cuts], np.arange(len(cuts) - 1).repeat(cuts[1:] - cuts[:-1])
    starts = rows * (bounds[:-1, None] - bounds[0]) + (bounds[1:] - bounds[:-1])[:, None] * numbers
    links = np.zeros((len(slab), Link.COLUMNS), np.int64)
    links[:, Link.AT], links[:, Link.MODE] = edges[columns] - bounds[slab], Link.FROM_SLAB
    links[:, Link.FORM], links[:, Link.NUMBER] = forms.start[part], geometry.column_chunks[columns]
    links[:, Link.FIRST], links[:, Link.STOP] = slab * rows, (slab + 1) * rows
    return links, starts.ravel(), np.tile(numbers * geometry.row_bytes, len(starts))
