"""Which bytes of which objects have been fetched, or are on their way, for all clients together.

An extent is fetched once, however many threads and clients wait for it. It then stays in the disk
cache, or else among the most recent ones in memory.
"""

import bisect
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import Any, TypeVar

from h5prefetch.errors import Error, RemoteError
from h5prefetch.storage.cache_folder import CacheFolder
from h5prefetch.storage.remote.objects import MOST_REQUESTS
from h5prefetch.storage.remote.segments import SegmentPlace, Segments
from h5prefetch.system.threads import Pool

T = TypeVar("T")

REQUEST_BYTES = 2 << 20
"""About what one connection carries in the time of a round trip. Longer runs go in parallel."""
_LEAST_BYTES, _MOST_BYTES, _BUDGET_SHARE = 16 << 20, 256 << 20, 8
"""Of the allowance: enough for 500 MB/s at 30 ms, and for a fast network card at 100 ms."""
_QUEUED = 16 * MOST_REQUESTS
"""Each request that waits takes memory, and there may be a million files."""
_ALWAYS = 2
"""A client may have so many whatever the others hold, so that a stalled host stops no other."""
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
        self.allowance = min(max(_LEAST_BYTES, budget // _BUDGET_SHARE), _MOST_BYTES)
        """For the bytes that are kept in memory, and as much again for those in flight."""
        self.in_flight = 0
        self.segments = Segments(folder) if folder else None
        self.lock = threading.Lock()
        self._objects: dict[bytes, list[ByteRange]] = {}
        """By key. They are in order, and do not overlap."""
        self._in_memory: OrderedDict[ByteRange, None] = OrderedDict()
        self._room = self.allowance
        self._on_disk: deque[ByteRange] = deque()
        self._disk_room = 2 * folder.limit if folder else 0

    @property
    def room_in_flight(self) -> int:
        """While bytes go to disk, those in flight have the memory's allowance too."""
        return self.allowance + self._room - self.in_flight

    def cover(
        self, key: bytes, run: Run, wide: Run, owner: object
    ) -> tuple[list[ByteRange], list[ByteRange]]:
        """The extents that hold `run`, and the new ones, which `owner` must fetch and `settle`.

        A gap in `run` is filled as far as it goes on within `wide`.
        """
        (at, stop), new = run, []
        with self.lock:
            extents = self._objects.setdefault(key, [])
            if self.segments:
                _adopt(extents, key, self.segments.inherited(key))
            first = number = bisect.bisect_right(extents, at, key=_STOP)
            while at < stop:
                ceiling = extents[number].start if number < len(extents) else wide[1]
                if at < ceiling:
                    floor = max(wide[0], extents[number - 1].stop if number else 0)
                    gap = as_requests(floor, min(ceiling, wide[1]))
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
        with self.lock:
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
        with self.lock:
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


def as_requests(start: int, stop: int) -> list[Run]:
    return [(at, min(at + REQUEST_BYTES, stop)) for at in range(start, stop, REQUEST_BYTES)]


def _adopt(extents: list[ByteRange], key: bytes, places: Iterable[SegmentPlace]) -> None:
    for place in places:
        at = bisect.bisect_right(extents, place.start, key=_STOP)
        if at == len(extents) or place.stop <= extents[at].start:
            extents.insert(at, ByteRange(key, place.start, place.stop, None))
            extents[at].place = place


class Downloads:
    """One client's requests, which start in the order that they came in."""

    def __init__(self, ranges: ByteRanges) -> None:
        self.closed = False
        self._threads = Pool(MOST_REQUESTS, "h5prefetch-remote")
        self._ranges = ranges
        self._waiting: deque[tuple[int, Callable[[], None]]] = deque()
        self._running = 0

    @property
    def has_room(self) -> bool:
        """Whether another request would start at once."""
        return self._running < MOST_REQUESTS and self._ranges.room_in_flight >= REQUEST_BYTES

    def submit(self, nbytes: int, work: Callable[[], None]) -> None:
        """`work` is always called, even after `close`. It must not raise."""
        with self._ranges.lock:
            if not self.closed:
                self._waiting.append((nbytes, work))
                self._start()
                return
        work()

    def each(self, work: Callable[[T], object], items: Sequence[T]) -> None:
        """Make many small requests at once, and raise the first error."""
        if len(items) == 1:
            work(items[0])
            return
        for first in range(0, len(items), _QUEUED):
            with self._ranges.lock:
                if self.closed:
                    raise RemoteError("the client has gone")
                results = self._threads.map(work, items[first : first + _QUEUED])
            list(results)

    def close(self) -> None:
        with self._ranges.lock:
            self.closed = True
            waiting, self._waiting = self._waiting, deque()
        self._threads.shutdown(wait=False)
        for _, work in waiting:
            work()

    def _start(self) -> None:
        while self._waiting and self._running < MOST_REQUESTS:
            nbytes, work = self._waiting[0]
            if self._running >= _ALWAYS and nbytes > self._ranges.room_in_flight:
                return
            self._threads.submit(self._run, nbytes, work)
            self._waiting.popleft()
            self._running += 1
            self._ranges.in_flight += nbytes

    def _run(self, nbytes: int, work: Callable[[], None]) -> None:
        try:
            work()
        finally:
            with self._ranges.lock:
                self._running -= 1
                self._ranges.in_flight -= nbytes
                self._start()
