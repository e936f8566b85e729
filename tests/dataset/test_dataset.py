"""`Dataset`: its files, its structure, what it says of itself, and reads by index."""

import collections
import multiprocessing
import pickle
import re

import h5py
import numpy as np
import pytest
from daemons import FALLBACK, id_file, write

from h5prefetch import Attr, Dataset, Error, Field, Index, Loader

Pair = collections.namedtuple("Pair", "first second")


def test_a_glob_sorts_naturally_and_a_list_keeps_its_order(daemon, tmp_path):
    for n in (1, 2, 10):
        id_file(tmp_path / f"pt-{n}.h5", 1, first=n)
    data = Dataset([tmp_path / "pt-10.h5", str(tmp_path / "pt-*.h5")], "y")
    assert data[:].tolist() == [10, 1, 2, 10]


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [("*", [1]), ("*.h5", [1]), ("*/*", [3, 2]), ("**", [1, 3, 2]), ("r*/**", [2])],
)
def test_a_glob_leaves_out_folders_and_links_to_them(daemon, tmp_path, pattern, expected):
    data = tmp_path / "data"
    (data / "run.h5" / "empty").mkdir(parents=True)
    (tmp_path / "elsewhere").mkdir()
    (data / "link.h5").symlink_to(tmp_path / "elsewhere")
    for first, name in enumerate(["a.h5", "run.h5/b.h5", "link.h5/c.h5"], start=1):
        id_file(data / name, 1, first=first)
    assert Dataset(data / pattern, "y")[:].tolist() == expected


def test_an_existing_path_is_never_a_glob(daemon, tmp_path):
    id_file(tmp_path / "a1.h5", 1, first=1)
    assert Dataset(id_file(tmp_path / "a[1].h5", 1, first=7), "y")[0] == 7


def test_relative_paths_and_home_are_the_clients(daemon, tmp_path, monkeypatch):
    (folder := tmp_path / "run [é]").mkdir()
    id_file(folder / "a b.h5", 1, first=3)
    monkeypatch.chdir(folder)
    monkeypatch.setenv("HOME", str(folder))
    data = Dataset(["a b.h5", "~/a*.h5", "*.h5"], "y")
    monkeypatch.chdir("/")
    assert data[:].tolist() == [3, 3, 3]


def test_batches_and_the_spec_have_the_structure_of_the_fields(daemon, same, file):
    data = Dataset(id_file(file, 4, width=2), {"a": ("x", {7: Pair("y", Index())}), "b": "y"})
    x, y = np.array([[3, 3]], "i4"), np.array([3])
    same(data[[3]], {"a": (x, {7: Pair(y, y)}), "b": y})
    same(data[-1], {"a": (x[0], {7: Pair(y[0], y[0])}), "b": y[0]})
    number = ((), np.int64)
    assert data.spec == {"a": (((2,), np.int32), {7: (number, number)}), "b": number}


def test_parts_and_locate_count_episodes_and_dropped_rows(daemon, tmp_path):
    files = [str(id_file(tmp_path / f"{n}.h5", rows)) for n, rows in enumerate([7, 0, 4])]
    data = Dataset(files, Field("x", window=[-1, 0]), episodes=[0, 3, 7])
    assert data.parts == [
        (files[0], "x", 0, (3, 8)),
        (files[0], "x", 2, (4, 8)),
        (files[1], "x", 5, (0, 8)),
        (files[2], "x", 5, (4, 8)),
    ]
    assert np.array(data.locate([0, 2, 4, 5, -1])).tolist() == [[0, 1, 1, 3, 3], [1, 1, 3, 1, 3]]
    assert np.array(data.subset([5, 2]).locate([1])).tolist() == [[1], [1]]


def test_a_subset_of_a_subset_keeps_the_numbers_of_the_whole(daemon, file):
    data = Dataset(id_file(file, 10), ("y", Index())).subset([9, 7, 7, 1]).subset([3, 1, 2])
    assert np.array(data[:]).tolist() == [[1, 7, 7]] * 2
    assert list(Loader(data.subset([]), 2, shuffle=True)) == []


@pytest.mark.parametrize("options", [{}, FALLBACK], ids=["direct", "fallback"])
def test_indices_may_be_unsorted_and_repeat_in_every_column(daemon, file, options):
    with h5py.File(id_file(file, 10, **options), "a") as handle:
        handle["text"] = [str(i) for i in range(10)]
    data, order = Dataset(file, ("x", "y", "text")), [7, 2, 2, 9, 0, 7]
    for x, y, text in (data[order], *Loader(data, batch_sampler=[order])):
        assert x[:, 0].tolist() == y.tolist() == list(map(int, text)) == order
    with pytest.raises(IndexError, match="10"):
        data[[10]]
    assert data[[]][0].shape == (0, 8)
    assert [y for _, y, _ in data] == list(range(10))


