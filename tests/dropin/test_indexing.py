"""Indexing under the hooks, against plain h5py: values, types, ownership and errors."""

import h5py
import hdf5plugin
import numpy as np
import pytest
import torch
from daemons import write
from dropin_classes import Calls, assert_equal, compare, opened
from hypothesis import Phase, given, note, settings
from hypothesis import strategies as st

from h5prefetch import DataLoader
from h5prefetch.dropin import costs

SHAPE = (12, 30, 40)
PADDED = np.dtype({"names": ["a", "b", "c"], "formats": ["u1", ">f8", "S3"], "itemsize": 16})
TYPES = {
    "float": "f4",
    "big-endian": ">i2",
    "complex": "c8",
    "bool": "?",
    "text": "S4",
    "enum": h5py.enum_dtype({"no": 0, "yes": 1}, "i1"),
    "compound": PADDED,
}


STORAGE = {
    "contiguous": {},
    "small chunks": {"chunks": (5, 7, 16)},
    "one large chunk": {"chunks": (12, 30, 400), "maxshape": (None,) * 3},
    "gzip": {"chunks": (1, 16, 40), "compression": "gzip", "shuffle": True},
    "lzf": {"chunks": (2, 30, 25), "compression": "lzf"},
    "for the daemon": {"chunks": (12, 30, 20), "compression": 0},
}


@pytest.fixture(scope="module")
def typed(tmp_path_factory):
    path, rng = tmp_path_factory.mktemp("indexing") / "typed.h5", np.random.default_rng(0)
    with h5py.File(path, "w") as file:
        for name, dtype in TYPES.items():
            values = rng.integers(0, 2 if name in ("bool", "enum") else 200, SHAPE).astype(dtype)
            for storage, options in STORAGE.items():
                file.create_dataset(f"{storage}/{name}", SHAPE, dtype, values, **options)
            file.create_dataset(f"scalar/{name}", (), dtype, values[0, 0, 0])
    return path


def picks(length):
    position = st.integers(-length - 1, length)
    bound, inside = st.none() | position, st.integers(0, length - 1)
    ascending = st.lists(inside, min_size=1, max_size=5, unique=True).map(sorted)
    usual = st.one_of(
        position,
        st.builds(slice, inside, st.none(), st.sampled_from([None, 1, 2, 7])),
        st.builds(slice, bound, bound),
        st.just(slice(None)),
        ascending,
    )
    odd = st.one_of(
        position.map(np.int16) | position.map(torch.tensor) | position.map(np.array),
        ascending.map(np.array) | ascending.map(torch.tensor) | ascending.map(tuple),
        st.lists(position, max_size=3),
        st.lists(st.booleans(), min_size=length, max_size=length).map(np.array),
        st.builds(slice, bound, bound, st.sampled_from([0, -1, 1.0])),
        st.sampled_from([..., None, True, np.True_, 1.0, "a", "missing", range(1, 4), [[1]]]),
    )
    return st.integers(0, 5).flatmap(lambda n: usual if n else odd)


@st.composite
def indices(draw):
    items = [
        draw(picks(length))
        for length in (*SHAPE, 2)[: draw(st.sampled_from([0, 1, 2, 3, 3, 3, 4]))]
    ]
    if draw(st.integers(0, 4)) == 0:
        items.insert(draw(st.integers(0, len(items))), ...)
    return items[0] if len(items) == 1 and draw(st.booleans()) else tuple(items)


def direct(dtype, spare=()):
    def read(data, index):
        out = np.ones(spare + np.shape(data[index]), dtype or data.dtype)
        data.read_direct(out, index, np.s_[1] if spare else None)
        return out

    return read


WAYS = {
    "index": lambda data, index: data[index],
    "wider": lambda data, index: data.astype("f8")[index],
    "narrower": lambda data, index: data.astype("i1")[index],
    "members": lambda data, index: data.fields(["c", "a"])[index],
    "array": lambda data, index: np.array(data),
    "direct": direct(None),
    "direct, into a row": direct("f8", (2,)),
    "direct, broadcast": lambda data, index: (
        data.read_direct(out := np.ones((2, *data.shape)), index),
        out,
    ),
}


