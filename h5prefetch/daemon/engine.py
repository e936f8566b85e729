"""Feeds events to the planner on the event loop, and carries out its commands."""

import asyncio
import logging
import os
import resource
import time
from collections import defaultdict, deque
from collections.abc import Coroutine
from typing import Any, Protocol

from h5prefetch.daemon import disk_choice
from h5prefetch.daemon.config import Config
from h5prefetch.daemon.disk_cache import DiskCache
from h5prefetch.daemon.job_threads import JobThreads
from h5prefetch.errors import BudgetError, Failure
from h5prefetch.model.layout import Layout
from h5prefetch.model.status import Tally
from h5prefetch.planner import events
from h5prefetch.planner.disk import DiskTable
from h5prefetch.planner.jobs import Job
from h5prefetch.planner.planner import Planner
from h5prefetch.planner.shares import Machine
from h5prefetch.planner.window import Lane, Window
from h5prefetch.storage.remote.current import working_with
from h5prefetch.storage.remote.files import RemoteFiles
from h5prefetch.system.memory import HostSegment
from h5prefetch.system.threads import Pool
from h5prefetch.transfer.runner import Runner
from h5prefetch.transfer.store import Store
from h5prefetch.wire import protocol

log = logging.getLogger(__name__)

Notice = (
    events.Announce | events.Grant | events.Rewind | events.Allocate | events.Free | events.Forget
)

_DISK_SECONDS = 10.0
"""A loader starts without a disk that takes longer than this to answer."""


class Owner(Protocol):
    """Whoever opened a window."""

    tally: Tally
    remote: RemoteFiles | None
    """It stays open until the window's last job has ended, since jobs serve other windows too."""

    def notice(self, command: Notice) -> None:
        """Must not call back into the engine before it returns."""

    def tell(self, text: str, warning: bool) -> None:
        """Pass a line on to the user, who never sees a private daemon's log."""


