"""The planner: events in, commands out.

It owns every decision about memory and order of work, and knows nothing of files, sockets, threads
or the time. Each event changes a little state. `_advance` then does whatever has become possible:
it gives memory back, admits slots, starts jobs and announces what is ready.

Progress rests on reservations. Every open window has room for its largest slot beside whatever it
has lent, and there is always room for one decoding buffer. All other memory can be taken back
without the help of a client.
"""

import heapq
from dataclasses import replace

import numpy as np

from h5prefetch.errors import Failure
from h5prefetch.model.arrays import Array
from h5prefetch.planner import events, invariants, pacing, tuning
from h5prefetch.planner.budget import Budget
from h5prefetch.planner.cache import Cache
from h5prefetch.planner.disk import SAVED, UNSAVED, DiskTable, Saving
from h5prefetch.planner.events import Announce, Command, Event, Finished, Forget, Free, Rewind
from h5prefetch.planner.jobs import Fill, Follow, Gather, Job, Pack, ReadRows, Visit
from h5prefetch.planner.rounds import Rounds
from h5prefetch.planner.shares import Machine
from h5prefetch.planner.window import Lane, Slot, Window, Writes


class Planner:
    def __init__(self, limit: int, machine: Machine, cache_capacity: int) -> None:
        self.machine = machine
        self.cache = Cache(cache_capacity)
        self._commands: list[Command] = []
        self.budget = Budget(limit, machine, self.cache, self._commands.append)
        self.running: set[Job] = set()
        self._rounds = Rounds(self.cache, machine, self.budget)
        self._turn = 0
        self._doubts = 0
        """For how many jobs in a row `budget.slow_storage` has looked wrong."""

    def handle(self, *happened: Event) -> list[Command]:
        """Only `Opened` can raise, and then nothing has changed. Pass it alone."""
        for event in happened:
            self._apply(event)
        self._advance()
        commands = self._commands.copy()
        self._commands.clear()
        return commands

    def set_depth(self, depth: int) -> None:
        """Say how many jobs may be out at once. Any commands come with the next `handle`."""
        self._rounds.sizes.depth = depth
        # Past two a thread, jobs are only out because reads stall.
        slow = depth > 2 * self.machine.threads
        self._doubts = self._doubts + 1 if slow != self.budget.slow_storage else 0
        if self._doubts >= (tuning.SLOW_AFTER if slow else tuning.QUICK_AFTER):
            self.budget.slow_storage, self._doubts = slow, 0
            self.budget.rebalance()

    def work_left(self, window: Window) -> int:
        """The units that the wanted slot still needs. A job that decodes none counts as one."""
        if (slot := window.slots.get(window.wanted)) is None:
            return 0
        jobs = [*self.running, *(job for _, _, job in window.queue)]
        writers = (job for job in jobs if any(each.first is slot for each in job.writes))
        deadlines = (lane.backlog.deadlines()[1] for lane in window.lanes)
        waiting = sum(int(each.searchsorted(slot.number, "right")) for each in deadlines)
        return waiting + sum(len(job.units) if isinstance(job, Visit) else 1 for job in writers)

    def check(self) -> None:
        """Assert the invariants: bytes, pins, slot owners and progress. It is slow."""
        invariants.check(self.budget, self.cache, self.running)

    def _apply(self, event: Event) -> None:
        match event:
            case Finished():
                self._finish(event)
            case events.Resized(limit):
                self.budget.asked = limit
                self.budget.rebalance()
            case events.DiskChanged(disk) if disk.lost:
                self._lose(disk)
            case events.DiskChanged(disk):
                self._stir(disk)
                self.budget.rebalance()
            case _ if event.window.closed:
                pass
            case events.Advanced():
                self._step(event)
            case events.Planned(window, slot):
                self._plan(window, slot)
            case events.Ended(window, number):
                window.ended = number == window.expected
                window.stir()
            case events.Restarted(window, number) if number >= window.next_announced:
                window.given_up |= number > window.wanted + 1
                window.drop_from(0)
                window.expected = window.wanted = window.next_announced = number
            case events.Idled(window) if not (window.idle or window.fills):
                window.rest()
                self.budget.rebalance()
            case events.Stalled(window) if not window.running:
                self.budget.hung = set(self.running)
            case events.Attached(_, lane, disk) if not disk.lost:
                lane.disk = disk
                self.budget.rebalance()
            case events.Opened(window):
                self._open(window)
            case events.Closed(window):
                self._close(window)

    def _open(self, window: Window) -> None:
        self.budget.check_admission(window)
        self.cache.register([lane.table for lane in window.lanes])
        self.budget.windows.append(window)
        self.budget.rebalance()

    def _close(self, window: Window) -> None:
        window.drop_from(0)
        window.closed = True
        # Announced slots are the client's own from here on, and go when it unmaps them.
        window.bytes -= sum(slot.size for slot in window.announced.values())
        window.announced.clear()
        window.lent = 0
        self.budget.rebalance()

    def _plan(self, window: Window, slot: Slot) -> None:
        if slot.number != window.expected:
            return
        if window.is_flooded:
            self._commands.append(Rewind(window, slot.number))
            return
        window.expected += 1
        window.ended = window.given_up = False
        window.wait(slot)
        self._rounds.pack(window, slot)

    def _step(self, event: events.Advanced) -> None:
        window = event.window
        for number in event.released:
            if slot := window.announced.pop(number, None):
                window.lent -= slot.size * slot.lent
                window.retire(slot)
        if event.wanted > window.wanted:
            seconds = event.busy_seconds / (event.wanted - window.wanted)
            window.step_seconds = _smooth(window.step_seconds, seconds, tuning.STEP_WEIGHT)
            window.wanted = min(event.wanted, window.next_announced)
            waits = window.wanted == window.next_announced
            window.waits += tuning.WAIT_WEIGHT * (waits - window.waits)
            window.stir()
        if window.idle or (self.budget.uneven and event.released):
            window.idle = False
            self.budget.rebalance()

    def _finish(self, event: Finished) -> None:
        job, window = event.job, event.job.lane.window
        self.running.remove(job)
        self.budget.hung.discard(job)
        window.running -= 1
        window.buffer_bytes -= job.buffer_bytes
        self.budget.buffer_bytes -= job.buffer_bytes
        if not job.companions:
            self._conclude(event)
            return
        assert isinstance(job, Visit | Fill)
        for each in job, *job.companions:
            own = event.failures.keys() & each.units.tolist() if event.failures else ()
            failures = {unit: event.failures[unit] for unit in own}
            seconds = event.seconds * len(each.units) / len(job.units)
            self._conclude(replace(event, job=each, failures=failures, seconds=seconds))

    def _conclude(self, event: Finished) -> None:
        job = event.job
        if job.disk and job.disk_fault and not job.saving:
            self._lose(job.disk)
            self._give_up(job)
            return
        failures = event.failures
        if isinstance(job, Pack):
            job.slot.demands[job.lane.index].plan = job.plan
            job.slot.packing -= 1
        elif isinstance(job, Visit | Fill):
            job.lane.unit_seconds = _smooth(
                job.lane.unit_seconds, event.seconds / len(job.units), tuning.UNIT_WEIGHT
            )
            if event.broken:
                failures = dict.fromkeys(job.units.tolist(), event.broken)
        elif event.broken:
            for writes in job.writes:
                for slot in writes.slots():
                    slot.fail(writes.lane.index, 0, event.broken)
        if isinstance(job, Fill):
            job.entry.failed.update(failures)
        elif isinstance(job, Visit) and failures:
            for writes, (_, claim) in zip(job.writes, job.deliveries, strict=True):
                pieces = claim.pieces()
                _blame(writes, pieces.unit, pieces.place, failures)
        elif isinstance(job, ReadRows) and failures:
            positions = np.arange(len(job.rows.place))
            _blame(job.writes[0], positions, job.rows.place, failures)
        elif isinstance(job, Follow):
            _finish_following(job, event)
        if job.saving:
            self._finish_saving(job, job.saving, event)
        else:
            self._let_go(job)

    def _finish_saving(self, job: Job, saving: Saving, event: Finished) -> None:
        disk, unsaved = saving.disk, saving.disk.unsaved
        disk.observe(event.write_seconds, event.decode_seconds)
        if event.failures:
            saving.leave_out(disk.bands(job.lane.table, np.array(list(event.failures))))
        if job.disk_fault or event.broken:
            saving.abandoned = True
            disk.stop_saving()
        self._let_go(job)
        if unsaved and not disk.unsaved:
            self.budget.rebalance()

    def _lose(self, disk: DiskTable) -> None:
        """Lanes that had a damaged file ask for another."""
        disk.lost = True
        for window in self.budget.windows:
            for lane in window.lanes:
                if lane.disk is disk:
                    lane.disk, lane.wants_disk = None, False
        self.budget.rebalance()

    def _give_up(self, job: Job) -> None:
        """For a job that the disk cannot do. Its slots are planned again from the start."""
        if job.saving:
            job.saving.abandoned = True
        for lane, slot, _ in job.writes:
            if not slot.dropped:
                self.budget.rewind(lane.window, slot.number)
        self._let_go(job)

    def _let_go(self, job: Job) -> None:
        """Release what a job held, whether it has run or never will."""
        if isinstance(job, Gather):
            gone = self.cache.unpin(job.pinned)
            self._commands += [Free(None, entry.offset, entry.size) for entry in gone]
        elif isinstance(job, Fill):
            job.entry.jobs -= 1
            if not job.entry.jobs:
                self._publish(job)
        elif job.saving:
            job.saving.jobs -= 1
            if not job.saving.jobs:
                self._end_round(job, job.saving)
        for writes in job.writes:
            writes.lane.window.count_writer(writes, -1)

    def _end_round(self, last: Job, saving: Saving) -> None:
        if isinstance(last, Visit) and not saving.abandoned:
            self._rounds.arrange(last.lane, last.deadline, saving)
        if not saving.jobs:
            saving.disk.settle(saving.strips, UNSAVED if saving.abandoned else SAVED)
            self._stir(saving.disk)

    def _stir(self, disk: DiskTable) -> None:
        for lane in self._lanes():
            if lane.disk is disk:
                lane.changed, lane.wake = True, 0

    def _publish(self, job: Fill) -> None:
        entry = job.entry
        lanes = [lane for lane in self._lanes() if lane.table.may_share_units(job.lane.table)]
        failures = entry.failures_by_band()
        self.cache.publish(entry, entry.units if entry.abandoned else list(failures))
        if not len(entry.units):
            self.cache.remove(entry)
            self._commands.append(Free(None, entry.offset, entry.size))
        for lane in lanes:
            if failures and (claim := lane.backlog.claim(np.array(list(failures)))):
                pieces = claim.pieces()
                _blame(Writes.to(lane, claim.slots), pieces.unit, pieces.place, failures)
            if entry.abandoned:
                lane.changed, lane.wake = True, 0
            self._rounds.gather_filled(lane)

    def _advance(self) -> None:
        budget = self.budget
        for window in budget.windows:
            self._cancel(window)
        budget.settle()
        for window in budget.open_windows:
            self._admit(window)
            if window.has_references:
                self._rounds.follow(window)
        self._dispatch()
        for window in list(budget.windows):
            if not window.closed:
                self._announce(window)
            elif not (window.bytes or window.running or window.queue):
                self._forget(window)

    def _cancel(self, window: Window) -> None:
        """Take out a closed window's queued jobs, and those that only serve dropped slots."""
        if not (window.closed or window.draining):
            return
        for _, _, job in window.queue.copy():
            if job.companions and not _is_wanted(job):
                self._rounds.separate(job)
        queue, window.queue = window.queue, []
        for item in queue:
            job = item[2]
            if _is_wanted(job):
                heapq.heappush(window.queue, item)
                continue
            job.lane.queued -= isinstance(job, Visit | Fill)
            if job.saving:
                job.saving.abandoned = True
            if isinstance(job, Fill):
                job.entry.abandoned = True
            elif isinstance(job, Visit):
                self._rounds.hand_over(job)
            self._let_go(job)

    def _admit(self, window: Window) -> None:
        while window.waiting and not window.waiting[0].packing:
            slot = window.waiting[0]
            if window.has_references:
                slot.lay_out(list(map(Lane.room_for, window.lanes, slot.demands)))
            if not self.budget.reserve(window, slot.cost):
                if slot.number > window.wanted:
                    return  # The client may yet release something.
                error = self.budget.too_large(window, slot.cost)
                slot.fail(0, 0, Failure.of(error))
                window.admit_empty(slot)
            elif not window.waiting or window.waiting[0] is not slot:
                return  # Making the reservation has rewound this window.
            elif self.budget.place(window, slot):
                for lane, demand in zip(window.lanes, slot.demands, strict=True):
                    self._rounds.admit(lane, slot, demand)
                    demand.forget_items()
            else:
                return
            window.stir()

    def _dispatch(self) -> None:
        """Start jobs, a window at a time. Every window may run one, whatever the depth."""
        windows = self.budget.windows
        buffers_free, passed = True, 0
        while passed < len(windows):
            window = windows[(self._turn + passed) % len(windows)]
            passed += 1
            if window.running and len(self.running) >= self._rounds.sizes.depth:
                continue
            if buffers_free and self.budget.may_buffer(window, 1):
                self._start_rounds(window)
            if not window.queue:
                continue
            job = window.queue[0][2]
            if isinstance(job, Pack):
                job.buffer_bytes = min(job.buffer_bytes, self.budget.buffer_limit)
            if job.companions and not self._can_run_together(job):
                self._rounds.separate(job)
                passed = 0
                continue
            if job.disk and (job.disk.lost or job.buffer_bytes > self.budget.buffer_limit):
                self._give_up(_pop(window))
                self.budget.unsettled = True
                passed = 0
                continue
            if job.buffer_bytes and not (
                buffers_free and self.budget.may_buffer(window, job.buffer_bytes)
            ):
                # Smaller jobs must not keep taking the buffers that this one waits for.
                coming = self.budget.buffer_bytes and not self.budget.hung
                buffers_free &= window.buffer_bytes > 0 or not coming
                continue
            self._run(window)
            if job.buffer_bytes or buffers_free:
                self._turn, passed = (self._turn + passed) % len(windows), 0
            else:
                passed -= 1

    def _can_run_together(self, job: Job) -> bool:
        """No reservation covers the buffer of a job with companions, so it may never come."""
        budget, nbytes = self.budget, job.buffer_bytes
        lost = any(each.disk and each.disk.lost for each in (job, *job.companions))
        if lost or nbytes > (budget.one_buffer if budget.hung else budget.buffer_limit):
            return False
        return budget.buffer_bytes > 0 or budget.may_buffer(job.lane.window, nbytes)

    def _start_rounds(self, window: Window) -> None:
        for lane in window.lanes:
            if lane.changed and lane.backlog and not (lane.queued or pacing.awaits_plans(lane)):
                active = sum(other.planned and not other.idle for other in self.budget.windows)
                self._rounds.start(lane, self._lanes(), max(1, active))
            if (disk := lane.disk_in_use) and len(disk.owed) and not (lane.queued or window.closed):
                self._rounds.save_owed(lane, disk)

    def _run(self, window: Window) -> None:
        job = _pop(window)
        self.running.add(job)
        window.running += 1
        window.buffer_bytes += job.buffer_bytes
        self.budget.take_buffer(job.buffer_bytes)
        self._commands.append(job)

    def _announce(self, window: Window) -> None:
        while (slot := window.slots.get(window.next_announced)) and window.is_ready(slot):
            slot.lent = self.budget.may_lend(window, slot)
            borrowing = any(not other.lent for other in window.announced.values())
            if not slot.lent and (slot.number > window.wanted or borrowing):
                return
            window.announce(slot)
            self._commands.append(Announce(window, slot))

    def _forget(self, window: Window) -> None:
        self.budget.windows.remove(window)
        for lane in window.lanes:
            self.cache.unregister(lane.table)
            lane.disk = None
        self._commands.append(Forget(window))

    def _lanes(self) -> list[Lane]:
        return [lane for window in self.budget.windows for lane in window.lanes if lane.backlog]


