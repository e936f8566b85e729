"""Objects in S3, Google Cloud Storage and Azure Blob Storage, through obstore.

No message quotes obstore's own, since those repeat URLs and what the server said of a credential.
"""

import contextlib
import os
import re
from collections.abc import Iterator
from datetime import timedelta
from typing import Any
from urllib.parse import quote, unquote, urlsplit

import obstore
from obstore import exceptions, store

from h5prefetch.errors import Error, MissingFileError, RemoteError, UsageError
from h5prefetch.storage.remote import objects
from h5prefetch.storage.remote.objects import Version
from h5prefetch.storage.remote.options import INDIRECT, KEYS, PLACE, Options, is_on

_STORES: dict[str, Any] = {"s3": store.S3Store, "gs": store.GCSStore, "az": store.AzureStore}
_CLIENT = ("proxy_url", "root_certificate", "allow_invalid_certificates")
_AS_STORED = ("identity", "aws-chunked", "")
"""The second is left over from some uploads, and says nothing of the reply."""
_SIGNED_FOR = timedelta(minutes=15)
_WORD = re.compile(r"\w[\w.-]*", re.ASCII)


_IMPORTED_BY = os.getpid()


def is_forked() -> bool:
    """A child lacks the threads that obstore fetches on, and would hang. It can still sign."""
    return os.getpid() != _IMPORTED_BY


class Bucket:
    """A bucket or container, with one client's options. They have passed a `Policy`."""

    def __init__(self, scheme: str, name: str, options: Options) -> None:
        self._scheme, self._options = scheme, options
        self.name = f"{scheme}://{name}"
        self.address = _address(scheme, name, options)
        """The URL under which its objects are."""
        allowed = PLACE[scheme] | KEYS[scheme] | INDIRECT[scheme] | {"skip_signature"}
        config = {key: value for key, value in options.items() if key in allowed}
        if scheme == "gs" and "endpoint" in config:
            config["base_url"] = config.pop("endpoint")
        try:
            self.store = _STORES[scheme](name, config=config, **_transport(options, self.address))
        except (exceptions.BaseError, ValueError, OSError):
            raise UsageError(
                f"the options for {self.name} are malformed or at odds; check "
                f"{', '.join(sorted(options))} in storage_options and in the store's variables"
            ) from None

    def keys(self, folder: str, *, deep: bool) -> list[str]:
        """Of the objects in a folder, or with `deep` anywhere under it."""
        with translated(f"{self.name}/{folder}"):
            if deep:
                found = obstore.list(self.store, folder or None).collect()
            else:
                found = obstore.list_with_delimiter(self.store, folder or None)["objects"]
        return [each["path"] for each in found]

    def url(self, key: str, method: str) -> str:
        """With `headers`, it lets any HTTP client make the request."""
        options, plain = self._options, f"{self.address}/{quote(key)}"
        if is_on(options, "skip_signature") or self.headers():
            return plain
        if "sas_key" in options:
            return f"{plain}?{options['sas_key'].lstrip('?')}"
        with translated(f"{self.name}/{key}"):
            signed: str = obstore.sign(
                self.store, "GET" if method == "GET" else "HEAD", key, _SIGNED_FOR
            )
        if unquote(signed.partition("?")[0]) != unquote(plain):
            raise UsageError(f"the credentials for {self.name} name another endpoint; give that")
        return signed

    def headers(self) -> dict[str, str]:
        token = self._options.get("bearer_token") or self._options.get("token")
        return {"Authorization": f"Bearer {token}", "X-Ms-Version": "2023-11-03"} if token else {}


