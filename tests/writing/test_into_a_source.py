"""A `Writer` on a file that this process is reading."""

import os
import threading

import h5py
import numpy as np
import pytest
from daemons import id_file

from h5prefetch import Dataset, Loader, Writer, read
from h5prefetch.errors import WriteError

ROWS = 64
pytestmark = pytest.mark.usefixtures("daemon")


def refused():
    return pytest.raises(WriteError, match=r"in a loop over it.*another file")


@pytest.fixture
def source(tmp_path):
    return id_file(tmp_path / "source.h5", ROWS)


def reached_by(way, source):
    other = source.with_name("other.h5")
    if way == "name":
        return source
    if way in ("symlink", "link"):
        getattr(os, way)(source, other)
        return other
    with h5py.File(other, "w") as root:
        if way == "external":
            root["y"] = h5py.ExternalLink(source, "y")
        else:
            layout = h5py.VirtualLayout((ROWS,), "i8")
            layout[:] = h5py.VirtualSource(source, "y", (ROWS,))
            root.create_virtual_dataset("y", layout)
    return other


@pytest.mark.parametrize("way", ["name", "symlink", "link", "external", "virtual"])
def test_a_writer_in_the_loop_is_refused_and_the_loop_goes_on(source, way):
    file, seen = reached_by(way, source), []
    for batch in Loader(Dataset(file, "y"), 8):
        if not seen:
            for target in (source, file):
                with refused():
                    Writer(target, "pred", (), "i8")
        seen += batch.tolist()
    assert seen == list(range(ROWS))


def test_a_writer_from_before_the_loop_writes_only_outside_it(source):
    data = Dataset(source, "y")
    with Writer(source, "pred") as writer:
        for _ in range(2):
            loop = iter(Loader(data, 8))
            batches = [next(loop)]
            with refused():
                writer.append(batches[0])
            writer.append(np.concatenate([*batches, *loop]))
    assert read(source, "pred").tolist() == list(range(ROWS)) * 2


@pytest.mark.parametrize("end", ["finish", "break", "close"])
def test_the_source_can_be_written_once_the_loop_has_ended(source, end):
    loader = Loader(Dataset(source, "y"), 8)
    loop = iter(loader)
    next(loop)
    if end == "finish":
        list(loop)
    elif end == "break":
        del loop
    else:
        loader.close()
    with Writer(source, "pred") as writer:
        writer.append(np.arange(3))
    assert read(source, "pred").tolist() == [0, 1, 2]


def test_read_waits_for_rows_that_are_queued(source, monkeypatch):
    done, write = threading.Event(), os.pwrite
    with Writer(source, "pred", (), "i8", length=2) as writer:
        monkeypatch.setattr(os, "pwrite", lambda *call: (done.wait(0.2), write(*call))[1])
        writer.append([1, 2])
        found = read(source, "pred")
        done.set()
    assert found.tolist() == [1, 2]


def test_indexing_between_writes_works(source):
    data = Dataset(source, "y")
    with Writer(source, "pred", length=8) as writer:
        for row in range(8):
            writer.append(np.full((1, 1 << 19), data[row]))
    assert (read(source, "pred") == np.arange(8)[:, None]).all()
