"""Where the disk cache goes and how large it may be, from the settings and the machine."""

import hashlib
import os
import re
import tempfile
import threading
from typing import NamedTuple

from h5prefetch.daemon.claims import Claim
from h5prefetch.daemon.config import Config
from h5prefetch.model.sizes import parse_size
from h5prefetch.storage.cache_entry import LOCAL_DISKS, is_local, make_folder
from h5prefetch.storage.cache_folder import CacheFolder
from h5prefetch.system import machine

TURN_ON = (
    "name a folder on a local disk with H5PREFETCH_CACHE_DIR, --cache-dir or [cache] directory"
)
SET_SIZE = "H5PREFETCH_DISK_CACHE, --disk-cache or [cache] disk"
_HIDDEN_QUOTAS = {"KUBERNETES_SERVICE_HOST": "a Kubernetes pod", "_CONDOR_SCRATCH_DIR": "HTCondor"}
"""Where a job that writes too much is ended, at a limit that it cannot see."""
_LAST_SHARE, _LAST_BYTES = 20, 10 << 30
"""Even a cache of a given size leaves one part in so many of the space, or so many bytes."""
_SAID = re.compile(rb"(\w+) (\d+) (\d+)")
"""What a daemon tells the others: its folder, what that has reserved, and what is written."""


class DiskChoice(NamedTuple):
    folder: str = ""
    named: bool = False
    limit: int = 0
    off: str = ""
    """Why there is no disk cache and what to do about it, if there is none."""
    failed: bool = False
    """Whether that is against the user's wish."""
    auto: bool = False
    local: str = ""
    """A folder on this node's own disk, if the named one is on a shared file system."""


class Space:
    """Keeps a folder's limit in step with its disk. It blocks, and raises OSError.

    By default, all of a user's caches on one disk together get half of the space that would be free
    without them. So they give space back as other programs take it. Each may have an equal part,
    and whatever the others do not use.
    """

    def __init__(self, folder: CacheFolder, most: int | None, auto: bool) -> None:
        self.folder, self._most, self._lock = folder, most, threading.Lock()
        self._claim = Claim(f"disk {os.stat(folder.path).st_dev}") if auto else None
        name = os.fsencode(os.path.realpath(folder.path)) if folder.named else os.urandom(8)
        self._name = hashlib.blake2b(name, digest_size=8).hexdigest().encode()
        self.has_claimed = False
        """Whether the others have been told of space that is taken."""

    def update(self) -> None:
        with self._lock:
            folder, written = self.folder, self.folder.written()
            usable = folder.free() + written
            limit = usable - min(usable // _LAST_SHARE, _LAST_BYTES)
            if self._claim:
                said = map(_SAID.fullmatch, self._claim.others())
                others = {each[1]: (int(each[2]), int(each[3])) for each in said if each}
                amounts = [pair for name, pair in others.items() if name != self._name and pair[0]]
                total = (usable + sum(written for _, written in amounts)) // 2
                fair, rest = total // (1 + len(amounts)), total - sum(pair[0] for pair in amounts)
                limit = min(limit, max(fair, rest))
            folder.limit = limit if self._most is None else min(limit, self._most)
            folder.least_free = min((usable - folder.limit) // 2, usable // 8)
            if folder.is_in_use and folder.reserved > folder.limit:
                folder.fit()
            if self._claim:
                self.has_claimed = folder.is_in_use
                self._claim.say(
                    b"%s %d %d" % (self._name, folder.reserved * self.has_claimed, written)
                )

    def close(self) -> None:
        if self._claim:
            self._claim.close()


def choose(config: Config) -> DiskChoice:
    """A named folder is made if it is missing."""
    auto, named = config.disk_cache == "auto", config.cache_dir is not None
    if not auto and not parse_size(config.disk_cache, 1 << 60):
        return DiskChoice(off=f"it is set to 0; give it a size, or auto, with {SET_SIZE}")
    folder = config.cache_dir or "the temporary folder"
    try:
        if named:
            make_folder(folder)
        else:
            folder = tempfile.gettempdir()
            if auto and (reason := _why_unsafe(folder)):
                return DiskChoice(off=f"{reason}; {TURN_ON}")
            tempfile.TemporaryFile(dir=folder).close()
        found = CacheFolder(folder, named, 0)
        free = found.free() + found.used
    except OSError as error:
        return DiskChoice(
            off=f"{folder} cannot be used ({error}); {TURN_ON}", failed=named or not auto
        )
    limit = free // 2 if auto else parse_size(config.disk_cache, free)
    return DiskChoice(folder, named, limit, auto=auto, local=_local(folder) if named else "")


def _local(named: str) -> str:
    try:
        return "" if is_local(named) or _why_unsafe(folder := tempfile.gettempdir()) else folder
    except OSError:
        return ""  # There is no temporary folder.


def _why_unsafe(folder: str) -> str:
    for variable, place in _HIDDEN_QUOTAS.items():
        if variable in os.environ:
            return f"this is {place}, where a job may be ended for what it writes"
    kind = machine.file_system(folder)
    return "" if kind in LOCAL_DISKS else f"{folder} is on {kind}, and not on a local disk"
