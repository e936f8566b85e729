"""Daemons for both of the planner's paths, and a comparison that is as strict as h5py's values."""

import contextlib

import numpy as np
import pytest
from daemons import Daemon

from h5prefetch import dtypes


@pytest.fixture(scope="session")
def tight_daemon():
    with contextlib.closing(Daemon("2MiB")) as daemon:
        yield daemon


@pytest.fixture(scope="session", params=["roomy", "tight"])
def socket(request):
    """Each daemon in turn. A few megabytes fit the first's cache, and pass the second's window."""
    name = "_shared_daemon" if request.param == "roomy" else "tight_daemon"
    return request.getfixturevalue(name).socket


@pytest.fixture
def file(tmp_path):
    return tmp_path / "data.h5"


@pytest.fixture(scope="session")
def same():
    return _assert_same


def _assert_same(actual, expected):
    """Equal in structure, shape, type and value, with `actual` in native byte order."""
    if isinstance(expected, dict):
        assert list(actual) == list(expected)
        actual, expected = list(actual.values()), list(expected.values())
    assert type(actual) is type(expected)
    if isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            _assert_same(*pair)
    elif isinstance(expected, np.ndarray | np.generic):
        _assert_same_array(actual, expected)
    else:
        assert actual == expected


def _assert_same_array(actual, expected):
    assert actual.shape == expected.shape
    assert actual.dtype == dtypes.native(expected.dtype)
    if expected.dtype.names:
        for name in expected.dtype.names:
            _assert_same(actual[name], expected[name])
    elif expected.dtype.hasobject:
        _assert_same(list(actual.flat), list(expected.flat))
    else:
        assert np.array_equal(actual, expected, equal_nan=expected.dtype.kind in "fc")
