import pytest
from daemons import id_file

import h5prefetch


@pytest.fixture
def path(tmp_path):
    return id_file(tmp_path / "ids.h5", 100, chunks=(8, 8), compression="gzip")


@pytest.fixture
def data(daemon, path):
    """100 samples, each its own number."""
    return h5prefetch.Dataset(path, "y")
