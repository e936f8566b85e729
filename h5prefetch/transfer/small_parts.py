"""Decodes many small chunked parts in one go, and reads runs of them as if they were files.

The usual path has a fixed cost for each part that is many times the decoding of a small one.
"""

import time
from itertools import pairwise

import numpy as np

from h5prefetch.chunks import codec, filters
from h5prefetch.errors import DamagedError, Error
from h5prefetch.model.arrays import Array, offsets, run_edges
from h5prefetch.model.memory import Region
from h5prefetch.model.status import Tally
from h5prefetch.native import runs
from h5prefetch.planner.table import Table, TablePart
from h5prefetch.storage.reader import Reader
from h5prefetch.transfer import fetching
from h5prefetch.transfer.run_reading import Memory, Reads, RunReader
from h5prefetch.transfer.spreading import Destination

_FAULTS = (*codec.FAULTS, codec.UnusualError)


def visit(
    source: "SmallParts", table: Table, units: Array, destinations: list[Destination]
) -> Array:
    """Serve what lies in small parts. Gives the units that are left."""
    small = _are_small(table, units)
    if not small.any() or len(destinations) != 1:
        return units
    [wanted] = destinations
    pieces = wanted.pieces[_are_small(table, wanted.pieces.unit)]
    failed = fetching.fetch_pieces(source, table, [Destination(pieces, wanted.memory)])
    return units[~small | np.isin(units, list(failed))]


def fill(
    source: "SmallParts", table: Table, units: Array, addresses: Array, cache: Region
) -> tuple[Array, Array]:
    """Fill the units of small parts. Gives those that are left, and their addresses."""
    small = _are_small(table, units)
    if small.any():
        failed = fetching.fetch_bands(source, table, units[small], addresses[small], cache)
        small &= ~np.isin(units, list(failed))
    return units[~small], addresses[~small]


def _are_small(table: Table, units: Array) -> Array:
    small: Array = table.small[table.part_of_unit(units)]
    return small


class SmallParts:
    """A `RunSource` for one job. It gives no causes, so what fails is for the usual path."""

    def __init__(self, reader: Reader, table: Table, pass_bytes: int, tally: Tally) -> None:
        self._files = RunReader(reader, table.files, tally)
        self._table, self._pass_bytes, self._tally = table, pass_bytes, tally
        self.errors: dict[int, Error] = {}

    def locate(self, part: Array) -> tuple[Array, Array]:
        return part, np.zeros_like(part)

    def read(self, files: Array, edges: Array, reads: Reads, memory: Memory) -> None:
        assert isinstance(memory, Region)
        counts = np.diff(edges)
        parts, counts = files[counts > 0], counts[counts > 0]
        edges, bounds = offsets(counts), offsets(self._table.unit_bytes[parts])
        for a, b in pairwise(run_edges(bounds[:-1] // (self._pass_bytes // 2)).tolist()):
            # Zeros, since what a failure leaves must not be another client's data.
            values, firsts = np.zeros(bounds[b] - bounds[a], np.uint8), bounds[a:b] - bounds[a]
            self._decode(parts[a:b], values, firsts.tolist())
            starts, sizes, places = (each[edges[a] : edges[b]] for each in reads)
            runs.copy(values, starts + firsts.repeat(counts[a:b]), memory.bytes, places, sizes)

    def _decode(self, numbers: Array, values: Array, firsts: list[int]) -> None:
        table, tally = self._table, self._tally
        parts = [table.parts[number] for number in numbers.tolist()]
        extents = np.frombuffer(b"".join([part.layout.chunk_extents for part in parts]), np.int64)
        chunks = offsets([part.geometry.columns for part in parts])
        # No filter grows a chunk this much, so a damaged size allocates nothing.
        most = (2 * table.unit_bytes[numbers] + 4096).repeat(np.diff(chunks))
        sizes = extents[1::2] * (extents[1::2] <= most)
        bounds, files = offsets(sizes), table.file[numbers]
        stored, by_file = np.zeros(bounds[-1], np.uint8), run_edges(files)
        reads = (extents[::2].copy(), sizes, bounds[:-1])
        self._files.read(files[by_file[:-1]], chunks[by_file], reads, Region(stored))

        began, source = time.perf_counter(), stored.data
        streams = [source[a:b] for a, b in pairwise(bounds.tolist())]
        each = zip(numbers.tolist(), parts, files.tolist(), firsts, chunks.tolist(), strict=False)
        for number, part, file, first, chunk in each:
            count, nbytes = part.geometry.columns, part.geometry.unit_bytes
            own, out = streams[chunk : chunk + count], values[first : first + nbytes]
            if file in self._files.errors or not _decode_part(part, own, out):
                self.errors[number] = DamagedError("it is not an ordinary part")
            else:
                tally.chunks_decoded += count
                tally.bytes_decoded += nbytes
        tally.decode_seconds += time.perf_counter() - began


def _decode_part(part: TablePart, streams: list[memoryview], out: Array) -> bool:
    """The values then lie at the start of `out`, in the order of a contiguous dataset."""
    geometry, layout = part.geometry, part.layout
    nbytes = geometry.chunk_bytes
    decode, shuffled, _, _ = filters.pipeline(layout.filters, 0, nbytes)
    chunks = np.empty_like(out) if shuffled else out
    for at, stream in zip(range(0, len(out), nbytes), streams, strict=True):
        try:
            if decode is None:
                chunks.data[at : at + nbytes] = stream
            elif not stream or len(decode(stream, out=chunks[at : at + nbytes])) != nbytes:
                return False
        except _FAULTS:
            return False
    if shuffled:
        filters.unshuffle(chunks.reshape(-1, nbytes), out.reshape(-1, nbytes), shuffled)
    if geometry.chunk_shape[1:] != layout.shape[1:]:
        rank, shape = len(layout.shape), (*geometry.grid, *geometry.chunk_shape)
        order = [axis + side for axis in range(rank) for side in (0, rank)]
        padded = [n * step for n, step in zip(geometry.grid, geometry.chunk_shape, strict=True)]
        whole = out.view(f"V{layout.itemsize}").reshape(shape).transpose(order).reshape(padded)
        values = whole[tuple(map(slice, layout.shape))].tobytes()
        out.data[: len(values)] = values
    return True
