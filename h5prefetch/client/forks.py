"""Gives a forked child its own copy of the batches that it inherits.

Slots are shared memory. A child that kept the mapping would see its batches overwritten as the
parent's loop goes on, and its edits would reach the parent.
"""

import mmap
import os
import threading
import weakref
from collections.abc import Callable

import numpy as np

from h5prefetch.model.arrays import Array
from h5prefetch.system import libc

pid = os.getpid()
"""This process's, where a system call would cost too much. A fork from C leaves it stale."""


class _Copy:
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


def protect(slots: Callable[[], list[Array]]) -> None:
    """At every fork, copy the arrays that `slots` gives. Each covers whole pages."""

    def before() -> None:
        _forking[threading.get_ident()] = [(slot, _copy(slot)) for slot in slots() if slot.nbytes]

    def in_parent() -> None:
        _forking.pop(threading.get_ident(), None)

    def in_child() -> None:
        for slot, copy in _forking.pop(threading.get_ident(), []):
            copy.replace(slot)

    os.register_at_fork(before=before, after_in_parent=in_parent, after_in_child=in_child)


def _note_pid() -> None:
    global pid
    pid = os.getpid()


os.register_at_fork(after_in_child=_note_pid)


def _copy(slot: Array) -> _Copy:
    copy = _copies.get(id(slot))
    if copy is None:
        weakref.finalize(slot, _copies.pop, id(slot), None)
    if copy is None or not copy.equals(slot):
        copy = _copies[id(slot)] = _Copy(slot)
    return copy
