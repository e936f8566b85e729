"""Boxes of elements that lie at strides, as the runs of bytes that `runs` and readers move."""

from collections.abc import Iterator

import numpy as np

from h5prefetch.model.arrays import Array, offsets
from h5prefetch.native import kernel

_RUNS_AT_ONCE = 1 << 14
"""Their list stays in a core's cache."""


class Boxes:
    """Many boxes of one rank. Each goes from a start in a source to a place in a target.

    `counts` and both kinds of steps have a line for each box and a column for each axis, the
    outermost first. `item_bytes` is the size of an element in the source, and in the target.
    """

    def __init__(
        self,
        starts: Array,
        places: Array,
        counts: Array,
        start_steps: Array,
        place_steps: Array,
        item_bytes: tuple[int, int],
    ) -> None:
        items = np.ones(len(starts), np.int64)
        axes: list[Array] = []
        for axis in reversed(range(counts.shape[1])):
            count, start_step, place_step = (
                counts[:, axis],
                start_steps[:, axis],
                place_steps[:, axis],
            )
            joins = (start_step == items * item_bytes[0]) & (place_step == items * item_bytes[1])
            joins &= count > 0
            items = np.where(joins, items * count, items)
            count = np.where(joins, 1, count)
            if (count != 1).any():
                axes[:0] = [count, start_step, place_step]
        self._lines = np.column_stack([starts, places, items * item_bytes[0], *axes])
        self._rank = len(axes) // 3
        self.edges = offsets(self._lines[:, 3::3].prod(axis=1))
        """How many runs lie before each box, and then in all."""

    def runs(self) -> Iterator[tuple[int, Array]]:
        """Some at a time: the number of the first, and their starts, sizes and places."""
        total = int(self.edges[-1])
        for first in range(0, total, _RUNS_AT_ONCE):
            out = np.empty((3, min(_RUNS_AT_ONCE, total - first)), np.int64)
            if kernel.loops:
                box = self.edges.searchsorted(first, "right") - 1
                kernel.loops.list_runs(self._lines[box:], self._rank, first - self.edges[box], out)
            else:
                self._list_runs(first, out)
            yield first, out

    def _list_runs(self, first: int, out: Array) -> None:
        numbers = np.arange(first, first + out.shape[1])
        box = self.edges.searchsorted(numbers, "right") - 1
        numbers -= self.edges[box]
        out[0], out[2], out[1], *axes = self._lines[box].T
        while axes:
            *axes, count, start_step, place_step = axes
            numbers, index = np.divmod(numbers, count)
            out[0] += index * start_step
            out[2] += index * place_step
