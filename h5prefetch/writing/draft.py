"""The file object that HDF5 writes through, which keeps the file on disk whole between commits.

HDF5 has no journal. It updates its structures in place whenever its cache is full, reuses the
space of a rewritten chunk at once, and cannot close a file after a failed write. So writes past
the committed end go to disk, where nothing refers to them yet, and writes before it wait in
memory. A write that fails waits there too, and HDF5 never hears of it.
"""

import os
from collections.abc import Callable
from typing import Any

_MOST_BYTES, _MOST_WRITES = 16 << 20, 4096
_SIGNATURE = b"\x89HDF\r\n\x1a\n"


class Draft:
    """Changes to the file `fd`, which the caller owns. No method that HDF5 calls ever raises."""

    def __init__(self, fd: int) -> None:
        self.error: OSError | None = None
        """The first read or write that failed. Such a draft can only be discarded."""
        self._fd = fd
        self._pid = os.getpid()
        self._committed = self._size = os.fstat(fd).st_size
        self._position = 0
        self._waiting: dict[tuple[int, int], bytes] = {}  # By offset and size, oldest first.
        self._waiting_bytes = 0

    @property
    def crowded(self) -> bool:
        """Whether it is time to commit, to keep memory fixed."""
        return self._waiting_bytes > _MOST_BYTES or len(self._waiting) > _MOST_WRITES

    def commit(self, barrier: Callable[[], None]) -> None:
        """Make the file what HDF5, which has closed it, takes it to be.

        Writes reach the disk in any order, except across a call of `barrier`. So nothing is
        pointed to before it is there, and nothing is cut off while it is pointed to.
        """
        self.check()
        if self._size > os.fstat(self._fd).st_size:
            os.ftruncate(self._fd, self._size)
        writes = _merged(self._waiting)
        place, superblock = _take_superblock(writes)
        # Not by the file's size: a writer that was killed leaves bytes past the recorded end.
        grown = _recorded_end(superblock) > _recorded_end(
            os.pread(self._fd, len(superblock), place)
        )
        barrier()
        # From here on the file may refer to the new space, so a discard must leave that alone.
        self._committed = max(self._committed, self._size)
        # The superblock records the file's end, which must cover whatever the others point to.
        stages = [[(place, superblock)], writes]
        for stage in stages if grown else reversed(stages):
            for offset, data in stage:
                write_all(self._fd, data, offset)
            barrier()
        if self._size < os.fstat(self._fd).st_size:
            os.ftruncate(self._fd, self._size)

    def discard(self) -> None:
        # Even to the same size, truncating would mark the file as changed, and end loops over it.
        if os.fstat(self._fd).st_size != self._committed:
            os.ftruncate(self._fd, self._committed)

    def check(self) -> None:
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


def _take_superblock(runs: list[tuple[int, bytearray]]) -> tuple[int, bytearray]:
    """Cut the superblock, up to its last address or its checksum, from the first run."""
    if not runs or not runs[0][1].startswith(_SIGNATURE):
        return 0, bytearray()
    offset, run = runs[0]
    start, width = _addresses(run)
    size = start + 4 * width + (4 if run[8] >= 2 else 0)
    runs[0] = offset + size, run[size:]
    return offset, run[:size]


def _recorded_end(superblock: bytes | bytearray) -> int:
    if not superblock.startswith(_SIGNATURE):
        return 0
    start, width = _addresses(superblock)
    return int.from_bytes(superblock[start + 2 * width : start + 3 * width], "little")


def _addresses(superblock: bytes | bytearray) -> tuple[int, int]:
    """Where the four addresses start, and the width of each."""
    version = superblock[8]
    return (12, superblock[9]) if version >= 2 else (24 + 4 * version, superblock[13])


def _merged(writes: dict[tuple[int, int], bytes]) -> list[tuple[int, bytearray]]:
    """The same changes in file order and the fewest writes, since a kill may come between two."""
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
