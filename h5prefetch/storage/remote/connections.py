"""Turns names into objects, with one client's `StorageOptions` and within a `Policy`."""

import os
import re
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import quote, urlsplit

from h5prefetch.errors import AccessError, UsageError
from h5prefetch.model.urls import StorageOptions
from h5prefetch.storage.remote import credentials
from h5prefetch.storage.remote.objects import RemoteObject, Version, require_extra
from h5prefetch.storage.remote.options import KEYS, Options, is_on
from h5prefetch.storage.remote.policy import Policy

if TYPE_CHECKING:
    from h5prefetch.storage.remote.cloud import Bucket
    from h5prefetch.storage.remote.session import WebSession

T = TypeVar("T")

# For each way of signing: the parameter that shows it, and those that belong to the signature.
_SIGNATURES = {
    "x-amz-signature": "x-amz-.*",
    "x-goog-signature": "x-goog-.*",
    "signature": "signature|expires|policy|key-pair-id|awsaccesskeyid|googleaccessid|x-amz-.*",
    "sig": "sig|s[vsrtepi]|srt|sip|spr|sdd|sk[a-z]+",
}


class Connections:
    """Safe to call from many threads. It imports the extra's packages only as they are needed."""

    def __init__(self, options: StorageOptions, policy: Policy) -> None:
        require_extra()
        self.storage, self._policy = options, policy
        self._urls = dict(options.urls)
        self._lock, self._closed = threading.RLock(), threading.Event()
        self._buckets: dict[tuple[str, str], Bucket] = {}
        self._sessions: dict[str, WebSession] = {}

    def options(self, name: bytes) -> Options:
        return credentials.of_scheme(self.storage.values, name.partition(b":")[0].decode())

    def inherit(self, name: bytes, origin: bytes) -> bytes:
        """The name for a file that another names. It gets the other's login and query."""
        if origin in self._urls:
            # Where only their queries tell two origins apart, so they do the files that each names.
            name = name.partition(b"#")[0] + b"".join(origin.partition(b"#")[1:])
            whole, own = urlsplit(self._urls[origin]), urlsplit(name)
            self._urls.setdefault(name, whole._replace(path=own.path).geturl())
        return name

    def object(self, name: bytes) -> RemoteObject:
        try:
            text, url = name.decode(), self._urls.get(name, name).decode()
            return self._web_object(text, url) if text.startswith("http") else self._in_bucket(text)
        except UsageError:
            raise
        except ValueError:
            raise UsageError(f"{os.fsdecode(name)!r} is not a well-formed URL") from None

    def bucket(self, name: str) -> "tuple[Bucket, str]":
        """The bucket of a name, and the rest of it."""
        scheme, _, rest = name.partition("://")
        bucket, _, key = rest.partition("/")
        with self._lock:
            if (scheme, bucket) not in self._buckets:
                self._buckets[scheme, bucket] = self._new_bucket(name, scheme, bucket)
            return self._buckets[scheme, bucket], key

    def renew(self, refused: StorageOptions) -> StorageOptions:
        with self._lock:
            if self.storage is refused and (new := credentials.renewed(refused)) != refused:
                self.storage, self._buckets = new, {}
            return self.storage

    def close(self) -> None:
        self._closed.set()
        with self._lock:
            self._buckets.clear()
            for session in self._sessions.values():
                session.close()

    def _new_bucket(self, name: str, scheme: str, bucket: str) -> "Bucket":
        from h5prefetch.storage.remote.cloud import Bucket, is_forked

        options = self._policy.usable(name, scheme, self.options(name.encode()))
        if not (self._policy.roots or is_forked() or _could_stray(options, scheme)):
            return Bucket(scheme, bucket, options, self._closed)
        from h5prefetch.storage.remote.web_bucket import WebBucket

        return WebBucket(scheme, bucket, options, self._closed, self._session(name))

    def _session(self, name: str) -> "WebSession":
        from h5prefetch.storage.remote.session import WebSession

        scheme = name.partition(":")[0]
        with self._lock:
            if scheme not in self._sessions:
                options = self._policy.usable(name, scheme, self.options(name.encode()))
                self._sessions[scheme] = WebSession(options, self._policy, self._closed)
            return self._sessions[scheme]

    def _web_object(self, name: str, url: str) -> RemoteObject:
        from h5prefetch.storage.remote.web import WebObject

        parts = urlsplit(url)
        plain = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
        if plain != name.partition("#")[0]:
            raise ValueError("a client may not call one URL by another's name")
        if not self._policy.admits(plain):
            raise self._policy.outside(f"{name} is")
        return WebObject.at(self._session(name), name, f"{plain}?{_unsigned(parts.query)}", url)

    def _in_bucket(self, name: str) -> RemoteObject:
        bucket, key = self.bucket(name)
        if not key or key.endswith("/"):
            raise UsageError(
                f"{name} is a folder; name a file, or a glob such as {bucket.name}/{key}*.h5"
            )
        found = bucket.object(key)
        # A bucket's name says nothing of where it is once the client picks the endpoint, and on
        # Azure the account.
        usual = "endpoint" not in self.options(name.encode()) and not name.startswith("az:")
        listed = usual and self._policy.admits(f"{bucket.name}/{quote(key)}")
        if not (listed or self._policy.admits(found.address)):
            raise self._policy.outside(f"{name}, at {found.address}, is")
        return found


class Renewing:
    """A `RemoteObject` for a process that reads for itself, and so can look its keys up again.

    A daemon's client does that by opening its window anew.
    """

    def __init__(self, connections: Connections, name: bytes) -> None:
        self._connections, self._name = connections, name
        self._made = connections.storage, connections.object(name)
        self.address = self._made[1].address

    def look(self) -> Version:
        return self._ask(lambda found: found.look())

    def fetch(self, version: Version, start: int, stop: int) -> Any:
        return self._ask(lambda found: found.fetch(version, start, stop))

    def _ask(self, question: Callable[[RemoteObject], T]) -> T:
        storage, found = self._made
        try:
            return question(found)
        except AccessError:
            if (new := self._connections.renew(storage)) == storage:
                raise
        self._made = new, self._connections.object(self._name)
        return question(self._made[1])


def _could_stray(options: Options, scheme: str) -> bool:
    """Whether obstore would pass a secret on at a redirect, and we can do without it.

    A provider's own endpoint redirects only to its other hosts.
    """
    has_secret = "session_token" in options or "headers" in options
    can_sign = options.keys() & KEYS[scheme] or is_on(options, "skip_signature")
    return bool("endpoint" in options and has_secret and can_sign)


def _unsigned(query: str) -> str:
    """The parameters that may choose the object, so that a new signature finds the old bytes."""
    pairs = [(each.partition("=")[0].lower(), each) for each in query.split("&")]
    signature = next((_SIGNATURES[name] for name, _ in pairs if name in _SIGNATURES), "")
    return "&".join(each for name, each in pairs if not re.fullmatch(signature, name))
