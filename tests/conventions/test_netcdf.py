"""netCDF by its own names, with xarray as the reference, on files that it wrote."""

import datetime
import pickle
import re

import h5py
import numpy as np
import pandas as pd
import pytest
import xarray
from conventional import HOURS, LATS, LEVELS, netCDF4, steps, weather

import h5prefetch
from h5prefetch import Dataset, Field, Index, Loader, Mask, concat

pytestmark = pytest.mark.filterwarnings("ignore::xarray.SerializationWarning")


def loaded(path):
    return xarray.load_dataset(path, engine="h5netcdf")


@pytest.fixture(scope="module")
def years(tmp_path_factory):
    """Levels and latitudes in other orders, other packing and time units, and no 2021."""
    folder = tmp_path_factory.mktemp("era")
    return [
        weather(folder / "2019.nc", steps("2019-12-25", 28), since="days"),
        weather(folder / "2020.nc", steps("2020-01-01", 20), [850, 250, 500], engine="h5netcdf"),
        weather(
            *(folder / "2022.nc", steps("2022-01-01", 24), [500, 850, 250], np.float32(LATS[::-1])),
            since="seconds",
            zlib=True,
            chunksizes=(5, 2, 3),
        ),
    ]


@pytest.fixture(scope="module")
def series(years):
    each = [loaded(path)["t"].sel(level=LEVELS).sortby("lat", ascending=False) for path in years]
    return xarray.concat(each, "time", join="override")


def windows(times, offsets):
    """The rows of each window that crosses no gap."""
    low, high = min(0, *offsets), max(0, *offsets)
    starts = range(-low, len(times) - high)
    whole = [t for t in starts if times[t + high] - times[t + low] == (high - low) * HOURS]
    return np.array(whole, int)[:, None] + offsets


@pytest.mark.parametrize("seed", range(12))
def test_any_selection_span_and_window_equals_xarrays(daemon, years, series, same, seed):
    rng = np.random.default_rng(seed)

    def one_of(*choices):
        return choices[rng.integers(len(choices))]

    select = one_of({}, {"level": 850}, {"level": rng.permutation(LEVELS)[:2].tolist()})
    select |= one_of({}, {"lat": 40.1}, {"lat": [30.1, 60.1, 30.1]})
    start = one_of(None, "2019", "2019-12-30", "2020-01-02T06", datetime.date(2019, 12, 31))
    stop = one_of(None, "2020-01-04", "2022-01", pd.Timestamp("2022-01-03"))
    offsets = list(one_of(range(3), [-2, 0], [4]))
    options = {"axis": "time", "span": slice(start, stop), "window": offsets, "continuous": True}
    fields = [Field("t", select=select, unpack=True, **options)]
    data = Dataset(years, [*fields, Field("time", unpack=True, **options)])

    ends = (pd.Timestamp(end) if isinstance(end, datetime.date) else end for end in (start, stop))
    expected = series.sel(select).sel(time=slice(*ends))
    rows = windows(expected.time.values, offsets)
    same(data[:], [expected.values[rows].astype("f4"), expected.time.values[rows]])


def test_it_composes_with_loaders_shards_resuming_and_statistics(socket, years, series, same):
    options = {"axis": "time", "window": range(3), "continuous": True, "unpack": True}
    field, time = Field("t", select={"level": [850, 500]}, **options), Field("time", **options)
    data = pickle.loads(pickle.dumps(Dataset(years, (field, time, Index()), socket=socket)))
    rows = windows(series.time.values, [0, 1, 2])
    expected, seen = series.sel(level=[850, 500]).values[rows].astype("f4"), []
    for rank in range(2):
        with Loader(data, 8, shuffle=True, shard=(rank, 2), even=False) as loader:
            loop = iter(loader)
            batches = [next(loop)]
            state = loader.state_dict()
        with Loader(data, 8, shuffle=True, shard=(rank, 2), even=False) as loader:
            loader.load_state_dict(state)
            for values, times, at in batches + list(loader):
                same([values, times], [expected[at], series.time.values[rows[at]]])
                seen += at.tolist()
    assert sorted(seen) == list(range(len(rows)))
    figures = data.statistics()
    assert (figures[0].mean, figures[1]) == (pytest.approx(np.nanmean(expected)), None)


