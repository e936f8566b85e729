"""Lets clients read the disk cache by themselves, through descriptors that the daemon lends.

They read a table's saved rows there (`client/saved_rows.py`), or datasets that the daemon has
copied from slow storage, byte for byte. Copies are for reads that nothing can predict, of data that
needs no decoding. Each user has one sparse temporary file of them, in which a data file's bytes
keep their distances. Nothing in it is ever replaced, and it goes with that user's last client.
"""

import contextlib
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor

import msgspec
import numpy as np

from h5prefetch.daemon.disk_cache import DiskCache
from h5prefetch.daemon.listener import Peer
from h5prefetch.errors import Error
from h5prefetch.model.arrays import round_up
from h5prefetch.model.strips import RowLayout
from h5prefetch.planner.window import Window
from h5prefetch.storage.cache_entry import DiskEntry, Key
from h5prefetch.storage.cache_folder import CacheFolder, Wanted
from h5prefetch.storage.cache_segment import PAGE, Segment, copy_marks_bytes, copy_pages
from h5prefetch.system.versions import Version, version_of
from h5prefetch.wire import protocol

_MOST_LINES = 1 << 18
"""The event loop stands still while they are listed. The next request brings more."""
_MOST_SEGMENTS = 64
"""Each is a descriptor in each worker. Rows of later ones are asked for as any others are."""
_THREADS = 8
_BLOCK_BYTES, _READ_BYTES = 16 << 20, 2 << 20
_QUICK_SECONDS = 2e-4

Opener = Callable[[bytes], int]
"""Opens a file with the client's rights."""


def lend_disk(window: Window, peer: Peer, known: dict[int, int]) -> protocol.DiskRows:
    """The segments of the window's first field, which hold nothing that the client may not read."""
    disk = window.lanes[0].disk if window.lanes else None
    if disk is None or disk.lost or not disk.layout.by_row:
        return protocol.DiskRows()
    table, layout, segments = window.lanes[0].table, disk.layout, {}
    for segment, lines in disk.file.lend(known, _MOST_LINES)[:_MOST_SEGMENTS]:
        with contextlib.suppress(OSError):
            if segment.number not in known:
                _lend(segment, peer)
            segments[segment.number] = lines.tobytes()
    if known or not segments:
        return protocol.DiskRows(segments=segments)
    rows = RowLayout(
        disk.file.seed,
        layout.cut_bytes.tolist(),
        *(each.tolist() for each in (table.starts, layout.first_band, table.row_bytes)),
        *(each.tolist() for each in (table.lead_shape, table.band_shape)),
    )
    return protocol.DiskRows(layout=msgspec.msgpack.encode(rows), segments=segments)


def _lend(segment: Segment, peer: Peer) -> None:
    """For reading only."""
    with open(f"/proc/self/fd/{segment.descriptor}", "rb", 0) as file:
        peer.send_descriptor(file.fileno())


class DiskCopies:
    """It lives on the event loop."""

    def __init__(self, cache: DiskCache, pool: Executor) -> None:
        self._cache, self._pool = cache, pool
        self._files: dict[int, CopyFile] = {}
        self._peers: set[Peer] = set()

    def join(self, peer: Peer) -> "CopyFile":
        self._peers.add(peer)
        if (uid := peer.credentials.uid) not in self._files:
            folder = self._cache.local or self._cache.folder
            self._files[uid] = CopyFile(folder if folder and folder.is_local else None)
        return self._files[uid]

    def leave(self, peer: Peer) -> None:
        self._peers.discard(peer)
        for uid in self._files.keys() - {each.credentials.uid for each in self._peers}:
            with contextlib.suppress(RuntimeError):  # The daemon is ending.
                self._pool.submit(self._files.pop(uid).close)


