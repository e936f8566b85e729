"""`unpack`, with xarray as the reference."""

import warnings

import h5netcdf
import h5py
import numpy as np
import pytest
import xarray

from h5prefetch import Attr, Dataset, Field, Index, Loader

f4, f8, i1, i2, u1 = np.float32, np.float64, np.int8, np.int16, np.uint8
PACKINGS = [
    ("i2", {"scale_factor": f8(0.00173), "add_offset": f8(271.3), "_FillValue": i2(-32767)}),
    ("i2", {"scale_factor": f4(0.00173), "add_offset": f4(271.3), "missing_value": i2(7)}),
    ("i2", {"scale_factor": f4(0.37), "add_offset": f8(1e3)}),
    (">i2", {"scale_factor": f4(0.37)}),
    ("i2", {"add_offset": f4(0.1)}),
    ("i4", {"scale_factor": f4(1e-3), "add_offset": f4(0.7)}),
    ("i4", {"scale_factor": f4(1e-3)}),
    ("i2", {"_FillValue": i2(3), "missing_value": np.array([5, 7], "i2")}),
    ("i1", {"_Unsigned": "true", "_FillValue": i1(-1), "scale_factor": f4(0.5)}),
    ("i2", {"_Unsigned": "true"}),
    ("u1", {"_Unsigned": "false", "_FillValue": u1(255)}),
    ("f4", {"_FillValue": f4(7), "scale_factor": f8(0.1)}),
    ("f8", {"_FillValue": f8("nan")}),
    ("u1", {}),
]


def netcdf(path, stored, **attributes):
    with h5netcdf.File(path, "w") as file:
        names = tuple("tyx"[: stored.ndim])
        file.dimensions = dict(zip(names, stored.shape, strict=True))
        variable = file.create_variable(
            *("t2m", names, stored.dtype),
            fillvalue=attributes.pop("_FillValue", None),
            chunks=(min(8, len(stored)), *stored.shape[1:]),
            compression="gzip",
            compression_opts=1,
        )
        variable[:] = stored
        variable.attrs.update(attributes)
    return path


def reference(path):
    with (
        warnings.catch_warnings(action="ignore"),
        xarray.open_dataset(path, engine="h5netcdf") as f,
    ):
        return f["t2m"].values


@pytest.mark.parametrize(("dtype", "attributes"), PACKINGS)
def test_values_equal_xarrays(daemon, tmp_path, same, dtype, attributes):
    stored = np.random.default_rng(0).integers(-(1 << 31), 1 << 31, (20, 50))
    stored[0, :6] = -32767, -1, 3, 5, 7, 255
    path = netcdf(tmp_path / "a.nc", stored.astype(dtype), **attributes)
    fields = Field("t2m", unpack=True), Field("t2m", unpack=True, dtype="f8")
    expected = reference(path)
    default = expected if expected.dtype.kind in "iu" else expected.astype("f4")
    same(Dataset(path, fields)[:], (default, expected.astype("f8")))


@pytest.fixture(scope="module")
def years(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("years"), np.random.default_rng(1)
    return [
        netcdf(
            folder / f"{2000 + n}.nc",
            rng.integers(-99, 99, (rows, 40, 60)).astype("i2"),
            scale_factor=0.01 * (n + 1),
            add_offset=270.0 + n,
            _FillValue=i2(-7),
        )
        for n, rows in enumerate([150, 2, 151])
    ]


def test_windows_cross_years_in_each_years_own_units(socket, years, same):
    series = np.concatenate(list(map(reference, years))).astype("f4")
    past = Field("t2m", unpack=True, continuous=True, window=[-3, 0], select=np.s_[::2])
    future = Field("t2m", unpack=True, continuous=True, window=[1], edge="zero")
    data = Dataset(years, (past, future, Index()), socket=socket)
    assert len(data) == len(series) - 3
    padded = np.concatenate([series, np.zeros_like(series[:1])])
    with Loader(data, 4, shuffle=True) as loader:
        for *batch, at in (batch for _ in range(2) for batch in loader):
            same(batch, [series[at[:, None] + [0, 3], ::2], padded[at[:, None] + 4]])


def test_statistics_are_in_physical_units(daemon, years):
    series = np.concatenate(list(map(reference, years)))
    found = Dataset(years, Field("t2m", unpack=True)).statistics()
    assert found.count == np.isfinite(series).sum()
    assert (found.mean, found.std) == pytest.approx((np.nanmean(series), np.nanstd(series)))


def test_a_cast_of_packed_data_is_refused_unless_it_is_meant(daemon, years):
    with pytest.raises(ValueError, match=r"scale_factor 0.01, add_offset 270.*unpack=False"):
        Dataset(years[0], Field("t2m", dtype="f4"))
    fields = "t2m", Field("t2m", dtype="i4"), Field("t2m", dtype="f4", unpack=False)
    stored, *cast = Dataset(years[0], fields)[0]
    assert stored.dtype == "i2"
    assert all(np.array_equal(each, stored) for each in cast)


def test_what_cannot_be_unpacked_is_refused(daemon, file):
    with h5py.File(file, "w") as out:
        out["text"], out["x"] = [b"a"], [1]
        out["x"].attrs["scale_factor"] = "two"
    assert Dataset(file, "x")[0] == 1
    with pytest.raises(TypeError, match="scale_factor is 'two'"):
        Dataset(file, Field("x", unpack=True))
    with pytest.raises(ValueError, match="cannot be unpacked"):
        Dataset(file, Field("text", unpack=True))
    with pytest.raises(ValueError, match="floats"):
        Field("x", unpack=True, dtype="i4")


def test_an_attribute_follows_its_own_rows(daemon, years):
    t = np.array([0, 149, 150, 151])
    now, then = Field("t2m", rows=t, unpack=False), Field("t2m", rows=t + 1, unpack=False)
    offsets = Attr("t2m", "add_offset"), Attr("t2m", "add_offset", rows=t + 1)
    with warnings.catch_warnings(action="error"):
        found = Dataset(years, (now, then, *offsets))[:][2:]
        by_part = Dataset(years, Attr("t2m", "add_offset", rows=[2, 0]))[:]
        early = Dataset(
            years, (Field("t2m", rows=[2], unpack=False), Attr("t2m", "add_offset", rows=[2]))
        )[:]
    assert np.ravel(found).tolist() == [270, 270, 271, 271, 270, 271, 271, 272]
    assert (by_part.ravel().tolist(), early[1].ravel().tolist()) == ([272, 270], [270])
    with pytest.raises(ValueError, match=r"in row 1, .*2000.nc, while .*2001.nc"):
        Dataset(years, (now, then, offsets[0]))
    with pytest.raises(ValueError, match="crosses into the next part"):
        Dataset(years, (Field("t2m", window=[0, 1], continuous=True, unpack=False), offsets[0]))
    with pytest.raises(IndexError, match="holds 303"):
        Dataset(years, (now, Attr("t2m", "add_offset", rows=[0, 0, 0, 303])))


def test_a_virtual_dataset_is_unpacked_by_its_own_attributes(daemon, years, file, same):
    stored = Dataset(years[0], "t2m")[:]
    layout = h5py.VirtualLayout(stored.shape, stored.dtype)
    layout[:] = h5py.VirtualSource(years[0], "t2m", stored.shape)
    with h5py.File(file, "w") as out:
        out.create_virtual_dataset("plain", layout)
        out.create_virtual_dataset("halved", layout).attrs["scale_factor"] = 0.5
    fields = Field("plain", unpack=True), Field("halved", unpack=True)
    same(Dataset(file, fields)[:], (stored, stored.astype("f4") / 2))
