"""What every kind of store offers for one object, how it is retried, and the words for faults."""

import importlib.util
import itertools
import json
import random
import re
import threading
from collections.abc import Callable
from http import HTTPStatus
from typing import Any, NamedTuple, Protocol, TypeVar

from h5prefetch.errors import (
    AccessError,
    ChangedError,
    Error,
    MissingFileError,
    MissingPackageError,
    RemoteError,
    UsageError,
)
from h5prefetch.storage.remote.options import Options, is_on

T = TypeVar("T")

MOST_REQUESTS = 64
"""For each client. Stores serve one connection slowly, and many at once as fast."""
TIMEOUTS_A_REQUEST = 30
"""`timeout` is for silence. A whole request may take so many times as long."""
PASSING = {408, 429, 500, 502, 503, 504}
_TIMEOUT_SECONDS, _RETRIES = 10.0, 8
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.1, 5.0
_JITTER = random.SystemRandom()
"""The global generator is the user's."""


class Version(NamedTuple):
    """One state of an object, as one reply tells it. What the reply leaves out is empty."""

    size: int
    etag: str
    modified: str

    @property
    def is_strong(self) -> bool:
        return bool(self.etag) and not self.etag.startswith("W/")

    @property
    def identity(self) -> "Version":
        """Without the time where the ETag is enough, since mirrors differ in it."""
        return self._replace(modified="") if self.is_strong else self

    def agrees(self, other: "Version") -> bool:
        """By what both tell, since a HEAD and a GET, or two mirrors, need not tell the same."""
        if self.is_strong and other.is_strong:
            return self.identity == other.identity
        etags = self.etag.removeprefix("W/"), other.etag.removeprefix("W/")
        same = [a == b for a, b in (etags, (self.modified, other.modified)) if a and b]
        return self.size == other.size and (all(same) if same else self == other)


class RemoteObject(Protocol):
    """Blocking, and safe to call from many threads. Faults that may pass are retried."""

    address: str
    """All that decides which object it is: the real host too, but no signature."""

    def look(self) -> Version:
        """Also proves that the credentials may read it."""

    def fetch(self, version: Version, start: int, stop: int) -> Any:
        """Exactly these bytes of exactly that version, as a buffer."""


class PassingError(Exception):
    """A fault after which another try may succeed. It uses up so many of the `tries`."""

    def __init__(self, cause: str, tries: int = 1) -> None:
        self.cause, self.tries = cause, tries


def persist(name: str, attempt: Callable[[], T], options: Options, closed: threading.Event) -> T:
    left = int(options.get("retries", _RETRIES))
    for number in itertools.count():
        try:
            return attempt()
        except PassingError as error:
            cause, left = error.cause, left - error.tries
        pause = min(_FIRST_PAUSE_SECONDS * 2 ** min(number, 16), _LONGEST_PAUSE_SECONDS)
        if left < 0 or closed.wait(pause * _JITTER.uniform(0.5, 1)):
            break
    raise RemoteError(
        f"cannot fetch {name}: {cause}. Check the server and the network, or raise 'timeout' and "
        "'retries' in storage_options"
    )


def timed_out() -> PassingError:
    return PassingError("the server kept timing out", 3)


def require_extra() -> None:
    if not all(map(importlib.util.find_spec, ("obstore", "urllib3"))):
        raise MissingPackageError(
            "reading a URL needs the extra h5prefetch[remote], for the daemon too: run "
            "pip install '.[remote]' in h5prefetch's folder"
        )


def timeout(options: Options) -> float:
    return float(options.get("timeout", _TIMEOUT_SECONDS))


def headers(options: Options) -> dict[str, str]:
    given: dict[str, str] = json.loads(options.get("headers", "{}"))
    return {name.title(): value for name, value in given.items()}


def check_identity(name: str, version: Version, options: Options) -> None:
    if not (version.etag or version.modified or is_on(options, "assume_unchanged")):
        raise RemoteError(
            f"the server of {name} sends neither ETag nor Last-Modified, so a change to the file "
            "would go unnoticed. If it never changes, set 'assume_unchanged' in storage_options"
        )


def malformed(name: str) -> UsageError:
    return UsageError(f"{name} has an empty, '.' or '..' part, or a control character")


def abandoned(name: str) -> RemoteError:
    return RemoteError(f"{name} was not fetched, since its reader has closed")


def replaced(name: str) -> ChangedError:
    return ChangedError(
        f"{name} was changed or removed while it was being read. "
        "Let its writer finish, then make a new Loader"
    )


def untrusted(name: str) -> RemoteError:
    return RemoteError(
        f"cannot fetch {name}: its server's certificate is not trusted. For a private authority, "
        "give 'root_certificate' in storage_options"
    )


def without_ranges(name: str) -> RemoteError:
    return RemoteError(
        f"cannot read parts of {name}: its server ignores or alters Range requests. Download the "
        "file, or serve it with one that heeds them"
    )


def refusal(name: str, status: int, body: str = "") -> Error | PassingError:
    """Of a server's own words only the code is quoted: the rest may repeat a credential."""
    code = re.search(r"<Code>([A-Za-z]{1,40})</Code>", body)
    phrase = code[1] if code else next((s.phrase for s in HTTPStatus if s == status), "")
    answer = f"the server answered {status} {phrase}".rstrip()
    if status in PASSING or phrase == "RequestTimeout":
        return PassingError(f"the server kept answering {status}")
    if status in (404, 410):
        glob = name.startswith("http") and "*" in name
        remedy = (
            "a web server cannot be listed, so give a list of URLs" if glob else "check the URL"
        )
        return MissingFileError(f"there is no file {name}: {answer}; {remedy}")
    if status in (412, 416):
        return replaced(name)
    # S3 says 400 to keys that have expired.
    bare = status == 400 and not code and not name.startswith("http")
    if status in (401, 403) or bare or re.search("Token|Expired", phrase):
        return AccessError(
            f"may not read {name}: {answer}. Check that the credentials or the signed URL are "
            "right and have not expired, then make a new Dataset"
        )
    if status == 301 or phrase == "AuthorizationHeaderMalformed":
        return RemoteError(f"cannot fetch {name}: {answer}. Give its 'region' in storage_options")
    return RemoteError(f"cannot fetch {name}: {answer}. Check the URL, and storage_options")
