import contextlib
import os

import pytest
from daemons import Daemon
from hypothesis import HealthCheck, settings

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
