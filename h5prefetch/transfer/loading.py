"""Reads finished rows back from the disk cache. Any fault of the disk's is an OSError."""

import time
from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np

from h5prefetch.model.arrays import Array, distinct, group_order, lots, offsets, run_edges
from h5prefetch.model.status import Tally
from h5prefetch.native import runs
from h5prefetch.planner.demand import Pieces
from h5prefetch.planner.disk import DiskTable
from h5prefetch.planner.table import Table
from h5prefetch.transfer import placing
from h5prefetch.transfer.placing import Destination


def load(table: Table, disk: DiskTable, destinations: Sequence[Destination], tally: Tally) -> None:
    if disk.layout.by_row:
        for each in destinations:
            pieces, rows = each.pieces, each.pieces.position.astype(np.int64)
            _read(
                disk, disk.bands(table, pieces.unit), rows, pieces.place, each.memory.bytes, tally
            )
    elif destinations:
        _load_blocks(disk, [_Wanted(table, disk, each) for each in destinations], tally)


def _load_blocks(disk: DiskTable, wanted: list["_Wanted"], tally: Tally) -> None:
    """Each block is read once, however many destinations have pieces in it.

    A job has many passes, so all that can be is worked out before the first.
    """
    blocks = distinct(*(each.blocks[each.edges[:-1]] for each in wanted))
    bands, numbers = np.divmod(blocks, disk.layout.band_blocks.max())
    edges = offsets(disk.layout.block_sizes(bands, numbers)[1])
    buffer = np.empty(disk.layout.block_bytes, np.uint8)
    passes = lots(edges, len(buffer))
    places = edges[:-1] - edges[passes[:-1]].repeat(np.diff(passes))
    copiers = [each.copier(blocks, places, buffer) for each in wanted]
    for first, stop in pairwise(passes):
        _read(disk, bands[first:stop], numbers[first:stop], places[first:stop], buffer, tally)
        for copy in copiers:
            copy(first, stop)


def _read(
    disk: DiskTable, bands: Array, numbers: Array, places: Array, memory: Array, tally: Tally
) -> None:
    began, blocks = time.perf_counter(), disk.layout.blocks(bands, numbers, places)
    tally.disk_bytes_from_others += disk.file.read(blocks, memory)
    tally.reads += len(blocks.sizes)
    tally.disk_bytes_read += int(blocks.sizes.sum())
    tally.read_seconds += time.perf_counter() - began


class _Wanted:
    """One destination's pieces, in the order of their blocks."""

    def __init__(self, table: Table, disk: DiskTable, destination: Destination) -> None:
        self._table, self._layout, self._destination = table, disk.layout, destination
        self.memory, layout, pieces = destination.memory, disk.layout, destination.pieces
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
        self.blocks, self.pieces, self.edges = blocks, pieces, run_edges(blocks)

    def copier(self, blocks: Array, places: Array, buffer: Array) -> Callable[[int, int], None]:
        """Copies from a range of these blocks, while the buffer holds them at their places."""
        pieces, destination = self.pieces, self._destination
        edges = self.blocks.searchsorted(np.append(blocks, blocks[-1] + 1))
        starts, bounds = places.repeat(np.diff(edges)), edges.tolist()

        def copy_boxes(first: int, stop: int) -> None:
            if (a := bounds[first]) < (b := bounds[stop]):
                arguments = starts[a:b], buffer, self.memory.bytes, destination.repeat_edges
                placing.from_bands(self._table, pieces[a:b], *arguments)

        def copy_rows(first: int, stop: int) -> None:
            if (a := bounds[first]) < (b := bounds[stop]):
                size = sizes[a:b] if isinstance(sizes, np.ndarray) else sizes
                runs.copy(buffer, starts[a:b], self.memory.bytes, pieces.place[a:b], size)

        if destination.boxes:
            return copy_boxes
        sizes: int | Array = self._table.uniform_bytes
        if not sizes:
            sizes = self._layout.row_bytes[self._table.part_of_unit(pieces.unit)]
        starts += pieces.position.astype(np.int64) * sizes
        return copy_rows
