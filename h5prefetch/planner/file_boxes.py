"""Where the rows and boxes of contiguous parts lie in their files, as arrays.

A selection is a few *stretches* along each axis: evenly spaced positions that follow each other in
a sample too. One stretch of each axis is a box of elements, and a sample is all such boxes.
"""

from collections.abc import Sequence
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np

from h5prefetch.model.arrays import Array, offsets, ranges, run_edges
from h5prefetch.planner.geometry import Geometry, steps_of

_FIRST, _PLACED, _COUNT, _STEP = range(4)
_ONE = (0, 0, 1, 1)


class Located(NamedTuple):
    """A line for each box of elements, and in the last three a column for each axis."""

    item: Array
    starts: Array
    """In bytes from the start of the part."""
    places: Array
    """In bytes from the start of the item."""
    counts: Array
    start_steps: Array
    place_steps: Array


class FileBoxes:
    """For the geometries of one table. Those with fewer axes get leading ones of length 1."""

    def __init__(self, kinds: Sequence[Geometry]) -> None:
        ndim = max(len(kind.shape) for kind in kinds)
        self._item_bytes = kinds[0].dtype.itemsize
        self._steps = np.zeros((len(kinds), ndim), np.int64)
        self._cells = np.ones((len(kinds), ndim), np.int64)
        self._axes = np.zeros((len(kinds), len(kinds[0].cut.axes)), np.int64)
        stretches, counts = [], []
        for number, kind in enumerate(kinds):
            pad = ndim - len(kind.shape)
            along = [[_ONE]] * ndim
            if kind.strided:
                self._steps[number, pad:] = steps_of(kind.shape, kind.conversion.loaded.itemsize)
                self._axes[number] = [pad + axis for axis in kind.cut.axes]
                for axis, pick in zip(kind.cut.rest, kind.cut.picks, strict=True):
                    along[pad + axis], self._cells[number, pad + axis] = _stretches(pick), len(pick)
            stretches += (boxes := list(product(*along)))
            counts.append(len(boxes))
        self._stretches = np.array(stretches, np.int64).reshape(len(stretches), ndim, 4)
        self._counts, self._firsts = np.array(counts), offsets(counts)
        self.most_an_item = max(1, *counts)

    def locate(self, kind: Array, boxes: Array, lead_shapes: Array) -> Located:
        """A box that leaves its part gets the nearest elements, at the place that they pad from."""
        start, stop = boxes[:, 0], boxes[:, 1]
        first = start.clip(0, lead_shapes - 1)
        count = (stop - 1).clip(0, lead_shapes - 1) - first + 1
        placed = (first - start).clip(0, stop - start - count)

        item = np.arange(len(kind)).repeat(self._counts[kind])
        stretches = self._stretches[ranges(self._firsts[kind], self._counts[kind])]
        kind = kind[item]
        shapes, lead = self._cells[kind], (np.arange(len(item))[:, None], self._axes[kind])
        shapes[lead] = (stop - start)[item]
        for column, values in ((_FIRST, first), (_PLACED, placed), (_COUNT, count)):
            stretches[(*lead, column)] = values[item]
        steps, place_steps = self._steps[kind], row_major_steps(shapes, self._item_bytes)
        return Located(
            item,
            (stretches[..., _FIRST] * steps).sum(axis=1),
            (stretches[..., _PLACED] * place_steps).sum(axis=1),
            stretches[..., _COUNT],
            stretches[..., _STEP] * steps,
            place_steps,
        )


def row_major_steps(shapes: Array, item_bytes: int) -> Array:
    """`steps_of`, for a shape on each line."""
    steps = np.full(shapes.shape, item_bytes)
    for axis in reversed(range(1, shapes.shape[1])):
        steps[:, axis - 1] = steps[:, axis] * shapes[:, axis]
    return steps


def _stretches(pick: range | tuple[int, ...]) -> list[tuple[int, int, int, int]]:
    """In the order of the file."""
    if isinstance(pick, range) and pick.step > 0:
        # A lone element's step means nothing, and may be too large for int64.
        return [(pick[0], 0, len(pick), pick.step if len(pick) > 1 else 1)] if pick else []
    edges = run_edges(np.array(pick, np.int64) - np.arange(len(pick))).tolist()
    return sorted((pick[a], a, b - a, 1) for a, b in pairwise(edges))
