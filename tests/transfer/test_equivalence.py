"""Every fast path, through the real daemon, against plain indexing of what h5py reads."""

import contextlib
import itertools

import h5py
import numpy as np
import pytest
from daemons import Daemon
from hypothesis import given, settings
from hypothesis import strategies as st

import h5prefetch
from h5prefetch import Field

# Small pieces make small data take the paths of large data.
SMALL = """
from h5prefetch.planner import shares, tuning
from h5prefetch.transfer import reading
tuning.UNIT_BYTES = 256
tuning.OWN_READ_BYTES = 32
tuning.TEMPORARY_BYTES = 64
tuning.SHORT_RUN_BYTES = tuning.LISTED_STEP_BYTES = 4
reading._RUNS_AT_ONCE = 7
shares.Machine.of = classmethod(lambda cls, *_: cls(2, 4, 1024))
"""
NO_CACHE = """
from h5prefetch.planner import rounds
rounds.Rounds._keeps = lambda *_: False
"""
ON_DISK = """
from h5prefetch.planner import rounds
shares._choose_resident = lambda *_: (set(), 0)
shares.Machine.disk_buffer = lambda *_: 1024
rounds._gains_from_saving = lambda *_: True
tuning.DISK_ROW_BYTES, tuning.DISK_BLOCK_BYTES = 64, 128
"""
DAEMONS = {"disk": SMALL + ON_DISK, "as is": "", "cache": SMALL, "window": SMALL + NO_CACHE}
serial = itertools.count()


@pytest.fixture(scope="module", params=DAEMONS.values(), ids=DAEMONS)
def socket(request):
    with contextlib.closing(Daemon("32MiB", prelude=request.param)) as daemon:
        yield daemon.socket


def random_values(rng, shape):
    kind = rng.choice(["u1", ">i2", "f4", ">f8", "c16", "S3", "?", "i8", "vlen"])
    numbers = rng.integers(0, 200, shape)
    if kind == "vlen":
        return numbers.astype("S3").astype(object), h5py.string_dtype("ascii")
    return numbers.astype(kind), kind


def random_file(rng, folder):
    """One dataset, and its values as h5py reads them."""
    shape = tuple(rng.integers(1, rng.choice([4, 9, 14]), rng.integers(1, 5)).tolist())
    values, dtype = random_values(rng, shape)
    options = {}
    if rng.random() < 0.6:
        chunks = [rng.choice([1, n, n, rng.integers(1, n + 1)]) for n in shape]
        options = {
            "chunks": tuple(map(int, chunks)),
            "compression": rng.choice([None, "gzip", "lzf"]),
        }
        options["shuffle"] = rng.random() < 0.3
    path = folder / f"{next(serial)}.h5"
    with h5py.File(path, "w") as file:
        dataset = file.create_dataset("x", data=values, dtype=dtype, **options)
        return path, dataset[...]


def random_pick(rng, size):
    step = int(rng.choice([1, 1, 2, -1, 3]))
    return rng.choice(
        np.array(
            [
                slice(None),
                slice(int(rng.integers(-size, size)), None, step),
                int(rng.integers(-size, size)),
                rng.integers(0, size, rng.integers(1, 5)).tolist(),
            ],
            object,
        )
    )


def random_view(rng, values, fewest_axes=0):
    """Axes and a selection, and the values with the selection made and the axes in place."""
    count = min(values.ndim, max(fewest_axes, int(rng.choice([0, 1, 1, 1, 2, 3]))))
    axes = tuple(rng.permutation(values.ndim)[:count].tolist())
    if rng.random() < 0.4:
        axes = tuple(range(count))
    rest = [axis for axis in range(values.ndim) if axis not in axes]
    select = tuple(random_pick(rng, values.shape[axis]) for axis in rest) * (rng.random() < 0.5)
    for axis, pick in zip(rest, select, strict=False):
        values = values.take(np.atleast_1d(np.arange(values.shape[axis])[pick]), axis)
    removed = tuple(axis for axis, pick in zip(rest, select, strict=False) if isinstance(pick, int))
    return axes, select, values, removed


def assert_same(found, expected):
    found = np.asarray(found, object) if expected.dtype == object else found
    assert found.shape == expected.shape
    assert found.dtype == expected.dtype.newbyteorder("=")
    np.testing.assert_array_equal(found, expected)


