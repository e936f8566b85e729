"""AnnData by its own names, with anndata as the reference, on files that it wrote."""

import functools
import pickle

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from conventional import GENES, cells

import h5prefetch
from h5prefetch import Dataset, Field, Index, Loader, concat

pytestmark = pytest.mark.filterwarnings("ignore:Sparse CSR tensor support is in beta")

WITH_A_WORKER = functools.partial(h5prefetch.DataLoader, num_workers=1)


@pytest.fixture(scope="module")
def atlas(tmp_path_factory):
    """Genes in other orders and with one more, and other categories."""
    folder, rng = tmp_path_factory.mktemp("atlas"), np.random.default_rng(0)
    return [
        cells(folder / "0.h5ad", 40, kinds=("NK", "B"), compression="gzip"),
        cells(folder / "1.h5ad", 30, rng.permutation(GENES), ("B", "Mono", "Té")),
        cells(folder / "2.h5ad", 0),
        cells(folder / "3.h5ad", 25, ["extra", *GENES[::-1]], compression="lzf"),
    ]


@pytest.fixture(scope="module")
def whole(atlas):
    return anndata.concat([anndata.read_h5ad(path)[:, GENES] for path in atlas])


def test_rows_and_labels_equal_anndatas(socket, atlas, whole, same):
    picked = ["gene77", "gene3", "gene149"]
    fields = {
        "x": "X",
        "sparse": Field("X", sparse=True, axis="obs"),
        "picked": Field("layers/counts", select={"var": picked}, dtype="f4"),
        "one": Field("X", select={"var": "gene5"}),
        "dense": "layers/dense",
        "dense picked": Field("layers/dense", select={"var": picked}),
        "raw": "raw/X",
        "pca": Field("obsm/pca", axis="obs"),
        "code": "obs/kind",
        "name": Field("obs/kind", dtype=str),
        "at": Index(),
    }
    data = pickle.loads(pickle.dumps(Dataset(atlas, fields, socket=socket)))
    categories = ["B", "Mono", "NK", "T", "Té"]
    assert (data.spec["x"], data.spec["code"].categories) == (((150,), "f4"), categories)
    assert (data.parts[1].path, data.parts[1].shape) == ("X", (30, 150))
    kinds = pd.Categorical(whole.obs["kind"].astype(object), categories)
    with Loader(data, 16, shuffle=True) as loader:
        for batch in (batch for _ in range(2) for batch in loader):
            at = batch["at"]
            own = whole[at]
            assert type(batch["sparse"]) is scipy.sparse.csr_array
            assert batch.pop("name").tolist() == ["" if pd.isna(k) else k for k in kinds[at]]
            expected = {
                "x": own.X.toarray(),
                "sparse": own.X.toarray(),
                "picked": own[:, picked].layers["counts"].toarray().astype("f4"),
                "one": own[:, "gene5"].X.toarray()[:, 0],
                "dense": np.array(own.layers["dense"]),
                "dense picked": np.array(own[:, picked].layers["dense"]),
                "raw": own.X.toarray()[:, ::-1],
                "pca": np.array(own.obsm["pca"]),
                "code": kinds.codes[at].astype("i8"),
                "at": at,
            }
            expected = {key: np.asarray(value) for key, value in expected.items()}
            same(batch | {"sparse": batch["sparse"].toarray()}, expected)


@pytest.mark.parametrize("make", [Loader, h5prefetch.DataLoader, WITH_A_WORKER])
def test_torch_gets_sparse_tensors_with_sorted_columns(daemon, atlas, whole, make):
    data = Dataset(atlas, (Field("X", sparse=True), "obs/kind", Index()))
    for x, _, at in make(data, 32, shuffle=True, **{"output": "torch"} if make is Loader else {}):
        assert x.layout == torch.sparse_csr
        parts = x.crow_indices(), x.col_indices(), x.values(), x.shape
        checked = torch.sparse_csr_tensor(*parts, check_invariants=True)
        np.testing.assert_array_equal(checked.to_dense(), whole.X[at.numpy()].toarray())
    np.testing.assert_array_equal(data[50][0].toarray(), whole.X[50].toarray()[0])


@pytest.mark.parametrize("sparse", [False, True])
def test_joined_datasets_share_genes_and_categories(daemon, atlas, whole, sparse):
    def dataset(files, **options):
        return Dataset(files, {"x": Field("X", sparse=sparse, **options), "kind": "obs/kind"})

    # The first two are read as one, and the span keeps the last apart.
    parts = dataset(atlas[0]), dataset(atlas[1]).subset([4, 2]), dataset(atlas[3], span=np.s_[:])
    data, order = (
        concat([concat(parts[:1]), concat(parts[1:]).subset(range(27))]),
        [45, 0, 41, 66, 7],
    )
    batch, own = data[order], whole[np.r_[:40, 44, 42, 70:95][order]]
    np.testing.assert_array_equal(batch["x"].toarray() if sparse else batch["x"], own.X.toarray())
    names = [*data.spec["kind"].categories, None]
    assert names == ["B", "Mono", "NK", "T", "Té", None]
    assert [names[n] for n in batch["kind"]] == [None if pd.isna(k) else k for k in own.obs["kind"]]
    assert data.statistics()["x"].count == len(data) * 150


