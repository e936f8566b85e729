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
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from h5prefetch.model.arrays import Array, offsets
from h5prefetch.model.status import Tally
from h5prefetch.model.strips import MARK_BYTES
from h5prefetch.native import kernel
from h5prefetch.native.runs import Blocks
from h5prefetch.storage.cache_entry import DiskEntry, NamedEntry
from h5prefetch.storage.cache_segment import Segment

_SEGMENTS, _SEGMENT_BYTES = 16, (8 << 20, 64 << 30)
"""A daemon that is alone cuts its room into about so many, within these sizes."""
_READ_BYTES = 256 << 10
"""What a shared file system could have sent in the time of a round trip."""
_NO_STRIPS: Array = np.empty(0, np.int64)


@dataclass(eq=False)
class Unfinished:
    """The place of a strip that takes two rounds, and what its writers have done so far."""

    draft: Segment
    offset: int
    marks: int
    slabs: dict[int, tuple[int, Array]] = field(default_factory=dict)
    """By first column: the column after the last, and each group's checksum."""
    order: tuple[Array, Array, Array] | None = None
    """How the slabs are put in order, once they are all there."""
    groups: set[int] = field(default_factory=set)
    """Those that are in order."""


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
        self._lock, self._looking, self._making = (
            threading.Lock(),
            threading.Lock(),
            threading.RLock(),
        )
        self._publishing = threading.Lock()
        self._where = np.zeros((count, 3), np.int64)
        """By strip: its segment's descriptor or 0, its offset, and that of its checksums."""
        self._published = np.zeros(count, bool)
        self._segments: dict[int, tuple[Segment, list[Array]]] = {}
        """By descriptor, with the strips that were given to each. Some may have moved on."""
        self._listed: dict[str, Array] = {}
        """The strips of each published segment."""
        self._cut_to: dict[int, int] = {}
        self._arrived: list[Array] = []
        self._drafts: dict[Segment, list[Array]] = {}
        """With the strips that have room in each."""
        self._open: Segment | None = None
        self._opened_at = 0.0
        self._unfinished: dict[int, Unfinished] = {}

    def read(
        self, strips: Array, blocks: Array, memory: Array, outputs: tuple[Any, ...], tally: Tally
    ) -> None:
        """As `Kernel.read_blocks`, for lines from `DiskLayout.blocks`."""
        with self._lock:
            where, segments = self._where.take(strips, axis=0), self._segments.copy()
        if not where[:, 0].all():
            raise OSError("its space was given back")
        blocks[:, : Blocks.SEED] += where
        blocks[:, Blocks.SEED] += self.seed
        try:
            tally.read_seconds += kernel.loops.read_blocks(blocks, memory, outputs)
        except OSError:
            # The memory may be a slot, which its client can change or free at any time.
            for descriptor, *numbers, place in blocks.tolist():
                try:
                    data = segments[descriptor][0].read(*numbers)
                except OSError:
                    segments[descriptor][0].damaged = True
                    raise
                memory[place : place + len(data)] = data
            if outputs:
                raise
        tally.reads += len(blocks)
        tally.disk_bytes_read += int(blocks[:, Blocks.SIZE].sum())
        if isinstance(self.entry, NamedEntry):
            counts = np.bincount(where[:, 0])
            sizes = np.bincount(where[:, 0], blocks[:, Blocks.SIZE])
            for descriptor in counts.nonzero()[0].tolist():
                segment, nbytes = segments[descriptor][0], int(sizes[descriptor])
                segment.read_cost += nbytes + int(counts[descriptor]) * _READ_BYTES
                tally.disk_bytes_from_others += 0 if segment.own else nbytes

    def reserve(self, strips: Array, sizes: Array, blocks: Array) -> tuple[Segment, Array]:
        """Room for strips of these measures: a draft, and their lines for its index.

        The planner must have them as `SAVING` until `finish`, or the draft may be published.
        """
        edges = offsets(np.concatenate([sizes, MARK_BYTES * blocks]))
        nbytes, local = int(edges[-1]), self.local
        owner = local if local and local.stored + nbytes <= local.room else self.entry
        least, most = _SEGMENT_BYTES
        full = min(most, max(least, self.entry.room // _SEGMENTS))
        with self._making:
            while True:
                with self._lock:
                    draft = self._open
                    if draft and not draft.cut and self._owner(draft) is owner:
                        edges += draft.size
                        draft.size += nbytes
                        self._drafts[draft].append(strips)
                        if isinstance(self.entry, NamedEntry) and draft.size >= full:
                            self._open = None
                        return draft, np.vstack([strips, edges[:-1].reshape(2, -1)]).T
                draft = owner.draft()
                with self._lock:
                    self._open, self._opened_at, self._drafts[draft] = draft, time.monotonic(), []

    def unfinished(self, strip: int) -> Unfinished:
        """An attempt that was given up leaves its place to the next."""
        with self._making:
            if (found := self._unfinished.get(strip)) is None or found.draft.cut:
                strips = np.array([strip])
                draft, lines = self.reserve(strips, *self._measure(strips))
                found = Unfinished(draft, *lines[0, 1:].tolist())
                with self._lock:
                    self._unfinished[strip] = found
            return found

    def finish(self, draft: Segment, lines: Array) -> None:
        """These strips are written, and can be read."""
        with self._lock:
            self._unfinished.pop(int(lines[0, 0]), None)
            if draft in self._drafts:
                self._point(draft, lines)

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
            for descriptor, (segment, given) in self._segments.items():
                given[:] = [np.concatenate(given)] if len(given) > 1 else given
                strips = given[0][known.get(segment.number, 0) :][:most]
                lines = self._where[strips]
                lines[lines[:, 0] != descriptor, 1] = -1
                lines[:, 0], most = strips, most - len(strips)
                lent.append((segment, lines))
            return lent

    def repair(self) -> None:
        """Let go of what can no longer be read."""
        with self._looking:
            known = {segment for segment, _ in list(self._segments.values())}
            for segment in known | {*self._drafts}:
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
            if time.monotonic() - self._opened_at >= seconds:
                self._open = None
            for draft, strips in self._drafts.items():
                if draft is not self._open and not are_saving(
                    np.concatenate([_NO_STRIPS, *strips])
                ):
                    self._close(draft)
                    return draft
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
            strips = self._held(draft.descriptor)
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
                if segment and segment.size <= min(room, segment.read_cost):
                    return segment
        return None

    def keep_locally(self, segment: Segment) -> None:
        assert self.local is not None
        segment.read_cost = 0
        with self._lock:
            strips = self._held(segment.descriptor)
            lines = self._where[strips]
        if len(strips):
            lines[:, 0] = strips
            copy, lines = self._copy(segment, lines, self.local)
            copy.own = segment.own
            with self._lock:
                self._point(copy, lines, segment.descriptor)
            self._forget(segment, 0)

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
            self._point(segment, lines, *(draft.descriptor for draft in self.entry.drafts.copy()))
            self._arrived.append(self._listed[name])

    def _point(self, segment: Segment, lines: Array, *replaced: int) -> None:
        """At those strips that have no place yet, or one in a segment that is `replaced`."""
        now = self._where[lines[:, 0], 0]
        lines = lines[np.isin(now, [0, *replaced]) if replaced else now == 0]
        if len(lines) and not segment.cut:
            strips = lines[:, 0].copy()
            self._segments.setdefault(segment.descriptor, (segment, []))[1].append(strips)
            self._where[strips, 0], self._where[strips, 1:] = segment.descriptor, lines[:, 1:]

    def _held(self, descriptor: int) -> Array:
        given = self._segments[descriptor][1] if descriptor in self._segments else []
        strips = np.concatenate([_NO_STRIPS, *given])
        return np.compress(self._where[strips, 0] == descriptor, strips)

    def _close(self, draft: Segment) -> None:
        """It takes no more strips, not even those that it has room for."""
        self._drafts.pop(draft, None)
        self._open = None if self._open is draft else self._open
        others = self._unfinished.items()
        self._unfinished = {strip: each for strip, each in others if each.draft is not draft}

    def _forget(self, segment: Segment, size: int) -> None:
        """The strips that do not end within `size`."""
        with self._lock:
            self._close(segment)
            strips = self._held(segment.descriptor)
            gone = self._where[strips, 2] + MARK_BYTES * self._measure(strips)[1] > size
            self._where[strips[gone], 0] = 0
            if gone.all():
                self._segments.pop(segment.descriptor, None)

    def _owner(self, segment: Segment) -> DiskEntry:
        return self.local if self.local and segment.path is None else self.entry
