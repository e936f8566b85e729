import json
import pickle
from itertools import islice

import h5py
import numpy as np
import pytest

from h5prefetch import Attr, Dataset, Field, Index, Loader, Mask, Seed, concat

X = np.arange(60 * 6, dtype="f4").reshape(60, 6)
NAMES = [b"n" * (1 + row % 7) for row in range(60)]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """The same rows twice over: in two files laid out alike, and in a third in another way."""
    folder = tmp_path_factory.mktemp("concat")
    for name, rows in ("a", slice(0, 25)), ("b", slice(25, 40)):
        with h5py.File(folder / f"{name}.h5", "w") as file:
            file.create_dataset("x", data=X[rows], chunks=(4, 6), compression="gzip")
            file["y"] = np.arange(60)[rows]
            file.create_dataset("name", data=NAMES[rows], dtype=h5py.string_dtype())
            file.attrs["site"] = rows.start
    with h5py.File(folder / "c.h5", "w") as file:
        file.create_dataset("in/x", data=X[40:].T.astype("f8"), chunks=(6, 5), fletcher32=True)
        file["in/y"] = np.arange(40, 60, dtype="i2")
        file.create_dataset("in/name", data=NAMES[40:], dtype=h5py.string_dtype())
        file.attrs["site"] = 40
    return [folder / f"{name}.h5" for name in "abc"]


def members(files, more=dict, **options):
    """`more` gives further fields."""
    a, b = (Dataset(f, {"x": Field("x", **options), "y": "y", **more()}) for f in files[:2])
    x = Field("in/x", axis=1, dtype="f4", **options)
    return [a, b, Dataset(files[2], {**more(), "y": Field("in/y", dtype="i8"), "x": x})]


def rows(batches):
    found = []
    for batch in batches:
        assert np.array_equal(batch["x"], X[batch["y"]])
        found += batch["y"].tolist()
    return found


@pytest.mark.parametrize("shuffle", [False, True, "chunks"])
def test_unlike_layouts_give_each_sample_once(daemon, files, shuffle):
    data = concat(members(files, lambda: {"i": Index(), "site": Attr("/", "site")}))
    batches = list(Loader(data, 7, shuffle, seed=1))
    assert sorted(rows(batches)) == list(range(60))
    assert (rows(batches) == list(range(60))) == (not shuffle)
    for batch in batches:
        assert list(batch) == ["x", "y", "i", "site"]
        assert batch["i"].tolist() == batch["y"].tolist()
        assert batch["site"].tolist() == [0 if y < 25 else 25 if y < 40 else 40 for y in batch["y"]]


def test_it_is_a_dataset_like_any_other(daemon, files):
    data = pickle.loads(pickle.dumps(concat(iter(members(files)))))
    assert (len(data), data.spec["x"]) == (60, ((6,), "f4"))
    assert rows([data[[59, 0, 30, 41]], data[[]], data[38:42]]) == [59, 0, 30, 41, 38, 39, 40, 41]
    assert data[-1]["y"] == 59
    assert [(part.path, part.first_sample) for part in data.parts][1:] == [
        ("x", 25),
        ("in/y", 40),
    ]
    assert np.array(data.subset([45, 3, 26]).locate([0, 1, 2])).tolist() == [[2, 0, 1], [5, 3, 1]]
    assert sorted(map(len, data.split([1, 1, 1], by="file"))) == [15, 20, 25]
    assert data.statistics()["x"].mean == pytest.approx(X.mean())


def test_subsets_repeats_and_nesting(daemon, files):
    a, b, c = members(files, lambda: {"i": Index(), "local": Index(local=True)})
    inner = concat([c.subset([3, 1]), a]).subset([2, 0, 1])
    data = concat([b.subset([14]), inner, concat([b.subset([0]), b.subset([0])]), a.subset([])])
    assert rows(Loader(data, 4)) == [39, 0, 43, 41, 25, 25]
    (batch,) = Loader(data.subset([5, 2]), 2)
    assert [batch[key].tolist() for key in ("y", "i", "local")] == [[25, 43], [5, 2], [0, 1]]


def test_datasets_that_differ_only_in_their_files_may_be_very_many(daemon, files):
    fields = {f"x{n}": Field("x", select=n % 6) for n in range(40)}
    data = concat([Dataset(files[n % 2], fields) for n in range(30)])
    assert data[[0, 25, 40, 599]]["x7"].tolist() == X[[0, 25, 0, 39], 1].tolist()


