"""How a table's drafts get to a named folder, and how other daemons' segments come from there.

A draft is published less the strips that another daemon has published meanwhile.

Where the folder is on a shared file system and the node has a local disk, drafts are made on that,
so that the shared one sees only long writes. They stay there, and other nodes' segments join them
once reading them in place has cost as much as a copy would.
"""

import contextlib
import os
import threading
import time
from collections.abc import Callable

import numpy as np

from h5prefetch.model.arrays import Array, offsets
from h5prefetch.model.status import Tally
from h5prefetch.model.strips import MARK_BYTES
from h5prefetch.native.runs import Blocks
from h5prefetch.storage.cache_entry import DiskEntry, NamedEntry
from h5prefetch.storage.cache_segment import Segment
from h5prefetch.storage.cache_table import Measure, SavedTable, joined

_SEGMENTS, _SEGMENT_BYTES = 16, (8 << 20, 64 << 30)
"""A daemon that is alone cuts its room into about so many, within these sizes."""
_READ_BYTES = 256 << 10
"""What a shared file system could have sent in the time of a round trip."""


class NamedTable(SavedTable):
    entry: NamedEntry

    def __init__(self, entry: NamedEntry, count: int, measure: Measure) -> None:
        super().__init__(entry, count, measure)
        self._looking, self._publishing = threading.Lock(), threading.Lock()
        self._published = np.zeros(count, bool)
        self._listed: dict[str, Array] = {}
        """The strips of each published segment."""
        self._arrived: list[Array] = []

    @property
    def has_drafts(self) -> bool:
        return bool(self._drafts)

    @property
    def is_published(self) -> bool:
        """Whether the folder has every strip."""
        return bool(self._published.all())

    def strips(self) -> Array:
        """Those that `arrived` would give are among them."""
        self.look()
        self.arrived()
        return super().strips()

    def arrived(self) -> Array:
        """The strips that have been found in the folder, since the last call."""
        with self._lock:
            found, self._arrived = self._arrived, []
        return joined(found)

    def repair(self) -> bool:
        with self._looking:
            if lost := super().repair():
                self._listed, self._published = {}, np.zeros(len(self._published), bool)
        return lost

    def look(self) -> float:
        """Take note of what has been published since the last look. Gives the listing's time."""
        entry, began = self.entry, time.monotonic()
        with self._looking:
            entry.list()
            seconds = time.monotonic() - began
            entry.open_new()
            for name in sorted(entry.published.keys() - self._listed.keys()):
                try:
                    index = (segment := entry.published[name]).label(self.seed).index
                except (OSError, KeyError):
                    entry.published.pop(name, None)  # Its bytes may be on their way.
                else:
                    self._adopt(segment, np.frombuffer(index, np.int64).reshape(-1, 3))
        return seconds

    def next_draft(self, seconds: float, are_saving: Callable[[Array], bool]) -> Segment | None:
        """One to publish: nobody writes to it, and it is full or at least so old. It does no I/O.

        Call it on the thread that starts savings, since unfinished strips lose their places.
        """
        with self._lock:
            if time.monotonic() - self._opened_at >= seconds:
                self._open.clear()
            for draft, strips in self._drafts.items():
                if draft not in self._open and not are_saving(joined(strips)):
                    self._close(draft)
                    return draft
        return None

    def publish(self, *drafts: Segment) -> None:
        """It also waits for any that another thread is publishing."""
        with self._publishing:
            for draft in drafts:
                self._publish(draft)

    def tidy(self) -> None:
        """Once all is published, whatever else is in the entry is of no use to anybody.

        Of segments with the same strips, every node keeps the first by name.
        """
        self.look()
        covered, useful = np.zeros_like(self._published), set()
        for name, strips in sorted(self._listed.items()):
            if not covered[strips].all():
                covered[strips] = True
                useful.add(name)
        for name in self.entry.names if covered.all() else ():
            if not (name in useful or name.endswith(".user")):
                self.entry.remove(name)

    def worth_copying(self) -> Segment | None:
        """One for `keep_locally`. It does no I/O."""
        if not self.local:
            return None
        room, segments = self.local.room - self.local.stored, self.entry.published.copy().values()
        return next((each for each in segments if 0 < each.size <= min(room, each.read_cost)), None)

    def keep_locally(self, segment: Segment) -> None:
        assert self.local is not None
        segment.read_cost = 0
        if len(lines := self._index(segment)):
            copy, lines = self._copy(segment, lines, self.local)
            copy.own = segment.own
            with self._lock:
                self._point(copy, lines, segment)
            self._forget(segment, 0)

    def _open_at_once(self) -> int:
        """Each would be one more segment for every node to open."""
        return 1

    def _is_full(self, draft: Segment) -> bool:
        least, most = _SEGMENT_BYTES
        return draft.size >= min(most, max(least, self.entry.room // _SEGMENTS))

    def _note_reads(self, blocks: bytes, segments: dict[int, Segment], tally: Tally) -> None:
        descriptors, sizes = Blocks.lines(blocks).T[[Blocks.DESCRIPTOR, Blocks.SIZE]]
        counts, sizes = np.bincount(descriptors), np.bincount(descriptors, sizes)
        for descriptor in counts.nonzero()[0].tolist():
            segment, nbytes = segments[descriptor], int(sizes[descriptor])
            segment.read_cost += nbytes + int(counts[descriptor]) * _READ_BYTES
            tally.disk_bytes_from_others += 0 if segment.own else nbytes

    def _publish(self, draft: Segment) -> None:
        """As it is, if it lies in the folder and most of it is new there. Otherwise by a copy."""
        self.look()
        lines = self._index(draft)
        lines = lines[~self._published[lines[:, 0]]]
        if draft.path and 4 * self._sizes(lines).sum() > 3 * draft.size:
            with contextlib.suppress(FileNotFoundError):  # Somebody took it for a dead node's.
                self.entry.publish(draft, lines)
                self._adopt(draft, lines)
                return
        if len(lines):
            copy, lines = self._copy(draft, lines, self.entry)
            try:
                self.entry.publish(copy, lines)
            except OSError:
                self.entry.drop(copy)
                raise
            self._adopt(copy, lines)
        if draft.path:
            self._forget(draft, 0)
            self.entry.drop(draft)

    def _index(self, segment: Segment) -> Array:
        """Of the strips that are read from it."""
        with self._lock:
            lines: Array = self._where[strips := self._held(segment.descriptor)]
        lines[:, 0] = strips
        return lines

    def _sizes(self, lines: Array) -> Array:
        """Of each strip, and then of each one's checksums."""
        sizes, blocks = self._measure(lines[:, 0])
        return np.concatenate([sizes, MARK_BYTES * blocks])

    def _copy(self, source: Segment, lines: Array, owner: DiskEntry) -> tuple[Segment, Array]:
        """A new draft with these strips alone, and its index."""
        lines = lines[lines[:, 1].argsort()]
        sizes, copy = self._sizes(lines), owner.draft()
        try:
            copy.append(source, lines[:, 1:].T.ravel(), sizes, self.count)
        except OSError:
            owner.drop(copy)
            raise
        lines[:, 1:] = offsets(sizes)[:-1].reshape(2, -1).T
        return copy, lines

    def _adopt(self, segment: Segment, lines: Array) -> None:
        """A published segment takes the place of drafts in the folder, and not of local ones."""
        with self._lock:
            strips = self._listed[os.path.basename(segment.path or "")] = lines[:, 0].copy()
            self._published[strips] = True
            self._point(segment, lines, *self.entry.drafts)
            self._arrived.append(strips)
