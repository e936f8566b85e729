"""Host memory: sparse mappings in which only the pages in use count.

A shared segment is a `memfd`. It has no name, so nothing is left behind after `kill -9`, the size
of /dev/shm is no matter, and a client's mapping outlives the daemon. Pages are given back by
punching holes in it. gVisor cannot do that, so there each extent is a `memfd` of its own.
"""

import contextlib
import functools
import mmap
import os
from typing import Any, Self

import numpy as np

from h5prefetch.errors import BudgetError
from h5prefetch.model.arrays import Array
from h5prefetch.model.sizes import format_size
from h5prefetch.system import libc

_PRIVATE = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | libc.MAP_NORESERVE
_NOTHING = np.empty(0, np.uint8)


class Region:
    """Bytes that values are copied into and out of, by offset."""

    def __init__(self, data: Array) -> None:
        self.bytes = data

    def view(self, offset: int, nbytes: int) -> Array:
        return self.bytes[offset : offset + nbytes]

    def array(self, offset: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        return np.ndarray(shape, dtype, self.bytes, offset)


class HostSegment(Region):
    """A mapping. Its pages last until they are freed, or until the last array over it is gone."""

    def __init__(self, mapping: mmap.mmap, fd: int | None, advice: int) -> None:
        super().__init__(np.frombuffer(mapping, np.uint8))
        mapping.madvise(mmap.MADV_DONTDUMP)  # A core dump would fill in every hole.
        self.size = len(mapping)
        self.pointer: int = self.bytes.ctypes.data
        self._mapping: mmap.mmap | None = mapping
        self._fd, self._advice = fd, advice

    @classmethod
    def private(cls, size: int) -> Self:
        return cls(_map(-1, size, _PRIVATE), None, mmap.MADV_DONTNEED)

    @classmethod
    def create(cls, size: int) -> Self:
        fd = libc.memory_file("h5prefetch")
        try:
            os.ftruncate(fd, size)
            libc.fix_size(fd)  # Or a client could kill the daemon.
            return cls(_map(fd, size, mmap.MAP_SHARED), fd, mmap.MADV_REMOVE)
        except BaseException:
            os.close(fd)
            raise

    @classmethod
    def attach(cls, fd: int, size: int) -> Self:
        """Map another process's segment. The caller still owns `fd`."""
        return cls(_map(fd, size, mmap.MAP_SHARED), None, mmap.MADV_REMOVE)

    def export(self) -> int:
        """A new descriptor for `attach`, which the caller closes."""
        assert self._fd is not None, "only an open segment from create() can be exported"
        return os.dup(self._fd)

    def base(self, offset: int, nbytes: int) -> Array:
        """An array that every view made from it keeps alive, so that it can carry a lease."""
        return np.frombuffer(self.bytes.data[offset : offset + nbytes], np.uint8)

    def free(self, offset: int, nbytes: int) -> None:
        """Give whole pages back to the system. They read as zeros afterwards, in every process."""
        if len(pages := self.view(offset, nbytes)):  # The view keeps them mapped meanwhile.
            libc.advise(pages.ctypes.data, len(pages), self._advice)

    def close(self) -> None:
        mapping, self._mapping, self.bytes = self._mapping, None, _NOTHING
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None
        if mapping is not None:
            with contextlib.suppress(BufferError):  # The last array over it will unmap it.
                mapping.close()


class PatchedSegment(HostSegment):
    """A shared segment for where holes cannot be punched. A file is mapped over each extent."""

    def __init__(self, mapping: mmap.mmap, fd: int | None, advice: int) -> None:
        super().__init__(mapping, fd, advice)
        self.files: dict[int, int] = {}
        """The descriptors of the extents that this process made, by offset."""

    def claim(self, offset: int, nbytes: int, trusted: bool) -> None:
        """Make an extent. Its file can be emptied, so only a `trusted` client gets it unsealed."""
        fd = libc.memory_file("h5prefetch")
        try:
            os.ftruncate(fd, nbytes)
            if not trusted:
                libc.fix_size(fd)
            self.adopt(offset, nbytes, fd)
        except BaseException:
            os.close(fd)
            raise
        self.files[offset] = fd

    def adopt(self, offset: int, nbytes: int, fd: int) -> None:
        """Map an extent. The caller still owns `fd`."""
        libc.map_over(self.pointer + offset, nbytes, mmap.MAP_SHARED, fd)

    def free(self, offset: int, nbytes: int) -> None:
        if self._mapping is not None and nbytes:
            libc.map_over(self.pointer + offset, nbytes, _PRIVATE, -1)
        if (fd := self.files.pop(offset, None)) is not None:
            # Closing is not enough while the client maps it. A sealed one is that client's cost.
            with contextlib.suppress(PermissionError):
                os.ftruncate(fd, 0)
            os.close(fd)

    def close(self) -> None:
        while self.files:
            os.close(self.files.popitem()[1])
        super().close()


@functools.cache
def shared_segment_type() -> type[HostSegment]:
    """The one that this kernel can free pages of. A daemon and its clients find the same."""
    with contextlib.closing(HostSegment.create(mmap.PAGESIZE)) as trial:
        try:
            trial.free(0, trial.size)
        except OSError:
            return PatchedSegment
    return HostSegment


def _map(fd: int, size: int, flags: int) -> mmap.mmap:
    try:
        return mmap.mmap(fd, size, flags)
    except (OSError, OverflowError) as error:
        raise BudgetError(
            f"cannot reserve {format_size(size)} of address space ({error}); lift `ulimit -v`, "
            "or lower the budget with H5PREFETCH_HOST_CACHE, --host-cache or [cache] host"
        ) from None
