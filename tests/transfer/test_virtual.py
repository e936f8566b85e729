"""Virtual datasets of plain boxes, put together without h5py."""

import itertools
import os
from itertools import pairwise

import h5py
import numpy as np
import pytest
from daemons import write
from hypothesis import given, settings
from hypothesis import strategies as st

from h5prefetch import Dataset, Error, Field, Index, Loader, read
from h5prefetch.errors import ChangedError, DamagedError

serial = itertools.count()
DATA = np.arange(240, dtype="i4").reshape(40, 6)


def mosaic(rng, folder):
    """A random grid of boxes, each from anywhere in a source of its own shape and storage."""
    shape = tuple(rng.integers(1, 13, rng.integers(1, 4)).tolist())
    dtype = np.dtype(rng.choice(["u1", ">i2", "f8", "S3", "i2,f4"]))
    path, layout = folder / f"{next(serial)}.h5", h5py.VirtualLayout(shape, dtype)
    cuts = [sorted({0, n, *rng.integers(0, n, rng.integers(0, 3)).tolist()}) for n in shape]
    loose = rng.random() < 0.6
    with h5py.File(f"{path}.sources", "w", userblock_size=int(rng.choice([0, 512]))) as sources:
        for number, spans in enumerate(itertools.product(*map(pairwise, cuts))):
            if loose and rng.random() < 0.2:
                continue
            extent = [b - a for a, b in spans if b - a > 1 or rng.random() < 0.5] or [1]
            if loose and rng.random() < 0.3:
                extent.insert(rng.integers(len(extent) + 1), 1)
            before, after = rng.choice([0, 0, 2, 20], (2, len(extent))) * loose
            own = tuple((before + extent + after).tolist())
            chunks = tuple(int(rng.integers(n // 4 + 1, n + 1)) for n in own)
            storage = {"chunks": chunks, "compression": 1} if rng.random() < 0.5 else {}
            values = rng.integers(0, 200, own).astype(dtype)
            source = h5py.VirtualSource(sources.create_dataset(str(number), data=values, **storage))
            taken = tuple(map(slice, before.tolist(), (before + extent).tolist()))
            layout[tuple(slice(*span) for span in spans)] = source[taken]
    with h5py.File(path, "w") as file:
        file.create_virtual_dataset("x", layout, fillvalue=7 if dtype.kind in "iuf" else None)
    return path


def joined(file, rows, **storage):
    layout = h5py.VirtualLayout(DATA.shape, DATA.dtype)
    for number, (a, b) in enumerate(pairwise([0, *np.cumsum(rows)])):
        write(file.parent / f"{number}.h5", x=(DATA[a:b], storage))
        layout[a:b] = h5py.VirtualSource(f"{number}.h5", "x", DATA[a:b].shape)
    with h5py.File(file, "w") as out:
        out.create_virtual_dataset("x", layout)
    return file


@settings(max_examples=60)
@given(seed=st.integers(0, 1 << 32))
def test_random_boxes_equal_h5py(stack, daemon, same, tmp_path, seed):
    rng = np.random.default_rng(seed)
    path = mosaic(rng, tmp_path)
    assert stack.check(path).storage == "virtual"
    with h5py.File(path) as file:
        whole = file["x"][...]
    axis = int(rng.integers(whole.ndim))
    order = rng.permutation(whole.shape[axis])
    same(Dataset(path, Field("x", axis=axis))[order], np.moveaxis(whole, axis, 0)[order])


def test_each_chunk_of_joined_sources_is_decoded_once(start_daemon, same, file):
    """The sources' lengths are no multiples of their chunks."""
    start_daemon()
    data = Dataset(joined(file, [13, 13, 14], chunks=(8, 6), compression=1), ("x", Index()))
    with Loader(data, 7, shuffle=True) as loader:
        for batch, samples in loader:
            same(batch, DATA[samples])
        assert loader.stats()["chunks_decoded"] == 6


def test_windows_and_boxes_cross_from_one_source_into_the_next(socket, same, file):
    joined(file, [13, 27])
    windows = Dataset(file, Field("x", window=[0, 2], select=[4, 1]), socket=socket)
    same(windows[[12]], DATA[None, [12, 14]][..., [4, 1]])
    boxed = Field("x", boxes=lambda samples, _: (0, 10, 20))
    same(Dataset(file, boxed, length=1, socket=socket)[0], DATA[10:20])
    same(read(file, "x", np.s_[5:30, ::2]), DATA[5:30, ::2])


@pytest.mark.parametrize("name", ["1.h5", "data.h5"])
def test_a_change_to_any_file_is_noticed(daemon, same, file, name):
    data = Dataset(joined(file, [20, 20]), "x")
    with Loader(data, 40) as loader:
        same(next(iter(loader)), DATA)
        write(file.parent / name, x=-DATA[20:], more=np.arange(999))
        with pytest.raises(ChangedError, match=name):
            list(loader)
    same(data[-1], -DATA[-1])


def test_a_removed_source_is_never_read_as_the_fill_value(daemon, same, file):
    data = Dataset(joined(file, [20, 20]), "x")
    same(data[:], DATA)
    (file.parent / "1.h5").unlink()
    with pytest.raises(Error, match=r"1\.h5"):
        data[39]
    same(data[0], DATA[0])


@pytest.mark.parametrize("axis", [0, 1])
def test_a_damaged_chunk_is_named_in_its_source(daemon, file, axis):
    joined(file, [20, 20], chunks=(10, 3), compression=1)
    with h5py.File(file.parent / "1.h5", "a") as source:
        source["x"].id.write_direct_chunk((10, 3), b"no deflate")
    data = Dataset(file, Field("x", axis=axis))
    assert data[0].tolist() == DATA.take(0, axis).tolist()
    with pytest.raises(DamagedError, match=r"chunk at \(10, 3\) of .*1\.h5"):
        data[-1]


@pytest.mark.parametrize(
    ("places", "dtype", "why"),
    [
        ([np.s_[:20], np.s_[10:30]], "i4", "overlap"),
        ([np.s_[::2]], "i4", "not plain boxes"),
        ([np.s_[:20]], "f8", "converts"),
    ],
)
def test_other_mappings_stay_with_h5py(stack, file, places, dtype, why):
    write(file.parent / "a.h5", x=DATA[:20])
    layout = h5py.VirtualLayout(DATA.shape, dtype)
    for place in places:
        layout[place] = h5py.VirtualSource("a.h5", "x", (20, 6))
    with h5py.File(file, "w") as out:
        out.create_virtual_dataset("x", layout)
    described = stack.check(file)
    assert described.storage == "fallback"
    assert why in described.reason


@pytest.mark.parametrize(
    ("first_bytes", "kept_bytes", "storage"),
    [(240, 720, "virtual"), (240, 48, "virtual"), (240, 52, "fallback"), (100, 860, "fallback")],
)
def test_external_files_of_whole_rows_need_no_h5py(stack, file, first_bytes, kept_bytes, storage):
    files = [(f"{file}.0", 16, first_bytes), (f"{file}.1", 0, h5py.h5f.UNLIMITED)]
    write(file, x=(DATA, {"external": files}))
    os.truncate(f"{file}.1", kept_bytes)
    assert stack.check(file).storage == storage
