"""What a release saved opens unchanged. `make_fixtures.py` made 0.1.0 at ce2f60e, 0.2.0 at
f2f569d, and the journals of 0.3.0 at the commit that added them.
"""

import json
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import h5py
import hdf5plugin  # noqa: F401 (h5py needs it for zstd)
import numpy as np
import pytest
from upgrade import scenes

from h5prefetch import Dataset, Loader, Writer, read
from h5prefetch.errors import DamagedError


def each(pattern):
    paths = sorted(Path(__file__).parent.glob(f"*/{pattern}"))
    assert paths, pattern
    return pytest.mark.parametrize("path", paths, ids=lambda p: f"{p.parts[-3]}-{p.stem}")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    scenes.write_data(folder)
    return folder


@each("states/*.json")
def test_a_state_goes_on_with_the_same_batches(daemon, data, path):
    saved = json.loads(path.read_text())
    for sequel in saved["sequels"]:
        with scenes.loader(data, **sequel["arguments"]) as loader:
            loader.load_state_dict(saved["state"])
            assert scenes.two_epochs(loader) == sequel["epochs"], sequel["arguments"]


@each("splits/*.json")
def test_a_split_has_the_same_samples(daemon, data, path):
    saved = json.loads(path.read_text())
    assert scenes.split(data, **saved["arguments"]) == saved["sets"]


@each("configs/*.toml")
def test_a_config_file_means_the_same(path):
    command = [sys.executable, "-m", "h5prefetch.cli.daemon", "--check", "--config", path]
    now = tomllib.loads(subprocess.check_output(command, text=True))
    then, given = (tomllib.loads(p.read_text()) for p in (path.with_suffix(".checked"), path))
    if given["cache"]["host"].endswith("%"):  # A share of the machine that made the fixture.
        del given["cache"]["host"]
    for section, keys in given.items():
        for key in keys:
            assert now[section][key] == then[section][key], (section, key)


@each("written/*.h5")
def test_a_written_file_reads_whole_and_takes_another_dataset(daemon, tmp_path, path):
    path = shutil.copy(path, tmp_path)
    with h5py.File(path) as file:
        (dtype,) = file["results"]
    name, right = f"results/{dtype}", scenes.written_values(dtype)
    with Loader(Dataset(path, name), 16) as loader:
        np.testing.assert_array_equal(np.concatenate(list(loader)), right, strict=True)
    np.testing.assert_array_equal(read(path, name), right, strict=True)

    larger = shutil.copy(path, tmp_path / "larger.h5")
    with Writer(larger, "results/more", compression="gzip") as writer:
        writer.append(right[::-1])
    with h5py.File(larger) as file:
        np.testing.assert_array_equal(file[name][()], right, strict=True)
        np.testing.assert_array_equal(file["results/more"][()], right[::-1], strict=True)


@each("journals/*.h5")
def test_a_commit_that_was_cut_short_is_explained_and_then_finished(daemon, tmp_path, path):
    older = scenes.written_values("i8")
    # The other was killed as it made a dataset of a given length, in the space of an old one.
    right = older if path.stem == "grown" else np.zeros_like(older)
    path = shutil.copy(path, tmp_path)
    for use in (Dataset, read):
        with pytest.raises(DamagedError, match="middle of a commit"):
            use(path, "older")
    Writer(path, "/").close()
    with h5py.File(path) as file:
        for name, values in {"older": older, "results": right}.items():
            np.testing.assert_array_equal(file[name][()], values, strict=True)
            np.testing.assert_array_equal(Dataset(path, name)[:], values, strict=True)


@each("dicts/*.h5")
def test_written_text_and_ragged_values_read_whole_beside_a_new_dataset(daemon, tmp_path, path):
    path = shutil.copy(path, tmp_path)
    with Writer(path, "results/more") as writer:
        writer.append(np.arange(20))
    for key, right in (scenes.written_dict() | {"more": np.arange(20)}).items():
        rows = Dataset(path, f"results/{key}")
        for row, value in zip(rows, right, strict=True):
            np.testing.assert_array_equal(row.decode() if key == "text" else row, value)
