"""The form of a data file's copy in the disk cache: a checksum for each page, and then its bytes.

The daemon writes it, and clients read it through a descriptor that it has lent.
"""

import numpy as np

from h5prefetch.model.arrays import Array, round_up
from h5prefetch.model.strips import MARK_BYTES
from h5prefetch.storage.cache_segment import read_blocks

PAGE = 4096


def marks_bytes(size: int) -> int:
    return round_up((size // PAGE + 1) * MARK_BYTES, PAGE)


def pages(shift: int, size: int, start: int) -> tuple[int, int, int, int]:
    """The `Blocks` from `start`, which begins one, of a file whose bytes lie at `shift`."""
    marks = shift - marks_bytes(size) + start // PAGE * MARK_BYTES
    return shift + start, marks, (shift + start) // PAGE, PAGE


def read(descriptor: int, shift: int, size: int, offset: int, into: Array) -> None:
    """Raises OSError unless every byte is the one that was copied."""
    if offset + into.nbytes > size:
        raise OSError("the copy is too short")
    start, stop = offset // PAGE * PAGE, min(size, round_up(offset + into.nbytes, PAGE))
    data = read_blocks(descriptor, *pages(shift, size, start), stop - start)
    into.reshape(-1).view(np.uint8)[:] = data[offset - start :][: into.nbytes]
