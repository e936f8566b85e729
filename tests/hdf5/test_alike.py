"""What is read from a file's own headers, against what HDF5 says of the same datasets."""

import os
from pathlib import Path

import h5py
import msgspec
import numpy as np
import pytest

from h5prefetch.errors import Error
from h5prefetch.hdf5.catalog import Catalog
from h5prefetch.hdf5.worker import alike
from h5prefetch.hdf5.worker.headers import Headers
from h5prefetch.hdf5.worker.service import LocalWorker

STORAGES = [
    {},
    {"track_times": True},
    {"chunks": (2, 3), "compression": "gzip"},
    {"chunks": (2, 3), "fillvalue": 7},
    {"chunks": (2, 3), "fillvalue": 8, "maxshape": (None, 3)},
    {"chunks": (2, 3), "maxshape": (40, None)},
]
TYPES = ["<f4", ">f4", "<i2", np.dtype([("a", "i1"), ("b", "f8")])]


def described(files, pattern=b"*/x"):
    matches = Catalog(LocalWorker()).describe(list(map(bytes, files)), [pattern], b"/")
    return {(match.file, match.name): _without_extents(match.layout) for match in matches}


def _without_extents(layout):
    """Only the headers give those, so they are checked here."""
    if layout.chunk_extents:
        chunks = []
        with h5py.File(layout.file.path) as file:
            file[layout.path].id.chunk_iter(chunks.append)
        right = [[chunk.byte_offset, chunk.size] for chunk in chunks]
        assert np.frombuffer(layout.chunk_extents, np.int64).reshape(-1, 2).tolist() == right
    return msgspec.structs.replace(layout, chunk_extents=b"")


@pytest.fixture
def by_hdf5(monkeypatch):
    def describe(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(Headers, "of", lambda *_: None)
            return described(*arguments)

    return describe


@pytest.fixture
def asked(monkeypatch):
    """The datasets that HDF5 is asked about."""
    nodes, describe = [], alike.describe
    monkeypatch.setattr(alike, "describe", lambda *it: nodes.append(it[1]) or describe(*it))
    return nodes


def add_group(file, name, rng):
    group, storage = file.create_group(name), STORAGES[rng.integers(len(STORAGES))]
    dtype = "<i2" if "fillvalue" in storage else TYPES[rng.integers(len(TYPES))]
    for other in range(rng.choice([0, 1, 12])):
        group[f"other{other}"] = other
    x = group.create_dataset("x", (rng.integers(2, 30), 3), dtype, **storage)
    if rng.random() < 0.9:
        x[...] = np.ones((), dtype)
    for number in range(rng.choice([0, 0, 2, 12])):
        x.attrs[f"note{number}"] = rng.random()
    if rng.random() < 0.2:
        x.attrs["scale_factor"] = rng.random()
    if rng.random() < 0.1:
        group.move("x", "y")
        group["x"] = h5py.SoftLink(f"/{name}/y")


@pytest.mark.parametrize("options", [{}, {"libver": "latest"}, {"track_order": True}], ids=str)
def test_groups_are_described_as_hdf5_would(file, by_hdf5, asked, options):
    rng = np.random.default_rng(0)
    with h5py.File(file, "w", **options) as out:
        for number in range(150):
            add_group(out, f"g{number}", rng)
    found = described([file])
    assert len(asked) < 0.8 * len(found) == 120
    assert found == by_hdf5([file])


@pytest.mark.parametrize("libver", ["earliest", "latest"])
def test_files_of_unlike_structure_need_hdf5_once(tmp_path, by_hdf5, asked, libver):
    files = [tmp_path / f"{number}.h5" for number in range(6)]
    for number, path in enumerate(files):
        with h5py.File(path, "w", libver=libver) as out:
            for other in range(number):
                out[f"other{other}"] = np.ones(other + 1)
            out["g/x"] = np.ones((number + 1, 5), "u2")
            out["g/x"].attrs["number"] = number
    found = described(files)
    assert len(asked) <= 1
    assert found == by_hdf5(files)


@pytest.mark.parametrize("libver", ["earliest", "latest"])
def test_a_damaged_header_is_refused_or_described_as_hdf5_would(file, by_hdf5, libver):
    with h5py.File(file, "w", libver=libver) as out:
        out["a/x"], out["b/x"] = np.ones((2, 3)), np.ones((4, 3))
        start = h5py.h5o.get_info(out["b/x"].id).addr
    sound = file.read_bytes()
    for at in range(start, start + 144):
        file.write_bytes(sound[:at] + bytes([sound[at] ^ 2]) + sound[at + 1 :])
        try:
            right = by_hdf5([file])
        except Error:
            continue  # HDF5 also minds what has no bearing on the values.
        assert described([file]) == right, at


@pytest.mark.skipif("H5PREFETCH_CORPUS" not in os.environ, reason="it needs HDF5's test files")
def test_the_corpus_is_described_as_hdf5_would(by_hdf5):
    for path in sorted(Path(os.environ["H5PREFETCH_CORPUS"]).rglob("*.h5")):
        try:
            right = by_hdf5([path], b"*")
        except Error:
            continue
        assert described([path], b"*") == described([path], b"*") == right, path
