"""Lets a job and its companions take turns, so that each chunk is decoded for all of them once."""

import heapq
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from h5prefetch.errors import Error
from h5prefetch.model.arrays import Array, find
from h5prefetch.model.layout import Layout

Passes = Iterator[tuple[int, int, int]]
"""Work that stops before each pass, and says where that starts: its part, band and chunk."""
Load = Callable[[Array, Array | list[Array]], dict[int, Error]]
"""Decodes the chunks with these numbers into these arrays. It gives the errors by position."""


def take_turns(jobs: Iterable[Passes]) -> None:
    """Whichever is furthest behind goes next, so that what another has decoded is still at hand."""
    for _ in heapq.merge(*jobs):
        pass


class _Pass(NamedTuple):
    layout: Layout
    numbers: Array
    chunks: Array
    errors: dict[int, Error]


class RecentChunks:
    """The latest passes that any of the jobs has decoded. Nobody changes them."""

    def __init__(self, kept: int) -> None:
        """`kept` is how many may stay while another is decoded."""
        self._kept = kept
        self._passes: list[_Pass] = []

    def get(
        self, layout: Layout, numbers: Array, allocate: Callable[[], Array], load: Load
    ) -> tuple[Array, dict[int, Error]]:
        """The chunks with these numbers, and the errors by position."""
        if (same := self._find(layout, numbers)) is not None:
            return same.chunks, same.errors
        del self._passes[: max(0, len(self._passes) - self._kept)]
        new, missing = _Pass(layout, numbers, allocate(), {}), np.ones(len(numbers), bool)
        for old in self._passes:
            if old.layout == layout:
                missing &= ~_copy(old, new)
        places = np.flatnonzero(missing).tolist()
        outs = new.chunks if missing.all() else [new.chunks[place, ...] for place in places]
        new.errors.update({places[at]: why for at, why in load(numbers[missing], outs).items()})
        self._passes.append(new)
        return new.chunks, new.errors

    def _find(self, layout: Layout, numbers: Array) -> _Pass | None:
        passes = (each for each in self._passes if np.array_equal(each.numbers, numbers))
        return next((each for each in passes if each.layout == layout), None)


def _copy(old: _Pass, new: _Pass) -> Array:
    """Gives which of the new chunks the old pass had."""
    order = old.numbers.argsort()
    position, found = find(old.numbers[order], new.numbers)
    for at, place in zip(order[position[found]].tolist(), found.nonzero()[0].tolist(), strict=True):
        new.chunks[place, ...] = old.chunks[at, ...]
        if at in old.errors:
            new.errors[place] = old.errors[at]
    return found
