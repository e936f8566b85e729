"""Reads uncompressed rows from their files straight into their places."""

import time
from itertools import pairwise
from typing import Any, Protocol

import numpy as np

from h5prefetch.errors import Error
from h5prefetch.model.arrays import Array, run_edges
from h5prefetch.model.memory import Region
from h5prefetch.model.status import Tally
from h5prefetch.planner import tuning
from h5prefetch.planner.demand import RowPlaces
from h5prefetch.planner.table import Table
from h5prefetch.storage.reader import Reader
from h5prefetch.transfer.spreading import Destination


class Memory(Protocol):
    """On the host or on a GPU."""

    def view(self, offset: int, nbytes: int) -> Any: ...


def fetch(
    reader: Reader, table: Table, rows: RowPlaces, memory: Memory, tally: Tally
) -> dict[int, Error]:
    """Returns errors by position in `rows`."""
    began = time.perf_counter()
    sizes, files = table.row_bytes[rows.part], table.file[rows.part]
    starts = table.offset[rows.part] + rows.row * sizes
    order = np.lexsort((starts, files))
    files, reads = files[order], (starts[order], sizes[order], rows.place[order])
    edges = run_edges(files).tolist()
    stamps = [table.files[file] for file in files[edges[:-1]].tolist()]

    errors: dict[int, Error] = {}
    if not (isinstance(memory, Region) and reader.read_many(stamps, edges, reads, memory.bytes)):
        for stamp, (a, b) in zip(stamps, pairwise(edges), strict=True):
            try:
                reader.read(stamp, *_buffers(memory, *(each[a:b].tolist() for each in reads)))
            except Error as error:
                for position in order[a:b].tolist():
                    layout, row = table.parts[rows.part[position]].layout, rows.row[position]
                    errors[position] = type(error)(f"cannot read row {row} of {layout}: {error}")
    tally.reads += len(sizes)
    tally.bytes_read += int(sizes.sum())
    tally.read_seconds += time.perf_counter() - began
    return errors


def is_sparse(table: Table, units: Array, destinations: list[Destination]) -> bool:
    """Whether so few rows of these contiguous blocks are wanted that each is best read alone."""
    if not table.contiguous or table.rank != 1 or any(each.boxes for each in destinations):
        return False
    rows = sum(len(each.pieces) for each in destinations)
    nbytes = table.unit_bytes[table.part_of_unit(units)].sum()
    return rows * 2 * tuning.OWN_READ_BYTES < nbytes and all(
        kind.plain for kind in table.geometries
    )


def fetch_pieces(
    reader: Reader, table: Table, destinations: list[Destination], tally: Tally
) -> dict[int, Error]:
    """Returns errors by unit."""
    errors: dict[int, Error] = {}
    for destination in destinations:
        pieces = destination.pieces
        part = table.part_of_unit(pieces.unit)
        row = (pieces.unit - table.first_unit[part]) * table.band_shape[part, 0] + pieces.position
        failed = fetch(reader, table, RowPlaces(part, row, pieces.place), destination.memory, tally)
        errors |= {int(pieces.unit[position]): error for position, error in failed.items()}
    return errors


def _buffers(
    memory: Memory, starts: list[int], sizes: list[int], places: list[int]
) -> tuple[list[int], list[Any]]:
    """Rows that follow each other both in the file and in memory are one buffer."""
    runs: list[list[int]] = []
    for start, size, place in zip(starts, sizes, places, strict=True):
        if runs and start - runs[-1][0] == place - runs[-1][1] == runs[-1][2]:
            runs[-1][2] += size
        else:
            runs.append([start, place, size])
    return [start for start, _, _ in runs], [memory.view(place, size) for _, place, size in runs]
