"""`h5prefetchd` on slow storage: every positional read takes 2 ms longer."""

import os
import time
from functools import partial
from typing import Any

import numpy as np

from h5prefetch.cli.daemon import main
from h5prefetch.model.arrays import Array
from h5prefetch.native import kernel

DELAY = 0.002


def slow_preadv(*arguments: Any, preadv: Any = os.preadv) -> int:
    time.sleep(DELAY)
    return preadv(*arguments)


def slow_read(
    files: Array, offsets: Array, sizes: Array, places: Array, memory: Array, read: Any
) -> bool:
    """The kernel makes its reads one after another, and joins those that follow each other."""
    joined = (offsets[:-1] + sizes[:-1] == offsets[1:]) & (places[:-1] + sizes[:-1] == places[1:])
    time.sleep(DELAY * (len(offsets) - np.count_nonzero(joined)))
    return read(files, offsets, sizes, places, memory)


if __name__ == "__main__":
    os.preadv = slow_preadv
    if kernel.loops:
        kernel.loops.read = partial(slow_read, read=kernel.loops.read)
    main()
