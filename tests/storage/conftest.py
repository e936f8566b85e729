import contextlib
import os
import re

import pytest
from web import KEYS, WebServer


@pytest.fixture(autouse=True)
def _no_credentials_of_the_machine(monkeypatch, tmp_path):
    for name in list(os.environ):
        if re.match(r"(AWS|GOOGLE|AZURE)_|NETRC", name):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))


@pytest.fixture
def bucket(tmp_path):
    """The folder to write remote files into."""
    path = tmp_path / "served" / "bucket"
    path.mkdir(parents=True)
    return path


@pytest.fixture
def start_server(bucket):
    with contextlib.ExitStack() as stack:
        yield lambda **options: stack.enter_context(
            contextlib.closing(WebServer(bucket.parent, **options))
        )


@pytest.fixture
def server(start_server):
    return start_server()


@pytest.fixture(params=["http", "s3"])
def store(request, server):
    """The URL of `bucket` and its options, for each of the two libraries that fetch."""
    if request.param == "http":
        return f"{server.url}/bucket", {}
    return "s3://bucket", {"endpoint": server.url, **KEYS}
