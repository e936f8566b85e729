"""Hosts that send us on: to a mirror, to a signed URL within a rate limit, or to a login."""

import base64
import email.utils
import itertools
import time

import pytest
from daemons import id_file
from processes import FIELDS, ids
from web import KEYS

import h5prefetch
from h5prefetch import Dataset, Loader
from h5prefetch.errors import ChangedError, RemoteError

ROWS = 1500


@pytest.fixture
def url(server, bucket):
    id_file(bucket / "a.h5", ROWS, 1024, chunks=(4, 1024))
    return f"{server.url}/bucket/a.h5"


@pytest.fixture
def other(start_server):
    return start_server(host="127.0.0.2")


def is_read(url, **options):
    return h5prefetch.read(url, "x", storage_options=options)[:, -1].tolist() == [*range(ROWS)]


def sent(server, header):
    return {headers[header] for _, _, headers, _ in server.log}


def test_redirects_are_followed_and_credentials_stay_behind(server, other, url):
    server.meddle = lambda reply: reply.refuse(302, Location=other.url + reply.path)
    assert is_read(url, headers={"X-Api-Key": "hush"})
    assert (sent(server, "X-Api-Key"), sent(other, "X-Api-Key")) == ({"hush"}, {None})
    other.meddle = lambda reply: reply.refuse(307, Location=server.url + reply.path)
    with pytest.raises(RemoteError, match="circle"):
        is_read(url)


@pytest.mark.parametrize(
    ("scheme", "secrets"),
    [
        ("s3", {**KEYS, "session_token": "hush"}),
        ("s3", {"skip_signature": True, "headers": {"X-Api-Key": "hush"}}),
        ("gs", {"bearer_token": "hush", "headers": {"X-Api-Key": "hush"}}),
    ],
)
def test_a_buckets_secrets_stay_behind_too(daemon, server, other, url, scheme, secrets):
    server.meddle = lambda reply: reply.refuse(307, Location=other.url + reply.target)
    options = {"endpoint": server.url, **secrets}
    assert is_read(f"{scheme}://bucket/a.h5", **options)
    for pattern in ("a.h5", "*.h5", "**") if scheme == "s3" else ():
        assert Dataset(f"s3://bucket/{pattern}", "y", storage_options=options)[3] == 3
    assert all("hush" in str(headers) for _, _, headers, _ in server.log)
    assert not any("hush" in f"{target} {headers}" for _, target, headers, _ in other.log)
    assert sent(other, "Authorization") == {None}


def test_a_target_is_kept_until_it_is_refused(tight_daemon, server, other, bucket, url):
    signature = 0
    server.meddle = lambda reply: reply.refuse(
        302, Location=f"{other.url}{reply.path}?s={signature}"
    )
    other.meddle = lambda reply: reply.query["s"] != str(signature) and reply.refuse(403)
    with Loader(Dataset(url, FIELDS, socket=tight_daemon.socket), 8) as loader:
        batches = iter(loader)
        seen = next(batches)["y"].tolist()
        assert not server.fetches
        signature = 1
        assert seen + [y for batch in batches for y in batch["y"].tolist()] == [*range(ROWS)]
        assert 0 < len(server.fetches) < len(other.fetches) / 2
        # The old target still answers, so only the front can tell of a new version.
        id_file(bucket / "b.h5", ROWS, 1024, chunks=(4, 1024))
        server.meddle = lambda r: r.refuse(302, Location=f"{other.url}/bucket/b.h5?s=1")
        with pytest.raises(ChangedError):
            ids(loader)


@pytest.mark.parametrize(
    "told",
    [
        lambda: {"RateLimit": '"pages";r=7;t=9999, "resolvers";r=0;t=1'},
        lambda: {"RateLimit_Reset": 1},
        lambda: {"Retry_After": email.utils.formatdate(time.time() + 3, usegmt=True)},
    ],
)
def test_a_host_that_limits_its_rate_is_waited_for_as_told(server, url, told):
    began = []

    def limit(reply):
        began.append(time.monotonic())
        if began[-1] < began[0] + 1:
            reply.refuse(429, **told())

    server.meddle = limit
    assert is_read(url, retries=1)


def test_a_wait_of_hours_is_named_at_once(server, url):
    server.meddle = lambda reply: reply.refuse(429, Retry_After=86400)
    with pytest.raises(RemoteError, match="no request for 86400 s"):
        is_read(url)


@pytest.fixture(params=["401", "page"])
def login(request, server, other, tmp_path):
    """As at NASA Earthdata. It gives a function that writes `.netrc`."""
    codes = itertools.count()

    def data_host(reply):
        if reply.path == "/back":
            reply.refuse(302, Location=reply.query["to"], Set_Cookie="session=hush; Path=/")
        elif reply.asked["Cookie"] != "session=hush":
            reply.refuse(302, Location=f"{other.url}/authorize?to={reply.path}&hush={next(codes)}")

    def login_host(reply):
        if reply.asked["Authorization"] == f"Basic {base64.b64encode(b'me:hush').decode()}":
            reply.refuse(302, Location=f"{server.url}/back?to={reply.query['to']}")
        elif request.param == "401":
            reply.refuse(401)
        else:
            reply.refuse(200, b"<html>Log in</html>", Content_Type="text/html", ETag='"1"')

    server.meddle, other.meddle = data_host, login_host
    return (tmp_path / ".netrc").write_text


def test_a_login_on_another_host_comes_from_netrc(server, other, url, login):
    login("machine 127.0.0.2 login me password hush\nmachine 127.0.0.1 login no password no")
    assert is_read(url)
    assert len(other.log) == 1
    assert sent(server, "Authorization") == sent(other, "Cookie") == {None}


def test_a_login_that_is_lacking_or_wrong_is_named_by_its_host(daemon, other, url, login):
    def refusal(call=h5prefetch.read, **options):
        with pytest.raises(PermissionError, match=r"leads to 127\.0\.0\.2.*netrc") as caught:
            call(url, "x", storage_options=options)
        assert "hush" not in str(caught.value)
        return str(caught.value)

    login("default login me password hush")
    assert "machine 127.0.0.2" in refusal()
    login("machine 127.0.0.2 login me password hush")
    refusal(headers={"Authorization": "Bearer mine"})
    assert "A service does not read" in refusal(Dataset)
    assert sent(other, "Authorization") == {None}
    login("machine 127.0.0.2 login me password wrong")
    assert "Check its entry" in refusal()


def test_a_private_daemon_answers_the_hosts_own_challenge(server, url, tmp_path, run_script):
    (tmp_path / ".netrc").write_text("machine 127.0.0.1 login me password hush")
    server.meddle = lambda reply: reply.asked["Authorization"] or reply.refuse(401)
    script = run_script(f"import h5prefetch; print(h5prefetch.Dataset({url!r}, 'y')[7])")
    assert script.line() == "7"
