"""Objects in S3, Google Cloud Storage and Azure Blob Storage, through obstore.

No message quotes obstore's own, since those repeat URLs and what the server said of a credential.
"""

import contextlib
import functools
import operator
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, TypeVar
from urllib.parse import quote, urlsplit

from h5prefetch.errors import AccessError, Error, MissingFileError, RemoteError, UsageError
from h5prefetch.storage.remote import objects
from h5prefetch.storage.remote.objects import PassingError, RemoteObject, Version
from h5prefetch.storage.remote.options import INDIRECT, KEYS, PLACE, Options, is_on
from h5prefetch.storage.remote.policy import VARIABLES

_USED_BY_OTHERS = "obstore" in sys.modules

import obstore  # noqa: E402
from obstore import exceptions, store  # noqa: E402

T = TypeVar("T")

_STORES: dict[str, Any] = {"s3": store.S3Store, "gs": store.GCSStore, "az": store.AzureStore}
_CLIENT = ("proxy_url", "root_certificate", "allow_invalid_certificates")
_AS_STORED = ("identity", "aws-chunked", "")
"""The second is left over from some uploads, and says nothing of the reply."""
_WORD = re.compile(r"\w[\w.-]*", re.ASCII)
_PF_FORKNOEXEC = 0x40


def _began_as_a_fork() -> bool:
    with open("/proc/self/stat", "rb") as file:
        return bool(int(file.read().rpartition(b")")[2].split()[6]) & _PF_FORKNOEXEC)


_FETCHES_IN = None if _USED_BY_OTHERS and _began_as_a_fork() else os.getpid()


def is_forked() -> bool:
    """A child lacks the threads that obstore fetches on, and would hang. It can still sign."""
    return os.getpid() != _FETCHES_IN


class Bucket:
    """A bucket or container, with one client's options. They have passed a `Policy`."""

    def __init__(self, scheme: str, name: str, options: Options, closed: threading.Event) -> None:
        self._scheme, self._options, self._closed = scheme, options, closed
        self.name = f"{scheme}://{name}"
        self.address = _address(scheme, name, options)
        """The URL under which its objects are."""
        allowed = PLACE[scheme] | KEYS[scheme] | INDIRECT[scheme] | {"skip_signature"}
        config = {key: value for key, value in options.items() if key in allowed}
        if scheme == "gs" and "endpoint" in config:
            config["base_url"] = config.pop("endpoint")
        if scheme == "gs" and is_on(options, "skip_signature"):
            config["bearer_token"] = "unsent"  # Or obstore reads gcloud's file, and may fail on it.
        transport = _transport(options, self.address)
        try:
            make = functools.partial(_STORES[scheme], name, config=config, **transport)
            self.store = _without_variables(make)
        except (exceptions.BaseError, ValueError, OSError):
            raise UsageError(
                f"the options for {self.name} are malformed or at odds; check "
                f"{', '.join(sorted(options))} in storage_options and in the store's variables"
            ) from None

    def ask(self, key: str, attempt: Callable[[], T]) -> T:
        name = f"{self.name}/{key}"
        return objects.persist(name, translated(name)(attempt), self._options, self._closed)

    def object(self, key: str) -> RemoteObject:
        return CloudObject(self, key)

    def has(self, key: str) -> bool:
        with contextlib.suppress(MissingFileError):
            return bool(self.object(key).look())
        return False

    def children(self, folder: str, *, folders: bool) -> list[str]:
        """The names of the folders in one, or else of its objects. It is "", or ends in a slash."""
        keys = self._list(folder, deep=False)[not folders]
        return [key.removeprefix(folder) for key in keys if key.startswith(folder)]

    def tree(self, folder: str) -> list[str]:
        """The names of all objects under a folder, but for those that only mark folders."""
        keys = set(self._list(folder, deep=True)[1])
        keys -= {key[: slash.start()] for key in keys for slash in re.finditer("/", key)}
        return [key.removeprefix(folder) for key in keys if key.startswith(folder)]

    def _list(self, folder: str, deep: bool) -> tuple[list[str], list[str]]:
        """The keys of folders and of objects, with no slash at the end."""
        if deep:
            every = self.ask(folder, lambda: obstore.list(self.store, folder or None).collect())
            return [], [each["path"] for each in every]
        found = self.ask(folder, lambda: obstore.list_with_delimiter(self.store, folder or None))
        return list(found["common_prefixes"]), [each["path"] for each in found["objects"]]


