import pytest
from dropin_classes import make_file


@pytest.fixture(scope="session")
def h5(tmp_path_factory):
    return make_file(tmp_path_factory.mktemp("dropin") / "data.h5")
