import contextlib
import os
import tempfile
from pathlib import Path

import numpy as np
import pytest
import zmq
from daemons import Daemon, id_file
from hypothesis import HealthCheck, settings
from processes import Script, gzip_file

import h5prefetch
from h5prefetch.model import dtypes

pytest_plugins = ["stacks"]

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")

for name in [name for name in os.environ if name.startswith("H5PREFETCH_")]:
    if name != "H5PREFETCH_CORPUS":
        del os.environ[name]


@pytest.fixture(scope="session")
def _shared_daemon():
    with contextlib.closing(Daemon()) as daemon:
        yield daemon


@pytest.fixture
def daemon(_shared_daemon, monkeypatch):
    """A roomy daemon that many tests share, and that this test's datasets use by default."""
    monkeypatch.setenv("H5PREFETCH_SOCKET", _shared_daemon.socket)
    return _shared_daemon


@pytest.fixture
def start_daemon(monkeypatch):
    """Starts a daemon for this test alone. Datasets use the latest by default."""
    with contextlib.ExitStack() as stack:

        def start(*arguments, **options):
            daemon = stack.enter_context(contextlib.closing(Daemon(*arguments, **options)))
            monkeypatch.setenv("H5PREFETCH_SOCKET", daemon.socket)
            return daemon

        yield start


@pytest.fixture(scope="session")
def tight_daemon():
    with contextlib.closing(Daemon("2MiB", "--disk-cache", 0)) as daemon:
        yield daemon


@pytest.fixture(scope="session")
def disk_daemon():
    with contextlib.closing(Daemon("2MiB", "--disk-cache", "256MiB")) as daemon:
        yield daemon


@pytest.fixture(scope="session", params=["roomy", "tight", "disk"])
def socket(request):
    """Each daemon in turn. A few megabytes fit the first, pass the second's window, and go to the
    third's disk."""
    name = "_shared_daemon" if request.param == "roomy" else f"{request.param}_daemon"
    return request.getfixturevalue(name).socket


@pytest.fixture
def dealers(monkeypatch):
    """The ZeroMQ sockets that are made from here on, the latest last."""
    made, make = [], zmq.Context.socket

    def socket(context, kind, *arguments):
        result = make(context, kind, *arguments)
        if kind == zmq.DEALER:
            made.append(result)
        return result

    monkeypatch.setattr(zmq.Context, "socket", socket)
    return made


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


@pytest.fixture(scope="session")
def id_path(tmp_path_factory):
    return gzip_file(tmp_path_factory.mktemp("service") / "ids.h5")


@pytest.fixture
def folder():
    """One whose path is short enough for sockets, and that other users can reach."""
    with tempfile.TemporaryDirectory(prefix="h5p-") as name:
        Path(name).chmod(0o755)
        yield Path(name)


@pytest.fixture
def run_script():
    with contextlib.ExitStack() as stack:
        yield lambda *arguments, **options: stack.enter_context(
            contextlib.closing(Script(*arguments, **options))
        )


@pytest.fixture
def path(tmp_path):
    return id_file(tmp_path / "ids.h5", 100, chunks=(8, 8), compression="gzip")


@pytest.fixture
def data(daemon, path):
    """100 samples, each its own number."""
    return h5prefetch.Dataset(path, "y")
