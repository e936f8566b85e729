"""Checks that a file is still the one that was described."""

import os

from h5prefetch.errors import ChangedError
from h5prefetch.layout import Stamp


def is_current(stamp: Stamp, path: bytes | None = None) -> bool:
    """Whether `path`, by default the stamp's own, still leads to that file, unchanged."""
    try:
        return stamp.matches(os.stat(path or stamp.path))
    except OSError:
        return False


def changed(stamp: Stamp) -> ChangedError:
    return ChangedError(
        f"{os.fsdecode(stamp.path)} was changed or removed while it was being read. "
        "Let its writer finish, then make a new Dataset"
    )
