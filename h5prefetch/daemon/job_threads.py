"""Runs jobs on threads: one a core while reads are quick, and more while they stall.

More threads than cores only trade the GIL and the processor's caches back and forth, but slow
storage needs many reads in flight. A thread that ends a job takes the next one itself, so no core
idles while the event loop hears of it.
"""

import os
import threading
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Executor
from math import ceil

from h5prefetch.daemon.config import Config
from h5prefetch.model.status import Tally
from h5prefetch.planner.jobs import Gather, Job
from h5prefetch.planner.window import Window

# Far slower than the page cache, so that a wait for a core is not taken for slow storage.
_QUICK_BYTES_PER_SECOND = 1e9
_QUICK_READ_SECONDS = 30e-6
_FAULT_SECONDS = 20e-6
"""A read straight into new memory is slow too. More jobs would only touch more of it."""
_MEMORY = 0.8


def decoders(config: Config) -> int:
    """How many jobs may decode at once.

    Given every core, they need no limit of ours: a core would idle while each turn is passed on.
    """
    if config.threads < len(os.sched_getaffinity(0)):
        return config.threads
    return config.threads + config.reads


class JobThreads:
    def __init__(self, pool: Executor, work: Callable[[Job], None], cores: int, most: int) -> None:
        self.width = cores
        """How many jobs run at once. A window that has none running may always start one."""
        self._pool, self._work, self._cores, self._most = pool, work, cores, most
        self._lock = threading.Lock()
        self._waiting: list[Job] = []
        self._running: Counter[Window] = Counter()
        self._gathers = 0
        self._closed = False
        self._stalled = self._busy = 0.0

    def submit(self, jobs: list[Job]) -> None:
        with self._lock:
            self._waiting += jobs
            starting = self._take_all()
        for job in starting:
            self._pool.submit(self._run, job)

    def close(self) -> None:
        """Start no more jobs. The event loop may still hear of those that have ended."""
        self._closed = True

    def observe(self, tally: Tally, page_faults: int) -> None:
        """Set the width by how long a finished job's reads stalled."""
        nbytes = tally.bytes_read + tally.disk_bytes_read
        quick = nbytes / _QUICK_BYTES_PER_SECOND + tally.reads * _QUICK_READ_SECONDS
        faulting = 0 if tally.decode_seconds else page_faults * _FAULT_SECONDS
        stalled = max(0.0, tally.read_seconds - quick - faulting)
        # Not all of `copy_seconds`, which holds the wait for a turn at decoding.
        busy = tally.read_seconds - stalled + tally.decode_seconds
        busy += min(tally.copy_seconds, quick)
        self._stalled = _MEMORY * self._stalled + stalled
        self._busy = _MEMORY * self._busy + busy
        ratio = self._stalled / max(self._busy, 1e-6)
        self.width = min(self._most, ceil(self._cores * max(1, 0.8 + 3 * ratio)))

    def _run(self, job: Job) -> None:
        while True:
            self._work(job)
            with self._lock:
                window = job.lane.window
                self._running[window] -= 1
                self._gathers -= isinstance(job, Gather)
                if not self._running[window]:
                    del self._running[window]
                starting = self._take_all()
            if not starting:
                return
            job = starting.pop(0)
            for other in starting:
                self._pool.submit(self._run, other)

    def _take_all(self) -> list[Job]:
        if self._closed:
            return []
        room, starting, waiting = self.width - self._running.total(), [], []
        for job in self._waiting:
            # A copy from the cache is short, and its slot must not wait for a later one's reads.
            passes = isinstance(job, Gather) and not self._gathers
            if room > 0 or passes or job.lane.window not in self._running:
                self._gathers += isinstance(job, Gather)
                self._running[job.lane.window] += 1
                room -= 1
                starting.append(job)
            else:
                waiting.append(job)
        self._waiting = waiting
        return starting
