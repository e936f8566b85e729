"""The client's leases on the slots in its segment, and what else could keep or share a slot.

A lease hangs on one base array for each slot, which every view of a batch keeps alive. Its
finalizer can run on any thread at any moment, so all it does is append to a queue.
"""

import contextlib
import mmap
import os
import sys
import threading
import traceback
import weakref
from collections import deque
from collections.abc import Iterator
from types import FrameType
from typing import Any

import numpy as np

from h5prefetch.model.arrays import Array
from h5prefetch.system import libc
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


class _Copy:
    """A forked child's own copy of a slot that it inherits, which covers whole pages.

    A child that kept the shared mapping would see its batches overwritten as the parent's loop
    goes on, and its edits would reach the parent.
    """

    def __init__(self, slot: Array) -> None:
        self._fd = libc.memory_file("h5prefetch-fork")
        weakref.finalize(self, os.close, self._fd)
        with open(self._fd, "wb", closefd=False) as file:
            file.write(slot.data)

    def equals(self, slot: Array) -> bool:
        mapping = mmap.mmap(self._fd, slot.nbytes, prot=mmap.PROT_READ)
        return np.array_equal(np.frombuffer(mapping, np.uint64), slot.view(np.uint64))

    def replace(self, slot: Array) -> None:
        """Map this copy at the slot's address, so that every view of the slot shows it."""
        libc.map_over(slot.ctypes.data, slot.nbytes, mmap.MAP_PRIVATE, self._fd)


_copies: dict[int, _Copy] = {}
"""By the slot's `id`. Many workers may be forked in a row, and they share one copy's pages."""
_forking: dict[int, list[tuple[Array, _Copy]]] = {}
"""By the thread that forks, whose identity the child keeps."""


def _before_fork() -> None:
    owners = (reference() for reference in list(_alive))
    slots = [owner for owner in owners if isinstance(owner, np.ndarray) and owner.nbytes]
    _forking[threading.get_ident()] = [(slot, _copy(slot)) for slot in slots]


def _in_parent() -> None:
    _forking.pop(threading.get_ident(), None)


def _in_child() -> None:
    for slot, copy in _forking.pop(threading.get_ident(), []):
        copy.replace(slot)


os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)


def _copy(slot: Array) -> _Copy:
    copy = _copies.get(id(slot))
    if copy is None:
        weakref.finalize(slot, _copies.pop, id(slot), None)
    if copy is None or not copy.equals(slot):
        copy = _copies[id(slot)] = _Copy(slot)
    return copy


def clear_frames(error: BaseException) -> None:
    """Keep an error that the user holds on to from holding slots, windows and whole loaders.

    The traceback prints as before, and the user's own frames stay whole for a debugger.
    """
    for frame in _frames(error):
        if frame.f_globals.get("__name__", "").startswith("h5prefetch."):
            with contextlib.suppress(RuntimeError):  # It is still running.
                frame.clear()


def _frames(error: BaseException) -> set[FrameType]:
    """Each frame keeps its caller alive, even one that the error has not passed through."""
    frames = set()
    for each in _chain(error):
        frame: FrameType | None
        for frame, _ in traceback.walk_tb(each.__traceback__):
            while frame is not None and frame not in frames:
                frames.add(frame)
                frame = frame.f_back
    return frames


def _chain(error: BaseException) -> Iterator[BaseException]:
    seen: set[int] = set()
    waiting: list[BaseException | None] = [error]
    while waiting:
        if (each := waiting.pop()) is not None and id(each) not in seen:
            seen.add(id(each))
            waiting += each.__cause__, each.__context__
            yield each
