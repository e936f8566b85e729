"""Credentials come whole from one source, go only to their own store, and are renewed."""

import base64
import itertools
import json
import os
import subprocess

import pytest
from daemons import id_file
from processes import FIELDS, ids, is_epoch
from web import KEYS

import h5prefetch
from h5prefetch import Dataset, Loader
from h5prefetch.storage.remote.names import conceal

ROWS = 1500


@pytest.fixture(autouse=True)
def elsewhere(start_server, monkeypatch):
    """It stands for every other host, so that a faulty search never leaves this machine."""
    server = start_server()
    for name in ("HTTP_PROXY", "HTTPS_PROXY", "AWS_METADATA_ENDPOINT", "AZURE_MSI_ENDPOINT"):
        monkeypatch.setenv(name, server.url)
    for name in ("GCE_METADATA_HOST", "GCE_METADATA_IP"):
        monkeypatch.setenv(name, server.url.removeprefix("http://"))
    yield server
    assert not server.log


@pytest.fixture(autouse=True)
def _file(bucket):
    id_file(bucket / "a.h5", ROWS, 1024, chunks=(4, 1024))


@pytest.fixture
def aws(tmp_path):
    (tmp_path / ".aws").mkdir()
    return lambda name, text: (tmp_path / ".aws" / name).write_text(text)


def keys(key):
    return f"aws_access_key_id = {key}\naws_secret_access_key = hush\n"


def read(scheme, options, name="y"):
    [_], found = conceal([f"{scheme}://bucket/a.h5".encode()], options)
    assert [url[:17] for _, key, url in found.values if key == "endpoint"] == ["http://127.0.0.1:"]
    values = h5prefetch.read(f"{scheme}://bucket/a.h5", name, storage_options=options)
    assert values.reshape(ROWS, -1)[:, -1].tolist() == [*range(ROWS)]


def heard(server):
    return "".join(f"{target} {headers}" for _, target, headers, _ in server.log)


VARIABLES = [
    *("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "GOOGLE_BEARER_TOKEN"),
    *("GOOGLE_SERVICE_ACCOUNT", "GOOGLE_APPLICATION_CREDENTIALS", "AZURE_STORAGE_TOKEN"),
]


@pytest.mark.parametrize(
    ("scheme", "given", "shown"),
    [
        ("s3", KEYS, "Credential=tester/"),
        ("s3", {"profile": "lab"}, "Credential=chosen/"),
        ("s3", {"anon": True}, None),
        ("gs", {"token": "mine"}, "Bearer mine"),
        ("gs", {"token": "anon"}, None),
        (
            "gs",
            {"key": "a", "secret": "b", "token": "stray", "bearer_token": "mine"},
            "Bearer mine",
        ),
        ("az", {"account_key": base64.b64encode(b"mine").decode()}, "SharedKey lab:"),
        ("az", {"sas_token": "sig=mine"}, "sig=mine"),
    ],
)
def test_given_credentials_shut_out_all_others(
    server, elsewhere, aws, tmp_path, monkeypatch, scheme, given, shown
):
    for name in VARIABLES:
        monkeypatch.setenv(name, "stray")
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", elsewhere.url)
    aws(
        "credentials", f"[default]\n{keys('stray')}aws_session_token=stray\n[lab]\n{keys('chosen')}"
    )
    (gcloud := tmp_path / ".config/gcloud").mkdir(parents=True)
    (gcloud / "application_default_credentials.json").write_text('{"type": "external_account"}')
    read(scheme, {"endpoint": server.url, "account_name": "lab", **given})
    assert "stray" not in heard(server)
    assert shown in heard(server) if shown else "authorization" not in heard(server).lower()
    assert subprocess.check_output(["printenv", *VARIABLES]).split() == [b"stray"] * len(VARIABLES)


def test_a_glob_sends_no_token_of_the_environment(daemon, server, monkeypatch):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "stray")
    assert (
        Dataset("s3://bucket/*.h5", "y", storage_options={"endpoint": server.url, **KEYS})[3] == 3
    )
    assert "stray" not in heard(server)


def test_halves_from_two_sources_are_not_joined(server, aws, monkeypatch):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "stray")
    aws("config", f"[default]\n{keys('stray')}aws_session_token = stray")
    aws("credentials", f"[default]\n{keys('usual')}")
    read("s3", {"endpoint": server.url})
    assert "Credential=usual/" in heard(server)
    assert "stray" not in heard(server)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "stray")
    with pytest.raises(PermissionError, match="no credentials"):
        read("s3", {"endpoint": server.url, "key": "half"})


@pytest.mark.parametrize(
    "text",
    [
        "[profile lab]\nendpoint_url = {here}",
        "[profile lab]\nendpoint_url = {there}\nservices = own\n"
        "[services own]\nsts =\n  endpoint_url = {there}\ns3 =\n  endpoint_url = {here}",
        '[profile "lab"]\ns3 =\n  endpoint_url = {here}',
    ],
)
def test_a_profiles_endpoint_is_found(server, elsewhere, aws, monkeypatch, text):
    text = f"[default]\nendpoint_url = {{there}}\n{text}"
    aws("config", text.format(here=server.url, there=elsewhere.url))
    aws("credentials", f"[lab]\n{keys('chosen')}")
    read("s3", {"profile": "lab"})
    monkeypatch.setenv("AWS_PROFILE", "lab")
    read("s3", KEYS)


