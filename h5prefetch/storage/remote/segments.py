"""Fetched bytes in the disk cache, appended to a few large segments.

A file for each object would not do: there may be a million objects, or one that is larger than the
disk. Each segment is an entry of its own, so that the least recently used can go. Each run of bytes
in it is followed by a checksum for each of its blocks, seeded by the object and the offset. In a
named folder, a segment is published when it is full or when a client leaves.
"""

import contextlib
import logging
import os
import threading
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from h5prefetch.model.arrays import Array, round_up
from h5prefetch.model.strips import MARK_BYTES
from h5prefetch.storage.cache_entry import DiskEntry, Key, NamedEntry, survey
from h5prefetch.storage.cache_folder import CacheFolder, Wanted
from h5prefetch.storage.cache_segment import Segment, seed_of

log = logging.getLogger(__name__)

BLOCK_BYTES = 4 << 10
"""The least that is fetched or verified. Changing it changes what a segment holds."""
_ABOUT = "(bytes fetched from remote files)"
_VERSION = b"fetched bytes, 1"
_LINE = np.dtype([("key", "V16"), ("start", "<i8"), ("stop", "<i8"), ("offset", "<i8")])
"""Of a segment's index."""
_FIRST_SEGMENT_BYTES = 16 << 20
"""Later ones double, so that little room is reserved for little data, and few files for much."""
_MOST_SHARE = 8
"""A segment is what gets evicted, so it is at most one part in so many of the cache."""
_MOST_LOSSES = 3


@dataclass(eq=False)
class KeptRanges:
    """What one entry holds."""

    key: Key
    room: int
    lines: list[tuple[bytes, int, int, int]] = field(default_factory=list)
    writers: int = 0


class SegmentPlace(NamedTuple):
    """Where the bytes from `start` to `stop` of an object are kept."""

    start: int
    stop: int
    batch: KeptRanges
    offset: int


