"""`h5prefetch inspect` as the way in: folded listings, and code that runs when pasted."""

import re
import warnings

import anndata
import h5py
import numpy as np
import pytest
import xarray
from conventional import GENES, SPIKES, cells, netCDF4, session, steps, weather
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


def test_a_sparse_matrix_of_no_known_format_is_read_by_its_offsets(inspect):
    matrix = {"X/data": np.arange(9.0), "X/indices": np.arange(9), "X/indptr": [0, 2, 9]}
    sample = pasted(inspect(write("a.h5", **matrix, **{"obs/n": [5, 6]})))[0]
    assert {k: v.tolist() for k, v in sample.items()} == {"data": [0, 1], "indices": [0, 1], "n": 5}


def test_dimensions_are_named_and_samples_are_times(inspect, tmp_path):
    weather(tmp_path / "2019.nc", steps("2019-12-31", 4))
    weather(tmp_path / "2021.nc", steps("2021", 4), [850, 250, 500], [60.1, 50.1, 0.5, 0.2])
    with netCDF4.Dataset("2019.nc", "a") as one, netCDF4.Dataset("2021.nc", "a") as other:
        for file in one, other:
            file.createDimension("x", 999)
            file.createVariable("height", "f8", ("lat", "x"))[:] = 1
    output = inspect("*.nc")
    assert table(output)["/t"][1] == "(time: 4, level: 3, lat: 4)"
    assert re.search(r"\ntime +4 +2019-12-31 to 2021-01-01T18:00\n", output)
    assert "level: its order differs between files: 2019.nc has 250, 500, 850, and 2021" in output
    assert "lat: its labels differ between files" in output
    assert "time: it has a gap from 2019-12-31T18:00 to 2021-01-01" in output
    sample, expected = pasted(output)[4], xarray.load_dataset("2021.nc").sortby("level")
    assert list(sample) == ["t", "time"]
    np.testing.assert_array_equal(sample["t"], expected.t[0, :, :2].astype("f4"))
    assert sample["time"] == expected.time[0]


def test_no_suggestion_loses_values(inspect):
    with netCDF4.Dataset("events.nc", "w") as file:
        file.createDimension("n", 2)
        file.createVariable("id", "i4", ("n",))[:] = [-2, 1_100_000_001]
        file["id"].setncattr("_Unsigned", "true")
        file.createVariable("x", "f8", ("n",), fill_value=-9)[:] = [-9, 0.1]
    batch = pasted(inspect("events.nc"))[:]
    assert (batch["id"].tolist(), batch["x"][1]) == ([(1 << 32) - 2, 1_100_000_001], 0.1)
    assert np.isnan(batch["x"][0])


@pytest.mark.parametrize("lacking", [0, 5])
def test_samples_are_cells_with_the_genes_that_all_files_have(inspect, tmp_path, lacking):
    cells(tmp_path / "a.h5ad", 3)
    cells(tmp_path / "b.h5ad", 4, GENES[lacking:][::-1], ("NK",))
    output = inspect("*.h5ad")
    assert "/X, /layers/counts, /raw/X: a sparse matrix (csr_matrix)" in output
    assert "/obs/kind: 3 categories, which differ between files" in output
    data, genes = pasted(output), sorted(GENES[lacking:]) if lacking else GENES
    assert (len(data), data.spec["kind"].categories) == (7, ["B", "NK", "T"])
    expected = anndata.read_h5ad("b.h5ad")[:, genes].X
    np.testing.assert_array_equal(data[3:]["X"].toarray(), expected.toarray())


def test_what_would_be_refused_is_left_out_with_the_reason(inspect, tmp_path):
    output = inspect(cells(tmp_path / "a.h5ad", 3, form="csc"))
    assert re.search(r"\n/X: left out below: .* stored by column", output)
    assert "X" not in pasted(output)[0]


def test_samples_are_the_units_of_a_table_with_an_index(inspect, tmp_path):
    data = pasted(inspect(session(tmp_path / "a.nwb", 2.0), "units"))
    assert [each.tolist() for each in data[:]["spike_times"]] == SPIKES


def test_samples_are_the_steps_of_a_recording_and_not_its_schema(inspect, tmp_path):
    steps = pasted(inspect(session(tmp_path / "a.nwb", 2.0)))[:]["acquisition/plain/data"]
    assert steps.ravel().tolist() == list(range(-1, 23, 2))


def test_a_name_alone_makes_no_index(inspect):
    data = pasted(inspect(write("a.h5", label=[5, 6, 7], label_index=[0, 1, 2])))
    assert data[2] == {"label": 7, "label_index": 2}


def test_samples_are_the_frames_of_linked_files(inspect):
    with h5py.File("master.h5", "w") as master:
        for n, count in (1, 3), (2, 2):
            write(f"data_{n}.h5", data=np.full((count, 4, 4), n))
            master[f"entry/data/data_{n:06}"] = h5py.ExternalLink(f"data_{n}.h5", "data")
        master["entry/mask"] = np.zeros((4, 4))
    assert pasted(inspect("master.h5"))[:]["data"][:, 0, 0].tolist() == [1, 1, 1, 2, 2]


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
