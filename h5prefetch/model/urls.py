"""Names of remote files. A name may be shown anywhere: what is secret travels beside it."""

import posixpath
import re
from urllib.parse import quote_from_bytes

import msgspec

_URL = re.compile(rb"(s3|gs|az|https?)://")

Values = tuple[tuple[str, str, str], ...]
"""Each is a scheme, an option and its value."""


class StorageOptions(msgspec.Struct, frozen=True, cache_hash=True):
    """What it takes to reach some remote files. Only `storage` looks inside."""

    values: Values = ()
    urls: tuple[tuple[bytes, bytes], ...] = ()
    """A name and its whole URL, where that has a query or a password."""
    given: Values = ()
    """What the user gave, so that the client can look up the rest again."""

    def __repr__(self) -> str:
        return "StorageOptions(...)"


def is_url(path: bytes) -> bool:
    return path[:1] != b"/" and _URL.match(path) is not None


def beside(url: bytes, name: bytes) -> bytes:
    """Where a file that `url` names is. It never leaves the host or the bucket.

    An absolute name is a path on the machine that wrote the file, so only its last part counts.
    """
    if name.startswith(b"/") or b"://" in name:
        name = posixpath.basename(name)
    scheme, _, rest = url.partition(b"://")
    host, _, path = rest.partition(b"/")
    if scheme.startswith(b"http"):
        name = quote_from_bytes(name).encode()
    path = posixpath.normpath(posixpath.join(b"/", posixpath.dirname(path).lstrip(b"/"), name))
    return scheme + b"://" + host + path
