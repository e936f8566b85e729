"""Copies boxes out of chunks and cached bands, and fills what they have beyond their parts."""

from collections.abc import Sequence

import numpy as np

from h5prefetch.model.arrays import Array, distinct
from h5prefetch.model.memory import Region
from h5prefetch.native import runs
from h5prefetch.native.strided import Boxes
from h5prefetch.planner.demand import Pieces, RowPlaces
from h5prefetch.planner.file_boxes import row_major_steps
from h5prefetch.planner.geometry import Geometry, steps_of
from h5prefetch.planner.table import Table
from h5prefetch.transfer.copies import copy_box

_FEWEST_TOGETHER = 6
"""Setting up for many pieces costs as much as copying so many one by one."""


def together(geometry: Geometry, boxes: Array, columns: int = 1) -> Array:
    """Which of these pieces are for `copy_together`. The others are for `copy_box`."""
    if len(boxes) * columns < _FEWEST_TOGETHER:
        return np.zeros(len(boxes), bool)
    return np.asarray(((boxes[:, 0] >= 0) & (boxes[:, 1] <= geometry.lead_shape)).all(axis=1))


def copy_together(
    geometry: Geometry,
    source: Array,
    steps: Sequence[int],
    pieces: tuple[Array, Array, Array, Array],
    slices: Array,
    memory: Region,
) -> None:
    """Copy pieces of boxes that lie inside their part, with their values unchanged.

    Args:
        steps: In bytes of `source`, along each axis of the file.
        pieces: For each, where its values start in `source`, its band, its box and its place.
        slices: For each piece and each axis but the sample axes, a line of `touched.slices`.
    """
    (starts, bands, boxes, places), cut = pieces, geometry.cut
    origins = np.stack(np.unravel_index(bands, geometry.band_grid), axis=1) * geometry.band_shape
    low = np.maximum(boxes[:, 0], origins)
    lines = np.ones((5, len(boxes), len(steps)), np.int64)
    lines[:, :, cut.rest] = np.moveaxis(slices, -1, 0)
    first, placed, count, step, place_step = lines
    first[:, cut.axes], placed[:, cut.axes] = low - origins, low - boxes[:, 0]
    count[:, cut.axes] = np.minimum(boxes[:, 1], origins + geometry.band_shape) - low
    shapes, size = np.empty_like(count), geometry.dtype.itemsize
    shapes[:, cut.axes], shapes[:, cut.rest] = boxes[:, 1] - boxes[:, 0], geometry.cell
    place_steps = row_major_steps(shapes, size)
    starts, places = starts + first @ steps, places + (placed * place_steps).sum(axis=1)
    strided = Boxes(starts, places, count, step * steps, place_step * place_steps, (size, size))
    for _, (starts, sizes, places) in strided.runs():
        runs.copy(source, starts, memory.bytes, places, sizes)


def from_bands(
    table: Table, pieces: Pieces, starts: Array, cache: Region, memory: Region, repeat_edges: bool
) -> None:
    """Copy pieces of boxes out of finished bands, which begin at `starts` in a cache."""
    part = table.part_of_unit(pieces.unit)
    bands = (pieces.unit - table.first_unit[part]) // table.band_units[part]
    kinds, columns = table.kind[part], (starts, bands, pieces.position, pieces.place)
    for kind in distinct(kinds).tolist():
        geometry, chosen = table.geometries[kind], np.flatnonzero(kinds == kind)
        quick = together(geometry, pieces.position[chosen])
        if quick.any():
            a, b, c, d = (each[chosen[quick]] for each in columns)
            slices = np.array([(0, 0, n, 1, 1) for n in geometry.cell], np.int64).reshape(1, -1, 5)
            copy_together(
                geometry, cache.bytes, _band_steps(geometry), (a, b, c, d), slices, memory
            )
        for start, band, box, place in zip(
            *(e[chosen[~quick]].tolist() for e in columns), strict=True
        ):
            shape = (1, *geometry.cached_band_shape(band), *geometry.cell)
            values, origin = (
                cache.array(start, shape, geometry.dtype)[0],
                geometry.band_origin(band),
            )
            copy_box(geometry, values, origin, box, memory, place, (), repeat_edges)


def pad(table: Table, boxes: RowPlaces, memory: Region, repeat_edges: bool) -> None:
    """Fill what boxes have beyond their parts, from the values that `FileBoxes` has placed."""
    start, stop, lengths = boxes.row[:, 0], boxes.row[:, 1], table.lead_shape[boxes.part]
    for at in np.flatnonzero(((start < 0) | (stop > lengths)).any(axis=1)).tolist():
        geometry = table.parts[boxes.part[at]].geometry
        order = geometry.cut.axes + geometry.cut.rest
        extents = [*(stop[at] - start[at]).tolist(), *geometry.cell]
        shape = tuple(extents[order.index(axis)] for axis in range(len(order)))
        box = memory.array(int(boxes.place[at]), shape, geometry.dtype)
        for axis, first, length in zip(geometry.cut.axes, start[at], lengths[at], strict=True):
            values = np.moveaxis(box, axis, 0)
            low, high = (min(max(0, edge - first), len(values)) for edge in (0, length))
            if repeat_edges:
                low, high = min(low, len(values) - 1), max(high, 1)
                values[:low], values[high:] = values[low], values[high - 1]
            else:
                values[:low] = values[high:] = np.zeros((), geometry.dtype)


def _band_steps(geometry: Geometry) -> list[int]:
    order = geometry.cut.axes + geometry.cut.rest
    steps = steps_of(geometry.band_shape + geometry.cell, geometry.dtype.itemsize)
    return [steps[order.index(axis)] for axis in range(len(order))]
