"""The sampler's coming indices, where they can be known without anybody being able to tell.

The sampler is asked only when torch would ask it. But torch's own, and many others, have by then
made a list of the epoch's indices and are going through it, and that list can be looked at.
"""

import gc
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, RandomSampler, SubsetRandomSampler

_ITERATORS: tuple[type, ...] = type(iter([])), type(iter(())), type(iter(range(0)))
_MOST_DRAWN = 1 << 22

Batches = Callable[[int], list[int]]
"""The indices of the nth batch from now. Empty where they are not known."""


def integers(indices: Any) -> list[int]:
    """Empty unless they all are. It runs none of the user's code."""
    if type(indices) in (np.ndarray, torch.Tensor):
        indices = indices.tolist()
    if type(indices) not in (list, tuple, range):
        return []
    kinds = set(map(type, indices))
    if kinds <= {int}:
        return list(indices)
    plain = all(kind is int or issubclass(kind, np.integer) for kind in kinds)
    return list(map(int, indices)) if plain else []


def coming(iterator: Any, batched: bool) -> Batches | None:
    """After its first draw, by which a sampler has taken its seed."""
    size = 1
    if (sampler := _running(iterator, BatchSampler)) is not None:
        inner = (each for each in gc.get_referents(iterator) if inspect.isgenerator(each))
        iterator, size, batched = next(inner, None) or _loop_of(iterator), sampler.batch_size, False
    if (found := _rest(iterator)) is None:
        return None
    items, first = found
    if batched:
        return lambda n: integers(items[first + n]) if first + n < len(items) else []
    return lambda n: integers(items[first + n * size : first + (n + 1) * size])


def _rest(iterator: Any) -> tuple[Sequence[Any], int] | None:
    """A sequence, and the position in it of the next item."""
    if type(iterator) in _ITERATORS:
        _, (items,), *position = iterator.__reduce__()
        return (items, sum(filter(None, position))) if type(items) in (list, tuple, range) else None
    if not inspect.isgenerator(iterator) or iterator.gi_frame is None:
        return None
    found = _rest(iterator.gi_yieldfrom)
    if (sampler := _running(iterator, RandomSampler)) is not None and sampler.replacement and found:
        names = iterator.gi_frame.f_locals
        if {"n", "generator"} <= names.keys() and names["generator"].device.type == "cpu":
            copy = torch.Generator().set_state(names["generator"].get_state())
            count = min(sampler._num_samples or names["n"], _MOST_DRAWN) - len(found[0])
            more = torch.randint(names["n"], (max(0, count),), generator=copy, device="cpu")
            return [*found[0], *more.tolist()], found[1]
    if (sampler := _running(iterator, SubsetRandomSampler)) is not None:
        indices, found = integers(sampler.indices), _rest(_loop_of(iterator))
        return ([indices[n] for n in found[0]], found[1]) if indices and found else None
    return found


def _running(iterator: Any, kind: type[Any]) -> Any:
    """The sampler, if this generator runs torch's own code for that kind. Never test its truth,
    which calls the dataset's `__len__`."""
    code = getattr(kind.__iter__, "__code__", None)
    if inspect.isgenerator(iterator) and iterator.gi_code is code and iterator.gi_frame:
        return iterator.gi_frame.f_locals["self"]
    return None


def _loop_of(generator: Any) -> Any:
    return next((each for each in gc.get_referents(generator) if type(each) in _ITERATORS), None)


class Coming:
    """The samples of one process, numbered by their *place* in its epoch."""

    def __init__(self, tables: Sequence[Sequence[Any]]) -> None:
        """`tables` are those of the `Subset`s around the dataset, the outermost first."""
        self._tables = tables
        self._indices: list[int] = []
        self.first = self.place = self.count = 0
        """The batch's first sample, the one that is being fetched, and its number of samples."""

    @property
    def end(self) -> int:
        return self.first + len(self._indices)

    def begin(self, batch: list[int], more: list[int]) -> None:
        del self._indices[: self.count]
        self._indices += more
        self.first = self.place = self.first + self.count
        self.count = len(batch)
        if self._indices[: len(batch)] != batch or not batch:
            self._indices = batch

    def indices(self, start: int, stop: int) -> list[int]:
        return self._indices[start - self.first : stop - self.first]

    def index(self, place: int) -> int | None:
        """As the class itself gets it."""
        try:
            index = self._indices[place - self.first]
            for table in self._tables:
                index = int(table[index])
        except (IndexError, TypeError, ValueError):
            return None
        return index