class Segments:
    """Those of all clients. Blocking, and safe to call from many threads."""

    def __init__(self, folder: CacheFolder) -> None:
        self.folder, self.lock = folder, threading.Lock()
        self.last: KeptRanges | None = None
        """The one that is being filled."""
        self.made_bytes = self.losses = 0
        self._seen: set[Key] = set()
        self._found: defaultdict[bytes, list[SegmentPlace]] = defaultdict(list)

    def look_around(self) -> None:
        """Learn what other daemons have published in a named folder."""
        with self.lock:
            for kept in survey(self.folder.path) if self.folder.named else ():
                key = kept.key
                if (
                    key
                    and key.version == _VERSION
                    and key not in self._seen
                    and (label := kept.label)
                ):
                    self._seen.add(key)
                    batch = KeptRanges(key, kept.stored)
                    for name, start, stop, offset in np.frombuffer(label.index, _LINE).tolist():
                        self._found[name].append(SegmentPlace(start, stop, batch, offset))

    def inherited(self, key: bytes) -> list[SegmentPlace]:
        """What `look_around` has found of an object, since the last call."""
        return self._found.pop(key, [])

    def make(self, least: int) -> DiskEntry | None:
        """A new `last`, taken from the folder. The caller holds the lock."""
        size = min(max(_FIRST_SEGMENT_BYTES, self.made_bytes), self.folder.limit // _MOST_SHARE)
        key = Key(os.urandom(16), _VERSION)
        if entry := self.folder.take(Wanted(key, _ABOUT, max(size, least), least)):
            try:
                entry.contents = entry.draft()
            except OSError:
                self.folder.leave(entry, keep=False)
                raise
            self.last = KeptRanges(key, entry.room)
            self.made_bytes += entry.room
            self._seen.add(key)
        return entry

    def publish(self, batch: KeptRanges, entry: DiskEntry) -> None:
        """If it is neither `last` nor being written to. The caller holds the lock."""
        finished = batch is not self.last and not batch.writers and batch.lines
        if finished and isinstance(entry, NamedEntry) and entry.contents in entry.drafts:
            with contextlib.suppress(OSError):
                entry.publish(entry.contents, np.array(batch.lines, _LINE))
            batch.lines.clear()


class HeldSegments:
    """Those that one client has used, which are not evicted until it leaves.

    A fault costs only speed: `save` and `load` then give None.
    """

    def __init__(self, segments: Segments) -> None:
        self._segments, self._folder = segments, segments.folder
        self._entries: dict[KeptRanges, DiskEntry] = {}
        self._full = self._closed = False
        segments.look_around()

    @property
    def has_room(self) -> bool:
        """Not while nodes divide the decoding: each then needs only its own bytes, and once."""
        return not (self._full or self._folder.is_divided) and self._segments.losses < _MOST_LOSSES

    def save(self, key: bytes, start: int, data: Any) -> SegmentPlace | None:
        values, place = np.frombuffer(data, np.uint8), None
        try:
            if (room := self._reserve(len(values) + MARK_BYTES * _blocks(len(values)))) is None:
                return None
            batch, entry, segment, offset = room
            try:
                new = SegmentPlace(start, start + len(values), batch, offset)
                segment.check_room()
                segment.write(*_blocks_from(key, new, start), values)
                place = new
            finally:
                with self._segments.lock:
                    batch.writers -= 1
                    if place and self._folder.named:
                        batch.lines.append((key, place.start, place.stop, offset))
                    self._segments.publish(batch, entry)
        except OSError as error:
            if not self._full:
                log.warning("fetched bytes are no longer kept in %s: %s", self._folder.path, error)
            self._full = True
        return place

    def load(self, key: bytes, place: SegmentPlace, start: int, stop: int) -> Array | None:
        entry = None
        try:
            if (entry := self._entries.get(place.batch)) is None:
                with self._segments.lock:
                    entry = self._hold(place.batch)
            if entry is None or (segment := entry.contents) is None:
                return None
            first = start - (start - place.start) % BLOCK_BYTES
            size = min(round_up(stop - first, BLOCK_BYTES), place.stop - first)
            values: Array = segment.read(*_blocks_from(key, place, first), size)
            return values[start - first : stop - first]
        except OSError:
            self._lose(place.batch, entry)
            return None

    def close(self) -> None:
        with self._segments.lock:
            self._closed = self._full = True
            if self._folder.named and self._segments.last in self._entries:
                self._segments.last = None
            while self._entries:
                batch, entry = self._entries.popitem()
                self._segments.publish(batch, entry)
                self._folder.leave(entry)

    def _reserve(self, nbytes: int) -> tuple[KeptRanges, DiskEntry, Segment, int] | None:
        with self._segments.lock:
            if not self.has_room:
                return None
            last = self._segments.last
            entry = self._hold(last) if last else None
            segment = entry and entry.contents
            if not (entry and segment and not segment.cut and segment.size + nbytes <= entry.room):
                self._segments.last = None
                if last and entry:
                    self._segments.publish(last, entry)
                entry, last = self._segments.make(nbytes), self._segments.last
            if entry is None or last is None:
                self._full = True
                return None
            self._entries[last], segment = entry, entry.contents
            last.writers, segment.size = last.writers + 1, segment.size + nbytes
            return last, entry, segment, segment.size - nbytes

    def _hold(self, batch: KeptRanges) -> DiskEntry | None:
        """None if it has been evicted."""
        if batch not in self._entries and not self._closed:
            wanted = Wanted(batch.key, _ABOUT, batch.room, batch.room)
            if entry := self._folder.take(wanted, make=False):
                if isinstance(entry, NamedEntry) and entry.contents is None:
                    entry.open_new()
                    entry.contents = next(iter(entry.published.values()), None)
                self._entries[batch] = entry
        return self._entries.get(batch)

    def _lose(self, batch: KeptRanges, entry: DiskEntry | None) -> None:
        with self._segments.lock:
            if self._segments.last is batch:
                self._segments.last = None
            if entry and (segment := entry.contents) and not (segment.cut and segment.size):
                self._segments.losses += not segment.cut
                entry.contents = None
                entry.drop(segment)


def _blocks_from(key: bytes, place: SegmentPlace, first: int) -> tuple[int, int, int, int]:
    """The `Blocks` from the one that starts at `first`."""
    number = (first - place.start) // BLOCK_BYTES
    marks = place.offset + place.stop - place.start + number * MARK_BYTES
    seed = seed_of(key) + place.start + number
    return place.offset + number * BLOCK_BYTES, marks, seed, BLOCK_BYTES


def _blocks(nbytes: int) -> int:
    return -(-nbytes // BLOCK_BYTES)
