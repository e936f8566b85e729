"""One client's reads: how much to fetch for each, and the copy of the bytes into their places.

A request costs a round trip whatever its size, so a read that misses fetches more than it needs,
and the more so the longer misses go on. Data is widened only while the disk cache has room to keep
it, and only over bytes that the client's fields are stored in.
"""

import functools
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from h5prefetch.errors import DamagedError, Failure, RemoteError
from h5prefetch.model.arrays import Array
from h5prefetch.storage.remote import objects
from h5prefetch.storage.remote.downloads import Downloads
from h5prefetch.storage.remote.extents import REQUEST_BYTES, Extent, Extents, Run
from h5prefetch.storage.remote.objects import RemoteObject, Version
from h5prefetch.storage.remote.segments import BLOCK_BYTES, HeldSegments

_MISSES_A_DOUBLING = 3
_ENDS = {True: (256 << 10, 64 << 10, 1 << 20), False: (64 << 10, 32 << 10, 128 << 10)}
"""With room on disk and without: the bytes of a file's head and tail, where most of its metadata
is, and the size up to which a file is fetched whole."""
_FIRST_AHEAD_BYTES = 128 << 10
_MOST_AHEAD_BYTES = {True: 8 << 20, False: 256 << 10}
"""How far a read of HDF5's runs on, with room on disk and without."""
_DOWN_SECONDS = 5.0
"""Long enough for the error to reach the client, and short enough for it to try again."""
_READS_IN_FLIGHT = 4
"""A long read goes in lots, so small that this many fit in the allowance."""

Ranges = Callable[[], tuple[Array, Array]]
"""Gives offsets and sizes. It may block."""


