"""Notices files that are open for writing. It takes no lock, so it can block no writer."""

import os
import re
from collections.abc import Iterable

from h5prefetch.model.layout import Layout
from h5prefetch.storage import stamps

_EXCLUSIVE_LOCK = re.compile(rb"^\d+: FLOCK +\w+ +WRITE +(-?\d+) +(\w+):(\w+):(\d+)", re.MULTILINE)


def unfinished(layouts: Iterable[Layout], ignored_pid: int | None = None) -> str:
    """A warning that names a file which is being written, or else nothing."""
    locks = _exclusive_locks()
    for layout in layouts:
        if layout.streamed:
            return _warning(layout.file.path, "a SWMR writer, or was never closed by one")
        for stamp in (layout.file, *layout.depends):
            for device, pid in locks.get(stamp.instance_mark, ()):
                # On btrfs and overlays, stat makes up a device that the list of locks lacks.
                own = stamps.device(stamp)
                if pid != ignored_pid and own is not None and (device == own or not os.major(own)):
                    return _warning(stamp.path, f"process {pid}" if pid > 0 else "another process")
    return ""


def _exclusive_locks() -> dict[int, list[tuple[int, int]]]:
    """By inode, the device and the holder. HDF5 holds such a lock while it may write."""
    try:
        with open("/proc/locks", "rb") as file:
            text = file.read()
    except OSError:
        return {}
    locks: dict[int, list[tuple[int, int]]] = {}
    for pid, major, minor, inode in _EXCLUSIVE_LOCK.findall(text):
        device = os.makedev(int(major, 16), int(minor, 16))
        locks.setdefault(int(inode), []).append((device, int(pid)))
    return locks


def _warning(path: bytes, writer: str) -> str:
    return (
        f"{path.decode(errors='backslashreplace')} is open for writing in {writer}, so what has "
        "not been flushed yet reads as zeros or fill values; let the writer close it first"
    )
