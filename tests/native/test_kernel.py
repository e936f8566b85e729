"""The compiled loops on their own. `fuzz/` compares each with an equal in Python."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

from h5prefetch.native import kernel, runs


@pytest.mark.parametrize(("start", "place"), [(-1, 0), (0, -1), (9, 0), (0, 9), (1 << 62, 0)])
def test_a_copy_cannot_leave_its_buffers(start, place):
    source, target = np.ones(16, np.uint8), np.zeros(16, np.uint8)
    with pytest.raises(ValueError, match="leave its buffer"):
        runs.copy(source, np.array([start]), target, np.array([place]), 8)
    assert not target.any()


def checksums(rows, seed):
    """Of each, as the disk cache takes it."""
    rows = np.atleast_2d(rows)
    size = rows.shape[1]
    with tempfile.TemporaryFile() as file:
        lines = [
            (file.fileno(), at * size, rows.size + 8 * at, seed, size, size, 0)
            for at in range(len(rows))
        ]
        kernel.loops.write_blocks(np.array(lines), rows)
        return np.fromfile(file, np.uint64, offset=rows.size).tolist()


def test_checksums_are_the_published_ones():
    assert checksums(np.frombuffer(b"a", np.uint8), 0) == [0xD24EC4F1A98C6E5B]
    text = np.frombuffer(b"Nobody inspects the spammish repetition", np.uint8)
    assert checksums(text, 0) == [0xFBCEA83C8A378BF1]


def test_a_build_with_no_compiler_names_the_remedy(tmp_path):
    pytest.importorskip("setuptools", "77")
    command = [sys.executable, "setup.py", "build_ext", "-b", tmp_path, "-t", tmp_path]
    environment, root = os.environ | {"CC": "no-such-compiler"}, Path(__file__).parents[2]
    done = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)
    assert done.returncode
    assert "apt install gcc python3-dev" in done.stderr


def test_a_long_checksum_tells_every_change_of_a_bit_a_word_or_the_seed():
    data = np.random.default_rng(0).integers(0, 2, 4200, np.uint8)
    flipped = data ^ np.eye(len(data), dtype=np.uint8) * 128
    moved = [np.roll(data, 8 * step) for step in range(1, 100)]
    rows = np.concatenate([[data, data * 0], flipped, moved])
    assert len({*checksums(rows, 0), *checksums(rows, 1)}) == 2 * len(rows)
    assert checksums(np.ones(4200, np.uint8), 0) == [0x5312F6839157EC28]  # With any processor


def test_only_regular_files_are_opened(tmp_path):
    paths = [tmp_path / name for name in ("missing", "folder", "fifo", "sound")]
    paths[1].mkdir()
    os.mkfifo(paths[2])
    paths[3].write_bytes(b"old")
    before, descriptors = len(os.listdir("/proc/self/fd")), np.zeros(5, np.int64)
    kernel.loops.open(b"".join(bytes(path) + b"\0" for path in paths), descriptors)
    assert (descriptors >= 0).tolist() == [False, False, False, True, False]
    with open(descriptors[3], "rb") as file:
        assert os.get_blocking(file.fileno())
        assert not os.get_inheritable(file.fileno())
        assert file.read() == b"old"
    assert len(os.listdir("/proc/self/fd")) <= before


def test_a_read_says_when_it_cannot_be_trusted(tmp_path):
    path, memory = tmp_path / "bytes", np.zeros(8, np.uint8)
    path.write_bytes(bytes(range(16)))

    def read(offset=4, place=0, older=0):
        files = np.array([[file.fileno(), 16, os.stat(file.fileno()).st_ctime_ns - older, 1]])
        return kernel.loops.read(files, *np.array([[offset], [8], [place]]), memory)

    with open(path, "rb") as file:
        assert read()
        assert memory.tolist() == list(range(4, 12))
        assert not read(offset=12)
        assert not read(place=1)
        assert not read(older=1)
        path.unlink()
        assert not read()
