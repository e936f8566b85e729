"""No file, lock or memory is held for longer than the class holds it, and no value goes stale."""

import gc
import os
import resource
import subprocess
import sys

import h5py
import numpy as np
import pytest
import torch
from daemons import write
from dropin_classes import Calls, assert_equal, compare, settled
from processes import descriptors

from h5prefetch import DataLoader


def reader(path, name="x", **options):
    def read(index):
        with h5py.File(path, "r", **options) as file:
            return file[name][index]

    return read


def is_open(path):
    return any(str(path) in name for name in descriptors().values())


def edit_elsewhere(path, value):
    code = f"import h5py, sys; h5py.File(sys.argv[1], 'r+')['x'][:] = {value}"
    subprocess.run([sys.executable, "-c", code, path], check=True)


def test_a_file_that_is_also_linked_to_gives_its_new_values(file, tmp_path):
    settled(file, x=(np.zeros(16), {"chunks": (4,)}))
    with h5py.File(tmp_path / "links.h5", "w") as links:
        links["x"] = h5py.ExternalLink(file, "x")
    both = reader(file), reader(tmp_path / "links.h5")
    batches = iter(loader := DataLoader(Calls(lambda i: [read(i) for read in both]), 4))
    next(batches), next(batches)
    assert not is_open(file)
    edit_elsewhere(file, 7)
    assert torch.stack(next(batches)).unique().tolist() == [7]
    assert loader.stats()["served"] == 1
    assert loader.stats()["remembered_opens"] > 12


@pytest.mark.parametrize("locking", [None, False])
def test_a_writer_in_this_process_is_neither_hindered_nor_missed(file, locking):
    settled(file, x=np.zeros(16))
    batches = iter(DataLoader(Calls(reader(file, locking=locking)), 4))
    next(batches)
    with h5py.File(file, "r+", locking=locking) as writer:
        writer["x"][:] = 1
        assert next(batches).tolist() == [1] * 4
        writer["x"][:] = 2
        assert next(batches).tolist() == [2] * 4
    assert next(batches).tolist() == [2] * 4


def test_a_file_is_locked_exactly_while_the_class_has_it(file):
    def is_locked():
        return bool(subprocess.run(["flock", "-n", file, "true"]).returncode)

    def read(index):
        with h5py.File(file) as handle:
            inside = handle["x"][index], is_locked()
            if index == 2:
                with pytest.raises(OSError, match="already open"):
                    h5py.File(file, "w")
        return *inside, is_locked()

    settled(file, x=np.arange(4))
    assert compare(lambda: Calls(read, 4), 2)["remembered_opens"] == 7


def test_no_chunk_cache_outlives_the_classs_handle(file):
    settled(file, x=(np.ones((16, 999)), {"chunks": (4, 999), "compression": "szip"}))
    before = h5py.h5f.get_obj_count(types=h5py.h5f.OBJ_FILE | h5py.h5f.OBJ_DATASET)

    def read(index):
        assert h5py.h5f.get_obj_count(types=h5py.h5f.OBJ_FILE | h5py.h5f.OBJ_DATASET) <= before
        return reader(file, rdcc_nbytes=1 << 30)(index)

    assert compare(lambda: Calls(read), 4)["reads"] == 32


def test_zipped_loaders_of_many_files_need_no_descriptors(tmp_path):
    paths = [write(tmp_path / f"{n}.h5", x=np.full(1, n)) for n in range(64)]
    loaders = [DataLoader(Calls(lambda i: reader(paths[i % 64])(0), 128), 8) for _ in range(4)]
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(
        resource.RLIMIT_NOFILE, (max(map(int, os.listdir("/proc/self/fd"))) + 24, limits[1])
    )
    try:
        total = sum(sum(batches).sum() for batches in zip(*loaders, strict=True))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert total == 8 * sum(range(64))


def test_a_file_that_the_class_keeps_or_removes_is_still_that_file(file, tmp_path):
    def read(index):
        kept.append(h5py.File(file))
        if index == 1:
            os.replace(write(tmp_path / "new.h5", x=np.zeros(2), y=np.zeros(1)), file)
        return kept[-1]["x"][index], kept[-1]["y"][0] if index else 5.0

    kept = []
    settled(file, x=np.arange(2.0), y=np.full(1, 5.0))
    assert_equal(
        [[torch.arange(2.0).double(), torch.full((2,), 5.0).double()]],
        list(DataLoader(Calls(read, 2), 2)),
    )
    assert kept[1]["x"][:].tolist() == [0, 1]
    kept.clear(), gc.collect()
    assert not is_open(file)


