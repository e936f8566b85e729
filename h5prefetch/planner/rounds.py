"""Turns what lanes wait for into jobs.

A *round* is some of a lane's due units. Rounds are small and are made only when a thread is about
to be free, so that a visit serves every slot that any client has planned by then.
"""

import heapq
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import count, pairwise

import numpy as np

from h5prefetch.model.arrays import Array, distinct, run_edges
from h5prefetch.planner import pacing, tuning
from h5prefetch.planner.cache import ABSENT, Cache
from h5prefetch.planner.demand import Demand, Pieces, RowPlaces
from h5prefetch.planner.jobs import Clear, Fetch, Fill, Gather, Job, Visit
from h5prefetch.planner.shares import Machine
from h5prefetch.planner.table import Table
from h5prefetch.planner.window import Lane, Slot


class Rounds:
    def __init__(
        self, cache: Cache, machine: Machine, make_room: Callable[[Lane, int], bool]
    ) -> None:
        self._cache, self._machine, self._make_room = cache, machine, make_room
        self._serial = count()
        self.depth = machine.reads
        """How many jobs may be out at once."""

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
        cached = self._cache.address.take(pieces.unit) > ABSENT
        hits = int(np.count_nonzero(cached))
        lane.window.rows += len(pieces)
        lane.window.hits += hits
        if hits < len(pieces):
            lane.backlog.add(slot.number, pieces[~cached] if hits else pieces, base, demand.nbytes)
            lane.changed = True
        if hits:
            ready = pieces if hits == len(pieces) else pieces[cached]
            ready.place += base
            for cut in self._cuts(lane, slot.number, hits, demand.nbytes * hits // len(pieces)):
                self._gather(lane, ready[cut], [slot])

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
        units, deadlines = units[absent], deadlines[absent]
        due = pacing.due(lane, deadlines, rivals) if len(units) else 0
        # Claiming scans the backlog, so the round has to be in proportion to it.
        size = len(lane.backlog.needs) // 32
        if due > size:
            costs = _costs(table, units[: min(due, 1024 * self._machine.threads)]).cumsum()
            enough = self.depth * self._job_bytes(lane)
            size = max(size, int(costs.searchsorted(enough)) + 1)
        size = min(size, due)
        lane.changed = size < due
        lane.wake = window.wanted + margin + 1 if margin and size == due else 0
        units, deadlines = units[:size], deadlines[:size]
        if size and self._keeps(lane):
            self._fill(lane, units, deadlines)
            absent = self._cache.address.take(units) == ABSENT
            units, deadlines = units[absent], deadlines[absent]
        if len(units):
            self._visit(lane, lanes, units, deadlines)

    def hand_over(self, job: Visit) -> None:
        """Queue the parts of a cancelled visit that other windows still wait for."""
        for lane, claim in job.deliveries:
            slots = [(owner, slot) for owner, slot in job.slots if owner is lane]
            if not all(slot.dropped for _, slot in slots):
                units, deadline = distinct(claim.needs.unit), min(claim.slots())
                self._queue_decoding([Visit(lane, deadline, units, [(lane, claim)], slots=slots)])

    def _keeps(self, lane: Lane) -> bool:
        if lane.resident:
            return True
        # Part of a contiguous dataset is not worth keeping: the page cache has it.
        return not lane.cache_full and not lane.table.contiguous

    def _visit(self, lane: Lane, lanes: list[Lane], units: Array, deadlines: Array) -> None:
        edges = self._job_edges(lane, _costs(lane.table, units), deadlines)
        units = units[np.lexsort((units, np.repeat(edges[:-1], np.diff(edges))))]
        jobs = [Visit(lane, int(deadlines[a]), units[a:b], []) for a, b in pairwise(edges.tolist())]
        for other in lanes:
            if not other.backlog or not other.table.may_share_units(lane.table):
                continue
            claim, ranks = other.backlog.claim(units)
            for job, (a, b) in zip(jobs, pairwise(ranks.searchsorted(edges).tolist()), strict=True):
                if a < b:
                    job.deliveries.append((other, share := claim[a:b]))
                    job.slots += [(other, other.window.slots[number]) for number in share.slots()]
        self._queue_decoding(jobs)

    def _fill(self, lane: Lane, units: Array, deadlines: Array) -> None:
        """Queue fills for the bands of these units, as far as the cache has room."""
        table = lane.table
        part = table.part_of_unit(units)
        heads = units - (units - table.first_unit[part]) % table.band_units[part]
        first = np.sort(np.unique(heads, return_index=True)[1])
        heads, deadlines, part = heads[first], deadlines[first], part[first]
        costs = _costs(table, heads) * table.band_units[part]
        for a, b in pairwise(self._job_edges(lane, costs, deadlines).tolist()):
            entry = self._cache.add(table, np.sort(heads[a:b]), partial(self._make_room, lane))
            if entry is None:
                return
            edges = self._job_edges(lane, _costs(table, entry.units), deadlines[a : a + 1])
            jobs = [
                Fill(lane, int(deadlines[a]), entry.units[c:d], entry.addresses[c:d], entry)
                for c, d in pairwise(edges.tolist())
            ]
            entry.jobs += len(jobs)
            self._queue_decoding(jobs)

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

    def _job_edges(self, lane: Lane, costs: Array, deadlines: Array) -> Array:
        """Cut work into jobs. The slot that the client waits for shares none with later ones."""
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
        machine = self._machine.at_depth(self.depth)
        buffer_bytes = machine.buffer_bytes(jobs[0].lane.table)
        for job in jobs:
            job.buffer_bytes, job.pass_bytes = buffer_bytes, machine.pass_bytes
            self._queue(job)

    def _queue(self, job: Job) -> None:
        for _, slot in job.slots:
            slot.jobs += 1
        job.lane.queued += isinstance(job, Visit | Fill)
        heapq.heappush(job.lane.window.queue, (job.deadline, next(self._serial), job))


def _costs(table: Table, units: Array) -> Array:
    costs: Array = table.unit_bytes[table.part_of_unit(units)]
    costs //= 4 if table.contiguous else 1
    costs += tuning.UNIT_OVERHEAD_BYTES
    return costs
