"""A server's every fault is retried or ends in a clear error, and versions never mix."""

import gzip
import itertools
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from daemons import id_file, write
from processes import FIELDS, ids, is_epoch
from web import free_ports

import h5prefetch
from h5prefetch import Dataset, Loader
from h5prefetch.errors import ChangedError, RemoteError

ROWS = 600


@pytest.fixture
def file(bucket):
    """Of 2.4 MB, so that opening it does not fetch it all. It is not of this second."""
    path = id_file(bucket / "a.h5", ROWS, 1024, chunks=(4, 1024))
    os.utime(path, (1e9, 1e9))
    return path


def read(url, **options):
    return h5prefetch.read(f"{url}/a.h5", "x", storage_options=options)[:, -1].tolist()


def replace(path):
    os.replace(id_file(path.with_name("new"), ROWS, 1024, first=ROWS, chunks=(4, 1024)), path)
    os.utime(path, (1.5e9, 1.5e9))


def cut(reply, server):
    reply.cut_at = len(reply.body) // 2


PASSING = {
    "429": lambda reply, server: reply.refuse(429, Retry_After=0),
    "503": lambda reply, server: reply.refuse(503),
    "cut": cut,
    "silence": lambda reply, server: server.closing.wait(),
}


def patience(fault):
    """Short only where a timeout is the fault, since a loaded machine causes one too."""
    return {"timeout": 0.3 if fault == "silence" else 60}


@pytest.mark.parametrize("fault", PASSING)
def test_a_fault_that_passes_is_retried(store, server, file, fault):
    count = itertools.count()
    server.meddle = lambda reply: next(count) in (0, 3, 6) and PASSING[fault](reply, server)
    url, options = store
    assert read(url, retries=99, **patience(fault), **options) == [*range(ROWS)]


@pytest.mark.parametrize("fault", PASSING)
@pytest.mark.parametrize("when", ["opening", "reading"])
def test_a_fault_that_stays_is_named(daemon, store, server, file, fault, when):
    url, options = store

    def misbehave():
        server.meddle = lambda reply: reply.method == "GET" and PASSING[fault](reply, server)

    def run():
        hasty = options | patience(fault) | {"retries": 1}
        data = Dataset(f"{url}/a.h5", FIELDS, storage_options=hasty)
        misbehave()
        ids(Loader(data, 8, shuffle=True))

    if when == "opening":
        misbehave()
    words = {"silence": "timing out", "cut": "cut"}.get(fault, fault)
    with pytest.raises(RemoteError, match=f"a.h5.*{words}.*retries"):
        run()
    server.meddle = lambda reply: None
    assert is_epoch(ids(Loader(Dataset(f"{url}/a.h5", FIELDS, storage_options=options), 64)), ROWS)


def test_an_outage_is_not_waited_out_for_each_of_many_files(daemon, server, bucket):
    for n in range(200):
        with open(id_file(bucket / f"{n}.h5", 1), "ab") as file:
            file.truncate(4 << 20)
    server.meddle = lambda reply: reply.method == "GET" and reply.refuse(503)
    urls = [f"{server.url}/bucket/{n}.h5" for n in range(200)]
    with pytest.raises(RemoteError, match="503"):
        Dataset(urls, "x", storage_options={"retries": 1})
    assert len(server.fetches) < 400


@pytest.mark.parametrize("epoch", [0, 1])
def test_a_server_that_is_away_as_an_epoch_begins_is_waited_for(
    daemon, store, server, start_server, file, epoch
):
    url, options = store
    server.meddle = lambda reply: setattr(reply, "cut_at", len(reply.body))  # Keep no connection.
    with Loader(Dataset(f"{url}/a.h5", FIELDS, storage_options=options), 64) as loader:
        for _ in range(epoch):
            ids(loader)
        server.close()
        restart = threading.Timer(1 + 2 * epoch, start_server, kwargs={"port": server.server_port})
        restart.start()
        try:
            assert is_epoch(ids(loader), ROWS)
        finally:
            restart.join()


def test_a_port_with_no_server_is_named(store):
    url, options = store
    dead = "http://127.0.0.1:{}".format(*free_ports(1))
    url, options = (url, options | {"endpoint": dead}) if options else (dead, {})
    with pytest.raises(RemoteError, match="no connection"):
        read(url, retries=1, **options)


def test_what_is_not_there_or_is_not_hdf5_is_named(daemon, store, bucket):
    url, options = store
    (bucket / "page.h5").write_text("<html>Log in</html>")
    (bucket / "empty.h5").touch()
    for name, words in {"a": "no file.*404", "page": "HTML", "empty": "empty"}.items():
        with pytest.raises(OSError, match=words):
            Dataset(f"{url}/{name}.h5", "x", storage_options=options)


def test_a_web_server_cannot_be_listed(daemon, server):
    with pytest.raises(FileNotFoundError, match="list of URLs"):
        Dataset(f"{server.url}/bucket/*.h5", "x")


