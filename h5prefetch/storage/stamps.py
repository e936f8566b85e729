"""Checks that a file is still the one that was described."""

import os

from h5prefetch.errors import ChangedError, TouchedError
from h5prefetch.model.layout import Stamp


def is_current(stamp: Stamp) -> bool:
    """Whether the stamp's path still leads to that file, unchanged."""
    now = _look(stamp.path, stamp)
    return now is not None and now.is_like(stamp)


def leads_to(path: bytes, stamp: Stamp) -> bool:
    """Stricter, for where a mistaken no only costs time: the inode must be the same too."""
    return _look(path, stamp) == stamp


def changed(stamp: Stamp) -> ChangedError:
    now = _look(stamp.path, stamp)
    kind = TouchedError if now is not None and now.outline == stamp.outline else ChangedError
    return kind(
        f"{os.fsdecode(stamp.path)} was changed or removed while it was being read. "
        "Let its writer finish, then make a new Loader"
    )


def _look(path: bytes, stamp: Stamp) -> Stamp | None:
    try:
        return Stamp.of(stamp.path, os.stat(path))
    except OSError:
        return None