def test_joined_datasets_take_the_first_ones_order(daemon, years, series, same):
    last = Dataset(years[2], Field("t", unpack=True, axis="time"))
    joined = concat([Dataset(years[0], Field("t", unpack=True)), last.subset([3, 1])])
    same(joined[:], series.values[[*range(28), 51, 49]].astype("f4"))
    with pytest.raises(ValueError, match=r"2019\.nc.*scale_factor.*2020\.nc.*unpack=True"):
        concat([Dataset(path, "t") for path in years])


def test_a_slice_of_labels_follows_each_parts_own_coordinate(daemon, tmp_path, same):
    paths = [
        weather(tmp_path / "a.nc", steps("2000", 3)),
        weather(tmp_path / "b.nc", steps("2001", 3), lats=np.float32([70.1, *LATS])),
    ]
    select = {"lat": slice(50.1, 30.1), "level": slice(None, 600)}
    expected = np.concatenate([loaded(path)["t"].sel(select).values for path in paths])
    same(Dataset(paths, Field("t", select=select, unpack=True, dtype="f8"))[:], expected)
    with pytest.raises(ValueError, match=r"coordinates differ: 'lat' .*a\.nc gives 60.1.* 70.1"):
        Dataset(paths, Field("t", unpack=True))
    assert len(Dataset(paths, Field("t", unpack=True, axis="time", span=slice("2001", None)))) == 3


@pytest.mark.parametrize(
    "lats", [LATS[::-1], [35.0, 40.0, 45.0, 50.0, 55.0]], ids=["same", "finer"]
)
def test_an_input_and_its_target_have_their_labels_in_one_order(daemon, tmp_path, same, lats):
    source = weather(tmp_path / "x.nc", steps("2000", 3))
    target = weather(tmp_path / "y.nc", steps("2000", 3), lats=lats)

    def targets(**options):
        return Dataset(source, ("t", Field("t", files=target, unpack=True, **options)))[:][1]

    with pytest.raises(ValueError, match=r"orders: 'lat' .*x\.nc gives 60.1.*y\.nc.*by_position"):
        targets()
    stored = loaded(target)["t"].values.astype("f4")
    same(targets(select=np.s_[:, ::-1]), stored[:, :, ::-1])
    same(targets(select={"lat": lats[::-1]}), stored[:, :, ::-1])
    same(targets(by_position=True), stored)


def test_long_coordinates_are_matched_too(daemon, tmp_path, same):
    lats = np.linspace(-90, 90, 400)
    paths = [weather(tmp_path / f"{n}.nc", steps("2000", 2), lats=lats[::n]) for n in (1, -1)]
    expected = np.concatenate([loaded(path)["t"].sel(lat=lats).values for path in paths])
    same(Dataset(paths, Field("t", unpack=True, dtype="f8"))[:], expected)


@pytest.mark.parametrize(
    ("options", "kind", "words"),
    [
        ({"select": {"level": 700}}, KeyError, "'level' of .*2019.nc has no 700; .* 500, 850"),
        ({"select": {"lev": 500}}, ValueError, r"no dimension called 'lev'.*\(time, level, lat\)"),
        ({"axis": "date"}, ValueError, "no dimension called 'date'"),
        ({"select": {"time": "2019"}}, ValueError, "samples of .* run along.*span="),
        ({"select": {"level": "500"}}, ValueError, "holds numbers: 250, 500, 850"),
        ({"select": {"level": slice(250, 500)}}, ValueError, "2020.nc is out of order: "),
        ({"select": {"lat": slice(60, 40)}}, KeyError, "2022.nc has nothing from 60 to 40"),
        ({"select": np.s_[0]}, ValueError, "2019.nc gives 250, but .*2020.nc gives 850"),
        ({"span": slice("2021", "2021")}, KeyError, "nothing from '2021'.* 2019-12-25 to 2022"),
        ({"span": slice("last year", None)}, ValueError, "'last year' is no date"),
        ({"span": slice(2019, 2020), "axis": "time"}, ValueError, 'write a year as "2019"'),
        ({"unpack": None}, ValueError, "scale_factor.*2020.nc.*unpack=True.*unpack=False"),
        ({"path": "time", "unpack": None}, ValueError, "days since 2019.*hours since 2020"),
        ({"path": "time", "dtype": "f8"}, ValueError, "unpack to datetime64"),
    ],
)
def test_what_is_absent_or_in_doubt_is_named(daemon, years, options, kind, words):
    with pytest.raises(kind, match=words):
        Dataset(years, Field(**{"path": "t", "unpack": True, **options}))


