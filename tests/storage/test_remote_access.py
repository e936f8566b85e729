"""Credentials stay the client's own, and a service fetches only from its roots."""

import contextlib
import json
import pickle
import shutil
import ssl
import subprocess

import h5py
import pytest
import urllib3
from daemons import Daemon, id_file
from processes import FIELDS, ids, is_epoch
from web import KEYS, WebServer, free_ports

import h5prefetch
from h5prefetch import Dataset, Loader
from h5prefetch.daemon import settings
from h5prefetch.errors import ConfigError
from h5prefetch.storage.remote.policy import Policy


def test_no_secret_is_shown_or_kept(start_daemon, server, bucket, tmp_path, caplog):
    id_file(bucket / "a.h5", 2000, 512, chunks=(8, 512), compression="gzip")
    [port], cache = free_ports(1), tmp_path / "cache"
    (tmp_path / "c.toml").write_text(f"[server]\nmetrics = {port}")
    daemon = start_daemon("2MiB", "--cache-dir", cache, "--config", tmp_path / "c.toml")
    web = server.url.replace("//", "//me:hush-password@")
    ways = {
        f"{web}/bucket/a.h5?sig=hush-signature": {"headers": {"X-Api-Key": "hush-header"}},
        "s3://bucket/a.h5": {"endpoint": server.url, "session_token": "hush-token", **KEYS},
    }
    shown = []
    for url, options in ways.items():
        server.meddle = lambda reply: None
        data = Dataset(url, FIELDS, storage_options=options)
        with Loader(data, 32, shuffle=True) as loader:
            assert is_epoch(ids(loader), 2000)
            shown += [data, data.parts, loader, loader.stats(), daemon.status()]
            shown.append(pickle.dumps(loader.state_dict()))
        for status in (403, 404, 500):
            server.meddle = lambda r, n=status: r.refuse(n, f"{r.target} {r.asked}".encode())
            for call in (Dataset, h5prefetch.read):
                with pytest.raises(OSError, match=str(status)) as caught:
                    call(url, "x", storage_options=options | {"retries": 0})
                shown.append((caught.value, caught.value.__cause__))
    with pytest.raises(TypeError) as caught:
        Dataset([*ways, 1], "x")
    metrics = urllib3.request("GET", f"http://127.0.0.1:{port}/metrics")
    shown += [caught.value, metrics.data, daemon.log, caplog.text]
    assert "hush" not in repr(shown)
    assert any("hush-signature" in target for _, target, _, _ in server.log)
    files = [each for each in cache.rglob("*") if each.is_file()]
    assert len(files) > 1
    assert not any(b"hush" in file.read_bytes() for file in files)


def test_a_new_signature_finds_the_old_bytes(daemon, server, bucket):
    id_file(bucket / "a.h5", 10)
    for signature in "ab":
        server.log.clear()
        assert len(Dataset(f"{server.url}/bucket/a.h5?X-Amz-Signature={signature}", "y")[:]) == 10
    assert not server.fetches


def test_cached_rows_go_only_to_a_client_that_opens_every_file(daemon, server, bucket):
    id_file(bucket / "secret.h5", 10)
    with h5py.File(bucket / "public.h5", "w") as file:
        file["y"] = h5py.ExternalLink("secret.h5", "y")

    def guard(reply):
        if "secret" in reply.path and reply.asked["Authorization"] != "Bearer right":
            reply.refuse(401)

    server.meddle = guard
    for url in (f"{server.url}/bucket/{name}.h5" for name in ("secret", "public")):
        owner = Dataset(url, "y", storage_options={"headers": {"Authorization": "Bearer right"}})
        assert owner[3] == 3
        with pytest.raises(PermissionError, match="401"):
            Dataset(url, "y")


def test_a_service_never_lends_its_own_credentials(start_daemon, server, bucket, monkeypatch):
    id_file(bucket / "a.h5", 10)
    own = {"ACCESS_KEY_ID": "lent", "SECRET_ACCESS_KEY": "lent", "SESSION_TOKEN": "lent"}
    start_daemon(env={f"AWS_{name}": value for name, value in own.items()})
    for name, value in (KEYS | {"endpoint_url": server.url}).items():
        monkeypatch.setenv(f"AWS_{name.upper()}", value)
    assert Dataset("s3://bucket/a.h5", "y")[3] == 3
    assert all("Credential=tester/" in headers["Authorization"] for _, _, headers, _ in server.log)
    assert "lent" not in "".join(str(headers) for _, _, headers, _ in server.log)


def test_with_no_credentials_no_store_is_made():
    """Asked of the policy alone, since a store with none would turn to the metadata address."""
    role = {"machine_credentials": "true", "web_identity_token_file": "/a", "role_arn": "b"}
    for policy, options in [(Policy(), {}), (Policy(private=False), role)]:
        for scheme in ("s3", "gs", "az"):
            with pytest.raises(PermissionError, match="no credentials"):
                policy.usable("the file", scheme, options)
    assert Policy().usable("the file", "s3", role) == role
    assert "role_arn" not in Policy(private=False).usable("the file", "s3", role | KEYS)


