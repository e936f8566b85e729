"""In the client: expands globs in URLs, and parts each name from its secrets."""

import contextlib
import fnmatch
import glob
import os
import re
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import msgpack

from h5prefetch.errors import Failure, MissingFileError
from h5prefetch.model.names import natural_key
from h5prefetch.model.urls import StorageOptions, is_url
from h5prefetch.storage.remote import options
from h5prefetch.storage.remote.connections import Connections
from h5prefetch.storage.remote.objects import require_extra
from h5prefetch.storage.remote.policy import Policy

Given = Mapping[str, Any] | None
"""A user's `storage_options`."""

_WEB = re.compile(rb"(https?://)(?:[^/?#]*@)?([^?#]*)")


def conceal(
    paths: Sequence[bytes], given: Given
) -> tuple[tuple[bytes, ...], StorageOptions | None]:
    """Names that may be shown, and what it takes to reach them. Local paths stay as they are."""
    options.check(given)
    schemes = sorted({path.partition(b":")[0].decode() for path in paths if is_url(path)})
    if not schemes:
        return tuple(paths), None
    require_extra()
    names: dict[bytes, bytes] = {}
    taken = set()
    for path in dict.fromkeys(paths):
        name = b"".join(web.groups()) if (web := _WEB.match(path)) else path
        if name in taken:  # Only their queries tell them apart.
            name += b"#%d" % len(names)
        names[path] = name
        taken.add(name)
    values = [(s, key, value) for s in schemes for key, value in options.gather(given, s).items()]
    urls = [(name, path) for path, name in names.items() if name != path]
    return tuple(map(names.__getitem__, paths)), StorageOptions(tuple(values), tuple(urls))


def matching(url: bytes, given: Given) -> list[bytes]:
    """The objects that a glob matches, in natural order. A web server cannot be asked."""
    if url.startswith(b"http") or not glob.has_magic(url):
        return [url]
    _, found = conceal([url], given)
    assert found is not None
    from h5prefetch.storage.remote import cloud

    matches = (_list_elsewhere if cloud.is_forked() else _list)(url, found)
    if not matches:
        raise MissingFileError(
            f"no file matches {os.fsdecode(url)!r}; check the pattern, and what the bucket holds"
        )
    return sorted(matches, key=natural_key)


def _list(url: bytes, storage: StorageOptions) -> list[bytes]:
    with contextlib.closing(Connections(storage, Policy())) as connections:
        bucket, pattern = connections.bucket(url.decode(errors="replace"))
        parts = pattern.split("/")
        fixed = next((at for at, part in enumerate(parts) if glob.has_magic(part)), 0)
        deep = parts[fixed:] == ["**"] or len(parts) > fixed + 1
        keys = bucket.keys("/".join(parts[:fixed]), deep=deep)
    matches = [pattern] if pattern in keys else [k for k in keys if _matches(k.split("/"), parts)]
    return [f"{bucket.name}/{key}".encode() for key in matches]


def _list_elsewhere(url: bytes, storage: StorageOptions) -> list[bytes]:
    """In a new process, which runs `answer`."""
    code = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import answer; answer()"
    command = [sys.executable, "-P", "-c", code, *map(str, sys.path)]
    output = subprocess.check_output(command, input=msgpack.encode((url, storage)))
    found: list[bytes] | Failure = msgpack.decode(output, type=list[bytes] | Failure)
    if isinstance(found, Failure):
        raise found.error()
    return found


def answer() -> None:
    url, storage = msgpack.decode(sys.stdin.buffer.read(), type=tuple[bytes, StorageOptions])
    try:
        reply = msgpack.encode(_list(url, storage))
    except Exception as error:
        reply = msgpack.encode(Failure.of(error))
    sys.stdout.buffer.write(reply)


def _matches(names: list[str], pattern: list[str]) -> bool:
    """As `glob` would: `**` spans folders, and no wildcard matches a leading dot."""
    if not names or not pattern:
        return not names and not pattern
    if pattern[0] == "**" and _matches(names, pattern[1:] or ["*"]):
        return True
    if names[0].startswith(".") and not pattern[0].startswith("."):
        return False
    rest = pattern if pattern[0] == "**" else pattern[1:]
    return fnmatch.fnmatchcase(names[0], pattern[0]) and _matches(names[1:], rest)
