"""Tells one state of a local file from the next, on one machine, for the price of a `stat`."""

import os
import time
from typing import Any

Version = tuple[int, int, int, int, int, int]
"""Writing to a file, replacing it and removing it all change this."""


def version_of(stat: os.stat_result) -> Version:
    return stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_nlink


def version_at(path: Any) -> Version | None:
    try:
        return version_of(os.stat(path))
    except (OSError, ValueError):
        return None


def unsettled_seconds(version: Version) -> float:
    """For how long a further write may not show. Times go by the kernel's ticks, or by seconds."""
    changed = version[4]
    age, tick = (time.time_ns() - changed) / 1e9, 0.01 if changed % 10**9 else 2.0
    return tick - age if abs(age) < tick else 0.0