def test_windows_spans_and_statistics_of_a_matrix(daemon, atlas, whole, same):
    field = Field("X", window=[0, 1], edge="zero", span=np.s_[:40], select=np.s_[:5])
    padded = np.pad(whole.X[:40, :5].toarray(), [(0, 1), (0, 0)])
    same(Dataset(atlas[0], field)[:], np.stack([padded[:-1], padded[1:]], 1))
    figures = Dataset(atlas, Field("X", sparse=True)).statistics(keep=0)
    np.testing.assert_allclose(figures.std, whole.X.toarray().std(axis=0, dtype=float))


@pytest.mark.parametrize(
    ("field", "kind", "words"),
    [
        (Field("X", select={"var": ["Gene7"]}), KeyError, "0.h5ad has no 'Gene7'; .* 'gene7'"),
        (Field("X", select={"var": ["gene1", "gene1"]}), ValueError, "a column twice"),
        (Field("X", select=np.s_[:5]), ValueError, "coordinates differ: 'var' of"),
        (Field("X", axis="var"), ValueError, "whose samples are its rows"),
        (Field("layers/dense", sparse=True), ValueError, "no sparse matrix"),
        (Field("obs/kind", dtype="u1"), ValueError, "-1 for none"),
        ("obs/kind/codes", ValueError, r"categories that differ.*Field\('obs/kind'\)"),
        (Field("X/indices", offsets="X/indptr"), ValueError, r"columns that differ.*Field\('X'\)"),
    ],
)
def test_what_is_absent_or_in_doubt_is_named(daemon, atlas, field, kind, words):
    with pytest.raises(kind, match=words):
        Dataset(atlas, field)


def test_stored_codes_can_be_meant(daemon, atlas, same):
    codes = np.concatenate([anndata.read_h5ad(path).obs["kind"].cat.codes for path in atlas])
    same(Dataset(atlas, Field("obs/kind/codes", unpack=False))[:], codes)


@pytest.mark.filterwarnings("ignore:Variable names are not unique")
def test_files_that_cannot_be_matched_are_refused(daemon, atlas, tmp_path):
    with pytest.raises(KeyError, match=r"0\.h5ad has no 'extra'.*3\.h5ad has it"):
        Dataset(atlas[::-3], "X")
    twice = cells(tmp_path / "twice.h5ad", 3, ["gene0", *GENES])
    assert len(Dataset([twice, twice], "X")) == 6
    with pytest.raises(ValueError, match=r"twice\.h5ad repeats 'gene0'"):
        Dataset([atlas[0], twice], "X")
    by_column = cells(tmp_path / "csc.h5ad", 3, form="csc")
    for field in "X", Field("X/data", offsets="X/indptr"):
        with pytest.raises(ValueError, match=r"csc\.h5ad is stored by column"):
            Dataset([atlas[0], by_column], field)


def test_dense_and_sparse_files_are_joined_by_concat(daemon, atlas, whole, tmp_path, same):
    dense = whole[:4, ::-1].copy()
    dense.X = dense.X.toarray()
    dense.write_h5ad(path := tmp_path / "dense.h5ad")
    for files in [atlas[0], path], [path, atlas[0]]:
        with pytest.raises(h5prefetch.Error, match="concat"):
            Dataset(files, "X")
    same(concat([Dataset(atlas[0], "X"), Dataset(path, "X")])[40:], whole.X[:4].toarray())


def test_a_nullable_column_is_read_unless_it_has_stand_ins(daemon, tmp_path):
    obs = {"full": pd.array([1, 2], "Int64"), "holed": pd.array([1, None], "Int64")}
    anndata.AnnData(obs=pd.DataFrame(obs, ["a", "b"])).write_h5ad(path := tmp_path / "a.h5ad")
    assert Dataset(path, "obs/full")[:].tolist() == [1, 2]
    for name in "obs/holed", "obs/holed/values":
        with pytest.raises(ValueError, match="1 are missing, as 'obs/holed/mask' says"):
            Dataset(path, name)


