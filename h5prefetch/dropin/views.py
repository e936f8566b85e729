"""How a read becomes the rows or the box that the daemon delivers, and how those become it again.

The daemon caches by rows along fixed axes, so all the reads of a dataset should share one view. The
axes that a read takes most of are therefore delivered whole, and trimmed here.
"""

from math import prod
from typing import Any, NamedTuple

import numpy as np

from h5prefetch.dropin.reads import Read, Shape, as_index, bounds, count, positions_of, shape_of
from h5prefetch.model.arrays import Array

_LEAST_SHARE = 0.5
"""Of what a new view delivers, the read wants at least this."""
_SMALL_ROW_BYTES = 2 << 10
"""A run of smaller rows is cheaper as a box, which is planned as one item."""
_MOST_ROWS = 1 << 16


class ReadView(NamedTuple):
    axes: tuple[int, ...]
    boxes: bool

    def suits(self, read: Read) -> bool:
        if not read.is_worth(self.nbytes(read)):
            return False
        return self.boxes or prod(count(read.picks[axis]) for axis in self.axes) <= _MOST_ROWS

    def nbytes(self, read: Read) -> int:
        return prod(self._extents(read)) * read.source.dtype.itemsize

    def is_exact(self, read: Read) -> bool:
        """Whether it delivers just the read's values, in their order."""
        others = [axis for axis in range(len(read.picks)) if axis not in self.axes]
        in_order = self.boxes or all(
            count(read.picks[axis]) == 1 or all(axis < other for other in others)
            for axis in self.axes
        )
        return in_order and self.nbytes(read) == read.nbytes

    def rows_in(self, shape: Shape) -> int:
        return prod(shape[axis] for axis in self.axes)

    def items(self, read: Read, part: int, first_row: int) -> list[int]:
        """The numbers that ask for a read of this part."""
        if self.boxes:
            starts, stops = zip(*(bounds(read.picks[axis]) for axis in self.axes), strict=True)
            return [part, *starts, *stops]
        if self.axes == (0,) and type(row := read.picks[0]) is int:
            return [first_row + row]
        rows = [0]
        for axis in self.axes:
            positions, length = positions_of(read.picks[axis]), read.source.shape[axis]
            rows = [row * length + position for row in rows for position in positions]
        return [first_row + row for row in rows]

    def values(self, read: Read, memory: Array, offset: int, dtype: np.dtype[Any]) -> Array:
        """What h5py would give, perhaps as a view of `memory`."""
        extents, picks = self._extents(read), read.picks
        if self.boxes:
            block = np.ndarray(extents, dtype, memory, offset)
            origins = [bounds(p)[0] if axis in self.axes else 0 for axis, p in enumerate(picks)]
            index = list(map(as_index, picks, origins))
        else:
            order = [*self.axes, *(axis for axis in range(len(picks)) if axis not in self.axes)]
            block = np.ndarray([extents[axis] for axis in order], dtype, memory, offset)
            block = block.transpose([order.index(axis) for axis in range(len(picks))])
            index = [
                slice(None) if axis in self.axes else as_index(pick, 0)
                for axis, pick in enumerate(picks)
            ]
        return block[tuple(index)].reshape(shape_of(picks))

    def _extents(self, read: Read) -> list[int]:
        extents = list(read.source.shape)
        for axis in self.axes:
            start, stop = bounds(read.picks[axis])
            extents[axis] = stop - start if self.boxes else count(read.picks[axis])
        return extents


def choose(read: Read) -> ReadView | None:
    shape, picks = read.source.shape, read.picks
    shares = {axis: count(pick) / shape[axis] for axis, pick in enumerate(picks)}
    rest = {a: share for a, share in shares.items() if share == 1 or type(picks[a]) is not int}
    while prod(rest.values()) < _LEAST_SHARE:
        del rest[min(rest, key=rest.__getitem__)]
    axes = tuple(axis for axis in shares if axis not in rest)
    row_bytes = prod(shape[axis] for axis in rest) * read.source.dtype.itemsize
    runs = row_bytes < _SMALL_ROW_BYTES and any(isinstance(picks[axis], range) for axis in axes)
    options = [ReadView(axes, boxes=True)] * runs + [ReadView(axes, boxes=False)]
    return next((view for view in options if view.suits(read)), None)
