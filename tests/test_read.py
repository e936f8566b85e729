import os
import subprocess
import sys
import threading

import h5py
import hdf5plugin
import numpy as np
import pytest
from daemons import write
from hypothesis import given, settings
from hypothesis import strategies as st
from standin.selections import STORAGE, expected, selections

import h5prefetch

VALUES = np.arange(7 * 9 * 11, dtype="f4").reshape(7, 9, 11)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    kinds = {name: (VALUES, options) for name, options in STORAGE.items()}
    return write(tmp_path_factory.mktemp("read") / "a.h5", **kinds)


@settings(max_examples=150)
@given(name=st.sampled_from(sorted(STORAGE)), select=selections(VALUES.shape))
def test_any_selection_equals_numpys(stored, name, select):
    found = h5prefetch.read(stored, name, select)
    np.testing.assert_array_equal(found, expected(VALUES, select), strict=True)


@pytest.mark.parametrize(
    "options",
    [{}, {"chunks": (300, 70), "compression": "lzf"}, {**hdf5plugin.Bitshuffle()}],
    ids=str,
)
def test_a_dataset_of_many_units_is_read_whole(tmp_path, options):
    values = np.arange(1500 * 1001, dtype="i8").reshape(1500, 1001)
    file = write(tmp_path / "a.h5", x=(values, options))
    for select in (np.s_[...], np.s_[3:-3], np.s_[::-2, 5:]):
        np.testing.assert_array_equal(h5prefetch.read(file, "x", select), values[select])


KINDS = {
    "bool": np.array([True, False, True]),
    "half": np.arange(3, dtype=">f2"),
    "complex": np.arange(3) * (1 + 2j),
    "long": np.arange(3, dtype=np.longdouble),
    "fixed": np.array([b"a", b"", b"ccc"]),
    "compound": np.array([(1, 2.5)] * 3, np.dtype([("a", "u1"), ("b", ">f8")], align=True)),
    "text": np.array(["a", "", "é"], h5py.string_dtype()),
    "scalar": np.float32(2.5),
    "scalar text": "word",
    "empty": np.zeros((0, 4), "i2"),
    "empty text": np.zeros(0, h5py.string_dtype()),
}


@pytest.mark.parametrize("name", KINDS)
def test_every_type_equals_h5pys_in_native_order(tmp_path, name):
    file = write(tmp_path / "a.h5", x=KINDS[name])
    found = h5prefetch.read(file, "x")
    with h5py.File(file) as opened:
        wanted = opened["x"][...]
    assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype.newbyteorder("="))
    assert found.tolist() == wanted.tolist()
    out = np.zeros_like(found)
    assert h5prefetch.read(file, "x", out=out).tolist() == wanted.tolist() == out.tolist()


