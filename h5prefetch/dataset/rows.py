"""Which of a field's stored rows count. Those that do are numbered through its parts from 0."""

import numpy as np

from h5prefetch.model.arrays import Array, offsets
from h5prefetch.model.selection import Span

_FARTHEST = 1 << 60


class Spans:
    """One for each part. With no slices every row counts, and both numberings are the same."""

    def __init__(
        self, lengths: Array, slices: tuple[Span, ...] | None, bounds: Array | None = None
    ) -> None:
        """`lengths` has a line for each part: its extent along each sample axis.

        So has `bounds`: a start and a stop along the last, in place of the slice's.
        """
        self._lengths, self._whole = lengths, slices is None
        self.shapes = lengths
        """As `lengths`, of what counts."""
        if slices is not None:
            self._steps = np.array([min(each.step or 1, _FARTHEST) for each in slices])
            axes = list(zip(slices, lengths.T, strict=True))
            self._firsts = np.column_stack([_bound(each.start or 0, n) for each, n in axes])
            stops = np.column_stack([_bound(each.stop, n) for each, n in axes])
            if bounds is not None:
                self._firsts[:, -1], stops[:, -1] = bounds.T
            self.shapes = -((self._firsts - stops).clip(max=0) // self._steps)
        self.stored_starts = offsets(lengths.prod(axis=1))
        self.starts = offsets(self.shapes.prod(axis=1))

    def stored(self, rows: Array) -> Array:
        """The numbers that these rows have among all that are stored."""
        if self._whole:
            return rows
        part = self.starts.searchsorted(rows, "right") - 1
        rest, result = rows - self.starts[part], self.stored_starts[part]
        stride: Array | int = 1
        for axis in reversed(range(len(self._steps))):
            position = rest
            if axis:
                rest, position = np.divmod(rest, self.shapes[part, axis])
            result += (self._firsts[part, axis] + position * self._steps[axis]) * stride
            stride = stride * self._lengths[part, axis]
        return result

    def before(self, stored: Array) -> Array:
        """How many rows count before each of these stored ones."""
        if self._whole:
            return stored
        part = self.stored_starts.searchsorted(stored, "right") - 1
        rest, result = stored - self.stored_starts[part], self.starts[part]
        counts = np.ones(len(stored), bool)  # Whether its positions along the axes so far do.
        for axis, step in enumerate(self._steps.tolist()):
            position, rest = np.divmod(rest, self._lengths[part, axis + 1 :].prod(axis=1))
            position -= self._firsts[part, axis]
            length, inner = self.shapes[part, axis], self.shapes[part, axis + 1 :].prod(axis=1)
            result += counts * (-(-position // step)).clip(0, length) * inner
            counts &= (position >= 0) & (position % step == 0) & (position // step < length)
        return result


def _bound(bound: int | None, lengths: Array) -> Array:
    """Where a slice's start or stop falls in each of these lengths."""
    if bound is None:
        return lengths
    bound = max(-_FARTHEST, min(bound, _FARTHEST))
    return np.minimum(bound, lengths) if bound >= 0 else np.maximum(lengths + bound, 0)
