"""Turns a ready slot into batches, in the memory and the framework that the user asked for."""

from collections.abc import Callable
from typing import Any

import numpy as np

from h5prefetch.client.draws import Contents, Draw
from h5prefetch.client.leases import Leases
from h5prefetch.dataset.binding import Binding
from h5prefetch.dataset.columns import MakeArray, Shape, Stored
from h5prefetch.errors import Error
from h5prefetch.model.arrays import Array
from h5prefetch.model.memory import HostSegment
from h5prefetch.model.outputs import host_converter, resolve
from h5prefetch.wire import protocol
from h5prefetch.wire.connection import Connection

SMALL_BYTES = 32 << 10
"""Arrays up to this size are copied out, so that keeping labels holds no slot."""


class Delivery:
    """Host batches. Subclasses pin them, or deliver to a GPU."""

    one_batch_a_slot = False

    def __init__(self, output: str, always_copy: bool = False) -> None:
        self.convert: Callable[[Array], Any] = host_converter(output)
        self._always_copy = always_copy

    def options(self) -> dict[str, Any]:
        """For `protocol.Open`."""
        return {}

    def leases(self, segment: HostSegment) -> Leases:
        return Leases(segment)

    def accept(self, ready: protocol.Ready, leases: Leases, connection: Connection) -> "Parcel":
        return Parcel(self, ready, leases)

    def array(
        self, memory: Any, offset: int, shape: Shape, dtype: np.dtype[Any], copy: bool
    ) -> Any:
        array: Array = np.ndarray(shape, dtype, memory, offset)
        small = array.nbytes <= SMALL_BYTES
        return self.convert(array.copy() if copy or small or self._always_copy else array)


class Parcel:
    """A ready slot. It holds the slot's lease until its last batch has been made."""

    def __init__(self, delivery: Delivery, ready: protocol.Ready, leases: Leases) -> None:
        self._delivery, self._ready, self._leases = delivery, ready, leases
        self.position = 0
        """The next batch."""

    def open(self, binding: Binding, draw: Draw, hold: int) -> None:
        ready = self._ready
        self._binding, self.draw = binding, draw
        # Past a few held slots a user gets copies, and so cannot starve the window.
        self._copy = not ready.lent or len(self._leases) >= hold
        self._contents = self._lease()
        self._failure: tuple[int, Error] | None = None
        for field, item, failure in ready.failures:
            sample = item // binding.stored[field].sample_items if binding.stored else 0
            if self._failure is None or sample < self._failure[0]:
                self._failure = sample, failure.error()
        for column, contents in zip(binding.stored, self._contents, strict=True):
            column.measure(contents, draw, self._common_rows)

    def next_batch(self) -> list[Any]:
        """The value of each field."""
        batch, draw, convert = self.position, self.draw, self._delivery.convert
        self.position += 1
        try:
            if self._failure and (self._failure[0] < draw.edges[batch + 1] or not self._ready.size):
                raise self._failure[1]
            return make_batch(self._binding, draw, batch, self._contents, self._make, convert)
        finally:
            if self.position == draw.batches:
                self.close()

    def contents(self) -> list[Contents]:
        """Each stored field's values as they lie in the slot, in place of batches."""
        if self._failure:
            raise self._failure[1]
        return self._contents

    def close(self) -> None:
        """From here on, only views that were handed out hold the slot."""
        self._contents, self._failure = [], None

    def _lease(self) -> list[Contents]:
        ready = self._ready
        base = self._leases.take(ready)
        objects = ready.objects
        return [Contents(base, start, objects.get(n, [])) for n, start in enumerate(ready.starts)]

    def _make(self, contents: Contents, offset: int, shape: Shape, dtype: np.dtype[Any]) -> Any:
        offset += contents.start
        return self._delivery.array(contents.memory, offset, shape, dtype, self._copy)

    def _common_rows(self) -> Array:
        return self._binding.samples.rows(self.draw.samples)


def make_batch(
    binding: Binding,
    draw: Draw,
    batch: int,
    contents: list[Contents],
    make: MakeArray,
    convert: Callable[[Array], Any],
) -> list[Any]:
    """The value of each field, for one of a draw's batches."""
    start, stop = draw.edges[batch], draw.edges[batch + 1]
    values, stored, samples = [], iter(contents), None
    for column in binding.columns:
        if isinstance(column, Stored):
            values.append(column.batch(next(stored), start, stop, make, convert))
            continue
        if samples is None:
            samples = draw.samples[start:stop].astype(np.int64)
        value = column.batch(samples, binding.samples.rows(samples))
        values.append(convert(value) if isinstance(value, np.ndarray) else value)
    return values


def choose(output: str | None, device: Any, pin_memory: bool) -> Delivery:
    name, on_gpu = resolve(output, device)
    if not (on_gpu or pin_memory):
        return Delivery(name)
    # Imported only here, so that a loop over host batches never loads CUDA.
    from h5prefetch.gpu.client import delivery

    return delivery.OnDevice(name, device) if on_gpu else delivery.Pinned(name)
