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
from h5prefetch.model.arrays import Array, distinct, offsets, ranges, run_edges
from h5prefetch.planner import pacing, tuning
from h5prefetch.planner.budget import Budget
from h5prefetch.planner.cache import ABSENT, Cache
from h5prefetch.planner.demand import Demand, Pieces, RowPlaces
from h5prefetch.planner.disk import LEFT_OUT, SAVED, SAVING, UNSAVED, DiskTable, Saving
from h5prefetch.planner.jobs import Arrange, Clear, Fetch, Fill, Follow, Gather, Job, Load, Visit
from h5prefetch.planner.shares import Machine
from h5prefetch.planner.siblings import Leaders, same_columns
from h5prefetch.planner.table import Table
from h5prefetch.planner.window import Lane, Slot, Window


class Rounds:
    def __init__(self, cache: Cache, machine: Machine, budget: Budget) -> None:
        self._cache, self._machine, self._budget = cache, machine, budget
        self._serial = count()
        self.depth = machine.reads
        """How many jobs may be out at once."""
        self._leaders: Leaders | None = None
        self._led: list[Visit | Fill] = []
        """Both are set while the jobs of a round's siblings are made."""

    def admit(self, lane: Lane, slot: Slot, demand: Demand) -> None:
        """Queue what can be done at once for a new slot, and put the rest in the backlog."""
        base = slot.offset + slot.starts[lane.index]
        pieces, direct, zero = demand.split()
        for kind, rows in ((Fetch, direct), (Clear, zero)):
            if rows is not None:
                nbytes = demand.nbytes * len(rows.part) // demand.count
                for cut in self._cuts(lane, slot.number, len(rows.part), nbytes):
                    part = RowPlaces(rows.part[cut], rows.row[cut], rows.place[cut] + base)
                    self._queue(kind(lane, slot.number, part, slots=[(lane, slot)]))
        if not len(pieces):
            return
        cached = at_hand = self._cache.address.take(pieces.unit) > ABSENT
        lane.window.rows += len(pieces)
        lane.window.hits += int(np.count_nonzero(cached))
        each_bytes = demand.nbytes / len(pieces)
        for some in self._lots(lane, slot, pieces, cached, each_bytes):
            self._gather(lane, some, [slot])
        if (disk := lane.disk_in_use) and disk.saved and disk.layout.by_row:
            saved = ~cached & (disk.states_of(lane.table, pieces.unit) == SAVED)
            for some in self._lots(lane, slot, pieces, saved, each_bytes):
                self._queue(Load(lane, slot.number, some, slots=[(lane, slot)], disk=disk))
            at_hand = cached | saved
        if not at_hand.all():
            rest = pieces[~at_hand] if at_hand.any() else pieces
            lane.backlog.add(slot.number, rest, base, demand.nbytes)
            lane.changed = True

    def gather_filled(self, lane: Lane) -> None:
        """Queue copies of the waiting pieces whose bands have reached the cache."""
        found = self._cache.address.take(lane.backlog.needs.unit) > ABSENT
        if not found.any():
            return
        claim = lane.backlog.claim_bands(found)
        pieces, numbers = claim.pieces(), claim.needs.slot.repeat(claim.needs.count)
        nbytes = int(len(pieces) * lane.sample_bytes / lane.sample_items)
        for cut in self._cuts(lane, numbers[0], len(pieces), nbytes):
            within = numbers[cut]
            slots = [lane.window.slots[n] for n in within[run_edges(within)[:-1]].tolist()]
            self._gather(lane, pieces[cut], slots)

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
        # Claiming scans the backlog, so the round has to be in proportion to it. Among rivals
        # the first are smaller, since a round cannot serve those that plan just after it.
        size = len(lane.backlog.needs) // (512 if rivals > 1 and not window.wanted else 32)
        if due > size:
            costs = _costs(lane, units[: min(due, 1024 * self._machine.threads)]).cumsum()
            enough = self.depth * self._job_bytes(lane)
            size = max(size, int(costs.searchsorted(enough)) + 1)
        size = min(size, due)
        lane.changed = size < due
        lane.wake = window.wanted + margin + 1 if margin and size == due else 0
        mark = next(self._serial)
        self._serve(lane, lanes, units[:size], deadlines[:size])
        if size and lane.siblings:
            made = (job for _, serial, job in window.queue if serial > mark)
            self._add_companions([job for job in made if isinstance(job, Visit | Fill)], lanes)

    def save_owed(self, lane: Lane, disk: DiskTable) -> None:
        """Queue a round of this node's share of what several nodes save together."""
        if disk.buffer_bytes > self._budget.buffer_limit:
            disk.crowded = not lane.window.idle
            return
        saving, units = disk.begin_owed(lane.table, self.depth * self._job_bytes(lane))
        deadline = lane.window.wanted
        cuts = self._unit_cuts(lane, units, deadline)
        jobs = [Visit(lane, deadline, units[cut], [], disk=disk, saving=saving) for cut in cuts]
        self._queue_decoding(jobs)

    def separate(self, job: Job) -> None:
        """Queue the companions of a queued job as jobs of their own."""
        assert isinstance(job, Visit | Fill)
        companions, job.companions, job.kept_passes = job.companions, [], 0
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
            costs = _costs(lane, units)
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
                    job.slots = [(lane, slot)]
                    job.buffer_bytes = self._machine.buffer_bytes(lane.table)
                    self._queue(job)

    def hand_over(self, job: Visit) -> None:
        """Queue the parts of a cancelled visit that other windows still wait for."""
        disk = None if job.saving else job.disk
        for lane, claim in job.deliveries:
            slots = [(owner, slot) for owner, slot in job.slots if owner is lane]
            if not all(slot.dropped for _, slot in slots):
                units, deadline = distinct(claim.needs.unit), min(claim.slots())
                visit = Visit(lane, deadline, units, [(lane, claim)], slots=slots, disk=disk)
                self._queue_decoding([visit])

    def arrange(self, lane: Lane, deadline: int, saving: Saving) -> None:
        """Queue the second round for those of these bands that need one."""
        disk = saving.disk
        groups, sizes = disk.groups(lane.table, saving.strips)
        for a, b in pairwise(run_edges(offsets(sizes)[:-1] // self._job_bytes(lane)).tolist()):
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
            for cut in self._cuts(lane, slot.number, count, int(count * each_bytes)):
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
        edges = offsets([len(job.units) for job in jobs])
        for other in lanes:
            if not other.backlog or not other.table.may_share_units(table):
                continue
            claim, ranks = other.backlog.claim(units, whole_bands=bool(loads))
            for job, (a, b) in zip(jobs, pairwise(ranks.searchsorted(edges).tolist()), strict=True):
                if a < b:
                    job.deliveries.append((other, share := claim[a:b]))
                    job.slots += [(other, other.window.slots[number]) for number in share.slots()]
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
        costs = _costs(lane, heads) * table.band_units[part]
        for a, b in pairwise(self._job_edges(lane, heads, costs, deadlines).tolist()):
            yield np.sort(heads[a:b]), int(deadlines[a])

    def _unit_cuts(self, lane: Lane, units: Array, deadline: int) -> list[slice]:
        edges = self._job_edges(lane, units, _costs(lane, units), np.array([deadline]))
        return [slice(a, b) for a, b in pairwise(edges.tolist())]

    def _gather(self, lane: Lane, pieces: Pieces, slots: list[Slot]) -> None:
        addresses = self._cache.address.take(pieces.unit)
        pinned = self._cache.pin(lane.table, pieces.unit)
        targets = [(lane, slot) for slot in slots]
        self._queue(Gather(lane, slots[0].number, pieces, addresses, pinned, slots=targets))

    def _job_bytes(self, lane: Lane, decodes: bool = True) -> int:
        """Every job costs a turn of the event loop, so they are as large as leaves enough."""
        # Past two a thread, jobs are out for slow reads, and a long one would hold up its slot.
        jobs = self.depth + 1 + 2 * max(0, self.depth - 2 * self._machine.threads)
        most = tuning.MOST_JOB_BYTES if decodes else tuning.MOST_COPY_BYTES
        return min(most, max(tuning.LEAST_JOB_BYTES, lane.window.grant // jobs))

    def _shared_bytes(self, lane: Lane, nbytes: int) -> int:
        """For work that a client needs now or next, which all threads should share."""
        share = -(-nbytes // self._machine.threads)
        return min(self._job_bytes(lane), max(tuning.LEAST_JOB_BYTES, share))

    def _job_edges(self, lane: Lane, units: Array, costs: Array, deadlines: Array) -> Array:
        """Cut work into jobs. The slot that the client waits for shares none with later ones."""
        if self._leaders:
            return run_edges(self._leaders.jobs_of(lane.table, units))
        before = costs.cumsum() - costs
        urgent = np.broadcast_to(deadlines <= lane.window.wanted, len(costs))
        nbytes = int(costs[urgent].sum())
        later = -1 - (before - nbytes) // self._job_bytes(lane)
        return run_edges(np.where(urgent, before // self._shared_bytes(lane, nbytes), later))

    def _cuts(self, lane: Lane, deadline: int, length: int, nbytes: int) -> Iterator[slice]:
        # The slot after the wanted one may have a single step to get ready in, as at the start.
        urgent = deadline <= lane.window.wanted + 1
        size = self._shared_bytes(lane, nbytes) if urgent else self._job_bytes(lane, decodes=False)
        step = -(-length // max(1, round(nbytes / size)))
        return (slice(start, start + step) for start in range(0, length, step))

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
    for _, slot in job.slots:
        slot.jobs += 1
    if job.saving:
        job.saving.jobs += 1


def _add_room_for_companions(job: Visit | Fill) -> None:
    """They take turns at one buffer. Unless they go in step, passes are kept for those behind."""
    table, passes = job.lane.table, (each.pass_bytes for each in (job, *job.companions))
    in_step = (
        len(each.units) == len(job.units)
        and each.pass_bytes == job.pass_bytes
        and same_columns(table, each.lane.table)
        for each in job.companions
    )
    job.buffer_bytes = max(each.buffer_bytes for each in (job, *job.companions))
    if not all(in_step):
        job.kept_passes, nbytes = min(tuning.KEPT_PASSES, len(job.companions)), max(passes)
        sizes = (kind.pass_chunks(nbytes) * kind.chunk_bytes for kind in table.geometries)
        job.buffer_bytes += job.kept_passes * max(sizes)


def _gains_from_saving(lane: Lane, disk: DiskTable) -> bool:
    window = lane.window
    if not window.planned or lane.span * window.sample_bytes > window.grant:
        return True  # It would be decoded again and again.
    # One decode an epoch is worth saving if the trainer waits for it, and comes back for more.
    first_epoch = next(iter(window.slots.values())).end_sample <= window.epoch_samples
    single_pass = window.span == 0 and first_epoch
    return window.waits > tuning.WAITING_SHARE and not (single_pass or disk.is_slow)


def _units_of(table: Table, heads: Array) -> Array:
    return ranges(heads, table.band_units[table.part_of_unit(heads)])


def _costs(lane: Lane, units: Array) -> Array:
    table, disk = lane.table, lane.disk_in_use
    costs: Array = table.unit_bytes[table.part_of_unit(units)]
    if table.contiguous:
        costs //= tuning.READING_SPEEDUP
    elif disk and disk.saved:
        costs[disk.states_of(table, units) == SAVED] //= tuning.READING_SPEEDUP
    pieces = lane.window.grant / lane.window.sample_bytes * lane.sample_items / max(1, table.units)
    costs += tuning.UNIT_OVERHEAD_BYTES + int(pieces * tuning.PIECE_OVERHEAD_BYTES)
    return costs
