"""Draws batches from an order of ours or from a user's sampler, a slot's worth at a time."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np

from h5prefetch.client.draws import Draw
from h5prefetch.errors import ArgumentTypeError
from h5prefetch.model import arguments
from h5prefetch.model.arrays import Array, offsets
from h5prefetch.order.orders import Order

_BLOCK = 1 << 14
"""Orders are computed this far ahead, since a NumPy call costs the same for a small batch."""
_SKIPPED_AT_ONCE = 1 << 10
_YIELDED = "what sampler yields (lists of indices go in batch_sampler)"


class Drawer(ABC):
    """The rest of one epoch."""

    def __init__(self, epoch: int, batch: int) -> None:
        self.epoch, self.batch = epoch, batch

    def draw(self, batches: int) -> Draw:
        """Up to so many batches. With none, the epoch is over or the draw holds an error."""
        draw = self._draw(batches)
        draw.epoch, draw.first_batch = self.epoch, self.batch
        self.batch += draw.batches
        return draw

    @abstractmethod
    def _draw(self, batches: int) -> Draw: ...


class FromOrder(Drawer):
    def __init__(
        self, epoch: int, batch: int, order: Order, position: int, batch_size: int, drop_last: bool
    ) -> None:
        super().__init__(epoch, batch)
        self._order, self._size = order, batch_size
        self._position = min(position, order.length)
        self._end = order.length - drop_last * ((order.length - self._position) % batch_size)
        self._computed = np.empty(0, np.int64)

    def _draw(self, batches: int) -> Draw:
        count = min(batches * self._size, self._end - self._position)
        if len(self._computed) < count:
            start = self._position + len(self._computed)
            more = self._order.take(start, min(self._end, self._position + max(count, _BLOCK)))
            self._computed = np.concatenate((self._computed, more)) if len(self._computed) else more
        samples, self._computed = self._computed[:count], self._computed[count:]
        self._position += count
        return Draw(samples, _edges(count, self._size), last=self._position == self._end)


class FromSampler(Drawer):
    """Runs the user's code on the calling thread, so that it meets global generators in turn."""

    def __init__(
        self, epoch: int, sampler: Iterable[Any], length: int, batch_size: int, drop_last: bool
    ) -> None:
        super().__init__(epoch, 0)
        self._length, self._size, self._drop_last = length, batch_size, drop_last
        self._take: Callable[[int, list[Any]], Any]
        _draw_torch_seed()
        if isinstance(sampler, range) or hasattr(sampler, "__array__"):
            self._rest = sampler if isinstance(sampler, range) else np.asarray(sampler).copy()
            self._take = self._slice
        else:
            self._iterator = iter(sampler)
            self._take = self._iterate

    def skip(self, batches: int, samples: int) -> Iterator[Array]:
        """Throw away what has been delivered, counting samples, as `batch_size` may be another."""
        self.batch = batches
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

    def _draw(self, batches: int) -> Draw:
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
        draw = Draw(samples, _edges(len(samples), self._size), last=last, error=error)
        return _checked(draw, self._length)


class FromBatchSampler(Drawer):
    def __init__(self, epoch: int, batch_sampler: Iterable[Any], length: int) -> None:
        super().__init__(epoch, 0)
        self._length = length
        self._iterator: Iterator[Any] = iter(batch_sampler)
        _draw_torch_seed()

    def skip(self, batches: int, samples: int) -> Iterator[Array]:
        """Throw away what has been delivered."""
        while self.batch < batches:
            draw = self.draw(min(_SKIPPED_AT_ONCE, batches - self.batch))
            if draw.error is not None:
                raise draw.error
            yield draw.samples
            if draw.last:
                return

    def _draw(self, batches: int) -> Draw:
        # Each is copied at once, since a sampler may yield the same list again, refilled.
        return _checked(_gather(map(_indices, self._iterator), batches), self._length)


def _gather(source: Iterator[Array], batches: int) -> Draw:
    taken: list[Array] = []
    error = None
    try:
        taken.extend(islice(source, batches))
    except Exception as raised:
        error = raised
    samples = np.concatenate([np.empty(0, np.int64), *taken])
    edges = offsets([len(each) for each in taken]).tolist()
    return Draw(samples, edges, last=error is None and len(taken) < batches, error=error)


def _indices(batch: Any) -> Array:
    if not isinstance(batch, Iterable):
        raise ArgumentTypeError(
            f"batch_sampler must yield lists of indices, not {batch!r}; single ones go in sampler"
        )
    listed = batch if isinstance(batch, list) or hasattr(batch, "__array__") else list(batch)
    return arguments.integers(listed, "a batch from batch_sampler")


def _edges(count: int, batch_size: int) -> list[int]:
    return [*range(0, count, batch_size), count]


def _checked(draw: Draw, length: int) -> Draw:
    position = arguments.first_outside(draw.samples, length)
    if position is not None:
        batch = int(np.searchsorted(draw.edges, position, "right")) - 1
        draw.cut(batch, arguments.out_of_range(draw.samples[position], length))
    return draw


def _draw_torch_seed() -> None:
    """torch's `DataLoader` takes one number from the global generator as each epoch starts."""
    if torch := sys.modules.get("torch"):
        torch.empty((), dtype=torch.int64, device="cpu").random_()