@settings(max_examples=100)
@given(seed=st.integers(0, 1 << 32))
def test_rows_equal_h5py(socket, tmp_path_factory, seed):
    rng = np.random.default_rng(seed)
    path, values = random_file(rng, tmp_path_factory.getbasetemp())
    axes, select, values, removed = random_view(rng, values)
    lead = [values.shape[axis] for axis in axes]
    order = [*axes, *(axis for axis in range(values.ndim) if axis not in axes)]
    rows = values.transpose(order).squeeze(tuple(map(order.index, removed)))
    rows = rows.reshape(int(np.prod(lead)), *rows.shape[len(axes) :])
    dtype = "f4" if values.dtype.kind in "iu" and rng.random() < 0.3 else None

    field = Field("x", axis=axes or None, select=select, dtype=dtype)
    data = h5prefetch.Dataset(path, field, socket=socket)
    sampler = rng.integers(0, len(rows), 40) if rng.random() < 0.5 else rng.permutation(len(rows))
    size = int(rng.integers(1, 10)) * (1 + len(sampler) // 100)
    with h5prefetch.Loader(data, size, sampler=sampler) as loader:
        for _ in range(2):
            samples = [sample for batch in loader for sample in batch]
            expected = rows[sampler].astype(dtype or rows.dtype)
            assert_same(np.array(samples, expected.dtype.newbyteorder("=")), expected)


@settings(max_examples=60)
@given(seed=st.integers(0, 1 << 32))
def test_boxes_equal_padded_slices(socket, tmp_path_factory, seed):
    rng = np.random.default_rng(seed)
    path, values = random_file(rng, tmp_path_factory.getbasetemp())
    axes, select, values, removed = random_view(rng, values, fewest_axes=1)
    edge = str(rng.choice(["zero", "repeat"]))
    start = rng.integers(-4, [values.shape[axis] + 2 for axis in axes], (12, len(axes)))
    stop = start + rng.integers(0, 7, start.shape)
    if rng.random() < 0.5:
        lengths = [values.shape[axis] for axis in axes]
        start, stop = start.clip(0, lengths), stop.clip(0, lengths)

    def boxes(samples, _):
        return np.zeros_like(samples), start[samples], stop[samples]

    dtype = "f4" if values.dtype.kind in "iu" and rng.random() < 0.3 else None
    values = values.astype(dtype or values.dtype)
    field = Field("x", axis=axes, select=select, dtype=dtype, boxes=boxes, edge=edge, ragged=True)
    data = h5prefetch.Dataset(path, field, length=12, socket=socket)
    with h5prefetch.Loader(data, 5) as loader:
        samples = [sample for _ in range(2) for batch in loader for sample in batch]
    for found, first, end in zip(samples, [*start, *start], [*stop, *stop], strict=True):
        expected = values
        for axis, wanted in zip(axes, map(np.arange, first, end), strict=True):
            expected = expected.take(wanted, axis, mode="clip")
            if edge == "zero":
                outside = (wanted < 0) | (wanted >= values.shape[axis])
                np.moveaxis(expected, axis, 0)[outside] = b"" if values.dtype.kind in "OS" else 0
        assert_same(found, expected.squeeze(removed))


@settings(max_examples=12)
@given(seed=st.integers(0, 1 << 32))
def test_many_small_parts_equal_h5py(socket, tmp_path_factory, seed):
    rng = np.random.default_rng(seed)
    path = tmp_path_factory.getbasetemp() / f"{next(serial)}.h5"
    dtype, by_row = rng.choice([None, "f4"]), rng.random() < 0.5
    select = (..., slice(1, 3)) if rng.random() < 0.3 else (...,)
    storage = [{}, {"compression": "gzip", "shuffle": rng.random() < 0.5}]
    storage.append(
        {**storage[rng.integers(2)], "chunks": (rng.integers(2, 10), 2), "maxshape": (None, 3)}
    )
    storage, parts = rng.choice(storage), []
    with h5py.File(path, "w") as file:
        for number in range(20):
            kind = rng.choice(["i2", ">i2", "u1", "f8"] if dtype else ["i2"])
            values = rng.integers(0, 200, (rng.integers(1, 9), 3)).astype(kind)
            file.create_dataset(f"part{number}/x", data=values, **storage)
            parts.append(values[select].astype(dtype or kind))
    expected = [row for part in parts for row in part] if by_row else parts
    field = Field("*/x", axis=0 if by_row else None, select=select, dtype=dtype, ragged=True)
    sampler = rng.permutation(len(expected))
    with h5prefetch.Loader(
        h5prefetch.Dataset(path, field, socket=socket), 7, sampler=sampler
    ) as loader:
        found = [sample for _ in range(2) for batch in loader for sample in batch]
    for sample, number in zip(found, [*sampler, *sampler], strict=True):
        assert_same(sample, expected[number])
