import os
import pickle
import threading
import tracemalloc
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pytest

from h5prefetch import errors
from h5prefetch.writing.writer import Writer

LAYOUTS = {
    "contiguous": {"length": 100},
    "growing": {},
    "chunked": {"length": 100, "chunks": (7, 2, 3)},
    "gzip": {"compression": ("gzip", 1), "chunks": (8, 3, 5)},
    "lzf": {"compression": "lzf", "chunks": (16, 2, 2)},
    "zstd": {"compression": "zstd", "length": 100},
}
each_layout = pytest.mark.parametrize("options", LAYOUTS.values(), ids=LAYOUTS)
VALUES = np.random.default_rng(0).random((100, 3, 5), np.float32)
VALUES[40:] = 1  # Both chunks that compress and chunks that do not.


@pytest.fixture
def out(tmp_path: Path) -> Path:
    return tmp_path / "out.h5"


def check(file: Path, expected: Any, path: str = "x") -> None:
    with h5py.File(file) as root:
        np.testing.assert_array_equal(root[path][: len(expected) + 1], expected, strict=True)


@each_layout
def test_batches_arrive_in_order_though_their_buffer_is_reused(out: Path, options: Any) -> None:
    before = set(os.listdir("/proc/self/fd")), set(threading.enumerate())
    buffer = np.empty_like(VALUES)
    with Writer(out, "a/b/x", **options) as writer:
        for start, stop in [(0, 1), (1, 1), (1, 38), (38, 41), (41, 100)]:
            buffer[start:stop] = VALUES[start:stop]
            writer.append(buffer[start:stop])
            buffer[:] = -1
            if stop == 38:
                writer.flush()
                with h5py.File(out) as root:
                    np.testing.assert_array_equal(root["a/b/x"][:38], VALUES[:38])
    check(out, VALUES, "a/b/x")
    assert set(os.listdir("/proc/self/fd")) <= before[0]
    assert set(threading.enumerate()) <= before[1]


def test_the_layout_is_the_one_asked_for(out: Path) -> None:
    for name, options in LAYOUTS.items():
        Writer(out, name, (3, 5), "f4", **options).close()
    with h5py.File(out) as root:
        assert (root["contiguous"].chunks, root["chunked"].chunks) == (None, (7, 2, 3))
        assert (root["growing"].shape, root["growing"].maxshape) == ((0, 3, 5), (None, 3, 5))
        assert (root["gzip"].compression, root["gzip"].compression_opts) == ("gzip", 1)
        assert not root["contiguous"][:].any()


@pytest.mark.parametrize("options", [{"length": 9}, {"compression": "lzf"}], ids=str)
@pytest.mark.parametrize("dtype", ["?", "u1", ">i4", "f2", "c8", "S3", "i1,(2,)f8"])
@pytest.mark.parametrize("shape", [(), (2,), (2, 0)], ids=str)
def test_every_plain_type_and_shape_is_kept(
    out: Path, options: Any, dtype: str, shape: Any
) -> None:
    values = np.random.default_rng(0).integers(0, 99, (9, *shape)).astype(dtype)
    with Writer(out, "x", **options) as writer:
        writer.append(values[::-1])
    check(out, values[::-1])


@pytest.mark.parametrize("compression", [None, "gzip", "lzf", "zstd"])
def test_rows_in_any_order_end_as_numpy_would_have_them(out: Path, compression: Any) -> None:
    rng, expected = np.random.default_rng(1), np.zeros((101, 3), np.int16)
    chunks = (8, 2) if compression else None
    with Writer(out, "x", length=101, chunks=chunks, compression=compression) as writer:
        for rows in [*rng.integers(-60, 20, (30, 9)), np.s_[3:30], np.s_[90:10:-7], [], [4, 5]]:
            expected[rows] = batch = rng.integers(1, 999, expected[rows].shape, np.int16)
            writer.write(rows, batch)
            if rng.random() < 0.2:
                writer.flush()
    check(out, expected)