@dataclass(eq=False)
class Opened:
    """One version of an object, as one client reaches it."""

    name: str
    key: bytes
    object: RemoteObject
    version: Version
    wanted: list[Ranges] = field(default_factory=list)
    misses: int = 0

    @functools.cached_property
    def stretches(self) -> tuple[Array, Array]:
        """The starts and stops of the runs of blocks that hold what is wanted."""
        pairs = zip(*(ranges() for ranges in self.wanted), ([0], [0]), strict=True)
        offsets, sizes = (np.concatenate(each, dtype="i8", casting="unsafe") for each in pairs)
        order = offsets.argsort()
        starts = offsets[order] // BLOCK_BYTES * BLOCK_BYTES
        stops = np.maximum.accumulate(-(-(offsets + sizes)[order] // BLOCK_BYTES) * BLOCK_BYTES)
        breaks = starts[1:] > stops[:-1] + BLOCK_BYTES
        return starts[np.append(True, breaks)], stops[np.append(breaks, True)]

    def want(self, ranges: Ranges) -> None:
        self.wanted.append(ranges)
        vars(self).pop("stretches", None)

    def blocks(self, start: int, stop: int) -> Run:
        stop = -(-stop // BLOCK_BYTES) * BLOCK_BYTES
        return start // BLOCK_BYTES * BLOCK_BYTES, min(stop, self.version.size)


Piece = tuple[Opened, int, memoryview]
"""A place in an object, and the memory to fill from there."""


class Fetcher:
    """Blocking, and safe to call from many threads."""

    def __init__(self, extents: Extents) -> None:
        self.downloads = Downloads(extents.allowance)
        self._extents = extents
        self._held = extents.segments and HeldSegments(extents.segments)
        self._misses = 0
        self._last_answer = self.down_until = 0.0
        self._outage = Failure("", "")

    def close(self) -> None:
        self.downloads.close()
        if self._held:
            self._held.close()

    def open_soon(self, file: Opened) -> None:
        size, (head, tail, whole) = file.version.size, _ENDS[self._has_room]
        for run in [(0, size)] if size <= whole else [(0, head), (size - tail, size)]:
            self.read_soon(file, *run)

    def read_soon(self, file: Opened, start: int, stop: int) -> None:
        if 0 <= start < min(stop, file.version.size):
            self._cover(file, run := file.blocks(start, stop), run)

    def read_onward(self, file: Opened, start: int, target: memoryview) -> None:
        ahead = _grown(_FIRST_AHEAD_BYTES, file.misses, _MOST_AHEAD_BYTES[self._has_room])
        for _, at, part in _split([(file, start, target)]):
            run = file.blocks(at, at + len(part))
            found, missed = self._cover(file, run, file.blocks(at, max(run[1], run[0] + ahead)))
            file.misses += missed
            self._copy((file, at, part), found)

    def read(self, pieces: Iterable[Piece]) -> None:
        for lot in _lots(_split(pieces), self._extents.allowance.limit // _READS_IN_FLIGHT):
            started = [(some, self._start(some[0][0], run)) for run, some in _merged(lot)]
            for some, found in started:
                for piece in some:
                    self._copy(piece, found)

    @property
    def _has_room(self) -> bool:
        return bool(self._held and self._held.has_room)

    def _start(self, file: Opened, run: Run) -> list[Extent]:
        wide = run
        if file.wanted and self._has_room:
            span, (starts, stops) = _grown(BLOCK_BYTES, self._misses, REQUEST_BYTES), file.stretches
            at = starts.searchsorted(run[0], "right") - 1
            first = max(run[0] // span * span, int(starts[at]))
            last = min(-(-run[1] // span) * span, int(stops[at]))
            wide = file.blocks(min(first, run[0]), max(last, run[1]))
        found, missed = self._cover(file, run, wide)
        self._misses += missed
        return found

    def _cover(self, file: Opened, run: Run, wide: Run) -> tuple[list[Extent], bool]:
        found, new = self._extents.cover(file.key, run, wide, self)
        for extent in new:
            work = functools.partial(self._fetch, file, extent)
            self.downloads.submit(extent.stop - extent.start, work)
        return found, bool(new)

    def _fetch(self, file: Opened, extent: Extent) -> None:
        try:
            data = self._request(file, extent.start, extent.stop)
            outcome = (self._held and self._held.save(file.key, extent.start, data)) or data
        except BaseException as error:  # Its waiters must hear of even a panic in Rust.
            outcome = Failure.of(error).error()
        self._extents.settle(extent, outcome)

    def _request(self, file: Opened, start: int, stop: int) -> Any:
        """Once a request has used up its retries while no other got through, the rest fail at once.

        Else each of the thousands that a window waits for would take as long to learn the same.
        """
        began = time.monotonic()
        if self.downloads.closed:
            raise objects.abandoned(file.name)
        if began < self.down_until:
            raise self._outage.error()
        try:
            data = file.object.fetch(file.version, start, stop)
        except RemoteError as error:
            if self._last_answer < began:
                self._outage, self.down_until = Failure.of(error), time.monotonic() + _DOWN_SECONDS
            raise
        self._last_answer, self.down_until = time.monotonic(), 0.0
        return data

    def _copy(self, piece: Piece, found: Sequence[Extent]) -> None:
        file, offset, target = piece
        for extent in found:
            start, stop = max(offset, extent.start), min(offset + len(target), extent.stop)
            if start >= stop:
                continue
            part = target[start - offset : stop - offset]
            if (data := self._bytes(extent, start, stop)) is not None:
                part[:] = data
            else:
                run = file.blocks(start, stop)
                self._copy((file, start, part), self._cover(file, run, run)[0])

    def _bytes(self, extent: Extent, start: int, stop: int) -> Any:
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


def _split(pieces: Iterable[Piece]) -> Iterator[Piece]:
    for file, start, target in pieces:
        if start < 0 or start + len(target) > file.version.size:
            raise DamagedError(
                f"cannot read {file.name}: it ends before byte {start + len(target)}. "
                "Restore the file from a copy"
            )
        for at in range(0, len(target), 2 * REQUEST_BYTES):
            yield file, start + at, target[at : at + 2 * REQUEST_BYTES]


def _lots(pieces: Iterable[Piece], most: int) -> Iterator[list[Piece]]:
    lot, nbytes = [], 0
    for piece in pieces:
        lot.append(piece)
        if (nbytes := nbytes + len(piece[2]) + BLOCK_BYTES) >= most:
            yield lot
            lot, nbytes = [], 0
    yield lot


def _merged(pieces: list[Piece]) -> list[tuple[Run, list[Piece]]]:
    """Pieces that follow each other with at most a block between them share their requests."""
    groups: list[tuple[Run, list[Piece]]] = []
    for piece in pieces:
        file, offset, target = piece
        start, stop = file.blocks(offset, offset + len(target))
        if groups and groups[-1][1][0][0] is file:
            (first, last), some = groups[-1]
            if first <= start <= last + BLOCK_BYTES:
                some.append(piece)
                groups[-1] = (first, max(last, stop)), some
                continue
        groups.append(((start, stop), [piece]))
    return groups
