"""Runs the code of docs/recipes.md, and compares it with h5py or the format's library."""

import itertools
import re
from pathlib import Path

import anndata
import h5py
import numpy as np
import pytest
import xarray
from conventional import LEVELS, SPIKES, cells, session, steps, weather
from daemons import write

from h5prefetch import Loader

PAGE = (Path(__file__).parents[2] / "docs" / "recipes.md").read_text()
IMPORTS, *SECTIONS = PAGE.split("\n## ")
CODE = {section.partition("\n")[0]: section for section in SECTIONS}


@pytest.fixture
def run(daemon, tmp_path, monkeypatch):
    """Runs a section in a folder of its own, and gives its variables."""
    monkeypatch.chdir(tmp_path)

    def run(title):
        variables = {}
        for block in re.findall(r"```python\n(.*?)```", IMPORTS + CODE[title], re.DOTALL):
            exec(block, variables)
        return variables

    return run


@pytest.fixture
def check(same):
    """Compares a shuffled epoch, one sample at a time, with what h5py has read."""

    def check(data, samples, **options):
        assert len(data) == len(samples) > 0
        order = np.random.default_rng(0).permutation(len(data))[:200]
        with Loader(data, 5, sampler=order, **options) as loader:
            batches = list(loader)
        for position, number in enumerate(order):
            same(_sample(batches[position // 5], position % 5), samples[number])

    return check


def _sample(batch, index):
    if isinstance(batch, dict):
        return {key: _sample(value, index) for key, value in batch.items()}
    return tuple(_sample(each, index) for each in batch) if type(batch) is tuple else batch[index]


def make(name, **datasets):
    """Write random datasets, each a type and a shape, and open the file for reading."""
    rng = np.random.default_rng(list(name.encode()))
    Path(name).parent.mkdir(exist_ok=True)
    arrays = {path: rng.integers(0, 99, shape).astype(t) for path, (t, *shape) in datasets.items()}
    return h5py.File(write(name, **arrays), "r+")


def loaded(name, **datasets):
    with make(name, **datasets) as file:
        return {path: file[path][:] for path in datasets}


def test_every_recipe_has_a_test():
    assert set(CODE) == set(re.findall(r'run\("(.+?)"\)', Path(__file__).read_text()))


def test_parallel_folders(run, check):
    def folder(name, rows):
        files = [loaded(f"{name}/pt-{n}.h5", images=("u1", rows, 2, 2)) for n in (1, 2, 10)]
        return np.concatenate([file["images"] for file in files]).astype("f4") / 255

    images = {name: folder(name, 4000) for name in ("input", "target", "weight")}
    images["background"] = folder("background", 1).repeat(4000, axis=0)
    recipe = run("Parallel folders")
    samples = [{name: each[i] for name, each in images.items()} for i in range(12000)]
    check(recipe["data"], samples, transform=recipe["transform"])


def test_labels_in_another_file(run, check):
    x = loaded("train_x.h5", x=("u1", 9, 4, 4, 3))["x"]
    y = loaded("train_y.h5", y=("u1", 9, 1, 1, 1))["y"]
    check(run("Labels in another file")["data"], [(x[i], y[i, 0, 0, 0]) for i in range(9)])


def test_class_balanced_batches(run, same):
    kinds = {"waveform": ("i2", 6, 32000), "target": ("?", 6, 4), "audio_name": ("S20", 6)}
    files = [loaded(f"audio/{n}.h5", **kinds) for n in range(3)]
    columns = [np.concatenate([file[path] for file in files]) for path in kinds]
    recipe = run("Class-balanced batches")
    order = itertools.islice(recipe["balanced"](np.random.default_rng(0)), 20)
    with recipe["loader"] as loader:
        for rows, batch in zip(order, loader, strict=False):
            same(list(batch.values()), [column[rows] for column in columns])
            assert batch["target"].diagonal().all()


def test_slices_of_volumes(run, check):
    samples = []
    for n in range(3):
        with make(f"knee/{n}.h5", kspace=("c8", 2 + n, 4, 5 + n), mask=("f4", 5 + n)) as file:
            file.attrs.update(acquisition=f"CORPD{n}", max=n / 3)
            rest = {"mask": file["mask"][:], **file.attrs}
            samples += [{"kspace": each, **rest} for each in file["kspace"]]
    check(run("Slices of volumes")["data"], samples)


def test_a_group_for_each_episode(run, check):
    lengths, keys = {0: 12, 2: 3, 10: 9}, ("obs/image", "actions")
    kinds = {f"data/demo_{n}/{key}": ("f4", t, 3) for n, t in lengths.items() for key in keys}
    file, samples = loaded("demos.h5", **kinds), []
    for n, length in lengths.items():
        for t in range(length):
            wanted = np.arange(t - 1, t + 8)
            rows = wanted.clip(0, length - 1)
            samples.append({key: file[f"data/demo_{n}/{key}"][rows] for key in keys})
            samples[-1]["real"] = rows == wanted
    check(run("A group for each episode")["data"], samples)


def test_a_file_for_each_episode(run, check):
    cameras, samples = {name: f"observations/images/{name}" for name in ("top", "wrist")}, []
    for n, length in (2, 120), (10, 30):
        kinds = dict.fromkeys(cameras.values(), ("u1", length, 4, 4, 3))
        file = loaded(f"episode_{n}.h5", action=("f4", length, 14), **kinds)
        padded = np.pad(file["action"], [(0, 100), (0, 0)])
        for t in range(length):
            frames = {name: file[path][t] for name, path in cameras.items()}
            samples.append((frames, padded[t : t + 100], np.arange(t, t + 100) < length))
    check(run("A file for each episode")["data"], samples)


def test_flat_episodes(run, check):
    with make("flat.h5", pixels=("u1", 30, 4, 4), action=("f4", 30, 2)) as file:
        file["starts"] = [0, 10, 13]
        times = [*range(5), *range(13, 25)]
        samples = [(file["pixels"][t : t + 6 : 2], file["action"][t : t + 6]) for t in times]
    check(run("Flat episodes")["data"], samples)


@pytest.mark.parametrize("joined", [False, True])
def test_weather_steps(run, check, joined):
    names = [f"{'years' if joined else 'era5'}/{year}.h5" for year in (1979, 1980)]
    years = [loaded(name, fields=("f4", 15, 6, 721, 2))["fields"] for name in names]
    if joined:
        layout = h5py.VirtualLayout((30, 6, 721, 2), "f4")
        for n, name in enumerate(names):
            source = h5py.VirtualSource(f"../{name}", "fields", years[n].shape)
            layout[15 * n : 15 * n + 15] = source
        with make("era5/all.h5") as file:
            file.create_virtual_dataset("fields", layout)
    series = np.concatenate(years)
    samples = [
        (series[[t - 6, t]][:, [5, 1, 2], :720], series[[t + 6]][:, [2, 0], :720])
        for t in range(6, len(series) - 6)
    ]
    check(run("Weather steps")["data"], samples)


def test_trajectories(run, check):
    path = "t0_fields/density"
    files = [loaded(f"well/{n}.h5", **{path: ("f4", 3, 6 + n, 4, 4)}) for n in range(2)]
    runs = [trajectory for file in files for trajectory in file[path]]
    samples = [each[t : t + 4] for each in runs for t in range(len(each) - 3)]
    check(run("Trajectories")["data"], samples)


def test_a_file_for_each_sample(run, check):
    kinds = {"climate/data": ("f4", 4, 6, 16), "climate/labels_0": ("i8", 4, 6)}
    files = [loaded(f"cam/{n}.h5", **kinds).values() for n in range(11)]
    check(run("A file for each sample")["data"], [(x[..., [0, 7, 2]], y) for x, y in files])


def test_patches_of_volumes(run, check, same):
    shapes = [(17, 20, 33), (9, 32, 16)]
    volumes = [
        loaded(f"volumes/{n}.h5", raw=("f4", *shape), label=("u1", *shape))
        for n, shape in enumerate(shapes)
    ]
    recipe = run("Patches of volumes")
    with Loader(recipe["data"], 4) as loader:
        raws, labels = next(iter(loader))
    for volume, raw, label in zip(volumes * 2, raws, labels, strict=True):
        views = np.lib.stride_tricks.sliding_window_view(volume["raw"], raw.shape)
        [(z, y, x)] = np.argwhere((views == raw).all(axis=(3, 4, 5)))
        same(label, volume["label"][z : z + 8, y : y + 16, x : x + 16])
    corners = [(0, z, 0, x) for z in (0, 8) for x in (0, 16)] + [(1, 0, 0, 0), (1, 0, 16, 0)]
    tiles = [volumes[n]["raw"][z : z + 8, y : y + 16, x : x + 16] for n, z, y, x in corners]
    check(recipe["tiled"], tiles)


def test_one_more_observation_than_actions(run, check):
    kinds = {f"episode_{n}/observations": ("f4", n + 2, 3) for n in range(5)}
    kinds |= {f"episode_{n}/actions": ("i8", n + 1) for n in range(5)}
    file, samples = loaded("main_data.hdf5", **kinds), []
    for n in range(5):
        seen, actions = file[f"episode_{n}/observations"], file[f"episode_{n}/actions"]
        steps = zip(seen, actions, seen[1:], strict=False)
        samples += [{"observation": a, "action": b, "next": c} for a, b, c in steps]
    recipe = run("One more observation than actions")
    check(recipe["data"], samples)
    sets = (recipe["train"], recipe["validation"])
    assert sorted(n for each in sets for n in set(each.locate(range(len(each)))[0])) == [*range(5)]


def reanalysis():
    """Gives all of it as xarray has it."""
    Path("era5").mkdir()
    years = []
    for year, start, levels in (2018, "2018-12-30", LEVELS), (2019, "2019", LEVELS[::-1]):
        path = weather(Path(f"era5/{year}.nc"), steps(start, 8), levels)
        (-xarray.load_dataset(path).t).rename("u").to_netcdf(path, "a")
        years.append(xarray.load_dataset(path).sel(level=LEVELS))
    return xarray.concat(years, "time")


def test_reanalysis_in_netcdf(run):
    whole = reanalysis().sel(level=[500, 850], lat=slice(55, 35))
    windows = [whole[name].values[np.arange(13)[:, None] + np.arange(4)] for name in "tu"]
    expected = np.stack([(each - np.nanmean(each)) / np.nanstd(each) for each in windows], 2)
    recipe = run("Reanalysis in netCDF")
    [batch] = Loader(recipe["data"], 13, transform=recipe["transform"])
    np.testing.assert_allclose(batch, expected, atol=1e-5)


def test_a_split_by_date(run, check):
    series = reanalysis().t.values.astype("f4")
    recipe = run("A split by date")
    sets = {"train": range(5), "test": range(8, 13), "early": range(7), "late": range(10, 13)}
    for name, starts in sets.items():
        check(recipe[name], [series[t : t + 4] for t in starts])


def test_tables(run, check):
    names = ["pt", "eta", "phi", "mass", *(f"other{n}" for n in range(25))]
    jets = np.zeros(50, [("flavour", "i1"), *((name, "f8") for name in reversed(names))])
    for n, name in enumerate(jets.dtype.names):
        jets[name] = np.arange(50) + n
    write("jets.h5", jets=jets)
    samples = [(np.float32([jet[name] for name in names[:4]]), jet["flavour"]) for jet in jets]
    check(run("Tables")["data"], samples)


def atlas():
    """Gives all of it as anndata has it."""
    Path("atlas").mkdir()
    genes, files = ["CD8A", "CD4", "CD19"], []
    for n, kinds in enumerate([("T", "B"), ("NK", "T")]):
        data = anndata.read_h5ad(
            path := cells(Path(f"atlas/{n}.h5ad"), 12, genes[:: 1 - 2 * n], kinds)
        )
        data.obs.columns = "cell_type", "pct_mito"
        data.write_h5ad(path)
        files.append(data[:, genes])
    return anndata.concat(files)


def test_single_cells(run, check, same):
    whole, recipe = atlas(), run("Single cells")
    [batch] = Loader(recipe["data"], 24)
    same(batch["x"].toarray(), whole.X.toarray())
    types = whole.obs["cell_type"].astype(object).fillna("").tolist()
    assert [[*recipe["names"], ""][label] for label in batch["label"]] == types
    check(recipe["markers"], np.array(whole[:, ["CD4", "CD8A"]].layers["counts"].toarray()))


def test_training_and_test_cells_in_other_files(run, check):
    whole, recipe = atlas(), run("Training and test cells in other files")
    codes = whole.obs["cell_type"].astype(object).map({"B": 0, "NK": 1, "T": 2}).fillna(-1)
    samples = list(zip(whole.X.toarray(), codes.to_numpy("i8"), strict=True))
    check(recipe["train"], samples[:12])
    check(recipe["test"], samples[12:])


def test_a_filter_on_an_obs_column(run, check):
    whole = atlas()
    kept = whole[(whole.obs["cell_type"] == "T") & (whole.obs["pct_mito"] < 0.5)]
    check(run("A filter on an obs column")["data"], np.array(kept.X.toarray()))


def test_spike_trains_and_recordings(run, check):
    with h5py.File(session(Path("a.nwb"), 0.5), "a") as file:
        file.move("acquisition/plain", "acquisition/raw")
        volts = (file["acquisition/raw/data"][:] * 0.5 - 1).astype("f4")
    recipe = run("Spike trains and recordings")
    check(recipe["data"], [np.array(each, float) for each in SPIKES])
    check(recipe["volts"], [volts[t : t + 4] for t in range(3)])


def test_encoded_images(run, same):
    images = [b"\xff\xd8" + bytes(n) for n in (3, 0, 11)]
    rows = np.array([np.frombuffer(each, "u1") for each in images], h5py.vlen_dtype("u1"))
    write("photos.h5", jpegs=rows, **{f"images/{n}": np.void(b) for n, b in enumerate(images)})
    made = run("Encoded images")
    assert list(Loader(made["data"], 3, transform=made["transform"])) == [images]
    same(made["blobs"][:][0], list(rows))
