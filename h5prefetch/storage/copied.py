"""The form of a data file's copy in the disk cache: a checksum for each page, and then its bytes.

The daemon writes it, and clients read it through a descriptor that it has lent.
"""

import os

import numpy as np

from h5prefetch.model.arrays import Array, round_up
from h5prefetch.model.strips import MARK_BYTES
from h5prefetch.native import runs
from h5prefetch.storage.cache_segment import Runs

PAGE = 4096


def marks_bytes(size: int) -> int:
    return round_up((size // PAGE + 1) * MARK_BYTES, PAGE)


def pages(shift: int, size: int, start: int, stop: int) -> Runs:
    """Those from `start`, which begins one, of a file of that size whose bytes lie at `shift`."""
    places = np.arange(0, stop - start, PAGE)
    offsets, sizes = places + (shift + start), np.minimum(stop - start - places, PAGE)
    marks = (places + start) // PAGE * MARK_BYTES + (shift - marks_bytes(size))
    return Runs(offsets, sizes, places, marks, offsets)


def read(descriptor: int, shift: int, size: int, offset: int, into: Array) -> None:
    """Raises OSError unless every byte is the one that was copied."""
    start, stop = offset // PAGE * PAGE, min(size, round_up(offset + into.nbytes, PAGE))
    wanted, data = pages(shift, size, start, stop), np.empty(max(0, stop - start), np.uint8)
    if offset + into.nbytes > size or os.preadv(descriptor, [data.data], shift + start) < len(data):
        raise OSError("the copy is too short")
    sums = runs.checksums(data, wanted.places, wanted.sizes, wanted.seeds).tobytes()
    if os.pread(descriptor, len(sums), int(wanted.marks[0])) != sums:
        raise OSError("a checksum is wrong")
    into.reshape(-1).view(np.uint8)[:] = data[offset - start :][: into.nbytes]
