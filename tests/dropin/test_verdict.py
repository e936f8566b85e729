"""The end of `h5prefetch run`: a `Dataset` where it gives what the class read, and else none."""

import time

import h5py
import numpy as np
import pytest
from daemons import write
from dropin_classes import Calls, said

pytestmark = pytest.mark.usefixtures("daemon")


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("it's [odd]"), np.random.default_rng(0)
    for n in range(12):
        write(folder / f"part{n}.h5", x=rng.random((12, 5, 4)), runs=rng.random((2, 8, 3)))
    return folder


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
    "a window and the step after it": (
        108,
        lambda i: (i // 9, ("x", np.s_[i % 9 : i % 9 + 3]), ("x", i % 9 + 3)),
    ),
    "windows in runs": (120, lambda i: (i // 10, ("runs", np.s_[i // 5 % 2, i % 5 : i % 5 + 4]))),
    "a file for each": (12, lambda i: (i, ("x", ...), ("runs", ()))),
}
UNSURE = {
    "a table": (12, lambda i: (0, ("x", 5 * i % 12))),
    "chance": (12, lambda i: (i, ("x", np.random.randint(12)))),
    "windows of two lengths": (120, lambda i: (i // 10, ("x", slice(i % 10, i % 10 + 2 + i % 2)))),
    "all that follows": (144, lambda i: (i // 12, ("x", np.s_[i % 12 :]))),
    "all but the last row": (143, lambda i: (i // 12, ("x", i % 12))),
    "only some files": (48, lambda i: (i // 12, ("x", i % 12))),
    "files in another order": (144, lambda i: (sorted(range(12), key=str)[i // 12], ("x", i % 12))),
}


@pytest.mark.parametrize("name", SURE)
def test_the_dataset_runs_as_pasted_and_gives_the_arrays_that_were_read(parts, name):
    length, places = SURE[name]
    read, pasted = reading(parts, places), {}
    exec(said(Calls(read, length))[1], pasted)
    assert len(pasted["data"]) == length
    for index in range(0, length, 7):
        assert [a.tolist() for a in pasted["data"][index]] == [a.tolist() for a in read(index)]


@pytest.mark.parametrize("window", [range(3), range(-2, 1), range(-1, 4)])
def test_windows_that_an_edge_cuts_short_repeat_it_under_a_mask(parts, window):
    def places(index):
        part, row = divmod(index, 12)
        return part, ("x", np.s_[max(0, row + window.start) : row + window.stop, 1]), ("x", row)

    read, pasted = reading(parts, places), {}
    exec(said(Calls(read, 144))[1], pasted)
    assert len(pasted["data"]) == 144
    for index in range(0, 144, 5):
        (padded, row, real), (values, own) = pasted["data"][index], read(index)
        assert (padded[real].tolist(), row.tolist()) == (values.tolist(), own.tolist())
        assert padded[[0, -1]].tolist() == values[[0, -1]].tolist()


def test_tiny_rows_that_h5pys_cache_serves_are_declared_too(file):
    write(file, x=(values := np.arange(400).reshape(200, 2), {"compression": "gzip"}))
    with h5py.File(file) as handle:
        (lines, code), pasted = said(handle["x"]), {}
    assert "chunk cache" in lines[2]
    exec(code, pasted)
    assert pasted["data"][:][0].tolist() == values.tolist()


def test_a_class_that_is_busy_with_its_values_is_told_so(parts):
    read = reading(parts, SURE["rows"][1])
    lines, _ = said(Calls(lambda index: (read(index), time.sleep(0.05)), 12))
    assert "next: most of the time is your own code" in lines[-2]


@pytest.mark.parametrize("name", UNSURE)
def test_there_is_none_where_it_might_give_others(parts, name):
    lines, code = said(Calls(reading(parts, UNSURE[name][1]), UNSURE[name][0]))
    assert (code, lines[-1].startswith("next: ")) == ("", True)


def test_it_says_that_it_cannot_see_through_netcdf4(tmp_path):
    with pytest.importorskip("netCDF4").Dataset(tmp_path / "a.nc", "w") as file:
        file.createDimension("t", 8)
        values = file.createVariable("x", "f4", "t")
        lines, _ = said(Calls(values.__getitem__, 8))
    assert "netCDF4" in lines[1]
    assert "h5netcdf" in lines[-1]
