"""Gives lanes their files of the disk cache, and takes note when the disk fails them."""

import asyncio
import logging
import os
from collections import Counter
from concurrent.futures import Executor

from h5prefetch.daemon.disk_choice import SET_SIZE, TURN_ON, DiskChoice
from h5prefetch.model.sizes import format_size
from h5prefetch.planner.disk import DiskLayout, DiskTable, digests
from h5prefetch.planner.table import Table
from h5prefetch.storage.cache_file import Label
from h5prefetch.storage.cache_folder import CacheFolder

log = logging.getLogger(__name__)

_MOST_LOSSES = 3
"""Files that prove damaged are made anew, but a disk that goes on damaging them is given up."""


class DiskCache:
    """It lives on the event loop, and does whatever touches the disk on the pool's threads."""

    def __init__(self, choice: DiskChoice, pool: Executor) -> None:
        self.off, self._pool = choice.off, pool
        self.folder = None if choice.off else CacheFolder(choice.folder, choice.named, choice.limit)
        self.warning = ""
        """About the first fault. There is no other."""
        self._tables: dict[bytes, DiskTable] = {}
        """Those in use, by version."""
        self._users: Counter[DiskTable] = Counter()
        self._turn = asyncio.Lock()
        self._losses = 0
        self._announced = False
        if choice.failed:
            self._warn(f"there is no disk cache: {choice.off}")

    @property
    def introduction(self) -> str:
        assert self.folder is not None
        kind = "files" if self.folder.named else "files with no name"
        return (
            f"keeping data in {kind} in {self.folder.path}, up to "
            f"{format_size(self.folder.limit)}; H5PREFETCH_DISK_CACHE=0 turns that off"
        )

    def announce(self) -> None:
        if not self._announced:
            self._announced = True
            log.info("%s", self.introduction)

    def advice(self, disk: DiskTable | None) -> str:
        """For a lane that does not fit in memory."""
        if self.off:
            return f"A disk cache would decode this data only once, but it is off: {self.off}."
        if disk and disk.saved + disk.unsaved == len(disk.states):
            return ""
        return self.warning or f"The disk cache has no room for all of it; raise {SET_SIZE}."

    async def take(self, table: Table, buffer_bytes: int) -> DiskTable | None:
        """It is the caller's until `leave`. None if there is no disk, or no room on it."""
        if self.off or self.folder is None:
            return None
        loop = asyncio.get_running_loop()
        name, version = await loop.run_in_executor(self._pool, digests, table)
        async with self._turn:
            if (disk := self._tables.get(version)) is None:
                arguments = self.folder, table, name, version, buffer_bytes
                try:
                    disk = await loop.run_in_executor(self._pool, open_table, *arguments)
                except OSError as error:
                    self._fail(str(error))
                if disk is None:
                    return None
                self._tables[version] = disk
            self._users[disk] += 1
        return disk

    async def leave(self, disk: DiskTable) -> None:
        assert self.folder is not None
        async with self._turn:
            self._users[disk] -= 1
            if not self._users[disk]:
                del self._users[disk]
                if self._tables.get(disk.file.label.version) is disk:
                    del self._tables[disk.file.label.version]
                    loop = asyncio.get_running_loop()
                    await loop.run_in_executor(self._pool, self.folder.leave, disk.file)

    async def note_fault(self, disk: DiskTable, cause: str, lost: bool) -> None:
        """`lost` says that a read failed. After a failed write, what is saved still serves."""
        assert self.folder is not None
        self._fail(cause)
        async with self._turn:
            if lost and self._tables.get(disk.file.label.version) is disk:
                del self._tables[disk.file.label.version]
                self._losses += 1
                if self._losses >= _MOST_LOSSES:
                    self.off = f"{self.folder.path} keeps failing ({cause}); {TURN_ON}"
                loop = asyncio.get_running_loop()
                await loop.run_in_executor(self._pool, self.folder.drop, disk.file)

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
    folder: CacheFolder, table: Table, name: bytes, version: bytes, buffer_bytes: int
) -> DiskTable | None:
    """It blocks, and raises OSError. None if there is no room."""
    layout, first = DiskLayout(table), table.parts[0].layout
    about = os.fsdecode(first.file.path + b":" + first.path)[-1000:]
    about += f" and {len(table.parts) - 1:,} more" if len(table.parts) > 1 else ""
    about = about.encode(errors="backslashreplace").decode()
    wanted = Label(version, about, layout.nbytes, layout.blocks)
    if (file := folder.take(name, wanted, layout.first_band_bytes)) is None:
        return None
    try:
        disk = DiskTable(table, file, file.label.nbytes, file.marked, buffer_bytes)
    except OSError:
        folder.drop(file)
        raise
    if not file.writable:
        disk.stop_saving()
    return disk
