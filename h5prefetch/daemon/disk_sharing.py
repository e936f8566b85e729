"""Keeps one table in step with its entry in a named folder, which other daemons fill too.

It publishes what this daemon has saved, and finds what others have. Where ranks on other nodes
need the same chunks, it also takes lots one after another, and has the planner save them.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable
from typing import Any

import numpy as np

from h5prefetch.model.arrays import distinct
from h5prefetch.planner.disk import SAVING, UNSAVED, DiskTable
from h5prefetch.planner.window import Lane
from h5prefetch.storage.cache_entry import TOUCH_SECONDS
from h5prefetch.storage.cache_lots import Lots
from h5prefetch.storage.cache_publishing import NamedTable
from h5prefetch.storage.cache_segment import Segment

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.05
_IDLE_TICK_SECONDS = 1.0
_LISTINGS_A_SECOND = 100
"""By all the ranks of a job together, while they wait for each other."""
_LOOK_SECONDS = {True: 0.05, False: 0.25}
"""The least between two listings, on a local disk and on a shared file system."""
_HEAD_START_SECONDS = 1.0
"""For a node to take its own lots, on a file system where others may see that late."""
_ALONE_SECONDS = 20.0
"""If no other daemon has come by then, the folder is probably this node's own."""
_DRAFT_SECONDS = 5.0
"""A draft is published at this age, and later at half the table's, so that there are few."""
_STUCK_SECONDS = 60.0


def is_for_sharing(lane: Lane) -> bool:
    """Whether other ranks will need this lane's chunks too, or fetch them along with their own."""
    window, table = lane.window, lane.table
    spread = table.most_band_rows > 1 or lane.reused or table.boxes or table.divided
    return window.fills or (
        window.world_size > 1 and spread and window.span >= window.epoch_samples
    )


