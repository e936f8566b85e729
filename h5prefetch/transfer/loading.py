"""Reads finished rows back from the disk cache. Any fault of the disk's is an OSError."""

import time
from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np

from h5prefetch.model.arrays import Array, distinct, group_order, lots, offsets, ranges, run_edges
from h5prefetch.model.status import Tally
from h5prefetch.model.strips import StripBlocks
from h5prefetch.native import runs
from h5prefetch.planner.demand import Pieces
from h5prefetch.planner.disk import DiskTable
from h5prefetch.planner.table import Table
from h5prefetch.storage.cache_table import LocatedBlocks
from h5prefetch.transfer import placing
from h5prefetch.transfer.placing import Destination


def load(table: Table, disk: DiskTable, destinations: Sequence[Destination], tally: Tally) -> None:
    if disk.layout.by_row:
        for each in destinations:
            bands, rows = disk.bands(table, each.pieces.unit), each.pieces.position.astype(np.int64)
            located = _locate(disk, disk.layout.blocks(bands, rows, each.pieces.place), None, tally)
            _read(located, 0, located.edges[-1], each.memory.bytes, tally)
    elif destinations:
        kind = _WantedBoxes if table.boxes else _WantedRows
        _load_blocks(disk, [kind(table, disk, each) for each in destinations], table.boxes, tally)


def _load_blocks(
    disk: DiskTable, wanted: "list[_WantedRows | _WantedBoxes]", boxes: bool, tally: Tally
) -> None:
    """Each block is read once, however many destinations have pieces in it.

    A job has many passes, so all that can be is worked out before the first.
    """
    blocks = distinct(*(each.blocks for each in wanted))
    bands, numbers = np.divmod(blocks, disk.layout.band_blocks.max())
    edges = offsets(disk.layout.block_sizes(bands, numbers)[1])
    buffer = np.empty(disk.layout.block_bytes, np.uint8)
    cuts = run_edges(bands) if boxes else np.arange(len(edges))
    passes = cuts[lots(edges[cuts], len(buffer))].tolist()
    places = edges[:-1] - edges[passes[:-1]].repeat(np.diff(passes))
    copiers = [each.copier(blocks, places, buffer) for each in wanted]
    located = _locate(disk, disk.layout.blocks(bands, numbers, places), passes, tally)
    for first, stop in pairwise(passes):
        _read(located, first, stop, buffer, tally)
        for copy in copiers:
            copy(first, stop)


def _locate(
    disk: DiskTable, blocks: StripBlocks, passes: list[int] | None, tally: Tally
) -> LocatedBlocks:
    located: LocatedBlocks = disk.file.locate(blocks, passes)
    tally.reads += len(blocks.sizes)
    tally.disk_bytes_read += located.nbytes
    tally.disk_bytes_from_others += located.foreign_bytes
    return located


def _read(located: LocatedBlocks, first: int, stop: int, memory: Array, tally: Tally) -> None:
    began = time.perf_counter()
    located.read(first, stop, memory)
    tally.read_seconds += time.perf_counter() - began


class _WantedRows:
    """One destination's pieces, in the order of their blocks."""

    def __init__(self, table: Table, disk: DiskTable, destination: Destination) -> None:
        self._table, self._layout, self._memory = table, disk.layout, destination.memory
        layout, pieces = disk.layout, destination.pieces
        # Pieces come in long runs of one unit, so all that can be is worked out for each run.
        edges = run_edges(pieces.unit)
        bands, counts = disk.bands(table, pieces.unit[edges[:-1]]), np.diff(edges)
        parts = layout.part_of_band(bands)
        blocks = (bands * layout.band_blocks.max()).repeat(counts)
        if layout.band_blocks.max() > 1:
            step = layout.block_rows[parts].repeat(counts)
            inside, position = np.divmod(pieces.position, step)
            blocks += inside
            pieces = Pieces(pieces.unit, position, pieces.place)
        if (blocks[1:] < blocks[:-1]).any():
            order = group_order(blocks)
            blocks, pieces = blocks.take(order), pieces[order]
        self._firsts, self._pieces, self.blocks = blocks, pieces, blocks[run_edges(blocks)[:-1]]

    def copier(self, blocks: Array, places: Array, buffer: Array) -> Callable[[int, int], None]:
        """Copies from a range of these blocks, while the buffer holds them at their places."""
        pieces, (starts, bounds) = self._pieces, _located(self._firsts, blocks, places)
        sizes: int | Array = self._table.uniform_bytes
        if not sizes:
            sizes = self._layout.row_bytes[self._table.part_of_unit(pieces.unit)]
        starts += pieces.position.astype(np.int64) * sizes

        def copy(first: int, stop: int) -> None:
            if (a := bounds[first]) < (b := bounds[stop]):
                size = sizes[a:b] if isinstance(sizes, np.ndarray) else sizes
                runs.copy(buffer, starts[a:b], self._memory.bytes, pieces.place[a:b], size)

        return copy


class _WantedBoxes:
    """As `_WantedRows`. A run of rows takes the blocks that it touches, and any other box all."""

    def __init__(self, table: Table, disk: DiskTable, destination: Destination) -> None:
        self._table, self._destination = table, destination
        layout, pieces = disk.layout, destination.pieces
        part, band, _ = table.bands_of(pieces.unit)
        step, depth, size = layout.block_rows[part], layout.band_rows[part], layout.row_bytes[part]
        start, stop = pieces.position[:, :, 0].astype(np.int64).T
        origin, low = band * depth, np.zeros_like(band)
        high = np.minimum(depth, layout.rows[part] - origin)
        self._runs = None
        along_first = all(kind.cut.axes == (0,) for kind in table.geometries)
        if along_first and (start >= 0).all() and (stop <= layout.rows[part]).all():
            low, high = (start - origin).clip(0), np.minimum(stop - origin, high)
            places = pieces.place + (origin + low - start) * size
            self._runs = np.stack([low % step * size, places, (high - low) * size])
        firsts = disk.bands(table, pieces.unit) * layout.band_blocks.max() + low // step
        self.blocks = ranges(firsts, (high - 1) // step - low // step + 1)
        order = firsts.argsort()
        self._firsts, self._pieces = firsts[order], pieces[order]
        self._runs = None if self._runs is None else self._runs.take(order, axis=1)

    def copier(self, blocks: Array, places: Array, buffer: Array) -> Callable[[int, int], None]:
        starts, bounds = _located(self._firsts, blocks, places)
        memory, repeat_edges = self._destination.memory.bytes, self._destination.repeat_edges

        def copy(first: int, stop: int) -> None:
            if (a := bounds[first]) == (b := bounds[stop]):
                return
            if self._runs is None:
                pieces = self._pieces[a:b]
                placing.from_bands(self._table, pieces, starts[a:b], buffer, memory, repeat_edges)
            else:
                skipped, targets, sizes = self._runs[:, a:b]
                runs.copy(buffer, starts[a:b] + skipped, memory, targets, sizes)

        return copy


def _located(firsts: Array, blocks: Array, places: Array) -> tuple[Array, list[int]]:
    """Where each piece's first block lies in the buffer, and the first piece of each block."""
    edges = firsts.searchsorted(np.append(blocks, blocks[-1] + 1))
    return places.repeat(np.diff(edges)), edges.tolist()
