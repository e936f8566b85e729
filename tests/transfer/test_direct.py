"""The direct path gives h5py's values, and is taken only where it can."""

import ctypes
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import h5py
import hdf5plugin
import numpy as np
import pytest
from h5py import h5d, h5p, h5s, h5t, h5z

from h5prefetch.hdf5.catalog import ChunkIndexes
from h5prefetch.hdf5.requests import ListChunks
from h5prefetch.model.status import Tally

RNG = np.random.default_rng(0)
STAGES = {
    "deflate": lambda plist: plist.set_deflate(1),
    "shuffle": lambda plist: plist.set_shuffle(),
    "fletcher32": lambda plist: plist.set_fletcher32(),
    "lzf": lambda plist: plist.set_filter(h5z.FILTER_LZF, h5z.FLAG_OPTIONAL),
    "szip": lambda plist: plist.set_szip(h5z.SZIP_NN_OPTION_MASK, 8),
    "zstd": lambda plist: plist.set_filter(hdf5plugin.ZSTD_ID, h5z.FLAG_OPTIONAL),
    "lz4": lambda plist: plist.set_filter(hdf5plugin.LZ4_ID, h5z.FLAG_OPTIONAL, (1024,)),
    "blosc": lambda plist: plist.set_filter(hdf5plugin.BLOSC_ID, h5z.FLAG_OPTIONAL),
}
# HDF5's szip mangles input that is not whole elements, so it follows only filters that keep them.
ORDERS = [
    order
    for order in [
        *itertools.permutations(STAGES, 1),
        *itertools.permutations(STAGES, 2),
        *itertools.permutations(["shuffle", "deflate", "fletcher32"]),
    ]
    if "szip" not in order[1:] or order[0] in ("shuffle", "fletcher32")
]
PADDED = np.dtype(
    {"names": ["a", "b"], "formats": [">i2", "f8"], "offsets": [2, 8], "itemsize": 24}
)


def create(file, data, chunks, *settings, stored=None):
    plist = h5p.create(h5p.DATASET_CREATE)
    plist.set_chunk(chunks)
    for setting in settings:
        setting(plist)
    with h5py.File(file, "w") as f:
        stored = stored or h5t.py_create(data.dtype)
        dataset = h5d.create(f.id, b"x", stored, h5s.create_simple(data.shape), plist)
        dataset.write(h5s.ALL, h5s.ALL, data, stored if data.dtype.kind == "S" else None)


@pytest.mark.parametrize("order", ORDERS, ids="+".join)
def test_filters_are_undone_in_any_order(stack, file, order):
    data = np.arange(18 * 300, dtype="i4").reshape(18, 300) // 7
    data[4:8] = RNG.integers(-(2**31), 2**31, (4, 300))  # Some filters skip these chunks.
    create(file, data, (4, 256), *(STAGES[name] for name in order))
    assert stack.check(file).storage == "chunked"


@pytest.mark.parametrize("options", [{}, {"chunks": (4, 3), "shuffle": True, "compression": 1}])
@pytest.mark.parametrize(
    "dtype",
    [
        *map(np.dtype, [">f4", ">f2", ">i2", "u1", "?", "c8", "g", "S5", "V3", "(2,3)>i2"]),
        *[PADDED, np.dtype([("p", PADDED, (2,))]), h5py.enum_dtype({"a": 0, "b": 1}, ">u2")],
        h5py.opaque_dtype(np.dtype("M8[s]")),
    ],
    ids=str,
)
def test_plain_types_are_read_directly(stack, file, dtype, options):
    raw = RNG.integers(0, 2, 70 * dtype.itemsize, np.uint8)
    with h5py.File(file, "w") as f:
        dataset = f.create_dataset("x", (10, 7), dtype, **options)
        dataset.id.write(h5s.ALL, h5s.ALL, raw, dataset.id.get_type())
    assert stack.check(file).storage == ("chunked" if options else "contiguous")


@pytest.mark.parametrize("block", [(1, 1, 4), (1, 2, 7), (2, 5, 7), (9, 5, 7), (1, 1, 1)])
def test_contiguous_data_can_be_cut_along_any_axis(stack, file, block):
    data = np.arange(105.0).reshape(3, 5, 7)
    with h5py.File(file, "w") as f:
        f["x"] = data
    stack.assert_same(stack.load(stack.layout(file), block=block), data)
    assert (stack.tally.bytes_read, stack.tally.chunks_decoded) == (data.nbytes, 0)


@pytest.mark.parametrize("data", [np.float32(3), np.zeros((0, 4)), np.zeros((4, 0))])
def test_scalar_and_empty_datasets_load(stack, file, data):
    with h5py.File(file, "w") as f:
        f["x"] = data
    stack.check(file)


def test_a_user_block_shifts_nothing(stack, file):
    with h5py.File(file, "w", userblock_size=4096) as f:
        f["flat"] = np.arange(9)
        f.create_dataset("chunked", data=np.arange(9), chunks=(2,))
        f.create_dataset("unwritten", (9,), "i4", fillvalue=-7)
    storage = [stack.check(file, name).storage for name in ("flat", "chunked", "unwritten")]
    assert storage == ["contiguous", "chunked", "fallback"]


