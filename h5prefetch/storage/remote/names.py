"""In the client: expands globs in URLs, and parts each name from its secrets."""

import contextlib
import fnmatch
import functools
import glob
import os
import re
import subprocess
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

from msgspec import msgpack

from h5prefetch.errors import Failure, MissingFileError
from h5prefetch.model.names import natural_key
from h5prefetch.model.urls import StorageOptions, is_url
from h5prefetch.storage.remote import credentials, options
from h5prefetch.storage.remote.connections import Connections
from h5prefetch.storage.remote.objects import MOST_REQUESTS, require_extra
from h5prefetch.storage.remote.policy import Policy

if TYPE_CHECKING:
    from h5prefetch.storage.remote.cloud import Bucket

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
    urls = {name: path for path, name in names.items() if name != path}
    storage = credentials.gather({each: options.plain(given, each) for each in schemes}, urls)
    return tuple(map(names.__getitem__, paths)), storage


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
    """A level at a time, so that only the folders that match are listed."""
    with (
        ThreadPoolExecutor(MOST_REQUESTS) as threads,
        contextlib.closing(Connections(storage, Policy())) as connections,
    ):
        bucket, pattern = connections.bucket(url.decode(errors="replace"))
        found, parts = [""], pattern.split("/")
        while parts:
            levels = threads.map(functools.partial(_level, bucket, parts), found)
            found = [each for level in levels for each in level]
            parts = [] if parts[0] == "**" else parts[1:]
    return [f"{bucket.name}/{key}".encode() for key in found]


def _level(bucket: "Bucket", parts: list[str], folder: str) -> list[str]:
    """What the first part matches in a folder: objects if it is the last or `**`, else folders."""
    part, slash = parts[0], "/" * (len(parts) > 1)
    if part == "**":
        names = [each for each in bucket.tree(folder) if _matches(each.split("/"), parts)]
        return [folder + name for name in names]
    if not glob.has_magic(part):
        return [folder + part + slash] if slash or bucket.has(folder + part) else []
    names = bucket.children(folder, folders=bool(slash))
    names = [part] if part in names else [each for each in names if _matches([each], [part])]
    return [folder + name + slash for name in names]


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