class CloudObject:
    """A `RemoteObject`."""

    def __init__(self, bucket: Bucket, key: str) -> None:
        self.address = f"{bucket.address}/{quote(key)}"
        self._bucket, self._key, self._name = bucket, key, f"{bucket.name}/{key}"

    def look(self) -> Version:
        return self._bucket.ask(self._key, self._look)

    def fetch(self, version: Version, start: int, stop: int) -> Any:
        try:
            return self._bucket.ask(self._key, lambda: self._fetch(version, start, stop))
        except MissingFileError:
            raise objects.replaced(self._name) from None

    def _look(self) -> Version:
        """Only a GET's refusal says why, and some servers keep the ETag for it too."""
        with contextlib.suppress(AccessError), translated(self._name):
            version = _version(obstore.head(self._bucket.store, self._key))
            if version.is_strong or not version.size:
                return version
        return _version(obstore.get(self._bucket.store, self._key, options={"range": (0, 1)}).meta)

    def _fetch(self, version: Version, start: int, stop: int) -> Any:
        conditions: Any = {"range": (start, stop)}
        if version.is_strong:
            conditions["if_match"] = version.etag
        reply = obstore.get(self._bucket.store, self._key, options=conditions)
        # Not every store heeds the condition.
        if not version.agrees(_version(reply.meta)):
            raise objects.replaced(self._name)
        if reply.attributes.get("Content-Encoding", "identity") not in _AS_STORED:
            raise RemoteError(
                f"cannot read parts of {self._name}: it is stored with a Content-Encoding. "
                "Upload it again without one"
            )
        if len(data := reply.bytes()) != stop - start:
            raise objects.without_ranges(self._name)
        return data


def _without_variables(make: Callable[[], T]) -> T:
    """obstore adds the store's variables to what it is given, tokens and endpoints included.

    So they leave C's environment for that one call. No Python code runs between the steps, and so
    no other thread forks without them.
    """
    hidden = {name: value for name, value in os.environ.copy().items() if VARIABLES.match(name)}
    hide = [functools.partial(os.unsetenv, name) for name in hidden]
    show = [functools.partial(os.putenv, *pair) for pair in hidden.items()]
    steps: list[Any] = [*hide, make, *show]
    try:
        results: list[T] = list(map(operator.call, steps))
    except BaseException:
        list(map(operator.call, show))
        raise
    return results[len(hide)]


@contextlib.contextmanager
def translated(name: str) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except (exceptions.BaseError, OSError, ValueError) as error:
        raise _translation(name, error) from None


def _translation(name: str, error: Exception) -> Exception:
    text = str(error)
    if isinstance(error, exceptions.InvalidPathError) or type(error) is ValueError:
        return objects.malformed(name)
    if status := re.search(r"status code: (\d{3})", text):
        return objects.refusal(name, int(status[1]), text)
    if "redirect without LOCATION" in text:
        return objects.refusal(name, 301)
    if re.search("non-partial response|UnexpectedRange|Content-Range|Requested .*, got", text):
        return objects.without_ranges(name)
    if "InvalidCertificate" in text:
        return objects.untrusted(name)
    if re.search("timed out|TimedOut", text):
        return objects.timed_out()
    return PassingError("no connection could be made, or it kept being cut")


def _version(meta: Any) -> Version:
    modified = meta["last_modified"]  # obstore gives 1970 where the server gives none.
    return Version(meta["size"], meta["e_tag"] or "", str(modified) if modified.timestamp() else "")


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
    silence = timedelta(seconds=objects.timeout(options))
    client: dict[str, Any] = {key: options[key] for key in _CLIENT if key in options}
    client |= {"connect_timeout": silence, "read_timeout": silence}
    client |= {"timeout": objects.TIMEOUTS_A_REQUEST * silence}
    client |= {
        "allow_http": address.startswith("http:"),
        "default_headers": objects.headers(options),
    }
    # Its own pauses are random, and all of them together are often over in two seconds.
    return {"client_options": client, "retry_config": {"max_retries": 0}}
