"""Feeds events to the planner on the event loop, and carries out its commands."""

import asyncio
import logging
import os
import resource
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

from h5prefetch.daemon.config import Config
from h5prefetch.daemon.job_threads import JobThreads
from h5prefetch.errors import BudgetError, Failure
from h5prefetch.model.layout import Layout
from h5prefetch.model.memory import HostSegment
from h5prefetch.model.status import Tally
from h5prefetch.planner import events
from h5prefetch.planner.jobs import Job
from h5prefetch.planner.planner import Planner
from h5prefetch.planner.shares import Machine
from h5prefetch.planner.window import Window
from h5prefetch.transfer.runner import Runner
from h5prefetch.transfer.store import Store
from h5prefetch.wire import protocol

log = logging.getLogger(__name__)

Notice = events.Announce | events.Grant | events.Rewind | events.Free | events.Forget


class Owner(Protocol):
    """Whoever opened a window."""

    tally: Tally

    def notice(self, command: Notice) -> None:
        """Must not call back into the engine before it returns."""


class Engine:
    def __init__(self, config: Config, store: Store) -> None:
        machine = Machine.of(config.host_cache, config.threads, config.reads)
        self._cache = _cache_segment(config.host_cache)
        self.planner = Planner(config.host_cache, machine, self._cache.size)
        self.tally = Tally()
        self.pool = ThreadPoolExecutor(machine.reads + protocol.MAX_CLIENTS, "h5prefetch-job")
        self._threads = JobThreads(self.pool, self._work, machine.threads, machine.reads)
        self.planner.set_depth(2 * machine.threads)
        self._runner = Runner(store, self._cache)
        self._loop = asyncio.get_running_loop()
        self._owners: dict[HostSegment, Owner] = {}
        self._finished: deque[tuple[events.Finished, Tally, float, float, int]] = deque()
        self._woken = False
        self._last_finish = 0.0

    def open(self, window: Window, owner: Owner) -> None:
        commands = self.planner.handle(events.Opened(window))
        self._owners[window.memory] = owner
        self._carry_out(commands)

    def handle(self, *happened: events.Event) -> None:
        self._carry_out(self.planner.handle(*happened))

    def close(self) -> None:
        self._threads.close()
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
                case events.Forget(window):
                    self._owners.pop(window.memory).notice(command)
                    in_use = _layouts(self.planner.budget.windows)
                    self._runner.store.forget(_layouts([window]) - in_use)
                case _:
                    self._owners[command.window.memory].notice(command)
        self._threads.submit(jobs)

    def _work(self, job: Job) -> None:
        began, tally, event = time.perf_counter(), Tally(), events.Finished(job)
        faults = _page_faults()
        try:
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
