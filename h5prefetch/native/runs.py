"""Moves many runs of bytes in one call.

Offsets, sizes and places count bytes, and are C-contiguous int64 arrays.
"""

import os

import numpy as np

from h5prefetch.model.arrays import Array
from h5prefetch.native import kernel


class Blocks:
    """The columns of a line of int64, for blocks of the disk cache that follow each other."""

    COLUMNS = 7
    DESCRIPTOR, OFFSET = 0, 1
    MARKS, SEED = 2, 3
    """Where the first block's checksum is, and its seed. Those of the others follow."""
    STEP, SIZE = 4, 5
    """The bytes of each but the last, and of all."""
    PLACE = 6
    """In memory."""

    @classmethod
    def lines(cls, data: bytes) -> Array:
        return np.frombuffer(data, np.int64).reshape(-1, cls.COLUMNS)


def copy(source: Array, starts: Array, target: Array, places: Array, size: int | Array) -> None:
    """Copy runs between two flat arrays of bytes. They have one size, or each its own."""
    kernel.loops.copy(source, starts, target, places, np.array(size, np.int64, ndmin=1))


def set_depth(depth: int) -> None:
    """How many reads the compiled loop keeps in flight, over all calls, while storage is slow."""
    kernel.loops.set_depth(depth)


def read(descriptor: int, offsets: Array, sizes: Array, places: Array, memory: Array) -> None:
    """Raises OSError, also where the file ends early."""
    unchecked = np.array([descriptor, -1, 0, len(offsets)], np.int64)
    if kernel.loops.read(unchecked, offsets, sizes, places, memory):
        return
    # Once more, to learn why.
    for offset, size, place in zip(offsets.tolist(), sizes.tolist(), places.tolist(), strict=True):
        end = place + size
        while place < end:
            if not (count := os.preadv(descriptor, [memory.data[place:end]], offset)):
                raise OSError(f"it ends before byte {offset + end - place}")
            offset, place = offset + count, place + count
