"""Runs one of the planner's jobs on the calling thread."""

import sys
import time
from typing import Any

import numpy as np

from h5prefetch.errors import Error, Failure
from h5prefetch.model.arrays import Array, distinct
from h5prefetch.model.memory import Region
from h5prefetch.model.status import Tally
from h5prefetch.native import runs
from h5prefetch.planner import tuning
from h5prefetch.planner.demand import RowPlaces
from h5prefetch.planner.disk import DiskTable
from h5prefetch.planner.jobs import Arrange, Clear, Fetch, Fill, Follow, Gather, Job, Load, Visit
from h5prefetch.planner.table import Table
from h5prefetch.transfer import box_copies, fetching, loading, small_parts
from h5prefetch.transfer.decoder import Decoder, Destination
from h5prefetch.transfer.run_reading import TableFiles
from h5prefetch.transfer.saving import Saver
from h5prefetch.transfer.sharing import Passes, RecentChunks, take_turns
from h5prefetch.transfer.small_parts import SmallParts
from h5prefetch.transfer.store import Store
from h5prefetch.transfer.variable import VariableValues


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
        table, memory = job.lane.table, job.lane.window.memory
        files = TableFiles(self.store.reader, table, tally)
        match job:
            case Visit(disk=DiskTable() as disk, saving=None):
                _load(job, disk, _destinations(job), tally)
            case Load(disk=DiskTable() as disk):
                _load(job, disk, [Destination(job.pieces, memory)], tally)
            case Arrange(disk=DiskTable() as disk):
                saver = Saver(table, disk, tally)
                saver.arrange(job.groups)
                job.disk_fault = saver.fault
            case Visit() if not job.companions and not job.disk:
                return self._visit(job, files, tally)
            case Fill() if not job.companions:
                return self._fill(job, files, tally)
            case Visit() | Fill():
                return self._decode([job, *job.companions], tally)
            case Gather() if table.boxes:
                repeat = job.lane.repeat_edges
                box_copies.from_bands(table, job.pieces, job.addresses, self._cache, memory, repeat)
            case Gather():
                self._gather_rows(job, memory)
            case Fetch():
                return fetching.fetch(files, table, job.rows, memory, job.lane.repeat_edges)
            case Follow():
                return self._follow(job, memory, tally)
            case Clear():
                _clear(table, job.rows, memory)
        return {}

    def _visit(self, job: Visit, files: TableFiles, tally: Tally) -> dict[int, Error]:
        table, destinations = job.lane.table, _destinations(job)
        if fetching.is_sparse(table, job.units, destinations):
            return fetching.fetch_pieces(files, table, destinations)
        small = SmallParts(self.store.reader, table, job.pass_bytes, tally)
        units = small_parts.visit(small, table, job.units, destinations)
        decoder = Decoder(self.store, job.pass_bytes, tally)
        decoder.visit(table, units, destinations)
        return decoder.errors

    def _fill(self, job: Fill, files: TableFiles, tally: Tally) -> dict[int, Error]:
        table, bands = job.lane.table, (job.units, job.addresses)
        if fetching.has_small_parts(table, job.units):
            return fetching.fetch_bands(files, table, *bands, self._cache)
        small = SmallParts(self.store.reader, table, job.pass_bytes, tally)
        bands = small_parts.fill(small, table, *bands, self._cache)
        decoder = Decoder(self.store, job.pass_bytes, tally)
        take_turns([decoder.filling(table, *bands, self._cache)])
        return decoder.errors

    def _decode(self, jobs: list[Visit | Fill], tally: Tally) -> dict[int, Error]:
        recent = RecentChunks(jobs[0].kept_passes) if len(jobs) > 1 else None
        decoders = [Decoder(self.store, job.pass_bytes, tally, recent) for job in jobs]
        take_turns(self._passes(*each, tally) for each in zip(jobs, decoders, strict=True))
        return {unit: error for decoder in decoders for unit, error in decoder.errors.items()}

    def _passes(self, job: Visit | Fill, decoder: Decoder, tally: Tally) -> Passes:
        table = job.lane.table
        if isinstance(job, Fill):
            yield from decoder.filling(table, job.units, job.addresses, self._cache)
            return
        saver = Saver(table, job.disk, tally) if job.disk else None
        yield from decoder.visiting(table, job.units, _destinations(job), saver)
        job.disk_fault = saver.fault if saver else ""

    def _gather_rows(self, job: Gather, memory: Region) -> None:
        table, pieces, cache = job.lane.table, job.pieces, self._cache.bytes
        size = table.uniform_bytes
        if size:
            starts = job.addresses + pieces.position.astype(np.int64) * size
            runs.copy(cache, starts, memory.bytes, pieces.place, size)
            return
        sizes = table.row_bytes[table.part_of_unit(pieces.unit)]
        runs.copy(cache, job.addresses + pieces.position * sizes, memory.bytes, pieces.place, sizes)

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


def _clear(table: Table, rows: RowPlaces, memory: Region) -> None:
    size = table.uniform_bytes
    if 0 < size <= tuning.TEMPORARY_BYTES:
        zero = np.zeros(size, np.uint8)
        runs.copy(zero, np.zeros_like(rows.place), memory.bytes, rows.place, size)
        return
    for part, place in zip(*_lists(rows.part, rows.place), strict=True):
        memory.view(place, table.parts[part].geometry.row_bytes).fill(0)


def _lists(*arrays: Array) -> list[list[Any]]:
    return [array.tolist() for array in arrays]
