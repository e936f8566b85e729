"""One client's reads: how much to fetch for each, and the copy of the bytes into their places.

A request costs a round trip whatever its size, so a read that misses fetches more than it needs,
and the more so the longer misses go on. Data is widened only while the disk cache has room to keep
it, and only over bytes that the client's fields are stored in.
"""

import functools
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from h5prefetch.errors import DamagedError, Failure, RemoteError
from h5prefetch.model.arrays import Array
from h5prefetch.storage.remote import objects
from h5prefetch.storage.remote.extents import (
    REQUEST_BYTES,
    ByteRange,
    ByteRanges,
    Downloads,
    Run,
    as_requests,
)
from h5prefetch.storage.remote.objects import RemoteObject, Version
from h5prefetch.storage.remote.segments import BLOCK_BYTES, HeldSegments

T = TypeVar("T")

_MISSES_A_DOUBLING = 3
_ENDS = {True: (256 << 10, 64 << 10, 1 << 20), False: (64 << 10, 32 << 10, 128 << 10)}
"""With room on disk and without: the bytes of a file's head and tail, where most of its metadata
is, and the size up to which a file is fetched whole."""
_FIRST_AHEAD_BYTES = {True: 128 << 10, False: 32 << 10}
_MOST_AHEAD_BYTES = {True: 8 << 20, False: 256 << 10}
"""How far a read of HDF5's runs on, with room on disk and without."""
_DOWN_SECONDS = 5.0
"""Long enough for the error to reach the client, and short enough for it to try again."""
_READS_IN_FLIGHT = 4
"""A long read runs only so far ahead of its copying that this many fit in the allowance."""
_NEAR_BYTES = 32 << 10
"""A gap of this size costs less to fetch than another request does."""
_GROUP_BYTES = 2 * REQUEST_BYTES

Ranges = Callable[[], tuple[Array, Array]]
"""Gives offsets and sizes. It may block."""


