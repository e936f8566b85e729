"""From a sample's number to the rows that are stored, in four steps.

1. `Samples` gives its *common row*: one of the count that all fields share.
2. A `RowMap` takes that to a field's own row.
3. `RowWindows` spreads the row to its window.
4. `Spans` gives each of those its number among all the field's stored rows.
"""

from dataclasses import dataclass

import numpy as np

from h5prefetch.dataset.fields import Field
from h5prefetch.model.arrays import Array, distinct, offsets
from h5prefetch.model.selection import Span

_FARTHEST = 1 << 60

Runs = tuple[Array, Array]
"""Sorted, disjoint ranges of rows: their starts and their stops."""


class Samples:
    """The common rows that no field has dropped, numbered from 0."""

    def __init__(self, rows: int, kept: list[Runs]) -> None:
        self._starts, stops = _intersect([(np.array([0]), np.array([rows])), *kept])
        self._firsts = offsets(stops - self._starts)
        self.count = int(self._firsts[-1])

    def rows(self, samples: Array) -> Array:
        if len(self._starts) <= 1:
            return samples + self._starts[0] if self._starts.any() else samples
        run = self._firsts.searchsorted(samples, "right") - 1
        return samples - self._firsts[run] + self._starts[run]  # type: ignore[no-any-return]

    def before(self, rows: Array) -> Array:
        """How many samples lie before each of these common rows."""
        if not self.count:
            return np.zeros_like(rows)
        run = (self._starts.searchsorted(rows, "right") - 1).clip(0)
        inside = (rows - self._starts[run]).clip(0, np.diff(self._firsts)[run])
        return self._firsts[run] + inside  # type: ignore[no-any-return]


@dataclass(frozen=True)
class RowMap:
    """With neither member, a field's rows are the common rows."""

    rows: Array | None = None
    part_starts: Array | None = None
    """The field's row `i` stands beside the common rows from `part_starts[i]` on."""

    def __call__(self, common: Array) -> Array:
        if self.rows is not None:
            return self.rows[common]
        if self.part_starts is not None:
            return self.part_starts.searchsorted(common, "right") - 1
        return common

    def first_common_rows(self, own: Array) -> Array:
        """The first common row beside each of these rows or a later one."""
        if self.rows is not None:
            return np.maximum.accumulate(self.rows).searchsorted(own)
        return own if self.part_starts is None else self.part_starts[own]

    @property
    def is_identity(self) -> bool:
        return self.rows is None and self.part_starts is None


class RowWindows:
    """A field's window, and the stretches of rows that it may not leave."""

    def __init__(self, field: Field, spans: "Spans", episodes: Array | None, gaps: Array) -> None:
        assert field.window is not None
        self.offsets, self.gaps, edges = field.window, gaps, spans.starts
        if field.continuous:
            edges = np.append(edges[[0, -1]], gaps)
        elif len(field.axes) > 1:
            edges = offsets(np.repeat(spans.shapes[:, -1], spans.shapes[:, :-1].prod(axis=1)))
        self._edges = distinct(edges) if episodes is None else distinct(edges, episodes)

    def spread(self, rows: Array) -> tuple[Array, Array]:
        """For each row, those of its window, moved inside the stretch; and which were inside."""
        stretch = self._edges.searchsorted(rows, "right")
        wanted = rows[:, None] + self.offsets
        low, high = self._edges[stretch - 1, None], self._edges[stretch, None] - 1
        inside = np.minimum(np.maximum(wanted, low), high)
        return inside, inside == wanted

    def ends(self, rows: Array) -> tuple[Array, Array]:
        """The first and the last row that each one's window takes."""
        stretch = self._edges.searchsorted(rows, "right")
        low, high = self._edges[stretch - 1], self._edges[stretch] - 1
        first, last = ((rows + n).clip(low, high) for n in (self.offsets.min(), self.offsets.max()))
        return first, last

    def whole(self, row_map: RowMap) -> Runs:
        """The common rows whose windows need no filling."""
        starts = self._edges[:-1] + max(0, -int(self.offsets.min()))
        stops = self._edges[1:] - max(0, int(self.offsets.max()))
        starts, stops = starts[starts < stops], stops[starts < stops]
        if row_map.rows is None:
            return starts, stops
        rows = row_map.rows
        kept = starts.searchsorted(rows, "right") > stops.searchsorted(rows, "right")
        changes = np.flatnonzero(np.diff(kept, prepend=False, append=False))
        return changes[::2], changes[1::2]


class Spans:
    """Which of each part's stored rows count. Those are numbered through the parts from 0."""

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


def _intersect(all_runs: list[Runs]) -> Runs:
    edges = np.concatenate([each for runs in all_runs for each in runs])
    steps = np.concatenate([np.full(len(a), step) for a, _ in all_runs for step in (1, -1)])
    order = np.lexsort((steps, edges))
    edges, depth = edges[order], steps[order].cumsum()
    inside = np.flatnonzero(depth[:-1] == len(all_runs))
    return edges[inside], edges[inside + 1]
