"""Each of the four paths, through the real daemon, against plain indexing of what h5py reads."""

import contextlib
import itertools

import h5py
import numpy as np
import pytest
from daemons import FALLBACK, Daemon, write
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


@pytest.fixture(scope="module", params=DAEMONS)
def daemon(request):
    with contextlib.closing(Daemon("32MiB", prelude=DAEMONS[request.param])) as daemon:
        daemon.kind = request.param
        yield daemon


def assert_path(daemon, loader, path, name="x"):
    """That rows took the path that this daemon is meant to try, and no other."""
    with h5py.File(path) as file:
        dataset = file[name]
        first = "from_h5py" if dataset.compression == "unknown" else "decoded"
        if not dataset.chunks:
            allowed = {"read"} if daemon.kind == "window" else {"read", "copied"}
        else:
            allowed = {"window": {first}, "disk": {first, "read"}}.get(daemon.kind, {"copied"})
    stats = loader.stats()
    taken = {way for way in ("copied", "read", "decoded", "from_h5py") if stats[f"rows_{way}"]}
    assert taken <= allowed
    assert taken or not stats["bytes_delivered"]
    return taken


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
        if rng.random() < 0.1 and values.dtype != object:
            options |= FALLBACK
    path = folder / f"{next(serial)}.h5"
    with h5py.File(path, "w") as file:
        dataset = file.create_dataset("x", data=values, dtype=dtype, **options)
        return path, dataset[...]


def random_cast(rng, values):
    """Some are made by the C, and some by NumPy."""
    casts = values.dtype.kind in "iufb" and rng.random() < 0.4
    return str(rng.choice(["f2", "f4", "f8", "i2", "i8", "c8"])) if casts else None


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
def test_rows_equal_h5py(daemon, tmp_path_factory, seed):
    rng = np.random.default_rng(seed)
    path, values = random_file(rng, tmp_path_factory.getbasetemp())
    axes, select, values, removed = random_view(rng, values)
    lead = [values.shape[axis] for axis in axes]
    order = [*axes, *(axis for axis in range(values.ndim) if axis not in axes)]
    rows = values.transpose(order).squeeze(tuple(map(order.index, removed)))
    rows = rows.reshape(int(np.prod(lead)), *rows.shape[len(axes) :])
    dtype = random_cast(rng, values)

    field = Field("x", axis=axes or None, select=select, dtype=dtype)
    data = h5prefetch.Dataset(path, field, socket=daemon.socket)
    sampler = rng.integers(0, len(rows), 40) if rng.random() < 0.5 else rng.permutation(len(rows))
    size = int(rng.integers(1, 10)) * (1 + len(sampler) // 100)
    with h5prefetch.Loader(data, size, sampler=sampler) as loader:
        for _ in range(2):
            samples = [sample for batch in loader for sample in batch]
            expected = rows[sampler].astype(dtype or rows.dtype)
            assert_same(np.array(samples, expected.dtype.newbyteorder("=")), expected)
        assert_path(daemon, loader, path)


@settings(max_examples=60)
@given(seed=st.integers(0, 1 << 32))
def test_boxes_equal_padded_slices(daemon, tmp_path_factory, seed):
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

    dtype = random_cast(rng, values)
    values = values.astype(dtype or values.dtype)
    field = Field("x", axis=axes, select=select, dtype=dtype, boxes=boxes, edge=edge, ragged=True)
    data = h5prefetch.Dataset(path, field, length=12, socket=daemon.socket)
    with h5prefetch.Loader(data, 5) as loader:
        samples = [sample for _ in range(2) for batch in loader for sample in batch]
        assert_path(daemon, loader, path)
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
def test_many_small_parts_equal_h5py(daemon, tmp_path_factory, seed):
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
        h5prefetch.Dataset(path, field, socket=daemon.socket), 7, sampler=sampler
    ) as loader:
        found = [sample for _ in range(2) for batch in loader for sample in batch]
        assert_path(daemon, loader, path, "part0/x")
    for sample, number in zip(found, [*sampler, *sampler], strict=True):
        assert_same(sample, expected[number])


def test_rows_that_the_disk_has_are_read_from_there(daemon, tmp_path):
    values = np.arange(64 * 48, dtype=">i4").reshape(64, 48)
    path = write(tmp_path / "a.h5", x=(values, {"chunks": (32, 5), "compression": "gzip"}))
    data = h5prefetch.Dataset(path, Field("x", dtype="f8"), socket=daemon.socket)
    with h5prefetch.Loader(data, 8, lookahead=0) as loader:
        assert_same(np.concatenate(list(loader)), values.astype("f8"))
        assert ("read" in assert_path(daemon, loader, path)) == (daemon.kind == "disk")


def test_slots_of_very_many_rows_equal_h5py(daemon, tmp_path):
    """Jobs pack their plans."""
    parts = np.split(np.arange(60_000, dtype="i4"), [25_000])
    options = {"chunks": (999,), "compression": "lzf"}
    path = write(tmp_path / "a.h5", a=(parts[0], options), b=(parts[1], options))
    for name, count in (("a", 25_000), ("*", 60_000)):
        order = np.random.default_rng(0).integers(0, count, 50_000)
        data = h5prefetch.Dataset(path, name, socket=daemon.socket)
        with h5prefetch.Loader(data, 10_000, sampler=order) as loader:
            assert_same(np.concatenate(list(loader)), order.astype("i4"))
            assert_path(daemon, loader, path, "a")
