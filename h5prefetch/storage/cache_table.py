"""Where a table's finished rows are in the disk cache, and how they get to a named folder.

Strips (`model/strips.py`) are appended to a draft as they are decoded, in any order. In a named
folder a draft is then published, less the strips that another daemon has published meanwhile.

Where the folder is on a shared file system and the node has a local disk, drafts are made on that,
so that the shared one sees only long writes. They stay there, and other nodes' segments join them
once reading them in place has cost as much as a copy would.
"""

import contextlib
import os
import threading
import time
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from h5prefetch.model.arrays import Array, distinct, offsets, run_edges
from h5prefetch.model.strips import MARK_BYTES, STRIP_SEEDS, StripBlocks
from h5prefetch.storage.cache_entry import DiskEntry, NamedEntry
from h5prefetch.storage.cache_segment import Runs, Segment, read_blocks

_SEGMENTS, _SEGMENT_BYTES = 16, (8 << 20, 64 << 30)
"""A daemon that is alone cuts its room into about so many, within these sizes."""
_READ_BYTES = 256 << 10
"""What a shared file system could have sent in the time of a round trip."""
_NO_STRIPS: Array = np.empty(0, np.int64)


class LocatedBlocks(NamedTuple):
    """Blocks to read. Each segment has those between two edges."""

    segments: list[Segment]
    edges: list[int]
    runs: Runs
    nbytes: int
    foreign_bytes: int
    """Those that other daemons decoded."""

    def read(self, first: int, stop: int, memory: Array) -> None:
        a, b = bisect_left(self.edges, first), bisect_left(self.edges, stop)
        read_blocks(self.segments[a:b], self.edges[a : b + 1], self.runs, memory)


@dataclass(eq=False)
class Unfinished:
    """The place of a strip that takes two rounds, and what its writers have done so far."""

    strip: int
    segment: Segment
    offset: int
    marks: int
    slabs: dict[int, tuple[int, Array]] = field(default_factory=dict)
    """By first column: the column after the last, and each group's checksum."""
    groups: set[int] = field(default_factory=set)
    """Those that are in order."""
    passes: dict[int, Any] = field(default_factory=dict)
    """How a group of so many rows is put in order."""


@dataclass(eq=False)
class _Draft:
    segment: Segment
    began: float = field(default_factory=time.monotonic)
    writers: int = 0
    unfinished: set[int] = field(default_factory=set)


