"""Reads finished rows back from the disk cache. Any fault of the disk's is an OSError."""

from collections.abc import Sequence

import numpy as np

from h5prefetch.model.arrays import Array, distinct, group_order, lots, offsets, ranges, run_edges
from h5prefetch.model.status import Tally
from h5prefetch.native.records import Link
from h5prefetch.planner.disk import DiskLayout, DiskTable
from h5prefetch.planner.table import Table
from h5prefetch.transfer.placing import Destination, as_numbers


def load(table: Table, disk: DiskTable, destinations: Sequence[Destination], tally: Tally) -> None:
    """A block that is a row goes straight to its place, and others go through a buffer."""
    layout = disk.layout
    if layout.by_row:
        for each in destinations:
            bands, rows = disk.bands(table, each.pieces.unit), as_numbers(each.pieces.position)
            blocks = bands, rows, as_numbers(each.pieces.place), *layout.block_sizes(bands, rows)
            disk.file.read((layout.cut_bytes, *blocks), each.memory.bytes, (), tally)
    elif destinations:
        wanted = [_Wanted(table, disk, each) for each in destinations]
        keys = distinct(*(each.keys for each in wanted))
        bands, numbers = np.divmod(keys, layout.band_blocks.max())
        steps, sizes = layout.block_sizes(bands, numbers)
        edges = offsets(sizes)
        cuts = run_edges(bands) if table.boxes else np.arange(len(edges))
        passes = cuts[lots(edges[cuts], layout.block_bytes)]
        places = edges[:-1] - edges[passes[:-1]].repeat(np.diff(passes))
        outputs = tuple(each.output(keys, places - numbers * steps) for each in wanted)
        blocks, buffer = (
            (bands, numbers, places, steps, sizes),
            np.empty(layout.block_bytes, np.uint8),
        )
        disk.file.read((layout.cut_bytes, *blocks), buffer, outputs, tally)


class _Wanted:
    """One destination's pieces, in runs that begin in the same block.

    A block's key is its number, after those of the bands before if each had the most.
    """

    def __init__(self, table: Table, disk: DiskTable, destination: Destination) -> None:
        self._table, self._destination = table, destination
        pieces, most = destination.pieces, disk.layout.band_blocks.max()
        # Pieces come in long runs of one unit, so all that can be is worked out for each run.
        edges = run_edges(pieces.unit)
        units = pieces.unit[edges[:-1]]
        self.keys = firsts = disk.bands(table, units) * most
        """Of all the blocks that it takes from."""
        if most > 1:
            part, band, _ = table.bands_of(units)
            counts = np.diff(edges)
            step, firsts = disk.layout.block_rows[part].repeat(counts), firsts.repeat(counts)
            if table.boxes:
                low, high = _rows_of(disk.layout, part, band, counts, pieces.position)
                firsts += low // step
                self.keys = ranges(firsts, high // step - low // step + 1)
            else:
                firsts += pieces.position // step
            order = group_order(firsts)
            pieces, edges = pieces[order], run_edges(firsts := firsts[order])
            firsts = firsts[edges[:-1]]
            self.keys = self.keys if table.boxes else firsts
        self._pieces, self._edges, self._firsts = pieces, edges, firsts

    def output(self, keys: Array, origins: Array) -> tuple[Array, ...]:
        """Given all that are read, and where each one's band would begin in the buffer."""
        pieces, forms, order = self._pieces, self._table.forms.of_bands, self._firsts.argsort()
        links = np.zeros((len(order), Link.COLUMNS), np.int64)
        links[:, Link.CHUNK] = lines = keys.searchsorted(self._firsts[order])
        links[:, Link.FIRST], links[:, Link.STOP] = self._edges[order], self._edges[order + 1]
        part, links[:, Link.NUMBER], _ = self._table.bands_of(pieces.unit[self._edges[order]])
        links[:, Link.AT], links[:, Link.FORM] = origins[lines], forms.start[part]
        links[:, Link.MODE], memory = self._destination.mode, self._destination.memory.bytes
        return forms.numbers, links, as_numbers(pieces.position), as_numbers(pieces.place), memory


def _rows_of(
    layout: DiskLayout, part: Array, band: Array, counts: Array, boxes: Array
) -> tuple[Array, Array]:
    """The first and last row that each box takes of its band, which has `counts` of them.

    A box beyond an edge may repeat the row there.
    """
    origin = band * layout.band_rows[part]
    last = np.minimum(layout.band_rows[part], layout.rows[part] - origin).repeat(counts) - 1
    start, stop = boxes[:, :, 0].T - origin.repeat(counts)
    return start.clip(0, last), (stop - 1).clip(0, last)
