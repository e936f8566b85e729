"""Each argument of `Field`, and the other kinds of field."""

import dataclasses
import itertools

import h5py
import numpy as np
import pytest
from daemons import id_file, write

from h5prefetch import Attr, Dataset, Error, Field, Index, Loader, Mask

CUBE = np.arange(1, 1 + 4 * 5 * 6, dtype="i2").reshape(4, 5, 6)
GZIP = {"chunks": (3, 2, 4), "compression": "gzip"}


def everything(data):
    """All samples in order, as one batch."""
    with Loader(data, len(data)) as loader:
        [batch] = loader
    return batch


@pytest.mark.parametrize("axes", [(0, 1), (2, 0), (-1, 1, 0)])
def test_a_tuple_of_axes_runs_with_the_last_fastest(socket, same, file, axes):
    data = Dataset(write(file, x=(CUBE, GZIP)), Field("x", axis=axes), socket=socket)
    moved = np.moveaxis(CUBE, axes, range(len(axes)))
    same(everything(data), moved.reshape(-1, *moved.shape[len(axes) :]))


def test_a_window_moves_along_the_last_of_the_axes_only(socket, same, file):
    field = Field("x", axis=(2, 0), window=[-1, 1])
    data = Dataset(write(file, x=(CUBE, GZIP)), field, socket=socket)
    same(everything(data), np.stack([CUBE[[t - 1, t + 1], :, k] for k in range(6) for t in (1, 2)]))


def test_index_lists_act_each_on_its_own_axis(socket, same, file):
    field = Field("x", select=np.s_[[4, 1, 1], [-1, 0]])
    data = Dataset(write(file, x=(CUBE, GZIP)), field, socket=socket)
    same(everything(data), CUBE[:, [4, 1, 1]][:, :, [-1, 0]])


def test_a_selection_decodes_only_the_chunks_that_it_touches(daemon, file):
    write(file, x=(np.ones((8, 10, 50)), {"chunks": (4, 1, 50), "compression": "gzip"}))
    with Loader(Dataset(file, Field("x", select=[7, 2])), 8) as loader:
        list(loader)
        assert loader.stats()["chunks_decoded"] == 2 * 2


def test_overlapping_windows_decode_each_chunk_once(daemon, file):
    id_file(file, 200, chunks=(10, 8), compression="gzip")
    with Loader(Dataset(file, Field("x", window=range(16))), 8, shuffle=True) as loader:
        list(loader)
        assert loader.stats()["chunks_decoded"] == 20


def test_a_list_of_paths_keeps_its_order_and_a_star_stays_in_one_level(daemon, same, file):
    write(file, **{"g10/x": [10], "g2/x": [2], "g2/deep/x": [-1], "x": [0]})
    same(everything(Dataset(file, Field(["x", "*/x", "g2/x"]))), np.array([0, 2, 10, 2]))


def test_a_single_whole_part_repeats_for_every_sample(daemon, same, tmp_path):
    files = [id_file(tmp_path / f"{n}.h5", 2, first=2 * n) for n in range(3)]
    mean = Field("mean", files=write(tmp_path / "mean.h5", mean=2.5), axis=None)
    same(everything(Dataset(files, ("y", mean))), (np.arange(6), np.full(6, 2.5)))


def test_a_whole_part_may_stand_beside_each_episode(daemon, same, file):
    write(file, y=np.arange(6), goal0=70, goal1=71, goal2=72)
    data = Dataset(file, ("y", Field("goal*", axis=None)), episodes=[0, 1, 4])
    same(everything(data)[1], np.array([70, 71, 71, 71, 72, 72]))


def test_rows_can_choose_among_whole_parts(daemon, same, file):
    write(file, y=np.arange(3), w0=[1, 2], w1=[3, 4])
    data = Dataset(file, ("y", Field("w*", axis=None, rows=[1, 0, 1])))
    same(everything(data)[1], np.array([[3, 4], [1, 2], [3, 4]]))


@pytest.mark.parametrize("dtype", ["f2", "u1", "?", "c8", ">f8", "U7"])
def test_dtype_casts_as_astype_does(daemon, same, file, dtype):
    values = (CUBE * 7 - 300).astype(">i4")
    data = Dataset(write(file, x=(values, GZIP)), Field("x", dtype=dtype))
    same(everything(data), values.astype(dtype))


def test_parts_of_unlike_types_need_a_dtype(daemon, same, file):
    write(file, x1=np.array([1], "i1"), x2=np.array([2.5]))
    with pytest.raises(ValueError, match=r"'x1'.* is int8, but .*'x2'.* is float64.*dtype="):
        Dataset(file, "x*")
    same(everything(Dataset(file, Field("x*", dtype="f4"))), np.array([1, 2.5], "f4"))


