"""Where a table's finished rows are in the disk cache.

Strips (`model/strips.py`) are appended to a draft as they are decoded, in any order. A *line* of a
segment's index is a strip, its offset, and that of its checksums.
"""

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
from h5prefetch.storage.cache_entry import DiskEntry
from h5prefetch.storage.cache_segment import Segment

_MOST_FILES, _FILE_BYTES = 8, 512 << 20
"""The kernel lets one thread at a time write to a file, so a table has one for each so much."""

Measure = Callable[[Array], tuple[Array, Array]]
"""Gives the bytes and the number of blocks of each of some strips."""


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

    def __init__(self, entry: DiskEntry, count: int, measure: Measure) -> None:
        self.entry, self._measure, self.seed = entry, measure, entry.key.seed
        self.local: DiskEntry | None = None
        """On the node's own disk, if the entry is on a shared file system."""
        self.was_damaged = False
        """Whether the disk is to blame for a loss. Eviction by another daemon is no damage."""
        self.moved_bytes = 0
        """Written or copied. It is how other nodes know that this one gets on."""
        self._lock, self._making = threading.Lock(), threading.RLock()
        self._where = np.zeros((count, 3), np.int64)
        """By strip: its segment's descriptor or 0, its offset, and that of its checksums."""
        self._segments: dict[int, Segment] = {}
        self._given: dict[int, list[Array]] = {}
        """Both go by descriptor. Some of the strips that a segment was given may have moved on."""
        self._cut_to: dict[int, int] = {}
        self._drafts: dict[Segment, list[Array]] = {}
        """With the strips that have room in each."""
        self._open: list[Segment] = []
        """The drafts that take more."""
        self._opened_at = 0.0
        self._unfinished: dict[int, Unfinished] = {}

    def read(
        self, wanted: tuple[Array, ...], memory: Array, outputs: tuple[Any, ...], tally: Tally
    ) -> None:
        """As `Kernel.locate_blocks` and `read_blocks` describe."""
        with self._lock:
            blocks, nbytes = kernel.loops.locate_blocks(self.seed, self._where, *wanted)
            segments = self._segments.copy()
        if nbytes < 0:
            raise OSError("its space was given back")
        try:
            tally.read_seconds += kernel.loops.read_blocks(blocks, memory, outputs)
        except OSError:
            # The memory may be a slot, which its client can change or free at any time.
            for descriptor, *numbers, place in Blocks.lines(blocks).tolist():
                try:
                    data = segments[descriptor].read(*numbers)
                except OSError:
                    segments[descriptor].damaged = True
                    raise
                memory[place : place + len(data)] = data
            if outputs:
                raise
        tally.reads += len(blocks) // (8 * Blocks.COLUMNS)
        tally.disk_bytes_read += nbytes
        self._note_reads(blocks, segments, tally)

    def reserve(self, strips: Array, sizes: Array, blocks: Array) -> tuple[Segment, Array]:
        """Room for strips of these measures: a draft, and their lines for its index.

        The planner must have them as `SAVING` until `finish`, or the draft may be published.
        """
        edges = offsets(np.concatenate([sizes, MARK_BYTES * blocks]))
        nbytes, local = int(edges[-1]), self.local
        owner = local if local and local.stored + nbytes <= local.room else self.entry
        with self._making:
            while True:
                with self._lock:
                    self._open = [d for d in self._open if not d.cut and self._owner(d) is owner]
                    if len(self._open) >= self._open_at_once():
                        draft = min(self._open, key=lambda each: each.size)
                        edges += draft.size
                        draft.size += nbytes
                        self._drafts[draft].append(strips)
                        if self._is_full(draft):
                            self._open.remove(draft)
                        return draft, np.vstack([strips, edges[:-1].reshape(2, -1)]).T
                draft = owner.draft()
                with self._lock:
                    self._open.append(draft)
                    self._opened_at, self._drafts[draft] = time.monotonic(), []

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

    def count(self, nbytes: int) -> None:
        self.moved_bytes += nbytes

    def strips(self) -> Array:
        """All that can be read."""
        with self._lock:
            return joined([*map(self._held, self._segments)])

    def lend(self, known: dict[int, int], most: int) -> list[tuple[Segment, Array]]:
        """Each segment, with up to `most` lines of its index after those that are `known`.

        A strip that has moved on has -1 for its offset.
        """
        with self._lock:
            lent = []
            for descriptor, segment in self._segments.items():
                given = self._given[descriptor]
                given[:] = [np.concatenate(given)] if len(given) > 1 else given
                strips = given[0][known.get(segment.number, 0) :][:most]
                lines = self._where[strips]
                lines[lines[:, 0] != descriptor, 1] = -1
                lines[:, 0], most = strips, most - len(strips)
                lent.append((segment, lines))
            return lent

    def repair(self) -> bool:
        """Let go of what can no longer be read. Gives whether there was any."""
        lost = False
        for segment in {*self._segments.values(), *self._drafts}:
            if segment.cut and self._cut_to.get(segment.number) != segment.size:
                self._cut_to[segment.number], segment.damaged = segment.size, False
            elif segment.damaged:
                self.was_damaged |= segment.path is None or os.path.exists(segment.path)
                self._owner(segment).drop(segment)
                segment.cut, segment.size = True, 0
            else:
                continue
            self._forget(segment, segment.size)
            lost = True
        return lost

    def _open_at_once(self) -> int:
        return max(1, min(_MOST_FILES, self.entry.room // _FILE_BYTES))

    def _is_full(self, draft: Segment) -> bool:
        return False

    def _note_reads(self, blocks: bytes, segments: dict[int, Segment], tally: Tally) -> None:
        pass

    def _point(self, segment: Segment, lines: Array, *replaced: Segment) -> None:
        """At those strips that have no place yet, or one in a segment that is `replaced`."""
        now = self._where[lines[:, 0], 0]
        free = np.isin(now, [0, *(each.descriptor for each in replaced)]) if replaced else now == 0
        if len(lines := lines[free]) and not segment.cut:
            strips, descriptor = lines[:, 0].copy(), segment.descriptor
            self._segments[descriptor] = segment
            self._given.setdefault(descriptor, []).append(strips)
            self._where[strips, 0], self._where[strips, 1:] = descriptor, lines[:, 1:]

    def _held(self, descriptor: int) -> Array:
        strips = joined(self._given.get(descriptor, []))
        return np.compress(self._where[strips, 0] == descriptor, strips)

    def _close(self, draft: Segment) -> None:
        """It takes no more strips, not even those that it has room for."""
        self._drafts.pop(draft, None)
        self._open = [each for each in self._open if each is not draft]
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
                self._given.pop(segment.descriptor, None)

    def _owner(self, segment: Segment) -> DiskEntry:
        return self.local if self.local and segment.path is None else self.entry


def joined(strips: list[Array]) -> Array:
    return np.concatenate(strips) if strips else np.empty(0, np.int64)
