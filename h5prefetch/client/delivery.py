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
from h5prefetch.wire.connection import Connection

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

    @classmethod
    def of(cls, memory: Any, start: int, values: protocol.Values | None) -> "Contents":
        if values is None:
            return cls(memory, start)
        overflow = None if values.overflow is None else np.frombuffer(values.overflow, np.uint8)
        return cls(memory, start, np.frombuffer(values.edges, np.int64), overflow)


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

    def accept(self, ready: protocol.Ready, leases: Leases, connection: Connection) -> "ReadySlot":
        return ReadySlot(self, ready, leases)

    def array(
        self, memory: Any, offset: int, shape: Shape, dtype: np.dtype[Any], copy: bool
    ) -> Any:
        array: Array = np.ndarray(shape, dtype, memory, offset)
        small = array.nbytes <= SMALL_BYTES
        return self.convert(array.copy() if copy or small or self._always_copy else array)


class ReadySlot:
    """A ready slot. It holds its lease from `open` to `close`."""

    def __init__(self, delivery: Delivery, ready: protocol.Ready, leases: Leases) -> None:
        self._delivery, self._ready, self._leases = delivery, ready, leases
        self.size, self.failures = ready.size, ready.failures
        self.convert = delivery.convert
        """Gives an array that is not in the slot the form of those that are."""
        self.contents: list[Contents] = []
        """By field."""
        self._copy = False

    def open(self, hold: int) -> None:
        # Past a few held slots a user gets copies, and so cannot starve the window.
        self._copy = not self._ready.lent or len(self._leases) >= hold
        self.contents = self._lease()

    def array(self, contents: Contents, offset: int, shape: Shape, dtype: np.dtype[Any]) -> Any:
        """The array that starts at a byte offset within a field's contents."""
        offset += contents.start
        return self._delivery.array(contents.memory, offset, shape, dtype, self._copy)

    def close(self) -> None:
        """From here on, only arrays that were handed out hold the slot."""
        self.contents = []

    def _lease(self) -> list[Contents]:
        ready = self._ready
        base = self._leases.take(ready)
        return [
            Contents.of(base, start, ready.values.get(n)) for n, start in enumerate(ready.starts)
        ]