def test_reads_by_index_use_the_loaders_cache(start_daemon, file):
    daemon = start_daemon("64MiB")  # A shared one may still be decoding for an earlier test.
    data = Dataset(id_file(file, 64, chunks=(8, 8), compression="gzip"), "x")
    assert [data[i][0] for i in (3, 4, 3)] == [3, 4, 3]
    assert daemon.status()["chunks_decoded"] == 1
    list(Loader(data, 8, shuffle=True))
    data[[63, 9]]
    assert daemon.status()["chunks_decoded"] == 8


def test_a_large_read_by_index_leaves_its_room_to_the_next_loader(start_daemon, file):
    start_daemon("8MiB")
    data = Dataset(id_file(file, 200, width=8192), "x")
    assert data[:][:, 0].tolist() == list(range(200))
    assert [batch[0, 0] for batch in Loader(data, 100)] == [0, 100]
    assert data[:][:, 0].tolist() == list(range(200))


def test_a_sample_is_the_users_to_keep_and_change(daemon, file):
    data = Dataset(id_file(file, 50, width=20000), "x")
    samples = [data[i] for i in range(50)]
    samples[0] += 9
    assert [sample[-1] for sample in samples] == [9, *range(1, 50)]
    assert not data[0].any()


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_used_dataset_works_in_a_child_and_still_in_its_parent(daemon, same, file, method):
    data = Dataset(id_file(file, 20, compression="gzip"), {"x": Field("x", window=[0, 1])})
    expected = data[[7, 2]]
    same(pickle.loads(pickle.dumps(data))[[7, 2]], expected)
    with multiprocessing.get_context(method).Pool(1) as pool:
        same(pool.apply(data.__getitem__, ([7, 2],)), expected)
    same(data[[7, 2]], expected)


@pytest.mark.parametrize("shape", [(0,), (0, 3), (3, 0)])
def test_an_empty_dataset_gives_empty_samples_or_none(daemon, same, file, shape):
    data = Dataset(write(file, x=np.ones(shape)), "x")
    same(list(Loader(data, 3, shuffle=True)), [np.ones(shape)] * bool(shape[0]))


BAD_INPUT = {
    "missing file": (lambda: Dataset("no.h5", "x"), FileNotFoundError, "no.h5"),
    "empty glob": (lambda: Dataset("no*.h5", "x"), FileNotFoundError, "no*.h5"),
    "not HDF5": (lambda: Dataset("notes.txt", "x"), OSError, "notes.txt … HDF5"),
    "missing dataset": (lambda: Dataset("a.h5", "xx"), KeyError, "'xx' … did you mean 'x'"),
    "file with no match": (lambda: Dataset("*.h5", "x*"), KeyError, "b.h5 … 'x*'"),
    "missing attribute": (lambda: Dataset("a.h5", Attr("/", "z")), KeyError, "attribute 'z'"),
    "lengths": (
        lambda: Dataset("a.h5", ("y", Field("y", files="b.h5"))),
        ValueError,
        "a.h5 has 10 rows … b.h5 has 7 rows",
    ),
    "numbers of parts": (
        lambda: Dataset(None, [Field("y", files=["a.h5"] * n, axis=None) for n in (2, 3)]),
        ValueError,
        "2 parts … 3 parts",
    ),
    "length": (lambda: Dataset("a.h5", "y", length=3), ValueError, "10 rows … length is 3"),
    "no length": (lambda: Dataset("a.h5", Field("y", boxes=print)), ValueError, "length="),
    "axis": (lambda: Dataset("a.h5", Field("x", axis=2)), ValueError, "axis 2 … (10, 8)"),
    "select": (lambda: Dataset("a.h5", Field("x", select=8)), IndexError, "position 8"),
    "rows": (lambda: Dataset("a.h5", Field("x", rows=[10])), IndexError, "holds 10"),
    "episodes": (lambda: Dataset("a.h5", "x", episodes=[5, 2]), ValueError, "ascending"),
    "index": (lambda: Dataset("a.h5", "x")[-11], IndexError, "-11 … 10 samples"),
    "float index": (lambda: Dataset("a.h5", "x")[[0.5]], TypeError, "integers"),
    "nested index": (lambda: Dataset("a.h5", "x")[[[0], [1, 2]]], TypeError, "integers"),
    "sampled index": (
        lambda: list(Loader(Dataset("a.h5", "x"), sampler=[0, 10])),
        IndexError,
        "index 10",
    ),
    "budget": (
        lambda: list(Loader(Dataset("b.h5", "huge"), 2)),
        MemoryError,
        "budget",
    ),
}


@pytest.mark.parametrize("case", BAD_INPUT)
def test_bad_input_is_one_clear_error_and_the_daemon_goes_on(daemon, tmp_path, monkeypatch, case):
    monkeypatch.chdir(tmp_path)
    id_file("a.h5", 10)
    with h5py.File(write("b.h5", y=np.arange(7)), "a") as file:
        file.create_dataset("huge", (2, 1 << 30), "u1", chunks=(1, 1 << 20))
    (tmp_path / "notes.txt").write_text("notes")
    attempt, kind, words = BAD_INPUT[case]
    with pytest.raises(kind, match=".*".join(map(re.escape, words.split(" … ")))) as caught:
        attempt()
    assert isinstance(caught.value, Error)
    assert Dataset("a.h5", "y")[4] == 4
