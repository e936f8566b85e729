"""Fetched bytes in the disk cache, appended to a few large files.

A file for each object would not do: there may be a million objects, or one that is larger than the
disk. A segment starts with a list of what it holds. In a named folder, each run of bytes after that
starts with a checksum for each of its blocks, seeded by the object and the offset, so a wrong or
half-written entry can never pass. Only the daemon that made a segment appends to it, and any may
read it.
"""

import contextlib
import logging
import os
import struct
import threading
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

import imagecodecs
import numpy as np

from h5prefetch.model.arrays import Array
from h5prefetch.storage.cache_file import CacheFile, Label
from h5prefetch.storage.cache_folder import CacheFolder, listing

log = logging.getLogger(__name__)

BLOCK_BYTES = 32 << 10
"""The least that is fetched or verified. Changing it changes what a segment holds."""
_ABOUT = "(bytes fetched from remote files)"
_ENTRY = struct.Struct("<16sQQQ")
"""An object's key, the start and stop of the bytes in it, and their offset in the segment."""
_BYTES_AN_ENTRY = 8 << 10
_FIRST_SEGMENT_BYTES = 16 << 20
"""Later ones double, so that little room is reserved for little data, and few files for much."""
_MOST_SHARE = 8
"""A segment is what gets evicted, so it is at most one part in so many of the cache."""
_MOST_LOSSES = 3
_NEVER_MAKE = 1 << 62


@dataclass(eq=False)
class Segment:
    label: Label
    """Its version is its name too."""
    entries: int = 0
    end: int = 0


class Place(NamedTuple):
    """Where the bytes from `start` to `stop` of an object are kept."""

    start: int
    stop: int
    segment: Segment
    offset: int


