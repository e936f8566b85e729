"""What is synced, and when. `test_commits.py` cuts the power between the syncs."""

import errno
import io
import os
import stat

import h5py
import numpy as np
import pytest

from h5prefetch import Writer
from h5prefetch.errors import WriteError

VALUES = np.random.default_rng(0).integers(0, 99, (3000, 64), np.uint8)
LAYOUTS = [{"length": 3000}, {"chunks": (8, 64)}, {"compression": "gzip", "chunks": (7, 64)}]


class Syncs:
    def __init__(self):
        self.images, self.folders, self.errors = [], [], []

    def __call__(self, fd):
        if self.errors:
            raise self.errors.pop()
        if stat.S_ISDIR(os.fstat(fd).st_mode):
            self.folders.append(os.readlink(f"/proc/self/fd/{fd}"))
        else:
            self.images.append(os.pread(fd, 1 << 30, 0))


@pytest.fixture
def syncs(monkeypatch):
    monkeypatch.setattr(os, "fsync", spy := Syncs())
    return spy


def contents(image):
    with h5py.File(io.BytesIO(image)) as root:
        return {name: root[name][:] for name in root}


@pytest.mark.parametrize("options", LAYOUTS, ids=str)
def test_closing_and_a_synced_flush_put_rows_and_name_on_the_disk(syncs, tmp_path, options):
    (folder := tmp_path / "elsewhere").mkdir()
    (link := tmp_path / "link.h5").symlink_to(folder / "out.h5")
    with Writer(link, "x", **options) as writer:
        writer.append(VALUES[:500])
        writer.flush()
        assert not syncs.images, (
            "a new file has nothing to lose, so a plain flush waits for no disk"
        )
        writer.append(VALUES[500:1003])
        writer.flush(sync=True)
        np.testing.assert_array_equal(contents(syncs.images[-1])["x"][:1003], VALUES[:1003])
        assert syncs.folders == [str(folder.resolve())]
        writer.append(VALUES[1003:])
    assert syncs.images[-1] == link.read_bytes()
    np.testing.assert_array_equal(contents(syncs.images[-1])["x"], VALUES)


def test_a_dropped_writer_syncs_too(syncs, tmp_path):
    Writer(tmp_path / "out.h5", "x").append(VALUES)
    np.testing.assert_array_equal(contents(syncs.images[-1])["x"], VALUES)


def test_every_writer_hears_of_a_failed_sync_though_the_system_says_it_once(syncs, tmp_path):
    writers = [Writer(tmp_path / "out.h5", name, length=3000) for name in "ab"]
    for writer in writers:
        writer.append(VALUES)
    syncs.errors.append(OSError(errno.EIO, "Input/output error"))
    for writer in writers:
        with pytest.raises(WriteError, match="may be lost") as caught:
            writer.close()
        assert caught.value.errno == errno.EIO


def test_a_file_system_that_cannot_sync_is_still_written(syncs, tmp_path):
    syncs.errors += [OSError(errno.EINVAL, "Invalid argument")] * 99
    with Writer(tmp_path / "out.h5", "x") as writer:
        writer.append(VALUES)
    np.testing.assert_array_equal(contents((tmp_path / "out.h5").read_bytes())["x"], VALUES)


def test_a_writer_that_is_refused_or_unused_leaves_the_file_untouched(tmp_path):
    with h5py.File(out := tmp_path / "out.h5", "w") as root:
        root["old"] = VALUES
    os.utime(out, ns=(1, 1))
    with pytest.raises(FileExistsError):
        Writer(out, "old")
    Writer(out, "new").close()
    assert out.stat().st_mtime_ns == 1
