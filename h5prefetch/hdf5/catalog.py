"""Asks workers for datasets, attributes and chunk indexes, and reuses them while the files stay."""

import contextlib
import copy
import math
import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from typing import Generic, NamedTuple, TypeVar

import msgspec
import numpy as np

from h5prefetch.chunks.grid import ChunkIndex, chunk_counts
from h5prefetch.errors import DamagedError, TouchedError
from h5prefetch.hdf5.gate import Gate
from h5prefetch.hdf5.requests import List, ListChunks, Listed, Node, Rules, Workers
from h5prefetch.hdf5.search import FileMatches, Progress, Query, Search
from h5prefetch.model.layout import Layout, Stamp
from h5prefetch.model.urls import is_url
from h5prefetch.storage import writers
from h5prefetch.storage.remote import current
from h5prefetch.storage.rights import Rights, User
from h5prefetch.storage.stamps import leads_to

_REMEMBERED_BYTES = 64 << 20
_IDLE_INDEX_BYTES = 16 << 20

Names = Sequence[bytes]
T = TypeVar("T")
Sized = TypeVar("Sized", FileMatches, ChunkIndex)


class Match(NamedTuple):
    file: int
    """An index into the files that were asked about."""
    name: bytes
    """The path as matched, before links are followed."""
    layout: Layout


class _Flights(Generic[T]):
    """The calls in progress, which identical calls join."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._flights: dict[object, tuple[Future[T], list[Progress]]] = {}

    def join(self, key: object, work: Callable[[Progress], T], watcher: Progress | None) -> T:
        mine = Future[T]()
        with self._lock:
            result, watchers = self._flights.setdefault(key, (mine, []))
            watchers += [watcher] if watcher else []

        def report(done: int, total: int) -> None:
            for each in watchers:
                each(done, total)

        if result is mine:
            try:
                try:
                    value = work(report)
                finally:
                    del self._flights[key]
                result.set_result(value)
            except BaseException as error:
                result.set_exception(error)
        return result.result()


class _Recent(Generic[Sized]):
    """The values that were put in last, up to so many bytes."""

    def __init__(self, nbytes: int) -> None:
        self._lock, self._limit, self._nbytes = threading.Lock(), nbytes, 0
        self._values: OrderedDict[object, Sized] = OrderedDict()

    def get(self, key: object) -> Sized | None:
        with self._lock:
            if (value := self._values.get(key)) is not None:
                self._values.move_to_end(key)
            return value

    def swap(self, key: object, value: Sized | None) -> Sized | None:
        """Gives the value that was there. None stands for no value."""
        with self._lock:
            if (old := self._values.pop(key, None)) is not None:
                self._nbytes -= old.nbytes
            if value is not None and value.nbytes <= self._limit:
                self._values[key] = value
                self._nbytes += value.nbytes
            while self._nbytes > self._limit:
                self._nbytes -= self._values.popitem(last=False)[1].nbytes
            return old


class Catalog:
    """Blocking, and safe to call from many threads.

    Any file outside the `roots` is an AccessError, however it is reached. `files` are absolute
    paths or URLs, and `cwd` is the client's directory, the last place to look for linked files.
    """

    def __init__(self, workers: Workers, roots: Sequence[str] = ()) -> None:
        self._workers = workers
        # A URL among them admits no folder, but stays, since an empty list would admit all.
        real = [r if is_url(r) else os.path.realpath(r) for r in map(os.fsencode, roots)]
        self._rules = Rules(real, process=writers.process_mark(os.getpid()))
        self._known = _Recent[FileMatches](_REMEMBERED_BYTES)
        self._flights = _Flights[list[FileMatches]]()

    def serving(self, pid: int, guest: User | None) -> "Catalog":
        """The same one, for a client. A `guest` is given only what they could open themselves."""
        theirs = copy.copy(self)
        theirs._rules = Rules(self._rules.roots, guest, process=writers.process_mark(pid))
        return theirs

    def describe(
        self, files: Names, patterns: Names, cwd: bytes, progress: Progress | None = None
    ) -> list[Match]:
        """The datasets that match, by file, then pattern, then natural order.

        `progress(done, total)` counts files, and the members of large groups as they turn up.
        """
        found = enumerate(self._find(files, patterns, None, cwd, progress))
        return [Match(file, name, it) for file, each in found for _, name, it in each.layouts]

    def attributes(
        self, files: Names, patterns: Names, name: bytes, cwd: bytes
    ) -> list[tuple[int, bytes, bytes]]:
        """For each dataset or group that matches: its file's index, its path, the packed value."""
        found = enumerate(self._find(files, patterns, name, cwd))
        return [(file, path, value) for file, each in found for _, path, value in each.values]

    def attribute_files(
        self, files: Names, patterns: Names, name: bytes, cwd: bytes
    ) -> list[Stamp]:
        """Those that `attributes` takes its values from."""
        return [stamp for each in self._find(files, patterns, name, cwd) for stamp in each.stamps]

    def listing(self, file: bytes, path: bytes | None, cwd: bytes) -> list[Listed]:
        """Every dataset at or under `path`."""
        frames = self._workers.call(List(file, path or b"/", cwd, self._rules_now()))
        return [msgspec.msgpack.decode(frame, type=Listed) for frame in frames]

    def stamp(self, file: bytes) -> Stamp:
        """Of a local file of any format."""
        with contextlib.closing(Gate(self._rules_now())) as gate:
            return gate.stamp(file)

    def _rules_now(self) -> Rules:
        return msgspec.structs.replace(self._rules, locks=writers.locks_count())

    def _find(
        self,
        files: Names,
        patterns: Names,
        attribute: bytes | None,
        cwd: bytes,
        progress: Progress | None = None,
    ) -> list[FileMatches]:
        query = Query(tuple(patterns), attribute, self._rules.user)

        def work(report: Progress) -> list[FileMatches]:
            try:
                return self._recall_or_search(files, query, cwd, report)
            except TouchedError:
                return self._recall_or_search(files, query, cwd, report)

        # What a URL leads to depends on who asks.
        key = tuple(files), query, cwd, any(map(is_url, files)) and current.get()
        return self._flights.join(key, work, progress)

    def _recall_or_search(
        self, files: Names, query: Query, cwd: bytes, progress: Progress
    ) -> list[FileMatches]:
        current.look_ahead(files)
        found = {
            file: findings
            for file in dict.fromkeys(files)
            if (findings := self._recall(file, query, cwd)) is not None
        }
        if query.user:
            with contextlib.closing(Rights(query.user)) as rights:
                found = {file: each for file, each in found.items() if _reaches(rights, file, each)}
        if new := [file for file in dict.fromkeys(files) if file not in found]:
            search = Search(self._workers, new, query, cwd, self._rules_now())
            for file, findings in zip(new, search.run(progress), strict=True):
                found[file] = findings
                self._known.swap((file, query), findings if findings.settled else None)
        return [found[file] for file in files]

    def _recall(self, file: bytes, query: Query, cwd: bytes) -> FileMatches | None:
        if (findings := self._known.get((file, query))) is None:
            return None
        own, *others = findings.stamps
        if others and findings.cwd != cwd:
            return None
        if others and is_url(own.path) and leads_to(file, own):
            current.open_soon([each.path for each in others], own)
        if file != own.path and not leads_to(file, own):
            return None
        return findings if all(leads_to(each.path, each) for each in findings.stamps) else None


