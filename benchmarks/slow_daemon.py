"""`h5prefetchd` on slow storage: every positional read takes 2 ms longer."""

import os
import time
from typing import Any

from h5prefetch.cli.daemon import main
from h5prefetch.hdf5.posix_reader import PosixReader

DELAY = 0.002
_preadv = os.preadv


def slow_preadv(descriptor: int, buffers: Any, offset: int, flags: int = 0) -> int:
    time.sleep(DELAY)
    return _preadv(descriptor, buffers, offset, flags)


if __name__ == "__main__":
    # The kernel's own reads would pass the wrapper by.
    PosixReader.read_many = lambda *_: False
    os.preadv = slow_preadv
    main()
