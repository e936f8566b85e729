"""What a slot asks of one field: rows or boxes, and where in the slot each one goes."""

from dataclasses import dataclass

import numpy as np

from h5prefetch.errors import OutOfRangeError, UsageError
from h5prefetch.model.arrays import Array, index_type, offsets
from h5prefetch.native import kernel
from h5prefetch.planner import tuning
from h5prefetch.planner.table import Table

_FARTHEST = 1 << 62
_PLAN_HEADER = 6
"""How many numbers `native/_plans.c` puts before a plan's bands."""
_NOTHING: Array = np.empty(0, np.int64)


@dataclass(slots=True)
class Pieces:
    """Reads from single bands: the one form that rows, windows and boxes all take."""

    unit: Array
    """The band's first unit, or once claimed, the very unit that serves this piece."""
    position: Array
    """A row's number within the band, or a whole box as `[start, stop]` within the part."""
    place: Array
    """The byte offset of the row or the box."""

    def __len__(self) -> int:
        return len(self.unit)

    def __getitem__(self, index: Array | slice) -> "Pieces":
        return Pieces(self.unit[index], self.position[index], self.place[index])


@dataclass(slots=True)
class RowPlaces:
    """Whole rows or boxes that need no chunk: zeros, or what is read straight from the file."""

    part: Array
    row: Array
    """A row's number within the part, or a box as `[start, stop]`."""
    place: Array


_NO_PIECES = Pieces(_NOTHING, _NOTHING, _NOTHING)


class PackedPlan:
    """Pieces of one slot, sorted by band and packed. Their places are in steps, below `steps`."""

    def __init__(self, table: Table, pieces: Pieces, steps: int) -> None:
        sizes = table.uniform_bytes or 1, _position_bytes(table), index_type(steps).itemsize
        self._data = data = kernel.loops.pack(pieces.unit, pieces.position, pieces.place, *sizes)
        self._header = np.frombuffer(data, np.int64, _PLAN_HEADER)
        bands = int(self._header[2])
        self.heads: Array = np.frombuffer(data, np.int64, bands, 8 * _PLAN_HEADER)
        """The first unit of each band."""
        self.edges: Array = np.frombuffer(data, np.uint32, bands + 1, 8 * (_PLAN_HEADER + bands))

    def at(self, base: int) -> bytearray:
        """As the C takes it, once it is known where its field starts in the window."""
        self._header[0] = base
        return self._data