def test_a_shuffle_larger_than_memory_is_compressed_once_in_fixed_memory(out: Path) -> None:
    rows = np.random.default_rng(0).permutation(1024)
    tracemalloc.start()
    with Writer(out, "x", length=1024, compression="lzf", chunks=(4, 1 << 15)) as writer:
        for some in rows.reshape(-1, 8):
            writer.write(some, np.broadcast_to(some[:, None].astype("i4"), (8, 1 << 15)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 48 << 20, "the data is 128 MiB"
    with h5py.File(out) as root:
        assert root["x"][:, -1].tolist() == list(range(1024))
        assert out.stat().st_size < root["x"].id.get_storage_size() + 50_000
    assert list(out.parent.iterdir()) == [out]


@pytest.mark.parametrize("shape", [(70, 1 << 20), (3, 20 << 20)], ids=str)
def test_a_batch_larger_than_staging_passes_through_it(out: Path, shape: Any) -> None:
    values = np.broadcast_to(np.arange(shape[0], dtype="u1")[:, None], shape)
    with Writer(out, "x", length=len(values)) as writer:
        writer.append(values)
    with h5py.File(out) as root:
        np.testing.assert_array_equal(root["x"][:, :: 1 << 18], values[:, :: 1 << 18])


def test_torch_tensors_are_written_as_the_values_that_they_show(out: Path) -> None:
    torch = pytest.importorskip("torch")
    tensor = torch.tensor([[1 + 2j, 3j], [4, 5 - 1j]], requires_grad=True)
    with Writer(out, "x", length=4) as writer:
        writer.write(torch.tensor([1, 0]), tensor.T.conj())
        writer.write(np.s_[2:], torch.ones(2, 2, dtype=torch.bfloat16))
    check(out, np.array([[-3j, 5 + 1j], [1 - 2j, 4], [1, 1], [1, 1]], "c8"))


def test_a_bad_batch_is_refused_and_the_writer_goes_on(out: Path) -> None:
    good = np.ones((2, 3), np.int16)
    with Writer(out, "x", (3,), "i2", length=4) as writer:
        writer.append(good)
        for batch, kind, message in [
            (good[:, :2], ValueError, r"shape \(2,\).*shape \(3,\)"),
            (good[0], ValueError, "first axis"),
            (good * 0.5, TypeError, "float64.*int16"),
            (np.full((1, 3), 1 << 20), TypeError, "lose data"),
            (np.ones((3, 3), "i2"), IndexError, "length of 4"),
            ({"x": good}, ValueError, "one array"),
        ]:
            with pytest.raises(kind, match=message) as caught:
                writer.append(batch)
            assert isinstance(caught.value, errors.Error)
        for rows in ([0, 4], [-5, 0], np.s_[3:5], [1], [0.0, 1.0], [True, False], 1):
            with pytest.raises(errors.UsageError, match="row"):
                writer.write(rows, good * 9)
        writer.append([[1, 1, 1]] * 2)
        with pytest.raises(TypeError, match="pickled"):
            pickle.dumps(writer)
    writer.close()
    with pytest.raises(errors.UsageError, match="closed"):
        writer.append(good)
    check(out, np.ones((4, 3), np.int16))


def test_floats_are_rounded_only_to_a_type_that_was_asked_for(out: Path) -> None:
    with Writer(out, "x", dtype="f2") as asked, Writer(out, "y") as inferred:
        asked.append(VALUES)
        inferred.append(VALUES.astype("f2"))
        with pytest.raises(TypeError, match="lose data"):
            inferred.append(VALUES)
        with pytest.raises(ValueError, match="length"):
            inferred.write([0], VALUES[:1])
    check(out, VALUES.astype("f2"))


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"overwrite": True, "compression": "rar"},
        {"overwrite": True, "compression": ("gzip", 10)},
        {"overwrite": True, "chunks": (4, 4)},
        {"overwrite": True, "chunks": (4, 4, 4)},
        {"overwrite": True, "length": -1},
        {"overwrite": True, "length": 1 << 55},
        {"overwrite": True, "length": 1 << 70},
        {"overwrite": True, "length": 5},
        {"overwrite": True, "dtype": "U4"},
        {"overwrite": True, "dtype": "i4"},
        {"overwrite": True, "sample_shape": (4,)},
        {"overwrite": True, "path": "g"},
        {"overwrite": True, "path": "g/x/y"},
        {"overwrite": True, "path": "far/x"},
        {"overwrite": True, "path": "/"},
    ],
    ids=str,
)
def test_a_refused_writer_changes_no_byte_of_the_file(out: Path, arguments: Any) -> None:
    with h5py.File(out, "w") as root:
        root["g/x"], root["far"] = VALUES, h5py.ExternalLink("other.h5", "/")
    before = out.read_bytes()
    with pytest.raises(errors.Error), Writer(out, **{"path": "g/x"} | arguments) as writer:
        writer.append(VALUES)
    assert out.read_bytes() == before


