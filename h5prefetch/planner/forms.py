"""A table's geometries as the arrays that jobs work from. Nothing here runs for each row.

A *form* tells `native/_place.c` how the values of a block lie, and which of them a row takes. There
is one for each kind of block: a decoded chunk, a finished band, and a whole dataset in its file.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from h5prefetch.model.arrays import Array, offsets
from h5prefetch.planner.geometry import Geometry, steps_of
from h5prefetch.planner.picks import Positions, stretches


class Forms(NamedTuple):
    numbers: Array
    """Those of all the geometries, end to end."""
    start: Array
    """By part."""


class FormColumns(NamedTuple):
    """By part, but for `chunks`."""

    in_band: Array
    band_steps: Array
    """In the chunk grid, along each sample axis."""
    first: Array
    chunks: Array
    """From a part's `first`: what each column adds to the number of its band's first chunk."""


class TableForms:
    """Each is worked out by the first job that needs it."""

    def __init__(self, kinds: Sequence[Geometry], kind: Array) -> None:
        self._kinds, self._kind = kinds, kind

    @cached_property
    def of_chunks(self) -> Forms:
        return self._join(_of_chunk)

    @cached_property
    def of_bands(self) -> Forms:
        return self._join(_of_band)

    @cached_property
    def of_files(self) -> Forms:
        return self._join(_of_file)

    @cached_property
    def columns(self) -> FormColumns:
        kinds = self._kinds
        chunks = [each.column_chunks if each.units else np.empty(0, np.int64) for each in kinds]
        by_kind = (
            [each.columns for each in kinds],
            [[each.grid_steps[axis] for axis in each.cut.axes] for each in kinds],
            offsets([len(each) for each in chunks]),
        )
        count, steps, first = (np.array(each, np.int64)[self._kind] for each in by_kind)
        return FormColumns(count, steps, first, np.concatenate(chunks))

    def _join(self, form_of: Callable[[Geometry], list[int]]) -> Forms:
        forms = [form_of(kind) for kind in self._kinds]
        numbers = np.array([number for form in forms for number in form], np.int64)
        return Forms(numbers, offsets([len(form) for form in forms])[self._kind])


def _of_chunk(kind: Geometry) -> list[int]:
    """What NumPy has to convert is placed afterwards."""
    size = (kind.dtype if kind.cast is None else kind.stored).itemsize
    axes = zip(kind.shape, kind.block, kind.grid_steps, steps_of(kind.block, size), strict=True)
    return _form(kind, size, kind.cast or 0, dict(enumerate(axes)), kind.cut.picks)


def _of_band(kind: Geometry) -> list[int]:
    size, cell = kind.dtype.itemsize, kind.cell
    extents = kind.band_shape + cell
    grid_steps = steps_of(kind.band_grid, 1) + [1] * len(cell)
    axes = zip(kind.lead_shape + cell, extents, grid_steps, steps_of(extents, size), strict=True)
    by_axis = dict(zip(kind.cut.axes + kind.cut.rest, axes, strict=True))
    return _form(kind, size, 0, by_axis, list(map(range, cell)))


def _of_file(kind: Geometry) -> list[int]:
    size = kind.conversion.loaded.itemsize
    axes = [(n, n, 1, step) for n, step in zip(kind.shape, steps_of(kind.shape, size), strict=True)]
    return _form(kind, size, 0, dict(enumerate(axes)), kind.cut.picks)


def _form(
    kind: Geometry,
    size: int,
    cast: int,
    axes: dict[int, tuple[int, int, int, int]],
    picks: Sequence[Positions],
) -> list[int]:
    """`axes` has the length of each, a block's extent, and the steps of blocks and of bytes."""
    form = [len(axes), len(kind.cut.axes), size, kind.dtype.itemsize, cast]
    for axis in kind.cut.axes:
        form += *axes[axis], 0, axis, 0, 0
    taken: list[int] = []
    for axis, pick in zip(kind.cut.rest, picks, strict=True):
        first = len(taken) // 5
        taken += stretches(pick)
        form += *axes[axis], len(pick), axis, first, len(taken) // 5
    return form + taken
