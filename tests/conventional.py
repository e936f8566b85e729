"""Files as xarray, anndata and pynwb write them."""

import datetime
import os
from unittest import mock

import anndata
import numpy as np
import pandas as pd
import scipy.sparse
import xarray

# It sets HDF5_PLUGIN_PATH to filters that fit its own HDF5 alone, and daemons would inherit that.
with mock.patch.dict(os.environ):
    import netCDF4  # noqa: F401

LEVELS, LATS = [250, 500, 850], [60.1, 50.1, 40.1, 30.1]
HOURS = np.timedelta64(6, "h")


def weather(path, times, levels=LEVELS, lats=LATS, engine="netcdf4", since="hours", **encoding):
    rng = np.random.default_rng(list(path.name.encode()))
    shape = len(times), len(levels), len(lats)
    values = np.where(rng.random(shape) < 0.05, np.nan, rng.normal(250, 20, shape))
    data = xarray.Dataset(
        {"t": (("time", "level", "lat"), values, {"units": encoding.pop("units", "K")})},
        {"time": times, "level": levels, "lat": lats},
    )
    packing = {"dtype": "i2", "scale_factor": rng.uniform(0.01, 0.02), "add_offset": 250.0}
    clock = {"units": f"{since} since {str(np.datetime64(times[0]))[:4]}-01-01", "dtype": "f8"}
    own = {"t": {**packing, "_FillValue": -32767, **encoding}, "time": clock}
    data.to_netcdf(path, engine=engine, encoding=own)
    return path


def steps(start, count):
    return np.datetime64(start, "ns") + np.arange(count) * HOURS


GENES = [f"gene{n}" for n in range(150)]


def cells(path, count, genes=GENES, kinds=("B", "T"), form="csr", **options):
    rng = np.random.default_rng(list(path.name.encode()))
    matrix = rng.integers(1, 99, (count, len(genes))) * (rng.random((count, len(genes))) < 0.2)
    matrix[1:2] = 0
    codes = np.arange(count) % (len(kinds) + 1) - 1
    obs = {"kind": pd.Categorical.from_codes(codes, kinds), "size": rng.random(count)}
    data = anndata.AnnData(
        scipy.sparse.csr_matrix(matrix.astype("f4")).asformat(form),
        pd.DataFrame(obs, [f"{path.stem}-{n}" for n in range(count)]),
        pd.DataFrame(index=genes),
        layers={"counts": scipy.sparse.csr_matrix(matrix * 2), "dense": matrix / 4},
        obsm={"pca": rng.random((count, 3))},
    )
    data.raw = data[:, ::-1].copy()
    data.write_h5ad(path, **options)
    return path


SPIKES = [[0.1, 0.2], [], [1.1], [2.1, 2.2, 2.3]]
TIMES = np.array([0, 0.1, 0.2, 0.3, 0.9, 1.0])


def session(path, conversion):
    import pynwb  # Here, since it takes a second.

    file = pynwb.NWBFile("a", "b", datetime.datetime(2020, 1, 1, tzinfo=datetime.UTC))
    group = file.create_electrode_group("g", "g", "here", file.create_device("probe"))
    for _ in range(2):
        file.add_electrode(group=group, location="here")
    for name, factors in {"plain": None, "even": [4.0, 4.0], "uneven": [1.0, 2.0]}.items():
        series = pynwb.ecephys.ElectricalSeries(
            name=name,
            data=np.arange(12, dtype="u2").reshape(6, 2),
            electrodes=file.create_electrode_table_region([0, 1], "both"),
            timestamps=TIMES,
            conversion=conversion,
            offset=-1.0,
            channel_conversion=factors,
        )
        file.add_acquisition(series)
    file.add_unit_column("bursts", "nested", index=2)
    for spikes in SPIKES:
        file.add_unit(spike_times=spikes, bursts=[[*spikes, 5.0], [7.0]])
    with pynwb.NWBHDF5IO(path, "w") as out:
        out.write(file)
    return path
