"""Every change to a file is noticed, and what leaves its values alone ends no run."""

import os
import shutil
import subprocess
import time
from pathlib import Path

import h5py
import numpy as np
import pytest
from daemons import FALLBACK, id_file, until, write

from h5prefetch import Attr, Dataset, Loader

STORAGE = pytest.mark.parametrize(
    "options", [{}, {"chunks": (4, 8192), "compression": "lzf"}, FALLBACK], ids=str
)
RENUMBER_INODES = """
import itertools, os, types
numbers = itertools.count(1 << 40)
def renumbering(real):
    def stat(*arguments, **options):
        found = real(*arguments, **options)
        if os.path.stat.S_ISREG(found.st_mode) and found.st_size > 1 << 20:
            names = (name for name in dir(found) if name.startswith("st_"))
            found = types.SimpleNamespace(**{name: getattr(found, name) for name in names})
            found.st_ino = next(numbers)
        return found
    return stat
os.stat, os.fstat = renumbering(os.stat), renumbering(os.fstat)
"""


def ids(batches):
    return [number for batch in batches for number in batch[:, -1].tolist()]


def test_the_next_epoch_notices_any_one_of_many_cached_files(daemon, tmp_path):
    for number in range(1000):
        id_file(tmp_path / f"{number}.h5", 2, first=2 * number, compression="gzip")
    with Loader(Dataset(tmp_path / "*.h5", "x"), 500) as loader:
        assert ids(loader) == ids(loader) == list(range(2000))
        id_file(tmp_path / "900.h5", 2, compression="gzip")
        with pytest.raises(OSError, match=r"900\.h5 was changed"):
            next(iter(loader))


@pytest.mark.parametrize("options", [{}, {"chunks": (4, 8)}], ids=str)
def test_a_copy_that_keeps_size_and_time_is_read_anew(daemon, file, options):
    other = id_file(file.with_name("other.h5"), 20, first=100, **options)
    before = id_file(file, 20, **options).stat()
    os.utime(other, ns=(before.st_atime_ns, before.st_mtime_ns))
    data = Dataset(file, "x")
    with Loader(data, 4) as loader:
        assert ids(loader) == ids([data[:]]) == list(range(20))
        shutil.copy2(other, file)
        after = file.stat()
        assert (after.st_ino, after.st_size) == (before.st_ino, before.st_size)
        assert after.st_mtime_ns == before.st_mtime_ns
        assert ids(loader) == ids([data[:]]) == list(range(100, 120))
    assert ids(Loader(Dataset(file, "x"), 4)) == list(range(100, 120))


@STORAGE
@pytest.mark.parametrize("touch", ["chmod", "link"])
def test_a_file_that_is_only_touched_ends_no_run(tight_daemon, file, options, touch):
    options = {"chunks": (4, 8192), **options} if options else {}
    data = Dataset(id_file(file, 256, width=8192, **options), "x", socket=tight_daemon.socket)
    seen = []
    with Loader(data, 2) as loader:
        for _ in range(2):
            for batch in loader:
                seen += ids([batch])
                if len(seen) % 128 == 0 and touch == "chmod":
                    file.chmod(file.stat().st_mode ^ 0o004)
                elif len(seen) % 128 == 0:
                    os.link(file, file.with_name(f"{len(seen)}.link"))
    assert seen == [*range(256), *range(256)]
    assert data[7][0] == 7


@STORAGE
def test_a_mount_that_renumbers_inodes_ends_no_run(start_daemon, file, options):
    start_daemon("2MiB", prelude=RENUMBER_INODES)
    values = np.random.default_rng(0).integers(0, 1 << 30, (128, 8192), "i4")
    options = {"chunks": (4, 8192), **options} if options else {}
    with Loader(Dataset(write(file, x=(values, options)), "x"), 2) as loader:
        assert ids(loader) == ids(loader) == values[:, -1].tolist()


def test_a_rewrite_within_one_tick_of_a_coarse_clock_is_noticed(start_daemon, file, tmp_path):
    library, source = tmp_path / "seconds.so", Path(__file__).parents[1] / "whole_seconds.c"
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", library], check=True)
    start_daemon(env={"LD_PRELOAD": str(library)})
    until(lambda: time.time() % 1 < 0.3, "a second to begin")
    for first in 0, 100:
        id_file(file, 20, first=first, chunks=(4, 8))
        assert ids([Dataset(file, "x")[:]]) == list(range(first, first + 20))


def test_a_file_that_gives_only_an_attribute_is_checked_too(daemon, file):
    def set_scale(value):
        with h5py.File(file.with_name("meta.h5"), "w") as meta:
            meta.attrs["scale"] = value

    set_scale(1)
    data = Dataset(id_file(file, 2), ("x", Attr("/", "scale", files=file.with_name("meta.h5"))))
    set_scale(2)
    with Loader(data, 2) as loader:
        assert [scale.tolist() for _, scale in loader] == [[2, 2]]
        set_scale(3)
        with pytest.raises(OSError, match=r"meta\.h5 was changed"):
            list(loader)
    assert data[0][1] == 3
    set_scale(4)
    assert data[0][1] == 4