@pytest.mark.parametrize(("fill_time", "fill"), [("ifset", -7), ("never", 0)])
def test_unwritten_chunks_hold_what_h5py_gives(stack, file, fill_time, fill):
    with h5py.File(file, "w") as f:
        options = {"fillvalue": -7, "fill_time": fill_time, "shuffle": True}
        f.create_dataset("x", (100, 4), ">f4", chunks=(10, 4), **options)[20:30] = 1
    assert stack.load(stack.check(file))[0, 0] == fill
    assert stack.tally.chunks_decoded == 2


@pytest.mark.parametrize("libver", ["earliest", "latest"])
@pytest.mark.parametrize("maxshape", [(6, None), (None, 8), (6, 20), (None, None)])
def test_chunks_are_placed_rightly_whichever_axis_grows(stack, file, libver, maxshape):
    with h5py.File(file, "w", libver=libver) as f:
        f.create_dataset("x", data=np.arange(48).reshape(6, 8), chunks=(2, 2), maxshape=maxshape)
    misplaced = (libver, maxshape) == ("latest", (6, None))
    assert stack.check(file).storage == ("fallback" if misplaced else "chunked")


def test_unfiltered_edge_chunks_are_not_decoded(stack, file):
    def skip_edges(plist):
        assert ctypes.PyDLL(h5p.__file__).H5Pset_chunk_opts(ctypes.c_int64(plist.id), 2) == 0

    create(file, np.arange(10), (4,), STAGES["shuffle"], skip_edges)
    assert "edge" in stack.check(file).reason


def test_an_integer_with_spare_bits_is_converted(stack, file):
    stored = h5t.STD_I16LE.copy()
    stored.set_precision(12)
    stored.set_offset(2)
    create(file, np.arange(-5, 5, dtype="i2"), (4,), stored=stored)
    assert stack.check(file).storage == "fallback"


@pytest.mark.parametrize("padding", [h5t.STR_NULLTERM, h5t.STR_SPACEPAD])
@pytest.mark.parametrize("size", [1, 4])
def test_string_padding_is_converted(stack, file, padding, size):
    stored = h5t.C_S1.copy()
    stored.set_size(size)
    stored.set_strpad(padding)
    create(file, np.array([b"a\0zz", b"b   ", b" ", b""], f"S{size}"), (2,), stored=stored)
    stack.check(file)


def test_the_byte_swapped_checksum_of_old_files_is_accepted(stack, file):
    create(file, np.arange(9) * 999, (9,), STAGES["fletcher32"])
    with h5py.File(file, "r+") as f:
        stored = f["x"].id.read_direct_chunk((0,))[1]
        swapped = np.frombuffer(stored[-4:], "u2").byteswap().tobytes()
        f["x"].id.write_direct_chunk((0,), stored[:-4] + swapped)
    stack.check(file)


def test_neighbouring_chunks_take_one_read(stack, file):
    create(file, np.arange(4000), (100,), STAGES["deflate"])
    stack.load(stack.layout(file))
    assert (stack.tally.reads, stack.tally.chunks_decoded) == (1, 40)


def test_a_huge_sparse_grid_costs_only_its_stored_chunks(stack, file):
    with h5py.File(file, "w") as f:
        f.create_dataset("x", (2**24, 2**24), "i4", chunks=(1, 1), fillvalue=5)[-1, -1] = 9
    out = np.zeros((2, 1, 1), "i4")
    assert not stack.store.decode(
        stack.layout(file), (1, 1), np.array([2**48 - 1, 3]), out, Tally()
    )
    assert out.ravel().tolist() == [9, 5]


def test_an_index_of_many_frames_is_joined_rightly(stack, file):
    create(file, np.arange(17_000), (1,))
    stack.assert_same(stack.load(stack.layout(file)), np.arange(17_000))


class Counting:
    def __init__(self, workers):
        self.workers, self.indexes = workers, 0

    def call(self, request):
        self.indexes += isinstance(request, ListChunks)
        return self.workers.call(request)


def test_an_index_is_built_once_however_many_threads_ask(stack, workers, file):
    create(file, np.arange(5000), (1,))
    layout, counting, barrier = stack.layout(file), Counting(workers), threading.Barrier(8)
    indexes = ChunkIndexes(counting)

    def get(_):
        barrier.wait()
        return indexes.get(layout)

    with ThreadPoolExecutor(8) as threads:
        assert len(set(threads.map(get, range(8)))) == counting.indexes == 1


@pytest.mark.parametrize(("idle_bytes", "builds"), [(0, 2), (1 << 20, 1)])
def test_an_index_goes_only_when_forgotten_and_over_the_bound(
    stack, workers, file, idle_bytes, builds
):
    create(file, np.arange(500), (1,))
    layout, counting = stack.layout(file), Counting(workers)
    indexes = ChunkIndexes(counting, idle_bytes)
    assert indexes.get(layout) is indexes.get(layout)
    indexes.forget([layout])
    indexes.get(layout)
    assert counting.indexes == builds
