"""One epoch never holds two versions of a file, even if they have one size and one time."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice
from pathlib import Path

import h5py
import pytest
from daemons import id_file, until

from h5prefetch import Dataset, Loader
from h5prefetch.errors import ChangedError

ROWS = 256


def copy(twin, file):
    shutil.copy2(twin, file)


def copy_with_another_mode(twin, file):
    twin.chmod(0o600)
    shutil.copy2(twin, file)


def rename(twin, file):
    twin.replace(file)


def copy_through_a_link_elsewhere(twin, file):
    """No event tells of it, as of a copy on another node."""
    (elsewhere := file.with_name("elsewhere")).mkdir()
    os.link(file, elsewhere / "link")
    shutil.copy2(twin, elsewhere / "link")
    os.unlink(elsewhere / "link")


@pytest.fixture
def twin(file):
    """It differs from the file in one value."""
    before = id_file(file, ROWS, width=8192).stat()
    with h5py.File(twin := id_file(file.with_name("twin.h5"), ROWS, width=8192), "a") as root:
        root["x"][-1, -1] = -1
    os.utime(twin, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert twin.stat().st_size == before.st_size
    return twin


def ids(batches):
    return [number for batch in batches for number in batch[:, -1].tolist()]


@pytest.mark.parametrize(
    "put", [copy, copy_with_another_mode, rename, copy_through_a_link_elsewhere]
)
def test_a_twin_ends_the_epoch_and_the_next_has_its_values(tight_daemon, file, twin, put):
    with Loader(Dataset(file, "x", socket=tight_daemon.socket), 2) as loader:
        loop = iter(loader)
        ids(islice(loop, 4))
        put(twin, file)
        with pytest.raises(ChangedError, match=f"{file} was changed"):
            ids(loop)
        assert ids(loader) == [*range(ROWS - 1), -1]


def test_a_chmod_that_changes_nothing_ends_no_run_and_hides_no_twin(tight_daemon, file, twin):
    with Loader(Dataset(file, "x", socket=tight_daemon.socket), 2) as loader:
        loop = iter(loader)
        for start in (0, 80):
            file.chmod(file.stat().st_mode)
            assert ids(islice(loop, 40)) == list(range(start, start + 80))
        file.chmod(0o640)
        copy(twin, file)
        with pytest.raises(ChangedError):
            ids(loop)


HOLD_WATCHED = """
import os, time
from h5prefetch.daemon.editions import Edition
def make(self, stamps, *arguments, real=Edition.__init__):
    real(self, stamps, *arguments)
    while os.path.exists(stamps[0].path + b".hold"):
        open(stamps[0].path + b".held", "w").close()
        time.sleep(0.01)
Edition.__init__ = make
"""


def test_a_loader_that_ends_as_another_begins_leaves_it_watched(start_daemon, file):
    id_file(file, ROWS, width=8192)
    daemon = start_daemon("2MiB", "--disk-cache", 0, prelude=HOLD_WATCHED)
    data = Dataset(file, "x")
    with Loader(data, 2) as old, Loader(data, 2) as new, ThreadPoolExecutor() as pool:
        next(iter(old))
        (hold := Path(f"{file}.hold")).touch()
        first = pool.submit(next, loop := chain.from_iterable([new]))
        until(Path(f"{file}.held").exists)
        old.close()
        until(lambda: not daemon.status()["clients"])
        hold.unlink()
        first.result()
        file.chmod(file.stat().st_mode)  # Only a watch can tell this from a twin.
        assert ids(loop) == [*range(2, ROWS)]


def test_a_restarted_daemon_tells_them_apart_too(start_daemon, file, twin):
    daemon = start_daemon("2MiB")
    with Loader(Dataset(file, "x"), 2) as loader:
        loop = iter(loader)
        daemon.kill()
        file.chmod(0o640)
        daemon.start()
        assert ids(islice(loop, 40)) == list(range(80))
        daemon.kill()
        twin.chmod(0o640)
        copy(twin, file)
        daemon.start()
        with pytest.raises(ChangedError, match="in the middle of an epoch"):
            ids(loop)