def test_unequal_samples_are_a_list_a_concatenation_or_an_error(socket, same, file):
    parts = [CUBE[0, :2], CUBE[1, :0], CUBE[2]]
    write(file, x0=parts[0], x1=parts[1], x2=parts[2])
    listed, joined, stacked = (
        Dataset(file, Field("x*", axis=None, ragged=ragged), socket=socket)
        for ragged in (True, "concat", False)
    )
    same(everything(listed), parts)
    same(everything(joined), (np.concatenate(parts), np.array([0, 2, 2, 7])))
    assert stacked.spec == ((None, 6), np.int16)
    same(stacked[[2, 2]], CUBE[[2, 2]])
    same(stacked.__getitems__([2, 0]), [parts[2], parts[0]])
    same(joined[0], parts[0])
    with pytest.raises(ValueError, match=r"\(2, 6\) and \(0, 6\).*ragged=True"):
        everything(stacked)


def test_strings_and_compounds_stay_on_the_host_under_torch(daemon, same, file):
    torch = pytest.importorskip("torch")
    fixed = np.array([b"a", b"bcd"])
    records = np.array([(1, 2.5), (3, 4.5)], np.dtype([("a", "i1"), ("b", ">f8")], align=True))
    write(file, fixed=fixed, records=records, text=np.array(["é", ""], h5py.string_dtype()))
    with Loader(Dataset(file, ("fixed", "records", "text", Index())), 2, output="torch") as loader:
        [(*host, numbers)] = loader
    same(host, [fixed, records, ["é".encode(), b""]])
    assert torch.equal(numbers, torch.arange(2))


def test_variable_length_rows_take_windows_and_casts(daemon, same, file):
    rows = np.array([np.arange(n, dtype="i4") for n in (2, 1, 3)], h5py.vlen_dtype("i4"))
    write(file, x=rows)
    same(everything(Dataset(file, Field("x", dtype="f4"))), [row.astype("f4") for row in rows])
    last = Dataset(file, Field("x", window=[0, 1], edge="zero"))[2]
    same(list(last), [rows[2], np.empty(0, "i4")])


def test_attributes_of_datasets_groups_and_the_root_repeat(daemon, same, tmp_path):
    for n in range(2):
        with h5py.File(tmp_path / f"{n}.h5", "w") as file:
            file["g/y"] = np.arange(n + 1)
            file["g/y"].attrs["scale"] = np.array([n, 2], ">f4")
            file["g"].attrs["shape"] = np.arange(n + 1)
            file.attrs["name"] = f"é{n}"
    fields = "g/y", Attr("g/y", "scale"), Attr("g", "shape"), Attr("/", "name")
    _, scale, shape, name = everything(Dataset(tmp_path / "*.h5", fields))
    same(scale, np.array([[0, 2], [1, 2], [1, 2]], "f4"))
    same(shape, [np.arange(1), np.arange(2), np.arange(2)])
    assert name == ["é0", "é1", "é1"]


def test_a_mask_alone_drops_the_rows_that_its_field_would(daemon, file):
    data = Dataset(id_file(file, 5), ("y", Mask(Field("x", window=[-2]))))
    assert [each.tolist() for each in everything(data)] == [[2, 3, 4], [[True]] * 3]


@pytest.mark.parametrize(("edge", "mode"), [("zero", "constant"), ("repeat", "edge")])
@pytest.mark.parametrize("options", [{}, GZIP], ids=["contiguous", "gzip"])
def test_a_box_keeps_the_files_order_of_axes_and_fills_outside(
    socket, same, file, edge, mode, options
):
    starts = np.array(list(itertools.product(range(-4, 8), range(-3, 6))))

    def boxes(samples, _):
        return samples % 2, starts[samples], starts[samples] + (3, 2)

    write(file, x0=(CUBE, options), x1=(-CUBE, options))
    field = Field("x*", axis=(2, 0), select=[3, 0], boxes=boxes, edge=edge)
    data = Dataset(file, field, length=len(starts), socket=socket)
    padded = np.pad(CUBE[:, [3, 0]], [(9, 9), (0, 0), (9, 9)], mode)
    crops = [padded[9 + i : 11 + i, :, 9 + k : 12 + k] for k, i in starts]
    same(everything(data), np.stack([-c if n % 2 else c for n, c in enumerate(crops)]))


