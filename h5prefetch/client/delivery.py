"""Turns a ready slot into arrays, in the memory and the framework that the user asked for."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from h5prefetch.client.leases import Leases
from h5prefetch.model.arrays import Array
from h5prefetch.system.memory import HostSegment
from h5prefetch.user.outputs import host_converter
from h5prefetch.wire import protocol

Shape = tuple[int, ...]

SMALL_BYTES = 32 << 10
"""Arrays up to this size are copied out, so that keeping labels holds no slot."""


@dataclass(slots=True)
class Contents:
    """One stored field's values in one ready slot."""

    memory: Any
    """The slot's base array."""
    start: int
    value_edges: Array | None = None
    """For variable-length values: the byte at which each one starts, and then their end."""
    overflow: Array | None = None
    """Their bytes, if those are not in the slot."""
    kinds: Array | None = None
    """Of each sample's part, where its values may differ in type."""
    shapes: list[Shape] | None = None
    """Each sample's, where they may differ. Whoever made the plan fills this in."""
    edges: list[int] = field(default_factory=list)
    """With `shapes`, and for sparse rows: each one's first element, then their number."""


MakeArray = Callable[[Contents, int, Shape, np.dtype[Any]], Any]
"""Gives the array that starts at a byte offset within a field's contents."""


class Delivery:
    """Host batches. Subclasses pin them, or deliver to a GPU."""

    one_batch_a_slot = False
    timeout = 0.0
    """The channel's, for waits on a GPU."""

    def __init__(self, output: str, always_copy: bool = False) -> None:
        self.convert: Callable[[Array], Any] = host_converter(output)
        self._always_copy = always_copy

    def options(self) -> dict[str, Any]:
        """For `protocol.Open`."""
        return {}

    def leases(self, segment: HostSegment) -> Leases:
        return Leases(segment)

    def finish_copies(self) -> None:
        """Wait for those that `array` has begun."""

    def close(self) -> None:
        """Free what has been kept for the slots of the latest `leases`."""

    def array(
        self, memory: Any, offset: int, shape: Shape, dtype: np.dtype[Any], copy: bool
    ) -> Any:
        array: Array = np.ndarray(shape, dtype, memory, offset)
        small = array.nbytes <= SMALL_BYTES
        return self.convert(array.copy() if copy or small or self._always_copy else array)


class ReadySlot:
    """It holds the slot's lease until `close`."""

    def __init__(
        self, delivery: Delivery, leases: Leases, ready: protocol.Ready, accepted: Any, hold: int
    ) -> None:
        self._delivery, self.size, self.failures = delivery, ready.size, ready.failures
        self.convert = delivery.convert
        """Gives an array that is not in the slot the form of those that are."""
        # Past a few held slots a user gets copies, and so cannot starve the window.
        self._copy = not leases.may_lend(ready, hold)
        self.contents = [Contents(*place) for place in leases.take(ready, accepted)]
        """By field."""
        for field_number, values in ready.values.items():
            contents = self.contents[field_number]
            contents.value_edges = np.frombuffer(values.edges, np.int64)
            if values.overflow is not None:
                contents.overflow = np.frombuffer(values.overflow, np.uint8)

    def array(self, contents: Contents, offset: int, shape: Shape, dtype: np.dtype[Any]) -> Any:
        """The array that starts at a byte offset within a field's contents."""
        offset += contents.start
        return self._delivery.array(contents.memory, offset, shape, dtype, self._copy)

    def close(self) -> None:
        """From here on, only arrays that were handed out hold the slot."""
        self.contents = []
        self._delivery.finish_copies()
