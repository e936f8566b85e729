import h5py
import numpy as np
import pytest
from daemons import write

from h5prefetch import Dataset, Field, Index, Loader

JET = np.dtype(
    [
        *(("pt", ">f4"), ("eta", "f8"), ("count", "i2"), ("tag", "S3"), ("hits", "i4", (2, 3))),
        ("track", [("x", "f4"), ("y", "f4")]),
        ("rest", "u1", (90,)),
    ],
    align=True,
)
STORAGE = [{}, {"chunks": (500,), "compression": "gzip", "shuffle": True}]


def table(*shape, dtype=JET):
    rng, values = np.random.default_rng(0), np.zeros(shape, dtype)
    for name in dtype.names:
        values[name] = rng.integers(0, 99, values[name].shape)
    return values


@pytest.mark.parametrize("storage", STORAGE, ids=["contiguous", "gzip"])
def test_members_come_as_plain_arrays(socket, file, same, storage):
    jets = table(20_000)
    fields = {
        "pt": Field("jets", member="pt"),
        "three": Field("jets", member=["eta", "pt", "count"], dtype="f4"),
        "promoted": Field("jets", member=["count", "eta"]),
        "one": Field("jets", member=["count"]),
        "hits": Field("jets", member="hits", select=np.s_[1, ::-1]),
        "nested": Field("jets", member="track.y"),
        "tag": Field("jets", member="tag", dtype=str),
        "rest": Field("jets", member="rest"),
    }
    expected = {
        "pt": jets["pt"],
        "three": np.stack([jets[name] for name in ("eta", "pt", "count")], -1).astype("f4"),
        "promoted": np.stack([jets["count"], jets["eta"]], -1),
        "one": jets["count"][:, None],
        "hits": jets["hits"][:, 1, ::-1],
        "nested": jets["track"]["y"],
        "tag": jets["tag"].astype(str),
        "rest": jets["rest"],
    }
    data = Dataset(write(file, jets=(jets, storage)), (fields, Index()), socket=socket)
    assert {name: each.shape for name, each in data.spec[0].items()} == {
        name: each.shape[1:] for name, each in expected.items()
    }
    for batch, at in Loader(data, 500, shuffle=True):
        same(batch, {name: each[at] for name, each in expected.items()})


def test_members_of_a_grid_take_windows_and_boxes(daemon, file, same):
    grid = table(9, 5)
    both = np.stack([grid["pt"], grid["eta"]], -1)
    write(file, grid=(grid, {"chunks": (4, 2)}))
    window = Field("grid", member=["pt", "eta"], axis=1, select=np.s_[2:8:3], window=[0, 2])
    same(Dataset(file, window)[1], both[2:8:3, [1, 3]].swapaxes(0, 1))
    boxed = Field("grid", member=["pt", "eta"], axis=(0, 1), boxes=lambda n, _: (0, 1, 5))
    same(Dataset(file, boxed, length=1)[0], both[1:5, 1:5])


def test_only_the_members_are_cached(start_daemon, file):
    daemon, jets = start_daemon("64MiB"), table(100_000)
    data = Dataset(write(file, jets=(jets, STORAGE[1])), Field("jets", member="pt"))
    with Loader(data, 1000, shuffle=True) as loader:
        assert sum(batch.sum(dtype="f8") for batch in loader) == jets["pt"].sum(dtype="f8")
        assert daemon.status()["host_bytes_used"] < jets.nbytes / 4


def test_parts_may_lay_their_members_out_differently(daemon, tmp_path, same):
    a = table(5, dtype=np.dtype([("x", "f4"), ("y", "i2")]))
    b = table(4, dtype=np.dtype([("z", "u1"), ("y", "i2"), ("x", "f8")]))
    files = [write(tmp_path / "a.h5", t=a), write(tmp_path / "b.h5", t=b)]
    same(Dataset(files, Field("t", member="y"))[:], np.concatenate([a["y"], b["y"]]))
    same(Dataset(files, Field("t", member="x", dtype="f8"))[:], np.concatenate([a["x"], b["x"]]))
    with pytest.raises(ValueError, match="a dtype= to cast both to"):
        Dataset(files, Field("t", member="x"))


def test_members_beside_variable_length_ones(daemon, file, same):
    kinds = [("x", "f4"), ("y", "i2"), ("name", h5py.string_dtype()), ("v", h5py.vlen_dtype("i4"))]
    rows = np.array([(n, -n, "é" * n, np.arange(n + 1, dtype="i4")) for n in range(7)], kinds)
    write(file, t=(rows, {"chunks": (3,)}))

    def read(at, **options):
        return Dataset(file, Field("t", **options))[at]

    same(read([5, 2], member="x"), rows["x"][[5, 2]])
    same(read([5], member=["y", "x"], dtype="f8"), np.array([[-5.0, 5.0]]))
    same(read([0], member="x", window=[-1, 1], edge="zero"), np.array([[0, 1]], "f4"))
    same(read([], member=["y", "x"]), np.empty((0, 2), "f4"))
    assert read([2, 0], member="name") == ["éé".encode(), b""]
    assert read([2], member="name", dtype=str) == ["éé"]
    same(read([1, 0], member="v"), list(rows["v"][[1, 0]]))
    values, offsets = read([1, 0], member="v", ragged="concat")
    assert (values.tolist(), offsets.tolist()) == ([0, 1, 0], [0, 2, 3])


@pytest.mark.parametrize(
    ("path", "member", "kind", "words"),
    [
        ("jets", "etta", KeyError, "did you mean 'eta'"),
        ("jets", "track.z", ValueError, "it has 'x', 'y'"),
        ("jets", ["pt", "hits"], ValueError, "cannot be stacked"),
        ("jets", ["pt", "tag"], ValueError, "cannot be stacked"),
        ("jets", [], TypeError, "a name or a list of names"),
        ("plain", "pt", ValueError, "has no members"),
    ],
)
def test_a_wrong_member_is_explained(daemon, file, path, member, kind, words):
    with pytest.raises(kind, match=words):
        Dataset(write(file, jets=table(3), plain=[1]), Field(path, member=member))