def test_stored_values_and_positions_can_be_meant(daemon, years, same):
    stored = np.concatenate([netCDF4.Dataset(path)["time"][:].data for path in years])
    same(Dataset(years, Field("time", unpack=False))[:], stored)
    field = Field("t", select=(0, 0), unpack=True, window=[0, 1], continuous=True, by_position=True)
    first = np.concatenate([loaded(path)["t"].values[:, 0, 0] for path in years]).astype("f4")
    same(Dataset(years, field)[:], np.stack([first[:-1], first[1:]], 1))


def test_a_series_has_each_step_once_in_order_and_at_one_pace(daemon, years, tmp_path):
    field = Field("t", unpack=True, window=[0, 1], continuous=True)
    with pytest.raises(ValueError, match=r"out of order: 2019-12-25 follows 2020.*2019\.nc"):
        Dataset([years[1], years[0]], field)
    with pytest.raises(ValueError, match=r"repeats 2019-12-25"):
        Dataset([years[0], years[0]], field)
    daily = weather(tmp_path / "daily.nc", steps("2020-01-01", 40)[::4])
    with pytest.raises(ValueError, match=r"daily\.nc takes other steps"):
        Dataset([years[0], daily], field)
    shifted = Field("t", files=weather(tmp_path / "u.nc", steps("2019-12-26", 28)), axis="time")
    with pytest.raises(ValueError, match=r"2019-12-25 of .* beside 2019-12-26"):
        Dataset(years[0], (Field("t", axis="time"), shifted))


def test_gaps_are_found_within_parts_among_months_and_between_files_of_a_step(daemon, tmp_path):
    def starts(paths, **options):
        field = Field("time", unpack=True, window=[0, 1], continuous=True, edge="zero", **options)
        return np.flatnonzero(~Dataset(paths, Mask(field))[:][:, 1]).tolist()

    months = np.delete(np.arange("2000-01", "2002-01", dtype="M8[M]"), 7).astype("M8[ns]")
    assert starts(weather(tmp_path / "months.nc", months)) == [6, 22]
    assert starts(tmp_path / "months.nc", span=np.s_[::3]) == [2, 7]
    times = np.delete(steps("2000", 5), 3)
    paths = [weather(tmp_path / f"{n}.nc", times[n : n + 1]) for n in range(4)]
    assert starts(paths, axis=None) == [2, 3]


def test_a_span_of_dates_keeps_its_pace_across_parts_and_episodes(daemon, years, series, same):
    field = Field("time", unpack=True, span=slice("2019-12-26", "2022-01-02", 5))
    expected = series.time.sel(time=slice("2019-12-26", "2022-01-02")).values[::5]
    same(Dataset(years, field)[:], expected)
    same(Dataset(years, field, episodes=[0, 2, 11, 30])[:], expected)


def test_units_that_differ_are_refused(daemon, tmp_path):
    units = "m s**-1", "m s-1", "km/h"
    paths = [weather(tmp_path / f"{n}.nc", steps("2000", 2), units=u) for n, u in enumerate(units)]
    assert len(Dataset(paths[:2], Field("t", unpack=True))) == 4
    with pytest.raises(ValueError, match=r"units differ: .* 'km/h'.*by_position=True"):
        Dataset(paths, Field("t", unpack=True))
    for n, path in enumerate(paths):
        with h5py.File(path, "w") as file:  # Such text lies in a heap, behind equal headers.
            file.create_dataset("x", data=[1.0]).attrs["units"] = "cm" if n == 2 else "mm"
            file.create_dataset("e", data=[0], dtype=h5py.enum_dtype({"a": n, "b": 3}, "i1"))
    with pytest.raises(ValueError, match=r"'mm', and .*2\.nc in 'cm'.*unpack=False"):
        Dataset(paths, "x")
    with pytest.raises(ValueError, match=r"0 for a.*1 for a"):
        Dataset(paths, "e")


def clock(path, values, units, calendar=None, **options):
    with netCDF4.Dataset(path, "w") as file:
        file.createDimension("time", len(values))
        variable = file.createVariable("time", values.dtype, ("time",), **options)
        variable[:] = values
        variable.setncatts({"units": units} | ({"calendar": calendar} if calendar else {}))
        file.createVariable("x", "i4", ("time",))[:] = np.arange(len(values))
    return path


