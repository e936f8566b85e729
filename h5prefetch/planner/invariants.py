"""What holds after every event, recomputed from scratch. Tests call it through `Planner.check`."""

from collections import Counter
from itertools import pairwise

import numpy as np

from h5prefetch.planner.budget import Budget
from h5prefetch.planner.cache import ABSENT, FILLING, Cache, charge
from h5prefetch.planner.jobs import Fill, Gather, Job, Visit
from h5prefetch.planner.window import Window


def check(budget: Budget, cache: Cache, running: set[Job]) -> None:
    windows = budget.windows
    jobs = [*running, *(job for window in windows for _, _, job in window.queue)]
    jobs += [companion for job in jobs for companion in job.companions]
    _check_bytes(budget, cache, running)
    _check_cache(cache, windows, jobs)
    _check_disks(windows, jobs)
    for window in windows:
        _check_slots(window, jobs)
    if not (running or budget.unsettled):
        _check_progress(windows)


def _check_bytes(budget: Budget, cache: Cache, running: set[Job]) -> None:
    assert budget.used <= budget.ceiling
    assert budget.buffer_bytes == sum(job.buffer_bytes for job in running)
    assert cache.bytes == sum(charge(e.size) for e in cache.entries.values())
    grants = sum(window.grant for window in budget.open_windows)
    assert grants + budget.buffer_limit + budget.cache_limit <= budget.limit
    assert all(window.floor <= window.grant for window in budget.open_windows)


def _check_cache(cache: Cache, windows: list[Window], jobs: list[Job]) -> None:
    _check_apart([(entry.offset, entry.size) for entry in cache.entries.values()])
    assert np.count_nonzero(cache.address) == sum(len(e.units) for e in cache.entries.values())
    fills = Counter(job.entry for job in jobs if isinstance(job, Fill))
    for entry in cache.entries.values():
        assert entry.jobs == fills[entry]
        addresses = cache.address[entry.units]
        inside = (entry.offset <= addresses) & (addresses < entry.offset + entry.size)
        assert (addresses == FILLING).all() if entry.jobs else inside.all()
    for job in jobs:
        if isinstance(job, Gather):
            pinned = [cache.entries[number] for number in job.pinned]
            starts, sizes = np.array([(entry.offset, entry.size) for entry in pinned]).T
            within = job.addresses[:, None] - starts
            assert ((within >= 0) & (within < sizes)).any(axis=1).all()
    for window in windows:
        for lane in window.lanes:
            assert (cache.address[lane.backlog.deadlines()[0]] <= ABSENT).all()
            queued = (job for _, _, job in window.queue if isinstance(job, Visit | Fill))
            assert lane.queued == sum(job.lane is lane for job in queued)


def _check_disks(windows: list[Window], jobs: list[Job]) -> None:
    savings = Counter(job.saving for job in jobs if job.saving)
    assert all(saving.jobs == count for saving, count in savings.items())
    for disk in {lane.disk for window in windows for lane in window.lanes if lane.disk}:
        disk.check(savings)


def _check_slots(window: Window, jobs: list[Job]) -> None:
    slots = [*window.slots.values(), *window.announced.values(), *window.draining]
    assert window.bytes == sum(slot.cost for slot in slots) + window.spare_bytes
    assert window.lent == sum(slot.size for slot in window.announced.values() if slot.lent)
    _check_apart([(slot.offset, slot.size) for slot in slots if slot.size] + window.spares)
    writes = [each for job in jobs for each in job.writes if each.lane.window is window]
    for slot in slots:
        assert window.writers(slot) == sum(w.first.serial <= slot.serial < w.stop for w in writes)
    assert not any(map(window.writers, window.announced.values())), "announced while written"
    assert all(map(window.writers, window.draining))
    numbers = [*window.slots, *(slot.number for slot in window.waiting)]
    assert window.closed or numbers == list(range(window.next_announced, window.expected))
    for lane in window.lanes:
        assert set(lane.backlog.deadlines()[1].tolist()) <= set(window.slots)


def _check_progress(windows: list[Window]) -> None:
    """If nothing runs, no client waits for anything that is not its own to give."""
    for window in windows:
        assert not window.closed
        if window.wanted == window.next_announced < window.expected:
            assert any(not slot.lent for slot in window.announced.values()), "a client is stuck"


def _check_apart(extents: list[tuple[int, int]]) -> None:
    assert all(a + size <= b for (a, size), (b, _) in pairwise(sorted(extents)))
