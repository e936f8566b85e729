"""Makes what has been written to one file outlast a power cut."""

import errno
import os
import threading


class Disk:
    """The storage under the file `fd`, which the caller owns."""

    def __init__(self, name: str, fd: int) -> None:
        self.at_stake = os.fstat(fd).st_size > 0
        """Whether the file holds anything that a power cut must not take."""
        self._fd = fd
        self._folder: str | None = os.path.dirname(os.path.realpath(name))
        self._lock = threading.Lock()
        self._error: OSError | None = None

    def barrier(self) -> None:
        """Keep later writes from reaching the disk before earlier ones, where that matters."""
        if self.at_stake:
            self.sync()

    def sync(self) -> None:
        with self._lock:
            # Linux reports a lost write just once, and the next sync succeeds without it.
            if self._error is not None:
                raise self._error
            try:
                _sync(self._fd)
                # Even for a file that was there already: whoever made it may not have done so.
                if self._folder is not None:
                    _sync_folder(self._folder)
                    self._folder = None
            except OSError as error:
                self._error = error
                raise


def _sync(fd: int) -> None:
    try:
        os.fsync(fd)
    except OSError as error:
        if error.errno not in (
            errno.EINVAL,
            errno.ENOSYS,
            errno.EOPNOTSUPP,
        ):  # It has no such call.
            raise


def _sync_folder(folder: str) -> None:
    try:
        fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    except (FileNotFoundError, PermissionError):  # It has been moved, or may not be listed.
        return
    try:
        _sync(fd)
    finally:
        os.close(fd)
