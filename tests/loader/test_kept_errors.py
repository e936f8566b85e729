"""An error that the user keeps holds nothing that a loop needs."""

import gc
import sys
import traceback
from pathlib import Path

import h5py
import numpy as np
import pytest
import zmq
from daemons import id_file, until, write
from loader.test_lifetimes import mapping_of

from h5prefetch import Dataset, Field, Loader

WIDTH = 8192


@pytest.fixture(scope="module")
def damaged(tmp_path_factory):
    """128 chunks of 8 rows, of which the odd ones fail their checksum."""
    path = tmp_path_factory.mktemp("damaged") / "ids.h5"
    id_file(path, 1024, WIDTH, chunks=(8, WIDTH), fletcher32=True)
    with h5py.File(path, "r+") as file:
        for row in range(8, 1024, 16):
            _, raw = file["x"].id.read_direct_chunk((row, 0))
            file["x"].id.write_direct_chunk((row, 0), b"\xff" + raw[1:])
    return path


def sort_out(loader):
    iterator, firsts, errors, shared = iter(loader), [], [], False
    for _ in range(len(loader)):
        try:
            batch = next(iterator)
        except Exception as error:
            assert not isinstance(error, TimeoutError)  # noqa: PT017
            errors.append(error)
        else:
            firsts.append(int(batch[0, 0]))
            assert (batch == np.arange(len(batch))[:, None] + firsts[-1]).all()
            shared = "memfd:" in mapping_of(batch)
    assert list(iterator) == []
    return firsts, errors, shared


@pytest.mark.parametrize("options", [{}, {"transform": np.asarray, "num_workers": 2}])
def test_kept_read_errors_neither_stall_the_loop_nor_cost_it_copies(start_daemon, damaged, options):
    start_daemon("16MiB")
    firsts, errors, shared = sort_out(Loader(Dataset(damaged, "x"), 8, timeout=60, **options))
    assert firsts == list(range(0, 1024, 16))
    assert [isinstance(each, OSError) for each in errors] == [True] * 64
    assert shared


@pytest.mark.parametrize("workers", [0, 2])
def test_a_kept_error_from_transform_keeps_its_own_batch(start_daemon, tmp_path, workers):
    def transform(batch):
        if batch[0, 0] % 16:
            raise KeyError
        return batch

    start_daemon("4MiB")
    data = Dataset(id_file(tmp_path / "ids.h5", 512, WIDTH), "x")
    firsts, errors, _ = sort_out(Loader(data, 8, transform=transform, num_workers=workers))
    frames = [list(traceback.walk_tb(each.__traceback__))[-1][0] for each in errors]
    assert firsts == list(range(0, 512, 16))
    assert [frame.f_locals["batch"][0, 0] for frame in frames] == list(range(8, 512, 16))


def test_kept_errors_from_shapes_that_do_not_stack(start_daemon, tmp_path):
    start_daemon("4MiB")
    parts = {"a1": np.zeros((1, 1 << 15), "i4"), "a2": np.zeros((1, 1 << 14), "i4")}
    data = Dataset(write(tmp_path / "two.h5", **parts), Field(["a1", "a2"]))
    firsts, errors, _ = sort_out(Loader(data, batch_sampler=[[0, 1], [0]] * 40, timeout=60))
    assert firsts == [0] * 40
    assert ["mixes shapes" in str(each) for each in errors] == [True] * 40


def fail(*_):
    raise KeyError


@pytest.mark.parametrize("culprit", ["file", "transform", "threads", "sampler", "boxes"])
def test_a_kept_error_does_not_keep_its_loader_open(start_daemon, damaged, culprit):
    daemon = start_daemon("16MiB")
    field = Field("x", boxes=fail) if culprit == "boxes" else "x"
    data = Dataset(damaged, field, length=1024)
    options = {
        "transform": {"transform": fail},
        "threads": {"transform": fail, "num_workers": 2},
        "sampler": {"sampler": map(fail, [0])},
    }
    with pytest.raises((KeyError, OSError)) as kept:
        list(Loader(data, 8, **options.get(culprit, {})))
    until(lambda: not daemon.status()["clients"], "the loader to close")
    assert kept.value.__traceback__


def test_kept_errors_from_reads_by_index_hold_no_shared_memory(start_daemon, damaged):
    def mappings():
        with open("/proc/self/maps") as maps:
            return maps.read().count("memfd:h5prefetch")

    start_daemon("16MiB")
    data, errors, before = Dataset(damaged, "x"), [], mappings()
    for row in range(0, 80, 16):
        with pytest.raises(OSError, match="x") as caught:
            data[row + 8]
        errors.append(caught.value)
        assert (data[row] == row).all()
    assert mappings() <= before + 1


def test_an_idle_daemon_frees_what_its_errors_have_kept(start_daemon, tmp_path):
    daemon = start_daemon("4MiB", prelude="import gc; gc.disable()")
    file = id_file(tmp_path / "a.h5", 4096, WIDTH, chunks=(1, WIDTH), compression="gzip")
    with Loader(Dataset(file, "x"), 8) as loader:
        loop = iter(loader)
        next(loop)
        Path(file).write_bytes(b"")
        with pytest.raises(OSError, match="changed"):
            list(map(len, loop))
    maps = Path(f"/proc/{daemon.process.pid}/maps")
    until(lambda: "memfd:h5prefetch " not in maps.read_text(), "the daemon to unmap")


def test_a_loop_may_be_finalized_after_its_socket(start_daemon, damaged, monkeypatch):
    """The collector finalizes a cycle in any order."""

    def sockets():
        return {each for each in gc.get_objects() if type(each) is zmq.Socket}

    start_daemon()
    monkeypatch.setattr(sys, "unraisablehook", (raised := []).append)
    loop, before = iter(Loader(Dataset(damaged, "x"), 8)), sockets()
    next(loop)
    (socket,) = sockets() - before
    socket.close()
    del loop
    assert [each.exc_value for each in raised] == []
