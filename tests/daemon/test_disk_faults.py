"""A fault of the disk cache costs speed and at most one warning, and never a wrong row."""

import contextlib
import os
import shutil

import h5py
import numpy as np
import pytest
from daemons import until
from disk_scenes import (
    BUDGET,
    IMAGES,
    await_rest,
    cache_files,
    decodes,
    epoch,
    folder_bytes,
    images_file,
    on_write,
    open_cache_files,
)

import h5prefetch
from h5prefetch import Dataset, Index, Loader

FAILING_WRITES = """
written = []
def verdict(size):
    written.append(size)
    return {action} if sum(written) > {nbytes} else None
"""
# The second round writes whole rows.
LOST_WRITE = """
seen = []
def verdict(size):
    kind = "checksums" if size < 400 else "first round" if size % 4800 else "second round"
    seen.append(kind)
    return -1 if kind == {kind!r} and seen.count(kind) == 3 else None
"""


def failing_writes(share, action):
    """Two rounds write each byte twice."""
    return on_write(FAILING_WRITES.format(nbytes=int(2 * share * IMAGES.nbytes), action=action))


@pytest.fixture
def images(tmp_path):
    return images_file(tmp_path / "images.h5")


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


def shuffled(path, **options):
    return Loader(Dataset(path, ("x", Index()), **options), 8, shuffle=True, seed=0)


def one_epoch(path, right=IMAGES, **options):
    with shuffled(path, **options) as loader:
        epoch(loader, right)


def warnings(daemon):
    return daemon.log.count("WARNING")


@pytest.mark.parametrize(("share", "code"), [(0, "EROFS"), (0.3, "EIO"), (0.9, "ENOSPC")])
def test_a_disk_that_fills_or_turns_read_only(start_daemon, images, cache, caplog, share, code):
    action = f"errno.{code}"
    daemon = start_daemon(BUDGET, "--cache-dir", cache, prelude=failing_writes(share, action))
    with shuffled(images) as loader:
        epoch(loader)
        epoch(loader)
        stats = loader.stats()
    assert warnings(daemon) == caplog.text.count("has failed") == 1
    assert "has failed" in stats["disk_advice"]
    assert stats["disk_bytes_read"] or share < 0.9, "what was saved before goes on serving"


@pytest.mark.parametrize("share", [0.1, 0.45, 0.8])
def test_a_daemon_killed_in_mid_write_leaves_nothing_wrong(start_daemon, images, cache, share):
    prelude = failing_writes(share, "os.kill(os.getpid(), 9)")
    dying = start_daemon(BUDGET, "--cache-dir", cache, prelude=prelude)

    def has_died():
        with contextlib.suppress(h5prefetch.Error):
            list(loader)
        return dying.process.poll()

    with Loader(Dataset(images, "x"), 8, shuffle=True, seed=0, timeout=0.3) as loader:
        assert until(has_died) == -9
    daemon = start_daemon(BUDGET, "--cache-dir", cache)
    one_epoch(images)
    assert 0 < decodes(daemon) <= 1
    until(lambda: cache_files(cache, "*") == cache_files(cache), "its leavings to go")
    assert not warnings(daemon)


def flip(path, offset):
    with open(path, "r+b") as file:
        byte = os.pread(file.fileno(), 1, offset)
        os.pwrite(file.fileno(), bytes([byte[0] ^ 4]), offset)


