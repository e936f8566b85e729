"""Gives lanes their tables of the disk cache, and takes note when the disk fails them."""

import asyncio
import contextlib
import logging
import os
from collections.abc import Callable
from concurrent import futures
from dataclasses import dataclass
from typing import Any, TypeVar

from h5prefetch.daemon.disk_choice import SET_SIZE, TURN_ON, DiskChoice, Space
from h5prefetch.daemon.disk_keys import digests
from h5prefetch.daemon.disk_sharing import Sharing, is_for_sharing
from h5prefetch.model.sizes import format_size
from h5prefetch.planner.disk import DiskLayout, DiskTable
from h5prefetch.planner.table import Table
from h5prefetch.planner.window import Lane
from h5prefetch.storage.cache_entry import Key
from h5prefetch.storage.cache_folder import CacheFolder, Wanted
from h5prefetch.storage.cache_publishing import NamedTable
from h5prefetch.storage.cache_table import SavedTable

log = logging.getLogger(__name__)

T = TypeVar("T")

NO_ROOM = f"The disk cache has no room for all of it; raise {SET_SIZE}."
_MOST_LOSSES = 3
"""Segments that prove damaged are made anew, but a disk that goes on damaging them is given up."""
_WATCH_SECONDS = {True: 0.1, False: 10.0}
"""The least between two looks at the free space, on a local disk and on a shared file system."""
_FASTEST_WRITER, _MOST_WATCH_SECONDS = 2 << 30, 2.0
"""A cache far below its limit looks less often: as soon as so many bytes a second could matter."""
_LEAVING_SECONDS = 1.0
"""How long a table waits for the room of those that have just been left."""
_CLOSING_SECONDS = 10.0
"""How long a daemon that is ending goes on publishing."""


@dataclass(eq=False)
class _Open:
    """A table that lanes have taken."""

    version: bytes
    rooms: list[int]
    """Those of its entries, when it was opened."""
    sharing: Sharing | None
    users: int = 0


