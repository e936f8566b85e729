"""What goes through h5py: plugins, variable lengths, external storage and virtual datasets."""

import resource

import h5py
import hdf5plugin
import numpy as np
import psutil
import pytest
from daemons import FALLBACK
from h5py import h5d, h5p, h5s, h5t

from h5prefetch.errors import (
    ChangedError,
    DamagedError,
    MissingDatasetError,
    MissingFileError,
    MissingPackageError,
)
from h5prefetch.hdf5.pool import WorkerPool

DATA = np.arange(60, dtype="i4").reshape(10, 6)


def write(file, data, **options):
    with h5py.File(file, "w") as f:
        f.create_dataset("x", data=data, **options)


def join(file, sources, rows, columns=6, spare=0):
    """A virtual dataset of sources laid end to end, then `spare` rows of fill."""
    layout = h5py.VirtualLayout((sum(rows) + spare, columns), "i4")
    for source, stop, count in zip(sources, np.cumsum(rows), rows, strict=True):
        layout[stop - count : stop] = h5py.VirtualSource(str(source), "x", (count, columns))
    with h5py.File(file, "w") as f:
        f.create_virtual_dataset("x", layout, fillvalue=-1)


def endless(start, stride, count, block):
    space = h5s.create_simple((0, 6), (h5s.UNLIMITED, 6))
    space.select_hyperslab((start, 0), (count, 1), (stride, 1), (block, 6))
    return space


def grow(file, *mappings):
    plist = h5p.create(h5p.DATASET_CREATE)
    plist.set_fill_value(np.array(-1, "i4"))
    for virtual, name, source in mappings:
        plist.set_virtual(virtual, name, b"x", source)
    with h5py.File(file, "w") as f:
        h5d.create(f.id, b"x", h5t.STD_I32LE, h5s.create_simple((0, 6), (h5s.UNLIMITED, 6)), plist)


@pytest.mark.parametrize("options", [hdf5plugin.SZ3(absolute=0.1), hdf5plugin.Sperr()])
def test_other_filters_are_read_in_their_own_chunks(stack, file, options):
    write(file, np.arange(600, dtype="f4").reshape(20, 30), chunks=(16, 16), **options)
    layout = stack.check(file)
    assert (layout.storage, layout.chunks) == ("fallback", (16, 16))


@pytest.mark.parametrize("chunks", [None, (2,)])
def test_variable_length_values_equal_h5py(stack, file, chunks):
    record = np.dtype([("n", ">i2"), ("s", h5py.string_dtype()), ("v", h5py.vlen_dtype("f4"))])
    with h5py.File(file, "w") as f:
        f.create_dataset("text", data=["é" * 500] * 5, chunks=chunks)
        f["scalar"] = "one"
        ragged = f.create_dataset("ragged", (5,), h5py.vlen_dtype("i2"), chunks=chunks)
        records = f.create_dataset("records", (5,), record, chunks=chunks)
        for i in range(4):
            ragged[i] = np.arange(i)
            records[i] = (i, "a" * i, np.ones(i + 1, "f4"))
    for name in ("scalar", "ragged", "records"):
        stack.check(file, name)
    assert 1000 <= stack.check(file, "text").element_bytes <= 1010


def test_the_options_that_tests_share_do_need_h5py(stack, file):
    write(file, DATA, **FALLBACK)
    assert stack.check(file).storage == "fallback"


def test_a_block_may_cut_the_axes_of_an_array_type(stack, file):
    with h5py.File(file, "w") as f:
        f.create_dataset("x", (10,), "(6,)i4", external=[(f"{file}.raw", 0, 240)])[...] = DATA
    stack.assert_same(stack.load(stack.layout(file), block=(1, 4)), DATA)


def test_a_missing_plugin_fails_the_chunks_that_need_it(stack, file):
    with h5py.File(file, "w") as f:
        options = {"compression": 40000, "allow_unknown_filter": True}
        dataset = f.create_dataset("x", (8,), "u1", chunks=(4,), **options)
        dataset.id.write_direct_chunk((0,), b"abcd", filter_mask=1)
        dataset.id.write_direct_chunk((4,), b"abcd", filter_mask=0)
    loaded, errors = stack.attempt(stack.layout(file))
    assert (loaded[:4].tobytes(), list(errors)) == (b"abcd", [1])
    assert isinstance(errors[1], MissingPackageError)
    assert "40000" in str(errors[1])


def test_external_storage_is_found_beside_the_file_and_then_in_the_clients_folder(stack, file):
    with h5py.File(file, "w") as f:
        f.create_dataset("x", (10, 6), "i4", external=[("x.raw", 0, 240)])
    (cwd := file.parent / "cwd").mkdir()
    with pytest.raises(MissingFileError, match=r"x\.raw"):
        stack.layout(file, cwd=cwd)
    DATA.tofile(cwd / "x.raw")
    stack.assert_same(stack.load(stack.layout(file, cwd=cwd)), DATA)
    (-DATA).tofile(file.parent / "x.raw")
    stack.assert_same(stack.load(stack.layout(file, cwd=cwd)), -DATA)


