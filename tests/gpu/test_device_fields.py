"""Members, unpacked values, spans and offsets on a GPU."""

import contextlib
import sys
from types import SimpleNamespace

import h5py
import numpy as np
import pytest
import scipy.sparse
from daemons import write
from standin import on_both, on_standin
from standin.loops import GZIP, WIDTH, on_device, serve

from h5prefetch import Dataset, Field, Index
from h5prefetch.gpu.cuda import Gpu
from h5prefetch.gpu.device_array import DeviceArray


@on_both
def test_every_kind_of_field_arrives_on_the_card(tmp_path):
    serve(tmp_path)
    rng = np.random.default_rng(0)
    packed = rng.integers(0, 99, (41, WIDTH), np.int16)
    records = rng.random((40, 3), np.float32)
    table, edges = records.view("f4,f4,f4")[:, 0], np.arange(41) ** 2
    arrays = {"plain": packed, "gzip": (packed, GZIP), "table": table, "edges": edges}
    with h5py.File(write(tmp_path / "a.h5", **arrays, entries=np.arange(1600)), "a") as file:
        file["plain"].attrs["scale_factor"] = file["gzip"].attrs["add_offset"] = 0.5
    fields = (
        Index(),
        Field("plain", span=np.s_[1:]),
        Field("plain", span=np.s_[:-1], unpack=True),
        Field("gzip", span=np.s_[1:], unpack=True),
        Field("gzip", span=np.s_[1:], dtype="i4"),
        Field("table", member=["f2", "f0"]),
        Field("entries", offsets="edges", ragged="concat"),
    )
    whole = packed[1:], packed[:-1] / 2, packed[1:] + 0.5, packed[1:], records[:, [2, 0]]
    with on_device(Dataset(tmp_path / "a.h5", fields), shuffle=True) as loader:
        for index, *arrays, (entries, _) in (batch for _ in range(2) for batch in loader):
            at = index.to_host()
            for found, expected in zip(arrays, whole, strict=True):
                assert np.array_equal(found.to_host(), expected[at])
            assert entries.to_host().tolist() == [n for i in at for n in range(*edges[i : i + 2])]


@on_both
def test_translated_fields_arrive_on_the_card_and_times_on_the_host(tmp_path):
    serve(tmp_path)
    for n, order in enumerate([[0, 1], [1, 0]]):
        matrix = {"X/data": [1.0, 2.0], "X/indices": order, "X/indptr": [0, 1, 2]}
        names = {
            "var/names": np.array([b"a", b"b"])[order],
            "k/categories": [n],
            "k/codes": [0, -1],
        }
        with h5py.File(write(tmp_path / f"{n}.h5", **matrix, **names, when=[0, 1]), "a") as file:
            file["X"].attrs.update({"encoding-type": "csr_matrix", "shape": (2, 2)})
            file["var"].attrs["_index"], file["when"].attrs["units"] = "names", f"days since 200{n}"
    for extra in (), ("X",):
        with on_device(
            Dataset(tmp_path / "*.h5", (Field("when", unpack=True), "k", *extra))
        ) as loader:
            times, codes, *rows = next(iter(loader))
            assert (times[2], codes.to_host().tolist()) == (np.datetime64("2001"), [0, -1, 1, -1])
            assert [each.to_host().tolist() for each in rows] == [[[1, 0], [0, 2]] * 2] * len(extra)


def pretend_cupy():
    """As much of CuPy as adopts memory. Its sparse matrix is SciPy's, read back from the card."""
    gpu, array = Gpu.at(0), type("ndarray", (DeviceArray,), {"__module__": "cupy"})
    cuda = SimpleNamespace(
        is_available=lambda: True,
        runtime=SimpleNamespace(getDevice=lambda: 0),
        Device=lambda _: contextlib.nullcontext(),
        UnownedMemory=lambda pointer, _size, owner, _index: (pointer, owner),
        MemoryPointer=lambda memory, _offset: memory,
    )
    sys.modules["cupy"] = SimpleNamespace(
        cuda=cuda,
        ndarray=lambda shape, dtype, memory: array(memory[0], shape, dtype, gpu, memory[1]),
        empty=lambda shape, dtype: array.empty(gpu, shape, dtype),
    )
    sys.modules["cupyx.scipy.sparse"] = SimpleNamespace(
        csr_matrix=lambda arrays, shape: (
            lambda: scipy.sparse.csr_array(tuple(each.to_host() for each in arrays), shape)
        )
    )


@on_standin
def test_sparse_rows_arrive_on_the_card_with_sorted_columns(tmp_path):
    serve(tmp_path)
    rng = np.random.default_rng(0)
    dense = rng.integers(1, 99, (64, WIDTH)).astype("f4") * (rng.random((64, WIDTH)) < 0.5)
    dense[8:16] = 0
    matrix = scipy.sparse.csr_array(dense[:, ::-1])
    arrays = {"data": matrix.data, "indices": WIDTH - 1 - matrix.indices, "indptr": matrix.indptr}
    file = write(tmp_path / "a.h5", **{f"X/{name}": each for name, each in arrays.items()})
    with h5py.File(file, "a") as opened:
        opened["X"].attrs.update({"encoding-type": "csr_matrix", "shape": dense.shape})
    data = Dataset(file, (Field("X", sparse=True), Index()))
    with on_device(data) as loader, pytest.raises(ValueError, match=r'sparse=True needs.*"cupy"'):
        next(iter(loader))

    pretend_cupy()
    for shuffle in False, True:
        with on_device(data, output=None, shuffle=shuffle) as loader:
            batches = list(loader)
        assert len(batches) == 8
        for read_back, index in batches:
            assert read_back().has_canonical_format
            assert np.array_equal(read_back().toarray(), dense[index.to_host()])
