"""Runs one of the planner's jobs on the calling thread."""

import time
from typing import Any

import numpy as np

from h5prefetch.errors import Error, Failure
from h5prefetch.model.arrays import Array
from h5prefetch.model.memory import Region
from h5prefetch.model.status import Tally
from h5prefetch.native import runs
from h5prefetch.planner import tuning
from h5prefetch.planner.demand import RowPlaces
from h5prefetch.planner.disk import DiskTable
from h5prefetch.planner.jobs import Arrange, Clear, Fetch, Fill, Gather, Job, Load, Visit
from h5prefetch.planner.table import Table
from h5prefetch.transfer import box_copies, fetching, loading
from h5prefetch.transfer.decoder import Decoder, Destination
from h5prefetch.transfer.saving import Saver
from h5prefetch.transfer.store import Store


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
        decoder = Decoder(self.store, job.pass_bytes, tally)
        match job:
            case Visit(disk=DiskTable() as disk, saving=None):
                _load(job, disk, _destinations(job), tally)
            case Load(disk=DiskTable() as disk):
                _load(job, disk, [Destination(job.pieces, memory)], tally)
            case Visit(disk=DiskTable() as disk):
                saver = Saver(table, disk, tally)
                decoder.visit(table, job.units, _destinations(job), saver)
                job.disk_fault = saver.fault
            case Arrange(disk=DiskTable() as disk):
                saver = Saver(table, disk, tally)
                saver.arrange(job.groups)
                job.disk_fault = saver.fault
            case Visit():
                destinations = _destinations(job)
                if fetching.is_sparse(table, job.units, destinations):
                    return fetching.fetch_pieces(self.store.reader, table, destinations, tally)
                decoder.visit(table, job.units, destinations)
            case Fill() if fetching.has_small_parts(table, job.units):
                reader, cache = self.store.reader, self._cache
                return fetching.fetch_bands(reader, table, job.units, job.addresses, cache, tally)
            case Fill():
                decoder.fill(table, job.units, job.addresses, self._cache)
            case Gather() if table.boxes:
                repeat = job.lane.repeat_edges
                box_copies.from_bands(table, job.pieces, job.addresses, self._cache, memory, repeat)
            case Gather() if table.dtype.hasobject:
                self._gather_objects(job, memory)
            case Gather():
                self._gather_rows(job, memory)
            case Fetch():
                repeat = job.lane.repeat_edges
                return fetching.fetch(self.store.reader, table, job.rows, memory, tally, repeat)
            case Clear():
                _clear(table, job.rows, memory)
        return decoder.errors

    def _gather_rows(self, job: Gather, memory: Region) -> None:
        table, pieces, cache = job.lane.table, job.pieces, self._cache.bytes
        size = table.uniform_bytes
        if size:
            starts = job.addresses + pieces.position.astype(np.int64) * size
            runs.copy(cache, starts, memory.bytes, pieces.place, size)
            return
        sizes = table.row_bytes[table.part_of_unit(pieces.unit)]
        runs.copy(cache, job.addresses + pieces.position * sizes, memory.bytes, pieces.place, sizes)

    def _gather_objects(self, job: Gather, memory: Region) -> None:
        table, pieces = job.lane.table, job.pieces
        columns = (table.part_of_unit(pieces.unit), pieces.unit, job.addresses)
        for part, unit, address, wanted, place in zip(
            *_lists(*columns, pieces.position, pieces.place), strict=True
        ):
            geometry = table.parts[part].geometry
            band = (unit - table.parts[part].first_unit) // geometry.band_units
            shape = (1, *geometry.cached_band_shape(band), *geometry.cell)
            values = self._cache.array(address, shape, geometry.dtype)
            row = values.reshape(-1, *geometry.cell)[wanted, ...]
            memory.array(place, geometry.cell, geometry.dtype)[...] = row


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
    if 0 < size <= tuning.TEMPORARY_BYTES and not table.dtype.hasobject:
        zero = np.zeros(size, np.uint8)
        runs.copy(zero, np.zeros_like(rows.place), memory.bytes, rows.place, size)
        return
    for part, place in zip(*_lists(rows.part, rows.place), strict=True):
        geometry = table.parts[part].geometry
        if geometry.dtype.hasobject:
            memory.array(place, geometry.cell, geometry.dtype).fill(None)
        else:
            memory.view(place, geometry.row_bytes).fill(0)


def _lists(*arrays: Array) -> list[list[Any]]:
    return [array.tolist() for array in arrays]
