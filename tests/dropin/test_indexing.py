"""Indexing under the hooks, against plain h5py: values, types, ownership and errors."""

import h5py
import numpy as np
import pytest
import torch
from dropin_classes import assert_equal, opened
from hypothesis import given, settings
from hypothesis import strategies as st

from h5prefetch import DataLoader

pytestmark = pytest.mark.usefixtures("daemon")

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


@pytest.fixture(scope="module")
def typed(tmp_path_factory):
    """Chunks overhang the data, which makes even the smallest read worth serving."""
    path, rng = tmp_path_factory.mktemp("indexing") / "typed.h5", np.random.default_rng(0)
    with h5py.File(path, "w") as file:
        for name, dtype in TYPES.items():
            values = rng.integers(0, 2 if name in ("bool", "enum") else 200, SHAPE).astype(dtype)
            chunks = (7, 16, 4096 // np.dtype(dtype).itemsize)
            options = {"chunks": chunks, "maxshape": (None,) * 3, "compression": 0}
            file.create_dataset(name, SHAPE, dtype, values, compression_opts=None, **options)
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
        data.read_direct(out := np.ones((2, *SHAPE)), index),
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


@pytest.mark.parametrize("foresight", [True, False])
def test_every_read_gives_what_h5py_gives(typed, foresight):
    served = []

    @settings(max_examples=12)
    @given(
        st.lists(
            st.tuples(
                st.sampled_from(list(TYPES)),
                st.sampled_from(["index"] * 5 + list(WAYS)),
                indices(),
            ),
            min_size=25,
            max_size=25,
        )
    )
    def check(cases):
        with opened(typed) as file:
            expected = [outcome(file, *case) for case in cases * 2]
            loader = DataLoader(Reads(file, cases * 2), 50, collate_fn=list, foresight=foresight)
            assert_equal([expected], list(loader))
        served.append(loader.stats()["foreseen" if foresight else "served"])

    check()
    assert np.mean(served) > 0.3
