"""The chunks that a selection touches along one axis, and what it takes from each."""

from functools import lru_cache
from itertools import pairwise

import numpy as np

from h5prefetch.model.arrays import Array, group_order, run_edges

Indexer = slice | Array


class TouchedByRange:
    """Worked out on demand, since a file may declare any number of chunks."""

    def __init__(self, pick: range, step: int) -> None:
        self._pick, self._step = pick, step
        self._count = len(pick)
        if pick and pick.step < step:
            self._count = pick[-1] // step - pick[0] // step + 1

    def __len__(self) -> int:
        return self._count

    def positions(self) -> Array:
        """In the chunk grid."""
        return self._elements(self._done(np.arange(self._count))) // self._step

    def indexers(self, number: int) -> tuple[Indexer, Indexer]:
        """What to take from a chunk, and where that goes."""
        first, done, count, step, _ = self._slices(number, number + 1)[0].tolist()
        return slice(first, first + (count - 1) * step + 1, step), slice(done, done + count, 1)

    def counts(self) -> Array:
        """How many elements are taken from each chunk."""
        return np.diff(self._done(np.arange(self._count + 1)))

    def slices(self) -> Array | None:
        """A line for each chunk: both starts of its `indexers`, their length, and both steps."""
        return self._slices(0, self._count)

    def _slices(self, start: int, stop: int) -> Array:
        done = self._done(np.arange(start, stop + 1))
        lines = np.ones((stop - start, 5), np.int64)
        lines[:, 0] = self._elements(done[:-1]) % self._step
        lines[:, 1], lines[:, 2], lines[:, 3] = done[:-1], np.diff(done), self._pick.step
        return lines

    def _done(self, numbers: Array) -> Array:
        """How many of the picked elements lie before each of these chunks."""
        pick, step = self._pick, self._step
        if pick.step >= step:
            return numbers
        before: Array = -((pick.start % step - numbers * step) // pick.step)
        return before.clip(0, len(pick))

    def _elements(self, places: Array) -> Array:
        elements: Array = self._pick.start + places * self._pick.step
        return elements


class TouchedByList:
    """As `TouchedByRange`, for positions in any order."""

    def __init__(self, pick: range | tuple[int, ...], step: int) -> None:
        chunk, inside = np.divmod(np.array(pick, np.int64), step)
        order = group_order(chunk)
        edges = run_edges(chunk[order])
        groups = (order[a:b] for a, b in pairwise(edges.tolist()))
        self._positions: Array = chunk[order[edges[:-1]]]
        self._counts = np.diff(edges)
        self._indexers = [(_tidy(inside[group]), _tidy(group)) for group in groups]

    def __len__(self) -> int:
        return len(self._positions)

    def positions(self) -> Array:
        return self._positions

    def indexers(self, number: int) -> tuple[Indexer, Indexer]:
        return self._indexers[number]

    def counts(self) -> Array:
        return self._counts

    def slices(self) -> Array | None:
        lines = []
        for taken, placed in self._indexers:
            if not (isinstance(taken, slice) and isinstance(placed, slice)):
                return None
            count = len(range(placed.stop)[placed])
            lines.append((taken.start, placed.start, count, taken.step, placed.step))
        return np.array(lines, np.int64)


@lru_cache(maxsize=256)
def touched_chunks(pick: range | tuple[int, ...], step: int) -> TouchedByRange | TouchedByList:
    """For chunks of length `step`."""
    if not pick:
        return TouchedByRange(range(0), step)
    if isinstance(pick, range) and pick.step > 0:
        # A lone element's step means nothing, and may be too large for int64.
        return TouchedByRange(pick if len(pick) > 1 else range(pick[0], pick[0] + 1), step)
    return TouchedByList(pick, step)


def _tidy(positions: Array) -> Indexer:
    """A slice where one will do, since NumPy copies those much faster."""
    step = int(positions[1] - positions[0]) if len(positions) > 1 else 1
    if step > 0 and (np.diff(positions) == step).all():
        return slice(int(positions[0]), int(positions[-1]) + 1, step)
    return positions
