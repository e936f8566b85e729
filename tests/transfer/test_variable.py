"""Variable-length values, read from their heaps without h5py."""

import contextlib
import itertools
import struct

import h5py
import numpy as np
import psutil
import pytest
from daemons import Daemon, write
from hypothesis import given, settings
from hypothesis import strategies as st

from h5prefetch import Dataset, Field, Index, Loader, read
from h5prefetch.errors import DamagedError

TEXT = h5py.string_dtype()
STORAGE = [
    {},
    {"chunks": (1,)},
    {"chunks": (7,), "maxshape": (None,)},
    {"chunks": True, "compression": "gzip", "shuffle": True},
    {"chunks": True, "compression": "lzf"},
]
serial = itertools.count()


@pytest.fixture(scope="module")
def small():
    with contextlib.closing(Daemon("8MiB", "--disk-cache", 0)) as daemon:
        yield daemon.socket


def blobs(file, sizes, **storage):
    with h5py.File(file, "w") as out:
        stored = out.create_dataset("x", (len(sizes),), h5py.vlen_dtype("u1"), **storage)
        for row, size in enumerate(sizes):
            stored[row] = np.full(size, row % 256, "u1")
    return file


def random_file(rng, folder):
    """Some rows are never written, and some twice, which moves others within their heaps."""
    kind = str(rng.choice(["text", "text", "u1", "i2", "f2", "f8", "c8", "?", "S3", "i2,f8"]))
    path, rows = folder / f"{next(serial)}.h5", int(rng.integers(8, 80))
    options = {"libver": str(rng.choice(["earliest", "latest"]))}
    with h5py.File(path, "w", userblock_size=int(rng.choice([0, 1024])), **options) as file:
        dtype = TEXT if kind == "text" else h5py.vlen_dtype(np.dtype(kind))
        stored = file.create_dataset("x", (rows,), dtype, **STORAGE[rng.integers(len(STORAGE))])
        bounds = rng.choice([3, 200, 9000, 70_000], 2)
        for row in rng.integers(0, rows, 2 * rows).tolist():
            values = rng.integers(1, 128, rng.integers(rng.choice(bounds)) // (1 + (kind != "u1")))
            stored[row] = values.astype("u1").tobytes() if kind == "text" else values.astype(kind)
    with h5py.File(path) as file:
        return path, file["x"][...]


@settings(max_examples=25)
@given(seed=st.integers(0, 1 << 32))
def test_random_values_equal_h5py(small, stack, same, tmp_path, seed):
    rng = np.random.default_rng(seed)
    path, whole = random_file(rng, tmp_path)
    assert stack.layout(path).storage != "fallback"
    same(read(path, "x"), whole)
    data = Dataset(path, ("x", Field("x", ragged="concat"), Index()), socket=small)
    with Loader(data, 3, sampler=rng.integers(0, len(whole), 90)) as loader:
        for listed, joined, samples in loader:
            same(listed, list(whole[samples]))
            if not isinstance(listed[0], bytes):
                offsets = np.cumsum([0, *map(len, listed)])
                same(joined, (np.concatenate(listed), offsets))


def test_values_are_delivered_where_the_daemon_put_them(daemon, file):
    data = Dataset(blobs(file, [50_000] * 8), Field("x", ragged="concat"))
    with Loader(data, 4) as loader:
        values, _ = next(iter(loader))
        maps = psutil.Process().memory_maps(grouped=False)
        spans = [each.addr.split("-") for each in maps if "memfd:h5prefetch" in each.path]
        assert any(int(a, 16) <= values.ctypes.data < int(b, 16) for a, b in spans)


def test_values_far_above_their_estimate_all_arrive(small, same, file):
    """The large ones miss the rows that the estimate samples. One is more than the budget."""
    sizes = np.ones(640, int)
    sizes[1::40], sizes[81] = 300_000, 9 << 20
    data = Dataset(blobs(file, sizes), ("x", Index()), socket=small)
    with Loader(data, 8, shuffle=True) as loader:
        kept = [pair for batch in loader for pair in zip(*batch, strict=True)]
    assert sorted(row for _, row in kept) == list(range(640))
    for value, row in [*kept, *zip(*data[:], strict=True)]:
        same(value, np.full(sizes[row], row % 256, "u1"))


def _reference(length=None, address=None, index=None):
    def spoil(raw, at):
        old = struct.unpack_from("<IQI", raw, at)
        new = [a if b is None else b for a, b in zip(old, (length, address, index), strict=True)]
        struct.pack_into("<IQI", raw, at, *new)

    return spoil


def _heap(offset, data):
    def spoil(raw, at):
        start = struct.unpack_from("<IQI", raw, at)[1] + offset
        raw[start : start + len(data)] = data

    return spoil


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (_reference(length=0xFFFF_FFF0), "declares 4294967280 bytes, and its heap holds 70000"),
        (_reference(address=8), "no heap at offset 8"),
        (_reference(address=(1 << 64) - 1), "no heap at offset"),
        (_reference(index=9), "no sound object 9"),
        (_reference(index=0xFFFF_FFFF), "leads nowhere"),
        (_heap(0, b"JUNK"), "no heap at offset"),
        (_heap(8, b"\xff" * 8), "no heap at offset"),
        (_heap(8, struct.pack("<Q", 4096)), "no sound object 1"),
        (_heap(24, b"\xff" * 8), "no sound object 1"),
    ],
)
def test_damage_fails_its_own_batch_and_no_other(small, file, spoil, complaint):
    with h5py.File(blobs(file, [70_000] * 12)) as stored:
        at = stored["x"].id.get_offset() + 7 * 16
    spoil(raw := bytearray(file.read_bytes()), at)
    file.write_bytes(raw)
    data = Dataset(file, "x", socket=small)
    with Loader(data, 2) as loader:
        batches = iter(loader)
        assert [next(batches)[1][-1] for _ in range(3)] == [1, 3, 5]
        with pytest.raises(DamagedError, match=f"value of dataset '/x' of .*data.h5.*{complaint}"):
            next(batches)
    assert data[8][-1] == 8
    with pytest.raises(DamagedError, match=complaint):
        read(file, "x")


