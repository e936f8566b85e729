"""The examples run whole, and learn what their files hold."""

import re
import runpy
import sys
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
import xarray
from conventional import steps

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run(daemon, tmp_path, monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, str(tmp_path / "*"), *arguments])
        torch.manual_seed(0)  # The first weights decide how far a few epochs get.
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return [float(n) for n in re.findall(r": \D*([\d.]+)", capsys.readouterr().out)]

    return run


def test_weather(run, tmp_path):
    for year, levels in (2018, [500, 850, 250]), (2019, [250, 850, 500]):
        wave = np.sin(np.arange(200)[:, None] / 9 + np.array(levels) / 100)
        values = 250 + wave[..., None, None] * np.ones((4, 4))
        coordinates = {"time": steps(str(year), 200), "level": levels}
        data = xarray.Dataset({"t": (("time", "level", "y", "x"), values)}, coordinates)
        data.to_netcdf(tmp_path / f"{year}.nc")
    errors = run("weather.py", "--epochs", "4")
    assert len(errors) == 4
    assert errors[-1] < 0.2


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support is in beta")
def test_cells(run, tmp_path):
    for n, (genes, kinds) in enumerate([("abc", "ab"), ("cab", "cb")]):
        own = np.resize([*kinds], 50)
        counts = scipy.sparse.csr_matrix(9 * (own[:, None] == np.array([*genes])))
        obs = pd.DataFrame({"cell_type": pd.Categorical(own)}, np.arange(50).astype(str))
        data = anndata.AnnData(counts, obs, pd.DataFrame(index=[*genes]))
        data.write_h5ad(tmp_path / f"{n}.h5ad")
    assert run("cells.py") == [100] * 3
