"""Which bytes of which objects have been fetched, or are on their way, for all clients together.

An extent is fetched once, however many threads and clients wait for it. It then stays in the disk
cache, or else among the most recent ones in memory. Nothing here does I/O.
"""

import bisect
import threading
from collections import OrderedDict, deque
from collections.abc import Iterable
from operator import attrgetter
from typing import Any

from h5prefetch.errors import Error
from h5prefetch.storage.cache_folder import CacheFolder
from h5prefetch.storage.remote.downloads import Allowance
from h5prefetch.storage.remote.segments import SegmentPlace, Segments

REQUEST_BYTES = 2 << 20
"""About what one connection carries in the time of a round trip. Longer runs go in parallel."""
_LEAST_BYTES, _MOST_BYTES, _BUDGET_SHARE = 16 << 20, 256 << 20, 8
"""For requests in flight: enough for 500 MB/s at 30 ms, and for a fast network card at 100 ms."""
_START, _STOP = attrgetter("start"), attrgetter("stop")

Run = tuple[int, int]
"""A start and a stop in an object."""


class ByteRange:
    """Once it has arrived it has `data`, a `place` or an `error`."""

    __slots__ = ("_arrival", "data", "error", "key", "owner", "place", "start", "stop")

    def __init__(self, key: bytes, start: int, stop: int, owner: object) -> None:
        """`owner` is whoever fetches it."""
        self.key, self.start, self.stop, self.owner = key, start, stop, owner
        self.data: Any = None
        self.place: SegmentPlace | None = None
        self.error: Error | None = None
        self._arrival = threading.Event() if owner else None

    def wait(self) -> None:
        if arrival := self._arrival:
            arrival.wait()

    def arrive(self) -> None:
        assert self._arrival is not None
        self._arrival.set()
        self._arrival = None


class ByteRanges:
    """Safe to call from many threads."""

    def __init__(self, budget: int = 1 << 29, folder: CacheFolder | None = None) -> None:
        self.allowance = Allowance(min(max(_LEAST_BYTES, budget // _BUDGET_SHARE), _MOST_BYTES))
        self.segments = Segments(folder) if folder else None
        self._lock = threading.Lock()
        self._objects: dict[bytes, list[ByteRange]] = {}
        """By key. They are in order, and do not overlap."""
        self._in_memory: OrderedDict[ByteRange, None] = OrderedDict()
        self._room = self.allowance.limit
        self._on_disk: deque[ByteRange] = deque()
        self._disk_room = 2 * folder.limit if folder else 0

    def cover(
        self, key: bytes, run: Run, wide: Run, owner: object
    ) -> tuple[list[ByteRange], list[ByteRange]]:
        """The extents that hold `run`, and the new ones, which `owner` must fetch and `settle`.

        A gap in `run` is filled as far as it goes on within `wide`.
        """
        (at, stop), new = run, []
        with self._lock:
            extents = self._objects.setdefault(key, [])
            if self.segments:
                _adopt(extents, key, self.segments.inherited(key))
            first = number = bisect.bisect_right(extents, at, key=_STOP)
            while at < stop:
                ceiling = extents[number].start if number < len(extents) else wide[1]
                if at < ceiling:
                    floor = max(wide[0], extents[number - 1].stop if number else 0)
                    gap = _cut(floor, min(ceiling, wide[1]))
                    extents[number:number] = made = [ByteRange(key, *each, owner) for each in gap]
                    new += made
                at, number = extents[number].stop, number + 1
            found = [each for each in extents[first:number] if each.stop > run[0]]
            for extent in found:
                if extent.data is not None:
                    self._in_memory.move_to_end(extent)
        return found, new

    def settle(self, extent: ByteRange, outcome: Any) -> None:
        """With its bytes, their `SegmentPlace` or an `Error`."""
        with self._lock:
            if isinstance(outcome, Error):
                extent.error = outcome
                self._remove(extent)
            elif isinstance(outcome, SegmentPlace):
                extent.place, extent.owner = outcome, None
                self._keep_on_disk(extent)
            else:
                extent.data, extent.owner = outcome, None
                self._keep_in_memory(extent)
        extent.arrive()

    def forget(self, extent: ByteRange) -> None:
        """For one whose place no longer holds it."""
        with self._lock:
            self._remove(extent)

    def _keep_in_memory(self, extent: ByteRange) -> None:
        self._in_memory[extent] = None
        self._room -= _cost(extent)
        while self._room < 0:
            oldest, _ = self._in_memory.popitem(last=False)
            self._room += _cost(oldest)
            self._remove(oldest)

    def _keep_on_disk(self, extent: ByteRange) -> None:
        """Nobody says when a segment is evicted, so forget what has long been written over."""
        self._on_disk.append(extent)
        self._disk_room -= _cost(extent)
        while self._disk_room < 0:
            oldest = self._on_disk.popleft()
            self._disk_room += _cost(oldest)
            self._remove(oldest)

    def _remove(self, extent: ByteRange) -> None:
        extents = self._objects.get(extent.key, [])
        at = bisect.bisect_left(extents, extent.start, key=_START)
        if extents[at : at + 1] == [extent]:
            del extents[at]
            if not extents:
                del self._objects[extent.key]


def _cost(extent: ByteRange) -> int:
    return extent.stop - extent.start + 512


def _cut(start: int, stop: int) -> list[Run]:
    return [(at, min(at + REQUEST_BYTES, stop)) for at in range(start, stop, REQUEST_BYTES)]


def _adopt(extents: list[ByteRange], key: bytes, places: Iterable[SegmentPlace]) -> None:
    for place in places:
        at = bisect.bisect_right(extents, place.start, key=_STOP)
        if at == len(extents) or place.stop <= extents[at].start:
            extents.insert(at, ByteRange(key, place.start, place.stop, None))
            extents[at].place = place
