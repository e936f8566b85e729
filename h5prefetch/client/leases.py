"""The client's view of its segment, and its leases on the slots in it.

A lease hangs on one base array for each slot, which every view of a batch keeps alive. Its
finalizer can run on any thread at any moment, so all it does is append to a queue.
"""

import os
import sys
import weakref
from collections import deque
from typing import Any

import numpy as np

from h5prefetch.client import forks
from h5prefetch.model.arrays import Array
from h5prefetch.system.memory import HostSegment
from h5prefetch.wire import protocol
from h5prefetch.wire.connection import Connection

_alive: set["_Reference"] = set()
"""A weak reference only calls back if it outlives its array, and batches outlive loaders."""


class Leases:
    def __init__(self, segment: HostSegment) -> None:
        self.segment = segment
        self._pid = os.getpid()
        self._held: dict[int, tuple[int, int]] = {}
        self._ended: deque[int] = deque()
        self._closed = False

    def accept(self, ready: protocol.Ready, connection: Connection) -> Any:
        """Receive whatever has been sent along with a slot. The result is for `take`."""

    def may_lend(self, ready: protocol.Ready, hold: int) -> bool:
        """Whether the user may have views of this slot too, and so hold up to so many."""
        return ready.lent and len(self._held) - len(self._ended) < hold

    def take(self, ready: protocol.Ready, accepted: Any) -> list[tuple[Any, int]]:
        """For each field: an array that holds the lease, and where in it the field starts."""
        base = self.segment.base(ready.offset, ready.size)
        self._hold(ready, base)
        return [(base, start) for start in ready.starts]

    def _hold(self, ready: protocol.Ready, owner: object) -> None:
        """Keep the slot for as long as `owner` lives."""
        number = ready.number
        self._held[number] = ready.offset, ready.size

        # Not through globals, which are gone when a batch outlives this module at exit.
        alive, exiting = _alive, sys.is_finalizing

        def ended(reference: "_Reference") -> None:
            alive.discard(reference)
            self._ended.append(number)
            if self._closed and not exiting():
                self._free_ended()

        _alive.add(_Reference(owner, ended))

    def released(self, wait: bool = False) -> list[int]:
        """The slots that may go back to the daemon. With `wait`, it may wait for the GPU."""
        return self._pop_ended()

    @property
    def pending(self) -> bool:
        """Whether `released` has anything to give, now or once the GPU has caught up."""
        return bool(self._ended)

    def close(self) -> None:
        """Free every page but those of the batches that the user still has.

        The daemon does the same, unless it is dead.
        """
        if self._pid != os.getpid():
            return
        self._pop_ended()
        start = 0
        for offset, size in sorted(self._held.values()):
            self.segment.free(start, max(0, offset - start))
            start = max(start, offset + size)
        self.segment.free(start, self.segment.size - start)
        self._closed = True
        self._free_ended()

    def _pop_ended(self) -> list[int]:
        numbers = []
        while self._ended:
            numbers.append(self._ended.popleft())
            del self._held[numbers[-1]]
        return numbers

    def _free_ended(self) -> None:
        # A forked child shares these pages with its parent, which may still be using them.
        while self._ended and self._pid == os.getpid():
            self.segment.free(*self._held.pop(self._ended.popleft()))


class _Reference(weakref.ref):  # type: ignore[type-arg]
    """Hashed by identity, since an array has no hash."""

    __hash__ = object.__hash__
    __eq__ = object.__eq__


def _host_slots() -> list[Array]:
    owners = (reference() for reference in list(_alive))
    return [owner for owner in owners if isinstance(owner, np.ndarray)]


forks.protect(_host_slots)