def test_text_and_arrays_may_share_a_field(socket, same, file):
    arrays = np.empty(2, h5py.vlen_dtype("i4"))
    arrays[:] = np.int32([1]), np.int32([2, 3])
    write(file, x0=np.array(["abc"], TEXT), x1=arrays)
    same(Dataset(file, "x*", socket=socket)[[0, 2, 0, 1]], [b"abc", arrays[1], b"abc", arrays[0]])


@pytest.mark.parametrize(("fill", "storage"), [("", "chunked"), ("none", "fallback")])
def test_unwritten_text_is_the_fill_value(stack, file, fill, storage):
    with h5py.File(file, "w") as out:
        out.create_dataset("x", (9,), TEXT, chunks=(3,), fillvalue=fill)[::3] = "first"
    assert stack.check(file).storage == storage


def test_a_file_with_short_addresses_is_left_to_h5py(stack, file):
    creation = h5py.h5p.create(h5py.h5p.FILE_CREATE)
    creation.set_sizes(4, 4)
    with h5py.File(h5py.h5f.create(bytes(file), fcpl=creation)) as out:
        out["x"] = np.array(["a", "", "bc"], TEXT)
    assert stack.check(file).storage == "fallback"


def test_members_of_records_with_text_are_read_apart(socket, same, file):
    records = np.zeros((5, 2), [("n", "i2"), ("a", TEXT), ("b", TEXT)])
    records["n"] = np.arange(10).reshape(5, 2)
    records["a"], records["b"] = (records["n"] + [[[0]], [[50]]]).astype("S2")
    write(file, x=(records, {"chunks": (2, 2)}))
    fields = Field("x", member="n"), Field("x", member=["b", "a"], select=1), Field("x", select=0)
    numbers, texts, whole = Dataset(file, fields, socket=socket)[[3, 0]]
    same(numbers, records["n"][[3, 0]])
    assert [each.tolist() for each in texts] == [[b"57", b"7"], [b"51", b"1"]]
    assert [each.item() for each in whole] == [(6, b"6", b"56"), (0, b"0", b"50")]
