"""What counts as a row: `span`, `continuous` and `offsets`, and where `locate` finds it."""

import pickle

import h5py
import numpy as np
import pytest
from daemons import write
from hypothesis import given
from hypothesis import strategies as st

from h5prefetch import Attr, Dataset, Field, Index, Loader, Mask, concat
from h5prefetch.dataset.rows import Spans
from h5prefetch.model.selection import Span

BOUNDS = st.none() | st.integers(-6, 6)
SLICES = st.builds(slice, BOUNDS, BOUNDS, st.none() | st.integers(1, 3))


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5)), min_size=1), SLICES, SLICES)
def test_spans_number_rows_as_numpy_slices_them(shapes, a, b):
    spans = Spans(np.array(shapes), tuple(Span(s.start, s.stop, s.step) for s in (a, b)))
    stored = np.arange(sum(n * m for n, m in shapes))
    parts = np.split(stored, np.cumsum([n * m for n, m in shapes])[:-1])
    counted = np.concatenate(
        [p.reshape(s)[a, b].ravel() for p, s in zip(parts, shapes, strict=True)]
    )
    assert spans.stored(np.arange(spans.starts[-1])).tolist() == counted.tolist()
    assert spans.before(stored).tolist() == counted.searchsorted(stored).tolist()


@pytest.fixture
def episodes(daemon, file):
    """Observations count from a hundred times their episode's number, and have one more row."""
    lengths = {1: 3, 2: 0, 10: 5}
    steps = {f"e{n}/act": 100 * n + np.arange(rows) for n, rows in lengths.items()}
    seen = {f"e{n}/obs": 100 * n + np.arange(rows + 1) for n, rows in lengths.items()}
    return write(file, **steps, **seen)


def test_spans_line_up_observations_with_actions(episodes):
    fields = Field("e*/obs", span=np.s_[1:]), Field("e*/obs", span=np.s_[:-1]), "e*/act"
    data = Dataset(episodes, fields)
    after, before, action = data[:]
    assert before.tolist() == action.tolist() == (after - 1).tolist()
    assert [(part.first_sample, *part.shape) for part in data.parts] == [(0, 4), (3, 1), (3, 6)]
    assert np.array(data.locate([0, 7])).tolist() == [[0, 2], [1, 5]]


def test_a_window_stays_inside_its_span(episodes):
    field = Field("e*/obs", span=np.s_[1::2], window=[0, 1], edge="repeat")
    values, real = Dataset(episodes, (field, Mask(field)))[:]
    assert values.tolist() == [[101, 103], [103, 103], [1001, 1003], [1003, 1005], [1005, 1005]]
    assert real[:, 1].tolist() == [True, False, True, True, False]
    series = Field("e*/obs", span=np.s_[:-2], window=[0, 1], continuous=True, by_position=True)
    assert Dataset(episodes, series)[:3].tolist() == [[100, 101], [101, 1000], [1000, 1001]]
    series = Field("e*/obs", span=np.s_[:-2], window=[0, 1], continuous=True)
    assert Dataset(episodes, series)[:3].tolist() == [[100, 101], [1000, 1001], [1001, 1002]]


def test_a_span_applies_to_each_flat_episode(daemon, file):
    write(file, x=np.arange(8), short=np.arange(7))
    fields = Field("x", span=np.s_[:-1]), Field("x", span=np.s_[1:])
    data = Dataset(file, fields, episodes=[0, 3, 4])
    assert np.array(data[:]).tolist() == [[0, 1, 4, 5, 6], [1, 2, 5, 6, 7]]
    assert np.array(data.locate([1, 2])).tolist() == [[0, 2], [1, 0]]
    fields = Field("x", span=np.s_[1:], window=[0, 1]), "short"
    data = Dataset(file, fields, episodes=[0, 3])
    assert data[:][0][:, 0].tolist() == [1, 2, 4, 5, 6]
    assert np.array(data.locate([0, 2])).tolist() == [[0, 1], [1, 0]]


def test_a_span_lies_along_the_last_of_several_axes(daemon, file, same):
    values = np.arange(24).reshape(3, 4, 2)
    field = Field("x", axis=(0, 1), span=np.s_[1:], window=[0, 2])
    same(Dataset(write(file, x=values), field)[:], values[:, [1, 3]])
    same(Dataset(file, Field("x", axis=(0, 1), span=np.s_[2:, :2]))[:], values[2, :2])


def test_a_series_of_whole_files(daemon, tmp_path):
    files = [write(tmp_path / f"{n}.h5", x=[n, -n]) for n in range(4)]
    field = Field("x", axis=None, window=[0, 1], continuous=True, select=0)
    assert Dataset(files, field)[:].tolist() == [[0, 1], [1, 2], [2, 3]]
    field = Field("x", window=[0, 1], continuous=True)
    assert len(concat([Dataset(files[:2], field), Dataset(files[2:], field)])) == 6
    with pytest.raises(ValueError, match="no window can hold both"):
        Dataset([files[0], write(tmp_path / "wide.h5", x=[[1, 2]])], field)