def _reaches(rights: Rights, file: bytes, findings: FileMatches) -> bool:
    """A folder may have been closed to the user since, which changes no stamp."""
    return is_url(file) or (
        rights.reaches(file) and all(rights.reaches(stamp.path) for stamp in findings.stamps)
    )


class ChunkIndexes:
    """Builds each index once, and shares it.

    An index is in use from a `get` until `forget`. After that it is kept while it is among the
    most recent `idle_bytes`.
    """

    def __init__(self, workers: Workers, idle_bytes: int = _IDLE_INDEX_BYTES) -> None:
        self._workers = workers
        self._used: dict[Layout, ChunkIndex | None] = {}
        self._idle, self._flights = _Recent[ChunkIndex](idle_bytes), _Flights[ChunkIndex | None]()

    def get(self, layout: Layout) -> ChunkIndex | None:
        """None if the index is damaged. h5py may still reach the chunks in its sound parts."""
        try:
            return self._used[layout]
        except KeyError:
            return self._flights.join(layout, lambda _: self._use(layout), None)

    def forget(self, layouts: Iterable[Layout]) -> None:
        for layout in layouts:
            if (index := self._used.pop(layout, None)) is not None:
                self._idle.swap(layout, index)

    def _use(self, layout: Layout) -> ChunkIndex | None:
        index = self._used.get(layout) or self._idle.swap(layout, None) or self._fetch(layout)
        self._used[layout] = index
        return index

    def _fetch(self, layout: Layout) -> ChunkIndex | None:
        chunks = math.prod(chunk_counts(layout.shape, layout.chunks or ()))
        if layout.chunk_extents:
            extents, masks = np.frombuffer(layout.chunk_extents, np.int64), bytes(chunks)
            columns = np.arange(chunks), extents[::2], extents[1::2]
            return ChunkIndex([*(column.tobytes() for column in columns), masks], chunks)
        try:
            return ChunkIndex(self._workers.call(ListChunks(Node.of(layout))), chunks)
        except DamagedError:
            return None
