"""A remote file, as the file object that h5py can open."""

import io
import struct
from typing import Any

from h5prefetch.errors import Error
from h5prefetch.model.layout import Stamp
from h5prefetch.storage.remote import current

_PAGE_BYTES = 32 << 10
"""HDF5's reads are mostly tiny, and each question to the daemon costs as much as many."""
_MOST_BYTES = 4 << 20
_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_NODE = struct.Struct("<4sBBH16x")
"""The start of a node in a B-tree of version 1: its signature, kind, level and children."""
_NODE_CHILDREN = 64


class RemoteFile(io.RawIOBase):
    """HDF5 takes any failed read for damage, or ignores it, so each is also put in `faults`."""

    def __init__(self, stamp: Stamp, faults: list[Error]) -> None:
        self._stamp, self._faults = stamp, faults
        self._position = self._base = self._page_start = 0
        self._nodes: set[int] = set()
        """Where prefetched nodes start. They are fetched without the pages around them."""
        self._page: Any = b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._stamp.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        target, start = memoryview(buffer).cast("B"), self._position
        count = max(0, min(len(target), self._stamp.size - start))
        if self._faults:
            raise OSError("an earlier read has failed")
        try:
            for at in range(0, count, _MOST_BYTES):
                stop = min(at + _MOST_BYTES, count)
                target[at:stop] = self._read(start + at, start + stop)
            self._foresee(start, target[:count])
        except Error as error:
            self._faults.append(error)
            raise
        target[count:] = bytes(len(target) - count)
        self._position += count
        return count

    def _read(self, start: int, stop: int) -> Any:
        if stop - start > _PAGE_BYTES or start in self._nodes:
            return current.get().read_bytes(self._stamp, start, stop)
        if not self._page_start <= start < stop <= self._page_start + len(self._page):
            first, last = start // _PAGE_BYTES * _PAGE_BYTES, -(-stop // _PAGE_BYTES) * _PAGE_BYTES
            self._page, self._page_start = current.get().read_bytes(self._stamp, first, last), first
        return memoryview(self._page)[start - self._page_start : stop - self._page_start]

    def _foresee(self, start: int, data: memoryview) -> None:
        """Fetch all the children of a node of a chunk index at once.

        They lie all over the file, and HDF5 would wait for one after the other. A wrong guess at
        the format costs only some requests.
        """
        if data == _SIGNATURE:
            self._base = start  # Addresses count from the end of a user block.
        key, rest = divmod(len(data) - _NODE.size - 8 * _NODE_CHILDREN, _NODE_CHILDREN + 1)
        if key > 0 and not rest:
            signature, kind, level, children = _NODE.unpack_from(data)
            if (signature, kind) == (b"TREE", 1) and level and children <= _NODE_CHILDREN:
                addresses = struct.unpack_from("<" + f"{key}xQ" * children, data, _NODE.size)
                starts = [self._base + at for at in addresses if at < self._stamp.size]
                self._nodes.update(starts)
                current.get().read_soon(self._stamp, starts, len(data))
