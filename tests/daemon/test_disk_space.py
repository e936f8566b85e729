"""The default limit, on a disk that is made to look small."""

import contextlib

import pytest
from daemons import until
from disk_scenes import BUDGET, IMAGES, cache_files, epoch, images_file, open_cache_files

from h5prefetch import Dataset, Index, Loader

DISK = 3 * IMAGES.nbytes
# The free space is what all files under the folder leave of DISK, temporary ones included.
SMALL_DISK = """
import contextlib, glob, os
from h5prefetch.daemon import disk_choice
from h5prefetch.storage import cache_table
from h5prefetch.storage.cache_folder import CacheFolder
def free(_):
    taken = {{}}
    paths = glob.glob({folder!r} + "/**", recursive=True)
    for pid in glob.glob("*", root_dir={folder!r} + "/../pids"):
        paths += glob.glob(f"/proc/{{pid}}/fd/*")
    for path in paths:
        with contextlib.suppress(OSError):
            if os.path.realpath(path).startswith({folder!r}) and os.path.isfile(path):
                taken[os.stat(path).st_ino] = 512 * os.stat(path).st_blocks
    return max(0, {size} - sum(taken.values()))
CacheFolder.free = free
cache_table._FILE_BYTES = 2 << 20
claim = disk_choice.Claim
disk_choice.Claim = lambda _: claim({folder!r})
disk_choice._why_unsafe = lambda _: ""
open({folder!r} + f"/../pids/{{os.getpid()}}", "w").close()
"""


@pytest.fixture
def disk(tmp_path):
    for name in ("disk", "pids"):
        (tmp_path / name).mkdir()
    return tmp_path / "disk"


@pytest.fixture
def start_job(start_daemon, disk, tmp_path):
    images, prelude = images_file(tmp_path / "a.h5"), SMALL_DISK.format(folder=str(disk), size=DISK)
    with contextlib.ExitStack() as stack:

        def start(*options):
            daemon = start_daemon(BUDGET, *options, env={"TMPDIR": str(disk)}, prelude=prelude)
            loader = Loader(Dataset(images, ("x", Index())), 50, shuffle=True, seed=0)
            return daemon, stack.enter_context(loader)

        yield start


def taken(disk, *daemons):
    files = [path for daemon in daemons for path in open_cache_files(daemon)]
    with contextlib.suppress(FileNotFoundError):
        named = sum(path.stat().st_size for path in cache_files(disk / "named", "*"))
        return named + sum(512 * path.stat().st_blocks for path in files)
    return DISK


def share(loader):
    """After one more epoch. It is 0 for a moment whenever the limit changes a table's room."""
    epoch(loader)
    return loader.stats()["disk_share"]


def test_a_users_daemons_together_take_half_of_the_free_space(start_job, disk):
    first, a = start_job()
    until(lambda: share(a) == 1, "the first to save it all")
    second, b = start_job("--cache-dir", disk / "named")
    epoch(b)
    until(lambda: taken(disk, first, second) <= DISK // 2, "the first to give way")
    until(lambda: 0 < share(a) < 1 and 0 < share(b) < 1, "each to have a part")
    until(lambda: taken(disk, first, second) <= DISK // 2, "both to stay within half")
    assert "WARNING" not in first.log + second.log


@pytest.mark.parametrize("named", [False, True])
def test_space_is_given_back_to_other_programs_and_taken_again(start_job, disk, named):
    daemon, loader = start_job(*["--cache-dir", disk / "named"] * named)
    until(lambda: share(loader) == 1, "all to be saved")
    assert len(open_cache_files(daemon)) == (0 if named else 2)

    def save_a_checkpoint():
        (disk / "checkpoint").write_bytes(bytes(size := DISK * 6 // 10))
        until(lambda: taken(disk, daemon) <= (DISK - size) // 2, "space to be given back")

    epoch(loader, midway=save_a_checkpoint)
    until(lambda: share(loader) < 1, "the loader to learn of it")
    (disk / "checkpoint").unlink()
    until(lambda: share(loader) == 1, "the cache to grow again")
    assert "WARNING" not in daemon.log