class Sharing:
    """It lives on the event loop, and does whatever touches the disk through `call`."""

    def __init__(
        self,
        disk: DiskTable,
        call: Callable[..., Awaitable[Any]],
        changed: Callable[[DiskTable], None],
        failed: Callable[[str], None],
    ) -> None:
        self._disk, self._call, self._changed, self._failed = disk, call, changed, failed
        self._file: NamedTable = disk.file
        self._entry = self._file.entry
        self._lanes: list[Lane] = []
        self._lots: Lots | None = None
        self._able = self._entry.writable
        """Whether it can publish."""
        self.fault = False
        self._tidied = self._stuck = False
        self._began = self._looked = self._touched = self._moved_at = time.monotonic()
        self._needed_since = self._reported = self._look_cost = 0.0
        self._moved = self._moved_before = self._lot_bytes = 0
        self._copying: asyncio.Task[None] | None = None
        self._wake = asyncio.Event()
        disk.on_settled = self._wake.set
        self._task = asyncio.create_task(self._run())

    @property
    def is_busy(self) -> bool:
        """Whether more of the table is yet to reach the folder."""
        unpublished = self._copying is not None or self._file.has_drafts
        return self._able and ((self._disk.shared and self._disk.unsaved > 0) or unpublished)

    def join(self, lane: Lane) -> None:
        """Before the planner gives the lane its first job for the disk."""
        self._lanes.append(lane)
        self._choose_mode()
        self._wake.set()

    def stop(self, publish: bool) -> Callable[[], None]:
        """Returns what is left to do, which blocks. To publish, no job may be saving any more."""
        self._task.cancel()
        self._entry.is_divided = False
        drafts = []
        while publish and self._able and (draft := self._file.next_draft(0, lambda _: False)):
            drafts.append(draft)

        def finish() -> None:
            with contextlib.suppress(OSError):
                self._file.publish(*drafts)
            if self._lots:
                self._lots.release()

        return finish

    async def _run(self) -> None:
        while True:
            self._wake.clear()
            try:
                # A file system that hangs must not hold up rows that could be decoded here.
                async with asyncio.timeout(_STUCK_SECONDS):
                    await self._step()
            except TimeoutError:
                return self._give_up("it does not answer")
            except OSError as error:
                self._give_up(str(error))
            except Exception as error:
                log.exception("sharing the disk cache failed")
                return self._give_up(repr(error))
            eager = self._disk.shared and self._disk.unsaved
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_TICK_SECONDS if eager else _IDLE_TICK_SECONDS):
                    await self._wake.wait()

    async def _step(self) -> None:
        disk, file, now = self._disk, self._file, time.monotonic()
        self._absorb()
        self._choose_mode()
        self._start_copy()
        if self._lots and self._lots.held is not None:
            await self._tend(self._lots)
        if disk.shared and self._lots and self._lots.held is None:
            await self._take(self._lots)
        pause = min(TOUCH_SECONDS, max(1.0, (now - self._began) / 4))
        if not (disk.shared or disk.is_whole) and now - self._looked > pause:
            await self._look()
        if (
            self._able
            and not (self._tidied or self._copying)
            and disk.is_whole
            and file.is_published
        ):
            self._tidied = True
            await self._call(file.tidy)
        if now - self._touched > TOUCH_SECONDS:
            self._touched = now
            await self._call(self._entry.touch)

    def _choose_mode(self) -> None:
        disk = self._disk
        self._lanes = [lane for lane in self._lanes if not lane.window.closed]
        windows = [lane.window for lane in self._lanes if is_for_sharing(lane)]
        shared = (
            bool(windows) and self._able and disk.writable and not (disk.crowded or self._stuck)
        )
        if shared and not any(window.fills for window in windows):
            waited = self._needed_since and time.monotonic() - self._needed_since > _ALONE_SECONDS
            all_here = len({window.rank for window in windows}) >= windows[0].world_size
            shared = not all_here and (not waited or self._entry.has_other_users)
        if shared and self._lots is None:
            layout = disk.layout
            self._lots = Lots(self._entry, layout.strips, layout.nbytes, windows[0].world_size)
        self._entry.is_divided = shared and disk.unsaved > 0
        if shared != disk.shared:
            disk.share(shared)
            self._changed(disk)

    async def _take(self, lots: Lots) -> None:
        """The next lot that a window needs and that nobody else gets on with."""
        disk, now = self._disk, time.monotonic()
        world_size = max(lane.window.world_size for lane in self._lanes)
        least = _LOOK_SECONDS[self._entry.is_local]
        if now - self._looked < max(least, world_size / _LISTINGS_A_SECOND, 4 * self._look_cost):
            return
        if not self._needed(lots):
            return
        self._needed_since = self._needed_since or now
        await self._look()
        ranks = {lane.window.rank for lane in self._lanes}
        steal = self._entry.is_local or now - self._needed_since > _HEAD_START_SECONDS
        if (
            lot := await self._call(lots.take, lots.order(self._needed(lots), ranks, steal))
        ) is None:
            return
        await self._look()  # Its last node may have published it and let go, since the listing.
        if disk.shared:
            disk.owed = disk.missing(*lots.edges[lot : lot + 2])
            rounds = 1 + bool(disk.takes_two_rounds.any()) + bool(self._file.local)
            self._lot_bytes = rounds * int(disk.layout.measure(disk.owed)[0].sum())
            self._moved_before, self._moved_at = self._file.moved_bytes, time.monotonic()
            self._changed(disk)

    def _needed(self, lots: Lots) -> list[int]:
        disk, needed = self._disk, [self._disk.owed]
        for lane in self._lanes:
            if lane.window.fills:
                needed.append(disk.missing())
            elif lane.disk_in_use is disk and lane.backlog:
                strips = disk.layout.strips_of(disk.bands(lane.table, lane.backlog.deadlines()[0]))
                needed.append(strips[disk.strips[strips] == UNSAVED])
        numbers = lots.edges.searchsorted(np.concatenate(needed), "right") - 1
        return distinct(numbers).tolist() if len(numbers) else []

    async def _tend(self, lots: Lots) -> None:
        """Let go of the lot once it is published, and until then say how far it has got."""
        disk, moved, now = self._disk, self._file.moved_bytes, time.monotonic()
        if moved != self._moved:
            self._moved, self._moved_at = moved, now
        self._stuck |= now - self._moved_at > _STUCK_SECONDS
        if not (disk.shared and (self._is_decoding() or self._copying or self._file.has_drafts)):
            self._looked = 0.0
            await self._call(lots.release)
        elif now - self._reported > 1:
            self._reported = now
            await self._call(lots.report, (moved - self._moved_before) / max(1, self._lot_bytes))

    def _is_decoding(self) -> bool:
        if not (self._lots and self._lots.held is not None):
            return False
        first, stop = self._lots.edges[self._lots.held :][:2]
        return len(self._disk.owed) > 0 or bool((self._disk.strips[first:stop] == SAVING).any())

    def _start_copy(self) -> None:
        """One at a time, beside the steps, since it may take long."""
        disk, file = self._disk, self._file
        if self._copying:
            return
        seconds = max(_DRAFT_SECONDS, (time.monotonic() - self._began) / 2)
        if disk.shared or not (disk.unsaved and disk.writable):
            seconds = float("inf") if self._is_decoding() else 0
        if self._able and (draft := file.next_draft(seconds, lambda s: SAVING in disk.strips[s])):
            self._copying = asyncio.create_task(self._copy(file.publish, draft))
        elif not (disk.shared and disk.unsaved) and (segment := file.worth_copying()):
            self._copying = asyncio.create_task(self._copy(file.keep_locally, segment))

    async def _copy(self, work: Callable[[Segment], None], segment: Segment) -> None:
        try:
            await self._call(work, segment)
        except OSError as error:
            if work == self._file.publish and not segment.cut:
                self._give_up(str(error))
        self._copying = None
        self._wake.set()

    async def _look(self) -> None:
        self._looked = time.monotonic()
        self._look_cost = await self._call(self._file.look)
        self._absorb()

    def _absorb(self) -> None:
        if len(strips := self._file.arrived()):
            before = self._disk.saved
            self._disk.find(strips)
            if self._disk.saved != before:
                self._changed(self._disk)

    def _give_up(self, cause: str) -> None:
        """What is saved still serves, and a local disk goes on taking more."""
        self._able, self.fault = False, True
        if not self._file.local:
            self._disk.stop_saving()
        self._disk.share(False)
        self._changed(self._disk)
        self._failed(cause)
