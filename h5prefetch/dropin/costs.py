"""Who should make a read: by the chunks that it touches, and by how long storage makes us wait."""

import enum
import resource
import time
from collections import defaultdict, deque
from collections.abc import Callable
from math import prod

from h5prefetch.dropin import decoding
from h5prefetch.dropin.files import Note
from h5prefetch.dropin.knowledge import Knowledge
from h5prefetch.dropin.reads import Family, Read, bounds
from h5prefetch.model.arrays import Array

_CHUNK_SECONDS = 5e-6
_FILTER_RATES = {1: 3e8, 4: 2e8, 6: 3e8, 307: 3e7, 32000: 6e8, 32013: 2e8}
"""h5py's decoded bytes a second for gzip, szip, scale-offset, bzip2, LZF and ZFP."""
_OTHER_FILTER_RATE = 1.5e9
_PREFETCHED_SECONDS = 1e-4
"""What the daemon must save on a read that it prefetches."""
ASKED_SECONDS = 1e-3
"""The same for a read that is a request of its own."""
_FIRST_VISIT_SECONDS = 0.02
"""The same for a dataset's first read, which may be its only one, and which it must decode too."""
_TRIAL_READS = 8
"""Enough to see whether a loop stays in the chunks that h5py has just decoded."""
_STALL_SECONDS = 3e-4


class Route(enum.Enum):
    CACHE = enum.auto()
    HERE = enum.auto()
    DAEMON = enum.auto()


def touched(read: Read) -> int:
    chunks = 1
    for pick, size in zip(read.picks, read.source.chunks, strict=True):
        if not isinstance(pick, int):
            chunks *= min(len(pick), pick[-1] // size - pick[0] // size + 1)
    return chunks


def wasted_seconds(read: Read) -> float:
    """What h5py spends on values that are not wanted. The daemon would have to decode the rest."""
    source, chunks = read.source, touched(read)
    decoded = chunks * prod(map(min, source.chunks, source.shape)) * source.dtype.itemsize
    if decoded < 2 * read.nbytes:
        return 0.0
    each = sum(1 / _FILTER_RATES.get(stage.id, _OTHER_FILTER_RATE) for stage in source.filters)
    return (decoded - read.nbytes) * each + chunks * _CHUNK_SECONDS * (
        chunks > decoding.MOST_CHUNKS
    )


class Judge:
    """For chunked data. A family's first reads show whether h5py's cache serves them."""

    def __init__(self, knowledge: Knowledge) -> None:
        self._knowledge = knowledge
        self._trials: defaultdict[Family, list[bool]] = defaultdict(list)

    def route(self, read: Read, note: Note, wasted: float) -> Route:
        source, new, note.new = read.source, note.new, False
        if (cached := self._knowledge.loader.get(("cached", source.family))) is None:
            trials = self._trials[source.family]
            trials.append(_is_cached(read, note))
            if len(trials) > _TRIAL_READS:
                cached = 2 * sum(trials) > len(trials)
                self._knowledge.learn(None, ("cached", source.family), cached)
        if cached is not False and _fits(read):
            return Route.CACHE if cached else Route.HERE
        least = _FIRST_VISIT_SECONDS if new else _PREFETCHED_SECONDS
        return Route.DAEMON if wasted > least else Route.HERE


def _fits(read: Read) -> bool:
    source = read.source
    return touched(read) * prod(source.chunks) * source.dtype.itemsize <= source.cache_bytes


def _is_cached(read: Read, note: Note) -> bool:
    source, before = read.source, note.last_chunks
    edges = zip(map(bounds, read.picks), source.chunks, strict=True)
    note.last_chunks = [(start // size, (stop - 1) // size) for (start, stop), size in edges]
    whole = prod(source.shape) * source.dtype.itemsize <= source.cache_bytes
    return before is not None and bool(source.filters) and (whole or before == note.last_chunks)


class Gauge:
    """Whether one storage keeps reads waiting."""

    def __init__(self) -> None:
        self._stalls: deque[bool] = deque(maxlen=8)
        self._slow_until = 0.0
        self.quick_in: object = None
        """The batch in which it last proved quick, and need not be timed again."""

    @property
    def slow(self) -> bool:
        """Prefetched reads are not timed, so the verdict lapses: the page cache may have filled."""
        if self._slow_until and time.monotonic() > self._slow_until:
            self._slow_until = 0.0
            self._stalls.clear()
        return bool(self._slow_until)

    def time(self, read: Callable[[], Array], batch: object) -> Array:
        before = _clocks()
        values = read()
        idle, preempted = (now - then for now, then in zip(_clocks(), before, strict=True))
        if not preempted:
            self._stalls.append(idle > _STALL_SECONDS)
            if sum(self._stalls) > 4 and not self._slow_until:
                self._slow_until = time.monotonic() + min(10, 1 + 200 * idle)
            self.quick_in = None if self.slow or idle > _STALL_SECONDS else batch
        return values


def _clocks() -> tuple[float, int]:
    preemptions = resource.getrusage(resource.RUSAGE_THREAD).ru_nivcsw
    return time.perf_counter() - time.thread_time(), preemptions