@pytest.mark.parametrize(
    ("values", "units", "options"),
    [
        (np.float64([0, 0.1, 1 / 3, 40000.25, np.nan]), "days since 1900-01-01", {}),
        (np.float32([-1.5, 0.7]), "Hours since 2001-2-3 4:05:06.5", {}),
        (np.int32([5, -7, 9]), "minutes since 2010-06-01T12:00:00Z", {"fill_value": -7}),
        (np.int64([0, 10**18]), "nanoseconds since 1980-01-01 00:00:00 -6:00", {}),
        (np.float64([1.7e9 + 0.5]), "seconds since 1970-01-01 00:00:00 UTC", {}),
        (np.float64([17_067_072, 17_067_078]), "hours since 1-1-1 00:00:0.0", {}),
        (np.int32([730_000]), "days since 0001-01-01", {"calendar": "proleptic_gregorian"}),
    ],
)
def test_times_equal_xarrays(daemon, tmp_path, values, units, options):
    path = clock(tmp_path / "a.nc", values, units, **options)
    times = Dataset(path, Field("time", unpack=True))[:]
    assert times.dtype == "M8[ns]"
    np.testing.assert_array_equal(times, loaded(path)["time"].values)


@pytest.mark.parametrize(
    ("units", "calendar", "words"),
    [
        ("days since 2000-01-01", "360_day", "calendar '360_day', which NumPy lacks"),
        ("months since 2000-01-01", None, "do not count a fixed step"),
        ("days since 1500-01-01", None, "Julian calendar"),
        ("days since 2500-01-01", None, 'dtype="datetime64[us]"'),
    ],
)
def test_times_that_numpy_lacks_are_refused(daemon, tmp_path, units, calendar, words):
    path = clock(tmp_path / "a.nc", np.float64([0, 1, 2, 4]), units, calendar)
    with pytest.raises(ValueError, match=re.escape(words)):
        Dataset(path, Field("time", unpack=True))
    field = Field("x", axis="time", window=[0, 1], continuous=True, unpack=True)
    assert Dataset(path, field)[:].tolist() == [[0, 1], [1, 2]]


def test_identifiers_stay_exact(daemon, tmp_path, same):
    ids = np.arange(3_100_000_000, 3_100_000_004, dtype="u4")
    with netCDF4.Dataset(path := tmp_path / "a.nc", "w") as file:
        file.createDimension("n", 4)
        file.createVariable("id", "i4", ("n",))[:] = ids.view("i4")
        file["id"].setncattr("_Unsigned", "true")
        file.createVariable("filled", "u4", ("n",), fill_value=ids[1])[:] = ids
    expected = loaded(path)
    fields = [Field(name, axis="n", unpack=True) for name in ("id", "filled")]
    same(Dataset(path, fields)[:], [expected["id"].values, expected["filled"].values])


def test_hdf5s_scales_and_labels_name_dimensions(daemon, file, same):
    values = np.arange(24).reshape(2, 3, 4)
    with h5py.File(file, "w") as out:
        out["run/x"], out["axes/c"] = values, ["red", "green", "blue"]
        out["axes/c"].make_scale("colour")
        out["run/x"].dims[1].attach_scale(out["axes/c"])
        out["run/x"].dims[0].label, out["run/x"].dims[2].label = "camera", "frame"
    field = Field("run/x", axis="frame", select={"colour": ["blue", "red"], "camera": 1})
    same(Dataset(file, field)[:], values[1, [2, 0]].T)
    with pytest.raises(KeyError, match="has no 'gren'; did you mean 'green'"):
        Dataset(file, Field("run/x", select={"colour": "gren"}))


def test_dimensions_in_another_order_are_refused(daemon, tmp_path):
    square = xarray.DataArray(np.eye(2), dims=("y", "x"), name="a")
    square.to_netcdf(tmp_path / "0.nc")
    square.T.to_netcdf(tmp_path / "1.nc")
    with pytest.raises(ValueError, match=r"\(y, x\), but .* \(x, y\)"):
        Dataset(tmp_path / "*.nc", "a")


def test_the_bounds_of_a_time_are_in_its_units(daemon, tmp_path, same):
    units = "days since 2000-01-01", "hours since 2001-01-01"
    paths = [clock(tmp_path / f"{n}.nc", np.float64([1, 3]), u) for n, u in enumerate(units)]
    for path in paths:
        with netCDF4.Dataset(path, "a") as file:
            file.createDimension("ends", 2)
            file.createVariable("time_bnds", "f8", ("time", "ends"))[:] = [[0, 2], [2, 4]]
            file["time"].bounds = "time_bnds"
    expected = np.concatenate([loaded(path)["time_bnds"].values for path in paths])
    same(Dataset(paths, Field("time_bnds", unpack=True))[:], expected)
    with pytest.raises(ValueError, match=r"days since 2000.*hours since 2001"):
        Dataset(paths, "time_bnds")


