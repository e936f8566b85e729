"""Changes one file in steps that a kill, a full disk or a power cut cannot leave half done."""

import ctypes
import errno
import os
import threading
from typing import Any

from h5prefetch.storage.writers import LOCKED, Journal

_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_SUPERBLOCK_BYTES = 48
"""In every version, so many hold the file's recorded end."""
_ZEROS_BYTES = 4 << 20
_ZERO_RANGE = 0x10
_NO_SUCH_CALL = (errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP)

_libc = ctypes.CDLL(None, use_errno=True)
_libc.fallocate.argtypes = (ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64)


class Disk:
    """The storage under the file `fd`, which the caller owns."""

    def __init__(self, name: str, fd: int) -> None:
        self.fd = fd
        self.at_stake = self.size() > 0
        """Whether the file holds anything that a power cut must not take."""
        self.unfinished = False
        """Whether the file needs its journal, and so must be left as it is."""
        self._folder: str | None = os.path.dirname(os.path.realpath(name))
        self._lock = threading.Lock()
        self._error: OSError | None = None
        self._base = 0  # The superblock's place: at the start, or after a user block.
        while self.superblock() and not self.superblock().startswith(_SIGNATURE):
            self._base = max(512, 2 * self._base)
        self._base = self._base if self.superblock() else 0
        self._version_at = self._base + len(_SIGNATURE)

    def size(self) -> int:
        return os.fstat(self.fd).st_size

    def superblock(self) -> bytes:
        return os.pread(self.fd, _SUPERBLOCK_BYTES, self._base)

    def commit(self, journal: Journal) -> None:
        """A failure leaves the old contents as they were, or else `unfinished` set."""
        for offset, data in journal.writes:
            allocate(self.fd, offset, len(data))  # Or a hole could meet a full disk half way.
        write_all(self.fd, journal.encode(), max(journal.size, self.size()))
        self._barrier()
        self._set_locked(True)
        self.unfinished = True
        try:
            self._apply(journal)
        except OSError:  # Where even a write in place needs space, some may have been freed.
            self._apply(journal)

    def recover(self) -> None:
        """Finish the commit that an earlier writer was in the middle of, if any."""
        self._barrier()  # It may have died before its last step had reached the disk.
        version = os.pread(self.fd, 1, self._version_at)
        if version and version[0] & LOCKED and (journal := Journal.read(self.fd)):
            self.unfinished = True
            self._apply(journal)

    def sync(self) -> None:
        with self._lock:
            # Linux reports a lost write just once, and the next sync succeeds without it.
            if self._error is not None:
                raise self._error
            try:
                _sync(self.fd)
                # Even for a file that was there already: whoever made it may not have done so.
                if self._folder is not None:
                    _sync_folder(self._folder)
                    self._folder = None
            except OSError as error:
                self._error = error
                raise

    def _apply(self, journal: Journal) -> None:
        self._barrier()
        for offset, data in journal.writes:
            if 0 <= self._version_at - offset < len(data):
                data[self._version_at - offset] |= LOCKED
            write_all(self.fd, data, offset)
        for offset, nbytes in journal.zeros:
            if not allocate(self.fd, offset, nbytes, _ZERO_RANGE):
                for start in range(0, nbytes, _ZEROS_BYTES):
                    write_all(self.fd, bytes(min(_ZEROS_BYTES, nbytes - start)), offset + start)
        self._barrier()
        self._set_locked(False)
        self._barrier()
        os.ftruncate(self.fd, journal.size)
        self.unfinished = False

    def _set_locked(self, locked: bool) -> None:
        """One byte, so it cannot be half written."""
        version = os.pread(self.fd, 1, self._version_at)[0] & ~LOCKED
        write_all(self.fd, bytes([version | LOCKED * locked]), self._version_at)

    def _barrier(self) -> None:
        """Keep later writes from reaching the disk before earlier ones, where that matters."""
        if self.at_stake:
            self.sync()


def write_all(fd: int, data: Any, offset: int) -> None:
    view = memoryview(data)
    while view:
        count = os.pwrite(fd, view, offset)
        view, offset = view[count:], offset + count


def read_all(fd: int, view: memoryview, offset: int) -> None:
    """Fill `view`, with zeros past the end of the file."""
    while view and (count := os.preadv(fd, [view], offset)):
        view, offset = view[count:], offset + count
    view[:] = bytes(len(view))


def allocate(fd: int, offset: int, nbytes: int, mode: int = 0) -> bool:
    """Whether the file system could. `os.posix_fallocate` would instead write to every block."""
    while nbytes > 0 and _libc.fallocate(fd, mode, offset, nbytes):
        code = ctypes.get_errno()
        if code in _NO_SUCH_CALL:
            return False
        if code != errno.EINTR:
            raise OSError(code, f"{os.strerror(code)} for {nbytes:,} bytes")
    return True


def _sync(fd: int) -> None:
    try:
        os.fsync(fd)
    except OSError as error:
        if error.errno not in _NO_SUCH_CALL:
            raise


def _sync_folder(folder: str) -> None:
    try:
        fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    except (FileNotFoundError, PermissionError):  # It has been moved, or may not be listed.
        return
    try:
        _sync(fd)
    finally:
        os.close(fd)
