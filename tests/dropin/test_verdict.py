"""The end of `h5prefetch run`: a `Dataset` where it gives what the class read, and else none."""

import time

import h5py
import numpy as np
import pytest
from daemons import write
from dropin_classes import Calls

from h5prefetch import DataLoader
from h5prefetch.cli.verdict import verdict
from h5prefetch.dropin.adoption import RECORD

pytestmark = pytest.mark.usefixtures("daemon")


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("it's [odd]"), np.random.default_rng(0)
    for n in range(12):
        write(folder / f"part{n}.h5", x=rng.random((12, 5, 4)), runs=rng.random((2, 8, 3)))
    time.sleep(0.02)
    return folder


def said(function, length):
    loader = DataLoader(Calls(function, length), 4, True, collate_fn=len)
    vars(loader)[RECORD].traces = []
    list(loader)
    return verdict([vars(loader)[RECORD]], suggests=True)


def reading(folder, places):
    def read(index):
        number, *wanted = places(index)
        with h5py.File(folder / f"part{number}.h5") as file:
            return [file[name][place] for name, place in wanted]

    return read


SURE = {
    "rows": (12, lambda i: (3, ("x", i))),
    "a step and the next": (
        132,
        lambda i: (i // 11, ("x", np.s_[i % 11, [0, 3]]), ("x", np.s_[i % 11 + 1, 1:, 2])),
    ),
    "windows in runs": (120, lambda i: (i // 10, ("runs", np.s_[i // 5 % 2, i % 5 : i % 5 + 4]))),
    "a file for each": (12, lambda i: (i, ("x", ...), ("runs", ()))),
}
UNSURE = {
    "a table": (12, lambda i: (0, ("x", 5 * i % 12))),
    "chance": (12, lambda i: (i, ("x", np.random.randint(12)))),
    "windows cut short": (144, lambda i: (i // 12, ("x", np.s_[i % 12 : i % 12 + 3]))),
    "only some files": (48, lambda i: (i // 12, ("x", i % 12))),
    "files in another order": (144, lambda i: (sorted(range(12), key=str)[i // 12], ("x", i % 12))),
}


@pytest.mark.parametrize("name", SURE)
def test_the_dataset_runs_as_pasted_and_gives_the_arrays_that_were_read(parts, name):
    length, places = SURE[name]
    read, pasted = reading(parts, places), {}
    exec(said(read, length)[1], pasted)
    assert len(pasted["data"]) == length
    for index in range(0, length, 7):
        assert [a.tolist() for a in pasted["data"][index]] == [a.tolist() for a in read(index)]


@pytest.mark.parametrize("name", UNSURE)
def test_there_is_none_where_it_might_give_others(parts, name):
    lines, code = said(reading(parts, UNSURE[name][1]), UNSURE[name][0])
    assert (code, lines[-1].startswith("next: ")) == ("", True)


def test_it_says_that_it_cannot_see_through_netcdf4(tmp_path):
    with pytest.importorskip("netCDF4").Dataset(tmp_path / "a.nc", "w") as file:
        file.createDimension("t", 8)
        values = file.createVariable("x", "f4", "t")
        lines, _ = said(values.__getitem__, 8)
    assert "netCDF4" in lines[1]
    assert "h5netcdf" in lines[-1]
