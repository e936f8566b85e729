"""One client's reads: how much to fetch for each, and the copy of the bytes into their places.

A request costs a round trip whatever its size, so a read that misses fetches more than it needs,
and the more so the longer misses go on. Data is widened only while the disk cache has room to keep
it, and only over bytes that the client's fields are stored in.
"""

import functools
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from h5prefetch.errors import Failure, RemoteError
from h5prefetch.model.arrays import Array
from h5prefetch.storage.remote import objects
from h5prefetch.storage.remote.downloads import Downloads
from h5prefetch.storage.remote.extents import REQUEST_BYTES, ByteRange, ByteRanges, Run
from h5prefetch.storage.remote.pieces import NEAR_BYTES, Group, OpenObject, Piece, groups, stretches
from h5prefetch.storage.remote.segments import HeldSegments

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


class Fetcher:
    """Blocking, and safe to call from many threads."""

    def __init__(self, extents: ByteRanges) -> None:
        self.downloads = Downloads(extents.allowance)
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
            starts, stops = stretches([lambda: (offsets, sizes)])
            for start, stop in zip(starts.tolist(), stops.tolist(), strict=True):
                if start < min(stop, file.version.size):
                    self._start(file, start, stop)

    def read_onward(self, file: OpenObject, start: int, target: memoryview) -> None:
        room = self._has_room
        ahead = _grown(_FIRST_AHEAD_BYTES[room], file.misses, _MOST_AHEAD_BYTES[room])
        for group in groups([(file, start, target)]):
            run = file.blocks(group.start, group.stop)
            found, missed = self._cover(file, run, file.blocks(run[0], max(run[1], run[0] + ahead)))
            file.misses += missed
            self._copy(group, group.start, group.stop, found)

    def read(self, pieces: Iterable[Piece]) -> None:
        started: deque[tuple[Group, list[ByteRange]]] = deque()
        room = self._extents.allowance.limit // _READS_IN_FLIGHT
        for group in groups(pieces):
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
        wide = run = file.blocks(start, stop)
        if file.wanted and self._has_room:
            wide = file.widened(run, _grown(NEAR_BYTES, self._misses, REQUEST_BYTES))
        found, missed = self._cover(file, run, wide)
        self._misses += missed
        return found

    def _cover(self, file: OpenObject, run: Run, wide: Run) -> tuple[list[ByteRange], bool]:
        found, new = self._extents.cover(file.key, run, wide, self)
        for extent in new:
            work = functools.partial(self._fetch, file, extent)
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

    def _copy(self, group: Group, first: int, last: int, found: Sequence[ByteRange]) -> None:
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
