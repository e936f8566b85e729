"""The files of the disk cache, under one limit.

Files with no name go with the daemon, however it ends. Those in a named folder outlive it, and
several daemons may share them: whoever writes to a file holds its `flock`, and a file that nobody
holds may be evicted.
"""

import contextlib
import fcntl
import os
import re
import shutil
import stat
import threading
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from h5prefetch.model.tier import Tier
from h5prefetch.storage.cache_file import CacheFile, Label

_NAME = re.compile(r"[0-9a-f]{32}\.h5prefetch")
_FLAGS = os.O_NOFOLLOW | os.O_NONBLOCK
_BLOCK_BYTES = 4096
"""A file takes whole blocks of the disk."""


class Kept(NamedTuple):
    """A file in a named folder."""

    path: str
    label: Label | None
    """None if it is damaged, or of another format."""
    file_bytes: int
    written_bytes: int
    last_used: float


class CacheFolder:
    """Blocking, and safe to call from many threads."""

    def __init__(self, path: str, named: bool, limit: int) -> None:
        self.path, self.named, self.limit = path, named, limit
        self._lock = threading.Lock()
        self._tier = Tier()
        self._files: dict[bytes, CacheFile] = {}
        """By version."""
        self._names: dict[bytes, bytes] = {}
        self._others: list[Kept] = []
        self._least_free = max(0, usable_bytes(path, named) - limit) // 2
        self._look_around(limit)

    @property
    def used(self) -> int:
        """The bytes that have been written. It takes no lock, so the event loop may ask."""
        own = (_written(os.fstat(file.descriptor)) for file in list(self._files.values()))
        return sum(own) + sum(kept.written_bytes for kept in self._others)

    def take(self, name: bytes, wanted: Label, least: int) -> CacheFile | None:
        """The file for some data, until `leave`. It has room for at least `least` bytes of it.

        `name` is a digest of 16 bytes that all versions of the data share, so that a new one
        replaces the old. None means that there is no room. Raises OSError.
        """
        with self._lock:
            file = self._files.get(wanted.version)
            if file is None:
                for version in [key for key, each in self._names.items() if each == name]:
                    if not self._tier.in_use(version):
                        self._forget(version)
                if (file := self._open(name, wanted, least)) is None:
                    return None
                file.least_free_bytes = self._least_free
                self._files[wanted.version], self._names[wanted.version] = file, name
            self._tier.use(wanted.version, file.label.file_bytes + _BLOCK_BYTES)
            self._look_around(self.limit - self._tier.bytes)
            return file

    def leave(self, file: CacheFile) -> None:
        with self._lock:
            version = file.label.version
            if self._files.get(version) is file:
                self._tier.leave(version)
                if self.named and not self._tier.in_use(version):
                    _unlock(file)
                    self._forget(version)
                    self._look_around(self.limit - self._tier.bytes)

    def drop(self, file: CacheFile) -> None:
        """Give up a damaged file, whoever uses it. Nobody need `leave` it."""
        with self._lock:
            if self._files.get(file.label.version) is file:
                self._forget(file.label.version)
                with contextlib.suppress(OSError):
                    if file.path and os.path.samestat(
                        os.stat(file.path), os.fstat(file.descriptor)
                    ):
                        os.unlink(file.path)

    def _open(self, name: bytes, wanted: Label, least: int) -> CacheFile | None:
        path = None
        if self.named:
            make_folder(self.path)
            path = os.path.join(self.path, f"{name.hex()}.h5prefetch")
            if found := _reopen(path, wanted, self.limit - self._tier.busy_bytes):
                return found
            if os.path.lexists(path) and not remove(path):
                path = None  # Another daemon is writing to it.
        overhead = wanted.file_bytes - wanted.nbytes + _BLOCK_BYTES
        if self.limit - self._tier.busy_bytes - overhead < least:
            return None
        self._make_room(wanted.nbytes + overhead)
        room = self.limit - self._tier.bytes - sum(kept.file_bytes for kept in self._others)
        if room - overhead < least:
            return None
        label = msgspec.structs.replace(wanted, nbytes=min(wanted.nbytes, room - overhead))
        if path is None:
            file = CacheFile(os.open(self.path, os.O_RDWR | os.O_TMPFILE, 0o600), label, None, True)
        else:
            flags = _FLAGS | os.O_RDWR | os.O_CREAT | os.O_EXCL
            file = CacheFile(os.open(path, flags, 0o600), label, path, True)
            fcntl.flock(file.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        file.lay_out()
        return file

    def _make_room(self, nbytes: int) -> None:
        for version in self._tier.evict(self.limit - nbytes):
            assert isinstance(version, bytes)
            del self._files[version], self._names[version]
        self._look_around(self.limit - self._tier.bytes - nbytes)

    def _look_around(self, most: int) -> None:
        """Count the folder's other files, and evict the least recently used down to `most`."""
        own = {file.path for file in self._files.values()}
        others = [kept for kept in listing(self.path) if kept.path not in own] if self.named else []
        excess = sum(kept.file_bytes for kept in others) - most
        for kept in list(others):
            if excess > 0 and remove(kept.path):
                others.remove(kept)
                excess -= kept.file_bytes
        self._others = others

    def _forget(self, version: bytes) -> None:
        self._tier.forget(version)
        del self._files[version], self._names[version]


def make_folder(path: str) -> None:
    os.makedirs(path, 0o700, exist_ok=True)


def usable_bytes(path: str, named: bool) -> int:
    """The free space, and what the cache itself has taken of it."""
    own = sum(kept.written_bytes for kept in listing(path)) if named else 0
    return shutil.disk_usage(path).free + own


def listing(folder: str) -> list[Kept]:
    """This user's cache files in a folder, least recently used first."""
    found = []
    with contextlib.suppress(OSError):
        for name in filter(_NAME.fullmatch, os.listdir(folder)):
            path = os.path.join(folder, name)
            with contextlib.suppress(OSError), _opened(path, os.O_RDONLY) as descriptor:
                facts, label = os.fstat(descriptor), Label.read(descriptor)
                size = facts.st_size + _BLOCK_BYTES
                found.append(Kept(path, label, size, _written(facts), facts.st_mtime))
    return sorted(found, key=lambda kept: kept.last_used)


def remove(path: str) -> bool:
    """False if a daemon is writing to the file, or it cannot be removed."""
    try:
        with _opened(path, os.O_RDWR) as descriptor:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            os.unlink(path)
    except OSError:
        return False
    return True


def _reopen(path: str, wanted: Label, room: int) -> CacheFile | None:
    """The file at `path`, if it holds this version and is worth going on with."""
    for mode in (os.O_RDWR, os.O_RDONLY):
        with contextlib.suppress(OSError), _opened(path, mode) as descriptor:
            label = Label.read(descriptor)
            if label is None or (label.version, label.blocks) != (wanted.version, wanted.blocks):
                return None
            file = CacheFile(os.dup(descriptor), label, path, mode == os.O_RDWR)
            larger = min(wanted.file_bytes + _BLOCK_BYTES, 2 * label.file_bytes)
            outgrown = label.nbytes < wanted.nbytes and larger < room
            if label.file_bytes + _BLOCK_BYTES > room or outgrown:
                return None
            if file.writable:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                os.utime(descriptor)
            # One that we may not write to is of use only when it is whole.
            return file if file.writable or file.marked(0, label.blocks).all() else None
    return None


def _unlock(file: CacheFile) -> None:
    with contextlib.suppress(OSError):
        fcntl.flock(file.descriptor, fcntl.LOCK_UN)


@contextlib.contextmanager
def _opened(path: str, mode: int) -> Iterator[int]:
    descriptor = os.open(path, _FLAGS | mode)
    try:
        # A checksum is no proof against another user, who could have made the file.
        facts = os.fstat(descriptor)
        if not stat.S_ISREG(facts.st_mode) or facts.st_uid != os.geteuid() or facts.st_mode & 0o22:
            raise PermissionError(f"{path} is not this user's own")
        yield descriptor
    finally:
        os.close(descriptor)


def _written(facts: os.stat_result) -> int:
    return min(facts.st_size, facts.st_blocks * 512)
