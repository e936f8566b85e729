"""What a file declares, or a client sends, is refused in bounded memory and harms nobody else."""

import contextlib
import resource
import socket
import struct

import h5py
import numpy as np
import pytest
from daemons import Daemon, id_file, write
from processes import children, figure, ids, is_epoch, shuffled

from h5prefetch import Dataset, Field, Loader
from h5prefetch.errors import Error
from h5prefetch.model.selection import Span, View
from h5prefetch.wire import protocol
from h5prefetch.wire.connection import Connection

CAP = 4 << 30


@pytest.fixture(scope="module")
def _capped():
    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (CAP, CAP))

    with contextlib.closing(Daemon("64MiB", preexec_fn=cap)) as daemon:
        yield daemon


@pytest.fixture
def capped(_capped, id_path, monkeypatch):
    """A daemon that cannot take the machine's memory, and that must serve on afterwards."""
    monkeypatch.setenv("H5PREFETCH_SOCKET", _capped.socket)
    yield _capped
    with shuffled(id_path) as loader:
        assert is_epoch(ids(loader))
    assert figure(_capped.process.pid, "VmHWM") < 512 << 20
    for worker in children(_capped.process.pid):
        assert figure(worker, "VmHWM") < 1200 << 20


def declare(path, shape, chunks, **options):
    with h5py.File(path, "w", libver="latest") as file:
        file.create_dataset("x", shape, "u1", chunks=chunks, **options)
    return path


def first_batch(path, field="x"):
    with Loader(Dataset(path, field), 2, timeout=60) as loader:
        return next(iter(loader))


@pytest.mark.parametrize(
    ("shape", "chunks", "field", "complaint"),
    [
        ((1 << 40, 4), (1024, 4), "x", "limit is 268,435,456"),
        ((1 << 20, 1 << 20), (1, 1), "x", "limit is 17,179,869,184"),
        ((4, 1 << 40), (1, 1024), "x", "limit is 4,194,304"),
        ((4, 1 << 30), (1, 1024), "x", "one batch takes 2 GiB"),
        ((1 << 44,), (1 << 20,), "x", "declares the shape"),
        ((1 << 30, 1 << 30), (1024, 1024), "x", "declares the shape"),
        ((1 << 31,), (1 << 31,), "x", "a chunk of .* is 2 GiB"),
        ((4, 1 << 40), (1, 1024), Field("x", select=np.s_[::-1]), "reverses"),
    ],
    ids=str,
)
def test_an_enormous_declared_size_is_refused(capped, tmp_path, shape, chunks, field, complaint):
    with pytest.raises(Error, match=complaint):
        first_batch(declare(tmp_path / "huge.h5", shape, chunks), field)


@pytest.mark.parametrize(
    ("shape", "chunks", "field"),
    [
        ((4, 1 << 40), (1, 1024), Field("x", select=np.s_[-5000:])),
        ((1 << 36, 4), (1024, 4), "x"),
    ],
    ids=str,
)
def test_memory_follows_what_is_read_and_is_given_back(capped, tmp_path, shape, chunks, field):
    batch = first_batch(declare(tmp_path / "huge.h5", shape, chunks, fillvalue=7), field)
    assert len(batch) == 2
    assert (batch == 7).all()


def test_a_field_that_finds_no_address_space_leaves_nothing_behind(capped, tmp_path):
    paths = [declare(tmp_path / f"{n}.h5", (1 << 38, 4), (1024, 4)) for n in range(2)]
    with pytest.raises(MemoryError, match="no address space"):
        first_batch(None, tuple(Field("x", files=path) for path in paths))


@pytest.mark.parametrize("dtype", [h5py.vlen_dtype("u1"), h5py.vlen_dtype("f8"), "O"], ids=str)
def test_a_value_that_declares_an_enormous_length_is_refused(capped, tmp_path, dtype):
    path = tmp_path / "long.h5"
    with h5py.File(path, "w") as file:
        data = file.create_dataset("x", (2,), h5py.string_dtype() if dtype == "O" else dtype)
        data[0] = data[1] = "text" if dtype == "O" else np.arange(3)
        offset = data.id.get_offset()
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(struct.pack("<I", 0xFFFF_FFF0))
    with pytest.raises(Error, match=r"long\.h5.*(declares more|damaged)"):
        first_batch(path)


def test_a_cycle_of_links_is_named(capped, tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["soft"], file["out"] = h5py.SoftLink("/soft"), h5py.ExternalLink("a.h5", "/out")
        file["again"] = file["/"]
    for name in ("soft", "out", "again/again/soft"):
        with pytest.raises(KeyError, match="link to nothing"):
            Dataset(tmp_path / "a.h5", name)


@pytest.mark.parametrize(("last", "complaint"), [("0", "own sources"), ("stored", "limit")])
def test_virtual_datasets_that_circle_or_multiply_are_refused(capped, tmp_path, last, complaint):
    with h5py.File(write(tmp_path / "v.h5", stored=np.arange(4)), "a") as file:
        for level in range(7):
            layout = h5py.VirtualLayout((4,), "i8")
            for _ in range(8):
                layout[:] = h5py.VirtualSource(".", str(level + 1) if level < 6 else last, (4,))
            file.create_virtual_dataset(str(level), layout)
    with pytest.raises(Error, match=complaint):
        first_batch(tmp_path / "v.h5", "0")


def test_a_message_of_endless_frames_loses_its_connection(capped):
    ready = b"\x05READY\x0bSocket-Type\0\0\0\x06DEALER"
    greeting = b"\xff\0\0\0\0\0\0\0\0\x7f\x03\0NULL".ljust(64, b"\0")
    frame = b"\x03" + (60_000).to_bytes(8) + bytes(60_000)
    with socket.socket(socket.AF_UNIX) as raw:
        raw.connect(capped.socket)
        raw.sendall(greeting + bytes([4, len(ready)]) + ready)
        with pytest.raises(ConnectionError):
            raw.sendall(frame * 1000)


def test_plans_without_end_are_sent_back(capped, tmp_path):
    """The rows select nothing, so these plans are large and ask for no memory."""
    path = bytes(id_file(tmp_path / "ids.h5", 8))
    lookup = protocol.Lookup((path,), (b"x",), b"/")
    items = protocol.Items.of(np.zeros(1 << 20), 8)
    with contextlib.closing(Connection(capped.socket)) as connection:
        digest = connection.request(protocol.Describe(lookup), protocol.Described).digest
        field = protocol.FieldSpec(0, (b"x",), digest, View((0,), (Span(0, 0),), "<i4"), 1, 0)
        connection.request(protocol.Open([(path,)], b"/", [field]), protocol.Opened)
        replies = []
        for number in range(100):
            connection.send(protocol.Step(0, [], [protocol.SlotPlan(number, 1, 1, [items])]))
            connection.request(protocol.GetStats(), protocol.Stats, replies.append)
    assert any(isinstance(reply, protocol.Rewind) for reply in replies)
