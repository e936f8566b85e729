"""What every kind of store offers for one object, and the words for what can go wrong."""

import importlib
import json
import re
from http import HTTPStatus
from typing import Any, NamedTuple, Protocol

from h5prefetch.errors import (
    AccessError,
    ChangedError,
    Error,
    MissingFileError,
    MissingPackageError,
    RemoteError,
)
from h5prefetch.storage.remote.options import Options, is_on

_TIMEOUT_SECONDS, _RETRIES = 10.0, 8
UNTRUSTED = "TLS failed; for a private authority, give 'root_certificate' in storage_options"
TIMEOUTS_A_REQUEST = 30
"""`timeout` is for silence. A whole request may take so many times as long."""
FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.1, 5.0


class Version(NamedTuple):
    """One state of an object, as its server tells it."""

    size: int
    etag: str
    modified: str
    """Empty where the ETag is strong, since mirrors differ in it."""

    @classmethod
    def of(cls, size: int, etag: str | None, modified: str | None) -> "Version":
        weak = not etag or etag.startswith("W/")
        return cls(size, etag or "", (modified or "") if weak else "")

    @property
    def is_strong(self) -> bool:
        return bool(self.etag) and not self.etag.startswith("W/")


class RemoteObject(Protocol):
    """Blocking, and safe to call from many threads. Faults that may pass are retried."""

    address: str
    """All that decides which object it is: the real host too, but no signature."""

    def look(self) -> Version:
        """Also proves that the credentials may read it."""

    def fetch(self, version: Version, start: int, stop: int) -> Any:
        """Exactly these bytes of exactly that version, as a buffer."""


def require_extra() -> None:
    try:
        importlib.import_module("obstore")
        importlib.import_module("urllib3")
    except ImportError:
        raise MissingPackageError(
            "reading a URL needs an extra: pip install 'h5prefetch[remote]', for the daemon too"
        ) from None


def timeout(options: Options) -> float:
    return float(options.get("timeout", _TIMEOUT_SECONDS))


def retries(options: Options) -> int:
    return int(options.get("retries", _RETRIES))


def headers(options: Options) -> dict[str, str]:
    given: dict[str, str] = json.loads(options.get("headers", "{}"))
    return {name.title(): value for name, value in given.items()}


def check_identity(name: str, version: Version, options: Options) -> None:
    if not (version.etag or version.modified or is_on(options, "assume_unchanged")):
        raise RemoteError(
            f"the server of {name} sends neither ETag nor Last-Modified, so a change to the file "
            "would go unnoticed. If it never changes, set 'assume_unchanged' in storage_options"
        )


def abandoned(name: str) -> RemoteError:
    return RemoteError(f"{name} was not fetched, since its reader has closed")


def replaced(name: str) -> ChangedError:
    return ChangedError(
        f"{name} was changed or removed while it was being read. "
        "Let its writer finish, then make a new Loader"
    )


def unreachable(name: str, cause: str) -> RemoteError:
    return RemoteError(
        f"cannot fetch {name}: {cause}. Check the server and the network, or raise 'timeout' and "
        "'retries' in storage_options"
    )


def refusal(name: str, status: int, body: str = "") -> Error:
    """Of a server's own words only the code is quoted: the rest may repeat a credential."""
    code = re.search(r"<Code>([A-Za-z]{1,40})</Code>", body)
    phrase = code[1] if code else next((s.phrase for s in HTTPStatus if s == status), "")
    answer = f"the server answered {status} {phrase}".rstrip()
    if status in (404, 410):
        glob = name.startswith("http") and "*" in name
        remedy = (
            "a web server cannot be listed, so give a list of URLs" if glob else "check the URL"
        )
        return MissingFileError(f"there is no file {name}: {answer}; {remedy}")
    if status == 412:
        return replaced(name)
    if status in (401, 403) or "Token" in phrase:
        return AccessError(
            f"may not read {name}: {answer}. Check that the credentials or the signed URL are "
            "right and have not expired, then make a new Dataset"
        )
    if status == 301 or phrase == "AuthorizationHeaderMalformed":
        return RemoteError(f"cannot fetch {name}: {answer}. Give its 'region' in storage_options")
    return unreachable(name, answer)