def test_virtual_datasets_equal_h5py_when_nested_strided_and_partly_filled(stack, file):
    write(file.parent / "a%.h5", DATA.astype(">f8"), chunks=(4, 6), compression=1)
    write(file.parent / "b.h5", -DATA)
    join(file.parent / "inner.h5", ["a%%.h5", "/moved/b.h5"], [10, 10], spare=2)
    layout = h5py.VirtualLayout((2, 22, 6), "i8")
    layout[0] = h5py.VirtualSource("inner.h5", "x", (22, 6))
    layout[1, 1:20:2, ::2] = h5py.VirtualSource(".", "own", (10, 6))[:, 3:]
    with h5py.File(file, "w") as f:
        f["own"] = DATA
        f.create_virtual_dataset("x", layout, fillvalue=-2)
    described = stack.check(file)
    assert (described.chunks, len(described.depends)) == ((1, 4, 6), 3)


def test_virtual_strings_equal_h5py(stack, file):
    write(file.parent / "a.h5", ["a", "bc"])
    layout = h5py.VirtualLayout((4,), h5py.string_dtype())
    layout[:2] = layout[2:] = h5py.VirtualSource("a.h5", "x", (2,))
    with h5py.File(file, "w") as f:
        f.create_virtual_dataset("x", layout)
    stack.check(file)


def test_sources_of_a_symlinked_file_are_found_beside_the_link(stack, file):
    (blobs := file.parent / "blobs").mkdir()
    join(blobs / "1", ["a.h5"], [10])
    file.symlink_to(blobs / "1")
    write(file.parent / "a.h5", DATA)
    stack.assert_same(stack.load(stack.check(file)), DATA)


def test_unlimited_mappings_reach_as_far_as_their_sources(stack, file):
    write(file.parent / "a.h5", DATA[:5], maxshape=(None, 6))
    write(file.parent / "b.h5", -DATA[:2], maxshape=(None, 6))
    grow(
        file,
        (endless(0, 4, h5s.UNLIMITED, 2), b"a.h5", endless(0, 1, 1, h5s.UNLIMITED)),
        (endless(2, 4, h5s.UNLIMITED, 2), b"b.h5", endless(0, 1, h5s.UNLIMITED, 1)),
    )
    assert stack.check(file).shape == (9, 6)
    (file.parent / "b.h5").unlink()
    assert sorted(stack.attempt(stack.layout(file))[1]) == [1, 3]


def test_numbered_sources_are_counted_again_when_one_is_added(stack, file):
    grow(file, (endless(0, 10, h5s.UNLIMITED, 10), b"part%b.h5", h5s.create_simple((10, 6))))
    for count in (1, 2, 3):
        write(file.parent / f"part{count - 1}.h5", DATA + count)
        assert stack.check(file).shape == (10 * count, 6)


@pytest.mark.parametrize("kind", [MissingFileError, MissingDatasetError, DamagedError])
def test_a_missing_source_fails_only_its_own_rows(stack, file, kind):
    write(file.parent / "a.h5", DATA, chunks=(5, 6))
    if kind is MissingDatasetError:
        h5py.File(file.parent / "b.h5", "w").close()
    elif kind is DamagedError:
        (file.parent / "b.h5").write_text("not HDF5")
    join(file, ["a.h5", "b.h5", "a.h5"], [10, 4, 10])
    layout = stack.layout(file)
    loaded, errors = stack.attempt(layout)
    assert (layout.chunks, sorted(errors)) == ((2, 6), [5, 6])
    assert isinstance(errors[5], kind)
    assert "b.h5" in str(errors[5])
    stack.assert_same(loaded[14:], DATA)
    write(file.parent / "b.h5", DATA[:4])
    stack.check(file)


def test_a_source_that_changes_is_an_error_and_is_then_read_anew(stack, file):
    write(file.parent / "a.h5", DATA)
    join(file, ["a.h5"], [10])
    layout = stack.check(file)
    write(file.parent / "a.h5", -DATA, compression=1)
    assert {type(error) for error in stack.attempt(layout)[1].values()} == {ChangedError}
    stack.assert_same(stack.load(stack.layout(file)), -DATA)


def test_a_virtual_dataset_that_is_its_own_source_is_refused(stack, file):
    join(file, ["."], [10])
    with pytest.raises(DamagedError, match="own sources"):
        stack.layout(file)


def test_more_sources_than_descriptors_are_all_read(make_stack, file):
    for i in range(300):
        write(file.parent / f"{i}.h5", [[i + 1]])
    join(file, [f"{i}.h5" for i in range(300)], [1] * 300, columns=1)
    before, pool = set(psutil.Process().children()), WorkerPool(1)
    try:
        stack = make_stack(pool)
        stack.layout(file.parent / "0.h5")
        [worker] = set(psutil.Process().children()) - before
        worker.rlimit(resource.RLIMIT_NOFILE, (128, 128))
        assert stack.load(stack.layout(file), block=(300, 1)).ravel().tolist() == [*range(1, 301)]
    finally:
        pool.close()