@pytest.mark.skipif(not shutil.which("openssl"), reason="it needs openssl for a certificate")
def test_a_certificate_is_checked(start_server, server, bucket, tmp_path):
    id_file(bucket / "a.h5", 10)
    key, certificate = tmp_path / "key", tmp_path / "certificate"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    command += " -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE"
    subprocess.run([*command.split(), "-keyout", key, "-out", certificate], check=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    secure = start_server(tls=tls)
    options = {"endpoint": secure.url, "retries": 0, **KEYS}
    trusting = options | {"root_certificate": certificate.read_text()}
    for url in ("s3://bucket/a.h5", f"{secure.url}/bucket/a.h5"):
        with pytest.raises(OSError, match="root_certificate"):
            h5prefetch.read(url, "y", storage_options=options)
        assert h5prefetch.read(url, "y", storage_options=trusting)[3] == 3
    secure.meddle = lambda reply: reply.refuse(302, Location=server.url + reply.path)
    with pytest.raises(OSError, match="not HTTPS"):
        h5prefetch.read(url, "y", storage_options=trusting)
    assert not server.log


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"secret_acess_key": "hush"}, "did you mean 'secret_access_key'"),
        ({"timeout": "hush"}, "seconds"),
        ({"headers": {"A": "hush\r\nB: c"}}, "printable"),
        ({"retries": -1}, "whole number"),
        ("hush", "must be a dict"),
    ],
)
def test_bad_options_are_named_without_their_values(server, options, words):
    with pytest.raises(ValueError, match=words) as caught:
        h5prefetch.read(f"{server.url}/a.h5", "x", storage_options=options)
    assert "hush" not in str(caught.value)


def test_a_token_with_a_line_break_is_named_without_its_value(server):
    options = {"endpoint": server.url, "session_token": "hush\n", **KEYS}
    with pytest.raises(ValueError, match="line break") as caught:
        h5prefetch.read("s3://bucket/a.h5", "x", storage_options=options)
    assert "hush" not in str(caught.value)


def test_a_remote_file_cannot_name_a_local_one(daemon, server, bucket, tmp_path):
    local = id_file(tmp_path / "local.h5", 10)
    with h5py.File(bucket / "a.h5", "w") as file:
        file["link"] = h5py.ExternalLink(str(local), "y")
        file.create_dataset("raw", (8,), "u1", external=[(str(local), 0, 8)])
    for name in ("link", "raw"):
        with pytest.raises(FileNotFoundError, match="beside"):
            Dataset(f"{server.url}/bucket/a.h5", name)


@pytest.fixture(scope="module")
def _guarded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("guarded")
    for name in ("in", "in-law", "out"):
        (folder / name).mkdir()
        id_file(folder / name / "a.h5", 10)
    with h5py.File(folder / "in/link.h5", "w") as file:
        file["y"] = h5py.ExternalLink("../out/a.h5", "y")
    with contextlib.closing(WebServer(folder)) as server:
        roots = json.dumps([f"{server.url}/in", "s3://out"])
        (folder / "c.toml").write_text(f"[server]\nallow_groups = [0]\nroots = {roots}")
        with contextlib.closing(Daemon("64MiB", "--config", folder / "c.toml")) as daemon:
            yield server, daemon


@pytest.fixture
def guarded(_guarded, monkeypatch):
    """A server, whose folder `in` is a root of the daemon in use. No request may leave that."""
    server, daemon = _guarded
    server.meddle = lambda reply: None
    monkeypatch.setenv("H5PREFETCH_SOCKET", daemon.socket)
    yield server
    assert all(target.startswith("/in/") for _, target, _, _ in server.log)


def test_only_urls_under_the_roots_are_fetched(guarded, server):
    assert Dataset(f"{guarded.url}/in/a.h5", "y")[3] == 3
    paths = ["out/a.h5", "in-law/a.h5", "in/../out/a.h5", "in/%2e%2e/out/a.h5", "in/link.h5"]
    others = [f"{server.url}/in/a.h5", f"{guarded.url}@{server.url[7:]}/in/a.h5"]
    for file in [*(f"{guarded.url}/{path}" for path in paths), *others, guarded.folder / "in/a.h5"]:
        with pytest.raises(PermissionError, match="roots"):
            Dataset(file, "y")
    assert not server.log


def test_a_listed_bucket_is_not_one_of_that_name_elsewhere(guarded):
    with pytest.raises(PermissionError, match="roots"):
        Dataset("s3://out/a.h5", "y", storage_options={"endpoint": guarded.url, **KEYS})


@pytest.mark.parametrize("method", ["HEAD", "GET"])
def test_no_redirect_leaves_the_roots(guarded, server, method):
    id_file(guarded.folder / f"in/{method}.h5", 10)
    away = f"{server.url}/in/a.h5"
    guarded.meddle = lambda reply: reply.method == method and reply.refuse(307, Location=away)
    for url in (f"{guarded.url}/in/{method}.h5", f"s3://in/{method}.h5"):
        with pytest.raises(PermissionError, match=r"redirects.*roots"):
            Dataset(url, "y", storage_options={"endpoint": guarded.url, **KEYS})
    assert not server.log


def test_no_proxy_or_header_turns_a_root_elsewhere(guarded, server):
    for options in ({"proxy_url": server.url}, {"headers": {"host": server.url[7:]}}):
        with pytest.raises(PermissionError, match="does not take"):
            Dataset(f"{guarded.url}/in/a.h5", "y", storage_options=options)
    assert not server.log


def test_a_root_holds_no_secret():
    with pytest.raises(ConfigError, match="no login") as caught:
        settings.check("roots", ["https://me:hush@127.0.0.1/data"], "the file")
    assert "hush" not in str(caught.value)