class CopyFile:
    """One user's. It blocks, and is safe to call from many threads."""

    def __init__(self, folder: CacheFolder | None) -> None:
        self._folder, self._lock = folder, threading.Lock()
        self._pool = ThreadPoolExecutor(_THREADS, "h5prefetch-copy")
        self._key = Key(os.urandom(16), os.urandom(16))
        self._taken: tuple[DiskEntry, Segment] | None = None
        self._shifts: dict[Version, int] = {}
        self._end = 0
        self._helps: dict[int, bool] = {}
        """By device."""
        self._blocks: dict[tuple[Version, int], Future[None]] = {}
        self._asked: set[tuple[Version, bytes]] = set()
        self._pending: deque[tuple[protocol.Stretch, list[Future[None]]]] = deque()
        self._done: list[tuple[Version, bytes, int]] = []

    def answer(self, request: protocol.CopyStretches, open_file: Opener) -> protocol.Copied:
        with self._lock:
            for stretch in request.stretches:
                if (key := (stretch.version, stretch.path)) not in self._asked:
                    self._asked.add(key)
                    with contextlib.suppress(OSError, RuntimeError, Error):
                        self._start(stretch, open_file)
            while self._pending and all(block.done() for block in self._pending[0][1]):
                stretch, blocks = self._pending.popleft()
                if not any(block.cancelled() or block.exception() for block in blocks):
                    version = stretch.version
                    self._done.append((version, stretch.path, self._shifts[version]))
            known = len(self._done) if request.known is None else request.known
            return protocol.Copied(self._done[known:], bool(self._pending))

    def lend(self, peer: Peer) -> None:
        assert self._taken is not None
        _lend(self._taken[1], peer)

    def close(self) -> None:
        with self._lock:
            self._pool.shutdown(wait=False, cancel_futures=True)
            folder, self._folder = self._folder, None
            if folder and self._taken:
                folder.leave(self._taken[0], keep=False)

    def _start(self, stretch: protocol.Stretch, open_file: Opener) -> None:
        version, size = stretch.version, stretch.version[2]
        folder, device = self._folder, version[0]
        if folder is None or not 0 < min(stretch.stop, size) - stretch.start <= folder.limit:
            return
        if device not in self._helps:
            with open(open_file(stretch.file), "rb", 0) as file:
                is_same = device == os.stat(folder.path).st_dev
                self._helps[device] = not (is_same and _is_quick(file.fileno()))
        if not self._helps[device] or stretch.stop > size:
            return
        if version not in self._shifts:
            self._shifts[version] = self._end + copy_marks_bytes(size)
            self._end = self._shifts[version] + round_up(size, PAGE)
        starts = range(stretch.start // _BLOCK_BYTES * _BLOCK_BYTES, stretch.stop, _BLOCK_BYTES)
        new = [start for start in starts if (version, start) not in self._blocks]
        sizes = [round_up(min(_BLOCK_BYTES, size - start), PAGE) for start in new]
        segment = self._grow(folder, sum(n + copy_marks_bytes(n) for n in sizes))
        for start in new:
            work = self._copy, segment, stretch, start, open_file
            self._blocks[version, start] = self._pool.submit(*work)
        self._pending.append((stretch, [self._blocks[version, start] for start in starts]))

    def _grow(self, folder: CacheFolder, nbytes: int) -> Segment:
        size = nbytes + (self._taken[1].size if self._taken else 0)
        entry = folder.take(Wanted(self._key, "copies of data on slow storage", size, size))
        if entry is None:
            raise OSError("there is no room")
        try:
            self._taken = self._taken or (entry, entry.draft())
        finally:
            if entry.users > 1 or not self._taken:
                folder.leave(entry, keep=False)
        self._taken[1].size = size
        return self._taken[1]

    def _copy(self, to: Segment, stretch: protocol.Stretch, first: int, open_file: Opener) -> None:
        shift, size = self._shifts[stretch.version], stretch.version[2]
        with open(open_file(stretch.file), "rb", 0) as file:
            for start in range(first, min(first + _BLOCK_BYTES, size), _READ_BYTES):
                stop = min(start + _READ_BYTES, size)
                data = np.frombuffer(os.pread(file.fileno(), stop - start, start), np.uint8)
                if (
                    len(data) < stop - start
                    or version_of(os.fstat(file.fileno())) != stretch.version
                ):
                    raise OSError("it has changed")
                to.check_room()
                to.write(*copy_pages(shift, size, start), data)


def _is_quick(descriptor: int) -> bool:
    """A mount may be slow whatever the page cache holds. Otherwise a copy beside it is no help."""

    def seconds() -> float:
        began = time.perf_counter()
        os.pread(descriptor, 1, 0)
        return time.perf_counter() - began

    return any(seconds() < _QUICK_SECONDS for _ in range(4))