class CloudObject:
    """A `RemoteObject`."""

    def __init__(self, bucket: Bucket, key: str) -> None:
        self.address = f"{bucket.address}/{quote(key)}"
        self._store, self._key, self._name = bucket.store, key, f"{bucket.name}/{key}"

    def look(self) -> Version:
        with translated(self._name):
            return _version(obstore.head(self._store, self._key))

    def fetch(self, version: Version, start: int, stop: int) -> Any:
        conditions: Any = {"range": (start, stop)}
        if version.is_strong:
            conditions["if_match"] = version.etag
        try:
            with translated(self._name):
                reply = obstore.get(self._store, self._key, options=conditions)
                # Not every store heeds the condition.
                if _version(reply.meta) != version:
                    raise objects.replaced(self._name)
                if reply.attributes.get("Content-Encoding", "identity") not in _AS_STORED:
                    raise RemoteError(
                        f"cannot read parts of {self._name}: it is stored with a Content-Encoding. "
                        "Upload it again without one"
                    )
                data = reply.bytes()
        except MissingFileError:
            raise objects.replaced(self._name) from None
        if len(data) != stop - start:
            raise objects.unreachable(self._name, "its server ignores or alters Range requests")
        return data


@contextlib.contextmanager
def translated(name: str) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except (exceptions.BaseError, OSError, ValueError) as error:
        raise _translation(name, error) from None


def _translation(name: str, error: Exception) -> Error:
    text = str(error)
    if isinstance(error, exceptions.InvalidPathError) or type(error) is ValueError:
        return UsageError(f"{name} has an empty, '.' or '..' part, or a control character")
    if status := re.search(r"status code: (\d{3})", text):
        code = int(status[1])
        return objects.replaced(name) if code == 416 else objects.refusal(name, code, text)
    if "redirect without LOCATION" in text:
        return objects.refusal(name, 301)
    if re.search("non-partial response|UnexpectedRange|Content-Range|Requested .*, got", text):
        return objects.unreachable(name, "its server ignores or alters Range requests")
    if "InvalidCertificate" in text:
        return objects.unreachable(name, objects.UNTRUSTED)
    if re.search("timed out|Timeout|TimedOut", text):
        return objects.unreachable(name, "the server kept timing out")
    return objects.unreachable(name, "no connection could be made, or it kept being cut")


def _version(meta: Any) -> Version:
    return Version.of(meta["size"], meta["e_tag"], meta["last_modified"].isoformat())


def _address(scheme: str, bucket: str, options: Options) -> str:
    region, account = options.get("region", "us-east-1"), options.get("account_name", "")
    if scheme == "az" and not account:
        raise UsageError(f"az://{bucket} needs 'account_name' in storage_options")
    # They become part of a host's name.
    if not all(map(_WORD.fullmatch, (bucket, region, account or "none"))):
        raise UsageError("a bucket, region or account name has characters that none may have")
    endpoint = options.get("endpoint", "").rstrip("/")
    if endpoint and not (
        re.fullmatch(r"https?://[^@?#\s]+", endpoint) and urlsplit(endpoint).netloc
    ):
        raise UsageError("an endpoint is http:// or https:// and a host, with no login or query")
    if is_on(options, "virtual_hosted_style_request"):
        return endpoint or f"https://{bucket}.s3.{region}.amazonaws.com"
    usual = {
        "s3": f"https://s3.{region}.amazonaws.com",
        "gs": "https://storage.googleapis.com",
        "az": f"https://{account}.blob.core.windows.net",
    }
    return f"{endpoint or usual[scheme]}/{bucket}"


def _transport(options: Options, address: str) -> dict[str, Any]:
    silence, retries = timedelta(seconds=objects.timeout(options)), objects.retries(options)
    client: dict[str, Any] = {key: options[key] for key in _CLIENT if key in options}
    client |= {"connect_timeout": silence, "read_timeout": silence}
    client |= {"timeout": objects.TIMEOUTS_A_REQUEST * silence}
    client |= {
        "allow_http": address.startswith("http:"),
        "default_headers": objects.headers(options),
    }
    backoff = {
        "init_backoff": timedelta(seconds=objects.FIRST_PAUSE_SECONDS),
        "max_backoff": timedelta(seconds=objects.LONGEST_PAUSE_SECONDS),
        "base": 2,
    }
    patience = max(silence, timedelta(seconds=objects.LONGEST_PAUSE_SECONDS)) * (retries / 3)
    retry = {"max_retries": retries, "retry_timeout": patience, "backoff": backoff}
    return {"client_options": client, "retry_config": retry}
