"""Runs one of the planner's jobs on the calling thread, by one of four paths.

A row is copied from memory (`placing.py`), read as runs of a data file (`reading.py`) or of the
disk cache (`loading.py`), decoded from chunks (`decoding.py`), or asked of h5py (`fallback.py`).
"""

import sys
import time

import numpy as np

from h5prefetch.errors import Error, Failure
from h5prefetch.model.arrays import distinct
from h5prefetch.model.status import Tally
from h5prefetch.planner.backlog import Needs
from h5prefetch.planner.demand import Pieces
from h5prefetch.planner.disk import DiskTable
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
from h5prefetch.system.memory import Region
from h5prefetch.transfer import loading, placing, reading
from h5prefetch.transfer.decoding import Work, decode
from h5prefetch.transfer.placing import Destination
from h5prefetch.transfer.references import VariableValues
from h5prefetch.transfer.saving import Saver
from h5prefetch.transfer.store import InPlace, Store


class Runner:
    """Safe to call from many threads: the planner gives no two jobs the same bytes to change."""

    def __init__(self, store: Store, cache: Region) -> None:
        self.store, self._cache = store, cache

    def run(self, job: Job, tally: Tally) -> dict[int, Failure]:
        """Returns what failed, as `Finished.failures` wants it."""
        began = time.perf_counter()
        # Padding in edge chunks is arbitrary, and a cast must not warn about it.
        with np.errstate(all="ignore"):
            errors = self._run(job, tally)
        other = tally.read_seconds + tally.decode_seconds + tally.write_seconds
        tally.copy_seconds += max(0.0, time.perf_counter() - began - other)
        return {key: Failure.of(error) for key, error in errors.items()}

    def _run(self, job: Job, tally: Tally) -> dict[int, Error]:
        table, memory, repeat = job.lane.table, job.lane.window.memory, job.lane.repeat_edges
        match job:
            case Gather():
                pieces, starts = job.pieces, job.addresses
                if isinstance(claim := pieces, Needs):
                    pieces = claim.pieces()
                    starts = starts.repeat(
                        np.diff(pieces.unit.searchsorted(claim.units, "right"), prepend=0)
                    )
                assert isinstance(pieces, Pieces)
                placing.from_bands(table, pieces, starts, self._cache.bytes, memory.bytes, repeat)
                tally.rows_copied += len(pieces)
            case ReadRows():
                return reading.read_rows(self.store.reader, table, job.rows, memory, tally, repeat)
            case Visit(disk=DiskTable() as disk, saving=None):
                _load(job, disk, _destinations(job), tally)
            case ReadSaved(disk=DiskTable() as disk):
                _load(job, disk, [Destination(job.pieces, memory)], tally)
            case Visit() | Fill():
                return self._decode([job, *job.companions], tally)
            case Arrange(disk=DiskTable() as disk):
                saver = Saver(table, disk, tally)
                saver.arrange(job.groups)
                job.disk_fault = saver.fault
            case Follow():
                return self._follow(job, memory, tally)
            case Pack():
                job.plan = job.slot.demands[job.lane.index].pack()
            case Clear():
                placing.clear(table, job.rows, memory)
        return {}

    def _decode(self, jobs: list[Visit | Fill], tally: Tally) -> dict[int, Error]:
        works, savers = [], {}
        for job in jobs:
            works.append(work := Work(job.lane.table, job.units, job.pass_bytes))
            if isinstance(job, Fill):
                work.cache = InPlace(self._cache.bytes, job.addresses)
                continue
            work.destinations = wanted = _destinations(job)
            if job.disk:
                work.saver = savers[job] = Saver(work.table, job.disk, tally)
            elif len(jobs) == 1 and reading.is_sparse(work.table, job.units, wanted):
                return reading.read_pieces(self.store.reader, work.table, wanted, tally)
        errors = decode(self.store, works, tally)
        for job, saver in savers.items():
            job.disk_fault = saver.fault
        return errors

    def _follow(self, job: Follow, memory: Region, tally: Tally) -> dict[int, Error]:
        table, parts = job.lane.table, job.demand.reference_parts()
        used = distinct(parts)
        layouts = [table.parts[part].layout for part in used.tolist()]
        values = VariableValues(self.store, layouts, used.searchsorted(parts), table.member, tally)
        # A copy, since the client could change them between their check and their use.
        references = memory.array(job.place, parts.shape, table.dtype).copy()
        values.locate(references, job.buffer_bytes, job.most or sys.maxsize)
        job.edges, nbytes = values.edges, int(values.edges[-1])
        if nbytes <= job.room:
            values.read(memory.view(job.place, nbytes))
        elif job.most:
            job.overflow = np.zeros(nbytes, np.uint8)
            values.read(job.overflow)
        if values.failure is None:
            return {}
        return {values.failure[0] * table.dtype.itemsize: values.failure[1]}


def _destinations(job: Visit) -> list[Destination]:
    return [
        Destination(claim.pieces(), lane.window.memory, lane.table.boxes, lane.repeat_edges)
        for lane, claim in job.deliveries
    ]


def _load(job: Job, disk: DiskTable, destinations: list[Destination], tally: Tally) -> None:
    try:
        loading.load(job.lane.table, disk, destinations, tally)
    except OSError as error:
        job.disk_fault = str(error)
    else:
        tally.rows_read += sum(len(each.pieces) for each in destinations)
