"""When to visit a unit, and in how large jobs.

A visit serves every slot in the window. The later it comes, the further the window has rolled and
the fewer visits an epoch takes. So a unit is due when one of these holds:

- All the uses of its band are in the window already, or no more slots are coming.
- Its deadline, the first slot that needs it, is a short lead away.
- At the measured speeds of the trainer and the decoders, the work with earlier deadlines could not
  otherwise end in time. This spreads a sweep over the trainer's steps, where it costs no waiting.

A trainer that takes next to no time has no steps to hide work in. Its units wait until they are
asked for, which takes the fewest visits.
"""

from bisect import bisect_right
from collections.abc import Iterator

import numpy as np

from h5prefetch.model.arrays import Array, run_edges
from h5prefetch.planner import tuning
from h5prefetch.planner.disk import SAVED
from h5prefetch.planner.shares import Machine
from h5prefetch.planner.window import Lane


def slack(lane: Lane) -> int:
    """How many slots may pass between two looks at a long window, which cost its length each."""
    return len(lane.window.slots) // tuning.LOOKS


def awaits_plans(lane: Lane) -> bool:
    """Whether enough slots are about to be admitted that a round should serve them too."""
    waiting = lane.window.waiting
    return len(waiting) > slack(lane) and waiting[0].packing > 0


def due(lane: Lane, deadlines: Array, rivals: int) -> int:
    """How many of the units with these ascending deadlines are due."""
    window = lane.window
    if (window.ended and not window.waiting) or not window.planned or not lane.span:
        return len(deadlines)
    settled = _last_settled(lane)
    if settled is not None:
        return int(deadlines.searchsorted(max(settled, window.wanted), "right"))

    length = next(reversed(window.slots)) + 1 - window.wanted
    lead = sum(length > each for each in tuning.LEAD_LENGTHS) + length // tuning.LEAD_SHARE
    now = window.wanted + slack(lane)
    steady = len(deadlines) / max(1, length - lead)
    capacity = 0.0
    if lane.unit_seconds:
        capacity = tuning.DECODING_MARGIN * window.step_seconds / lane.unit_seconds / rivals
    soon = int(deadlines.searchsorted(now + lead, "right"))
    if capacity < tuning.NEGLIGIBLE_STEP * steady:
        # The lead keeps the threads fed, but is of no use to a sweep that is all due at once.
        return soon if 2 * soon < len(deadlines) else int(deadlines.searchsorted(now, "right"))
    steps = np.arange(1, max(2, length - lead + 1))
    late = deadlines.searchsorted(now + lead + steps, "right") - steps * max(capacity, steady)
    return max(soon, int(late.max()))


def _last_settled(lane: Lane) -> int | None:
    """The last slot whose bands have no use beyond the window, if the window is that long."""
    window = lane.window
    first = next(iter(window.slots))
    horizon = window.admitted_samples - lane.span
    count = bisect_right(
        range(first, first + len(window.slots)), horizon, key=lambda n: window.slots[n].end_sample
    )
    return first + count - 1 if count else None


def costs(lane: Lane, units: Array) -> Array:
    """The work of each, as the bytes that could be decoded in its time."""
    table, disk = lane.table, lane.disk_in_use
    each: Array = table.unit_bytes[parts := table.part_of_unit(units)]
    if table.contiguous:
        each //= tuning.READING_SPEEDUP
    elif disk and disk.saved:
        each[disk.states_of(table, units) == SAVED] //= tuning.READING_SPEEDUP
    pieces = lane.window.grant / lane.window.sample_bytes * lane.sample_items / max(1, table.units)
    each += table.unit_chunks[parts] * tuning.CHUNK_OVERHEAD_BYTES
    each += tuning.UNIT_OVERHEAD_BYTES + int(pieces * tuning.PIECE_OVERHEAD_BYTES)
    return each


class JobSizes:
    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self.depth = machine.reads
        """How many jobs may be out at once."""
        self.urgent_bytes = 0
        """Of the round that is being made. Threads share all of that, not each band of it."""

    def round_bytes(self, lane: Lane) -> int:
        return self.depth * self.job_bytes(lane)

    def job_bytes(self, lane: Lane, decodes: bool = True) -> int:
        """Every job costs a turn of the event loop, so they are as large as leaves enough."""
        # Past two a thread, jobs are out for slow reads, and a long one would hold up its slot.
        threads = self._machine.threads
        jobs = threads + min(
            self.depth + 1 - threads, tuning.WAITING_JOBS + threads // tuning.WAITING_JOBS_SHARE
        )
        jobs += 3 * max(0, self.depth - 2 * threads)
        most = tuning.MOST_JOB_BYTES * (1 + (threads >= tuning.MANY_THREADS))
        most = most if decodes else tuning.MOST_COPY_BYTES
        return min(most, max(tuning.LEAST_JOB_BYTES, lane.window.grant // jobs))

    def _shared_bytes(self, lane: Lane, nbytes: int) -> int:
        """For work that a client needs now or next, which all threads should share."""
        share = -(-nbytes // self._machine.threads)
        least = tuning.LEAST_JOB_BYTES * self._machine.slot_factor
        return min(self.job_bytes(lane), max(least, share))

    def edges(self, lane: Lane, costs: Array, deadlines: Array) -> Array:
        """Cut work into jobs. The slot that the client waits for shares none with later ones."""
        before = costs.cumsum() - costs
        urgent = np.broadcast_to(deadlines <= lane.window.wanted, len(costs))
        nbytes = int(costs[urgent].sum())
        rest = int(before[-1] + costs[-1]) - nbytes
        even = -(-rest // max(1, round(rest / self.job_bytes(lane))))
        shared = self._shared_bytes(lane, max(nbytes, self.urgent_bytes))
        return run_edges(np.where(urgent, before // shared, -1 - (before - nbytes) // max(1, even)))

    def copy_bytes(self, lane: Lane, deadline: int, nbytes: int) -> int:
        # The slot after the wanted one may have a single step to get ready in, as at the start.
        urgent = deadline <= lane.window.wanted + 1
        size = self._shared_bytes(lane, nbytes) if urgent else self.job_bytes(lane, decodes=False)
        # Many threads would end short copies faster than Python starts them, and have other slots.
        least = lane.window.planned * self._machine.threads * tuning.THREAD_COPY_BYTES
        return max(size, min(least, tuning.MOST_COPY_BYTES))

    def copy_cuts(self, lane: Lane, deadline: int, length: int, nbytes: int) -> Iterator[slice]:
        size = self.copy_bytes(lane, deadline, nbytes)
        step = -(-length // max(1, round(nbytes / size)))
        return (slice(start, start + step) for start in range(0, length, step))
