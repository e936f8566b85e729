"""Sections on AnnData and netCDF. Their docstrings are printed above their tables."""

import itertools
import shutil
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from benchmarks.daemon import running
from benchmarks.options import Options
from benchmarks.report import MIB, Row
from benchmarks.timing import CORES
from benchmarks.workloads import SEED, make_once
from h5prefetch import Dataset, Field, Index, Loader

_CELLS, _GENES, _EXPRESSED, _PICKED = 24_000, 20_000, 1_500, 500
_BATCH, _EPOCHS = 256, 3
_FILES, _STEPS, _LEVELS = 1000, 4, [250, 500, 700, 850]


def cells(options: Options) -> Iterator[Row]:
    """Single cells

    Cells a second over three epochs of a full shuffle, from empty caches, in batches of 256. The
    file is AnnData's gzip CSR, with 20,000 genes of which a cell has 1,500. The budget is a quarter
    of the decoded matrix. `sparse` gives CSR batches of all genes, and `500 genes` dense ones of
    genes that are named. scDataset reads backed AnnData with `block_size=1` and fetches as large as
    that budget, in one process or in a worker for each core that share it, whichever is faster.
    """
    import anndata

    count = max(8 * _BATCH, round(_CELLS * options.scale))
    path = options.folder / f"cells-{count}.h5ad"
    make_once(path, partial(_write_cells, count=count))
    whole = anndata.read_h5ad(path)  # This also brings it into the page cache.
    nbytes = whole.X.data.nbytes + whole.X.indices.nbytes
    budget = max(16 * MIB, nbytes // 4)
    genes = np.random.default_rng(SEED).permutation(whole.var_names)[:_PICKED].tolist()
    peer = 0.0
    if options.peers:
        fetch = budget * count // nbytes
        peer = max(_scdataset(path, fetch, workers) for workers in (0, CORES))
    for disk in 2 * nbytes, 0:
        rate = partial(_cell_rate, path, budget, disk)
        sparse = rate(Field("X", sparse=True), whole.X)
        picked = rate(Field("X", select={"var": genes}), whole[:, genes].X)
        row = {"disk cache": "on" if disk else "off", "sparse": sparse, "500 genes": picked}
        row["500 genes vs sparse"] = picked / sparse
        yield row | ({"scDataset": peer, "ratio": sparse / peer} if peer else {})


def _cell_rate(path: Path, budget: int, disk: int, field: Field, expected: Any) -> float:
    with running(budget, disk=disk) as daemon:
        start = time.perf_counter()
        data = Dataset(path, (field, "obs/cell_type", Index()), socket=daemon.socket)
        delivered = 0
        with Loader(data, _BATCH, shuffle=True, seed=SEED) as loader:
            for batch in (batch for _ in range(_EPOCHS) for batch in loader):
                delivered += len(batch[2])
            seconds = time.perf_counter() - start
    rows = batch[0].toarray() if field.sparse else batch[0]
    if delivered != _EPOCHS * len(data) or not np.array_equal(rows, expected[batch[2]].toarray()):
        raise SystemExit(f"{field} misread {path}")
    return delivered / seconds


class _Backed:
    """Each worker opens the file for itself."""

    def __init__(self, path: Path) -> None:
        self._path, self._matrix = path, None
        with h5py.File(path) as file:
            self._count = int(file["X"].attrs["shape"][0])

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, rows: Any) -> Any:
        import anndata

        if self._matrix is None:
            self._matrix = anndata.read_h5ad(self._path, backed="r").X
        return self._matrix[rows]


