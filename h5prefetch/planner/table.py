"""A field's parts as arrays, so that rows and boxes become units without a loop."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from h5prefetch.chunks.sources import ChunkSource, ChunkSources
from h5prefetch.errors import UsageError
from h5prefetch.model.arrays import Array, offsets, ranges
from h5prefetch.model.layout import Layout, Stamp
from h5prefetch.model.selection import View
from h5prefetch.model.urls import is_url
from h5prefetch.model.virtual import unfolded
from h5prefetch.planner import tuning
from h5prefetch.planner.forms import TableForms
from h5prefetch.planner.geometry import Geometry


@dataclass(slots=True, eq=False)
class TablePart:
    """One part seen through one view. Tables and cache entries share it."""

    layout: Layout
    geometry: Geometry
    key: Any
    first_unit: int = 0
    """Its units are numbered from here, in a space that all clients share."""
    users: int = 0

    def convert(self, stored: Array) -> Array:
        """The values that the field delivers, by NumPy. No padding holds what the memory had."""
        values, dtype = (
            self.geometry.conversion.apply(stored, self.layout.packing),
            self.geometry.dtype,
        )
        if values.dtype == dtype:
            return np.ascontiguousarray(values)
        result = np.zeros(values.shape, dtype) if dtype.names else np.empty(values.shape, dtype)
        result[...] = values
        return result


class Passes(NamedTuple):
    nbytes: int
    """How much of a table a job decodes at a time."""
    buffer_bytes: int
    """The memory that it needs for that."""


class Table:
    """The parts of one field, in order. It does not change once `bind` has been called."""

    def __init__(
        self,
        layouts: Sequence[Layout],
        view: View | Sequence[View],
        boxes: bool = False,
        block_bytes: int = tuning.BLOCK_BYTES,
        shared: bool = False,
    ) -> None:
        """A view for each layout may differ in `select` alone. Equal ones are one object.

        `shared` says that other nodes may read it too, with the same folder as their disk cache.
        """
        self.boxes = boxes
        self.divided = shared and any(is_url(layout.file.path) for layout in layouts)
        """Whether nodes divide its fetching. Even contiguous data then goes to the disk cache."""
        views = [view] * len(layouts) if isinstance(view, View) else view
        self.parts, view = _parts(layouts, views, boxes, block_bytes, self.divided), views[0]
        layouts = [part.layout for part in self.parts]
        grids = [part.geometry for part in self.parts]
        numbers: dict[Geometry, int] = {}
        self.kind = np.array([numbers.setdefault(grid, len(numbers)) for grid in grids])
        kinds = self.geometries = list(numbers)
        self.rank = len(view.axes)
        self.dtype = kinds[0].dtype
        self.variable, self.member = kinds[0].variable, view.member
        """With `variable`, rows hold references, which a slot's last job follows."""
        if any((kind.dtype, kind.variable) != (self.dtype, self.variable) for kind in kinds):
            raise UsageError(f"{layouts[0]} shares a field with parts of another kind of type")

        def by_part(name: str) -> Array:
            return np.array([getattr(kind, name) for kind in kinds], np.int64).take(self.kind, 0)

        self.starts = offsets(by_part("rows"))
        self.lead_shape = by_part("lead_shape").reshape(len(grids), self.rank)
        self.band_shape = by_part("band_shape").reshape(len(grids), self.rank)
        self.band_grid = by_part("band_grid").reshape(len(grids), self.rank)
        self.band_units, self.unit_bytes = by_part("band_units"), by_part("unit_bytes")
        self.row_bytes = by_part("row_bytes")
        self.as_runs, self.one_run = by_part("as_runs") > 0, by_part("one_run") > 0
        self.to_device = self.as_runs & self.one_run & (not boxes)
        """Whether a part's rows can be read straight into a GPU."""
        self.band_rows, self.unit_chunks = by_part("band_rows"), by_part("unit_columns")
        self.chunks = int((by_part("bands") * by_part("columns"))[by_part("contiguous") == 0].sum())
        self.units, self.cached_bytes = (
            int(by_part("units").sum()),
            int(by_part("cached_bytes").sum()),
        )

        files: dict[Stamp, int] = {}
        self.file = np.array([files.setdefault(each.file, len(files)) for each in layouts])
        self.files = list(files)
        self.offset = np.array([each.offset for each in layouts], np.int64)
        self.element_bytes = np.array([each.element_bytes for each in layouts], float)

        self.uniform_bytes = kinds[0].row_bytes
        """The size of every row, or 0 where they differ."""
        if boxes or any(kind.row_bytes != self.uniform_bytes for kind in kinds):
            self.uniform_bytes = 0
        planned = [kind for kind in kinds if kind.units]
        self.any_to_device = bool(self.to_device.any())
        self.any_as_runs = any(kind.as_runs for kind in kinds)
        self.has_empty = not all(kind.row_bytes for kind in kinds)
        self.contiguous = all(kind.contiguous for kind in kinds)
        self.most_band_rows = max((kind.band_rows for kind in planned), default=0)
        self.most_band_units = max((kind.band_units for kind in planned), default=0)
        self.spread = max((kind.spread for kind in planned), default=0)
        by_row = (by_part("by_row") > 0) & (self.band_units < 2) & (self.rank < 2)
        self.by_row = self.contiguous and bool(by_row.all())
        """Whether the rows of any unit can be read without their block."""
        self.plain = all(kind.plain for kind in planned)
        self.converts = any(kind.cast is None for kind in planned)
        self._passes: dict[int, Passes] = {}
        self.forms = TableForms(kinds, self.kind)
        per_chunk = self.chunks * tuning.CHUNK_ENTRY_BYTES
        self.own_bytes = len(layouts) * tuning.PART_ENTRY_BYTES + per_chunk
        """About what its descriptions and chunk indexes take."""

    @cached_property
    def sources(self) -> ChunkSources:
        parts = ((part.layout, part.geometry) for part in self.parts)
        return ChunkSources(
            [ChunkSource(it, kind.chunk_shape, kind.conversion.loaded) for it, kind in parts]
        )

    @cached_property
    def converter(self) -> Array:
        """By part: a number that those share whose values are converted alike."""
        numbers: dict[Any, int] = {}
        ways = (
            (part.layout.dtype, part.geometry.conversion.unpack and part.layout.packing)
            for part in self.parts
        )
        return np.array([numbers.setdefault(way, len(numbers)) for way in ways])

    def bind(self, parts: list[TablePart]) -> None:
        """Adopt the numbered parts that all tables share, in place of its own."""
        self.parts = parts
        self.first_unit = np.array([part.first_unit for part in parts], np.int64)
        self.key = hash(tuple(map(id, parts)))
        numbered = np.flatnonzero([part.geometry.units for part in parts])
        self._by_unit = numbered[self.first_unit[numbered].argsort()]
        self._sorted_firsts = self.first_unit[self._by_unit]
        last = parts[self._by_unit[-1]] if len(numbered) else None
        stop = last.first_unit + last.geometry.units if last else 0
        self.unit_range = range(int(self._sorted_firsts[0]) if last else 0, stop)
        """Other tables' units may lie between its own."""

    def may_share_units(self, other: "Table") -> bool:
        mine, theirs = self.unit_range, other.unit_range
        return mine.start < theirs.stop and theirs.start < mine.stop

    def part_of_unit(self, units: Array) -> Array:
        return self._by_unit.take(self._sorted_firsts.searchsorted(units, "right") - 1)

    def bands_of(self, units: Array) -> tuple[Array, Array, Array]:
        """Each unit's part, its band there, and its number within that band."""
        part = self.part_of_unit(units)
        band, inside = np.divmod(units - self.first_unit[part], self.band_units[part])
        return part, band, inside

    def passes(self, wish: int) -> Passes:
        if wish not in self._passes:
            kinds = [kind for kind in self.geometries if kind.units]
            sizes = [kind.pass_chunks(wish) * kind.chunk_bytes for kind in kinds]
            grows = any(kind.growth > tuning.MOST_GROWTH for kind in kinds)
            spare = min(wish // 2, tuning.TEMPORARY_BYTES)
            buffers = (k.buffer_factor * size + spare for k, size in zip(kinds, sizes, strict=True))
            nbytes = min(sizes) if grows else max(sizes, default=0)
            self._passes[wish] = Passes(nbytes, max(buffers, default=0))
        return self._passes[wish]

    def part_of_row(self, rows: Array) -> Array | int:
        """An array, or a plain 0 for a single part: NumPy divides much faster by a scalar."""
        return 0 if len(self.parts) == 1 else self.starts.searchsorted(rows, "right") - 1

    def locate(self, part: Array | int, rows: Array) -> tuple[Array, Array]:
        """The first unit of each row's band, and the row's number within that band."""
        local = rows - self.starts[part]
        if self.rank == 1:
            step = self.band_shape[part, 0]
            band = local // step
            local -= band * step
            return self._first_units(part, band), local
        band, inside = np.zeros_like(local), np.zeros_like(local)
        band_stride: Any = 1
        inside_stride: Any = 1
        for axis in reversed(range(self.rank)):
            local, position = np.divmod(local, self.lead_shape[part, axis])
            outer, inner = np.divmod(position, self.band_shape[part, axis])
            band += outer * band_stride
            inside += inner * inside_stride
            band_stride = band_stride * self.band_grid[part, axis]
            inside_stride = inside_stride * self.band_shape[part, axis]
        return self._first_units(part, band), inside

    def boxes_of_rows(self, part: Array, rows: Array) -> Array:
        """The box of each row, which is counted within its part."""
        boxes = np.empty((len(rows), 2, self.rank), np.int64)
        for axis in reversed(range(self.rank)):
            rows, boxes[:, 0, axis] = np.divmod(rows, self.lead_shape[part, axis])
        boxes[:, 1] = boxes[:, 0] + 1
        return boxes

    def band_ranges(self, part: Array, boxes: Array) -> tuple[Array, Array]:
        """Along each sample axis: the first band that each box touches, and how many.

        What lies outside a part belongs to the band at that edge.
        """
        last, step = self.lead_shape[part] - 1, self.band_shape[part]
        first = boxes[:, 0].clip(0, last) // step
        counts = (boxes[:, 1] - 1).clip(0, last) // step - first + 1
        counts[(boxes[:, 1] <= boxes[:, 0]).any(axis=1) | (self.row_bytes[part] == 0)] = 0
        return first, counts

    def locate_boxes(self, part: Array, boxes: Array) -> tuple[Array, Array]:
        """For every pair of a box and a band that it touches: the band's first unit, the box."""
        first, counts = self.band_ranges(part, boxes)
        totals = counts.prod(axis=1)
        box = np.repeat(np.arange(len(boxes)), totals)
        serial = ranges(np.zeros_like(totals), totals)
        band, stride = np.zeros_like(serial), np.ones_like(serial)
        for axis in reversed(range(self.rank)):
            serial, position = np.divmod(serial, counts[box, axis])
            band += (first[box, axis] + position) * stride
            stride *= self.band_grid[part[box], axis]
        return self._first_units(part[box], band), box

    def _first_units(self, part: Array | int, band: Array) -> Array:
        if self.most_band_units > 1:
            band *= self.band_units[part]
        band += self.first_unit[part]
        return band


def _parts(
    layouts: Sequence[Layout], views: Sequence[View], boxes: bool, block_bytes: int, divided: bool
) -> list[TablePart]:
    geometries: dict[Any, Geometry] = {}
    parts = []
    for whole, view in zip(layouts, views, strict=True):
        values = view.select, view.dtype, view.member, view.unpack
        for layout in unfolded([whole], view.axes) if whole.boxes and not boxes else (whole,):
            kind = (layout.shape, layout.dtype, layout.storage, layout.chunks, len(layout.filters))
            if (geometry := geometries.get((kind, id(view)))) is None:
                geometry = Geometry(layout, view, boxes, block_bytes, divided)
                geometries[kind, id(view)] = geometry
            key = (layout, geometry.cut.axes, values, geometry.block, geometry.as_runs)
            parts.append(TablePart(layout, geometry, key))
    return parts