def test_ranges_of_very_unequal_length_are_concatenated(socket, same, file):
    indptr = np.cumsum([0, *np.random.default_rng(0).zipf(1.5, 1500).clip(0, 40000) - 1])
    write(file, x=(np.arange(indptr[-1]), {"compression": "lzf"}))
    field = Field("x", boxes=lambda i, _: (0, indptr[i], indptr[i + 1]), ragged="concat")
    data = Dataset(file, (field, Index()), length=1500, socket=socket)
    with Loader(data, 3, shuffle=True) as loader:
        for joined, numbers in loader:
            rows = [np.arange(indptr[i], indptr[i + 1]) for i in numbers]
            same(joined, (np.concatenate(rows), np.cumsum([0, *map(len, rows)])))


def test_variable_length_rows_far_from_their_mean_size_are_whole(socket, same, file):
    sizes = np.random.default_rng(0).choice([0, 3, 100_000], 200, p=[0.4, 0.4, 0.2])
    rows = np.array([np.full(n, i, "u1") for i, n in enumerate(sizes)], h5py.vlen_dtype("u1"))
    data = Dataset(write(file, x=rows), ("x", Index()), socket=socket)
    with Loader(data, 4, shuffle=True) as loader:
        for values, numbers in loader:
            same(values, list(rows[numbers]))


def test_a_box_outside_its_part_raises_at_its_batch(daemon, file):
    field = Field("y", boxes=lambda samples, _: (0, samples, samples + 3))
    with Loader(Dataset(id_file(file, 10), field, length=10), 2) as loader:
        batches = iter(loader)
        assert [next(batches)[0, 0] for _ in range(4)] == [0, 2, 4, 6]
        with pytest.raises(IndexError, match=r"sample 8 runs from \[8\] to \[11\].*edge="):
            next(batches)


@dataclasses.dataclass
class Crops:
    """Like most configured callables, it cannot be hashed."""

    calls: list

    def __call__(self, samples, rng):
        self.calls.append(samples.tolist())
        start = rng.integers(0, 990, (len(samples), 1))
        return np.zeros_like(samples), start, start + 10


@pytest.mark.parametrize("bound", [False, True])
def test_fields_that_share_a_function_share_one_call(daemon, file, bound):
    crops = Crops([])
    fields = [Field(name, boxes=crops.__call__ if bound else crops) for name in "xy"]
    data = Dataset(id_file(file, 1000), fields, length=9).subset([8, 7, 6, 5])
    with Loader(data, 2, sampler=range(4)) as loader:
        assert all((x[..., 0] == y).all() for x, y in loader)
    assert crops.calls == [[8, 7], [6, 5]]


def test_random_boxes_follow_from_seed_epoch_rank_and_batch(daemon, file):
    data = Dataset(id_file(file, 1000), Field("y", boxes=Crops([])), length=16)

    def draws(seed, rank):
        with Loader(data, 4, seed=seed, shard=(rank, 2)) as loader:
            return [batch.tobytes() for _ in range(2) for batch in loader]

    first = draws(0, 0)
    assert draws(0, 0) == first
    assert len({*first, *draws(1, 0), *draws(0, 1)}) == 12


def test_boxes_count_episodes_as_parts(daemon, file):
    def data(stop, edge):
        field = Field("y", boxes=lambda samples, _: (samples, 0, stop), edge=edge)
        return Dataset(id_file(file, 10), field, episodes=[0, 3, 8], length=3)

    assert [part.shape for part in data(2, "drop").parts] == [(3,), (5,), (2,)]
    assert everything(data(2, "drop")).tolist() == [[0, 1], [3, 4], [8, 9]]
    assert data(3, "zero")[[1, 2]].tolist() == [[3, 4, 5], [8, 9, 0]]
    for edge in ("drop", "zero"):
        with pytest.raises(IndexError, match="episode"):
            data(4, edge)[0]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"axis": 1.5}, "axis must be an integer"),
        ({"select": [[0, 1], slice(None)]}, "select has"),
        ({"select": np.s_[::0]}, "nonzero step"),
        ({"select": np.s_[..., 0, ...]}, "more than one"),
        ({"window": 4}, r"range\(4\)"),
        ({"window": []}, "empty"),
        ({"window": [0], "axis": None}, "axis=None"),
        ({"edge": "wrap"}, "edge must be"),
        ({"rows": [0.5]}, "rows must be integers"),
        ({"boxes": print, "window": [0]}, "leave out window"),
        ({"ragged": "pad"}, "ragged must be"),
        ({"dtype": "float33"}, "dtype must be"),
    ],
)
def test_a_senseless_argument_is_refused_at_once(arguments, words):
    with pytest.raises(ValueError, match=words) as caught:
        Field("x", **arguments)
    assert isinstance(caught.value, Error)
