import h5py
import numpy as np
import pytest

from h5prefetch import Dataset, Field

RNG = np.random.default_rng(0)
IMAGES = RNG.integers(0, 256, (900, 3, 40, 30), "u1")
FAR = 1e9 + RNG.standard_normal((900, 2))
FAR[RNG.random(FAR.shape) < 0.2] = np.nan
LABELS = (1 << 60) + np.arange(900)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    path = tmp_path_factory.mktemp("statistics") / "data.h5"
    with h5py.File(path, "w") as file:
        file.create_dataset("image", data=IMAGES, chunks=(16, 3, 40, 30), compression="lzf")
        file["far"], file["label"], file["name"] = FAR, LABELS, [b"a"] * 900
        file["odd"] = np.array([[np.nan, np.inf, 1], [np.nan, 1, 3]], "f2")
        file.create_dataset("runs", 3, h5py.vlen_dtype("i4"))[:] = np.array(
            [np.array([1, 2]), np.array([], int), np.array([6])], object
        )
    return path


def check(found, values, axis=None):
    assert np.array_equal(found.count, (values == values).sum(axis))
    assert np.shape(found.mean) == np.shape(found.count)
    np.testing.assert_allclose(found.mean, np.nanmean(values, axis, "f8"), rtol=1e-12)
    np.testing.assert_allclose(found.std, np.nanstd(values, axis, "f8"), rtol=1e-6)
    assert np.array_equal(found.min, np.nanmin(values, axis))
    assert np.array_equal(found.max, np.nanmax(values, axis))


def test_figures_equal_numpys_under_any_budget(socket, stored):
    found = Dataset(
        stored, {"x": "image", "y": ("far", "label", "name")}, socket=socket
    ).statistics()
    check(found["x"], IMAGES)
    check(found["y"][0], FAR)
    assert (int(found["y"][1].min), int(found["y"][1].max)) == (1 << 60, (1 << 60) + 899)
    assert found["y"][2] is None


@pytest.mark.parametrize(
    ("keep", "of_images", "of_far"),
    [
        (0, (0, 2, 3), 0),
        (-1, (0, 1, 2), 0),
        ((2, 1), (0, 1), None),
        ({"image": [0, 1, 2]}, 0, None),
    ],
)
def test_axes_are_kept_in_the_fields_that_have_them(daemon, stored, keep, of_images, of_far):
    found = Dataset(stored, {"image": "image", "far": "far"}).statistics(keep)
    check(found["image"], IMAGES, of_images)
    check(found["far"], FAR, of_far)


def test_they_are_of_the_samples_as_delivered(daemon, stored):
    picks = np.array([800, 3, 3, 41])
    field = Field("image", window=[0, 2], select=np.s_[1, ::2])
    found = Dataset(stored, field).subset(picks).statistics(keep=0)
    check(found, IMAGES[picks[:, None] + [0, 2], 1, ::2], (0, 2, 3))


@pytest.mark.parametrize("ragged", [True, "concat"])
def test_ragged_samples_count_each_value(daemon, stored, ragged):
    field = Field("image", boxes=lambda samples, _: (0, samples, 2 * samples), ragged=ragged)
    data = Dataset(stored, field, length=5)
    values = np.concatenate([IMAGES[n : 2 * n] for n in range(5)])
    check(data.statistics(), values)
    check(data.statistics(keep=1), values, (0, 2, 3))
    with pytest.raises(ValueError, match="differ in length"):
        data.statistics(keep=0)
    check(Dataset(stored, Field("runs", ragged=ragged)).statistics(), np.array([1, 2, 6]))


def test_variable_length_arrays_are_numbers(daemon, stored):
    check(Dataset(stored, "runs").statistics(), np.array([1, 2, 6]))


def test_no_values_give_nan_and_infinities_count(daemon, stored):
    data = Dataset(stored, "odd")
    found = data.statistics(keep=0)
    assert found.count.tolist() == [0, 2, 2]
    np.testing.assert_equal(found.mean, [np.nan, np.inf, 2])
    np.testing.assert_equal(found.min, [np.nan, 1, 1])
    nothing = data.subset([]).statistics()
    assert nothing.count == 0
    assert np.isnan([nothing.mean, nothing.std, nothing.min, nothing.max]).all()


@pytest.mark.parametrize(
    ("keep", "message"), [(3, "at most 3 axes"), ("c", "integer"), ({"y": 0}, "keep names 'y'")]
)
def test_an_axis_that_no_field_has_is_refused(daemon, stored, keep, message):
    with pytest.raises(ValueError, match=message):
        Dataset(stored, {"x": "image"}).statistics(keep)
