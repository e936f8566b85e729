"""Exclusive use of a socket path.

ZeroMQ binds over a live socket, and even over a regular file, without a word. So a daemon first
takes a lock beside the path. The kernel drops it with the process, so stale files block nothing.
"""

import contextlib
import fcntl
import glob
import os
import stat

from h5prefetch import addresses
from h5prefetch.errors import ConfigError


class Claim:
    def __init__(self, path: str, shared: bool = False) -> None:
        """With `shared`, other users may reach the path, and the listener decides who is let in."""
        self.path = path
        directory = os.path.dirname(path)
        if directory == addresses.private_directory():
            addresses.make_private_directory()
        try:
            os.makedirs(directory, 0o755 if shared else 0o700, exist_ok=True)
            self._fd = self._lock()
        except BlockingIOError:
            raise ConfigError(
                f"another h5prefetchd is already running on {path}; stop it, or choose another "
                "--socket"
            ) from None
        except OSError as error:
            raise ConfigError(
                f"cannot listen on {path}: {error.strerror}; choose a --socket in a folder that "
                "this user can write to"
            ) from None
        for each in (path, addresses.side_socket(path)):
            with contextlib.suppress(FileNotFoundError):
                if not stat.S_ISSOCK(os.lstat(each).st_mode):
                    self._unlock()
                    raise ConfigError(f"{each} exists and is not a socket; choose another --socket")
                os.unlink(each)

    def release(self) -> None:
        for path in (addresses.side_socket(self.path), self.path):
            with contextlib.suppress(OSError):
                os.unlink(path)
        self._unlock()

    def _lock(self) -> int:
        path = addresses.lock_file(self.path)
        while True:
            fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            try:
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                # A daemon that was just leaving may have removed the file that is now locked.
                with contextlib.suppress(FileNotFoundError):
                    if os.path.samestat(os.fstat(fd), os.stat(path)):
                        return fd
            except BaseException:
                os.close(fd)
                raise
            os.close(fd)

    def _unlock(self) -> None:
        with contextlib.suppress(OSError):
            os.unlink(addresses.lock_file(self.path))
        os.close(self._fd)


def sweep_private_sockets() -> None:
    """Remove what killed private daemons have left."""
    for lock in glob.glob(addresses.lock_file(addresses.private_directory() + "/job-*.sock")):
        with contextlib.suppress(ConfigError):
            Claim(lock.removesuffix(addresses.lock_file(""))).release()
