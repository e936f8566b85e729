"""Writes decoded bands to the disk cache, in the one or two rounds that `planner/disk.py` sets out.

Between the rounds, a group holds a *slab* from each pass in turn: for each of its rows, the pieces
of that pass's columns. The slabs' checksums stay in memory, and the second round verifies them.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from math import prod

import numpy as np

from h5prefetch.model.arrays import Array, lots, ranges
from h5prefetch.model.status import Tally
from h5prefetch.model.strips import Blocks
from h5prefetch.native import runs
from h5prefetch.planner.disk import SAVING, DiskTable
from h5prefetch.planner.geometry import Geometry
from h5prefetch.planner.table import Table
from h5prefetch.storage.cache_table import SavedTable
from h5prefetch.transfer import placing


class Saver:
    """For one job. After a fault it writes no more, and the job goes on serving its slots."""

    def __init__(self, table: Table, disk: DiskTable, tally: Tally) -> None:
        self._table, self._disk, self._layout, self._tally = table, disk, disk.layout, tally
        self._file: SavedTable = disk.file
        self.fault = ""

    def save(self, part: int, bands: Array, columns: range, data: Array) -> None:
        """As `decoding.Saver` describes."""
        if self.fault or self._disk.lost:
            return
        with self._writing():
            bands = bands + self._layout.first_band[part]
            if self._disk.takes_two_rounds(geometry := self._table.parts[part].geometry):
                self._write_slab(geometry, int(bands[0]), columns, data)
            else:
                self._write_bands(geometry, bands, data)

    def arrange(self, groups: list[tuple[int, int]]) -> None:
        """Each is a strip, and its first row there."""
        with self._writing():
            for strip, first_row in groups:
                if not self._disk.lost:
                    self._arrange(strip, first_row)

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

    def _write_slab(self, geometry: Geometry, band: int, columns: range, data: Array) -> None:
        layout, edges = self._layout, geometry.column_edges
        strip = band * layout.slices + sum(cut <= columns.start for cut in layout.cuts)
        if self._disk.strips[strip] != SAVING:
            return
        place, own = self._file.unfinished(strip), layout.columns(strip, geometry)
        width, before = (
            edges[columns.stop] - edges[columns.start],
            edges[columns.start] - edges[own.start],
        )
        rows, depth = self._rows(band), self._disk.group_rows(geometry, self._table.boxes)
        firsts = np.arange(0, rows, depth)
        counts = np.minimum(depth, rows - firsts)
        where = place.offset + firsts * (edges[own.stop] - edges[own.start]) + counts * before
        sizes, places = counts * width, firsts * width
        place.groups.clear()
        place.slabs[columns.start] = columns.stop, runs.checksums(data, places, sizes, where)
        place.segment.write(where, sizes, places, data)
        self._file.count(rows * int(width))

    def _arrange(self, strip: int, first_row: int) -> None:
        layout, place = self._layout, self._file.unfinished(strip)
        part = int(layout.part_of_band(np.array(band := strip // layout.slices)))
        geometry, step = self._table.parts[part].geometry, int(layout.block_rows[part])
        depth, total = self._disk.group_rows(geometry, self._table.boxes), self._rows(band)
        rows, own = min(depth, total - first_row), layout.columns(strip, geometry)
        cuts, sums = [own.start], []
        while cuts[-1] < own.stop:
            if (slab := place.slabs.get(cuts[-1])) is None:
                raise OSError("a part of a band was not written")
            cuts.append(slab[0])
            sums.append(slab[1][first_row // depth])
        edges = geometry.column_edges[cuts]
        width, numbers = int(edges[-1] - edges[0]), np.arange(rows)
        where = place.offset + first_row * width + rows * (edges - edges[0])

        finished = np.empty(rows * geometry.row_bytes, np.uint8)
        for a, b in pairwise(lots(where, self._disk.pass_bytes // 2)):
            data = place.segment.read_run(int(where[a]), int(where[b] - where[a]))
            starts, sizes = where[a:b] - where[a], np.diff(where[a : b + 1])
            if runs.checksums(data, starts, sizes, where[a:b]).tolist() != sums[a:b]:
                raise OSError("a checksum is wrong")
            places = numbers * int(edges[b] - edges[a])
            if b - a > 1:  # As one wide slab, they are put in order by one call.
                slabs, data, widths = data, np.empty_like(data), sizes // rows
                sources = starts[:, None] + widths[:, None] * numbers
                targets = (starts // rows)[:, None] + places
                runs.copy(slabs, sources.ravel(), data, targets.ravel(), widths.repeat(rows))
            placing.unpack(
                self._table,
                part,
                range(cuts[a], cuts[b]),
                data,
                places,
                finished,
                numbers * geometry.row_bytes,
            )

        firsts = numbers[::step]
        blocks = Blocks(
            *(
                np.full(len(firsts), strip),
                (first_row + firsts) // step,
                (first_row + firsts) * width,
            ),
            *(np.minimum(step, rows - firsts) * width, firsts * geometry.row_bytes + edges[0]),
        )
        place.segment.write_blocks(self._file.runs(blocks, place.offset, place.marks), finished)
        self._count(rows * width)
        place.groups.add(first_row)
        if len(place.groups) == -(-total // depth):
            self._file.finish(place)

    def _rows(self, band: int) -> int:
        part = int(self._layout.part_of_band(np.array(band)))
        geometry = self._table.parts[part].geometry
        return prod(geometry.cached_band_shape(band - int(self._layout.first_band[part])))

    def _count(self, nbytes: int) -> None:
        self._file.count(nbytes)
        self._tally.disk_bytes_written += nbytes
