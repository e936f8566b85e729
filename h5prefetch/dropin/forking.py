"""A throwaway copy of this process, in the same state down to its random generators."""

import contextlib
import gc
import os
import random
import signal
import sys
import warnings
import weakref

import torch

from h5prefetch.dropin.seal import seal

UNSEALED = 77
"""The exit status of a copy that could not be sealed, and has run nothing."""


class Copy:
    """The parent's hold on it. The copy ends with this object."""

    def __init__(self, pid: int) -> None:
        self.end = weakref.finalize(self, _end, pid, os.getpid())
        """Gives the exit status, the first time."""


def fork(*keep: int) -> Copy | None:
    """None in the copy, which is sealed but for these descriptors and must end by `os._exit`."""
    state = random.getstate()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # A copy that threads have left stuck is only killed.
        pid = os.fork()
        if not pid:
            _prepare(keep)
            random.setstate(state)  # Python seeds it anew in a child.
    return Copy(pid) if pid else None


def _prepare(keep: tuple[int, ...]) -> None:
    try:
        gc.freeze()  # Collecting would write to every inherited page.
        seal(keep)
        sys.settrace(None)  # A debugger's breakpoint would wait for ever.
        torch.set_num_threads(1)  # OpenMP's threads have not come along.
    except BaseException:
        os._exit(UNSEALED)


def _end(pid: int, parent: int) -> int | None:
    if os.getpid() == parent:
        # Somebody else may have collected it, and then the number is no longer ours to signal.
        with contextlib.suppress(ChildProcessError):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if not ended:
                os.kill(pid, signal.SIGKILL)
                status = os.waitpid(pid, 0)[1]
            return os.waitstatus_to_exitcode(status)
    return None
