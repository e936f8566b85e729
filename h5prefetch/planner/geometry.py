"""How a part's rows lie in its chunks.

The chunks that hold the same rows form a *band*, and a chunk's place within its band is its
*column*. Only columns that the selection touches exist. A *unit* is the planner's smallest piece
of work: a whole band, or a few columns of a large one. Contiguous data is cut into blocks that
play the part of chunks.
"""

from functools import cached_property
from math import prod

import numpy as np

from h5prefetch.errors import UsageError
from h5prefetch.model import dtypes, variable
from h5prefetch.model.arrays import Array, offsets
from h5prefetch.model.conversion import Conversion
from h5prefetch.model.layout import INFLATED_TOGETHER, Layout
from h5prefetch.model.selection import Cut, View
from h5prefetch.native.records import cast_code
from h5prefetch.planner import tuning
from h5prefetch.planner.picks import touched_chunks


class Geometry:
    """The chunk grid of every part with one shape, type, storage and view."""

    def __init__(
        self, layout: Layout, view: View, boxes: bool, block_bytes: int, divided: bool = False
    ) -> None:
        conversion = self.conversion = conversion_of(layout, view)
        shape = self.shape = layout.shape + conversion.axes
        cut = self.cut = conversion.resolve(view.axes, view.select, layout.shape, layout)
        self.variable = conversion.dtype.hasobject
        self.stored = variable.in_rows(conversion.dtype)
        """The type that rows are taken from: the file's, unless there is a conversion."""
        self.dtype = self.stored if self.variable else dtypes.decode(view.dtype)
        if self.dtype.hasobject:
            raise UsageError(f"{layout} cannot be cast to {self.dtype}; leave dtype out")
        self.cast = None if conversion else cast_code(self.stored, self.dtype)
        """What the C does to each value on its way. None if NumPy has to convert them."""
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
        # Beside the decoded chunk lie its stored bytes, and the output of any filter in between.
        self.buffer_factor = 1 if self.contiguous else 2 + (len(layout.filters) > 1)
        converted = prod(self.block) * self.dtype.itemsize * (self.cast is None)
        self.growth = -(-converted // self.chunk_bytes)
        """How many times its size a chunk takes again, if NumPy converts it."""
        self.buffer_factor = max(self.buffer_factor, 1 + self.growth)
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

        whole = self.cast == 0 and cut.picks == tuple(range(shape[axis]) for axis in cut.rest)
        in_order = whole and cut.axes == tuple(range(len(cut.axes)))
        self.plain = in_order and self.block == self.band_shape + self.cell
        """Whether a decoded chunk is a band of finished rows."""
        self.one_run = in_order and self.contiguous
        """Whether each row is one run of finished bytes in its file."""
        strided = self.contiguous and self._is_strided()
        self.by_row = strided and self._has_long_runs()
        """Whether a row can be read without its block, at about the cost of its own bytes."""
        large = self.row_bytes >= tuning.OWN_READ_BYTES
        narrowed = self.row_elements < prod(shape[axis] for axis in cut.rest)
        rows = self.by_row and large and (narrowed or self.cast is not None)
        self.as_runs = not divided and (strided if boxes else rows)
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
        return 0 if self.as_runs else self.bands * self.band_units

    @property
    def spread(self) -> int:
        """How many consecutive rows it takes to use all of a band."""
        return self.band_shape[0] * prod(self.lead_shape[1:]) if self.band_rows > 1 else 1

    @property
    def cached_bytes(self) -> int:
        rows = self.rows if len(self.band_shape) == 1 else self.bands * self.band_rows
        return 0 if self.as_runs else rows * self.row_bytes

    def cached_band_shape(self, band: int) -> tuple[int, ...]:
        """A band's extent in the cache. The last along a single sample axis is not padded."""
        if len(self.band_shape) == 1:
            return (min(self.band_rows, self.rows - band * self.band_rows),)
        return self.band_shape

    def pass_chunks(self, nbytes: int) -> int:
        """A contiguous pass needs no room for stored bytes, and is over much sooner."""
        nbytes = max(nbytes, min(4 * nbytes, tuning.UNIT_BYTES)) if self.contiguous else nbytes
        return max(1, self._chunks_in(nbytes // max(1, self.growth // tuning.MOST_GROWTH)))

    def _chunks_in(self, nbytes: int) -> int:
        """Compressed chunks come in whole sets where they can, even if that doubles them."""
        count = min(nbytes // self.chunk_bytes, tuning.MOST_PASS_CHUNKS)
        sets = (count + INFLATED_TOGETHER // 2) // INFLATED_TOGETHER
        return sets * INFLATED_TOGETHER if sets and self._filtered else count

    @cached_property
    def column_edges(self) -> Array:
        """The running total of the bytes that each column gives to a row."""
        sizes = np.array([self.dtype.itemsize])
        for touched in self.touched:
            sizes = np.multiply.outer(sizes, touched.counts()).ravel()
        return offsets(sizes)

    @cached_property
    def grid_steps(self) -> list[int]:
        return steps_of(self.grid, 1)

    @cached_property
    def column_chunks(self) -> Array:
        """What each column adds to the row-major number of its band's first chunk."""
        numbers: Array = np.zeros(1, np.int64)
        for axis, touched in zip(self.cut.rest, self.touched, strict=True):
            numbers = np.add.outer(numbers, touched.positions() * self.grid_steps[axis]).ravel()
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
