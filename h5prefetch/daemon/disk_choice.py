"""Where the disk cache goes and how large it may be, from the settings and the machine."""

import os
import tempfile
from typing import NamedTuple

from h5prefetch.daemon.config import Config
from h5prefetch.model import machine
from h5prefetch.model.sizes import parse_size
from h5prefetch.storage.cache_folder import make_folder, usable_bytes

TURN_ON = (
    "name a folder on a local disk with H5PREFETCH_CACHE_DIR, --cache-dir or [cache] directory"
)
SET_SIZE = "H5PREFETCH_DISK_CACHE, --disk-cache or [cache] disk"
_LOCAL_DISKS = {"ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "bcachefs", "overlay"}
_HIDDEN_QUOTAS = {"KUBERNETES_SERVICE_HOST": "a Kubernetes pod", "_CONDOR_SCRATCH_DIR": "HTCondor"}
"""Where a job that writes too much is ended, at a limit that it cannot see."""


class DiskChoice(NamedTuple):
    folder: str = ""
    named: bool = False
    limit: int = 0
    off: str = ""
    """Why there is no disk cache and what to do about it, if there is none."""
    failed: bool = False
    """Whether that is against the user's wish."""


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
            os.close(os.open(folder, os.O_RDWR | os.O_TMPFILE, 0o600))
        free = usable_bytes(folder, named)
    except OSError as error:
        return DiskChoice(
            off=f"{folder} cannot be used ({error}); {TURN_ON}", failed=named or not auto
        )
    return DiskChoice(folder, named, free // 2 if auto else parse_size(config.disk_cache, free))


def _why_unsafe(folder: str) -> str:
    for variable, place in _HIDDEN_QUOTAS.items():
        if variable in os.environ:
            return f"this is {place}, where a job may be ended for what it writes"
    kind = machine.file_system(folder)
    return "" if kind in _LOCAL_DISKS else f"{folder} is on {kind}, and not on a local disk"
