"""Turns the paths and globs that a user gives into the absolute paths that a daemon needs."""

import contextlib
import functools
import glob
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any

from h5prefetch.errors import ArgumentTypeError, MissingFileError, UsageError
from h5prefetch.model.names import natural_key
from h5prefetch.model.urls import StorageOptions, is_url
from h5prefetch.storage.remote.names import Given, conceal, matching
from h5prefetch.user import absences

Path = str | bytes | os.PathLike[str]
Files = Path | Iterable[Path]


def as_paths(files: Any) -> tuple[bytes, ...]:
    single = isinstance(files, str | bytes | os.PathLike) or not isinstance(files, Iterable)
    if hasattr(files, "filename") and hasattr(files, "require_group"):
        raise ArgumentTypeError("files must be paths, not an open file; pass its .filename")
    try:
        paths = tuple(map(os.fsencode, [files] if single else files))
    except TypeError:
        raise ArgumentTypeError(
            f"files must be a path, a glob or a list of them, not {_shown(files):.200}"
        ) from None
    if isinstance(files, set | frozenset):
        paths = tuple(sorted(paths, key=natural_key))  # Its own order differs between ranks.
    if not paths:
        raise NoFilesError("the list of files is empty; check the glob that made it")
    if any(b"\0" in path for path in paths):
        raise UsageError("a path holds a null character")
    return paths


def _shown(value: Any) -> str:
    """Without the logins and queries of URLs."""
    return re.sub(r"(://)(?:[^/\s]*@)?([^?\s]*)\S*", r"\1\2", repr(value))


class NoFilesError(MissingFileError, ValueError):
    pass


def expand(
    paths: tuple[bytes, ...], cwd: bytes, given: Given = None
) -> tuple[tuple[bytes, ...], StorageOptions | None]:
    """The files' names, and what it takes to reach those that are remote.

    A list keeps its order, and each glob's matches sort naturally.
    """
    found = [each for path in paths for each in _expand(os.path.expanduser(path), cwd, given)]
    return conceal(found, given)


@contextlib.contextmanager
def reaching(file: Path, given: Given) -> Iterator[bytes]:
    """The name by which this thread can read one file, for as long as the context lasts."""
    if not isinstance(file, str | bytes | os.PathLike):
        raise ArgumentTypeError(f"file must be a path, not {type(file).__name__}")
    path = os.path.expanduser(os.fsencode(file))
    if not is_url(path):
        path = os.path.join(working_directory(), path)
    [name], options = conceal([path], given)
    with reading_here(options):
        yield name


def reading_here(options: StorageOptions | None) -> contextlib.AbstractContextManager[object]:
    """Lets this thread read the files that `expand` gave with these options."""
    if options is None:
        return contextlib.nullcontext()
    # Here, since a trainer that leaves its reading to a daemon has no use for it.
    from h5prefetch.storage.remote.files import in_this_process

    return in_this_process(options)


def _expand(path: bytes, cwd: bytes, given: Given) -> list[bytes]:
    if is_url(path):
        return matching(path, given)
    absolute = os.path.join(cwd, path)
    if not glob.has_magic(path) or os.path.exists(absolute):
        return [absolute]
    # The working directory's own name is never a pattern, nor is that of any folder that exists.
    root, pattern = absolute, b""
    while not os.path.isdir(root):
        root, name = os.path.split(root)
        pattern = os.path.join(name, pattern) if pattern else name
    search = functools.partial(glob.glob, root_dir=root, recursive=True)
    # A second listing finds the folders, where a `stat` of each match is slow on a network.
    folders = {each.rstrip(b"/") for each in search(os.path.join(pattern, b""))}
    names = (each for each in search(pattern) if each.rstrip(b"/") not in folders)
    prefix = os.path.join(root, b"")
    found = [prefix + name for name in sorted(names, key=natural_key)]
    if not found:
        why = absences.explain(absolute) or _near_miss(root, pattern, bool(folders))
        raise MissingFileError(f"no file matches {os.fsdecode(path)!r}; {why}")
    return found


def _near_miss(root: bytes, pattern: bytes, folders: bool) -> str:
    if folders:
        return "it matches only folders, such as Zarr stores are: name the HDF5 files in them"
    longer = next(glob.iglob(pattern + b".*", root_dir=root, recursive=True), None)
    why = longer and absences.explain(os.path.join(root, os.path.splitext(longer)[0]))
    return why or f"check the pattern, and what {os.fsdecode(root)} holds"


def working_directory() -> bytes:
    try:
        return os.getcwdb()
    except FileNotFoundError:
        return b"/"
