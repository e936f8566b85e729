import errno
import os
import resource
import signal
import sys
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pytest
from standin import spawn, until

from h5prefetch.errors import UsageError, WriteError
from h5prefetch.writing.writer import Writer

VALUES = np.random.default_rng(0).integers(0, 99, (40_000, 64), np.uint8)
LAYOUTS = [{"length": len(VALUES)}, {"chunks": (8, 64)}, {"compression": "gzip", "chunks": (8, 64)}]


def rows_of(file: Path, path: str = "x") -> np.ndarray:
    with h5py.File(file) as root:
        return root[path][:]


@pytest.mark.parametrize("libver", ["earliest", "latest"])
def test_a_kill_amid_later_appends_keeps_the_flushed_rows(tmp_path: Path, libver: str) -> None:
    out = tmp_path / "out.h5"
    h5py.File(out, "w", libver=libver).close()
    assert spawn(flush_then_die, out).wait() == -signal.SIGKILL
    for number in range(len(LAYOUTS)):
        np.testing.assert_array_equal(rows_of(out, str(number))[:1003], VALUES[:1003])
    with Writer(out, "1", overwrite=True) as writer:
        writer.append(VALUES[:5])
    np.testing.assert_array_equal(rows_of(out, "1"), VALUES[:5])


def flush_then_die(out: Path) -> None:
    writers = [Writer(out, str(number), **options) for number, options in enumerate(LAYOUTS)]
    for writer in writers:
        writer.append(VALUES[:1003])  # The last chunk is unfinished, and will be rewritten.
        writer.flush()
    flushed = out.stat().st_size
    for start in range(1003, len(VALUES), 8):
        for writer in writers:
            writer.append(VALUES[start : start + 8])
        if out.stat().st_size > flushed + (1 << 20):
            break
    until(lambda: out.stat().st_size > flushed + (1 << 19))  # The writers may be far behind.
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_full_disk_raises_and_keeps_the_flushed_rows(tmp_path: Path) -> None:
    assert spawn(fill_the_disk, tmp_path).wait() == 0


def fill_the_disk(folder: Path) -> None:
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
    for number, options in enumerate(LAYOUTS[1:]):
        out = folder / f"{number}.h5"
        writer = Writer(out, "x", **options)
        writer.append(VALUES[:1003])
        with pytest.raises(WriteError, match="Free some space"):
            Writer(out, "large", 64, "u1", length=len(VALUES))
        writer.flush()
        writer.append(VALUES)
        with pytest.raises(WriteError, match=f"{out}.*Free some space") as caught:
            writer.close()
        assert caught.value.errno == errno.EFBIG
        np.testing.assert_array_equal(rows_of(out), VALUES[:1003])
        assert out.stat().st_size < 1 << 18


def test_a_writer_open_at_exit_or_across_a_fork_loses_nothing(tmp_path: Path) -> None:
    assert spawn(fork_then_exit, tmp_path / "out.h5").wait() == 0
    np.testing.assert_array_equal(rows_of(tmp_path / "out.h5"), VALUES)


def fork_then_exit(out: Path) -> None:
    writer: Any = Writer(out, "x", compression="gzip", chunks=(999, 64))
    sys.kept_until_exit = writer
    writer.append(VALUES[:100])
    writer.flush()
    if (pid := os.fork()) == 0:
        with pytest.raises(UsageError, match="fork"):
            writer.append(VALUES)
        sys.exit()
    assert os.waitpid(pid, 0)[1] == 0
    writer.append(VALUES[100:])