DAMAGE = {
    "a bit of a row": lambda path: flip(path, 5000),
    "a bit of a checksum": lambda path: flip(path, int(path.name.split(".")[2]) - 3),
    "a bit of the index": lambda path: flip(path, path.stat().st_size - 20),
    "truncation": lambda path: os.truncate(path, path.stat().st_size // 2),
}


def test_a_damaged_segment_is_made_anew(start_daemon, images, cache):
    for name, damage in DAMAGE.items():
        daemon = start_daemon(BUDGET, "--cache-dir", cache)
        one_epoch(images)
        await_rest(cache)
        before = decodes(daemon)
        damage(cache_files(cache)[0])
        with shuffled(images) as loader:
            epoch(loader)
            epoch(loader)
            until(lambda loader=loader: loader.stats()["disk_share"] == 1, name)
            until(lambda: IMAGES.nbytes < folder_bytes(cache) < 1.01 * IMAGES.nbytes, name)
        assert decodes(daemon) > before, name
        assert warnings(daemon) <= 1, name
        await_rest(cache)


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize("kind", ["first round", "second round", "checksums"])
def test_a_write_that_is_lost_in_silence_gives_no_wrong_row(
    start_daemon, images, cache, named, kind
):
    options = "--disk-cache", "64MiB", *["--cache-dir", cache] * named
    daemon = start_daemon(BUDGET, *options, prelude=on_write(LOST_WRITE.format(kind=kind)))
    with shuffled(images) as loader:
        epoch(loader)
        epoch(loader)
    until(lambda: "a checksum is wrong" in daemon.log)


def test_a_temporary_file_that_is_cut_short_gives_no_zeros(start_daemon, images):
    daemon = start_daemon(BUDGET, "--disk-cache", "64MiB")

    def cut():
        for path in open_cache_files(daemon):
            with contextlib.suppress(FileNotFoundError), open(path, "r+b") as file:
                size = os.fstat(file.fileno()).st_size
                file.truncate(100)
                file.truncate(size)

    with shuffled(images) as loader:
        for _ in range(3):
            # A cut between the two rounds would count as a failed write, which ends the saving.
            until(lambda: epoch(loader) or loader.stats()["disk_share"] == 1, "all to be saved")
            epoch(loader, midway=cut)
    until(lambda: "keeps failing" in daemon.status()["disk_off"])
    assert warnings(daemon) == 1


def test_a_folder_that_vanishes_or_cannot_be_made(start_daemon, images, cache, caplog):
    daemon = start_daemon(BUDGET, "--cache-dir", cache)
    with shuffled(images) as loader:
        epoch(loader, midway=lambda: shutil.rmtree(cache, ignore_errors=True))

    def is_replaced():
        """The daemon makes it again until it has left."""
        shutil.rmtree(cache, ignore_errors=True)
        with contextlib.suppress(IsADirectoryError):
            return cache.write_text("a file in its place")

    until(is_replaced)
    one_epoch(images)
    assert warnings(daemon) == 1
    daemon = start_daemon(BUDGET, "--cache-dir", cache)
    one_epoch(images)
    assert warnings(daemon) == caplog.text.count("there is no disk cache") == 1


@pytest.mark.parametrize("named", [False, True])
def test_a_rewritten_source_replaces_its_copy(start_daemon, images, cache, named):
    daemon = start_daemon(BUDGET, "--disk-cache", "64MiB", *["--cache-dir", cache] * named)
    one_epoch(images)
    until(lambda: not daemon.status()["window_bytes"])
    await_rest(cache)
    before = images.stat()
    images_file(images, IMAGES[::-1])
    os.utime(images, ns=(before.st_atime_ns, before.st_mtime_ns))
    one_epoch(images, IMAGES[::-1])
    assert decodes(daemon) == 2
    assert daemon.status()["disk_bytes_used"] < 1.1 * IMAGES.nbytes


def test_jobs_with_no_ranks_keep_one_copy_between_them(start_daemon, images, cache):
    first, second, third = (start_daemon(BUDGET, "--cache-dir", cache) for _ in range(3))
    with shuffled(images, socket=first.socket) as a, shuffled(images, socket=second.socket) as b:
        for batches in zip(a, b, strict=True):
            for values, numbers in batches:
                np.testing.assert_array_equal(values, IMAGES[numbers])
    await_rest(cache)
    with shuffled(images, socket=third.socket) as loader:
        epoch(loader)
        until(lambda: folder_bytes(cache) < 1.01 * IMAGES.nbytes, "one copy to be left")
    assert [decodes(each) <= 1 for each in (first, second)] == [True, True]
    assert decodes(third) == 0
    assert not any(map(warnings, (first, second, third)))


def test_a_damaged_chunk_is_an_error_each_time_and_spoils_no_other_band(start_daemon, tmp_path):
    path = tmp_path / "bad.h5"
    with h5py.File(path, "w") as file:
        x = file.create_dataset("x", data=IMAGES, chunks=(250, 10, 10, 1), compression=1)
        x.id.write_direct_chunk((250, 30, 30, 2), b"not deflate")
    start_daemon(BUDGET, "--cache-dir", tmp_path / "cache")
    data = Dataset(path, "x")
    for _ in range(2):
        with pytest.raises(h5prefetch.Error, match=r"bad\.h5"):
            data[300]
        np.testing.assert_array_equal(data[[3, 700]], IMAGES[[3, 700]])


def test_a_copy_is_not_served_to_a_request_that_its_file_would_be_refused(
    start_daemon, images, cache, tmp_path
):
    start_daemon(BUDGET, "--cache-dir", cache)
    one_epoch(images)
    (tmp_path / "public").mkdir()
    config = tmp_path / "shared.toml"
    config.write_text('[server]\nroots = ["public"]\nallow_groups = [0]\n')
    start_daemon(BUDGET, "--cache-dir", cache, "--config", config)
    with pytest.raises(PermissionError, match="roots"):
        one_epoch(images)


def test_a_file_that_others_could_have_written_is_never_read(start_daemon, images, cache):
    start_daemon(BUDGET, "--cache-dir", cache)
    one_epoch(images)
    await_rest(cache)
    cache_files(cache)[0].chmod(0o666)
    daemon = start_daemon(BUDGET, "--cache-dir", cache)
    one_epoch(images)
    assert decodes(daemon) == 1
