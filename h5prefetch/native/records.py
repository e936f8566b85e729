"""The records that the compiled loops take. Each is a line of int64, and these are its columns.

`_decode.c` and `_place.h` have the same members in the same order.
"""

from typing import Any

import numpy as np

from h5prefetch.native import kernel


class Chunk:
    """Where a chunk is stored, and how it is decoded."""

    COLUMNS = 12
    FILE, FILE_SIZE, NBYTES = range(3)
    LIMIT = 3
    """The most bytes that it can be stored in, or `CONTIGUOUS`."""
    CODEC, INFLATES, SHUFFLED = range(4, 7)
    """A position in the job's codecs or -1, whether that only inflates, and as in `Pipeline`."""
    OFFSET, SIZE = 7, 8
    AT, STAGED = 9, 10
    """Where its values go, and where its stored bytes do: -1 if those are the values."""
    STATUS = 11

    SOUND, IMPLAUSIBLE, FAILED, UNWRITTEN, INDIRECT = range(5)
    """The statuses. Python gives the values of any chunk that is not sound."""
    CONTIGUOUS = (1 << 63) - 1
    """Marks a block of contiguous data, which may be cut short and counts as no decode."""


class Link:
    """What one block gives to one destination."""

    COLUMNS = 10
    CHUNK, AT = 0, 1
    """Its position in a job's chunks, or else where it starts in its source."""
    FORM, NUMBER, MODE = range(2, 5)
    """Where its form starts, and its number in that form's grid."""
    FIRST, STOP = 5, 6
    """Its range of the destination's positions and places."""
    PLACE, WIDTH = 7, 8
    """Added to each place, and for `BAND` and `SLAB` the bytes from one row to the next."""
    LAST = 9
    """Whether the destination is to be flushed after it."""

    ROWS, BOXES, REPEATING_BOXES = range(3)
    """Modes whose positions are rows within the band, or starts and stops within the part."""
    BAND, SLAB = 3, 4
    """All the band's rows: finished, or with this chunk's share of each lying end to end."""
    FROM_SLAB = 5
    """The way back. Its positions are where the slab's rows start, in bytes.

    With a width of 2 to 4 it stands for so many columns, which each give one byte of every pixel.
    """


_TYPES = ["b1", "f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"]


def cast_code(stored: np.dtype[Any], wanted: np.dtype[Any]) -> int | None:
    """0 if there is nothing to do, and None if it is for NumPy to do."""
    if stored == wanted:
        return 0
    source, target = stored.str[1:], wanted.str[1:]
    if source not in _TYPES or target not in _TYPES or not wanted.isnative:
        return None
    count = len(_TYPES)
    code = ((not stored.isnative) * count + _TYPES.index(source)) * count + _TYPES.index(target)
    return code if kernel.loops.can_cast(code) else None