def _scdataset(path: Path, fetch: int, workers: int) -> float:
    """Over one epoch, since all cost it the same."""
    from scdataset import BlockShuffling, scDataset
    from torch.utils.data import DataLoader

    factor = max(1, fetch // max(1, workers) // _BATCH)
    data = scDataset(_Backed(path), BlockShuffling(block_size=1), _BATCH, factor, seed=SEED)
    loader = DataLoader(data, None, num_workers=workers, collate_fn=_as_it_is)
    start = time.perf_counter()
    return sum(batch.shape[0] for batch in loader) / (time.perf_counter() - start)


def _as_it_is(batch: Any) -> Any:
    return batch


def _write_cells(path: Path, count: int) -> None:
    import anndata
    import pandas as pd
    import scipy.sparse

    rng, stride = np.random.default_rng(SEED), _GENES // _EXPRESSED
    columns = rng.integers(0, stride, (count, _EXPRESSED), np.int32)
    columns += np.arange(_EXPRESSED, dtype=np.int32) * stride
    values = rng.geometric(0.5, columns.size).astype(np.float32)
    edges = np.arange(count + 1, dtype=np.int32) * _EXPRESSED
    matrix = scipy.sparse.csr_matrix((values, columns.ravel(), edges), (count, _GENES))
    kinds = pd.Categorical.from_codes(rng.integers(0, 40, count), [f"type{n}" for n in range(40)])
    obs = pd.DataFrame({"cell_type": kinds}, [f"cell{n}" for n in range(count)])
    var = pd.DataFrame(index=[f"gene{n}" for n in range(_GENES)])
    anndata.AnnData(matrix, obs, var).write_h5ad(path, compression="gzip")


def coordinates(options: Options) -> Iterator[Row]:
    """Opening files with coordinates

    Seconds to open 1,000 packed netCDF files in a new daemon, and samples a second over three
    shuffled epochs of two levels. The first files have dimensions with no coordinates. The second
    have times, levels and a grid, and are read by position and then by name, with a span of dates
    and windows that cross no gap.
    """
    count = max(20, round(_FILES * options.scale))
    series = {"unpack": True, "window": [0, 1], "continuous": True}
    by_position = Field("t", select=np.s_[[3, 1]], **series)
    span = slice("2000-01-02", None)
    by_name = Field("t", axis="time", select={"level": [850, 500]}, span=span, **series)
    first = 0.0
    for labelled, how, field in (
        (False, "by position", by_position),
        (True, "by position", by_position),
        (True, "by name", by_name),
    ):
        folder = options.folder / f"netcdf-{count}-{'labelled' if labelled else 'bare'}"
        make_once(folder, partial(_write_days, count=count, labelled=labelled))
        for file in folder.iterdir():
            file.read_bytes()
        with running(1024 * MIB) as daemon:
            Dataset(folder / "0.nc", "t", socket=daemon.socket)  # It starts the daemon's workers.
            start = time.perf_counter()
            data = Dataset(folder / "*.nc", field, socket=daemon.socket)
            opened = time.perf_counter()
            with Loader(data, 32, shuffle=True, seed=SEED) as loader:
                delivered = sum(map(len, itertools.chain(*[loader] * _EPOCHS)))
                rate = delivered / (time.perf_counter() - opened)
        first = first or opened - start
        yield {
            "coordinates": "yes" if labelled else "none",
            "read": how,
            "opening, s": opened - start,
            "vs none": (opened - start) / first,
            "samples a second": rate,
        }


def _write_days(folder: Path, count: int, labelled: bool) -> None:
    """xarray writes the first. The rest are copies, with their own values, scale and day."""
    import xarray

    folder.mkdir()
    rng, hours = np.random.default_rng(SEED), np.arange(_STEPS) * np.timedelta64(24 // _STEPS, "h")
    grid = {"level": _LEVELS, "lat": np.linspace(90, -90, 32), "lon": np.arange(64) * 5.625}
    own = {"time": np.datetime64("2000-01-01", "ns") + hours, **grid}
    values = rng.normal(250, 20, [len(each) for each in own.values()])
    data = xarray.Dataset({"t": (tuple(own), values, {"units": "K"})}, own if labelled else {})
    packing = {"scale_factor": 0.01, "add_offset": 250.0, "dtype": "i2", "_FillValue": -32767}
    data.to_netcdf(folder / "0.nc", engine="h5netcdf", encoding={"t": packing})
    for day in range(1, count):
        with h5py.File(shutil.copy(folder / "0.nc", folder / f"{day}.nc"), "r+") as file:
            file["t"][...] = rng.integers(-2000, 2000, values.shape, np.int16)
            file["t"].attrs.modify("scale_factor", [rng.uniform(0.01, 0.02)])
            if labelled:
                file["time"][...] += 24 * day
