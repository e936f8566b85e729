"""Chunk indexes that are read from the file's own bytes, against HDF5's listing."""

import os
import struct

import h5py
import numpy as np
import pytest

from h5prefetch.chunks.grid import chunk_counts
from h5prefetch.hdf5.catalog import Catalog, ChunkIndexes
from h5prefetch.hdf5.worker import chunk_list
from h5prefetch.hdf5.worker.headers import Headers
from h5prefetch.hdf5.worker.service import LocalWorker


def listed(path):
    """Each chunk's offset, size and mask, or None if the index counts as damaged."""
    worker = LocalWorker()
    [match] = Catalog(worker).describe([bytes(path)], [b"x"], b"/")
    index = ChunkIndexes(worker).get(match.layout)
    count = np.prod(chunk_counts(match.layout.shape, match.layout.chunks))
    return index and np.stack(index.entries(np.arange(count))).tolist()


@pytest.fixture
def by_hdf5(monkeypatch):
    def run(path):
        with monkeypatch.context() as patch:
            patch.setattr(Headers, "of", lambda *_: None)
            return listed(path)

    return run


@pytest.fixture
def handed_over(monkeypatch):
    """For each listing that HDF5 takes over, how many chunks were listed before."""
    counts, real = [], chunk_list._list_with_hdf5
    monkeypatch.setattr(chunk_list, "_list_with_hdf5", lambda *a: counts.append(a[3]) or real(*a))
    return counts


def write(path, chunks=20_000):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=np.arange(chunks, dtype="u2"), chunks=(1,))
    return path


def nodes(path, level):
    data, at = path.read_bytes(), -1
    while (at := data.find(b"TREE\1" + bytes([level]), at + 1)) >= 0:
        yield at


def overwrite(path, offset, data):
    with open(path, "r+b") as file:
        os.pwrite(file.fileno(), data, offset)


@pytest.mark.parametrize("seed", range(8))
def test_trees_of_any_shape_are_listed_without_hdf5(tmp_path, by_hdf5, handed_over, seed):
    rng, path = np.random.default_rng(seed), tmp_path / "a.h5"
    rank = 1 + seed % 4
    chunk = tuple(rng.integers(1, 4, rank).tolist())
    shape = tuple(int(n * 12_000 ** (1 / rank)) + 1 for n in chunk)
    with h5py.File(path, "w") as file:
        options = {"chunks": chunk, "maxshape": (None,) * rank, "compression": "lzf"}
        data = file.create_dataset("x", shape, "u1" if seed % 2 else "3i2", **options)
        for row in rng.permutation(shape[0])[: min(3000, 1 + shape[0] * 2 // 3)]:
            data[row] = rng.integers(0, 99, shape[1:] + data.dtype.shape)
        data.resize(shape[0] - 2, 0)
    found = listed(path)
    assert not handed_over
    assert np.count_nonzero(found[1]) > 1000
    assert found == by_hdf5(path)


@pytest.mark.parametrize("options", [{"libver": "latest"}, {"userblock_size": 512}])
def test_other_formats_are_left_to_hdf5(tmp_path, handed_over, options):
    with h5py.File(path := tmp_path / "a.h5", "w", **options) as file:
        file.create_dataset("x", data=np.arange(100, dtype="u1"), chunks=(1,))
    data = path.read_bytes()
    assert [data[offset] for offset in listed(path)[0]] == list(range(100))
    assert handed_over == [0]


def test_hdf5_goes_on_from_where_a_tree_turns_unusual(tmp_path, by_hdf5, handed_over):
    path = write(tmp_path / "a.h5")
    # The first chunk of the last leaf now starts past the end, as that of a writer may.
    overwrite(path, max(nodes(path, 0)) + 32, struct.pack("<Q", 1 << 20))
    found = listed(path)
    assert 0 < handed_over[0] < 20_000
    assert np.count_nonzero(found[1]) == 19_999
    assert found == by_hdf5(path)


def test_a_node_that_is_held_twice_is_damage(tmp_path):
    path = write(tmp_path / "a.h5", 1000)
    [root] = nodes(path, 1)
    overwrite(path, root + 80, path.read_bytes()[root + 48 : root + 56])
    assert listed(path) is None


def test_a_damaged_tree_lists_as_with_hdf5(tmp_path, by_hdf5):
    rng, path = np.random.default_rng(0), write(tmp_path / "a.h5", 300)
    sound, starts, outcomes = path.read_bytes(), [*nodes(path, 0), *nodes(path, 1)], set()
    whole = listed(path)
    for turn in range(300):
        data = bytearray(sound)
        data[rng.choice(starts) + rng.integers(rng.choice([8, 120]))] ^= 1 << rng.integers(8)
        (path := tmp_path / f"{turn}.h5").write_bytes(data)
        found = listed(path)
        assert found == by_hdf5(path), turn
        outcomes.add(found and found == whole)
    assert outcomes == {None, True, False}


@pytest.mark.parametrize("level", [0, 1])
@pytest.mark.parametrize("key", ["second", "closing"])
@pytest.mark.parametrize("offset", [8, 16], ids=["row", "element"])
def test_a_key_between_chunks_is_damage_in_any_node(tmp_path, by_hdf5, level, key, offset):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=np.arange(1200, dtype="i4"), chunks=(4,))
    data, node = path.read_bytes(), min(nodes(path, level))
    at = node + 24 + 32 * (1 if key == "second" else data[node + 6]) + offset
    overwrite(path, at, bytes([data[at] ^ 1]))
    assert listed(path) is by_hdf5(path) is None
