import contextlib
import tempfile
from pathlib import Path

import pytest
from service.processes import Script, gzip_file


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
