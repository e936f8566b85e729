"""What fields learn from a file beside its rows reaches them from remote files too."""

import anndata
import h5py
import numpy as np
import xarray
from conventional import GENES, cells, steps, weather
from daemons import write

from h5prefetch import Dataset, Field, Loader


def test_offsets_packing_and_members(daemon, store, bucket, same):
    table = np.array([(1, 2.5), (3, 4.5)], "i2,f4")
    for n in 1, 2:
        arrays = {"g/x": np.arange(5, dtype="i2"), "g/at": [0, n, 5], "table": table}
        with h5py.File(write(bucket / f"{n}.h5", **arrays), "a") as file:
            file["g/x"].attrs["scale_factor"] = n
    url, options = store
    fields = Field("**/x", offsets="**/at", unpack=True), Field("table", member="f1")
    data = Dataset([f"{url}/1.h5", f"{url}/2.h5"], fields, storage_options=options)
    [(rows, members)] = Loader(data, 4)
    assert [row.tolist() for row in rows] == [[0], [1, 2, 3, 4], [0, 2], [4, 6, 8]]
    same(members, np.tile(table["f1"], 2))


def test_labels_genes_and_categories(daemon, store, bucket, same):
    url, options = store
    paths = [cells(bucket / f"{n}.h5ad", 3, GENES[::n], kinds=[f"k{n}"]) for n in (1, -1)]
    data = Dataset([f"{url}/{p.name}" for p in paths], ("X", "obs/kind"), storage_options=options)
    [(rows, codes)] = Loader(data, 6)
    same(rows, np.concatenate([anndata.read_h5ad(p)[:, GENES].X.toarray() for p in paths]))
    assert codes.tolist() == [-1, 1, -1, -1, 0, -1]
    path = weather(bucket / "a.nc", steps("2000", 8))
    field = Field("t", select={"level": 500}, span=slice("2000-01-02", None), unpack=True)
    expected = xarray.load_dataset(path).t.sel(level=500)[4:].values.astype("f4")
    same(Dataset(f"{url}/a.nc", field, storage_options=options)[:], expected)
