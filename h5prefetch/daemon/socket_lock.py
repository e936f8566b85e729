"""Exclusive use of a socket path.

A killed daemon leaves its sockets behind, and a live one's must not be removed. So a daemon first
takes a lock beside the path. The kernel drops it with the process, so stale files block nothing.
"""

import contextlib
import errno
import glob
import os
import socket
import stat

from h5prefetch.errors import ConfigError
from h5prefetch.wire import addresses


class SocketLock:
    def __init__(self, path: str, shared: bool = False, lock: int | None = None) -> None:
        """With `shared`, other users may reach the path. `lock` is one that is held already."""
        self.path = path
        try:
            self._lock = _take(path, shared) if lock is None else lock
            try:
                _remove_stale_sockets(path)
            except BaseException:
                addresses.remove_lock(path, self._lock)
                raise
        except OSError as error:
            raise ConfigError(
                f"cannot listen on {path}: {error.strerror or error}; choose a --socket in a "
                "folder that this user can write to"
            ) from None

    def release(self) -> None:
        for path in (addresses.side_socket(self.path), self.path):
            with contextlib.suppress(OSError):
                os.unlink(path)
        addresses.remove_lock(self.path, self._lock)


def sweep_private_sockets(directory: str) -> None:
    """Remove what killed private daemons have left."""
    for lock in glob.glob(addresses.lock_file(glob.escape(directory) + "/job-*.sock")):
        with contextlib.suppress(ConfigError):
            SocketLock(lock.removesuffix(addresses.lock_file(""))).release()


def _take(path: str, shared: bool) -> int:
    directory = os.path.dirname(path)
    if directory == addresses.private_directory():
        addresses.make_private_directory()
    umask = os.umask(0o022 if shared else 0o077)
    try:
        os.makedirs(directory, exist_ok=True)
    finally:
        os.umask(umask)
    if (lock := addresses.take_lock(path)) is None:
        raise _taken(path)
    return lock


def _remove_stale_sockets(path: str) -> None:
    kinds = {addresses.side_socket(path): socket.SOCK_SEQPACKET, path: socket.SOCK_STREAM}
    found = {each: kind for each, kind in kinds.items() if os.path.lexists(each)}
    for each in found:
        if not stat.S_ISSOCK(os.lstat(each).st_mode):
            raise ConfigError(f"{each} exists and is not a socket; choose another --socket")
    if any(map(_is_live, found, found.values())):
        raise _taken(path)
    for each in found:
        os.unlink(each)


def _is_live(path: str, kind: socket.SocketKind) -> bool:
    """The lock is no proof alone: a cleaner of /tmp may have removed it under a running daemon."""
    with socket.socket(socket.AF_UNIX, kind) as probe:
        probe.setblocking(False)
        # A listener of another type answers EPROTOTYPE. Under gVisor, so does a dead one.
        return probe.connect_ex(path) in (0, errno.EAGAIN, errno.EPROTOTYPE)


def _taken(path: str) -> ConfigError:
    return ConfigError(
        f"another h5prefetchd is already running on {path}; stop it, or choose another --socket"
    )
