"""A bounded set of open files that threads share."""

import threading
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

from h5prefetch.model.layout import Stamp

T = TypeVar("T")


class _Entry(Generic[T]):
    __slots__ = ("doomed", "handle", "users")

    def __init__(self, handle: T) -> None:
        self.handle = handle
        self.users = 0
        self.doomed = False


class OpenFiles(Generic[T]):
    """Keeps the `max_open` most recently used files open.

    A file in use is never closed, so the bound can be passed by one file for each thread.
    """

    def __init__(
        self, max_open: int, open: Callable[[Stamp], T], close: Callable[[T], None]
    ) -> None:
        self._max_open = max_open
        self._open = open
        self._close = close
        self._lock = threading.Lock()
        self._entries: dict[Stamp, _Entry[T]] = {}  # Least recently acquired first.

    def acquire(self, stamp: Stamp) -> T:
        """The open file, which stays open until the matching `release`."""
        [handle] = self.acquire_open([stamp])
        # Opening can take long on a network file system, so other threads must not wait for it.
        return self.adopt(stamp, self._open(stamp)) if handle is None else handle

    def acquire_open(self, stamps: Iterable[Stamp]) -> list[T | None]:
        """Acquire those that are open already. The others give None."""
        entries = self._entries
        handles: list[T | None] = []
        with self._lock:
            for stamp in stamps:
                if entry := entries.pop(stamp, None):
                    entries[stamp] = entry
                    entry.users += 1
                handles.append(entry.handle if entry else None)
        return handles

    def release(self, *stamps: Stamp) -> None:
        entries, spare = self._entries, []
        with self._lock:
            for stamp in stamps:
                entry = entries[stamp]
                entry.users -= 1
                if entry.doomed and not entry.users:
                    spare.append(entries.pop(stamp).handle)
            if len(entries) > self._max_open:
                spare += self._take_idle(self._max_open)
        self._close_all(spare)

    def close(self) -> None:
        """Close idle files now, and busy ones when they are released."""
        with self._lock:
            spare = self._take_idle(0)
            for entry in self._entries.values():
                entry.doomed = True
        self._close_all(spare)

    def adopt(self, stamp: Stamp, handle: T) -> T:
        """As `acquire`, and takes over a handle that the caller has opened."""
        with self._lock:
            fresh = _Entry(handle)
            entry = self._entries.setdefault(stamp, fresh)
            entry.users += 1
            spare = self._take_idle(self._max_open) if entry is fresh else [handle]
        self._close_all(spare)
        return entry.handle

    def _take_idle(self, keep: int) -> list[T]:
        excess = len(self._entries) - keep
        idle: list[Stamp] = []
        for stamp, entry in self._entries.items():
            if len(idle) >= excess:
                break
            if not entry.users:
                idle.append(stamp)
        return [self._entries.pop(stamp).handle for stamp in idle]

    def _close_all(self, handles: list[T]) -> None:
        for handle in handles:
            self._close(handle)