def test_a_torch_loader_collates_times(daemon, years, series, same):
    fields = Field("t", unpack=True), Field("time", unpack=True)
    data = Dataset(years, (*fields, Field("time", unpack=True, window=[0])))
    values, times, windowed = next(iter(h5prefetch.DataLoader(data, 30, num_workers=1)))
    expected = series.values[:30].astype("f4"), *[series.time.values[:30]] * 2
    same((values.numpy(), times, windowed[:, 0]), expected)


def pair(folder, coordinates, dims=("time", "y", "x"), engine="netcdf4"):
    """Two files in one series, each with the coordinates that a function gives for its number."""
    for n in range(2):
        own = {"time": steps("2000", 4)[2 * n : 2 * n + 2], **coordinates(n)}
        array = xarray.DataArray(np.full((2, 3, 3), n), own, dims, "a")
        array.to_netcdf(folder / f"{n}.nc", engine=engine)
    return folder / "*.nc"


GRID = np.arange(9.0).reshape(3, 3)
WAYS = {"apart": {"axis": None}, "joined": {}, "series": {"window": [0, 1], "continuous": True}}


@pytest.mark.parametrize(
    ("coordinates", "refused"),
    [
        (lambda n: {"level": [500, 850][n]}, "apart joined series"),
        (lambda n: {"h": ((), 2 + 8 * n, {"positive": "up"})}, "apart joined series"),
        (lambda n: {"band": ["red", "green"][n]}, "apart joined series"),
        (lambda n: {"site": ("x", ["a", "bc"[n], "d"])}, "apart joined series"),
        (lambda n: {"lat": (("y", "x"), GRID + n)}, "joined series"),
        (lambda n: {"x": np.arange(3) + 10 * n}, "joined series"),
        (lambda n: {"x": np.arange(3) * (n + 1)}, "apart joined series"),
        (lambda n: {"x": np.arange(3) * 120 - 180 * n}, "apart joined series"),
        (lambda n: {"member": n, "lat": 50.0 + n}, "series"),
        (lambda n: {"level": 500, "lat": (("y", "x"), (GRID / 7).astype(f"f{4 << n}"))}, ""),
        (lambda n: {"start": steps("2000", 2)[n], "expver": n, "run": ("time", [n, n])}, ""),
        (lambda n: {"y": [1, 2, 3][:: 1 - 2 * n], "name": ("y", [*"abc"][:: 1 - 2 * n])}, ""),
    ],
)
def test_scalar_and_auxiliary_coordinates_are_compared(daemon, tmp_path, coordinates, refused):
    files = pair(tmp_path, coordinates)
    for way, options in WAYS.items():
        if way in refused:
            with pytest.raises(ValueError, match=r"coordinates differ.*0\.nc.*1\.nc.*by_position"):
                Dataset(files, Field("a", **options))
        assert Dataset(files, Field("a", by_position=way in refused, **options))[-1].max() == 1


@pytest.mark.parametrize("wanted", [1000, [1000]])
def test_a_label_in_other_units_is_another_label(daemon, tmp_path, wanted):
    field = Field("a", select={"y": wanted})
    levels = [1000, 850, 500], [100_000, 85_000, 1000]
    files = pair(tmp_path, lambda n: {"y": ("y", levels[n], {"units": ["hPa", "Pa"][n]})})
    with pytest.raises(ValueError, match=r"is in 'hPa', but .* in 'Pa'"):
        Dataset(files, field)


@pytest.mark.parametrize(
    "units",
    [("hPa", "millibars"), ("K", "Kelvin"), ("kg/m^2/s", "kg m**-2 s-1"), ("m", "metres")],
)
def test_units_may_be_spelled_in_other_ways(daemon, tmp_path, units):
    files = pair(tmp_path, lambda n: {"y": ("y", [1, 2, 3], {"units": units[n]})})
    assert (len(Dataset(files, "a")), len(Dataset(files, "y"))) == (4, 6)


def test_times_in_one_unit_may_stay_numbers(daemon, tmp_path):
    paths = [clock(tmp_path / f"{n}.nc", np.int32([n]), "days since 2000-01-01") for n in (3, 4)]
    assert Dataset(paths, Field("time", unpack=True, dtype="f8"))[:].tolist() == [3, 4]
