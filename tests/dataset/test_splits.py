import h5py
import numpy as np
import pytest

from h5prefetch import Dataset, Field, Index, Loader, concat

LENGTHS = [3, 9, 4, 6, 2, 8]


def numbers(sets):
    return [each[:].tolist() for each in sets]


@pytest.fixture
def episodes(daemon, tmp_path):
    """Three files of two episodes. A sample is its episode's number, twice, and its own."""
    for number, length in enumerate(LENGTHS):
        with h5py.File(tmp_path / f"f{number // 2}.h5", "a") as file:
            file[f"e{number}/id"] = np.full(length, number)
    return Dataset(tmp_path / "f*.h5", (Field("e*/id", window=[0, 1]), Index()))


def test_a_split_is_the_same_in_every_release(data, episodes):
    assert numbers(data.split([0.9, 0.04, 0.06]))[1:] == [[1, 31, 74, 86], [28, 34, 51, 70, 91, 98]]
    assert numbers(data.split([97, 3], seed=1))[1] == [21, 34, 54]
    by_part, by_file = (episodes.split([0.7, 0.3], by)[1][:][0] for by in ("part", "file"))
    assert [np.unique(by_part).tolist(), np.unique(by_file).tolist()] == [[1], [2, 3]]


@pytest.mark.parametrize(
    ("sizes", "lengths"),
    [
        ([0.9, 0.1], [90, 10]),
        (np.full(3, 1 / 3, "f4"), [33, 34, 33]),
        ([0.999, 0, 0.001], [99, 0, 1]),
        ([0.001, 0.999, 0.0], [1, 99, 0]),
        ((1, 0), [100, 0]),
        ([60, 0, 40], [60, 0, 40]),
    ],
)
def test_the_sets_are_disjoint_cover_all_and_keep_the_files_order(data, sizes, lengths):
    sets = numbers(data.split(sizes))
    assert list(map(len, sets)) == lengths
    assert all(each == sorted(each) for each in sets)
    assert sorted(np.concatenate(sets)) == list(range(100))


@pytest.mark.parametrize(("by", "together"), [("part", 1), ("file", 2)])
@pytest.mark.parametrize("seed", range(3))
def test_parts_and_files_stay_whole(episodes, by, together, seed):
    owners, seen = [], []
    for each in episodes.subset(np.s_[::-1]).split([0.6, 0.39, 0.01], by, seed):
        ((ids, index),) = Loader(each, 100)
        owners += np.unique(ids // together).tolist()
        seen += index.tolist()
    assert sorted(owners) == list(range(len(LENGTHS) // together))
    assert sorted(seen) == list(range(len(episodes)))


def test_repeats_of_a_sample_stay_together(data):
    first, second = numbers(data.subset(np.arange(200) % 20).split([0.5, 0.5]))
    assert len(first) == len(second) == 100
    assert not set(first) & set(second)


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ((0.9,), TypeError, "list of fractions"),
        ((["0.5", "0.5"],), TypeError, "list of fractions"),
        (([0.9, 0.2],), ValueError, "add up to 1"),
        (([1.5, -0.5],), ValueError, "add up to 1"),
        (([float("nan"), 1],), ValueError, "add up to 1"),
        (([80, 10],), ValueError, "the 100 samples"),
        (([0.5, 0.5], "file"), ValueError, "2 sets cannot be made of 1 file;"),
        (([0.5, 0.5], "episode"), ValueError, "by must be"),
        (([0.5, 0.5], "sample", None), TypeError, "seed must be"),
    ],
)
def test_a_split_that_makes_no_sense_is_refused(data, arguments, kind, message):
    with pytest.raises(kind, match=message):
        data.split(*arguments)


def test_a_split_by_time_puts_no_row_into_two_sets(daemon, path):
    past, future = Field("y", window=[-3, 0]), Field("y", window=[2])
    data = Dataset(path, (past, future))
    with pytest.raises(ValueError, match=r'samples 0 and 1 overlap.*by="time".*by="sample"'):
        data.split([0.9, 0.1])
    assert [len(each) for each in data.split([80, 15], by="sample")] == [80, 15]
    assert [len(each) for each in data.subset(np.s_[::6]).split([12, 4])] == [12, 4]
    for whole in (
        data,
        data.subset(np.s_[::-1]),
        concat([data, Dataset(path, (past, future)).subset([])]),
    ):
        sets = whole.split([60, 20, 15], by="time")
        rows = [np.concatenate(each[:], axis=None) for each in sets]
        assert [(each.min(), each.max()) for each in rows] == [(0, 59), (60, 79), (80, 99)]
    with pytest.raises(ValueError, match="all 2 samples of set 1 reach"):
        data.split([60, 2, 33], by="time")


@pytest.mark.parametrize("by", ["part", "file"])
def test_no_window_reaches_into_the_file_of_another_set(episodes, tmp_path, by):
    field = Field("e*/id", window=[0, 1], continuous=True)
    series = Dataset(tmp_path / "f*.h5", field)
    for data in series, concat([series.subset(np.s_[::-1])]):
        with pytest.raises(ValueError, match=f'across the end of a {by}.*by="time"'):
            data.split([0.7, 0.3], by)
    assert len(series.split([1.0, 0.0], by)[0]) == len(series)
    apart = Dataset(tmp_path / "f*.h5", field, episodes=np.cumsum([0, *LENGTHS[:-1]]))
    assert numbers(apart.split([0.7, 0.3], by)) == [
        each[:][0].tolist() for each in episodes.split([0.7, 0.3], by)
    ]
