"""`h5prefetchd` on slow storage: every positional read takes 2 ms longer."""

import errno
import os
import time
from typing import Any

from h5prefetch.cli.daemon import main

DELAY = 0.002
_preadv = os.preadv


def slow_preadv(descriptor: int, buffers: Any, offset: int, flags: int = 0) -> int:
    if flags & os.RWF_NOWAIT:
        raise BlockingIOError(errno.EAGAIN, "slow storage has nothing at hand")
    time.sleep(DELAY)
    return _preadv(descriptor, buffers, offset, flags)


if __name__ == "__main__":
    os.preadv = slow_preadv
    main()