@pytest.fixture(scope="module")
def cells(tmp_path_factory):
    """Files of sparse rows, and each row's values."""
    folder, rng, rows = tmp_path_factory.mktemp("cells"), np.random.default_rng(0), []
    for n, count in enumerate([700, 0, 900]):
        edges = np.append(0, rng.integers(0, 9, count) ** 3).cumsum().astype(f"u{4 << n % 2}")
        values = rng.integers(0, 99, (edges[-1], 3)).astype("f4")
        storage = {"chunks": (2000, 2), "compression": "gzip", "compression_opts": 1} if n else {}
        arrays = {"X/data": (values, storage if count else {}), "X/indptr": edges}
        write(folder / f"{n}.h5", **arrays, label=np.arange(count))
        rows += np.split(values, edges[1:-1].astype(int)) if count else []
    return str(folder / "*.h5"), rows


@pytest.mark.parametrize("shuffle", [True, "chunks"])
def test_offsets_cut_each_part_into_rows(socket, cells, same, shuffle):
    files, rows = cells
    listed = Field("X/data", offsets="X/indptr")
    joined = Field("X/data", offsets="X/indptr", ragged="concat", select=2, dtype="f8")
    data = pickle.loads(pickle.dumps(Dataset(files, (listed, joined, Index()), socket=socket)))
    assert [spec.shape for spec in data.spec] == [(None, 3), (None,), ()]
    seen = []
    for each, (values, offsets), at in Loader(data, 16, shuffle=shuffle):
        same(each, [rows[n] for n in at])
        same(values, np.concatenate(each)[:, 2].astype("f8"))
        assert np.diff(offsets).tolist() == list(map(len, each))
        seen += at.tolist()
    assert sorted(seen) == list(range(len(rows)))


def test_rows_from_offsets_are_rows_like_any_other(daemon, cells, same):
    files, rows = cells
    data = Dataset(files, (Field("X/data", offsets="X/indptr"), "label"))
    assert [part.first_sample for part in data.parts] == [0, 700, 700]
    assert np.array(data.locate([699, 700])).tolist() == [[0, 2], [699, 0]]
    assert sorted(map(len, data.split([0.5, 0.5], by="file"))) == [700, 900]
    assert data.statistics()[0].count == sum(row.size for row in rows)
    same(Dataset(files, Field("X/data", offsets="X/indptr", rows=[800, 3]))[:], rows[800:2:-797])
    last = Field("X/data", offsets="X/indptr", span=np.s_[-1:])
    same(Dataset(files, last)[:], [rows[699], rows[-1]])


def test_new_offsets_are_noticed(daemon, file):
    data = Dataset(write(file, x=np.arange(4), at=[0, 1, 4]), Field("x", offsets="at"))
    assert data[0].tolist() == [0]
    write(file, x=np.arange(4), at=[0, 3, 4])
    assert data[0].tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("options", "kind", "words"),
    [
        ({"offsets": "lengths"}, ValueError, "running total"),
        ({"offsets": "long"}, IndexError, "ends at 9, but that part"),
        ({"offsets": "floats"}, TypeError, "a list of integers"),
        ({"offsets": "at*"}, ValueError, "has 1 parts .* its offsets have 2"),
        ({"offsets": "absent"}, KeyError, "absent"),
        ({"offsets": "at1", "window": [0]}, ValueError, "make no window"),
        ({"span": 3}, TypeError, "must be a slice"),
        ({"span": np.s_[::-1]}, ValueError, "positive"),
        ({"span": np.s_[:1], "axis": None}, ValueError, "0 sample axes"),
        ({"span": np.s_[:1], "boxes": print}, ValueError, "say what to read"),
        ({"continuous": "yes"}, TypeError, "True or False"),
    ],
)
def test_a_mistake_is_explained(daemon, file, options, kind, words):
    lists = {"lengths": [3, 1], "long": [0, 9], "floats": [0.0], "at1": [0], "at2": [0]}
    with pytest.raises(kind, match=words):
        Dataset(write(file, x=np.arange(4), **lists), Field("x", **options))


