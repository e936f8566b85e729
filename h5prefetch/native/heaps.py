"""Walks through HDF5's global heaps: compiled where that is possible, and else in Python.

A heap is a chain of objects. Each has a header with its index and size, and is padded to 8 bytes.
"""

import struct

from h5prefetch.model.arrays import Array
from h5prefetch.native import kernel

HEADER_BYTES = 16
"""Of a heap, and also of each object."""
ENDED = 1 << 62
"""Where a walk stands once it has met the free space, or a size that no file can have."""

_OBJECT = struct.Struct("<H6xQ")
_LARGEST = 1 << 56


def walk(data: Array, lines: Array, indexes: Array, starts: Array, sizes: Array) -> None:
    """Note the start in the file, and the size, of each wanted object that `data` has a header of.

    Each line is a stretch of one heap: its place in `data` and its length, its offset in the file,
    the range of that heap's sorted `indexes`, and how many of those are still to be found. Offset
    and count are moved on. `starts` is negative for objects that have not been found.
    """
    if kernel.loops:
        kernel.loops.walk_heaps(data, lines, indexes, starts, sizes)
        return
    for line in lines:
        place, length, offset, first, stop, left = line.tolist()
        wanted, at = dict(zip(indexes[first:stop].tolist(), range(first, stop), strict=True)), 0
        while left and at <= length - HEADER_BYTES:
            index, size = _OBJECT.unpack_from(data.data, place + at)
            if not index or size > _LARGEST:
                at = ENDED - offset
                break
            at += HEADER_BYTES
            if index in wanted and starts[wanted[index]] < 0:
                starts[wanted[index]], sizes[wanted[index]] = offset + at, size
                left -= 1
            at += size + 7 & ~7
        line[2], line[5] = offset + at, left