def test_a_profile_that_is_not_there_is_named(server, aws, monkeypatch):
    aws("config", f"[default]\n{keys('usual')}[profile lab]\n{keys('chosen')}services = own")
    with pytest.raises(ValueError, match=r"no section \[services own\]"):
        read("s3", {"endpoint": server.url, "profile": "lab"})
    with pytest.raises(ValueError, match=r"no profile 'lba', only.*'lab'"):
        read("s3", {"endpoint": server.url, "profile": "lba"})
    monkeypatch.setenv("AWS_PROFILE", "lba")
    with pytest.raises(ValueError, match="no profile 'lba'"):
        read("s3", {"endpoint": server.url, **KEYS})


def test_no_word_or_path_of_gcsfs_is_sent_as_a_token(server, tmp_path):
    for token in ("browser", "gone.json", tmp_path / "gone", {"refresh_token": "hush"}):
        with pytest.raises(ValueError, match=r"gcloud auth|missing|no service account"):
            read("gs", {"endpoint": server.url, "token": token})
    with pytest.raises(PermissionError, match="no credentials"):
        read("gs", {"endpoint": server.url, "token": "google_default"})
    assert not server.log


def test_the_machines_role_is_asked_for_where_the_variables_say(server, start_server, monkeypatch):
    role = {"AccessKeyId": "role", "SecretAccessKey": "hush", "Token": "t"}
    role = json.dumps(role | {"Expiration": "2100-01-01T00:00:00Z"}).encode()
    metadata = start_server()
    metadata.meddle = lambda reply: reply.refuse(200, role if reply.path[-2:] == "/r" else b"r")
    monkeypatch.setenv("AWS_METADATA_ENDPOINT", metadata.url)
    options = {"endpoint": server.url, "machine_credentials": True}
    assert ("s3", "metadata_endpoint", metadata.url) in conceal([b"s3://b/a"], options)[1].values
    read("s3", options)
    assert "Credential=role/" in heard(server)


@pytest.fixture(params=["file", "variables", "process"])
def rotate(request, server, aws, tmp_path, monkeypatch):
    """Lets the keys expire, as S3 does. Unless told not to, it leaves new ones where they were."""
    numbers, valid = itertools.count(), []

    def rotate(renew=True):
        key = f"key{next(numbers)}"
        if renew and request.param == "file":
            aws("new", f"[default]\n{keys(key)}")
            os.replace(tmp_path / ".aws/new", tmp_path / ".aws/credentials")
        elif renew and request.param == "variables":
            monkeypatch.setenv("AWS_ACCESS_KEY_ID", key)
            monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hush")
        elif renew:
            aws("keys", json.dumps({"Version": 1, "AccessKeyId": key, "SecretAccessKey": "hush"}))
            aws("config", f"[default]\ncredential_process = cat {tmp_path}/.aws/keys")
        valid[:] = [key]

    def check(reply):
        if f"Credential={valid[0]}/" not in reply.asked["Authorization"]:
            reply.refuse(400, b"<Error><Code>ExpiredToken</Code></Error>")

    rotate()
    server.meddle = check
    return rotate


def test_keys_that_expire_are_looked_up_again(tight_daemon, server, rotate):
    options = {"endpoint": server.url}
    data = Dataset("s3://bucket/a.h5", FIELDS, socket=tight_daemon.socket, storage_options=options)
    rotate()
    with Loader(data, 8) as loader:
        batches = iter(loader)
        seen = next(batches)["x"][:, -1].tolist()
        rotate()
        assert seen + [x for each in batches for x in each["x"][:, -1].tolist()] == [*range(ROWS)]
        rotate()
        assert is_epoch(ids(loader), ROWS)
        for number in (5, 1400):
            rotate()
            assert data[number]["y"] == number
        rotate(renew=False)
        with pytest.raises(PermissionError, match=r"ExpiredToken.*expired"):
            ids(loader)


def test_a_read_outlives_its_keys(server, rotate):
    check, count = server.meddle, itertools.count()
    server.meddle = lambda reply: (next(count) == 3 and rotate(), check(reply))
    read("s3", {"endpoint": server.url}, "x")
    assert "Credential=key1/" in heard(server)


def test_keys_for_another_endpoint_are_no_renewal(daemon, server, elsewhere, aws):
    aws("config", f"[default]\n{keys('usual')}endpoint_url = {server.url}")
    read("s3", {})
    data = Dataset("s3://bucket/a.h5", FIELDS)
    aws("config", f"[default]\n{keys('stray')}endpoint_url = {elsewhere.url}")
    server.meddle = lambda reply: reply.refuse(400)
    with pytest.raises(PermissionError, match=r"400.*expired"):
        ids(Loader(data, 8))
    assert "stray" not in heard(server)
