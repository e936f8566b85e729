"""The third path: decodes units, and places their values in every destination that wants some.

The units are spelled out as chunks, and each destination as a `Link` for each chunk. One native
call then does the job. Fields that take different things from the same chunks are decoded together.
The fourth path lies within this one: `store.py` asks h5py for any chunk that only it can read.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from h5prefetch.chunks.grid import as_bytes, chunk_box
from h5prefetch.errors import Error, UsageError
from h5prefetch.model.arrays import Array, offsets, run_edges
from h5prefetch.model.status import Tally
from h5prefetch.native.records import Chunk, Link
from h5prefetch.planner.table import Table, TablePart
from h5prefetch.transfer.placing import Destination, as_numbers
from h5prefetch.transfer.saving import Saver
from h5prefetch.transfer.store import Chunks, InPlace, Store

_NOTHING: Array = np.empty(0, np.int64)


@dataclass(slots=True)
class Work:
    """Sorted units of one table, and where their values go."""

    table: Table
    units: Array
    pass_bytes: int
    destinations: Sequence[Destination] = ()
    cache: InPlace | None = None
    """Takes the whole bands, which start at a place for each unit."""
    saver: Saver | None = None


class _Output(NamedTuple):
    """A destination, as the C takes it."""

    forms: Array
    links: Array
    positions: Array
    places: Array
    memory: Array
    convert: Callable[[int, int], Array] | None
    flush: Callable[[], None] | None = None


def decode(store: Store, works: Sequence[Work], tally: Tally) -> dict[int, Error]:
    """For tables of the same parts and bands. Returns the errors by unit."""
    shares = [_Share(work) for work in works if len(work.units)]
    if not shares:
        return {}
    table, pass_bytes = shares[0].work.table, max(work.pass_bytes for work in works)
    chunks = Chunks(store, table.sources, *_join(shares), tally)
    in_place = shares[0].in_place() if len(shares) == 1 else None
    outputs = () if in_place else tuple(each for share in shares for each in share.outputs(chunks))
    chunks.decode(table.passes(pass_bytes).nbytes, outputs, in_place)
    errors: dict[int, Error] = {}
    for share in shares:
        share.count_rows(chunks, tally)
        errors |= share.errors(chunks)
    return errors


def _join(shares: list["_Share"]) -> tuple[Array, Array]:
    """The parts and numbers of all their chunks, once each. Each share learns which are its own."""
    if len(shares) == 1:
        return shares[0].part, shares[0].number
    keys = np.concatenate([(each.number, each.band[each.unit], each.part) for each in shares], 1)
    order = np.lexsort(keys)
    new = np.diff(keys[:, order], prepend=-1).any(axis=0)
    chunk = np.empty_like(order)
    chunk[order] = new.cumsum() - 1
    for share, (a, b) in zip(shares, pairwise(offsets([len(s.part) for s in shares])), strict=True):
        share.chunk = chunk[a:b]
    return keys[2, order[new]], keys[0, order[new]]


class _Share:
    """One table's share of a job. `unit`, `part`, `column`, `number` and `chunk` go by chunk."""

    def __init__(self, work: Work) -> None:
        self.work, table, columns = work, work.table, work.table.forms.columns
        part, band, self._inside = table.bands_of(work.units)
        self._units = work.units
        if len(table.parts) > 1:  # Other tables may have numbered the parts in another order.
            order = part.argsort(kind="stable")
            self._units, part, band = work.units[order], part[order], band[order]
            self._inside = self._inside[order]
        first = self._inside * table.unit_chunks[part]
        counts = np.minimum(table.unit_chunks[part], columns.in_band[part] - first)
        self.band, self._edges = band, offsets(counts)
        self.unit = np.arange(len(part)).repeat(counts)
        self.chunk = np.arange(len(self.unit))
        """Its position among the job's chunks."""
        self.part = part[self.unit]
        self.column = self.chunk + (first - self._edges[:-1])[self.unit]
        self.number = columns.chunks[columns.first[self.part] + self.column]
        for axis in reversed(range(table.rank)):
            band, position = np.divmod(band, table.band_grid[part, axis]) if axis else (band, band)
            self.number += (position * columns.band_steps[part, axis])[self.unit]
        self._refusals: dict[int, Error] = {}
        self._converted: tuple[int, Array, Array] = -1, _NOTHING, _NOTHING

    def in_place(self) -> InPlace | None:
        """Where chunks that are finished bands can be decoded with no copy, if each is wanted once.

        What goes to the disk never passes through a slot, where a client could change it.
        """
        work, table = self.work, self.work.table
        if not table.plain or work.saver:
            return None
        if work.cache:
            ends = (self.band + 1) * table.band_rows[self.part]
            short = table.rank == 1 and (ends > table.lead_shape[self.part, 0]).any()
            return None if short else InPlace(work.cache.memory, self._by_unit(work.cache.places))
        if table.boxes or table.most_band_rows > 1 or len(work.destinations) != 1:
            return None
        pieces, memory = work.destinations[0].pieces, work.destinations[0].memory
        once = np.array_equal(pieces.unit, work.units)
        return InPlace(memory.bytes, self._by_unit(pieces.place)) if once else None

    def outputs(self, chunks: Chunks) -> list[_Output]:
        work, table = self.work, self.work.table
        forms = table.forms.of_chunks
        common = np.zeros((len(self.chunk), Link.COLUMNS), np.int64)
        common[:, Link.CHUNK], common[:, Link.NUMBER] = self.chunk, self.number
        common[:, Link.FORM] = forms.start[self.part]

        def output(mode: int, positions: Array, places: Array, memory: Array) -> _Output:
            links = common.copy()
            links[:, Link.MODE] = mode
            convert = partial(self._convert, chunks, links) if table.converts else None
            return _Output(forms.numbers, links, positions, places, memory, convert)

        found = []
        for destination in work.destinations:
            pieces = destination.pieces
            arrays = as_numbers(pieces.position), as_numbers(pieces.place)
            found.append(each := output(destination.mode, *arrays, destination.memory.bytes))
            each.links[:, Link.FIRST] = pieces.unit.searchsorted(self._units)[self.unit]
            each.links[:, Link.STOP] = pieces.unit.searchsorted(self._units, "right")[self.unit]
        if work.cache:
            found.append(each := output(Link.BAND, _NOTHING, _NOTHING, work.cache.memory))
            each.links[:, Link.PLACE] = self._by_unit(work.cache.places)[self.unit]
            each.links[:, Link.WIDTH] = table.row_bytes[self.part]
        if saver := work.saver:
            each = output(Link.BAND, _NOTHING, _NOTHING, _NOTHING)
            memory = saver.plan(each.links, self.part, self.band[self.unit], self.column)
            found.append(
                each._replace(memory=memory, flush=lambda: saver.flush(self.errors(chunks)))
            )
        return found

    def errors(self, chunks: Chunks) -> dict[int, Error]:
        """By unit, each with that of its first chunk."""
        errors = dict(self._refusals)
        if chunks.errors:
            for at in np.isin(self.chunk, list(chunks.errors)).nonzero()[0][::-1].tolist():
                errors[int(self._units[self.unit[at]])] = chunks.errors[int(self.chunk[at])]
        return errors

    def count_rows(self, chunks: Chunks, tally: Tally) -> None:
        """A row counts with the first unit of its band."""
        asked = self.unit[np.isin(self.chunk, chunks.from_h5py)] if chunks.from_h5py else _NOTHING
        heads = self._inside == 0
        for destination in self.work.destinations:
            units = destination.pieces.unit
            rows = heads * (
                units.searchsorted(self._units, "right") - units.searchsorted(self._units)
            )
            if len(asked):
                tally.rows_from_h5py += int(rows[np.unique(asked)].sum())
                rows[asked] = 0
            if self.work.table.contiguous:
                tally.rows_read += int(rows.sum())
            else:
                tally.rows_decoded += int(rows.sum())

    def _by_unit(self, values: Array) -> Array:
        """From the order of the work's units to that of this share's."""
        same = self._units is self.work.units
        return values if same else values[self.work.units.searchsorted(self._units)]

    def _parts(self, first: int, stop: int) -> list[tuple[int, int, int]]:
        """Each part among these chunks, and their range."""
        edges = (first + run_edges(self.part[first:stop])).tolist()
        return [(int(self.part[a]), a, b) for a, b in pairwise(edges)]

    def _convert(self, chunks: Chunks, links: Array, first: int, stop: int) -> Array:
        """The values of a pass that only NumPy can convert. The links learn where they are."""
        if self._converted[0] != first:
            self._converted = -1, _NOTHING, _NOTHING
            found = [self._convert_part(chunks, *each) for each in self._parts(first, stop)]
            sizes = np.repeat(
                [each.nbytes // len(each) for each in found], [len(each) for each in found]
            )
            values = np.concatenate(list(map(as_bytes, found))) if found[1:] else as_bytes(found[0])
            self._converted = first, offsets(sizes)[:-1], values
        links[first:stop, Link.AT] = self._converted[1]
        return self._converted[2]

    def _convert_part(self, chunks: Chunks, number: int, first: int, stop: int) -> Array:
        part = self.work.table.parts[number]
        geometry, places = part.geometry, chunks.records[self.chunk[first:stop], Chunk.AT]
        data = chunks.decoded[places[0] : places[-1] + geometry.chunk_bytes]
        stored = data.view(geometry.conversion.loaded).reshape(-1, *geometry.chunk_shape)
        if len(stored) > len(places):  # Those between are another field's.
            stored = stored[(places - places[0]) // geometry.chunk_bytes]
        if geometry.cast is not None:  # Its form has the C cast it.
            return stored
        try:
            values = part.convert(stored)
        except (ValueError, OverflowError):
            # Only text, alone or in a compound, has values that NumPy refuses to cast.
            if geometry.stored == geometry.dtype or geometry.stored.kind not in "SV":
                raise
            values = np.zeros((len(stored), *geometry.block), geometry.dtype)
            for at, chunk in enumerate(geometry.conversion.apply(stored, part.layout.packing)):
                self._cast_text(part, first + at, chunk, values[at, ...])
        return values

    def _cast_text(self, part: TablePart, at: int, chunk: Array, out: Array) -> None:
        """Only what is selected has to be a number."""
        geometry = part.geometry
        start, extent = chunk_box(geometry.shape, geometry.block, int(self.number[at]))
        inside: list[Any] = list(map(np.arange, extent))
        for axis, pick in zip(geometry.cut.rest, geometry.cut.picks, strict=True):
            inside[axis] = [i for i in range(extent[axis]) if start[axis] + i in pick]
        try:
            out[np.ix_(*inside)] = np.asarray(chunk)[np.ix_(*inside)]
        except (ValueError, OverflowError) as error:
            self._refusals[int(self._units[self.unit[at]])] = UsageError(
                f"{part.layout} is {geometry.stored}, which cannot be delivered as "
                f"{geometry.dtype} ({error!s:.200}); leave out dtype, and convert it in a transform"
            )