class Engine:
    def __init__(self, config: Config, store: Store, private: bool) -> None:
        self._private = private
        machine = Machine.of(config.host_cache, config.threads, config.reads)
        self._cache = _cache_segment(config.host_cache)
        self.planner = Planner(config.host_cache, machine, self._cache.size)
        self.tally = Tally()
        self.pool = Pool(machine.reads + protocol.MAX_CLIENTS, "h5prefetch-job")
        self._threads = JobThreads(self.pool, self._work, machine.threads, machine.reads)
        self.planner.set_depth(2 * machine.threads)
        self.disk_cache = DiskCache(disk_choice.choose(config), self.pool)
        self.disk_cache.changed = self._disk_changed
        self._disks: defaultdict[Window, list[DiskTable]] = defaultdict(list)
        self._tasks: dict[asyncio.Task[None], Window] = {}
        self._runner = Runner(store, self._cache)
        self._loop = asyncio.get_running_loop()
        self._owners: dict[HostSegment, Owner] = {}
        self._finished: deque[tuple[events.Finished, Tally, float, float, int]] = deque()
        self._woken = self._closed = False
        self._last_finish = 0.0

    def open(self, window: Window, owner: Owner) -> None:
        commands = self.planner.handle(events.Opened(window))
        self._owners[window.memory] = owner
        if owner.remote and self.disk_cache.folder:
            self._introduce_disk(window)
        self._carry_out(commands)

    async def await_disks(self, window: Window) -> None:
        """Until the window has its files, so that not even its first decodes are lost."""
        if tasks := [task for task, owner in self._tasks.items() if owner is window]:
            await asyncio.wait(tasks, timeout=_DISK_SECONDS)

    def handle(self, *happened: events.Event) -> None:
        self._carry_out(self.planner.handle(*happened))

    def release(self, remote: RemoteFiles | None) -> None:
        if remote and not self._closed:
            self.pool.submit(remote.close)

    def close(self) -> None:
        self._closed = True
        for task in self._tasks:
            task.cancel()
        self._threads.close()
        self.disk_cache.close()
        self.pool.shutdown(wait=False, cancel_futures=True)

    def _carry_out(self, commands: list[events.Command]) -> None:
        if self.planner.budget.unsettled:
            self._wake()
        jobs = []
        for command in commands:
            match command:
                case Job():
                    jobs.append(command)
                case events.Free(None, offset, size):
                    self._cache.free(offset, size)
                case events.Free(memory):
                    self._owners[memory].notice(command)
                case events.WantDisk(window, lane):
                    self._start(window, self._attach(lane))
                case events.Forget(window):
                    for disk in self._disks.pop(window, []):
                        self._start(window, self.disk_cache.leave(disk))
                    self.release(self._owners[window.memory].remote)
                    self._owners.pop(window.memory).notice(command)
                    in_use = _layouts(self.planner.budget.windows)
                    self._runner.store.forget(_layouts([window]) - in_use)
                case _:
                    self._owners[command.window.memory].notice(command)
        self._threads.submit(jobs)

    def _start(self, window: Window, work: Coroutine[Any, Any, None]) -> None:
        if self._closed:
            work.close()
            return
        task = self._loop.create_task(work)
        self._tasks[task] = window
        task.add_done_callback(self._tasks.pop)

    async def _attach(self, lane: Lane) -> None:
        window, planner = lane.window, self.planner
        buffer_bytes = planner.machine.disk_buffer(planner.budget.asked)
        disk = await self.disk_cache.take(lane.table, buffer_bytes, lane)
        if disk and window.closed:
            await self.disk_cache.leave(disk)
        elif disk:
            self._disks[window].append(disk)
            self._introduce_disk(window)
            self.handle(events.Attached(window, lane, disk))
        else:
            self._pass_on_warning(window)

    def _disk_changed(self, disk: DiskTable) -> None:
        if not self._closed:
            self.handle(events.DiskChanged(disk))
            for window in [each for each, disks in self._disks.items() if disk in disks]:
                self._pass_on_warning(window)

    def _introduce_disk(self, window: Window) -> None:
        self.disk_cache.announce()
        if self._private:
            self._owners[window.memory].tell(self.disk_cache.introduction, warning=False)

    async def _note_fault(self, job: Job, disk: DiskTable) -> None:
        await self.disk_cache.note_fault(disk, job.disk_fault, lost=job.saving is None)
        self._pass_on_warning(job.lane.window)

    def _pass_on_warning(self, window: Window) -> None:
        if self.disk_cache.warning and not window.closed:
            self._owners[window.memory].tell(self.disk_cache.warning, warning=True)

    def _work(self, job: Job) -> None:
        began, tally, event = time.perf_counter(), Tally(), events.Finished(job)
        faults = _page_faults()
        try:
            with working_with(self._owners[job.lane.window.memory].remote):
                event.failures = self._runner.run(job, tally)
        except BaseException as error:
            log.exception("a job failed")
            event.broken = Failure.of(error)
        self._finished.append((event, tally, began, time.perf_counter(), _page_faults() - faults))
        self._wake()

    def _wake(self) -> None:
        if not self._woken:
            self._woken = True
            self._loop.call_soon_threadsafe(self._collect)

    def _collect(self) -> None:
        self._woken = False
        happened = []
        while self._finished:
            event, tally, began, ended, faults = self._finished.popleft()
            event.seconds = max(0.0, ended - max(began, self._last_finish))
            self._last_finish = max(ended, self._last_finish)
            self.tally.add(tally)
            self._threads.observe(tally, faults)
            self._owners[event.job.lane.window.memory].tally.add(tally)
            event.write_seconds = tally.write_seconds
            event.decode_seconds = tally.read_seconds + tally.decode_seconds
            for job in event.job, *event.job.companions:
                if job.disk and job.disk_fault:
                    self._start(job.lane.window, self._note_fault(job, job.disk))
            happened.append(event)
            # Each thread has a job waiting for it.
            self.planner.set_depth(self._threads.width + self.planner.machine.threads)
        if happened or self.planner.budget.unsettled:
            self.handle(*happened)


def _page_faults() -> int:
    return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt


def _layouts(windows: list[Window]) -> set[Layout]:
    tables = (lane.table for window in windows for lane in window.lanes if lane.table.chunks)
    return {part.layout for table in tables for part in table.parts}


def _cache_segment(budget: int) -> HostSegment:
    """Address space for any budget that a reload could set, where the limits allow that."""
    try:
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        return HostSegment.private(2 * max(budget, memory))
    except BudgetError:
        return HostSegment.private(2 * budget)
