"""The file object that HDF5 writes through, which keeps the file on disk whole between commits.

HDF5 has no journal. It updates its structures in place whenever its cache is full, reuses the
space of a rewritten chunk at once, and cannot close a file after a failed write. So writes past
the committed end go to disk, where nothing refers to them yet, and writes before it wait in
memory. A write that fails waits there too, and HDF5 never hears of it.
"""

import errno
import os
from typing import Any

from h5prefetch.storage.writers import Journal
from h5prefetch.writing.disk import Disk, allocate, read_all, write_all

_MOST_BYTES, _MOST_WRITES = 16 << 20, 4096


class Draft:
    """The changes since the last commit. No method that HDF5 calls ever raises."""

    def __init__(self, disk: Disk) -> None:
        self.error: OSError | None = None
        """The first read or write that failed. Such a draft can only be discarded."""
        self._disk, self._fd = disk, disk.fd
        self._pid = os.getpid()
        self._superblock = disk.superblock()
        # The file's size at the last commit, on the disk now, and as HDF5 takes it to be.
        self._committed = self._stored = self._size = disk.size()
        self._position = 0
        self._waiting: dict[tuple[int, int], bytes] = {}  # By offset and size, oldest first.
        self._waiting_bytes = 0
        self._zeros: list[tuple[int, int]] = []

    @property
    def crowded(self) -> bool:
        """Whether it is time to commit, to keep memory fixed."""
        return self._waiting_bytes > _MOST_BYTES or len(self._waiting) > _MOST_WRITES

    def reserve(self, offset: int, nbytes: int) -> None:
        """Make these bytes zeros. A disk that is too small says so now, not hours into the work."""
        disk, growth = os.fstatvfs(self._fd), offset + nbytes - self._stored
        free = disk.f_bfree * disk.f_frsize
        # An allocation that cannot succeed would first fill the disk, for everyone who uses it.
        if disk.f_blocks and growth > free:
            raise OSError(errno.ENOSPC, f"it needs {growth:,} more bytes; the disk has {free:,}")
        try:
            allocate(self._fd, offset, nbytes)
        finally:
            self._stored = self._disk.size()
        # Space that a replaced dataset gave up still holds its values.
        self._zeros.append((offset, max(0, min(nbytes, self._committed - offset))))

    def commit(self) -> None:
        """Make the file what HDF5, which has closed it, takes it to be."""
        self.check()
        writes = [
            (offset, data)
            for offset, data in _merged(self._waiting)
            if data != os.pread(self._fd, len(data), offset)
        ]
        try:
            if writes or self._zeros or self._size != self._stored:
                self._disk.commit(Journal(writes, self._zeros, self._size))
        finally:
            self._stored = self._disk.size()

    def discard(self) -> None:
        """Cut off what was added, unless a commit, ours or another's, may refer to it."""
        unused = not self._disk.unfinished and self._disk.superblock() == self._superblock
        # Even to the same size, truncating would mark the file as changed, and end loops over it.
        if unused and self._stored != self._committed:
            os.ftruncate(self._fd, self._committed)

    def check(self) -> None:
        # Locks keep others out only where the file system has them, and h5py is set to take them.
        if self.error is None and (
            self._disk.size() != self._stored or self._disk.superblock() != self._superblock
        ):
            self._committed = self._stored  # What lies past the old end may be the other's.
            self.error = OSError(
                "something else has written to it meanwhile. Give each process a file of its own, "
                "and write with h5py before or after"
            )
        if self.error is not None:
            raise self.error

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def tell(self) -> int:
        return self._position

    def read(self, size: int) -> bytes:
        data = bytearray(size)
        self.readinto(data)
        return bytes(data)

    def readinto(self, buffer: Any) -> int:
        view, start = memoryview(buffer).cast("B"), self._position
        try:
            read_all(self._fd, view, start)
        except OSError as error:
            self.error = self.error or error
        for (offset, size), data in self._waiting.items():
            low, high = max(offset, start), min(offset + size, start + len(view))
            if low < high:
                view[low - start : high - start] = memoryview(data)[low - offset : high - offset]
        self._position += len(view)
        return len(view)

    def write(self, buffer: Any) -> int:
        view, start = memoryview(buffer).cast("B"), self._position
        old = max(0, min(len(view), self._committed - start))
        self._keep(view[:old], start)
        if not self._write_through(view[old:], start + old):
            self._keep(view[old:], start + old)
        self._position += len(view)
        self._size = max(self._size, self._position)
        return len(view)

    def truncate(self, size: int) -> int:
        self._size = size
        return size

    def flush(self) -> None:
        """Only a commit counts."""

    def _write_through(self, data: memoryview, offset: int) -> bool:
        # A forked child closes its copy of the file as it exits, and must not touch the disk.
        if self.error is not None or self._pid != os.getpid():
            return False
        if data:
            self._stored = max(self._stored, offset + len(data))
        try:
            write_all(self._fd, data, offset)
        except OSError as error:
            self.error = error.with_traceback(None)  # Its frames hold HDF5's buffer.
        return self.error is None

    def _keep(self, data: memoryview, offset: int) -> None:
        if data:
            key = offset, len(data)
            self._waiting_bytes += len(data) - len(self._waiting.pop(key, b""))
            self._waiting[key] = bytes(data)


def _merged(writes: dict[tuple[int, int], bytes]) -> list[tuple[int, bytearray]]:
    """The same changes in file order and the fewest writes."""
    runs: list[tuple[int, bytearray]] = []
    homes: dict[tuple[int, int], tuple[int, bytearray]] = {}
    for offset, size in sorted(writes):
        if not runs or offset > runs[-1][0] + len(runs[-1][1]):
            runs.append((offset, bytearray()))
        start, run = homes[offset, size] = runs[-1]
        run.extend(bytes(max(0, offset + size - start - len(run))))
    for (offset, size), data in writes.items():
        start, run = homes[offset, size]
        run[offset - start : offset - start + size] = data
    return runs