class DiskCache:
    """It lives on the event loop, and does whatever touches the disk on the pool's threads."""

    def __init__(self, choice: DiskChoice, pool: futures.Executor) -> None:
        self.off, self._pool = choice.off, pool
        self.folder = None if choice.off else CacheFolder(choice.folder, choice.named, choice.limit)
        self.local = CacheFolder(choice.local, False, 0) if choice.local else None
        """For copies of what a shared file system has."""
        self.warning = ""
        """About the first fault. There is no other."""
        self.changed: Callable[[DiskTable], None] = lambda _: None
        """Told of a table that has changed other than by a job, or of a new `warning`."""
        self._open: dict[DiskTable, _Open] = {}
        self._taking: set[Lane] = set()
        self._leaving: set[futures.Future[None]] = set()
        self._turn = asyncio.Lock()
        self._losses = 0
        self._announced = False
        most = None if choice.auto else choice.limit
        self._spaces = [Space(self.folder, most, choice.auto)] if self.folder else []
        self._spaces += [Space(self.local, most, auto=True)] if self.local else []
        self._watchers = [asyncio.create_task(self._watch(space)) for space in self._spaces]
        if choice.failed:
            self._warn(f"there is no disk cache: {choice.off}")

    @property
    def introduction(self) -> str:
        assert self.folder is not None
        kind = "files" if self.folder.named else "temporary files"
        copies = f", with copies in {self.local.path}" if self.local else ""
        return (
            f"keeping data in {kind} in {self.folder.path}, up to "
            f"{format_size(self.folder.limit)}{copies}; H5PREFETCH_DISK_CACHE=0 turns that off"
        )

    def announce(self) -> None:
        if not self._announced:
            self._announced = True
            log.info("%s", self.introduction)

    def advice(self, disk: DiskTable | None) -> str:
        """For a lane that does not fit in memory."""
        if self.off:
            return f"A disk cache would decode this data only once, but it is off: {self.off}."
        opened = self._open.get(disk) if disk else None
        if opened and opened.sharing and opened.sharing.fault:
            return self.warning
        if disk and disk.crowded and disk.unsaved:
            return (
                "The budget has no room for the disk cache's buffers; raise H5PREFETCH_HOST_CACHE."
            )
        if disk and disk.saved + disk.unsaved == len(disk.states):
            return ""
        if disk and disk.has_bad_chunks:
            return "Some of its chunks cannot be decoded. Reading their rows tells why."
        return self.warning or NO_ROOM

    def is_filling(self, lane: Lane) -> bool:
        """Whether more of its table is on its way to a named folder."""
        opened = self._open.get(lane.disk) if lane.disk and not lane.disk.lost else None
        return lane in self._taking or bool(opened and opened.sharing and opened.sharing.is_busy)

    async def take(self, table: Table, buffer_bytes: int, lane: Lane) -> DiskTable | None:
        """It is the caller's until `leave`. None if there is no disk, or no room on it."""
        if self.off or self.folder is None:
            return None
        self._taking.add(lane)
        try:
            name, version = await self._call(digests, table, self.folder.named)
            if leaving := [asyncio.wrap_future(each) for each in self._leaving.copy()]:
                await asyncio.wait(leaving, timeout=_LEAVING_SECONDS)
            async with self._turn:
                same = (
                    d for d, each in self._open.items() if each.version == version and not d.lost
                )
                if (disk := next(same, None)) is None:
                    nodes = lane.window.world_size if is_for_sharing(lane) else 1
                    disk = await self._call(
                        self._open_table, table, name, version, buffer_bytes, nodes
                    )
                    if disk is None:
                        return None
                    self._add(disk, version)
                opened = self._open[disk]
                opened.users += 1
        except OSError as error:
            self._fail(str(error))
            return None
        finally:
            self._taking.discard(lane)
        if opened.sharing and not disk.lost:
            opened.sharing.join(lane)
        return disk

    async def leave(self, disk: DiskTable) -> None:
        opened = self._open[disk]
        opened.users -= 1
        if not opened.users:
            await asyncio.wrap_future(self._close(disk))

    async def note_fault(self, disk: DiskTable, cause: str, lost: bool) -> None:
        """`lost` says that a read failed. After a failed write, what is saved still serves."""
        assert self.folder is not None
        if lost:
            self._retire(disk)
            async with self._turn:
                await self._call(disk.file.repair)
                if disk.file.was_damaged:
                    disk.file.was_damaged = False
                    self._fail(cause)
                    self._losses += 1
                    if self._losses >= _MOST_LOSSES:
                        self.off = f"{self.folder.path} keeps failing ({cause}); {TURN_ON}"
        elif not disk.lost and disk in self._open and self._open[disk].rooms == _rooms(disk):
            self._fail(cause)

    def close(self) -> None:
        for watcher in self._watchers:
            watcher.cancel()
        for disk in list(self._open):
            self._close(disk)
        futures.wait(self._leaving.copy(), _CLOSING_SECONDS)
        for space in self._spaces:
            space.close()

    def _open_table(
        self, table: Table, name: bytes, version: bytes, size: int, nodes: int
    ) -> DiskTable | None:
        assert self.folder is not None
        self._update_spaces()
        disk = open_table(self.folder, table, name, version, size, nodes, self.local)
        self._update_spaces()
        return disk

    def _update_spaces(self) -> None:
        for space in self._spaces:
            with contextlib.suppress(OSError):  # A folder that has vanished is made again.
                space.update()

    def _add(self, disk: DiskTable, version: bytes) -> None:
        def failed(cause: str) -> None:
            self._fail(cause)
            self.changed(disk)

        assert self.folder is not None
        sharing = Sharing(disk, self._call, self.changed, failed) if self.folder.named else None
        self._open[disk] = _Open(version, _rooms(disk), sharing)

    def _close(self, disk: DiskTable) -> "futures.Future[None]":
        sharing = self._open.pop(disk).sharing
        last = not any(other.file is disk.file for other in self._open)
        finish = sharing.stop(publish=last) if sharing else None

        def close() -> None:
            assert self.folder is not None
            if finish:
                finish()
            if self.local and disk.file.local:
                self.local.leave(disk.file.local, keep=False)
            self.folder.leave(disk.file.entry)

        self._leaving.add(future := self._pool.submit(close))
        future.add_done_callback(self._leaving.discard)
        return future

    def _retire(self, disk: DiskTable) -> None:
        """Its lanes will ask for the table again, and get what the file then has."""
        disk.lost = True
        if (opened := self._open.get(disk)) and opened.sharing:
            self._pool.submit(opened.sharing.stop(publish=False))

    async def _watch(self, space: Space) -> None:
        folder, taken, loop = space.folder, asyncio.Event(), asyncio.get_running_loop()
        folder.on_use = lambda: loop.is_closed() or loop.call_soon_threadsafe(taken.set)
        while True:
            if not (folder.is_in_use or space.has_claimed):
                await taken.wait()
            taken.clear()
            seconds = min(_MOST_WATCH_SECONDS, (folder.limit - folder.reserved) / _FASTEST_WRITER)
            await asyncio.sleep(max(seconds, _WATCH_SECONDS[folder.is_local]))
            with contextlib.suppress(OSError):
                await self._call(space.update)
            self._retire_resized(folder)

    def _retire_resized(self, folder: CacheFolder) -> None:
        """Apart from `_watch`, whose variables would keep a closed table's files open."""
        for disk, opened in list(self._open.items()):
            spare, room = folder.limit - folder.reserved, disk.file.entry.room
            grows = (
                folder is self.folder
                and room < disk.layout.file_bytes
                and spare > max(room // 4, disk.layout.room_of_first)
            )
            if not disk.lost and (grows or opened.rooms != _rooms(disk)):
                self._retire(disk)
                self.changed(disk)

    def _call(self, function: Callable[..., T], *arguments: Any) -> "asyncio.Future[T]":
        return asyncio.get_running_loop().run_in_executor(self._pool, function, *arguments)

    def _fail(self, cause: str) -> None:
        assert self.folder is not None
        self._warn(
            f"the disk cache in {self.folder.path} has failed ({cause}). Values are still right, "
            "but more is decoded again. Check that disk and its free space"
        )

    def _warn(self, text: str) -> None:
        if not self.warning:
            self.warning = text
            log.warning("%s", text)


def open_table(
    folder: CacheFolder,
    table: Table,
    name: bytes,
    version: bytes,
    buffer_bytes: int,
    nodes: int = 1,
    local: CacheFolder | None = None,
) -> DiskTable | None:
    """Takes its entries, or gives None if there is no room. It blocks, and raises OSError."""
    layout, first = DiskLayout(table), table.parts[0].layout
    found = folder.find(name, version)
    slices = found.slices if found else -(-nodes // layout.bands) if folder.named else 1
    if slices > 1:
        layout = DiskLayout(table, slices)
    about = os.fsdecode(first.file.path + b":" + first.path)[-1000:]
    about += f" and {len(table.parts) - 1:,} more" if len(table.parts) > 1 else ""
    about = about.encode(errors="backslashreplace").decode()
    wanted = Wanted(
        Key(name, version, layout.slices), about, layout.file_bytes, layout.room_of_first
    )
    if (entry := folder.take(wanted)) is None:
        return None
    try:
        kind: Any = NamedTable if folder.named else SavedTable
        file = entry.contents = entry.contents or kind(entry, layout.strips, layout.measure)
        file.repair()
        held = file.strips()
        room = entry.room if entry.room == wanted.nbytes else entry.room - entry.stored
        disk = DiskTable(table, layout, file, held, room, buffer_bytes)
    except (OSError, MemoryError) as error:
        folder.leave(entry, keep=False)
        raise OSError(str(error)) from error
    if local:
        file.local = local.take(wanted._replace(least=0))
    if not (entry.writable or (file.local and file.local.room)):
        disk.stop_saving()
    return disk


def _rooms(disk: DiskTable) -> list[int]:
    return [entry.room for entry in (disk.file.entry, disk.file.local) if entry]
