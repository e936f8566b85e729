"""The remote files of whichever client this thread is working for.

Stamps, layouts and indexes are shared between clients, so none of them may hold a credential.
Credentials go with the work instead, as a user id goes with a process.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any, Protocol

from h5prefetch.errors import UsageError
from h5prefetch.model.layout import Stamp
from h5prefetch.model.urls import is_url


class Remote(Protocol):
    """What HDF5 needs of remote files. Blocking, and safe to call from many threads.

    `origin` is the file that names the others, and whose credentials they are opened with.
    """

    def look(self, names: Sequence[bytes], origin: Stamp | None) -> list[Stamp]:
        """Raises the first error. An object is asked once, and its answer remembered."""

    def open_soon(self, names: Sequence[bytes], origin: Stamp | None) -> None:
        """Start to fetch what opening these will need. Errors are left for `look` to raise."""

    def read_bytes(self, file: Stamp, start: int, stop: int) -> Any:
        """A buffer. What follows it in the file is likely to be read next."""

    def read_soon(self, file: Stamp, starts: Sequence[int], nbytes: int) -> None:
        """Start to fetch so many bytes at each of these places."""


_current: ContextVar[Remote | None] = ContextVar("remote", default=None)


def peek() -> Remote | None:
    return _current.get()


def get() -> Remote:
    if (remote := _current.get()) is None:
        raise UsageError("a URL cannot be read here; download the file, and give its path")
    return remote


@contextlib.contextmanager
def working_with(remote: Remote | None) -> Iterator[None]:
    token = _current.set(remote)
    try:
        yield
    finally:
        _current.reset(token)


def thread_pool(threads: int, name: str) -> ThreadPoolExecutor:
    """One that works for the same client as this thread."""
    return ThreadPoolExecutor(threads, name, _current.set, (_current.get(),))


def look_ahead(paths: Iterable[bytes]) -> None:
    """Ask for the stamps of those that are URLs all at once, and raise the first error."""
    if names := [*filter(is_url, paths)]:
        get().look(names, None)


def open_soon(paths: Iterable[bytes], origin: Stamp | None = None) -> None:
    """Local paths are passed over."""
    if names := [*filter(is_url, paths)]:
        get().open_soon(names, origin)
