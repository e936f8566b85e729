"""Tells a file that was only touched from one that was rewritten, in the middle of an epoch.

`chmod`, and `cp -p` of a file with the same size and time, both change only the change time. On
either, the daemon hangs up and the client opens its files again, naming the edition that it had.
It goes on only where something shows that the values stayed: inotify saw attributes change and no
write, or, where inotify saw nothing, the same inode has another mode, owner or number of links.
"""

import array
import asyncio
import hashlib
import os
import secrets
from collections import defaultdict
from concurrent.futures import Executor
from itertools import islice

from h5prefetch.errors import ChangedError
from h5prefetch.model.layout import Stamp
from h5prefetch.model.urls import is_url
from h5prefetch.system.libc import Inotify

_MODIFY, _ATTRIB, _CLOSE_WRITE, _MOVED_TO, _CREATE = 0x2, 0x4, 0x8, 0x80, 0x100
_WRITTEN = _MODIFY | _CLOSE_WRITE | _MOVED_TO | _CREATE
_OVERFLOW, _EXCL_UNLINK = 0x4000, 0x4000000
_WATCHED = _ATTRIB | _WRITTEN | _EXCL_UNLINK
"""The last leaves out temporary files, such as those of the disk cache."""
_MOST_FOLDERS = 1024
"""All of a user's programs share a limit, which is 8,192 on older kernels."""
_AWAY_SECONDS = 3600.0
"""How long a client may be in its step before it notices that the daemon has hung up."""
_DIGEST_BYTES = 8


class Edition:
    """One window's files, and what has happened to them since it was opened."""

    def __init__(self, stamps: list[Stamp], inotify: Inotify) -> None:
        """It blocks."""
        self.stamps = {stamp.path: stamp for stamp in stamps if not is_url(stamp.path)}
        self.events: defaultdict[bytes, int] = defaultdict(int)
        self.overflowed = False
        ordered = [self.stamps[path] for path in sorted(self.stamps)]
        self.status = _digest([stamp.status_mark for stamp in ordered])
        self.access = _digest([stamp.access_mark for stamp in ordered])
        self.name = self.status + self.access + secrets.token_bytes(_DIGEST_BYTES)
        folders = islice({path.rpartition(b"/")[0] + b"/" for path in self.stamps}, _MOST_FOLDERS)
        self.folders = {inotify.watch(each, _WATCHED): each for each in folders}
        self.folders.pop(-1, None)

    def was_only_touched(self, now: Stamp) -> bool:
        then, events = self.stamps.get(now.path, now), self.events.get(now.path, 0)
        if then.is_like(now):
            return True
        if events & _WRITTEN:
            return False
        if events and not self.overflowed:
            return True
        return then.instance_mark == now.instance_mark and then.access_mark != now.access_mark


class Editions:
    """It lives on the event loop."""

    def __init__(self, pool: Executor) -> None:
        self._pool, self._loop = pool, asyncio.get_running_loop()
        self._editions: dict[bytes, Edition] = {}
        self._inotify = Inotify()
        self._watches: set[int] = set()
        self._opening = 0
        if self._inotify.descriptor >= 0:
            self._loop.add_reader(self._inotify.descriptor, self._note_events)

    async def open(self, stamps: list[Stamp], resumes: bytes) -> Edition:
        """Raises unless the files have the values of the edition that it `resumes`, if any."""
        self._opening += 1
        try:
            new = await self._loop.run_in_executor(self._pool, Edition, stamps, self._inotify)
        finally:
            self._opening -= 1
        self._watches |= new.folders.keys()
        self._note_events()
        self._editions[new.name] = new
        try:
            self._follow(resumes, new)
        except ChangedError:
            self._forget(new.name)
            raise
        finally:
            self._forget(resumes)
        return new

    def close(self, edition: Edition, resumable: bool) -> None:
        if resumable:
            self._loop.call_later(_AWAY_SECONDS, self._forget, edition.name)
        else:
            self._forget(edition.name)

    def _follow(self, resumes: bytes, new: Edition) -> None:
        if (old := self._editions.get(resumes)) is None:
            # Another daemon gave that name, and its digests are all that there is to go by.
            status, access = resumes[:_DIGEST_BYTES], resumes[_DIGEST_BYTES : 2 * _DIGEST_BYTES]
            if status != new.status and access == new.access:
                raise _rewritten(max(new.stamps.values(), key=lambda stamp: stamp.status_mark))
            return
        for path, stamp in new.stamps.items():
            if not old.was_only_touched(stamp):
                raise _rewritten(stamp)
            if path in old.events and old.stamps[path].is_like(stamp):
                new.events[path] = old.events[path]  # Since it was described.

    def _forget(self, name: bytes) -> None:
        self._editions.pop(name, None)
        if not self._opening:  # Or the new edition may have been given one of these watches.
            kept = {watch for edition in self._editions.values() for watch in edition.folders}
            for watch in self._watches - kept:
                self._inotify.unwatch(watch)
            self._watches = kept

    def _note_events(self) -> None:
        for watch, mask, name in self._inotify.events():
            for edition in self._editions.values():
                edition.overflowed |= bool(mask & _OVERFLOW)
                if (path := edition.folders.get(watch, b"") + name) in edition.stamps:
                    edition.events[path] |= mask


def _digest(marks: list[int]) -> bytes:
    return hashlib.blake2b(array.array("q", marks), digest_size=_DIGEST_BYTES).digest()


def _rewritten(stamp: Stamp) -> ChangedError:
    return ChangedError(
        f"{os.fsdecode(stamp.path)} was changed in the middle of an epoch, though it has kept its "
        "size and modification time, as after `cp -p`. Begin the epoch again, or make a new Loader"
    )