QUESTIONS = [
    "type(f), type(g), type(d), bool(f), bool(d), f.mode, f.filename",
    "d.name, g.name, d.parent.name, f[b'g'][b'x'][1], d.parent['x'][2]",
    "d.shape, str(d.dtype), d.ndim, d.size, d.chunks, len(d), np.array(d), d[-1], d[...]",
    "list(f), list(g.keys()), len(g), 'x' in g, 'no' in g, 'g/x' in f, g.get('no', 3)",
    "[(name, item.shape) for name, item in g.items()], f['/g/']['./x'][1], g['/soft'][2]",
    "dict(d.attrs), dict(f.attrs), len(g.attrs), d.attrs.get('no'), 'list' in d.attrs",
    "d.attrs['list'].__iadd__(1), d.attrs['words'].tolist(), f['text'].asstr()[0], f['one'][()]",
    "d == f['g/x'], d.file == f, f[d.ref].name, d.maxshape, d.compression, repr(d)",
    "f['missing']",
    "f['']",
    "f.close(), bool(f), bool(d), repr(f), 'x' in g",
    "f.close(), d[0]",
    "f.close(), f['g']",
    "d.file.close(), d[0]",
    "d.__setitem__(0, 1)",
]


@pytest.mark.parametrize("question", QUESTIONS)
def test_a_lazy_object_answers_as_h5pys_own(file, question):
    with h5py.File(file, "w") as made:
        made["g/x"], made["soft"], made["one"] = np.arange(4), h5py.SoftLink("/g/x"), 1.5
        made["text"], made.attrs["title"] = ["a", "b"], "é"
        made["g/x"].attrs.update(list=[1, 2], words=["a", "b"], big=np.ones(2, ">f4"))

    def ask(index):
        with h5py.File(file) as f:
            try:
                return eval(question, {"np": np, "f": f, "g": f["g"], "d": f["g"]["x"]})
            except Exception as error:
                return type(error), str(error).partition("(")[0]

    assert compare(lambda: Calls(ask, 3), 2, collate_fn=list)["remembered_opens"] == 5
    assert not is_open(file)


def test_a_small_gzip_file_for_each_sample_is_read_with_no_daemon_and_no_hdf5(tmp_path, daemon):
    image = np.arange(216 * 256, dtype="f4").reshape(216, 256)
    paths = [settled(tmp_path / f"{n}.h5", x=(image + n, {"compression": 1})) for n in range(8)]
    before = daemon.status()["samples"]
    stats = compare(lambda: Calls(lambda i: reader(paths[i])(...), 8), 2, True, num_workers=2)
    assert (stats["served"], stats["remembered_opens"], daemon.status()["samples"]) == (
        1,
        8,
        before,
    )


@pytest.mark.parametrize("workers", [0, 1])
def test_xarray_through_h5netcdf(tmp_path, workers):
    xarray, path = pytest.importorskip("xarray"), tmp_path / "weather.nc"
    values = np.random.default_rng(0).random((16, 20, 30), "f4")
    encoding = {"t": {"chunksizes": (1, 20, 30), "zlib": True}}
    xarray.Dataset({"t": (("time", "y", "x"), values)}).to_netcdf(
        path, engine="h5netcdf", encoding=encoding
    )
    with xarray.open_dataset(path, engine="h5netcdf", cache=False) as data:
        stats = compare(lambda: Calls(lambda i: data.t[i].values), 4, True, num_workers=workers)
    assert (stats["reads"], stats["served"]) == (32, 1)


@pytest.mark.parametrize("sparse", [False, True])
def test_backed_anndata(tmp_path, sparse):
    anndata, path = pytest.importorskip("anndata"), tmp_path / "cells.h5ad"
    counts = np.random.default_rng(0).poisson(1, (16, 50)).astype("f4")
    matrix = pytest.importorskip("scipy.sparse").csr_matrix(counts) if sparse else counts
    anndata.AnnData(matrix).write_h5ad(path)
    cells = anndata.read_h5ad(path, backed="r")
    stats = compare(
        lambda: Calls(lambda i: cells.X[i].toarray() if sparse else cells.X[i]), 4, True
    )
    cells.file.close()
    assert stats["served"] > 0.9, stats


def test_reads_that_cannot_be_seen_or_are_on_other_threads_are_told_of(file):
    from concurrent.futures import ThreadPoolExecutor

    tables = pytest.importorskip("tables")
    settled(file, x=np.arange(16))
    with tables.open_file(file) as handle:
        (why,) = compare(lambda: Calls(handle.root.x.__getitem__), 4)["not_served"]
    assert "PyTables cannot be seen" in why
    with ThreadPoolExecutor(1) as pool:
        stats = compare(lambda: Calls(lambda i: pool.submit(reader(file), i).result()), 4)
    assert stats["not_served"] == {"it was made on another thread, such as dask's": 32}
