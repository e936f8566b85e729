"""Refuses a file that is open for writing, since what has not been flushed would read as zeros."""

import fcntl
import os

from h5prefetch.errors import ChangedError


def locks_count() -> bool:
    """HDF5's own switch, for file systems whose locks hang or outlive their holders."""
    return os.environ.get("HDF5_USE_FILE_LOCKING") not in ("FALSE", "0")


def refuse_if_locked(path: bytes) -> None:
    """Try HDF5's kind of lock, and drop it at once. SWMR writers and our `Writer` let it pass."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    except OSError:
        return  # Whoever opens it next says why.
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        raise being_written(
            path, "if only a stale lock is left of it, set HDF5_USE_FILE_LOCKING=FALSE"
        ) from None
    except OSError:
        pass  # Some cluster file systems have no locks.
    finally:
        os.close(descriptor)


def being_written(path: bytes, otherwise: str) -> ChangedError:
    return ChangedError(
        f"{os.fsdecode(path)} is open for writing, so what has not been flushed would read as "
        f"zeros. Close the file where it is being written, or write it in SWMR mode; {otherwise}"
    )
