"""What a worker needs of a file before HDF5 opens it."""

import os
import stat
import time
from collections.abc import Callable, Iterable
from functools import partial

import numpy as np

from h5prefetch.model.arrays import Array
from h5prefetch.model.layout import Stamp
from h5prefetch.model.urls import is_url
from h5prefetch.native import runs
from h5prefetch.storage.remote import current
from h5prefetch.storage.rights import Rights
from h5prefetch.storage.stamps import is_open_as, open_stamped, stamp_of
from h5prefetch.system.versions import unsettled_seconds, version_of


class NotAFileError(OSError):
    """A folder, a pipe, a socket or a device."""

    def __init__(self, folder: bool) -> None:
        super().__init__("a directory" if folder else "a pipe, socket or device")
        self.folder = folder


def look_up(path: bytes, rights: Rights | None = None) -> Stamp:
    """The real path and marks of one and the same file, which is not opened for reading.

    Raises OSError or ValueError.
    """
    real, status = rights.look_up(path) if rights else _look_up(path)
    if not stat.S_ISREG(status.st_mode):
        raise NotAFileError(stat.S_ISDIR(status.st_mode))
    if seconds := unsettled_seconds(version_of(status)):
        time.sleep(seconds)  # Or a write after our reads could leave the same stamp.
    return stamp_of(real, status)


def _look_up(path: bytes) -> tuple[bytes, os.stat_result]:
    descriptor = os.open(path, os.O_PATH)
    try:
        return os.readlink(b"/proc/self/fd/%d" % descriptor), os.fstat(descriptor)
    finally:
        os.close(descriptor)


class OpenFile:
    """For small reads. Raises OSError, also if the file has changed."""

    def __init__(self, file: Stamp) -> None:
        self.descriptor = -1
        self.read: Callable[[int, int], bytes] = partial(_read_remote, file)
        """Takes a size and an offset, and gives fewer bytes where the file ends."""
        if not is_url(file.path):
            self.descriptor = open_stamped(file)
            self.read = partial(os.pread, self.descriptor)

    def read_each(self, starts: Array, size: int) -> Array:
        """So many bytes from each of the starts in a local file, with many reads in flight."""
        memory, count = np.empty(len(starts) * size, np.uint8), len(starts)
        reads = np.ascontiguousarray(starts), np.full(count, size), np.arange(count) * size
        runs.read(self.descriptor, *reads, memory)
        return memory

    def close(self) -> None:
        if self.descriptor >= 0:
            os.close(self.descriptor)
            self.descriptor = -1


def read_once(file: Stamp, wanted: Iterable[tuple[int, int]]) -> dict[int, bytes]:
    """Runs of bytes by their starts, with nothing left open. Empty if the file has changed."""
    if is_url(file.path):
        return {start: _read_remote(file, size, start) for start, size in wanted}
    descriptor = os.open(file.path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        data = {start: os.pread(descriptor, size, start) for start, size in wanted}
        return data if is_open_as(file, descriptor) else {}
    finally:
        os.close(descriptor)


def _read_remote(file: Stamp, size: int, offset: int) -> bytes:
    return bytes(current.get().read_bytes(file, offset, offset + size))


def is_at(descriptor: int, path: bytes) -> bool:
    return os.path.samestat(os.fstat(descriptor), os.stat(path))
