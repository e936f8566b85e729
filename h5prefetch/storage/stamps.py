"""The stamps of local files, and checks that a file is still the one that was described.

The marks are the modification time, the change time, the inode, and a hash of the mode, owner and
links. `cp -p` and `rsync -t` set the first back, and network and FUSE mounts renumber the inode.
The device is left out, since a reboot may renumber it.

A remote file has only the first mark, a digest of what its server says of it.
"""

import contextlib
import os
from collections.abc import Iterable

from h5prefetch.errors import ChangedError, Error, TouchedError
from h5prefetch.model.layout import Stamp
from h5prefetch.model.urls import is_url
from h5prefetch.storage.remote import current

FileId = tuple[int, int]
"""One file under any of its names, for as long as it is mounted."""


def stamp_of(path: bytes, stat: os.stat_result) -> Stamp:
    """`path` is absolute, with symlinks resolved."""
    access = hash((stat.st_mode, stat.st_uid, stat.st_gid, stat.st_nlink))
    return Stamp(path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino, access)


def is_open_as(stamp: Stamp, descriptor: int) -> bool:
    """Whether that very file was opened by the stamp's path, and is unchanged."""
    return _matches(stamp, os.fstat(descriptor))


def check_read(stamp: Stamp, descriptor: int) -> None:
    """Raises unless what was just read through the descriptor is of the stamp's version."""
    stat = os.fstat(descriptor)
    # Not every file system sets the times of a file that was removed or replaced.
    if not _matches(stamp, stat) or not (stat.st_nlink or is_current(stamp)):
        raise changed(stamp)


def is_current(stamp: Stamp) -> bool:
    """Whether the stamp's path still leads to that file, unchanged."""
    if is_url(stamp.path):
        return True  # Each fetch is conditional, and fails by itself.
    now = _look(stamp.path, stamp)
    return now is not None and now.is_like(stamp)


def leads_to(path: bytes, stamp: Stamp) -> bool:
    """Stricter, for where a mistaken no only costs time: the inode must be the same too."""
    if is_url(path):
        with contextlib.suppress(Error):
            return current.get().look([path], None) == [stamp]
    return _look(path, stamp) == stamp


def are_versions(one: Stamp, other: Stamp) -> bool:
    """Whether these may be one file at two times, or under two names."""
    return one.instance_mark == other.instance_mark != 0 and one != other


def changed(stamp: Stamp) -> ChangedError:
    now = _look(stamp.path, stamp)
    kind = TouchedError if now is not None and now.outline == stamp.outline else ChangedError
    return kind(
        f"{os.fsdecode(stamp.path)} was changed or removed while it was being read. "
        "Let its writer finish, then make a new Loader"
    )


def file_ids(stamps: Iterable[Stamp]) -> list[FileId]:
    """Of those that still exist."""
    ids = []
    for path in {stamp.path for stamp in stamps if not is_url(stamp.path)}:
        with contextlib.suppress(OSError):
            stat = os.stat(path)
            ids.append((stat.st_dev, stat.st_ino))
    return ids


def open_stamped(stamp: Stamp) -> int:
    """A descriptor to read a local file through. Raises OSError, also if the file has changed."""
    # Without O_NONBLOCK, a FIFO put in the file's place would hold this thread for ever.
    descriptor = os.open(stamp.path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    try:
        if not is_open_as(stamp, descriptor):
            raise changed(stamp)
        os.set_blocking(descriptor, True)
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor


def _matches(stamp: Stamp, stat: os.stat_result) -> bool:
    return (
        stat.st_ctime_ns == stamp.status_mark
        and stat.st_mtime_ns == stamp.content_mark
        and stat.st_size == stamp.size
    )


def _look(path: bytes, stamp: Stamp) -> Stamp | None:
    try:
        return None if is_url(path) else stamp_of(stamp.path, os.stat(path))
    except OSError:
        return None
