"""Cuts an order of ours, or a user's sampler, into batches: a slot's worth at a time."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from h5prefetch.errors import ArgumentTypeError
from h5prefetch.model.arrays import Array, offsets
from h5prefetch.order.orders import Order
from h5prefetch.user import arguments

_BLOCK = 1 << 14
"""Orders are computed this far ahead, since a NumPy call costs the same for a small batch."""
_SKIPPED_AT_ONCE = 1 << 10
_YIELDED = "what sampler yields (lists of indices go in batch_sampler)"


class Batches(NamedTuple):
    """Batches of indices, end to end."""

    indices: Array
    edges: list[int]
    """Where each batch starts in `indices`, then their number."""
    last: bool = False
    """Whether the epoch is known to end with them."""
    error: BaseException | None = None
    """What the batch after these raises."""


class Batcher(ABC):
    """The rest of one epoch."""

    @abstractmethod
    def take(self, batches: int) -> Batches:
        """Up to so many. With none, the epoch is over or there is an error."""


class FromOrder(Batcher):
    def __init__(self, order: Order, start: int, batch_size: int, drop_last: bool) -> None:
        self._order, self._size = order, batch_size
        self._next = min(start, order.length)
        self._end = order.length - drop_last * ((order.length - self._next) % batch_size)
        self._computed = np.empty(0, np.int64)

    def take(self, batches: int) -> Batches:
        count = min(batches * self._size, self._end - self._next)
        if len(self._computed) < count:
            start = self._next + len(self._computed)
            more = self._order.take(start, min(self._end, self._next + max(count, _BLOCK)))
            self._computed = np.concatenate((self._computed, more)) if len(self._computed) else more
        indices, self._computed = self._computed[:count], self._computed[count:]
        self._next += count
        return Batches(indices, _edges(count, self._size), last=self._next == self._end)


class FromSampler(Batcher):
    """Runs the user's code on the calling thread, so that it meets global generators in turn."""

    def __init__(
        self, sampler: Iterable[Any], length: int, batch_size: int, drop_last: bool
    ) -> None:
        self._length, self._size, self._drop_last = length, batch_size, drop_last
        self._take: Callable[[int, list[Any]], Any]
        if isinstance(sampler, range) or hasattr(sampler, "__array__"):
            self._rest = sampler if isinstance(sampler, range) else np.asarray(sampler).copy()
            self._take = self._slice
        else:
            self._iterator = iter(sampler)
            self._take = self._iterate

    def skip(self, batches: int, samples: int) -> Iterator[Array]:
        """Throw away what has been delivered, counting samples, as `batch_size` may be another."""
        while samples and len(taken := self._take(min(samples, _BLOCK), [])):
            samples -= len(taken)
            skipped = arguments.integers(taken, _YIELDED)
            arguments.first_outside(skipped, self._length)
            yield skipped

    def _slice(self, count: int, _: list[Any]) -> Any:
        taken, self._rest = self._rest[:count], self._rest[count:]
        return np.arange(taken.start, taken.stop, taken.step) if isinstance(taken, range) else taken

    def _iterate(self, count: int, taken: list[Any]) -> Any:
        taken.extend(islice(self._iterator, count))
        return taken

    def take(self, batches: int) -> Batches:
        partial: list[Any] = []
        error = None
        try:
            taken = self._take(batches * self._size, partial)
        except Exception as raised:
            taken, error = partial, raised
        last = error is None and len(taken) < batches * self._size
        if error or self._drop_last:
            taken = taken[: len(taken) - len(taken) % self._size]
        try:
            samples = arguments.integers(taken, _YIELDED)
        except ArgumentTypeError:
            # Batch by batch, so that those before the fault are delivered.
            each = (taken[at : at + self._size] for at in range(0, len(taken), self._size))
            converted = (arguments.integers(batch, _YIELDED) for batch in each)
            return _checked(_gather(converted, batches), self._length)
        return _checked(
            Batches(samples, _edges(len(samples), self._size), last, error), self._length
        )


class FromBatchSampler(Batcher):
    def __init__(self, batch_sampler: Iterable[Any], length: int) -> None:
        self._length = length
        self._iterator: Iterator[Any] = iter(batch_sampler)

    def skip(self, batches: int, samples: int) -> Iterator[Array]:
        """Throw away what has been delivered."""
        while batches:
            skipped = self.take(min(_SKIPPED_AT_ONCE, batches))
            if skipped.error is not None:
                raise skipped.error
            yield skipped.indices
            batches = 0 if skipped.last else batches - (len(skipped.edges) - 1)

    def take(self, batches: int) -> Batches:
        # Each is copied at once, since a sampler may yield the same list again, refilled.
        return _checked(_gather(map(batch_indices, self._iterator), batches), self._length)


def _gather(source: Iterator[Array], batches: int) -> Batches:
    taken: list[Array] = []
    error = None
    try:
        taken.extend(islice(source, batches))
    except Exception as raised:
        error = raised
    samples = np.concatenate([np.empty(0, np.int64), *taken])
    edges = offsets([len(each) for each in taken]).tolist()
    return Batches(samples, edges, last=error is None and len(taken) < batches, error=error)


def batch_indices(batch: Any) -> Array:
    if not isinstance(batch, Iterable):
        raise ArgumentTypeError(
            f"batch_sampler must yield lists of indices, not {batch!r}; single ones go in sampler"
        )
    listed = batch if isinstance(batch, list) or hasattr(batch, "__array__") else list(batch)
    return arguments.integers(listed, "a batch from batch_sampler")


def _edges(count: int, batch_size: int) -> list[int]:
    return [*range(0, count, batch_size), count]


def _checked(batches: Batches, length: int) -> Batches:
    """Up to the first batch that has an index out of range."""
    indices, edges = batches.indices, batches.edges
    if (position := arguments.first_outside(indices, length)) is None:
        return batches
    batch = int(np.searchsorted(edges, position, "right")) - 1
    error = arguments.out_of_range(indices[position], length)
    return Batches(indices[: edges[batch]], edges[: batch + 1], error=error)
