"""Keeps this process's writers and readers of one file out of each other's way.

Any write to a file ends the loops over it. So a `Writer` refuses while one is under way, and a
reader lets rows that are already queued reach the file before it looks.
"""

import weakref
from collections.abc import Container, Iterator
from typing import Generic, Protocol, TypeVar

T = TypeVar("T")

Inode = tuple[int, int]
"""A file under any of its names: its device and its inode."""


class RunningLoop(Protocol):
    def reads(self, inode: Inode) -> bool:
        """Whether it is under way, and its values come from that file."""


class Writing(Protocol):
    inode: Inode

    def settle(self) -> None:
        """Wait until the file will not change before the next call to the writer."""


class _Roll(Generic[T]):
    """Unlike a `WeakSet`, it may be walked while another thread adds to it."""

    def __init__(self) -> None:
        self._members: set[weakref.ref[T]] = set()

    def add(self, member: T) -> None:
        self._members.add(weakref.ref(member, self._members.discard))

    def __iter__(self) -> Iterator[T]:
        members = (reference() for reference in self._members.copy())
        return (member for member in members if member is not None)


loops: _Roll[RunningLoop] = _Roll()
writers: _Roll[Writing] = _Roll()


def is_read(inode: Inode) -> bool:
    return any(loop.reads(inode) for loop in loops)


def settle(inodes: Container[Inode]) -> None:
    for writer in writers:
        if writer.inode in inodes:
            writer.settle()