def test_samples_are_located_when_the_first_field_has_boxes(episodes):
    boxed = Field("e*/obs", boxes=lambda n, rng: (2 * (n % 2), n // 2, n // 2 + 1))
    beside = Dataset(episodes, (boxed, "e*/act"))
    assert np.array(beside.locate([2, 4])).tolist() == [[0, 2], [2, 1]]
    assert [part.first_sample for part in beside.parts] == [0, 3, 3]
    assert np.array(Dataset(episodes, boxed, length=6).locate([2, 5])).tolist() == [[0, 2], [1, 2]]
    anywhere = Field("e*/obs", boxes=lambda n, rng: (rng.integers(3, size=len(n)), 0, 1))
    with pytest.raises(ValueError, match="at random"):
        Dataset(episodes, anywhere, length=6).locate([0])


def test_two_stars_match_groups_at_any_depth(daemon, file):
    names = ["a/b/c/x", "a/x", "a10/x", "a2/b/x", "x"]
    with h5py.File(write(file, **{name: [n] for n, name in enumerate(names)}), "a") as out:
        out["a/b/loop"] = h5py.SoftLink("/a/b")
        out["a2/b"].attrs["n"] = out["a/b"].attrs["n"] = 4

    def found(pattern):
        return [part.path for part in Dataset(file, pattern).parts]

    assert found("**/x") == ["x", "a/x", "a2/b/x", "a10/x", "a/b/c/x"]
    assert found("a*/**/b/**/x") == ["a2/b/x", "a/b/c/x"]
    assert found("a/**") == ["a/b/c/x", "a/x"]
    assert Dataset(file, Attr("**/b", "n"))[:].tolist() == [4, 4]
    with pytest.raises(KeyError):
        found("**/y")


def test_variables_that_are_joined_along_their_rows_are_refused(daemon, file):
    names = ["t2m", "u10", "train", "test", "cam0", "cam1", "d0/obs/r_pos", "d0/obs/r_vel"]
    write(file, **dict.fromkeys(names, np.arange(2)), longer=[1, 2, 3])
    with pytest.raises(ValueError, match=r"\{'t2m': 't2m', 'u10': 'u10'\}"):
        Dataset(file, Field(["t2m", "u10"]))
    with pytest.raises(ValueError, match=r"'r_pos': 'd\*/obs/r_pos'"):
        Dataset(file, "d*/obs/r_*")
    for path in (["train", "test"], "cam*", ["t2m", "longer"]):
        Dataset(file, Field(path))
    assert Dataset(file, Field(["t2m", "u10"], by_position=True))[:].tolist() == [0, 1, 0, 1]


@pytest.mark.parametrize("empty", [0, 1, 2])
def test_an_empty_part_needs_neither_the_type_nor_the_axes_of_the_others(socket, tmp_path, empty):
    good = {"x": np.arange(12, dtype="i2").reshape(2, 3, 2), "name": [b"a", b"bc"], "n": [1, 2]}
    for n in range(3):
        write(tmp_path / f"{n}.h5", **({key: [] for key in good} if n == empty else good))
    fields = Field("x", select=np.s_[::-1, 1]), "name", "n", Field("x", axis=2, select=(1, 2))
    with Loader(Dataset(tmp_path / "*.h5", fields, socket=socket), 4) as loader:
        [(x, names, numbers, last)] = loader
    assert (x.dtype, x.tolist()) == ("i2", [[5, 3, 1], [11, 9, 7]] * 2)
    assert (names, numbers.tolist(), last.tolist()) == ([b"a", b"bc"] * 2, [1, 2] * 2, [10, 11] * 2)
    each = Dataset(tmp_path / "*.h5", Field("x", axis=None, ragged=True), socket=socket)[:]
    assert (each[empty].shape, each[empty].dtype) == ((0, 3, 2), "i2")


@pytest.mark.parametrize("reach", [0, 40])
def test_runs_of_rows_come_back_from_the_disk_cache(disk_daemon, file, same, reach):
    values = np.arange(3 * 200_000, dtype="i4").reshape(-1, 3)
    sizes = {"a": (7001, 2), "b": (200, 3)}
    write(
        file, **{f"g/{k}1": (values, {"chunks": c, "compression": "lzf"}) for k, c in sizes.items()}
    )
    rng, padded = np.random.default_rng(0), np.pad(values, [(reach, reach), (0, 0)], "edge")
    starts = np.append(rng.integers(0, len(values), 398), [-reach, len(values) - 1])
    stops = np.minimum(starts + rng.integers(0, 2000, 400), len(values) + reach)

    def boxes(samples, _):
        return samples // 2 % 2, starts[samples], stops[samples]

    field = Field("g/*", boxes=boxes, edge="repeat", ragged=True)
    data = Dataset(file, (field, Index()), length=400, socket=disk_daemon.socket)
    with Loader(data, 8, shuffle=True) as loader:
        for rows, at in (batch for _ in range(2) for batch in loader):
            same(rows, [padded[starts[n] + reach : stops[n] + reach] for n in at])
        assert loader.stats()["disk_bytes_read"] > 0
