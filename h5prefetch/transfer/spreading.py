"""Copies what one destination wants out of each pass of a run.

What runs for each chunk holds the GIL, so all that can be is worked out once for the run.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from h5prefetch.chunks.grid import as_bytes
from h5prefetch.model.arrays import Array
from h5prefetch.model.memory import Region
from h5prefetch.native import kernel
from h5prefetch.planner import tuning
from h5prefetch.planner.demand import Pieces
from h5prefetch.transfer import box_copies, copies
from h5prefetch.transfer.passes import PartUnits, Pass

_ONE_BY_ONE_BYTES = 32 << 10
"""From this size on, copying a piece twice costs more than a Python call for each."""
_ALL = slice(None)


@dataclass(slots=True)
class Destination:
    """Pieces, sorted by unit, and the memory that their places are in."""

    pieces: Pieces
    memory: Region
    boxes: bool = False
    repeat_edges: bool = False


class Spreader(ABC):
    def __init__(self, run: PartUnits, destination: Destination, edges: Array) -> None:
        self._run, self._geometry, self._destination = run, run.geometry, destination
        self._pieces = destination.pieces[edges[0] : edges[-1]]
        self._edges: list[int] = (edges - edges[0]).tolist()
        """Where each unit's pieces start."""
        self._band = (np.arange(len(run.units)) % run.together).repeat(edges[1:] - edges[:-1])
        """Each piece's band, counted within its pass."""
        self._prepare()

    def wants(self, step: Pass) -> bool:
        return self._edges[step.start] < self._edges[step.stop]

    def own_places(self) -> tuple[Region, Array] | None:
        """Where the run's chunks can be decoded with no copy, if each is one row, wanted once."""
        geometry, destination = self._geometry, self._destination
        if geometry.band_rows > 1 or destination.boxes or not geometry.plain:
            return None
        once = self._edges == list(range(len(self._edges)))
        return (destination.memory, self._pieces.place) if once else None

    @abstractmethod
    def spread(self, step: Pass, chunks: Array) -> None: ...

    @abstractmethod
    def _prepare(self) -> None: ...

    def _cut(self, step: Pass) -> slice:
        return slice(self._edges[step.start], self._edges[step.stop])

    def _cuts(self, step: Pass, piece_bytes: int) -> list[slice]:
        """The pass's pieces, in lots whose temporary copy stays small."""
        start, stop = self._edges[step.start], self._edges[step.stop]
        size = max(1, tuning.TEMPORARY_BYTES // piece_bytes)
        return [slice(at, min(at + size, stop)) for at in range(start, stop, size)]

    def _positions(self) -> tuple[Array, ...]:
        """Each row's band within its pass, then its position along each sample axis."""
        shape, position = self._geometry.band_shape, self._pieces.position.astype(np.intp)
        if len(shape) == 1:
            return self._band, position
        return self._band, *(np.unravel_index(position, shape) if shape else ())


class Compiled(Spreader):
    """One call of the kernel moves a whole pass."""

    def _prepare(self) -> None:
        geometry, (band, *inside) = self._geometry, self._positions()
        starts = band * (geometry.columns * geometry.block_bytes)
        for axis, positions in zip(geometry.cut.axes, inside, strict=True):
            starts += positions * geometry.chunk_steps[axis]
        assert kernel.loops
        assert geometry.strides
        memory, places = self._destination.memory.bytes, self._pieces.place
        self._scatter: Callable[..., None] = kernel.loops.scatter
        self._arguments = [
            (
                *(starts[cut := self._cut(step)], memory, places[cut], *geometry.strides),
                *(geometry.stored.itemsize, step.columns.start, len(step.columns)),
                geometry.block_bytes,
            )
            for step in self._run.passes
        ]

    def spread(self, step: Pass, chunks: Array) -> None:
        self._scatter(chunks, *self._arguments[step.number])


class WholeRows(Spreader):
    """Small rows that lie finished in their chunks, and are moved as single elements."""

    def _prepare(self) -> None:
        self._dtype = copies.opaque(self._geometry.row_bytes)
        memory, places = self._destination.memory, self._pieces.place
        self._target, self._where = copies.rows_at(memory, places, (), self._dtype)
        self._band *= self._geometry.band_rows
        self._band += self._pieces.position

    def spread(self, step: Pass, chunks: Array) -> None:
        rows = chunks.reshape(-1).view(np.uint8).view(self._dtype)
        for cut in self._cuts(step, self._dtype.itemsize):
            self._target[self._where[cut]] = rows.take(self._band[cut])


class SmallPieces(Spreader):
    """One NumPy call moves all the wanted rows of a column."""

    def _prepare(self) -> None:
        geometry = self._geometry
        self._opaque = geometry.stored == geometry.dtype and geometry.dtype.names is not None
        dtype = copies.opaque(geometry.dtype.itemsize) if self._opaque else geometry.dtype
        memory, places = self._destination.memory, self._pieces.place
        self._target, self._where = copies.rows_at(memory, places, geometry.cell, dtype)
        index = self._positions()
        # NumPy is fastest with a single index array.
        alone = self._run.together == 1 and len(index) > 1
        self._index = index[alone:]
        self._lead = (0 if alone else _ALL, *(_ALL for _ in index[1:]))

    def spread(self, step: Pass, chunks: Array) -> None:
        geometry, target, lead = self._geometry, self._target, self._lead
        columns = self._run.sample_major(
            step, chunks.view(target.dtype) if self._opaque else chunks
        )
        lots = [
            (self._where[cut], tuple([each[cut] for each in self._index]))
            for cut in self._cuts(step, geometry.piece_bytes)
        ]
        for position, number in enumerate(step.columns):
            column = geometry.column(number)
            if column.squeezed is not None:
                values = columns[(position, *lead, *column.squeezed[0])]
                rows = target[(_ALL, *column.squeezed[1])]
                for where, index in lots:
                    rows[where] = values[index]
            else:
                values = copies.take(columns[(position, *lead)], len(self._index), column.taken)
                for where, index in lots:
                    copies.put(target, (where, *column.placed), values[index])


class LargePieces(Spreader):
    """Each piece is copied once, by a call of its own."""

    def _prepare(self) -> None:
        self._index = list(zip(*(each.tolist() for each in self._positions()), strict=True))

    def spread(self, step: Pass, chunks: Array) -> None:
        geometry, cut, dtype = self._geometry, self._cut(step), self._geometry.dtype
        if geometry.stored == dtype and dtype.names:
            dtype = copies.opaque(dtype.itemsize)
            chunks = chunks.view(dtype)
        places = self._pieces.place[cut].tolist()
        rows = [self._destination.memory.array(place, geometry.cell, dtype) for place in places]
        for chunk, number in zip(self._run.sample_major(step, chunks), step.columns, strict=True):
            column = geometry.column(number)
            values = copies.take(chunk, 1 + len(geometry.band_shape), column.taken)
            for row, position in zip(rows, self._index[cut], strict=True):
                copies.put(row, column.placed, values[(*position, ...)])


class Boxes(Spreader):
    def _prepare(self) -> None:
        self._slices = None if self._geometry.strides is None else self._geometry.column_slices

    def spread(self, step: Pass, chunks: Array) -> None:
        geometry, destination = self._geometry, self._destination
        pieces, bands = self._pieces[self._cut(step)], self._band[self._cut(step)]
        if self._slices is not None:
            quick = box_copies.together(geometry, pieces.position, len(step.columns))
            if quick.any():
                self._together(step, chunks, pieces[quick], bands[quick], self._slices)
                if quick.all():
                    return
                pieces, bands = pieces[~quick], bands[~quick]
        wanted = list(
            zip(bands.tolist(), pieces.position.tolist(), pieces.place.tolist(), strict=True)
        )
        origins = list(map(geometry.band_origin, self._run.bands[step.start : step.stop]))
        for chunk, number in zip(self._run.sample_major(step, chunks), step.columns, strict=True):
            column = geometry.column(number)
            values = copies.take(chunk, 1 + len(geometry.band_shape), column.taken)
            for band, box, place in wanted:
                copies.copy_box(
                    *(geometry, values[band], origins[band], box),
                    *(destination.memory, place, column.placed, destination.repeat_edges),
                )

    def _together(
        self, step: Pass, chunks: Array, pieces: Pieces, bands: Array, slices: Array
    ) -> None:
        geometry, width = self._geometry, len(step.columns)
        piece, column = np.divmod(np.arange(len(pieces) * width), width)
        starts = (bands[piece] * width + column) * geometry.block_bytes
        numbers = np.take(self._run.bands[step.start : step.stop], bands[piece])
        box_copies.copy_together(
            *(geometry, as_bytes(chunks), geometry.chunk_steps),
            (starts, numbers, pieces.position[piece], pieces.place[piece]),
            *(slices[step.columns.start + column], self._destination.memory),
        )


def spreader(run: PartUnits, destination: Destination) -> Spreader | None:
    """None if the destination wants nothing of this run."""
    geometry, units = run.geometry, destination.pieces.unit
    edges = units.searchsorted(np.append(run.units, run.units[-1] + 1))
    if edges[0] == edges[-1]:
        return None
    kind: type[Spreader] = SmallPieces
    if destination.boxes:
        kind = Boxes
    elif kernel.loops and geometry.strides:
        kind = Compiled
    elif geometry.piece_bytes >= _ONE_BY_ONE_BYTES:
        kind = LargePieces
    elif geometry.plain:
        kind = WholeRows
    elif not copies.can_span(destination.memory, geometry.row_bytes):
        kind = LargePieces
    return kind(run, destination, edges)
