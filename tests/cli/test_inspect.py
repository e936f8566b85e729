"""`h5prefetch inspect` as the way in: folded listings, and code that runs when pasted."""

import re
import warnings

import h5py
import numpy as np
import pytest
from daemons import id_file, write

from h5prefetch.cli.main import main


@pytest.fixture
def inspect(daemon, capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("COLUMNS", "1000")
    monkeypatch.chdir(tmp_path)

    def inspect(*arguments):
        main(["inspect", *map(str, arguments)])
        return capsys.readouterr().out

    return inspect


def table(output):
    rows = [re.split(r"  +", line) for line in output.partition("\n\n")[0].splitlines()[1:]]
    return {name: cells for name, *cells in rows}


def pasted(output):
    variables = {}
    with warnings.catch_warnings(action="error"):
        exec(output[output.index("from h5prefetch import") :], variables)
    return variables["data"]


def test_episodes_take_a_line_for_each_key(inspect):
    keys = "actions", "obs/image", "next_obs/image"
    arrays = {f"data/demo_{n}/{key}": np.ones((3 + n, 2)) for n in range(60) for key in keys}
    arrays |= {f"data/demo_{n}/states": np.arange(4 + n) for n in range(60)}
    output = inspect(write("demos.h5", **arrays, **{"mask/train": [b"demo_0"]}))
    assert len(table(output)) == 5
    assert table(output)["/data/demo_*/obs/image"][:3] == ["60", "(3-62, 2)", "float64"]
    data = pasted(output)
    assert (len(data), data[2]["states"]) == (sum(range(3, 63)), 2)
    assert set(data[0]) == {
        "actions",
        "states",
        "data/demo_*/obs/image",
        "data/demo_*/next_obs/image",
    }


@pytest.mark.parametrize("arguments", [["y*.nc"], ["y1.nc", "y10.nc", "y2.nc", "/"]])
def test_files_fold_and_packing_is_undone(inspect, arguments):
    for n in 1, 2, 10:
        with h5py.File(write(f"y{n}.nc", t2m=np.ones((n, 5), "i2"), time=range(n)), "a") as file:
            file["t2m"].attrs["scale_factor"] = n / 2
            file["lat" if n > 1 else "latitude"] = np.arange(n)
    output = inspect(*arguments)
    assert "/t2m: packed, with scale_factor 0.5, and others in other parts" in output
    assert "/lat: missing from 1 of the 3 files" in output
    assert "Dataset('y*.nc', fields)" in output
    batch = pasted(output)[[0, 1, 3]]
    assert (list(batch), batch["t2m"][:, 0].tolist()) == (["t2m", "time"], [0.5, 1, 5])


def test_members_are_listed(inspect):
    jets = np.ones(7, [("tag", "S2"), ("pt", "f8"), ("hits", "i2", 3), ("n", "u1")])
    output = inspect(write("jets.h5", jets=jets))
    assert "tag (S2), pt (float64), hits (int16 (3,)), n (uint8)" in output
    assert pasted(output)[0]["jets"].tolist() == [1, 1]


@pytest.mark.parametrize("form", ["csr_matrix", "csc_matrix"])
def test_sparse_matrices_are_read_by_row(inspect, form):
    matrix = {"X/data": np.arange(9.0), "X/indices": np.arange(9), "X/indptr": [0, 2, 9]}
    with h5py.File(write("a.h5ad", **matrix, **{"obs/n": [5, 6]}), "a") as file:
        file["X"].attrs["encoding-type"] = form
    output = inspect("a.h5ad")
    assert f"/X: a sparse matrix ({form})" in output
    by_row = {"data": [0, 1], "indices": [0, 1]} if form == "csr_matrix" else {}
    assert {key: each.tolist() for key, each in pasted(output)[0].items()} == {**by_row, "n": 5}


def test_a_dataset_for_each_image(inspect):
    images = {f"images/{'ab'[n % 2] * (n + 1)}.jpg": np.void(bytes(n + 1)) for n in range(40)}
    output = inspect(write("photos.h5", **images))
    assert list(table(output)) == ["/images/*"]
    assert sorted(each.nbytes for each in pasted(output)[:]["images"]) == [*range(1, 41)]


def test_a_pattern_that_would_match_more_is_not_suggested(inspect):
    arrays = {f"e{n}/x": np.ones((9, 9)) for n in range(3)}
    output = inspect(write("a.h5", **arrays, **{"extra/x": [1, 2], "extra/y": [3, 4]}))
    assert pasted(output)[1] == {"x": 2, "y": 4}


@pytest.mark.parametrize(
    ("disk", "words"),
    [
        ("0", "The disk cache is off, and would help: .* it is set to 0"),
        (
            "1GiB",
            r"With the disk cache \(up to 1 GiB in .*\), the first epoch decodes each chunk once",
        ),
        ("4MiB", "which holds 52% of it, later epochs decode at most"),
    ],
)
def test_epochs_are_foretold_with_and_without_the_disk_cache(inspect, start_daemon, disk, words):
    start_daemon("2MiB", "--disk-cache", disk)
    output = inspect(id_file("a.h5", 2000, width=1000, chunks=(100, 250), compression="lzf"))
    assert re.search(f"without the disk cache a full shuffle .* an epoch. .*{words}", output)