class Demand:
    """One field's items in one slot. They lie end to end, in the order given.

    `items` holds rows, counted through the table's parts, where `~row` asks for zeros in that
    row's shape. For a table of boxes, each of its lines is a part, a start and a stop.
    """

    def __init__(self, table: Table, items: Array) -> None:
        self.table = table
        self.count = len(items)
        self.rows = self.part = self.boxes = _NOTHING
        self.zero: Array | None = None
        self.skip: Array | None = None
        """Marks rows that something other than the planner fills."""
        self.plan: PackedPlan | None = None
        """Of all its rows, if a job has packed them."""
        sizes: Array | None
        if table.boxes:
            sizes, pieces = self._check_boxes(items)
        else:
            sizes, pieces = self._check_rows(items), self.count
        self._edges = None if sizes is None else offsets(sizes)
        self.nbytes = int(self.count * table.uniform_bytes if sizes is None else sizes.sum())
        self.plan_bytes = plan_bytes(table, pieces)
        self.item_bytes = items.nbytes + tuning.DEMAND_BYTES
        """The memory that it holds itself, until it is split."""
        self.expected_bytes = self.nbytes
        """With the values that its references probably stand for."""
        if table.variable:
            self._owners = self.part if table.boxes else table.part_of_row(self.rows)
            each = self._references * table.element_bytes[self._owners]
            self.expected_bytes += int(np.broadcast_to(each, self.count).sum())
            self.plan_bytes += tuning.OWNER_BYTES * self.count + self.nbytes // 2

    @property
    def _references(self) -> Array | int:
        """How many each item has."""
        sizes = self.table.uniform_bytes if self._edges is None else np.diff(self._edges)
        return sizes // self.table.dtype.itemsize

    def reference_parts(self) -> Array:
        return np.broadcast_to(self._owners, self.count).repeat(self._references)

    def _check_rows(self, items: Array) -> Array | None:
        table = self.table
        self.rows = items
        if self.count and items.min() < 0:
            self.zero = items < 0
            self.rows = np.maximum(~items, items)
        if self.count and self.rows.max() >= table.starts[-1]:
            raise OutOfRangeError(
                f"row {self.rows.max()} is past the {table.starts[-1]} rows of the field that "
                f"starts with {table.parts[0].layout}"
            )
        if table.uniform_bytes:
            return None
        return np.broadcast_to(table.row_bytes[table.part_of_row(self.rows)], self.count)

    def _check_boxes(self, items: Array) -> tuple[Array, int]:
        table = self.table
        items = items.astype(np.int64, copy=False)
        self.part, self.boxes = items[:, 0], items[:, 1:].reshape(self.count, 2, table.rank)
        if ((self.part < 0) | (self.part >= len(table.parts))).any():
            raise OutOfRangeError(f"a box names a part past the field's {len(table.parts)}")
        extents = np.diff(self.boxes.astype(float), axis=1)[:, 0]
        sizes = extents.prod(axis=1) * table.row_bytes[self.part]
        if (extents < 0).any() or sizes.sum() > 1 << 52 or (abs(items / _FARTHEST) > 1).any():
            raise UsageError("a box ends before it starts, or is larger than any memory")
        if ((sizes > 0) & (table.lead_shape[self.part] == 0).any(axis=1)).any():
            raise OutOfRangeError("a box lies in a part that is empty; ask for an empty box there")
        pieces = table.band_ranges(self.part, self.boxes)[1].prod(axis=1, dtype=float).sum()
        return sizes.astype(np.int64), int(pieces)

    def forget_items(self) -> None:
        """Once split, only `item_at` is needed."""
        self.rows = self.part = self.boxes = _NOTHING
        self.zero = self.skip = self.plan = None

    def item_at(self, place: int) -> int:
        if self._edges is None:
            return place // self.table.uniform_bytes
        return max(0, int(self._edges[:-1].searchsorted(place, "right")) - 1)

    @property
    def places(self) -> Array:
        """Each item's byte offset from the first."""
        if self._edges is not None:
            return self._edges[:-1]
        return np.arange(0, self.nbytes, self.table.uniform_bytes)

    @property
    def is_plain(self) -> bool:
        """Whether it is rows of one size, all of which come from bands."""
        table = self.table
        unusual = self.zero is not None or self.skip is not None or table.any_as_runs
        return bool(table.uniform_bytes) and not unusual

    def pack(self) -> PackedPlan:
        """For one that `is_plain`. Any thread may call it."""
        table, rows = self.table, self.rows.astype(np.int64, copy=False)
        pieces = Pieces(*table.locate(table.part_of_row(rows), rows), np.arange(self.count))
        return PackedPlan(table, pieces, self.count)

    def pack_some(self, pieces: Pieces) -> PackedPlan:
        step = self.table.uniform_bytes or 1
        pieces = Pieces(pieces.unit, pieces.position, pieces.place // step)
        return PackedPlan(self.table, pieces, self.nbytes // step)

    def split(self) -> tuple[Pieces, RowPlaces | None, RowPlaces | None]:
        """The pieces that come from bands, the rows read as runs, and the rows of zeros."""
        table, places = self.table, self.places
        if table.boxes:
            return *self._split_boxes(places), None
        rows = self.rows.astype(np.int64, copy=False)
        part = table.part_of_row(rows)
        alike = self.zero is None and self.skip is None and not table.has_empty
        if alike and not table.any_as_runs:
            return Pieces(*table.locate(part, rows), places), None, None
        parts = np.zeros(self.count, np.int64) if isinstance(part, int) else part
        if alike and self.count and not table.units:
            return _NO_PIECES, RowPlaces(parts, rows - table.starts[part], places), None

        wanted = table.row_bytes[parts] > 0
        if self.skip is not None:
            wanted &= ~self.skip
        zero = wanted & (False if self.zero is None else self.zero)
        as_runs = wanted & ~zero & table.as_runs[parts]
        banded = wanted & ~zero & ~as_runs

        def whole(mask: Array) -> RowPlaces | None:
            chosen = parts[mask]
            if not len(chosen):
                return None
            return RowPlaces(chosen, rows[mask] - table.starts[chosen], places[mask])

        pieces = Pieces(*table.locate(parts[banded], rows[banded]), places[banded])
        return pieces, whole(as_runs), whole(zero)

    def _split_boxes(self, places: Array) -> tuple[Pieces, RowPlaces | None]:
        assert self._edges is not None
        items, as_runs = (self.part, self.boxes, places), self.table.as_runs[self.part]
        filled = as_runs & (self._edges[1:] > places)
        rows = RowPlaces(*(each[filled] for each in items)) if filled.any() else None
        if as_runs.all():
            return _NO_PIECES, rows
        part, boxes, places = (each[~as_runs] for each in items)
        unit, box = self.table.locate_boxes(part, boxes)
        return Pieces(unit, boxes[box], places[box]), rows


def plan_bytes(table: Table, pieces: int) -> int:
    """The most memory that the plan for so many pieces takes while they wait."""
    if not table.units:
        return 0
    each = _position_bytes(table) + (index_type(pieces).itemsize if table.uniform_bytes else 8)
    return (
        pieces * each + min(pieces * table.most_band_units, table.units) * tuning.BAND_ENTRY_BYTES
    )


def _position_bytes(table: Table) -> int:
    return 16 * table.rank if table.boxes else index_type(table.most_band_rows).itemsize