def test_windows_stay_in_their_dataset(daemon, files):
    def windowed(file, path, axis):
        field = Field(path, axis=axis, window=[0, 2], edge="zero", dtype="f4")
        return Dataset(file, (field, Mask(field), Field(path, axis=axis, window=[-1], dtype="f4")))

    data = concat(map(windowed, files, ["x", "x", "in/x"], [0, 0, 1]))
    ((x, mask, before),) = Loader(data, 57, shuffle=True, seed=0)
    own = (before[:, 0, 0] // 6 + 1).astype(int)
    assert sorted(own) == [row for row in range(60) if row not in (0, 25, 40)]
    assert mask[:, 1].tolist() == [row not in (23, 24, 38, 39, 58, 59) for row in own]
    assert np.array_equal(x[:, 1], X[(own + 2) % 60] * mask[:, 1:])


@pytest.mark.parametrize("ragged", [True, "concat"])
def test_boxes_and_text_keep_their_order_and_resume(daemon, files, ragged):
    def boxes(samples, rng):
        assert len(samples)
        return 0, samples, samples + rng.integers(0, 2, len(samples))

    def member(file, at):
        box = Field(f"{at}y", boxes=boxes, ragged=ragged, dtype="i8")
        return Dataset(file, (box, f"{at}name", Index(), Seed()))

    def plain(batches):
        for box, name, index, seed in batches:
            box = np.split(box[0], box[1][1:-1]) if ragged == "concat" else box
            assert name == [NAMES[row] for row in index]
            assert all(each.tolist() in ([], [row]) for each, row in zip(box, index, strict=True))
            yield [len(each) for each in box], index.tolist(), seed.tolist()

    data = concat(map(member, files, ["", "", "in/"]))
    whole, first, second = (Loader(data, 3, True, seed=5, shard=(1, 2)) for _ in range(3))
    head = list(plain(islice(first, 4)))
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert head + list(plain(second)) == list(plain(whole))


def test_a_state_is_refused_by_another_order_of_the_datasets(daemon, files):
    a, b, c = members(files)
    state = Loader(concat([a, c, b]), 4).state_dict()
    with pytest.raises(ValueError, match="other data"):
        Loader(concat([a, b, c]), 4).load_state_dict(state)


def test_a_damaged_chunk_fails_its_own_batch(daemon, files, tmp_path):
    damaged = tmp_path / "c.h5"
    damaged.write_bytes(files[2].read_bytes())
    with h5py.File(damaged, "r+") as file:
        file["in/x"].id.write_direct_chunk((0, 5), bytes(range(244)))
    sampler = [[0, 40], [1, 41]] * 4 + [[2, 46], [3, 50]]
    loop = iter(Loader(concat(members([*files[:2], damaged])), batch_sampler=sampler))
    assert rows(islice(loop, 8)) == [0, 40, 1, 41] * 4
    with pytest.raises(OSError, match="damaged"):
        next(loop)
    assert rows(loop) == [3, 50]


def test_a_fault_in_boxes_comes_at_its_own_batch(daemon, files):
    def boxes(samples, rng):
        return 0, samples, samples + np.where(samples == 17, 99, 1)

    boxed = [
        Dataset(f, Field(p, boxes=boxes, dtype="i8"), length=n)
        for f, p, n in ((files[1], "y", 15), (files[2], "in/y", 20))
    ]
    loop = iter(Loader(concat(boxed), 2))
    assert np.concatenate(list(islice(loop, 16))).ravel().tolist() == list(range(25, 57))
    with pytest.raises(IndexError, match="sample 17"):
        next(loop)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (("x",), "one structure"),
        ({"x": "x", "y": "y"}, "one structure"),
        ({"x": Field("x", dtype="f8")}, "float32.*float64.*dtype="),
        ({"x": Field("x", select=np.s_[:2])}, r"shapes \(6,\) and \(2,\)"),
        ({"x": Field("x", ragged=True)}, "ragged="),
        ({"x": Index()}, "the same in that place"),
    ],
)
def test_fields_that_cannot_share_a_batch_are_refused(daemon, files, other, message):
    with pytest.raises(ValueError, match=message):
        concat([Dataset(files[0], {"x": "x"}), Dataset(files[1], other, length=15)])


def test_it_takes_only_a_list_of_datasets(data):
    with pytest.raises(ValueError, match="no datasets"):
        concat([])
    with pytest.raises(TypeError, match="list of datasets"):
        concat(data)
    with pytest.raises(TypeError, match="not str"):
        concat([data, "more.h5"])


def test_a_loader_takes_torchs_wrappers_and_gives_what_torch_does(daemon, files):
    torch = pytest.importorskip("torch")
    a, b, c = members(files, lambda: {"i": Index()})
    joined = torch.utils.data.ConcatDataset([torch.utils.data.Subset(a, [4, 2]), c, concat([a, b])])
    wrapped = torch.utils.data.Subset(joined, range(61, -1, -3))
    loader = Loader(wrapped, 8, output="torch")
    assert loader.dataset is wrapped
    for ours, theirs in zip(loader, torch.utils.data.DataLoader(wrapped, 8), strict=True):
        assert all(torch.equal(ours[key], theirs[key]) for key in theirs)

    class Augmented(torch.utils.data.ConcatDataset):
        def __getitem__(self, index):
            return 0

    with pytest.raises(TypeError, match="not Augmented"):
        Loader(Augmented([a]))