class Segments:
    """Those of all clients. Blocking, and safe to call from many threads."""

    def __init__(self, folder: CacheFolder) -> None:
        self.folder, self.lock = folder, threading.Lock()
        self.last: Segment | None = None
        """The one that is being filled."""
        self.made_bytes = self.losses = 0
        self._seen: set[bytes] = set()
        self._found: defaultdict[bytes, list[Place]] = defaultdict(list)

    def look_around(self) -> None:
        """Learn what other daemons have left in a named folder."""
        with self.lock:
            for kept in listing(self.folder.path) if self.folder.named else ():
                label = kept.label
                if label and label.about == _ABOUT and label.version not in self._seen:
                    self._seen.add(label.version)
                    with contextlib.suppress(OSError, struct.error):
                        self._learn(kept.path, Segment(label))

    def inherited(self, key: bytes) -> list[Place]:
        """What `look_around` has found of an object, since the last call."""
        return self._found.pop(key, [])

    def make(self, least: int) -> CacheFile | None:
        """A new `last`, taken from the folder. The caller holds the lock."""
        size = min(max(_FIRST_SEGMENT_BYTES, self.made_bytes), self.folder.limit // _MOST_SHARE)
        least += _list_bytes(2 * least)
        name = os.urandom(16)
        if file := self.folder.take(name, Label(name, _ABOUT, max(size, least), 0), least):
            self.last = Segment(file.label, end=_list_bytes(file.label.nbytes))
            self.made_bytes += file.label.nbytes
            self._seen.add(name)
        return file

    def _learn(self, path: str, segment: Segment) -> None:
        with open(path, "rb") as file:
            entries = _ENTRY.iter_unpack(file.read(_list_bytes(segment.label.nbytes)))
        for key, start, stop, offset in entries:
            if start < stop and offset + stop - start <= segment.label.nbytes:
                self._found[key].append(Place(start, stop, segment, offset))


class HeldSegments:
    """Those that one client has used, which are not evicted until it leaves.

    A fault costs only speed: `save` and `load` then give None.
    """

    def __init__(self, segments: Segments) -> None:
        self._segments, self._folder = segments, segments.folder
        self._files: dict[Segment, CacheFile] = {}
        self._full = self._closed = False
        segments.look_around()

    @property
    def has_room(self) -> bool:
        return not self._full and self._segments.losses < _MOST_LOSSES

    def save(self, key: bytes, start: int, data: Any) -> Place | None:
        values = np.frombuffer(data, np.uint8)
        marks = _checksums(key, start, values if self._folder.named else values[:0])
        try:
            if (room := self._reserve(len(marks) + len(values))) is None:
                return None
            file, segment, number, offset = room
            entry = _ENTRY.pack(key, start, start + len(values), offset)
            _write(file, offset + len(marks), values)
            if self._folder.named:
                _write(file, offset, marks)
                _write(file, number * _ENTRY.size, np.frombuffer(entry, np.uint8))
        except OSError as error:
            if not self._full:
                log.warning("fetched bytes are no longer kept in %s: %s", self._folder.path, error)
            self._full = True
            return None
        return Place(start, start + len(values), segment, offset)

    def load(self, key: bytes, place: Place, start: int, stop: int) -> Array | None:
        file = None
        try:
            if (file := self._files.get(place.segment)) is None:
                with self._segments.lock:
                    if (file := self._hold(place.segment)) is None:
                        return None
            if self._folder.named:
                return _read_checked(file, key, place, start, stop)
            file.read_run(
                place.offset + start - place.start, values := np.empty(stop - start, "u1")
            )
            return values
        except OSError:
            self._lose(place.segment, file)
            return None

    def close(self) -> None:
        with self._segments.lock:
            self._closed = self._full = True
            while self._files:
                self._folder.leave(self._files.popitem()[1])

    def _reserve(self, nbytes: int) -> tuple[CacheFile, Segment, int, int] | None:
        with self._segments.lock:
            if not self.has_room:
                return None
            last = self._segments.last
            file = self._hold(last) if last and _fits(last, nbytes) else None
            if not (file and file.writable):
                file, last = self._segments.make(nbytes), self._segments.last
            if file is None or last is None:
                self._full = True
                return None
            self._files[last] = file
            last.entries, last.end = last.entries + 1, last.end + nbytes
            return file, last, last.entries - 1, last.end - nbytes

    def _hold(self, segment: Segment) -> CacheFile | None:
        """None if it has been evicted."""
        if segment not in self._files and not self._closed:
            label = segment.label
            if file := self._folder.take(label.version, label, _NEVER_MAKE):
                self._files[segment] = file
        return self._files.get(segment)

    def _lose(self, segment: Segment, file: CacheFile | None) -> None:
        with self._segments.lock:
            if self._segments.last is segment:
                self._segments.last = None
            if file and self._files.pop(segment, None):
                self._segments.losses += 1
                self._folder.drop(file)


def _read_checked(file: CacheFile, key: bytes, place: Place, start: int, stop: int) -> Array:
    skipped, count = (start - place.start) // BLOCK_BYTES, _blocks(place.stop - place.start)
    first = place.start + skipped * BLOCK_BYTES
    values = np.empty(min(_blocks(stop) * BLOCK_BYTES, place.stop) - first, np.uint8)
    marks = os.pread(file.descriptor, 4 * _blocks(len(values)), place.offset + 4 * skipped)
    done = os.preadv(file.descriptor, [values.data], place.offset + 4 * count + first - place.start)
    if done < len(values) or marks != _checksums(key, first, values).tobytes():
        raise OSError("a checksum is wrong")
    return values[start - first : stop - first]


def _fits(segment: Segment, nbytes: int) -> bool:
    size = segment.label.nbytes
    return segment.end + nbytes <= size and segment.entries * _ENTRY.size < _list_bytes(size)


def _list_bytes(segment_bytes: int) -> int:
    return (1 + segment_bytes // _BYTES_AN_ENTRY) * _ENTRY.size


def _blocks(nbytes: int) -> int:
    return -(-nbytes // BLOCK_BYTES)


def _checksums(key: bytes, start: int, values: Array) -> Array:
    seed = int.from_bytes(key[:4], "little") + start // BLOCK_BYTES
    blocks = (values.data[at : at + BLOCK_BYTES] for at in range(0, len(values), BLOCK_BYTES))
    marks = [imagecodecs.deflate_crc32(b, (seed + n) % 2**32) for n, b in enumerate(blocks)]
    return np.array(marks, "<u4").view(np.uint8)


def _write(file: CacheFile, offset: int, values: Array) -> None:
    file.write(np.array([offset]), np.array([len(values)]), np.array([0]), values)
