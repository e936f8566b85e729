"""Decodes units a few chunks at a time, and spreads each pass over its destinations."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import prod

import numpy as np

from h5prefetch.arrays import Array, run_edges
from h5prefetch.errors import Error
from h5prefetch.hdf5.store import Store
from h5prefetch.memory.host import Region
from h5prefetch.planning.demand import Pieces
from h5prefetch.planning.geometry import Geometry
from h5prefetch.planning.table import Source, Table
from h5prefetch.status import Tally
from h5prefetch.transfer import copies

_WHOLE_ROW_BYTES = 32 << 10


@dataclass(slots=True)
class Destination:
    """Pieces, sorted by unit, and the memory that their places are in."""

    pieces: Pieces
    memory: Region
    boxes: bool = False
    repeat_edges: bool = False


@dataclass(slots=True)
class _Pass:
    """The same columns of some bands of one source."""

    source: Source
    cut: slice
    """Its place in the job's units."""
    units: Array
    bands: Array
    columns: range


class Decoder:
    """The state of one job. It runs on one thread, and holds one pass of chunks at a time."""

    def __init__(self, store: Store, pass_bytes: int, tally: Tally) -> None:
        self._store, self._pass_bytes, self._tally = store, pass_bytes, tally
        self.errors: dict[int, Error] = {}
        """By unit."""

    def visit(self, table: Table, units: Array, destinations: Sequence[Destination]) -> None:
        edges = [
            [*each.pieces.unit.searchsorted(units).tolist(), len(each.pieces)]
            for each in destinations
        ]
        for step in self._passes(table, units):
            served = [
                (each, each.pieces[edge[step.cut.start] : edge[step.cut.stop]])
                for each, edge in zip(destinations, edges, strict=True)
                if edge[step.cut.start] < edge[step.cut.stop]
            ]
            if len(served) == 1 and (outs := _own_places(step, *served[0])):
                self._load(step, outs)
                continue
            chunks = self._decode(step)
            for destination, pieces in served:
                (_spread_boxes if destination.boxes else _spread_rows)(
                    step, chunks, destination, pieces
                )
            del chunks

    def fill(self, table: Table, units: Array, addresses: Array, cache: Region) -> None:
        for step in self._passes(table, units):
            geometry, places = step.source.geometry, addresses[step.cut]
            last = geometry.cached_band_shape(int(step.bands[-1]))
            if geometry.plain and last == geometry.band_shape:
                shape = (len(places), *geometry.block)
                self._load(step, cache.array(int(places[0]), shape, geometry.dtype))
            else:
                _keep(step, self._decode(step), places.tolist(), cache)

    def _passes(self, table: Table, units: Array) -> Iterator[_Pass]:
        parts = table.part_of_unit(units)
        for first, end in pairwise(run_edges(parts).tolist()):
            source = table.sources[parts[first]]
            geometry = source.geometry
            bands, groups = np.divmod(units[first:end] - source.first_unit, geometry.band_units)
            together = self._pass_bytes // geometry.unit_bytes if geometry.band_units == 1 else 0
            width = max(1, self._pass_bytes // geometry.chunk_bytes)
            for a in range(0, end - first, together or 1):
                b = min(a + (together or 1), end - first)
                start = int(groups[a]) * geometry.unit_columns
                columns = range(start, min(geometry.columns, start + geometry.unit_columns))
                cut = slice(first + a, first + b)
                for c in range(0, len(columns), width):
                    yield _Pass(source, cut, units[cut], bands[a:b], columns[c : c + width])

    def _decode(self, step: _Pass) -> Array:
        """The pass's chunks, with the axes band, column, then those of the dataset."""
        geometry = step.source.geometry
        dtype = object if geometry.stored.hasobject else geometry.stored
        chunks = np.empty((len(step.bands) * len(step.columns), *geometry.block), dtype)
        self._load(step, chunks)
        return chunks.reshape(len(step.bands), len(step.columns), *geometry.block)

    def _load(self, step: _Pass, outs: Array | list[Array]) -> None:
        geometry = step.source.geometry
        numbers = geometry.chunk_numbers(step.bands, step.columns)
        errors = self._store.load(step.source.layout, geometry.block, numbers, outs, self._tally)
        for position, error in errors.items():
            self.errors.setdefault(int(step.units[position // len(step.columns)]), error)
            if not geometry.stored.hasobject:
                # The buffer may hold another client's data.
                out = outs[position] if isinstance(outs, list) else outs[position, ...]
                out.reshape(-1).view(np.uint8).fill(0)


def _own_places(step: _Pass, destination: Destination, pieces: Pieces) -> list[Array]:
    """Where each chunk can be decoded with no copy: if it is one run of one wanted row."""
    geometry = step.source.geometry
    if destination.boxes or not geometry.verbatim or geometry.band_rows > 1:
        return []
    if len(pieces) != len(step.units) or not np.array_equal(pieces.unit, step.units):
        return []
    memory, places = destination.memory, pieces.place.tolist()
    if geometry.plain:
        return [memory.array(place, geometry.block, geometry.dtype) for place in places]
    outs = []
    for place in places:
        row = memory.array(place, geometry.cell, geometry.dtype)
        for column in step.columns:
            out = row[(*geometry.column(column)[1], ...)]
            if out.size != prod(geometry.block) or not out.flags.c_contiguous:
                return []
            outs.append(out.reshape(geometry.block))
    return outs


def _sample_major(geometry: Geometry, chunks: Array) -> Array:
    """A view with the axes column, band, the sample axes and the rest."""
    return chunks.transpose(1, 0, *(axis + 2 for axis in geometry.cut.axes + geometry.cut.rest))


def _spread_rows(step: _Pass, chunks: Array, destination: Destination, pieces: Pieces) -> None:
    geometry = step.source.geometry
    band = step.units.searchsorted(pieces.unit) if len(step.units) > 1 else pieces.unit * 0
    if geometry.plain and geometry.row_bytes < _WHOLE_ROW_BYTES:
        rows = chunks.reshape(-1).view(np.uint8).view(copies.opaque(geometry.row_bytes))
        band *= geometry.band_rows
        band += pieces.source
        copies.move_rows(rows, band, destination.memory, pieces.place)
        return
    inside: tuple[Array, ...] = (pieces.source.astype(np.intp),)
    if len(geometry.band_shape) != 1:
        inside = np.unravel_index(inside[0], geometry.band_shape) if geometry.band_shape else ()
    values = _sample_major(geometry, chunks)
    copies.scatter_rows(
        geometry, values, step.columns, (band, *inside), pieces.place, destination.memory
    )


def _spread_boxes(step: _Pass, chunks: Array, destination: Destination, pieces: Pieces) -> None:
    geometry = step.source.geometry
    origins = [geometry.band_origin(band) for band in step.bands.tolist()]
    bands = step.units.searchsorted(pieces.unit).tolist()
    wanted = list(zip(bands, pieces.source.tolist(), pieces.place.tolist(), strict=True))
    for chunk, column in zip(_sample_major(geometry, chunks), step.columns, strict=True):
        taken, placed = geometry.column(column)
        values = copies.take(chunk, 1 + len(geometry.band_shape), taken)
        for band, box, place in wanted:
            copies.copy_box(
                *(geometry, values[band], origins[band], box),
                *(destination.memory, place, placed, destination.repeat_edges),
            )


def _keep(step: _Pass, chunks: Array, addresses: list[int], cache: Region) -> None:
    """Copy whole bands into the cache, where those of one pass lie end to end."""
    geometry = step.source.geometry
    values = _sample_major(geometry, chunks)
    shapes = [geometry.cached_band_shape(band) for band in step.bands.tolist()]
    together = 1 if geometry.dtype.hasobject else max(1, shapes.count(geometry.band_shape))
    for first in range(0, len(shapes), together):
        shape = shapes[first]
        count = together if shape == geometry.band_shape else 1
        target = cache.array(addresses[first], (count, *shape, *geometry.cell), geometry.dtype)
        lead = (slice(first, first + count), *(slice(n) for n in shape))
        for chunk, column in zip(values, step.columns, strict=True):
            taken, placed = geometry.column(column)
            piece = copies.take(chunk, 0, (*lead, *taken))
            copies.put(target, (*(slice(None),) * len(lead), *placed), piece)
