"""Turns what lanes wait for into jobs.

A *round* is some of a lane's due units. Rounds are small and are made only when a thread is about
to be free, so that a visit serves every slot that any client has planned by then.
"""

import heapq
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import count, pairwise

import numpy as np

from h5prefetch.model import limits
from h5prefetch.model.arrays import Array, offsets, ranges, run_edges
from h5prefetch.planner import pacing, tuning
from h5prefetch.planner.backlog import Needs
from h5prefetch.planner.budget import Budget
from h5prefetch.planner.cache import ABSENT, Cache
from h5prefetch.planner.demand import Demand, PackedPlan, Pieces, RowPlaces
from h5prefetch.planner.disk import LEFT_OUT, SAVED, SAVING, UNSAVED, DiskTable, Saving
from h5prefetch.planner.jobs import (
    Arrange,
    Clear,
    Fill,
    Follow,
    Gather,
    Job,
    Pack,
    ReadRows,
    ReadSaved,
    Visit,
)
from h5prefetch.planner.shares import Machine
from h5prefetch.planner.siblings import Leaders
from h5prefetch.planner.table import Table
from h5prefetch.planner.window import Lane, Slot, Window, Writes


class Rounds:
    def __init__(self, cache: Cache, machine: Machine, budget: Budget) -> None:
        self._cache, self._machine, self._budget = cache, machine, budget
        self._serial = count()
        self.sizes = pacing.JobSizes(machine)
        self._leaders: Leaders | None = None
        self._led: list[Visit | Fill] = []
        """Both are set while the jobs of a round's siblings are made."""

    def pack(self, window: Window, slot: Slot) -> None:
        """For a slot that has just come. Rows that are at hand need no plan."""
        for lane, demand in zip(window.lanes, slot.demands, strict=True):
            at_hand = lane.resident or (lane.disk and lane.disk.layout.by_row)
            if demand.count >= tuning.PACKED_APART_ROWS and demand.is_plain and not at_hand:
                slot.packing += 1
                nbytes = demand.count * tuning.PACKING_BYTES
                self._queue(Pack(lane, window.wanted, slot, buffer_bytes=nbytes))

    def admit(self, lane: Lane, slot: Slot, demand: Demand) -> None:
        """Queue what can be done at once for a new slot, and put the rest in the backlog."""
        base = slot.offset + slot.starts[lane.index]
        writes, table, disk = [Writes(lane, slot, slot.serial + 1)], lane.table, lane.disk_in_use
        if demand.plan:
            self._admit_packed(writes[0], demand.plan, base)
            return
        pieces, as_runs, zero = demand.split()
        for kind, rows in ((ReadRows, as_runs), (Clear, zero)):
            if rows is not None:
                nbytes = demand.nbytes * len(rows.part) // demand.count
                for cut in self.sizes.copy_cuts(lane, slot.number, len(rows.part), nbytes):
                    part = RowPlaces(rows.part[cut], rows.row[cut], rows.place[cut] + base)
                    self._queue(kind(lane, slot.number, part, writes=writes))
        if not len(pieces):
            return
        cached = at_hand = self._cache.address.take(pieces.unit) > ABSENT
        lane.window.rows += len(pieces)
        lane.window.hits += int(np.count_nonzero(cached))
        each_bytes = demand.nbytes / len(pieces)
        for some in self._lots(lane, slot, pieces, cached, each_bytes):
            self._gather(some, some.unit, writes[0])
        if disk and disk.saved and disk.layout.by_row:
            saved = ~cached & (disk.states_of(table, pieces.unit) == SAVED)
            for some in self._lots(lane, slot, pieces, saved, each_bytes):
                self._queue(ReadSaved(lane, slot.number, some, writes=writes, disk=disk))
            at_hand = cached | saved
        if not at_hand.all():
            plan = demand.pack_some(pieces[~at_hand] if at_hand.any() else pieces)
            lane.backlog.add(slot.number, plan.at(base), plan.heads)
            lane.changed = True

    def _admit_packed(self, writes: Writes, plan: PackedPlan, base: int) -> None:
        lane, number, packed = writes.lane, writes.first.number, plan.at(base)
        cached = self._cache.address.take(plan.heads) > ABSENT
        lane.window.rows += int(plan.edges[-1])
        if len(units := plan.heads[cached]):
            lane.window.hits += int(np.diff(plan.edges)[cached].sum())
            needs = Needs(lane.table, units, np.full(len(units), number), (packed,), number)
            self._gather(needs, units, writes)
        if len(units) < len(cached):
            lane.backlog.add(number, packed, plan.heads[~cached])
            lane.changed = True

    def gather_filled(self, lane: Lane) -> None:
        """Queue copies of the waiting pieces whose bands have reached the cache."""
        units = lane.backlog.deadlines()[0]
        claim = lane.backlog.claim(units[self._cache.address.take(units) > ABSENT], True)
        if claim is None:
            return
        table, slots = lane.table, claim.slots
        parts = table.part_of_unit(claim.units)
        held = int((table.unit_bytes[parts] * table.band_units[parts]).sum())
        nbytes = min(held, len(slots) * lane.window.slots[slots.start].nbytes)
        for each in claim.cut(round(nbytes / self.sizes.copy_bytes(lane, slots.start, nbytes))):
            self._gather(each, claim.units, Writes.to(lane, each.slots))

    def start(self, lane: Lane, lanes: list[Lane], rivals: int) -> None:
        """Queue a round for `lane`, whose visits also serve the other `lanes`."""
        window, table = lane.window, lane.table
        lane.changed = False
        margin = pacing.slack(lane)
        if window.wanted < lane.wake and lane.backlog.first_slot > window.wanted + margin:
            return
        units, deadlines = lane.backlog.deadlines()
        absent = self._cache.address.take(units) == ABSENT
        if disk := lane.disk_in_use:
            absent &= disk.states_of(table, units) != SAVING
        units, deadlines = units[absent], deadlines[absent]
        due = pacing.due(lane, deadlines, rivals) if len(units) else 0
        # Claiming scans the waiting units, so the round has to be in proportion to them. Among
        # rivals the first are smaller, since a round cannot serve those that plan just after it.
        first = rivals > 1 and not window.wanted
        size = len(units) // (tuning.FIRST_ROUNDS if first else tuning.ROUNDS)
        if due > size:
            costs = pacing.costs(
                lane, units[: min(due, tuning.ROUND_UNITS * self._machine.threads)]
            ).cumsum()
            enough = self.sizes.round_bytes(lane)
            size = max(size, int(costs.searchsorted(enough)) + 1)
        size = min(size, due)
        lane.changed = size < due
        lane.wake = window.wanted + margin + 1 if margin and size == due else 0
        mark = next(self._serial)
        urgent = units[: min(size, int(deadlines.searchsorted(window.wanted, "right")))]
        self.sizes.urgent_bytes = int(pacing.costs(lane, urgent).sum()) if len(urgent) else 0
        self._serve(lane, lanes, units[:size], deadlines[:size])
        self.sizes.urgent_bytes = 0
        if size and lane.siblings:
            made = (job for _, serial, job in window.queue if serial > mark)
            self._add_companions([job for job in made if isinstance(job, Visit | Fill)], lanes)

    def save_owed(self, lane: Lane, disk: DiskTable) -> None:
        """Queue a round of this node's share of what several nodes save together."""
        if disk.buffer_bytes > self._budget.buffer_limit:
            disk.crowded = not lane.window.idle
            return
        saving, units = disk.begin_owed(lane.table, self.sizes.round_bytes(lane))
        deadline = lane.window.wanted
        cuts = self._unit_cuts(lane, units, deadline)
        jobs = [Visit(lane, deadline, units[cut], [], disk=disk, saving=saving) for cut in cuts]
        self._queue_decoding(jobs)

    def separate(self, job: Job) -> None:
        """Queue the companions of a queued job as jobs of their own."""
        assert isinstance(job, Visit | Fill)
        companions, job.companions = job.companions, []
        self._size_buffers([job])
        for companion in companions:
            self._push(companion)

    def _add_companions(self, jobs: list[Visit | Fill], lanes: list[Lane]) -> None:
        """Have a round's decodes serve its lane's siblings too."""
        self._led = [job for job in jobs if job.saving or not job.disk]
        if not self._led:
            return
        leader, deadlines = jobs[0].lane, np.array([job.deadline for job in self._led])
        self._leaders = Leaders(leader.table, [job.units for job in self._led])
        for lane in leader.siblings:
            units = self._leaders.units_of(lane.table)
            units = units[self._cache.address.take(units) == ABSENT]
            if disk := lane.disk_in_use:
                units = units[np.isin(disk.states_of(lane.table, units), (UNSAVED, LEFT_OUT))]
            if len(units) and lane.window.slots:
                self._serve(lane, lanes, units, deadlines[self._leaders.jobs_of(lane.table, units)])
        for job in self._led:
            _add_room_for_companions(job)
        self._leaders, self._led = None, []

    def _serve(self, lane: Lane, lanes: list[Lane], units: Array, deadlines: Array) -> None:
        """Queue the jobs that bring these units, which are in the order of their deadlines."""
        if len(units) and (disk := lane.disk_in_use):
            units, deadlines = self._use_disk(lane, lanes, disk, units, deadlines)
        if len(units) and self._keeps(lane):
            self._fill(lane, units, deadlines)
            absent = self._cache.address.take(units) == ABSENT
            units, deadlines = units[absent], deadlines[absent]
        if self._leaders:
            waiting = np.isin(units, lane.backlog.deadlines()[0])
            units, deadlines = units[waiting], deadlines[waiting]
        if len(units):
            costs = pacing.costs(lane, units)
            edges = pairwise(self._job_edges(lane, units, costs, deadlines).tolist())
            jobs = [Visit(lane, int(deadlines[a]), np.sort(units[a:b]), []) for a, b in edges]
            self._deliver(jobs, lanes)

    def follow(self, window: Window) -> None:
        """Queue the last job of each slot whose references have all arrived.

        Values that outgrow their slot are outside the budget, so they wait until they are needed.
        """
        for slot in window.slots.values():
            needed = slot.number <= window.wanted + 1
            if slot.unfollowed and (needed or not slot.postponed) and window.has_rows(slot):
                most = needed * max(self._budget.asked, limits.LEAST_WORKER_BYTES)
                for index, room in slot.unfollowed.items():
                    lane, place = window.lanes[index], slot.offset + slot.starts[index]
                    job = Follow(lane, slot.number, slot.demands[index], place, room, most)
                    job.writes = [Writes(lane, slot, slot.serial + 1)]
                    job.buffer_bytes = self._machine.buffer_bytes(lane.table)
                    self._queue(job)

    def hand_over(self, job: Visit) -> None:
        """Queue the parts of a cancelled visit that other windows still wait for."""
        disk = None if job.saving else job.disk
        for writes, (lane, claim) in zip(job.writes, job.deliveries, strict=True):
            if not writes.first.dropped:
                deadline = writes.first.number
                visit = Visit(
                    lane, deadline, claim.units, [(lane, claim)], writes=[writes], disk=disk
                )
                self._queue_decoding([visit])

    def arrange(self, lane: Lane, deadline: int, saving: Saving) -> None:
        """Queue the second round for those of these bands that need one."""
        disk = saving.disk
        groups, sizes = disk.groups(lane.table, saving.strips)
        for a, b in pairwise(run_edges(offsets(sizes)[:-1] // self.sizes.job_bytes(lane)).tolist()):
            job = Arrange(lane, deadline, groups[a:b], disk=disk, saving=saving)
            job.buffer_bytes, job.pass_bytes = disk.arrange_bytes, disk.pass_bytes
            self._queue(job)

    def _lots(
        self, lane: Lane, slot: Slot, pieces: Pieces, chosen: Array, each_bytes: float
    ) -> Iterator[Pieces]:
        """The chosen pieces of a new slot, a job's worth at a time, with their final places."""
        if count := int(np.count_nonzero(chosen)):
            pieces = pieces if count == len(pieces) else pieces[chosen]
            places = pieces.place + (slot.offset + slot.starts[lane.index])
            for cut in self.sizes.copy_cuts(lane, slot.number, count, int(count * each_bytes)):
                yield Pieces(pieces.unit[cut], pieces.position[cut], places[cut])

    def _use_disk(
        self, lane: Lane, lanes: list[Lane], disk: DiskTable, units: Array, deadlines: Array
    ) -> tuple[Array, Array]:
        """Queue visits that come from the disk or go to it. Returns what is left."""
        states, room = disk.states_of(lane.table, units), self._budget.buffer_limit
        load = (states == SAVED) & (disk.load_bytes <= room)
        save = (states == UNSAVED) & (disk.buffer_bytes <= room and _gains_from_saving(lane, disk))
        if load.any():
            jobs = [
                Visit(lane, deadline, _units_of(lane.table, heads), [], disk=disk)
                for heads, deadline in self._bands(lane, units[load], deadlines[load])
            ]
            self._deliver(jobs, [other for other in lanes if other.disk is disk])
        if save.any():
            jobs = []
            for heads, deadline in self._bands(lane, units[save], deadlines[save]):
                saving, all_units = disk.begin(lane.table, heads), _units_of(lane.table, heads)
                jobs += [
                    Visit(lane, deadline, all_units[cut], [], disk=disk, saving=saving)
                    for cut in self._unit_cuts(lane, all_units, deadline)
                ]
            self._deliver(jobs, lanes)
        rest = ~(load | save)
        return units[rest], deadlines[rest]

    def _keeps(self, lane: Lane) -> bool:
        if lane.resident:
            return True
        # Part of a contiguous dataset is not worth keeping: the page cache has it.
        return not lane.cache_full and not lane.table.contiguous

    def _deliver(self, jobs: list[Visit], lanes: list[Lane]) -> None:
        """Give one lane's visits all that they can serve in these lanes, and queue them."""
        table, loads = jobs[0].lane.table, jobs[0].disk and not jobs[0].saving
        units = np.concatenate([job.units for job in jobs])
        owners = np.arange(len(jobs)).repeat([len(job.units) for job in jobs])
        for other in lanes:
            if other.table.may_share_units(table) and (
                claim := other.backlog.claim(units, bool(loads))
            ):
                order = units.argsort()
                owner = owners[order[units.searchsorted(claim.units, sorter=order)]]
                claim = claim.of(by_job := owner.argsort(kind="stable"))
                edges = run_edges(owner := owner[by_job])
                firsts = np.minimum.reduceat(claim.deadlines, edges[:-1]).tolist()
                last = other.window.slots[claim.slots.stop - 1]
                for number, first, (a, b) in zip(
                    owner[edges[:-1]].tolist(), firsts, pairwise(edges.tolist()), strict=True
                ):
                    jobs[number].deliveries.append((other, claim.of(slice(a, b))))
                    jobs[number].writes.append(
                        Writes(other, other.window.slots[first], last.serial + 1)
                    )
        self._queue_decoding(jobs)

    def _fill(self, lane: Lane, units: Array, deadlines: Array) -> None:
        """Queue fills for the bands of these units, as far as the cache has room."""
        for heads, deadline in self._bands(lane, units, deadlines):
            entry = self._cache.add(lane.table, heads, partial(self._budget.make_cache_room, lane))
            if entry is None:
                return
            jobs = [
                Fill(lane, deadline, entry.units[cut], entry.addresses[cut], entry)
                for cut in self._unit_cuts(lane, entry.units, deadline)
            ]
            entry.jobs += len(jobs)
            self._queue_decoding(jobs)

    def _bands(self, lane: Lane, units: Array, deadlines: Array) -> Iterator[tuple[Array, int]]:
        """The sorted first units of these units' bands, a job's worth or one band at a time."""
        table = lane.table
        part = table.part_of_unit(units)
        heads = units - (units - table.first_unit[part]) % table.band_units[part]
        first = np.sort(np.unique(heads, return_index=True)[1])
        heads, deadlines, part = heads[first], deadlines[first], part[first]
        costs = pacing.costs(lane, heads) * table.band_units[part]
        for a, b in pairwise(self._job_edges(lane, heads, costs, deadlines).tolist()):
            yield np.sort(heads[a:b]), int(deadlines[a])

    def _job_edges(self, lane: Lane, units: Array, costs: Array, deadlines: Array) -> Array:
        if self._leaders:
            return run_edges(self._leaders.jobs_of(lane.table, units))
        return self.sizes.edges(lane, costs, deadlines)

    def _unit_cuts(self, lane: Lane, units: Array, deadline: int) -> list[slice]:
        edges = self._job_edges(lane, units, pacing.costs(lane, units), np.array([deadline]))
        return [slice(a, b) for a, b in pairwise(edges.tolist())]

    def _gather(self, pieces: Pieces | Needs, units: Array, writes: Writes) -> None:
        addresses, pinned = (
            self._cache.address.take(units),
            self._cache.pin(writes.lane.table, units),
        )
        self._queue(
            Gather(writes.lane, writes.first.number, pieces, addresses, pinned, writes=[writes])
        )

    def _queue_decoding(self, jobs: Sequence[Visit | Fill]) -> None:
        """The jobs are one lane's."""
        self._size_buffers(jobs)
        for job in jobs:
            leaders = self._leaders
            if leaders and (leader := leaders.jobs_of(job.lane.table, job.units[:1])[0]) >= 0:
                _count(job)
                self._led[leader].companions.append(job)
            else:
                self._queue(job)

    def _size_buffers(self, jobs: Sequence[Visit | Fill]) -> None:
        buffer_bytes = self._machine.buffer_bytes(jobs[0].lane.table)
        for job in jobs:
            job.buffer_bytes, job.pass_bytes = buffer_bytes, self._machine.pass_bytes
            if disk := job.disk:
                job.buffer_bytes = disk.save_bytes if job.saving else disk.load_bytes
                job.pass_bytes = disk.pass_bytes

    def _queue(self, job: Job) -> None:
        _count(job)
        self._push(job)

    def _push(self, job: Job) -> None:
        job.lane.queued += isinstance(job, Visit | Fill)
        heapq.heappush(job.lane.window.queue, (job.deadline, next(self._serial), job))


def _count(job: Job) -> None:
    """Tell those who have to wait for it."""
    for writes in job.writes:
        writes.lane.window.count_writer(writes, 1)
    if job.saving:
        job.saving.jobs += 1


def _add_room_for_companions(job: Visit | Fill) -> None:
    """They share one pass of chunks. What each saves or converts has a buffer of its own."""
    jobs = sorted((job, *job.companions), key=lambda each: each.buffer_bytes)
    own = [each.buffer_bytes // 2 for each in jobs[:-1] if each.saving or each.lane.table.converts]
    job.buffer_bytes = jobs[-1].buffer_bytes + sum(own)


def _gains_from_saving(lane: Lane, disk: DiskTable) -> bool:
    window = lane.window
    if not window.planned or lane.spills or lane.reach * window.sample_bytes > window.grant:
        return True  # It would be decoded again and again.
    if lane.table.contiguous:
        return False  # What a node fetches alone is kept as it is.
    # One decode an epoch is worth saving if the trainer waits for it, and comes back for more.
    first_epoch = next(iter(window.slots.values())).end_sample <= window.epoch_samples
    single_pass = window.span == 0 and first_epoch
    return window.waits > tuning.WAITING_SHARE and not (single_pass or disk.is_slow)


def _units_of(table: Table, heads: Array) -> Array:
    return ranges(heads, table.band_units[table.part_of_unit(heads)])
