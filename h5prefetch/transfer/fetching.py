"""Reads rows and boxes that lie in row-major order into their places, with no blocks."""

from itertools import pairwise

import numpy as np

from h5prefetch.errors import Error
from h5prefetch.model.arrays import Array, distinct, offsets, run_edges
from h5prefetch.model.memory import Region
from h5prefetch.native import runs
from h5prefetch.native.strided import Boxes
from h5prefetch.planner import tuning
from h5prefetch.planner.demand import RowPlaces
from h5prefetch.planner.table import Table, TablePart
from h5prefetch.transfer import box_copies
from h5prefetch.transfer.run_reading import Memory, RunSource
from h5prefetch.transfer.spreading import Destination

_BOXES_AT_ONCE = 1 << 14
"""Each takes some hundred bytes of bookkeeping."""


def fetch(
    source: RunSource,
    table: Table,
    rows: RowPlaces,
    memory: Memory,
    repeat_edges: bool = False,
) -> dict[int, Error]:
    """Returns errors by position in `rows`. Only rows that are one run each can go to a GPU."""
    if rows.row.ndim == 1 and table.one_run[rows.part].all():
        _fetch_whole(source, table, rows, memory)
    else:
        assert isinstance(memory, Region)
        _fetch_strided(source, table, rows, memory)
        if rows.row.ndim > 1:
            box_copies.pad(table, rows, memory, repeat_edges)
    errors: dict[int, Error] = {}
    for file, error in source.errors.items():
        for position in np.flatnonzero(source.locate(rows.part)[0] == file).tolist():
            layout, row = table.parts[rows.part[position]].layout, rows.row[position]
            what = f"the box at {tuple(row[0].tolist())}" if row.ndim else f"row {row}"
            errors[position] = type(error)(f"cannot read {what} of {layout}: {error}")
    return errors


def is_sparse(table: Table, units: Array, destinations: list[Destination]) -> bool:
    """Whether the rows that are wanted of these blocks cost less alone than the blocks do."""
    if not table.by_row or any(each.boxes for each in destinations):
        return False
    parts = table.part_of_unit(units)
    row_cost = 2 * tuning.OWN_READ_BYTES
    if not table.one_run[parts].all():
        row_cost += 2 * int(table.row_bytes[parts].max())
    cost = table.unit_bytes[parts].sum() + (len(run_edges(parts)) - 2) * tuning.PART_OVERHEAD_BYTES
    return bool(row_cost * sum(len(each.pieces) for each in destinations) < cost)


def fetch_pieces(
    source: RunSource, table: Table, destinations: list[Destination]
) -> dict[int, Error]:
    """Returns errors by unit."""
    errors: dict[int, Error] = {}
    for destination in destinations:
        pieces = destination.pieces
        part = table.part_of_unit(pieces.unit)
        row = (pieces.unit - table.first_unit[part]) * table.band_rows[part] + pieces.position
        failed = fetch(source, table, RowPlaces(part, row, pieces.place), destination.memory)
        errors |= {int(pieces.unit[position]): error for position, error in failed.items()}
    return errors


def has_small_parts(table: Table, units: Array) -> bool:
    """Whether these blocks are of so many parts that taking those in turn would be the cost."""
    if not table.by_row:
        return False
    parts = table.part_of_unit(units)
    overhead = (len(run_edges(parts)) - 2) * tuning.PART_OVERHEAD_BYTES
    return bool(table.unit_bytes[parts].sum() < overhead)


def fetch_bands(
    source: RunSource, table: Table, units: Array, addresses: Array, cache: Region
) -> dict[int, Error]:
    """Returns errors by unit."""
    part = table.part_of_unit(units)
    start = (units - table.first_unit[part])[:, None] * table.band_shape[part]
    stop = np.minimum(start + table.band_shape[part], table.lead_shape[part])
    bands = RowPlaces(part, np.stack([start, stop], axis=1), addresses)
    failed = fetch(source, table, bands, cache)
    return {int(units[position]): error for position, error in failed.items()}


def _fetch_whole(source: RunSource, table: Table, rows: RowPlaces, memory: Memory) -> None:
    sizes, (files, starts) = table.row_bytes[rows.part], source.locate(rows.part)
    starts = starts + rows.row * sizes
    order = np.lexsort((starts, files))
    edges = run_edges(files := files[order])
    source.read(files[edges[:-1]], edges, (starts[order], sizes[order], rows.place[order]), memory)


def _fetch_strided(source: RunSource, table: Table, rows: RowPlaces, memory: Region) -> None:
    boxes = rows.row if rows.row.ndim > 1 else table.boxes_of_rows(rows.part, rows.row)
    converter = table.converter[rows.part]
    step = max(1, _BOXES_AT_ONCE // table.file_boxes.most_an_item)
    for number in distinct(converter).tolist():
        chosen = np.flatnonzero(converter == number)
        for at in range(0, len(chosen), step):
            some = chosen[at : at + step]
            _fetch_alike(source, table, rows.part[some], boxes[some], rows.place[some], memory)


def _fetch_alike(
    source: RunSource, table: Table, part: Array, boxes: Array, places: Array, memory: Region
) -> None:
    """For parts whose values are converted in one way."""
    found = table.file_boxes.locate(table.kind[part], boxes, table.lead_shape[part])
    example, part = table.parts[part[0]], part[found.item]
    files, starts = source.locate(part)
    starts = starts + found.starts
    order = np.lexsort((starts, files))
    lines = (starts, places[found.item] + found.places, *found[3:])
    item_bytes = example.geometry.conversion.loaded.itemsize, table.dtype.itemsize
    starts, places, counts, start_steps, place_steps = (each[order] for each in lines)
    strided = Boxes(starts, places, counts, start_steps, place_steps, item_bytes)
    edges = run_edges(files := files[order])
    files, edges = files[edges[:-1]], strided.edges[edges]
    for first, reads in strided.runs():
        within = (edges - first).clip(0, reads.shape[1])
        if example.geometry.converts:
            _read_converting(source, example, files, within, reads, memory)
        else:
            source.read(files, within, reads, memory)


def _read_converting(
    source: RunSource, part: TablePart, files: Array, edges: Array, reads: Array, memory: Region
) -> None:
    """The runs pass end to end through a buffer, which cuts some of them in two."""
    conversion, dtype = part.geometry.conversion, part.geometry.dtype
    before, after = conversion.loaded.itemsize, dtype.itemsize
    bounds, step = offsets(reads[1] // before), max(1, tuning.TEMPORARY_BYTES // max(before, after))
    # Zeros, since what a failed read leaves must not be another client's data.
    buffer = np.zeros(min(step, bounds[-1]) * before, np.uint8)
    for low, high in pairwise([*range(0, bounds[-1], step), bounds[-1]]):
        a, b = bounds.searchsorted(low, "right") - 1, bounds.searchsorted(high)
        inside = bounds[a : b + 1].clip(low, high)
        skipped, counts, inside = inside[:-1] - bounds[a:b], np.diff(inside), inside[:-1] - low
        some = (reads[0, a:b] + skipped * before, counts * before, inside * before)
        source.read(files, (edges - a).clip(0, b - a), some, Region(buffer))
        stored = buffer[: (high - low) * before].view(conversion.loaded)
        values = np.zeros(high - low, dtype) if dtype.names else np.empty(high - low, dtype)
        values[...] = conversion.apply(stored, part.layout.packing)
        places = reads[2, a:b] + skipped * after
        runs.copy(values.view(np.uint8), inside * after, memory.bytes, places, counts * after)