def test_a_server_that_ignores_range_is_named(store, server, bucket):
    whole = id_file(bucket / "a.h5", 2000, 1024).read_bytes()

    def ignore(reply):
        reply.refuse(200, whole, **{k: reply.headers[k] for k in ("ETag", "Last-Modified")})

    server.meddle = ignore
    url, options = store
    with pytest.raises(RemoteError, match="Range"):
        read(url, **options)


def test_other_bytes_than_were_asked_for_are_refused(store, server, file):
    def shift(reply):
        if reply.status == 206:
            reply.headers["Content-Range"] = f"bytes 1-{len(reply.body)}/{file.stat().st_size}"

    server.meddle = shift
    url, options = store
    with pytest.raises(RemoteError, match="Range"):
        read(url, **options)


@pytest.mark.parametrize("encoding", ["gzip", "br"])
def test_a_compressed_reply_is_refused(store, server, file, encoding):
    def compress(reply):
        reply.body = gzip.compress(reply.body, 1)
        reply.headers["Content-Encoding"] = encoding

    server.meddle = compress
    url, options = store
    with pytest.raises(RemoteError, match="Content-Encoding"):
        read(url, **options)


def weaken(reply):
    reply.headers["ETag"] = 'W/"weak"'


def drop_etag(reply):
    reply.headers.pop("ETag", None)


def ignore_conditions(server):
    def meddle(reply):
        if reply.status == 412:
            del reply.asked["If-Match"]
            with open(f"{server.folder}{reply.path}", "rb") as file:
                reply.serve(file)

    return meddle


@pytest.mark.parametrize("habit", ["sound", "weak", "none", "HEAD", "GET", "no conditions"])
def test_an_object_replaced_in_mid_epoch_never_mixes(tight_daemon, store, server, bucket, habit):
    path, rows = bucket / "a.h5", 3000

    def put(first):
        os.replace(id_file(bucket / "new", rows, 1024, first=first, chunks=(4, 1024)), path)
        os.utime(path, (1e9 + first, 1e9 + first))

    put(0)
    habits = {"weak": weaken, "none": drop_etag, "no conditions": ignore_conditions(server)}
    server.meddle = habits.get(habit, lambda reply: reply.method == habit and drop_etag(reply))
    url, options = store
    data = Dataset(f"{url}/a.h5", "x", socket=tight_daemon.socket, storage_options=options)
    with Loader(data, 8) as loader:
        batches = iter(loader)
        seen = next(batches)[:, 0].tolist()
        put(rows)
        with pytest.raises(ChangedError, match=r"a\.h5 was changed"):
            seen.extend(row[0] for batch in batches for row in batch)
    assert seen == [*range(len(seen))]
    assert data[0][0] == rows


def test_a_cached_object_that_is_replaced_is_noticed_at_the_next_epoch(daemon, store, file):
    url, options = store
    data = Dataset(f"{url}/a.h5", FIELDS, storage_options=options)
    with Loader(data, 64) as loader:
        assert is_epoch(ids(loader), ROWS)
        assert data[0]["y"] == 0
        replace(file)
        with pytest.raises(ChangedError):
            ids(loader)
    assert data[0]["y"] == ROWS


def test_an_etag_that_only_a_get_tells_is_the_one_that_counts(daemon, store, server, file):
    server.meddle = lambda reply: reply.method == "HEAD" and reply.headers.pop("ETag", None)
    url, options = store
    with Loader(Dataset(f"{url}/a.h5", FIELDS, storage_options=options), 64) as loader:
        assert is_epoch(ids(loader), ROWS)
        assert is_epoch(ids(loader), ROWS)
        replace(file)
        os.utime(file, (1e9, 1e9))
        with pytest.raises(ChangedError):
            ids(loader)


def test_an_object_with_no_identity_needs_the_users_word(store, server, file):
    def strip(reply):
        drop_etag(reply)
        del reply.headers["Last-Modified"]

    server.meddle = strip
    url, options = store
    with pytest.raises(RemoteError, match="assume_unchanged"):
        read(url, **options)
    assert read(url, assume_unchanged=True, **options) == [*range(ROWS)]


def test_a_url_that_is_signed_for_get_alone_works(server, file):
    server.meddle = lambda reply: reply.method == "HEAD" and reply.refuse(403)
    assert read(f"{server.url}/bucket") == [*range(ROWS)]


def test_a_stalled_server_holds_up_no_other_client(daemon, server, bucket, tmp_path):
    write(bucket / "a.h5", x=np.zeros((1000, 4096), "i4"))
    data = Dataset(f"{server.url}/bucket/a.h5", "x", storage_options={"timeout": 60})
    stalled = threading.Event()
    server.meddle = lambda reply: reply.method == "GET" and (stalled.set(), server.closing.wait())
    with Loader(data, 8, shuffle=True) as loader, ThreadPoolExecutor(1) as pool:
        try:
            waiting = pool.submit(lambda: next(iter(loader)))
            assert stalled.wait(60)
            other = Dataset(id_file(tmp_path / "b.h5", 50), FIELDS)
            assert is_epoch(ids(Loader(other, 8)), 50)
            assert not waiting.done()
        finally:
            server.closing.set()
        assert not waiting.result().any()