def outcome(file, name, way, index):
    try:
        result = WAYS[way](file[name], index)
    except Exception as error:
        return type(error), str(error)
    if isinstance(result, np.ndarray):
        assert result.flags.writeable
        assert result.flags.c_contiguous
        kept = result.copy()
        result[...] = np.zeros((), result.dtype)
        return kept
    return result


class Reads:
    def __init__(self, file, cases):
        self.file, self.cases = file, cases

    def __len__(self):
        return len(self.cases)

    def __getitem__(self, number):
        return outcome(self.file, *self.cases[number])


@pytest.mark.parametrize("storage", [*STORAGE, "scalar"])
def test_every_read_gives_what_h5py_gives(typed, daemon, storage, monkeypatch):
    if storage == "for the daemon":  # So that a small file stands for a large one.
        monkeypatch.setitem(costs._FILTER_RATES, 1, 1e5)
    served, before = [], daemon.status()["samples"]
    names, ways = st.sampled_from(list(TYPES)), st.sampled_from(["index"] * 5 + list(WAYS))
    index = st.sampled_from([(), ..., (...,), 0]) if storage == "scalar" else indices()

    @settings(max_examples=5, phases=[Phase.generate], derandomize=True)
    @given(st.lists(st.tuples(names, ways, index), min_size=30, max_size=30))
    def check(cases):
        with opened(typed) as file:
            reads = Reads(file[storage], cases)
            loader = DataLoader(reads, 30, collate_fn=list)
            for batch in (*loader, *loader):
                for number, ours in enumerate(batch):
                    note(cases[number])
                    assert_equal(reads[number], ours)
        served.append(loader.stats()["served"])

    check()
    assert np.mean(served) > 0.3
    assert daemon.status()["samples"] > before or storage != "for the daemon"


LENGTHS = [0, 1, 7, 8, 3000, 70_000, 5, 40_000, 30_000, *range(20)]
VARIABLE = {
    "bytes": (h5py.vlen_dtype("u1"), lambda n: np.arange(n).astype("u1")),
    "floats": (h5py.vlen_dtype("f4"), lambda n: np.arange(n, dtype="f4")),
    "big-endian": (h5py.vlen_dtype(">i4"), lambda n: np.arange(n, dtype=">i4")),
    "text": (h5py.string_dtype(), lambda n: "é" * n),
    "ascii": (h5py.string_dtype("ascii"), lambda n: b"a" * n),
}


@pytest.mark.parametrize("options", [{}, {"chunks": (8,)}, {"compression": "gzip"}])
@pytest.mark.parametrize("name", VARIABLE)
def test_a_variable_length_value_is_h5pys(tmp_path, name, options):
    dtype, value = VARIABLE[name]
    with h5py.File(path := tmp_path / "data.h5", "w") as file:
        data = file.create_dataset("x", (len(LENGTHS) + 1,), dtype, **options)
        for row, length in enumerate(LENGTHS):
            data[row] = value(length)

    def read(row):
        with h5py.File(path) as file:
            data = file["x"]
            text = data.asstr()[row] if name == "text" else None
            return data[row], data[row, ...], list(data[row:][:1]), str(data.dtype.metadata), text

    stats = compare(lambda: Calls(read, len(LENGTHS) + 1), 4, collate_fn=list)
    assert (stats["served"] > 0.5) == (name != "big-endian")


@pytest.mark.parametrize(
    "options",
    [
        hdf5plugin.Blosc(),
        hdf5plugin.Blosc2(),
        hdf5plugin.Bitshuffle(),
        hdf5plugin.LZ4(),
        {"compression": "gzip", "shuffle": True, "fletcher32": True},
        {"scaleoffset": 0},
    ],
)
def test_other_filters_are_undone_in_the_worker(tmp_path, options):
    values = np.arange(32 * 600, dtype="i4").reshape(32, 600) % 100
    path = write(tmp_path / "data.h5", x=(values, {"chunks": (1, 400), **options}))

    def read(row):
        with h5py.File(path) as file:
            return file["x"][row]

    assert compare(lambda: Calls(read, 32), 4)["served"] == 1
