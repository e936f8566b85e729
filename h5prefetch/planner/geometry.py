"""How a part's rows lie in its chunks.

The chunks that hold the same rows form a *band*, and a chunk's place within its band is its
*column*. Only columns that the selection touches exist. A *unit* is the planner's smallest piece
of work: a whole band, or a few columns of a large one. Contiguous data is cut into blocks that
play the part of chunks.
"""

from functools import cached_property
from math import prod
from typing import Any, NamedTuple

import numpy as np

from h5prefetch.errors import UsageError
from h5prefetch.model import dtypes, variable
from h5prefetch.model.arrays import Array, offsets
from h5prefetch.model.conversion import Conversion
from h5prefetch.model.layout import INFLATED_TOGETHER, Layout
from h5prefetch.model.selection import Cut, View
from h5prefetch.planner import tuning
from h5prefetch.planner.touched import Indexer, touched_chunks

_REMEMBERED_COLUMNS = 4096


class Column(NamedTuple):
    """What to take from a column's chunks along each axis, and where that goes in a row."""

    taken: tuple[Indexer, ...]
    placed: tuple[Indexer, ...]
    squeezed: tuple[tuple[slice | int, ...], tuple[slice | int, ...]] | None
    """Both again if all are slices, without the axes of length 1, which slow NumPy's loops."""

    @classmethod
    def of(cls, pairs: list[tuple[Any, Any]]) -> "Column":
        taken, placed = tuple(pair[0] for pair in pairs), tuple(pair[1] for pair in pairs)
        if not all(isinstance(each, slice) for each in taken + placed):
            return cls(taken, placed, None)
        short = [(a.start, b.start) if b.stop - b.start == 1 else (a, b) for a, b in pairs]
        return cls(taken, placed, (tuple(a for a, _ in short), tuple(b for _, b in short)))


