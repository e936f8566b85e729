"""The entries of the disk cache in one folder, under one limit.

An entry that is in use has its room reserved. The others stay until that room is needed, and the
least recently used goes first. In a named folder the limit is for all daemons together.
"""

import os
import threading
from collections.abc import Callable
from typing import NamedTuple

from h5prefetch.storage.cache_entry import DiskEntry, Kept, Key, NamedEntry, is_local, survey

_SPARE_SHARE = 16
"""An entry that has to shrink gives up one part in so many more, so that it seldom has to."""


class Wanted(NamedTuple):
    key: Key
    about: str
    """What it holds, for a person."""
    nbytes: int
    least: int
    """Less room than this is of no use."""


class CacheFolder:
    """Its methods block, and are safe to call from many threads. Its properties do neither I/O nor
    locking, so the event loop may ask."""

    def __init__(self, path: str, named: bool, limit: int) -> None:
        self.path, self.named, self.limit = path, named, limit
        self.least_free = 0
        """Writing stops before the disk has less than this left for other programs."""
        self.is_local = is_local(path)
        self.on_use: Callable[[], object] = lambda: None
        """Called on any thread, when an entry is taken."""
        self._lock = threading.Lock()
        self._entries: dict[Key, DiskEntry] = {}
        """Least recently used first. In a named folder, only those in use."""
        self._others: list[Kept] = []
        self._survey()

    @property
    def used(self) -> int:
        own = sum(entry.stored for entry in list(self._entries.values()))
        return own + sum(kept.stored for kept in self._others)

    @property
    def reserved(self) -> int:
        """What `used` may grow to."""
        entries = list(self._entries.values())
        own = sum(entry.room if entry.users else entry.stored for entry in entries)
        return own + sum(max(kept.stored, kept.reserved) for kept in self._others)

    @property
    def is_in_use(self) -> bool:
        """Whether this daemon has anything there."""
        return bool(self._entries)

    @property
    def is_divided(self) -> bool:
        return any(entry.is_divided for entry in list(self._entries.values()))

    def written(self) -> int:
        """As `used`, by what the disk has really given."""
        own = sum(entry.written() for entry in list(self._entries.values()))
        return own + sum(kept.stored for kept in self._others)

    def free(self) -> int:
        disk = os.statvfs(self.path)
        return disk.f_bavail * disk.f_frsize

    def find(self, name: bytes, version: bytes) -> Key | None:
        """Of the fullest entry that there is for this data, however its rows are cut."""
        with self._lock:
            self._survey()
            sizes = {kept.key: kept.stored for kept in self._others if kept.key}
            sizes |= {key: entry.stored for key, entry in self._entries.items()}
        keys = [key for key in sizes if key[:2] == (name, version)]
        return max(keys, key=lambda key: (sizes[key], key), default=None)

    def take(self, wanted: Wanted, make: bool = True) -> DiskEntry | None:
        """The entry, until `leave`. None means that there is no room. Raises OSError."""
        key = wanted.key
        with self._lock:
            self._survey(key)
            entry = self._entries.get(key)
            if not (make or entry or (self.named and os.path.isdir(key.path(self.path)))):
                return None
            room = max(0, min(wanted.nbytes, self.limit - self._busy_bytes(entry)))
            if room < wanted.least and not (entry and entry.users):
                return None
            if entry is None:
                kind = NamedEntry if self.named else DiskEntry
                entry = kind(key, wanted.about, self.path, self._may_write)
            entry.reserve(room)
            entry.users += 1
            self._entries[key] = entry
            self.on_use()
            self._evict(key.name)
            if room < wanted.nbytes:
                entry.shrink()
            return entry

    def leave(self, entry: DiskEntry, keep: bool = True) -> None:
        """Temporary files stay for the next user, if they are to be kept."""
        with self._lock:
            entry.users -= 1
            self._entries[entry.key] = self._entries.pop(entry.key)
            if not entry.users and (self.named or not keep):
                self._entries.pop(entry.key).close()
                self._survey()

    def fit(self) -> None:
        """After the limit has fallen. Entries in use shrink, once no other is left to evict."""
        with self._lock:
            self._survey()
            self._evict()
            for entry in sorted(self._entries.values(), key=lambda each: -each.room):
                if (excess := self.reserved - self.limit) > 0:
                    entry.reserve(max(0, entry.room - excess - entry.room // _SPARE_SHARE))
                    entry.shrink()

    def _busy_bytes(self, apart: DiskEntry | None) -> int:
        own = sum(each.room for each in self._entries.values() if each.users and each is not apart)
        return own + sum(max(kept.stored, kept.reserved) for kept in self._others if kept.reserved)

    def _evict(self, replaced: bytes = b"") -> None:
        """All unused versions of what has the name `replaced`, and others down to the limit."""
        for is_due in (
            lambda key: key and key.name == replaced,
            lambda _: self.reserved > self.limit,
        ):
            for entry in list(self._entries.values()):
                if not entry.users and is_due(entry.key):
                    self._entries.pop(entry.key).close()
            for kept in self._others:
                if not kept.reserved and is_due(kept.key) and kept.remove():
                    self._others = [each for each in self._others if each is not kept]

    def _survey(self, apart: Key | None = None) -> None:
        if self.named:
            own = {*self._entries, *filter(None, [apart])}
            self._others = [kept for kept in survey(self.path) if kept.key not in own]

    def _may_write(self) -> bool:
        """A shared file system is asked for its free space only now and then."""
        return not (self.least_free and self.is_local) or self.free() >= self.least_free
