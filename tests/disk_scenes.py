"""A file many times the memory, for the tests of the disk cache."""

import contextlib
import glob
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from daemons import until, write
from processes import preloading

from h5prefetch import Dataset, Index, Loader

IMAGES = np.random.default_rng(0).integers(0, 256, (1000, 40, 40, 3), np.uint8)
BUDGET = 1 << 20
"""Less than one band."""
CHUNKS = 4 * 4 * 4 * 3


def on_write(code):
    """A daemon's prelude. The code defines `verdict(size)`, for each write to the disk cache.

    That gives None to go on, an errno to fail, or -1 to lose the write in silence.
    """
    return f"""{preloading("watched_writes.c")}
import ctypes, errno
{code}
@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_size_t)
def before_write(descriptor, size):
    path = os.readlink(f"/proc/self/fd/{{descriptor}}")
    return (".h5prefetch/" in path or "/#" in path) and verdict(size) or 0
pointer = ctypes.c_void_p.in_dll(ctypes.CDLL(None), "before_write")
pointer.value = ctypes.cast(before_write, ctypes.c_void_p).value
"""


def images_file(path, values=IMAGES):
    return write(path, x=(values, {"chunks": (250, 10, 10, 1), "compression": "lzf"}))


def epoch(loader, right=IMAGES, midway=None):
    """Check a whole epoch of values and indices. `midway` is called after the tenth batch."""
    seen = 0
    for step, (values, numbers) in enumerate(loader):
        np.testing.assert_array_equal(values, right[numbers])
        seen += len(numbers)
        if step == 9 and midway:
            midway()
    assert seen == len(right)


def rank(daemon, path, number, world_size, right=IMAGES, stay=lambda: True):
    """Check one rank's epoch, and give its figures. Its loader stays open until `stay` holds."""
    data = Dataset(path, ("x", Index()), socket=daemon.socket)
    options = {"shuffle": True, "seed": 0, "shard": (number, world_size)}
    with Loader(data, len(right) // 100, **options) as loader:
        for values, numbers in loader:
            np.testing.assert_array_equal(values, right[numbers])
        until(stay, stay.__name__)
        return loader.stats()


def job(daemons, paths, right=IMAGES):
    """A rank on each daemon, all at once."""
    with ThreadPoolExecutor(count := len(daemons)) as pool:
        return list(pool.map(rank, daemons, paths, range(count), [count] * count, [right] * count))


def decodes(daemon):
    """Of each chunk of an `images_file`."""
    return daemon.status()["chunks_decoded"] / CHUNKS


def cache_files(folder, pattern="*.segment"):
    """Unlike `Path.glob`, this passes over an entry that a daemon removes meanwhile."""
    return sorted(folder / name for name in glob.glob(f"*.h5prefetch/{pattern}", root_dir=folder))


def await_rest(folder):
    until(lambda: not cache_files(folder, "*.user"), "all daemons to leave the folder")


def bytes_in(paths):
    """Of those that are still there."""
    total = 0
    for path in paths:
        with contextlib.suppress(FileNotFoundError):
            total += path.stat().st_size
    return total


def folder_bytes(folder):
    return bytes_in(cache_files(folder, "*"))


def open_cache_files(daemon):
    """Paths that lead to the daemon's temporary files."""
    found = []
    for path in Path(f"/proc/{daemon.process.pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if int(path.name) > 2 and "/#" in os.readlink(path):
                found.append(path)
    return found
