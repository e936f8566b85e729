"""A selection along one axis, as the chunks that it touches and as stretches.

A *stretch* is evenly spaced positions that go to evenly spaced places. It is five numbers: the
first position, how many, their step, the first place and the places' step.
"""

from functools import lru_cache

import numpy as np

from h5prefetch.model.arrays import Array, run_edges

Positions = range | tuple[int, ...]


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
        firsts: Array = self._pick.start + self._done(np.arange(self._count)) * self._pick.step
        return firsts // self._step

    def counts(self) -> Array:
        """How many elements are taken from each chunk."""
        return np.diff(self._done(np.arange(self._count + 1)))

    def _done(self, numbers: Array) -> Array:
        """How many of the picked elements lie before each of these chunks."""
        pick, step = self._pick, self._step
        if pick.step >= step:
            return numbers
        before: Array = -((pick.start % step - numbers * step) // pick.step)
        return before.clip(0, len(pick))


class TouchedByList:
    """As `TouchedByRange`, for positions in any order."""

    def __init__(self, pick: tuple[int, ...], step: int) -> None:
        chunks = np.sort(np.array(pick, np.int64) // step)
        self._edges = run_edges(chunks)
        self._positions: Array = chunks[self._edges[:-1]]

    def __len__(self) -> int:
        return len(self._positions)

    def positions(self) -> Array:
        return self._positions

    def counts(self) -> Array:
        return np.diff(self._edges)


@lru_cache(maxsize=256)
def touched_chunks(pick: Positions, step: int) -> TouchedByRange | TouchedByList:
    """For chunks of length `step`."""
    if isinstance(pick, range):
        return TouchedByRange(_ascending(pick), step)
    return TouchedByList(pick, step)


@lru_cache(maxsize=256)
def stretches(pick: Positions) -> tuple[int, ...]:
    """End to end, in the order of the file. None begins before the last one has ended."""
    if isinstance(pick, range):
        along, back = _ascending(pick), pick.step < 0
        return along.start, len(pick), along.step, back * (len(pick) - 1), -1 if back else 1
    found: list[int] = []
    for position, place in sorted(zip(pick, range(len(pick)), strict=True)):
        first, count, step, placed, place_step = found[-5:] or (0, 0, 1, 0, 1)
        if count == 1 and position > first:
            found[-4:] = 2, position - first, placed, place - placed
        elif count > 1 and (position, place) == (first + count * step, placed + count * place_step):
            found[-4] += 1
        else:
            found += position, 1, 1, place, 1
    return tuple(found)


def _ascending(pick: range) -> range:
    if len(pick) < 2:  # A lone element's step means nothing, and may be too large for int64.
        return range(pick[0], pick[0] + 1) if pick else range(0)
    return pick if pick.step > 0 else pick[::-1]