class SavedTable:
    """Safe to call from many threads. Methods that touch the disk block, and raise OSError."""

    def __init__(
        self, entry: DiskEntry, count: int, measure: Callable[[Array], tuple[Array, Array]]
    ) -> None:
        """`measure` gives the bytes and the number of blocks of each of the `count` strips."""
        self.entry, self._measure, self.seed = entry, measure, entry.key.seed
        self.local: DiskEntry | None = None
        self.was_damaged = False
        """Whether the disk is to blame for a loss. Eviction by another daemon is no damage."""
        self.moved_bytes = 0
        """Written or copied. It is how other nodes know that this one gets on."""
        self._lock, self._making, self._looking = (threading.Lock() for _ in range(3))
        self._publishing = threading.Lock()
        self._where = np.zeros((count, 3), np.int64)
        """By strip: its segment's number or 0, its offset, and that of its checksums."""
        self._published = np.zeros(count, bool)
        self._segments: dict[int, tuple[Segment, list[Array]]] = {}
        """With the strips that were given to each, of which some may have moved on."""
        self._listed: dict[str, Array] = {}
        """The strips of each published segment."""
        self._cut_to: dict[int, int] = {}
        self._arrived: list[Array] = []
        self._drafts: list[_Draft] = []
        self._open: _Draft | None = None
        self._unfinished: dict[int, Unfinished] = {}

    def runs(self, blocks: StripBlocks, offsets: Array | int, marks: Array | int) -> Runs:
        """Given where each one's strip is, and its checksums."""
        seeds = blocks.strips * STRIP_SEEDS + blocks.numbers + self.seed
        marks = marks + MARK_BYTES * blocks.numbers
        return Runs(offsets + blocks.starts, blocks.sizes, blocks.places, marks, seeds)

    def locate(self, blocks: StripBlocks, passes: Sequence[int] | None = None) -> LocatedBlocks:
        """For reading these, all at once or from one of the `passes` up to the next."""
        with self._lock:
            where = self._where.take(blocks.strips, axis=0)
            if not where[:, 0].all():
                raise OSError("its space was given back")
            runs, numbers = self.runs(blocks, where[:, 1], where[:, 2]), where[:, 0]
            if passes is None:
                order = np.lexsort((runs.offsets, numbers))
                runs, numbers = runs.take(order), numbers.take(order)
            edges = run_edges(numbers) if passes is None else distinct(run_edges(numbers), passes)
            segments = [self._segments[number][0] for number in numbers[edges[:-1]].tolist()]
        sizes, bounds, foreign = np.add.reduceat(runs.sizes, edges[:-1]).tolist(), edges.tolist(), 0
        for segment, a, b, nbytes in zip(segments, bounds, bounds[1:], sizes, strict=False):
            segment.reads, segment.read_bytes = segment.reads + b - a, segment.read_bytes + nbytes
            foreign += 0 if segment.own else nbytes
        return LocatedBlocks(segments, bounds, runs, sum(sizes), foreign)

    def write(self, strips: Array, counts: Array, blocks: StripBlocks, memory: Array) -> None:
        """Whole strips, with so many blocks each."""
        draft, starts, marks = self._place(strips)
        try:
            runs = self.runs(blocks, starts.repeat(counts), marks.repeat(counts))
            draft.segment.write_blocks(runs, memory)
            with self._lock:
                self._point(draft.segment, np.stack([strips, starts, marks], 1))
        finally:
            with self._lock:
                draft.writers -= 1

    def unfinished(self, strip: int) -> Unfinished:
        """An attempt that was given up leaves its place to the next."""
        with self._making:
            if (found := self._unfinished.get(strip)) is None:
                draft, starts, marks = self._append(np.array([strip]))
                with self._lock:
                    found = Unfinished(strip, draft.segment, int(starts[0]), int(marks[0]))
                    self._unfinished[strip] = found
                    draft.unfinished.add(strip)
                    draft.writers -= 1
            return found

    def finish(self, done: Unfinished) -> None:
        with self._lock:
            if self._unfinished.get(done.strip) is done:
                del self._unfinished[done.strip]
                self._point(done.segment, np.array([[done.strip, done.offset, done.marks]]))
                for draft in self._drafts:
                    draft.unfinished.discard(done.strip)

    def strips(self) -> Array:
        """All that can be read. Those that `arrived` would give are among them."""
        with self._lock:
            self._arrived.clear()
            return np.concatenate([_NO_STRIPS, *map(self._held, self._segments)])

    def arrived(self) -> Array:
        """Those that have been found in the folder, since the last call."""
        with self._lock:
            found, self._arrived = self._arrived, []
        return np.concatenate([_NO_STRIPS, *found])

    def lend(self, known: dict[int, int], most: int) -> list[tuple[Segment, Array]]:
        """Each segment, with up to `most` lines of its index after those that are `known`.

        A strip that has moved on has -1 for its offset.
        """
        with self._lock:
            lent = []
            for number, (segment, given) in self._segments.items():
                given[:] = [np.concatenate(given)] if len(given) > 1 else given
                strips = given[0][known.get(number, 0) :][:most]
                lines = self._where[strips]
                lines[lines[:, 0] != number, 1] = -1
                lines[:, 0], most = strips, most - len(strips)
                lent.append((segment, lines))
            return lent

    def repair(self) -> None:
        """Let go of what can no longer be read."""
        with self._looking:
            known = {segment for segment, _ in list(self._segments.values())}
            for segment in known | {draft.segment for draft in self._drafts}:
                if segment.cut and self._cut_to.get(segment.number) != segment.size:
                    self._cut_to[segment.number], segment.damaged = segment.size, False
                elif segment.damaged:
                    self.was_damaged |= segment.path is None or os.path.exists(segment.path)
                    self._owner(segment).drop(segment)
                    segment.cut, segment.size = True, 0
                else:
                    continue
                self._forget(segment, segment.size)
                self._listed, self._published = {}, np.zeros(len(self._published), bool)

    def look(self) -> float:
        """Take note of what has been published since the last look. Gives the listing's time."""
        seconds, began = 0.0, time.monotonic()
        if isinstance(entry := self.entry, NamedEntry):
            with self._looking:
                entry.list()
                seconds = time.monotonic() - began
                entry.open_new()
                for name in sorted(entry.published.keys() - self._listed.keys()):
                    try:
                        index = entry.index(segment := entry.published[name])
                    except (OSError, KeyError):
                        entry.published.pop(name, None)  # Its bytes may be on their way.
                    else:
                        self._adopt(name, segment, np.frombuffer(index, np.int64).reshape(-1, 3))
        return seconds

    @property
    def has_drafts(self) -> bool:
        return bool(self._drafts)

    def next_draft(self, seconds: float, are_saving: Callable[[Array], bool]) -> Segment | None:
        """One to publish: nobody writes to it, and it is full or at least so old. It does no I/O.

        Call it on the thread that starts savings, since unfinished strips lose their places.
        """
        with self._lock:
            if self._open and time.monotonic() - self._open.began >= seconds:
                self._open = None
            for draft in self._drafts:
                if draft is self._open or draft.writers:
                    continue
                if not are_saving(np.array(list(draft.unfinished), np.int64)):
                    for strip in draft.unfinished:
                        del self._unfinished[strip]
                    self._drafts.remove(draft)
                    return draft.segment
        return None

    def publish(self, draft: Segment) -> None:
        with self._publishing:
            self._publish(draft)

    def await_copies(self) -> None:
        with self._publishing:
            pass

    def _publish(self, draft: Segment) -> None:
        entry = self.entry
        assert isinstance(entry, NamedEntry)
        self.look()
        with self._lock:
            strips = self._held(draft.number) if draft.number in self._segments else _NO_STRIPS
            lines = self._where[strips := strips[~self._published[strips]]]
        lines[:, 0], (sizes, blocks) = strips, self._measure(strips)
        if (
            draft.path
            and len(strips)
            and 4 * sizes.sum() >= 3 * draft.size - 4 * MARK_BYTES * blocks.sum()
        ):
            with contextlib.suppress(FileNotFoundError):  # Somebody took it for a dead node's.
                entry.publish(draft, lines)
                return self._adopt(os.path.basename(draft.path), draft, lines)
        if len(strips):
            copy, lines = self._copy(draft, lines, entry)
            try:
                entry.publish(copy, lines)
            except OSError:
                entry.drop(copy)
                raise
            self._adopt(os.path.basename(copy.path or ""), copy, lines)
        if draft.path:
            self._forget(draft, 0)
            entry.drop(draft)
        return None

    @property
    def is_published(self) -> bool:
        """Whether the folder has every strip."""
        return sum(map(len, list(self._listed.values()))) >= len(self._published) and bool(
            self._published.all()
        )

    def tidy(self) -> None:
        """Once all is published, whatever else is in the entry is of no use to anybody.

        Of segments with the same strips, every node keeps the first by name.
        """
        entry = self.entry
        assert isinstance(entry, NamedEntry)
        self.look()
        covered, useful = np.zeros_like(self._published), set()
        for name, strips in sorted(self._listed.items()):
            if not covered[strips].all():
                covered[strips] = True
                useful.add(name)
        for name in entry.names if covered.all() else ():
            if not (name in useful or name.endswith(".user")):
                entry.remove(name)

    def worth_copying(self) -> Segment | None:
        """One for `keep_locally`. It does no I/O."""
        if self.local:
            room = self.local.room - self.local.stored
            for name in list(self._listed):
                segment = (
                    self.entry.published.get(name) if isinstance(self.entry, NamedEntry) else None
                )
                if segment and segment.size <= min(
                    room, segment.read_bytes + segment.reads * _READ_BYTES
                ):
                    return segment
        return None

    def keep_locally(self, segment: Segment) -> None:
        assert self.local is not None
        segment.reads = segment.read_bytes = 0
        with self._lock:
            strips = self._held(segment.number) if segment.number in self._segments else _NO_STRIPS
            lines = self._where[strips]
        if len(strips):
            lines[:, 0] = strips
            copy, lines = self._copy(segment, lines, self.local)
            copy.own = segment.own
            with self._lock:
                self._point(copy, lines, segment.number)
            self._forget(segment, 0)

    def _place(self, strips: Array) -> tuple[_Draft, Array, Array]:
        with self._making:
            return self._append(strips)

    def _append(self, strips: Array) -> tuple[_Draft, Array, Array]:
        """Room for these strips and then their checksums. The draft has one more writer."""
        sizes, blocks = self._measure(strips)
        edges = offsets(np.concatenate([sizes, MARK_BYTES * blocks]))
        nbytes, local = int(edges[-1]), self.local
        owner = local if local and local.stored + nbytes <= local.room else self.entry
        least, most = _SEGMENT_BYTES
        full = min(most, max(least, self.entry.room // _SEGMENTS))
        while True:
            with self._lock:
                draft = self._open
                if draft and not draft.segment.cut and self._owner(draft.segment) is owner:
                    edges += draft.segment.size
                    draft.segment.size += nbytes
                    draft.writers += 1
                    if isinstance(self.entry, NamedEntry) and draft.segment.size >= full:
                        self._open = None
                    return draft, edges[: len(strips)], edges[len(strips) : -1]
            draft = _Draft(owner.draft())
            with self._lock:
                self._open = draft
                self._drafts.append(draft)

    def _copy(self, source: Segment, lines: Array, owner: DiskEntry) -> tuple[Segment, Array]:
        """A new draft with these strips alone, and its index."""
        lines = lines[lines[:, 1].argsort()]
        sizes, blocks = self._measure(lines[:, 0])
        sizes, copy = np.concatenate([sizes, MARK_BYTES * blocks]), owner.draft()
        try:
            copy.append(source, lines[:, 1:].T.ravel(), sizes, self.count)
        except OSError:
            owner.drop(copy)
            raise
        lines[:, 1:] = offsets(sizes)[:-1].reshape(2, -1).T
        return copy, lines

    def count(self, nbytes: int) -> None:
        self.moved_bytes += nbytes

    def _adopt(self, name: str, segment: Segment, lines: Array) -> None:
        """A published segment takes the place of drafts in the folder, and not of local ones."""
        with self._lock:
            strips = lines[:, 0]
            self._listed[name], self._published[strips] = strips.copy(), True
            self._point(segment, lines, *(draft.number for draft in self.entry.drafts.copy()))
            self._arrived.append(self._listed[name])

    def _point(self, segment: Segment, lines: Array, *replaced: int) -> None:
        """At those strips that have no place yet, or one in a segment that is `replaced`."""
        now = self._where[lines[:, 0], 0]
        lines = lines[np.isin(now, [0, *replaced]) if replaced else now == 0]
        if len(lines) and not segment.cut:
            strips = lines[:, 0].copy()
            self._segments.setdefault(segment.number, (segment, []))[1].append(strips)
            self._where[strips, 0], self._where[strips, 1:] = segment.number, lines[:, 1:]

    def _held(self, number: int) -> Array:
        strips = np.concatenate(self._segments[number][1])
        return np.compress(self._where[strips, 0] == number, strips)

    def _forget(self, segment: Segment, size: int) -> None:
        """The strips that do not end within `size`."""
        with self._lock:
            for draft in [each for each in self._drafts if each.segment is segment]:
                self._drafts.remove(draft)
                for strip in draft.unfinished:
                    del self._unfinished[strip]
            if self._open and self._open.segment is segment:
                self._open = None
            if segment.number in self._segments:
                strips = self._held(segment.number)
                gone = self._where[strips, 2] + MARK_BYTES * self._measure(strips)[1] > size
                self._where[strips[gone], 0] = 0
                if gone.all():
                    del self._segments[segment.number]

    def _owner(self, segment: Segment) -> DiskEntry:
        return self.local if self.local and segment.path is None else self.entry