def test_categories_from_before_version_0_8_are_matched_too(daemon, tmp_path):
    for n, names in enumerate([["T", "B"], ["NK"]]):
        with h5py.File(tmp_path / f"{n}.h5ad", "w") as file:
            file["obs/kind"], file["obs/__categories/kind"] = np.int8([0, -1]), names
            file["obs/kind"].attrs["categories"] = file["obs/__categories/kind"].ref
    data = Dataset(tmp_path / "*.h5ad", "obs/kind")
    assert (data[:].tolist(), data.spec.categories) == ([2, -1, 1, -1], ["B", "NK", "T"])
    data = Dataset(tmp_path / "0.h5ad", "obs/kind")  # One list needs no translating.
    assert (data[:].tolist(), data.spec.categories) == ([0, -1], ["T", "B"])


def test_entries_that_repeat_are_summed_and_those_outside_are_damage(daemon, file):
    with h5py.File(file, "w") as out:
        out["X/data"], out["X/indices"], out["X/indptr"] = [1, 2, 4, 8], [2, 0, 2, 3], [0, 3, 4]
        out["X"].attrs.update({"encoding-type": "csr_matrix", "shape": (2, 3)})
    assert Dataset(file, "X")[0].tolist() == [2, 0, 5]
    with Loader(Dataset(file, Field("X", sparse=True)), output="torch") as loader:
        batches = iter(loader)
        assert next(batches).values().tolist() == [2, 5]
        with pytest.raises(OSError, match="outside its 3 columns"):
            next(batches)


@pytest.mark.parametrize("width", [65_535, 65_536, 200_000])
def test_the_last_column_of_a_wide_matrix_keeps_its_number(daemon, file, width):
    with h5py.File(file, "w") as out:
        out["X/data"], out["X/indices"], out["X/indptr"] = [1, 2], [width - 1, -1], [0, 1, 2]
        out["X"].attrs.update({"encoding-type": "csr_matrix", "shape": (2, width)})
    data = Dataset(file, Field("X", sparse=True))
    assert data[[0]].indices.tolist() == [width - 1]
    with pytest.raises(OSError, match="outside its"):
        data[1]


def test_rows_come_back_from_the_disk_cache(disk_daemon, tmp_path, same):
    genes = [f"g{n}" for n in range(3000)]
    path = cells(tmp_path / "a.h5ad", 800, genes, compression="lzf")
    data = Dataset(path, (Field("X", sparse=True), Index()), socket=disk_daemon.socket)
    expected = anndata.read_h5ad(path).X
    with Loader(data, 16, shuffle=True) as loader:
        for rows, at in (batch for _ in range(2) for batch in loader):
            same(rows.toarray(), expected[at].toarray())
        assert loader.stats()["disk_bytes_read"] > 0


def test_other_files_can_be_given_the_same_genes_and_categories(daemon, atlas, whole, same):
    def of(files, categories):
        label = Field("obs/kind", categories=categories)
        return Dataset(files, (Field("X", select={"var": GENES}), label))

    names = ["T", "NK", "B", "Té", "Mono", "unseen"]
    train, test = of(atlas[0], names), of(atlas[1:], np.array(names))
    codes = pd.Categorical(whole.obs["kind"].astype(object), names).codes.astype("i8")
    same(test[:], (whole.X[40:].toarray(), codes[40:]))
    same(concat([train, test])[:][1], codes)
    assert test.spec[1].categories == names
    with pytest.raises(KeyError, match=r"has no 'Mono'.*1\.h5ad has it"):
        of(atlas[1], ["B", "NK"])
    with pytest.raises(TypeError, match="each once"):
        of(atlas[1], ["B", "B"])
    with pytest.raises(ValueError, match="no categorical column"):
        Dataset(atlas, Field("obs/size", categories=names))


def test_fields_from_other_files_have_their_genes_in_one_order(daemon, tmp_path, same):
    before, after = cells(tmp_path / "a.h5ad", 5), cells(tmp_path / "b.h5ad", 5, GENES[::-1])
    with pytest.raises(ValueError, match=r"orders: 'var' .*'gene0'.*'gene149'.*select="):
        Dataset(before, ("X", Field("X", files=after)))
    data = Dataset(before, ("X", Field("X", files=after, select={"var": GENES})))
    same(data[:][1], anndata.read_h5ad(after)[:, GENES].X.toarray())
    others = cells(tmp_path / "c.h5ad", 5, ["CD8A", "CD4"])
    assert Dataset(before, ("X", Field("X", files=others)))[0][1].shape == (2,)


def test_more_rows_by_index_than_one_slot_holds(tight_daemon, atlas, whole):
    data = Dataset(atlas, ("X", Field("X", sparse=True)), socket=tight_daemon.socket)
    rows = np.random.default_rng(0).integers(len(data), size=20_000)
    dense, sparse = data[rows]
    np.testing.assert_array_equal(dense, whole.X[rows].toarray())
    np.testing.assert_array_equal(sparse.toarray(), dense)
