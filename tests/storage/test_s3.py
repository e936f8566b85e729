"""Against a real S3 server, which checks signatures and pages its listings."""

import asyncio
import contextlib
import tempfile
from datetime import timedelta
from pathlib import Path

import numpy as np
import obstore
import pytest
from daemons import id_file
from processes import FIELDS, ids, is_epoch
from seaweed import PROGRAM, STRANGER, Seaweed

import h5prefetch
from h5prefetch import Dataset, Loader
from h5prefetch.errors import ChangedError

pytestmark = pytest.mark.skipif(not PROGRAM.exists(), reason="`make test` installs SeaweedFS")


@pytest.fixture(scope="module")
def s3():
    with (
        tempfile.TemporaryDirectory(prefix="h5p-") as name,
        contextlib.closing(Seaweed(Path(name))) as server,
    ):
        yield server
        ends = [end for each in server.sockets() for end in (each.laddr, each.raddr) if end]
        assert {end.ip for end in ends} == {"127.0.0.1"}


@pytest.fixture
def put(s3, tmp_path):
    def put(key, rows, width=8, first=0):
        path = id_file(tmp_path / "put.h5", rows, width, first, chunks=(1, width))
        s3.store.put(key, path.read_bytes())
        return f"s3://bucket/{key}"

    return put


@pytest.fixture(params=[{}, {"headers": {"X-Api-Key": "mine"}}], ids=["obstore", "our own"])
def signed(request, s3):
    """Options for each of the two ways in which a request is signed."""
    return s3.options | request.param


def test_a_shuffle_and_a_read_give_the_values(daemon, signed, put):
    url = put("a b+ü~=%41.h5", 600, 2048)
    data = Dataset(url, FIELDS, storage_options=signed)
    assert is_epoch(ids(Loader(data, 16, shuffle=True)), 600)
    assert h5prefetch.read(url, "x", storage_options=signed)[:, 9].tolist() == [*range(600)]


def test_globs_sort_naturally_and_go_past_the_first_page(daemon, s3, signed, put):
    async def fill():
        await asyncio.gather(*(s3.store.put_async(f"many/a{n}.txt", b"") for n in range(1010)))

    if not s3.store.list("many").collect():
        asyncio.run(fill())
    for n, key in enumerate(["many/b2.h5", "many/b10.h5", "many/de ep+/er/c.h5", "many/.d.h5"]):
        put(key, 1, first=n)

    def found(pattern):
        return Dataset(f"s3://bucket/{pattern}", "y", storage_options=signed)[:].tolist()

    assert found("many/*.h5") == found("m?ny/b[12]*.h5") == [0, 1]
    assert found("many/**/*.h5") == [0, 1, 2]
    assert found("many/d*/*/c.h5") == [2]
    with pytest.raises(FileNotFoundError, match="no file matches"):
        found("many/*.nc")


def test_a_forked_child_lists_and_signs(s3, put, daemon, run_script):
    put("forks/a.h5", 10)
    script = run_script(
        f"""
        import os, signal, h5prefetch
        def run(options={s3.options}):
            data = h5prefetch.Dataset("s3://bucket/forks/*", "y", storage_options=options)
            values = h5prefetch.read("s3://bucket/forks/a.h5", "y", storage_options=options)
            print(len(data), values.sum(), flush=True)
        run()
        if not os.fork():
            signal.alarm(60)
            run()
        else:
            os.wait()
        """
    )
    assert [script.line(), script.line()] == ["10 45"] * 2


def test_an_object_that_is_put_again_never_mixes(tight_daemon, s3, put):
    url = put("again.h5", 1500, 4096)
    data = Dataset(url, "x", socket=tight_daemon.socket, storage_options=s3.options)
    with Loader(data, 4) as loader:
        batches = iter(loader)
        seen = next(batches)[:, 0].tolist()
        put("again.h5", 1500, 4096, first=1500)
        with pytest.raises(ChangedError):
            seen.extend(row[0] for batch in batches for row in batch)
    assert seen == [*range(len(seen))]


def test_cached_rows_go_only_to_keys_that_open_the_object(daemon, s3, put):
    url = put("private.h5", 10)
    assert is_epoch(ids(Loader(Dataset(url, FIELDS, storage_options=s3.options), 5)), 10)
    for other in (STRANGER, {"secret_access_key": "wrong"}, {"skip_signature": True}):
        with pytest.raises(PermissionError, match="403"):
            Dataset(url, FIELDS, storage_options=s3.options | other)


def test_a_presigned_url_needs_no_keys(daemon, s3, put):
    put("signed.h5", 10)
    url = obstore.sign(s3.store, "GET", "signed.h5", timedelta(minutes=5))
    assert np.array_equal(Dataset(url, "y")[:], np.arange(10))
    with pytest.raises(PermissionError, match="403") as caught:
        Dataset(url[:-4] + "0000", "y")
    assert "X-Amz" not in str(caught.value)


def test_a_service_with_roots_signs_with_the_clients_keys(start_daemon, s3, put, tmp_path):
    inside, outside = put("in/a b.h5", 10), put("out/a.h5", 10)
    (tmp_path / "c.toml").write_text(f'[server]\nroots = ["{s3.endpoint}/bucket/in"]')
    start_daemon("64MiB", "--config", tmp_path / "c.toml")
    assert is_epoch(ids(Loader(Dataset(inside, FIELDS, storage_options=s3.options), 5)), 10)
    with pytest.raises(PermissionError, match="403"):
        Dataset(inside, FIELDS, storage_options=s3.options | STRANGER)
    with pytest.raises(PermissionError, match="roots"):
        Dataset(outside, FIELDS, storage_options=s3.options)