def _is_wanted(job: Job) -> bool:
    kept = isinstance(job, Fill | Pack) or job.saving is not None
    return not job.lane.window.closed and (
        kept or not all(each.first.dropped for each in job.writes)
    )


def _pop(window: Window) -> Job:
    job: Job = heapq.heappop(window.queue)[2]
    job.lane.queued -= isinstance(job, Visit | Fill)
    return job


def _finish_following(job: Follow, event: Finished) -> None:
    [(lane, slot, _)] = job.writes
    if job.edges is not None and not event.broken:
        if (nbytes := int(job.edges[-1])) > job.room:
            lane.margin = max(lane.margin, tuning.VALUE_MARGIN * nbytes / job.demand.expected_bytes)
            if not job.most:
                slot.postponed = True
                return
        slot.values[lane.index] = job.edges, job.overflow
    for place, failure in event.failures.items():
        slot.fail(lane.index, place, failure)
    del slot.unfollowed[lane.index]


def _blame(writes: Writes, keys: Array, places: Array, failures: dict[int, Failure]) -> None:
    """Record in each slot the first of its items whose key has failed."""
    bad = np.isin(keys, list(failures))
    lane, keys, places = writes.lane, keys[bad], places[bad]
    for slot in writes.slots():
        inside = np.flatnonzero((places >= slot.offset) & (places < slot.offset + slot.size))
        if len(inside):
            first = inside[places[inside].argmin()]
            place = int(places[first]) - slot.offset - slot.starts[lane.index]
            slot.fail(lane.index, place, failures[int(keys[first])])


def _smooth(average: float, value: float, weight: float) -> float:
    return average + weight * (value - average) if average else value
