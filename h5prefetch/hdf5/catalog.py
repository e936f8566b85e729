"""Asks workers for datasets, attributes and chunk indexes, and reuses them while the files stay."""

import contextlib
import math
import os
import threading
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from typing import NamedTuple

import msgspec
import numpy as np

from h5prefetch.chunks.grid import chunk_counts
from h5prefetch.chunks.index import ChunkIndex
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

__all__ = ["Catalog", "Listed", "Match"]

_REMEMBERED_BYTES = 64 << 20

IDLE_BYTES = 16 << 20


class Match(NamedTuple):
    file: int
    """An index into the files that were asked about."""
    name: bytes
    """The path as matched, before links are followed."""
    layout: Layout


class _Flight:
    """A call in progress, which identical calls join."""

    def __init__(self) -> None:
        self.result: Future[list[FileMatches]] = Future()
        self.watchers: list[Progress] = []

    def report(self, done: int, total: int) -> None:
        for watcher in self.watchers:
            watcher(done, total)


class Catalog:
    """Blocking, and safe to call from many threads.

    Any file outside the `roots`, or that `user` could not open, is an AccessError, however it is
    reached. `files` are absolute paths or URLs, and `cwd` is the client's directory, the last place
    to look for linked files.
    """

    def __init__(self, workers: Workers, roots: Sequence[str] = ()) -> None:
        self._workers = workers
        # A URL among them admits no folder, but stays, since an empty list would admit all.
        self._roots = [r if is_url(r) else os.path.realpath(r) for r in map(os.fsencode, roots)]
        self._lock = threading.Lock()
        self._known: OrderedDict[tuple[bytes, Query], FileMatches] = OrderedDict()
        self._known_bytes = 0
        self._flights: dict[object, _Flight] = {}

    def describe(
        self,
        files: Sequence[bytes],
        patterns: Sequence[bytes],
        cwd: bytes,
        progress: Progress | None = None,
        user: User | None = None,
    ) -> list[Match]:
        """The datasets that match, by file, then pattern, then natural order.

        `progress(done, total)` counts files, and the members of large groups as they turn up.
        """
        found = self._find(tuple(files), Query(tuple(patterns), None, user), cwd, progress)
        return [
            Match(file, name, layout)
            for file, findings in enumerate(found)
            for _, name, layout in findings.layouts
        ]

    def attributes(
        self,
        files: Sequence[bytes],
        patterns: Sequence[bytes],
        name: bytes,
        cwd: bytes,
        user: User | None = None,
    ) -> list[tuple[int, bytes, bytes]]:
        """For each dataset or group that matches: its file's index, its path, the packed value."""
        found = self._find(tuple(files), Query(tuple(patterns), name, user), cwd, None)
        return [
            (file, path, value)
            for file, findings in enumerate(found)
            for _, path, value in findings.values
        ]

    def attribute_files(
        self,
        files: Sequence[bytes],
        patterns: Sequence[bytes],
        name: bytes,
        cwd: bytes,
        user: User | None = None,
    ) -> list[Stamp]:
        """Those that `attributes` takes its values from."""
        found = self._find(tuple(files), Query(tuple(patterns), name, user), cwd, None)
        return [stamp for findings in found for stamp in findings.stamps]

    def listing(self, file: bytes, path: bytes | None, cwd: bytes) -> list[Listed]:
        """Every dataset at or under `path`."""
        frames = self._workers.call(List(file, path or b"/", cwd, self._rules(None)))
        return [msgspec.msgpack.decode(frame, type=Listed) for frame in frames]

    def stamp(self, file: bytes, user: User | None) -> Stamp:
        """Of a local file of any format."""
        with contextlib.closing(Gate(self._rules(user))) as gate:
            return gate.stamp(file)

    def _rules(self, user: User | None) -> Rules:
        return Rules(self._roots, user, writers.locks_count())

    def _find(
        self, files: tuple[bytes, ...], query: Query, cwd: bytes, progress: Progress | None
    ) -> list[FileMatches]:
        # What a URL leads to depends on who asks.
        key, mine = (files, query, cwd, any(map(is_url, files)) and current.get()), _Flight()
        with self._lock:
            flight = self._flights.setdefault(key, mine)
            if progress is not None:
                flight.watchers.append(progress)
        if flight is not mine:
            return flight.result.result()
        try:
            try:
                found = self._recall_or_search(files, query, cwd, flight.report)
            except TouchedError:
                found = self._recall_or_search(files, query, cwd, flight.report)
            finally:
                with self._lock:
                    del self._flights[key]
        except BaseException as error:
            flight.result.set_exception(error)
            raise
        flight.result.set_result(found)
        return found

    def _recall_or_search(
        self, files: tuple[bytes, ...], query: Query, cwd: bytes, progress: Progress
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
            search = Search(self._workers, new, query, cwd, self._rules(query.user))
            for file, findings in zip(new, search.run(progress), strict=True):
                found[file] = findings
                self._remember(file, query, findings)
        return [found[file] for file in files]

    def _recall(self, file: bytes, query: Query, cwd: bytes) -> FileMatches | None:
        with self._lock:
            findings = self._known.get((file, query))
            if findings is None:
                return None
            self._known.move_to_end((file, query))
        own, *others = findings.stamps
        if others and findings.cwd != cwd:
            return None
        if others and is_url(own.path) and leads_to(file, own):
            current.open_soon([each.path for each in others], own)
        if file != own.path and not leads_to(file, own):
            return None
        return findings if all(leads_to(each.path, each) for each in findings.stamps) else None

    def _remember(self, file: bytes, query: Query, findings: FileMatches) -> None:
        with self._lock:
            if (old := self._known.pop((file, query), None)) is not None:
                self._known_bytes -= old.nbytes
            if findings.settled and findings.nbytes <= _REMEMBERED_BYTES:
                self._known[file, query] = findings
                self._known_bytes += findings.nbytes
            while self._known_bytes > _REMEMBERED_BYTES:
                self._known_bytes -= self._known.popitem(last=False)[1].nbytes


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

    def __init__(self, workers: Workers, idle_bytes: int = IDLE_BYTES) -> None:
        self._workers = workers
        self._idle_limit = idle_bytes
        self._lock = threading.Lock()
        self._used: dict[Layout, ChunkIndex | None] = {}
        self._idle: OrderedDict[Layout, ChunkIndex] = OrderedDict()
        self._idle_bytes = 0
        self._building: dict[Layout, Future[ChunkIndex | None]] = {}

    def get(self, layout: Layout) -> ChunkIndex | None:
        """None if the index is damaged. h5py may still reach the chunks in its sound parts."""
        with self._lock:
            if layout in self._used:
                return self._used[layout]
            if layout in self._idle:
                index = self._used[layout] = self._idle.pop(layout)
                self._idle_bytes -= index.nbytes
                return index
            mine: Future[ChunkIndex | None] = Future()
            future = self._building.setdefault(layout, mine)
        if future is mine:
            self._build(layout, mine)
        return future.result()

    def forget(self, layouts: Iterable[Layout]) -> None:
        with self._lock:
            for layout in layouts:
                if (index := self._used.pop(layout, None)) is not None:
                    self._idle[layout] = index
                    self._idle_bytes += index.nbytes
            while self._idle_bytes > self._idle_limit:
                self._idle_bytes -= self._idle.popitem(last=False)[1].nbytes

    def _build(self, layout: Layout, future: Future[ChunkIndex | None]) -> None:
        try:
            index = self._fetch(layout)
        except BaseException as error:
            with self._lock:
                del self._building[layout]
            future.set_exception(error)
        else:
            with self._lock:
                del self._building[layout]
                self._used[layout] = index
            future.set_result(index)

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