@pytest.mark.parametrize("file_options", [{}, {"libver": "latest", "userblock_size": 512}], ids=str)
@pytest.mark.parametrize("compression", [None, "gzip"])
def test_overwriting_replaces_only_that_dataset(
    out: Path, file_options: Any, compression: Any
) -> None:
    with h5py.File(out, "w", **file_options) as root:
        root["g/x"], root["kept"], root["link"] = VALUES, VALUES, h5py.SoftLink("/g")
        root.attrs["note"] = "kept"
    with Writer(out, "link/x", length=100, compression=compression, overwrite=True) as writer:
        writer.append(VALUES[:1])
    check(out, np.concatenate([VALUES[:1], np.zeros_like(VALUES[1:])]), "g/x")
    check(out, VALUES, "kept")
    with h5py.File(out, "r+") as root:
        assert root.attrs["note"] == "kept"


def test_writers_share_a_file_but_not_a_dataset(out: Path) -> None:
    writers = {name: Writer(out, name, **options) for name, options in LAYOUTS.items()}
    with pytest.raises(errors.ExistsError, match="another Writer"):
        Writer(out, "/gzip", overwrite=True)

    def work(writer: Writer) -> None:
        with writer:
            for batch in np.split(VALUES, 10):
                writer.append(batch)
                writer.flush()

    threads = [threading.Thread(target=work, args=[writer]) for writer in writers.values()]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)
    for name in LAYOUTS:
        check(out, VALUES, name)


def test_a_file_that_cannot_be_written_is_named_and_left_alone(out: Path) -> None:
    with pytest.raises(FileNotFoundError, match="folder"):
        Writer(out / "out.h5", "x")
    with h5py.File(out, "w"), pytest.raises(errors.WriteError, match="open in h5py"):
        Writer(out, "x")
    out.write_text("notes")
    with pytest.raises(errors.DamagedError, match="HDF5"):
        Writer(out, "x", overwrite=True)
    assert out.read_text() == "notes"


@each_layout
def test_a_dropped_writer_loses_nothing(out: Path, options: Any) -> None:
    Writer(out, "x", **options).append(VALUES)
    check(out, VALUES)


def test_members_are_not_swapped_and_masks_not_dropped(out: Path) -> None:
    points = np.array([((1, 2),)], [("at", [("x", "i4"), ("y", "i4")])])
    with Writer(out, "x") as writer:
        writer.append(points)
        with pytest.raises(errors.ArgumentTypeError, match="another order"):
            writer.append(np.array([((2, 1),)], [("at", [("y", "i4"), ("x", "i4")])]))
        with pytest.raises(errors.ArgumentTypeError, match="filled"):
            writer.append(np.ma.array(points, mask=True))
        writer.append(np.ma.array(points))
    check(out, points.repeat(2))


def test_large_integers_are_not_rounded_unasked(out: Path) -> None:
    with Writer(out, "x") as writer:
        writer.append([0.5])
        writer.append([2**53])
        with pytest.raises(errors.ArgumentTypeError, match="would lose data"):
            writer.append([2**53 + 1])
    check(out, np.array([0.5, 2**53]))