def test_ragged_unwritten_and_array_typed_data_equal_h5pys(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("ragged", (3,), h5py.vlen_dtype("i4"))[1] = [1, 2]
        file.create_dataset("never", (5, 4000), "f4", fillvalue=-7)
        file.create_dataset("sparse", (9, 4), "i2", chunks=(2, 2), fillvalue=3)[4] = 1
        file.create_dataset("arrays", (4,), "(3,)i4")[...] = np.arange(12).reshape(4, 3)
    with h5py.File(tmp_path / "a.h5") as file:
        for name, dataset in file.items():
            found = h5prefetch.read(file.filename, name)
            assert [row.tolist() for row in found] == [row.tolist() for row in dataset[...]]


@pytest.mark.parametrize("mode", ["r", "r+"])
def test_a_file_that_the_user_has_open_is_read_and_stays_open(tmp_path, mode):
    kinds = {name: (VALUES, options) for name, options in STORAGE.items()}
    with h5py.File(write(tmp_path / "a.h5", **kinds), mode) as file:
        for name in kinds:
            np.testing.assert_array_equal(h5prefetch.read(file.filename, name), file[name][...])


def test_frameworks_get_their_own_arrays_and_can_be_read_into(stored):
    import jax
    import torch

    for output, kind in (("torch", torch.Tensor), ("jax", jax.Array)):
        found = h5prefetch.read(stored, "gzip", output=output)
        assert isinstance(found, kind)
        np.testing.assert_array_equal(found, VALUES)
    out = torch.zeros(9, 11, requires_grad=True)
    assert h5prefetch.read(stored, "gzip", 2, out=out) is out
    np.testing.assert_array_equal(out.detach(), VALUES[2])


@pytest.mark.parametrize(
    ("arguments", "kind", "words"),
    [
        ({"file": "absent.h5"}, FileNotFoundError, "absent.h5"),
        ({"file": __file__}, OSError, "HDF5"),
        ({"file": 3}, TypeError, "path"),
        ({"path": "gzap"}, KeyError, "gzip"),
        ({"path": "*"}, ValueError, "name one"),
        ({"select": 7}, IndexError, "below 7"),
        ({"select": (0, 0, 0, 0)}, IndexError, "4 entries"),
        ({"device": "tpu"}, ValueError, "cuda:N"),
        ({"output": "cupy"}, ValueError, "numpy"),
        ({"out": VALUES[1:].copy()}, ValueError, r"\(7, 9, 11\)"),
        ({"out": VALUES.astype("f8")}, ValueError, "float32"),
        ({"out": np.asfortranarray(VALUES)}, ValueError, "contiguous"),
        ({"out": np.broadcast_to(VALUES, VALUES.shape)}, ValueError, "writable"),
        ({"out": []}, TypeError, "NumPy"),
        ({"out": VALUES.copy(), "device": "cuda"}, TypeError, "GPU"),
    ],
)
def test_bad_input_names_the_cause(stored, arguments, kind, words):
    with pytest.raises(kind, match=words) as caught:
        h5prefetch.read(**{"file": stored, "path": "gzip"} | arguments)
    assert isinstance(caught.value, h5prefetch.Error)


def test_a_damaged_chunk_is_an_error_only_for_selections_that_need_it(tmp_path):
    file = write(tmp_path / "a.h5", x=(VALUES, {"chunks": (1, 9, 11), "compression": "gzip"}))
    with h5py.File(file, "r+") as opened:
        opened["x"].id.write_direct_chunk((4, 0, 0), b"not deflate")
    np.testing.assert_array_equal(h5prefetch.read(file, "x", np.s_[:4]), VALUES[:4])
    with pytest.raises(h5prefetch.Error, match=r"a\.h5"):
        h5prefetch.read(file, "x")


def test_reading_to_the_host_loads_no_cuda(stored):
    code = (
        f"import sys, h5prefetch; h5prefetch.read({str(stored)!r}, 'gzip');"
        "assert not {'cuda', 'cupy', 'kvikio', 'torch'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_nothing_is_written_after_an_interrupt_has_been_raised(tmp_path, monkeypatch):
    with h5py.File(path := tmp_path / "data.h5", "w") as file:
        file["x"] = np.ones(5 << 20, np.uint8)
    reading, left, ended = threading.Event(), threading.Event(), threading.Event()
    preadv, start, left_early = os.preadv, threading.Thread.start, []

    def held_preadv(*arguments):
        reading.set()
        left_early.append(left.wait(0.1))
        ended.set()
        return preadv(*arguments)

    def interrupted_start(thread):
        start(thread)
        reading.wait()
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(os, "preadv", held_preadv)
        patch.setattr(threading.Thread, "start", interrupted_start)
        with pytest.raises(KeyboardInterrupt):
            h5prefetch.read(path, "x", out=np.zeros(5 << 20, np.uint8))
    left.set()
    ended.wait()
    assert left_early == [False]


def test_selections_of_large_contiguous_data_equal_numpys(file):
    values = np.random.default_rng(0).integers(0, 1 << 15, (40, 300, 600), "i2")
    with h5py.File(file, "w") as out:
        out["x"], out["swapped"] = values, values.astype(">i2")
    selections = np.s_[5::2, ::-1, [7, 3, 30], 9], np.s_[:, 20:290, 100:], np.s_[4, :, 9:200]
    for select in (*selections[0], *selections[1:]):
        for name in ("x", "swapped"):
            np.testing.assert_array_equal(h5prefetch.read(file, name, select), values[select])
