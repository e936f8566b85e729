"""Writes decoded bands to the disk cache, in the one or two rounds that `planner/disk.py` sets out.

Between the rounds, a group holds each column's pieces in turn: all its rows' pieces of the first
column, then of the second. A piece is C-contiguous, and already selected and cast.
"""

import time
from collections.abc import Container
from itertools import pairwise
from math import prod

import numpy as np

from h5prefetch.model.arrays import Array, lots, offsets, ranges, run_edges
from h5prefetch.model.memory import Region
from h5prefetch.model.status import Tally
from h5prefetch.native import kernel
from h5prefetch.planner.disk import DiskTable
from h5prefetch.planner.geometry import Geometry, steps_of
from h5prefetch.planner.table import Table
from h5prefetch.storage.cache_file import CacheFile
from h5prefetch.transfer import copies
from h5prefetch.transfer.passes import PartUnits, Pass


class Saver:
    """For one job. After a fault it writes no more, and the job goes on serving its slots."""

    def __init__(self, table: Table, disk: DiskTable, tally: Tally) -> None:
        self._table, self._disk, self._layout, self._tally = table, disk, disk.layout, tally
        self._file: CacheFile = disk.file
        self._unmarked: set[int] = set()
        self.fault = ""

    def save(self, run: PartUnits, step: Pass, chunks: Array, failed: Container[int]) -> None:
        units = run.units[step.start : step.stop]
        sound = np.array([unit not in failed for unit in units.tolist()])
        if self.fault or not sound.any():
            return
        began, bands = time.perf_counter(), self._disk.bands(self._table, units)
        try:
            if self._disk.takes_two_rounds(run.geometry):
                self._write_columns(run, step, chunks, int(bands[0]))
            else:
                self._write_bands(run, step, chunks, bands, sound)
        except OSError as error:
            self.fault = str(error)
        self._tally.write_seconds += time.perf_counter() - began

    def arrange(self, groups: list[tuple[int, int]]) -> None:
        began = time.perf_counter()
        try:
            for band, first_row in groups:
                self._arrange(band, first_row)
        except OSError as error:
            self.fault = str(error)
        self._tally.write_seconds += time.perf_counter() - began

    def _write_bands(
        self, run: PartUnits, step: Pass, chunks: Array, bands: Array, sound: Array
    ) -> None:
        geometry, layout = run.geometry, self._layout
        band_bytes = geometry.band_rows * geometry.row_bytes
        starts = np.arange(len(bands)) * band_bytes
        if geometry.plain:
            rows = chunks.reshape(-1).view(np.uint8)
        else:
            rows = _buffer(len(bands) * band_bytes, geometry)
            copies.copy_bands(run, step, chunks, starts.tolist(), Region(rows))
        firsts = layout.first_blocks(bands[sound])
        counts = layout.end_blocks(bands[sound]) - firsts
        blocks = ranges(firsts, counts)
        where, sizes = layout.locate(blocks)
        places = where + (starts[sound] - layout.locate(firsts)[0]).repeat(counts)
        self._file.write_blocks(blocks, where, sizes, places, rows)

    def _write_columns(self, run: PartUnits, step: Pass, chunks: Array, band: int) -> None:
        geometry, shape = run.geometry, run.geometry.cached_band_shape(run.bands[step.start])
        rows, edges = prod(shape), geometry.column_edges[step.columns.start : step.columns.stop + 1]
        starts, widths = rows * (edges - edges[0]), np.diff(edges)
        packed, lead = _buffer(int(starts[-1]), geometry), (0, *map(slice, shape))
        columns = zip(run.sample_major(step, chunks), step.columns, starts.tolist(), strict=False)
        for chunk, number, start in columns:
            values = copies.take(chunk[(*lead, ...)], len(shape), geometry.column(number).taken)
            np.ndarray(values.shape, geometry.dtype, packed, start)[...] = values

        first_block = self._layout.first_blocks(np.array([band]))
        if band not in self._unmarked:
            # An earlier attempt may have finished some groups, which this one overwrites.
            self._unmarked.add(band)
            self._file.unmark(
                int(first_block[0]), int(self._layout.end_blocks(np.array([band]))[0])
            )
        depth = self._disk.group_rows(geometry, self._table.boxes)
        first = np.arange(0, rows, depth)[:, None]
        count = np.minimum(depth, rows - first)
        where = (
            self._layout.locate(first_block)[0] + first * geometry.row_bytes + count * edges[:-1]
        )
        places = starts[:-1] + first * widths
        self._file.write(where.ravel(), (count * widths).ravel(), places.ravel(), packed)

    def _arrange(self, band: int, first_row: int) -> None:
        layout, bands = self._layout, np.array([band])
        part = int(layout.part_of_band(bands)[0])
        geometry, step = self._table.parts[part].geometry, int(layout.block_rows[part])
        rows = prod(geometry.cached_band_shape(band - int(layout.first_band[part]))) - first_row
        rows = min(rows, self._disk.group_rows(geometry, self._table.boxes))
        blocks = layout.first_blocks(bands) + first_row // step + np.arange(-(-rows // step))
        where, sizes = layout.locate(blocks)

        finished, edges = _buffer(rows * geometry.row_bytes, geometry), rows * geometry.column_edges
        for first, stop in pairwise(lots(edges, self._disk.pass_bytes)):
            packed = np.empty(edges[stop] - edges[first], np.uint8)
            self._file.read_run(int(where[0] + edges[first]), packed)
            _unpack(geometry, range(first, stop), rows, packed, finished)
        self._file.write_blocks(blocks, where, sizes, offsets(sizes)[:-1], finished)


def _buffer(nbytes: int, geometry: Geometry) -> Array:
    """Padding is never copied, and must not carry another client's data to the disk."""
    padded = geometry.dtype.names is not None or len(geometry.band_shape) > 1
    return np.zeros(nbytes, np.uint8) if padded else np.empty(nbytes, np.uint8)


def _unpack(geometry: Geometry, columns: range, rows: int, packed: Array, finished: Array) -> None:
    edges = geometry.column_edges[columns.start : columns.stop + 1]
    starts, size = (rows * (edges - edges[0])).tolist(), geometry.dtype.itemsize
    shapes = geometry.piece_shapes[columns.start : columns.stop]
    if not kernel.loops or geometry.placements is None:
        dtype = copies.opaque(size)
        target: Array = np.ndarray((rows, *geometry.cell), dtype, finished)
        for number, shape, start in zip(columns, shapes.tolist(), starts, strict=False):
            values: Array = np.ndarray((rows, *shape), dtype, packed, start)
            copies.put(target, (slice(None), *geometry.column(number).placed), values)
        return
    lengths, table = geometry.placements
    table, numbers = table.copy(), np.arange(rows)
    changes = offsets((shapes[1:] != shapes[:-1]).any(axis=1))
    for a, b in pairwise(run_edges(changes).tolist()):
        width = int(edges[a + 1] - edges[a])
        table[:, 3] = np.repeat(steps_of(tuple(shapes[a].tolist()), size), lengths)
        kernel.loops.scatter(
            *(packed, starts[a] + numbers * width, finished, numbers * geometry.row_bytes),
            *(lengths, table),
            *(size, columns.start + a, b - a, rows * width),
        )