@dataclass(eq=False)
class OpenObject:
    """One version of an object, as one client reaches it."""

    name: str
    key: bytes
    object: RemoteObject
    version: Version
    wanted: list[Ranges] = field(default_factory=list)
    """Where the datasets that the client reads are stored."""
    misses: int = 0
    requested_bytes: int = 0
    _stretches: tuple[Array, Array] | None = None
    _wanted_bytes: int = 0
    _rest: Iterator[Run] | None = None

    def blocks(self, start: int, stop: int) -> Run:
        stop = -(-stop // BLOCK_BYTES) * BLOCK_BYTES
        return start // BLOCK_BYTES * BLOCK_BYTES, min(stop, self.version.size)

    def widened(self, run: Run, span: int) -> Run:
        """Out to multiples of `span`, but only over what is wanted."""
        starts, stops = self._wanted_runs()
        at = starts.searchsorted(run[0], "right") - 1
        first = max(run[0] // span * span, int(starts[at]))
        last = min(-(-run[1] // span) * span, int(stops[at]))
        return self.blocks(min(first, run[0]), max(last, run[1]))

    def rest(self) -> Iterator[Run]:
        """All that is wanted, a request at a time and only once, but nothing until half is asked.

        A shuffle would else wait a round trip for each of the last gaps. This at most doubles what
        is fetched.
        """
        starts, stops = self._wanted_runs()
        if self._rest is None and 2 * self.requested_bytes >= self._wanted_bytes:
            pairs = zip(starts.tolist(), stops.tolist(), strict=True)
            self._rest = iter([run for pair in pairs for run in as_requests(*pair)])
        return self._rest or iter(())

    def _wanted_runs(self) -> tuple[Array, Array]:
        if self._stretches is None:
            starts, stops = (each.clip(0, self.version.size) for each in _stretches(self.wanted))
            self._wanted_bytes, self._stretches = int((stops - starts).sum()), (starts, stops)
        return self._stretches


_Piece = tuple[OpenObject, int, memoryview]
"""A place in an object, and the memory to fill from there."""


@dataclass(slots=True)
class _Group:
    """Pieces that lie so close together that they share their requests."""

    file: OpenObject
    start: int
    stop: int
    pieces: list[tuple[int, memoryview]]

    @property
    def cost(self) -> int:
        return self.stop - self.start + _NEAR_BYTES

    def fill(self, start: int, data: memoryview) -> None:
        """Copy what the pieces have of these bytes."""
        stop = start + len(data)
        for offset, target in self.pieces:
            first, last = max(start, offset), min(stop, offset + len(target))
            if first < last:
                target[first - offset : last - offset] = data[first - start : last - start]


def _groups(pieces: Iterable[_Piece]) -> Iterator[_Group]:
    group = None
    for file, start, target in _split(pieces):
        stop = start + len(target)
        near = group and group.file is file and group.start <= start <= group.stop + _NEAR_BYTES
        if group and near and stop - group.start <= _GROUP_BYTES:
            group.stop = max(group.stop, stop)
            group.pieces.append((start, target))
            continue
        if group:
            yield group
        group = _Group(file, start, stop, [(start, target)])
    if group:
        yield group


def _split(pieces: Iterable[_Piece]) -> Iterator[_Piece]:
    for file, start, target in pieces:
        if start < 0 or start + len(target) > file.version.size:
            raise DamagedError(
                f"cannot read {file.name}: it ends before byte {start + len(target)}. "
                "Restore the file from a copy"
            )
        for at in range(0, len(target), _GROUP_BYTES):
            yield file, start + at, target[at : at + _GROUP_BYTES]


def _stretches(wanted: list[Ranges]) -> tuple[Array, Array]:
    """The starts and stops of the runs of blocks that hold these. The first starts at 0."""
    pairs = zip(*(ranges() for ranges in wanted), ([0], [0]), strict=True)
    offsets, sizes = (np.concatenate(each, dtype="i8", casting="unsafe").clip(0) for each in pairs)
    order = offsets.argsort()
    starts = offsets[order] // BLOCK_BYTES * BLOCK_BYTES
    stops = np.maximum.accumulate(-(-(offsets + sizes)[order] // BLOCK_BYTES) * BLOCK_BYTES)
    breaks = starts[1:] > stops[:-1] + _NEAR_BYTES
    return starts[np.append(True, breaks)], stops[np.append(breaks, True)]


class Fetcher:
    """Blocking, and safe to call from many threads."""

    def __init__(self, extents: ByteRanges) -> None:
        self.downloads = Downloads(extents)
        self._extents = extents
        self._held = HeldSegments(extents.segments) if extents.segments else None
        self._misses = 0
        self._last_answer = self.down_until = 0.0
        self._outage = Failure("", "")

    def close(self) -> None:
        self.downloads.close()
        if self._held:
            self._held.close()

    def open_soon(self, file: OpenObject) -> None:
        size, (head, tail, whole) = file.version.size, _ENDS[self._has_room]
        for run in [(0, size)] if size <= whole else [(0, head), (size - tail, size)]:
            self.read_soon(file, *run)

    def read_soon(self, file: OpenObject, start: int, stop: int) -> None:
        if 0 <= start < min(stop, file.version.size):
            self._cover(file, run := file.blocks(start, stop), run)

    def read_later(self, file: OpenObject, offsets: Array, sizes: Array) -> None:
        """Start on values that are sure to be read, if they can wait on disk."""
        if self._has_room:
            starts, stops = _stretches([lambda: (offsets, sizes)])
            for start, stop in zip(starts.tolist(), stops.tolist(), strict=True):
                if start < min(stop, file.version.size):
                    self._start(file, start, stop)

    def read_onward(self, file: OpenObject, start: int, target: memoryview) -> None:
        room = self._has_room
        ahead = _grown(_FIRST_AHEAD_BYTES[room], file.misses, _MOST_AHEAD_BYTES[room])
        for group in _groups([(file, start, target)]):
            run = file.blocks(group.start, group.stop)
            found, missed = self._cover(file, run, file.blocks(run[0], max(run[1], run[0] + ahead)))
            file.misses += missed
            self._copy(group, group.start, group.stop, found)

    def read(self, pieces: Iterable[_Piece]) -> None:
        started: deque[tuple[_Group, list[ByteRange]]] = deque()
        room = self._extents.allowance // _READS_IN_FLIGHT
        for group in _groups(pieces):
            started.append((group, self._start(group.file, group.start, group.stop)))
            room -= group.cost
            while room < 0:
                group, found = started.popleft()
                self._copy(group, group.start, group.stop, found)
                room += group.cost
        for group, found in started:
            self._copy(group, group.start, group.stop, found)

    def request(self, name: str, ask: Callable[[], T]) -> T:
        """Once a request has used up its retries while no other got through, the rest fail at once.

        Else each of the thousands that a window waits for would take as long to learn the same.
        """
        began = time.monotonic()
        if self.downloads.closed:
            raise objects.abandoned(name)
        if began < self.down_until:
            raise self._outage.error()
        try:
            answer = ask()
        except RemoteError as error:
            if self._last_answer < began:
                self._outage, self.down_until = Failure.of(error), time.monotonic() + _DOWN_SECONDS
            raise
        self._last_answer, self.down_until = time.monotonic(), 0.0
        return answer

    @property
    def _has_room(self) -> bool:
        return bool(self._held and self._held.has_room)

    def _start(self, file: OpenObject, start: int, stop: int) -> list[ByteRange]:
        run = file.blocks(start, stop)
        if not (file.wanted and self._has_room):
            return self._cover(file, run, run)[0]
        wide = file.widened(run, _grown(_NEAR_BYTES, self._misses, REQUEST_BYTES))
        found, missed = self._cover(file, run, wide)
        self._misses += missed
        while missed and self.downloads.has_room and (more := next(file.rest(), None)):
            self._cover(file, more, more)
        return found

    def _cover(self, file: OpenObject, run: Run, wide: Run) -> tuple[list[ByteRange], bool]:
        found, new = self._extents.cover(file.key, run, wide, self)
        for extent in new:
            work = functools.partial(self._fetch, file, extent)
            file.requested_bytes += extent.stop - extent.start
            self.downloads.submit(extent.stop - extent.start, work)
        return found, bool(new)

    def _fetch(self, file: OpenObject, extent: ByteRange) -> None:
        try:
            fetch = functools.partial(file.object.fetch, file.version, extent.start, extent.stop)
            data = self.request(file.name, fetch)
            outcome = (self._held and self._held.save(file.key, extent.start, data)) or data
        except BaseException as error:  # Its waiters must hear of even a panic in Rust.
            outcome = Failure.of(error).error()
        self._extents.settle(extent, outcome)

    def _copy(self, group: _Group, first: int, last: int, found: Sequence[ByteRange]) -> None:
        """Fill the group's memory for the bytes from `first` to `last`, which `found` cover."""
        for extent in found:
            start, stop = max(first, extent.start), min(last, extent.stop)
            if (data := self._bytes(extent, start, stop)) is not None:
                group.fill(start, memoryview(data))
            else:
                run = group.file.blocks(start, stop)
                self._copy(group, start, stop, self._cover(group.file, run, run)[0])

    def _bytes(self, extent: ByteRange, start: int, stop: int) -> Any:
        """None if they have to be fetched again."""
        extent.wait()
        if extent.data is not None:
            return memoryview(extent.data)[start - extent.start : stop - extent.start]
        if extent.error:
            if extent.owner is self:
                raise Failure.of(extent.error).error()
            return None  # Another client's credentials or patience ran out, and ours may not.
        assert self._held is not None
        assert extent.place is not None
        if (data := self._held.load(extent.key, extent.place, start, stop)) is None:
            self._extents.forget(extent)
        return data


def _grown(first: int, misses: int, most: int) -> int:
    return min(first << min(misses // _MISSES_A_DOUBLING, 20), most)