class Geometry:
    """The chunk grid of every part with one shape, type, storage and view."""

    def __init__(self, layout: Layout, view: View, boxes: bool, block_bytes: int) -> None:
        conversion = self.conversion = conversion_of(layout, view)
        shape = self.shape = layout.shape + conversion.axes
        cut = self.cut = conversion.resolve(view.axes, view.select, layout.shape, layout)
        self.variable = conversion.dtype.hasobject
        self.stored = variable.in_rows(conversion.dtype)
        """The type that rows are taken from: the file's, unless there is a conversion."""
        self.dtype = self.stored if self.variable else dtypes.decode(view.dtype)
        if self.dtype.hasobject:
            raise UsageError(f"{layout} cannot be cast to {self.dtype}; leave dtype out")
        self.cell, self.row_elements = cut.cell, prod(cut.cell)
        self.contiguous = layout.storage == "contiguous"

        stored_bytes = conversion.loaded.itemsize
        self.row_bytes = self.row_elements * self.dtype.itemsize

        self.chunk_shape = layout.chunks or _block(
            layout.shape, cut, stored_bytes, boxes, block_bytes
        )
        self.chunk_bytes = prod(self.chunk_shape) * stored_bytes
        self.block = self.chunk_shape + conversion.axes
        """The shape of a chunk once it is converted."""
        self.block_bytes = prod(self.block) * self.stored.itemsize
        # Beside the decoded chunk lie its stored bytes, and the output of any filter in between.
        self.buffer_factor = 1 if self.contiguous else 2 + (len(layout.filters) > 1)
        if conversion:
            converted = -(-self.block_bytes // self.chunk_bytes)
            self.buffer_factor = max(self.buffer_factor, 1 + converted)
        self._filtered = bool(layout.filters)
        self.grid = tuple(-(-n // step) for n, step in zip(shape, self.block, strict=True))
        self.lead_shape = tuple(shape[axis] for axis in cut.axes)
        self.band_shape = tuple(max(1, min(self.block[axis], shape[axis])) for axis in cut.axes)
        self.band_grid = tuple(self.grid[axis] for axis in cut.axes)
        self.rows, self.band_rows = prod(self.lead_shape), prod(self.band_shape)
        self.bands = prod(self.band_grid)

        self.touched = [
            touched_chunks(pick, self.block[axis])
            for axis, pick in zip(cut.rest, cut.picks, strict=True)
        ]
        self.columns = prod(len(touched) for touched in self.touched)
        self.unit_columns = max(1, min(self.columns, self._chunks_in(tuning.UNIT_BYTES)))
        self.band_units = -(-self.columns // self.unit_columns)
        self.unit_bytes = self.unit_columns * self.chunk_bytes
        self.piece_bytes = min(self.row_bytes, self.chunk_bytes // self.band_rows)
        """About how much of a row one chunk holds."""
        self._columns: dict[int, Column] = {}

        whole = not conversion and cut.picks == tuple(range(shape[axis]) for axis in cut.rest)
        self.verbatim = whole and self.stored == self.dtype
        """Whether a row is the stored values with nothing selected or converted."""
        in_order = self.verbatim and cut.axes == tuple(range(len(cut.axes)))
        self.plain = in_order and self.block == self.band_shape + self.cell
        """Whether a decoded chunk is a band of finished rows."""
        self.converts = bool(conversion) or self.stored != self.dtype
        alone = self.bands == self.band_units == 1 and self.columns == prod(self.grid)
        fits = self.columns * self.chunk_bytes <= block_bytes
        self.small = layout.storage == "chunked" and not boxes and alone and fits
        """Whether it is one small unit. Once decoded, that is read as if it were contiguous."""
        self.one_run = in_order and (self.contiguous or self.small)
        """Whether each row is one run of finished bytes."""
        large = self.contiguous and self.row_bytes >= tuning.OWN_READ_BYTES
        self.direct = self.one_run and not boxes and large
        """Whether those runs are worth a read each, which can go straight to a GPU too."""
        self.strided = (self.contiguous or self.small) and self._is_strided()
        """Whether any row or box can be read as runs of bytes, with no blocks."""
        self.by_row = self.strided and self._has_long_runs()
        """Whether a row costs about its own bytes that way."""
        narrowed = self.row_elements < prod(shape[axis] for axis in cut.rest)
        selected = narrowed and self.by_row and large
        self.fetched = self.direct or (self.strided if boxes else selected)
        """Whether samples are read straight into slots. The page cache already holds them."""

    def _is_strided(self) -> bool:
        # Text may refuse a cast, and that is reported by the block.
        refusing = self.stored != self.dtype and self.stored.kind in "SV"
        if refusing or self.conversion.axes:
            return False
        steps, stretches = steps_of(self.shape, self.conversion.loaded.itemsize), 1
        for axis, pick in zip(self.cut.rest, self.cut.picks, strict=True):
            if len(pick) > 1 and not (isinstance(pick, range) and pick.step > 0):
                stretches *= len(pick)
                if steps[axis] < tuning.LISTED_STEP_BYTES:
                    return False
        return stretches <= tuning.MOST_STRETCHES

    def _has_long_runs(self) -> bool:
        if self.cut.axes != tuple(range(len(self.cut.axes))):
            return False
        run = self.conversion.loaded.itemsize
        for axis, pick in zip(self.cut.rest[::-1], self.cut.picks[::-1], strict=True):
            if isinstance(pick, range) and pick.step == 1:
                run *= len(pick)
            if len(pick) != self.shape[axis] or (len(pick) > 1 and pick != range(len(pick))):
                return run >= tuning.SHORT_RUN_BYTES
        return True

    @property
    def units(self) -> int:
        return 0 if self.fetched else self.bands * self.band_units

    @property
    def spread(self) -> int:
        """How many consecutive rows it takes to use all of a band."""
        return self.band_shape[0] * prod(self.lead_shape[1:]) if self.band_rows > 1 else 1

    @property
    def cached_bytes(self) -> int:
        rows = self.rows if len(self.band_shape) == 1 else self.bands * self.band_rows
        return 0 if self.fetched else rows * self.row_bytes

    def cached_band_shape(self, band: int) -> tuple[int, ...]:
        """A band's extent in the cache. The last along a single sample axis is not padded."""
        if len(self.band_shape) == 1:
            return (min(self.band_rows, self.rows - band * self.band_rows),)
        return self.band_shape

    def band_origin(self, band: int) -> list[int]:
        origin = []
        for count, step in zip(self.band_grid[::-1], self.band_shape[::-1], strict=True):
            band, position = divmod(band, count)
            origin.append(position * step)
        return origin[::-1]

    def pass_chunks(self, nbytes: int) -> int:
        """A contiguous pass needs no room for stored bytes, and is over much sooner."""
        nbytes = max(nbytes, min(4 * nbytes, tuning.UNIT_BYTES)) if self.contiguous else nbytes
        return max(1, self._chunks_in(nbytes))

    def _chunks_in(self, nbytes: int) -> int:
        """Compressed chunks come in whole sets where they can, even if that doubles them."""
        count = min(nbytes // self.chunk_bytes, tuning.MOST_PASS_CHUNKS)
        sets = (count + INFLATED_TOGETHER // 2) // INFLATED_TOGETHER
        return sets * INFLATED_TOGETHER if sets and self._filtered else count

    def first_chunks(self, bands: Array) -> Array:
        """Row-major numbers in the chunk grid, to which `column_chunks` are added."""
        firsts: Any = 0
        for axis in self.cut.axes[:0:-1]:
            bands, position = np.divmod(bands, self.grid[axis])
            firsts += position * self._grid_steps[axis]
        return firsts + bands * self._grid_steps[self.cut.axes[0]] if self.cut.axes else bands

    def column(self, number: int) -> Column:
        column = self._columns.get(number)
        if column is None:
            pairs, rest = [], number
            for touched in reversed(self.touched):
                rest, index = divmod(rest, len(touched))
                pairs.append(touched.indexers(index))
            column = Column.of(pairs[::-1])
            if len(self._columns) < _REMEMBERED_COLUMNS:
                self._columns[number] = column
        return column

    @cached_property
    def chunk_steps(self) -> list[int]:
        """The bytes from one element of a decoded chunk to the next, along each axis."""
        return steps_of(self.block, self.stored.itemsize)

    @cached_property
    def strides(self) -> tuple[Array, Array] | None:
        """All columns as numbers, if values are copied unchanged and every indexer is a slice.

        First, how many chunks each axis touches. Then a line for each of those: where its piece
        starts in the chunk and in the row, its length, and its step in both, in bytes.
        """
        if self.stored != self.dtype:
            return None
        return self._lines(self.chunk_steps)

    def _lines(self, chunk_steps: list[int]) -> tuple[Array, Array] | None:
        lines: list[Array] = [np.empty((0, 5), np.int64)]
        steps = zip(self.cut.rest, steps_of(self.cell, self.dtype.itemsize), strict=True)
        for (axis, step), touched in zip(steps, self.touched, strict=True):
            if (slices := touched.slices()) is None:
                return None
            lines.append(slices * (chunk_steps[axis], step, 1, chunk_steps[axis], step))
        return np.array(list(map(len, self.touched)), np.int64), np.concatenate(lines)

    @cached_property
    def column_edges(self) -> Array:
        """The running total of the bytes that each column gives to a row."""
        return offsets(self.piece_shapes.prod(axis=1, dtype=np.int64) * self.dtype.itemsize)

    @cached_property
    def piece_shapes(self) -> Array:
        """A line for each column: the shape of what it gives to a row."""
        shapes = np.empty((self.columns, len(self.touched)), np.int64)
        after = self.columns
        for axis, touched in enumerate(self.touched):
            after //= len(touched)
            shapes[:, axis] = np.resize(touched.counts().repeat(after), self.columns)
        return shapes

    @cached_property
    def column_slices(self) -> Array:
        """By column and axis, a line of `touched.slices`. Only where there are `strides`."""
        lines = np.empty((self.columns, len(self.touched), 5), np.int64)
        rest = np.arange(self.columns)
        for axis, touched in reversed(list(enumerate(self.touched))):
            rest, index = np.divmod(rest, len(touched))
            lines[:, axis] = np.asarray(touched.slices())[index]
        return lines

    @cached_property
    def placements(self) -> tuple[Array, Array] | None:
        """As `strides`, for finished pieces. The caller fills in the steps within a piece."""
        return self._lines([0] * len(self.shape))

    @cached_property
    def _grid_steps(self) -> list[int]:
        return steps_of(self.grid, 1)

    @cached_property
    def column_chunks(self) -> Array:
        numbers: Array = np.zeros(1, np.int64)
        for axis, touched in zip(self.cut.rest, self.touched, strict=True):
            numbers = np.add.outer(numbers, touched.positions() * self._grid_steps[axis]).ravel()
        return numbers


def conversion_of(layout: Layout, view: View) -> Conversion:
    stored, wanted = dtypes.decode(layout.dtype), dtypes.decode(view.dtype)
    return Conversion.of(stored, view.member, view.unpack, wanted, layout)


def steps_of(shape: tuple[int, ...], size: int) -> list[int]:
    return [size * prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _block(
    shape: tuple[int, ...], cut: Cut, item_bytes: int, boxes: bool, block_bytes: int
) -> tuple[int, ...]:
    """A block that is one run of bytes, and that holds little which a row does not need."""
    picks = dict(zip(cut.rest, cut.picks, strict=True))
    narrowed = {axis for axis, n in enumerate(shape) if axis in picks and len(picks[axis]) < n}
    if not boxes:
        narrowed.update(cut.axes)
    block, run = [1] * len(shape), item_bytes
    for axis in reversed(range(len(shape))):
        if axis in narrowed and run >= tuning.OWN_READ_BYTES:
            break
        block[axis] = max(1, min(shape[axis], block_bytes // run))
        if block[axis] < shape[axis]:
            break
        run *= block[axis]
    return tuple(block)
