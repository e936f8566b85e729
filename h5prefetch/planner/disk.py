"""The disk tier: how a table's finished rows are cut up for the disk, and which are there yet.

Bands are kept sample-major, as in the memory cache. With too little room the first bands are kept,
and the rest are decoded as if there were no disk. What one node saves at a time is a *strip*: a
band, or where there are more nodes than bands, the same *slice* of each of a band's rows. A strip
is cut into *blocks*, which are what is read back and what has a checksum: a single row, unless rows
are tiny or boxes are wanted. Boxes along the first axis have small blocks, and others whole bands.

A band that one pass decodes whole is written as it is. A larger one may be many times the memory,
so it takes two rounds, in place. Its rows are cut into *groups* that fit a buffer. A few columns at
a time write their share of every group into that group's part of the file, and then each group is
read, put in order and written back.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from h5prefetch.model.arrays import Array, distinct, offsets, ranges
from h5prefetch.model.strips import LINE_BYTES, MARK_BYTES
from h5prefetch.planner import tuning
from h5prefetch.planner.geometry import Geometry
from h5prefetch.planner.table import Table

LEFT_OUT, UNSAVED, SAVING, SAVED = range(4)
"""The states of a strip or a band. The first is 0, so that those beyond the room take no memory."""
_SURVEYED_BANDS = 1 << 16


class DiskLayout:
    """Arrays with an entry for each part. Bands and strips are counted through all the parts."""

    def __init__(self, table: Table, slices: int = 1) -> None:
        """`slices` is a wish."""
        grids = [part.geometry for part in table.parts]
        self.row_bytes = table.row_bytes
        self.rows = np.array([grid.cached_bytes // max(1, grid.row_bytes) for grid in grids])
        self.band_rows = table.band_shape.prod(axis=1)
        self.block_rows = np.array([block_rows(grid, table.boxes) for grid in grids])
        self.band_blocks = -(-self.band_rows // self.block_rows)
        whole, rest = np.divmod(self.rows, self.band_rows)
        self.first_band = offsets(whole + (rest > 0))
        kept = self.rows > 0
        self.by_row = not table.boxes and bool((self.block_rows[kept] == 1).all())
        self.block_bytes = int((self.block_rows * self.row_bytes)[kept].max())
        """What is read back at once. All the blocks of a box have to be there together."""
        if table.boxes:
            band_bytes = int((self.band_rows * self.row_bytes)[kept].max())
            self.block_bytes = max(band_bytes, tuning.TEMPORARY_BYTES)

        self.cuts = _cuts(table, slices) if self.by_row else []
        """The columns at which one slice ends and the next begins."""
        self.slices = len(self.cuts) + 1
        self.bands = int(self.first_band[-1])
        self.strips = self.bands * self.slices
        self.edges = next(grid for grid in grids if grid.units).column_edges[[0, *self.cuts, -1]]
        """With several slices: where each lies in a row."""
        self.cut_bytes = self.edges[1:-1]
        blocks = int((whole * self.band_blocks - (-rest // self.block_rows)).sum()) * self.slices
        self.nbytes = int((self.rows * self.row_bytes).sum())
        self.file_bytes = self.nbytes + MARK_BYTES * blocks + LINE_BYTES * self.strips
        self.room_of_first = int(self.room(np.array([0]))[0])

    def part_of_band(self, bands: Array) -> Array:
        return self.first_band.searchsorted(bands, "right") - 1

    def strips_of(self, bands: Array) -> Array:
        return np.ravel(bands[:, None] * self.slices + np.arange(self.slices))

    def columns(self, strip: int, geometry: Geometry) -> range:
        return range(*[0, *self.cuts, geometry.columns][strip % self.slices :][:2])

    def measure(self, strips: Array) -> tuple[Array, Array]:
        """Each one's bytes, and its number of blocks."""
        bands, slices = np.divmod(strips, self.slices)
        rows = self._rows(part := self.part_of_band(bands), bands)
        width = np.diff(self.edges)[slices] if self.cuts else self.row_bytes[part]
        return rows * width, -(-rows // self.block_rows[part])

    def room(self, bands: Array) -> Array:
        """What each takes of the disk."""
        sizes, blocks = self.measure(self.strips_of(bands))
        each: Array = sizes + MARK_BYTES * blocks + LINE_BYTES
        return np.add.reduceat(each, np.arange(0, len(each), self.slices))

    def block_sizes(self, bands: Array, numbers: Array) -> tuple[Array, Array]:
        """The size of the blocks before these in their bands, and their own. One may do for all."""
        part = self.part_of_band(bands) if len(self.rows) > 1 else slice(1)
        size = self.row_bytes[part]
        if self.by_row:
            return size, size
        step = size * self.block_rows[part]
        return step, np.minimum(step, self._rows(part, bands) * size - numbers * step)

    def _rows(self, part: Array | slice, bands: Array) -> Array:
        depth = self.band_rows[part]
        rows: Array = np.minimum(depth, self.rows[part] - (bands - self.first_band[part]) * depth)
        return rows


class DiskTable:
    """One table on the disk, for all the lanes that read it.

    A node that is alone saves a band when a window needs it. While nodes *share* the work, a
    band that is not saved is on its way from somewhere, and this node saves what it *owes*.
    """

    def __init__(
        self, table: Table, layout: DiskLayout, file: Any, held: Array, room: int, buffer_bytes: int
    ) -> None:
        """The file has the strips `held`, and `room` for more. `buffer_bytes` is a wish."""
        self.layout, self.file = layout, file
        """The planner only passes the file on."""
        self.strips = np.zeros(layout.strips, np.int8)
        self.states = np.zeros(layout.bands, np.int8)
        """By band."""
        self.saved = self.unsaved = 0
        """Bands. The unsaved are with those that are being saved."""
        self.lost = False
        """Whether the file has changed under it. Lanes then ask for the table anew."""
        self.shared, self.writable = False, True
        self.has_bad_chunks = False
        self.crowded = False
        """Whether the budget has had no buffer for what was owed."""
        self.owed: Array = np.empty(0, np.int64)
        self.on_settled: Callable[[], None] = lambda: None
        self._write_seconds = self._decode_seconds = 0.0
        self._kept = 0
        self.find(held)
        self._survey(room)

        self.pass_bytes = max(1, min(tuning.UNIT_BYTES, buffer_bytes // 4))
        self.flush_bytes = buffer_bytes // 2
        """What is written at a time. Each write costs a turn of the GIL."""
        self._group_bytes = buffer_bytes - self.pass_bytes
        kinds = [kind for kind in table.geometries if kind.units]
        self.takes_two_rounds = np.array([*map(self._is_large, table.geometries)])[table.kind]
        """By part."""
        self.save_bytes = max(map(self._save_bytes, kinds))
        self.arrange_bytes = max(self._arrange_bytes(kind, table.boxes) for kind in kinds)
        self.load_bytes = 0 if layout.by_row else layout.block_bytes + tuning.TEMPORARY_BYTES
        """These three are the buffers that jobs need."""

    @property
    def is_whole(self) -> bool:
        return self.saved == len(self.states)

    @property
    def buffer_bytes(self) -> int:
        """The largest that a job may yet need."""
        saving = max(self.save_bytes, self.arrange_bytes) if self.unsaved else 0
        return max(saving, self.load_bytes)

    @property
    def is_slow(self) -> bool:
        """Whether writing a band takes longer than decoding it again would."""
        return self._write_seconds > 2 * self._decode_seconds + tuning.WRITE_GRACE_SECONDS

    def bands(self, table: Table, units: Array) -> Array:
        part = table.part_of_unit(units) if len(table.parts) > 1 else 0
        bands: Array = (units - table.first_unit[part]) // table.band_units[part]
        return bands + self.layout.first_band[part]

    def states_of(self, table: Table, units: Array) -> Array:
        return self.states.take(self.bands(table, units))

    def group_rows(self, geometry: Geometry, boxes: bool) -> int:
        step = block_rows(geometry, boxes)
        blocks = max(1, self._group_bytes // (step * geometry.row_bytes))
        return min(geometry.band_rows, blocks * step)

    def groups(self, table: Table, strips: Array) -> tuple[list[tuple[int, int]], list[int]]:
        """The groups of those strips that take two rounds, and about the bytes of each."""
        layout, groups, sizes = self.layout, [], []
        parts = layout.part_of_band(strips // layout.slices)
        large = self.takes_two_rounds[parts]
        for strip, part in zip(strips[large].tolist(), parts[large].tolist(), strict=True):
            geometry, band = table.parts[part].geometry, strip // layout.slices
            rows = prod(geometry.cached_band_shape(band - layout.first_band[part]))
            count = -(-rows // (step := self.group_rows(geometry, table.boxes)))
            groups += [(strip, number) for number in range(count)]
            sizes += [step * geometry.row_bytes // layout.slices] * count
        return groups, sizes

    def begin(self, table: Table, heads: Array) -> "Saving":
        """Start to save the bands with these first units."""
        return self._begin(self.layout.strips_of(self.bands(table, heads)))

    def begin_owed(self, table: Table, nbytes: int) -> "tuple[Saving, Array]":
        """Start to save about so much of what is owed. Also gives its units, in order."""
        layout = self.layout
        sizes = layout.measure(self.owed[: 1 + nbytes // tuning.UNIT_OVERHEAD_BYTES])[0]
        count = max(1, int(sizes.cumsum().searchsorted(nbytes, "right")))
        saving, self.owed = self._begin(self.owed[:count]), self.owed[count:]
        bands, slices = np.divmod(saving.strips, layout.slices)
        parts = layout.part_of_band(bands)
        counts = table.band_units[parts]
        firsts = table.first_unit[parts] + (bands - layout.first_band[parts]) * counts
        if layout.cuts:
            geometry = table.parts[parts[0]].geometry
            edges = np.array([0, *layout.cuts, geometry.band_units * geometry.unit_columns])
            edges //= geometry.unit_columns
            firsts, counts = firsts + edges[slices], np.diff(edges)[slices]
        return saving, distinct(ranges(firsts, counts))

    def settle(self, strips: Array, state: int) -> None:
        """End the saving of these strips."""
        if state == UNSAVED and self.shared:
            self.owed = np.concatenate([strips, self.owed])
        self._set(strips, LEFT_OUT if state == UNSAVED and not self.writable else state)
        self.on_settled()

    def find(self, strips: Array) -> None:
        """The file has these, which no job of this daemon's is to bring."""
        self._set(strips[self.strips[strips] != SAVING], SAVED)
        self.owed = self.owed[self.strips[self.owed] == UNSAVED]

    def missing(self, first: int = 0, stop: int | None = None) -> Array:
        """The strips in this range that are still to be saved."""
        return first + np.flatnonzero(self.strips[: self._kept][first:stop] == UNSAVED)

    def share(self, shared: bool) -> None:
        self.shared, self.owed = shared and self.writable, self.owed[:0]
        self._set(self.missing(), UNSAVED)

    def stop_saving(self) -> None:
        self.writable = self.shared = False
        self.owed = self.owed[:0]
        self._set(self.missing(), LEFT_OUT)

    def observe(self, write_seconds: float, decode_seconds: float) -> None:
        self._write_seconds = tuning.WRITE_MEMORY * self._write_seconds + write_seconds
        self._decode_seconds = tuning.WRITE_MEMORY * self._decode_seconds + decode_seconds

    def check(self, savings: Iterable["Saving"]) -> None:
        """Assert its invariants, given all that jobs are saving."""
        saving = [strip for each in savings if each.disk is self for strip in each.strips.tolist()]
        assert sorted(saving) == np.flatnonzero(self.strips == SAVING).tolist()
        assert (self.states == self._states(np.arange(len(self.states)))).all()
        assert self.saved == np.count_nonzero(self.states == SAVED)
        assert self.unsaved == np.count_nonzero(np.isin(self.states, (UNSAVED, SAVING)))
        assert (self.strips[self.owed] == UNSAVED).all()

    def _begin(self, strips: Array) -> "Saving":
        self._set(strips := strips[self.strips[strips] == UNSAVED], SAVING)
        return Saving(self, strips)

    def _set(self, strips: Array, state: int) -> None:
        if len(strips):
            self.strips[strips] = state
            bands = distinct(strips // self.layout.slices)
            change = -np.bincount(self.states[bands], minlength=4)
            self.states[bands] = states = self._states(bands)
            change += np.bincount(states, minlength=4)
            self.saved += int(change[SAVED])
            self.unsaved += int(change[UNSAVED] + change[SAVING])

    def _states(self, bands: Array) -> Array:
        strips = self.strips.reshape(-1, self.layout.slices)[bands]
        states: Array = strips.min(axis=1)
        states[(states == UNSAVED) & (self.shared or (strips == SAVING).any(axis=1))] = SAVING
        return states

    def _survey(self, room: int) -> None:
        """Choose the first bands that fit. A table may declare billions."""
        layout = self.layout
        for first in range(0, layout.bands, _SURVEYED_BANDS):
            bands = np.arange(first, min(first + _SURVEYED_BANDS, layout.bands))
            bands = bands[self.states[bands] != SAVED]
            edges = offsets(layout.room(bands))
            strips = layout.strips_of(bands[edges[1:] <= room])
            self._set(strips[self.strips[strips] != SAVED], UNSAVED)
            self._kept = int(strips.max(initial=self._kept - 1)) + 1
            if (room := room - int(edges[-1])) < 0:
                return

    def _is_large(self, kind: Geometry) -> bool:
        return kind.band_units > 1 or kind.columns > kind.pass_chunks(self.pass_bytes)

    def _save_bytes(self, kind: Geometry) -> int:
        decoding = kind.buffer_factor * kind.chunk_bytes * kind.pass_chunks(self.pass_bytes)
        least = _widest_column(kind) if self._is_large(kind) else kind.row_bytes
        return decoding + max(self.flush_bytes, kind.band_rows * least)

    def _arrange_bytes(self, kind: Geometry, boxes: bool) -> int:
        if not self._is_large(kind):
            return 0
        rows = self.group_rows(kind, boxes)
        return rows * kind.row_bytes + max(self.pass_bytes, rows * _widest_column(kind))


@dataclass(slots=True, eq=False)
class Saving:
    """Strips on their way to the disk. They can be read once its last job has ended."""

    disk: DiskTable
    strips: Array
    jobs: int = 0
    abandoned: bool = False

    def leave_out(self, bands: Array) -> None:
        """For those that have a damaged chunk."""
        bad = np.isin(self.strips // self.disk.layout.slices, bands)
        self.disk.has_bad_chunks = True
        self.disk.settle(self.strips[bad], LEFT_OUT)
        self.strips = self.strips[~bad]


def can_keep(table: Table) -> bool:
    """The page cache holds uncompressed data already, unless it is remote."""
    return bool(table.units) and (table.divided or not table.contiguous)


def block_rows(geometry: Geometry, boxes: bool) -> int:
    if boxes and geometry.cut.axes == (0,):  # Such a box is a run of rows, often a short one.
        return min(geometry.band_rows, -(-2 * tuning.DISK_ROW_BYTES // max(1, geometry.row_bytes)))
    if boxes:
        return geometry.band_rows
    if geometry.row_bytes >= tuning.DISK_ROW_BYTES:
        return 1
    return min(geometry.band_rows, tuning.DISK_BLOCK_BYTES // max(1, geometry.row_bytes))


def _widest_column(geometry: Geometry) -> int:
    return int(np.diff(geometry.column_edges).max())


def _cuts(table: Table, slices: int) -> list[int]:
    """For at most so many slices, each of whole units and one run of a row, as even as can be.

    The same cuts follow from asking again for as many as were given.
    """
    kinds = [kind for kind in table.geometries if kind.units]
    first = kinds[0]
    shapes = {
        (repr(kind.cut.picks), tuple(kind.block[axis] for axis in kind.cut.rest), kind.unit_columns)
        for kind in kinds
    }
    if (
        slices < 2
        or len(shapes) > 1
        or any(not np.array_equal(kind.column_edges, first.column_edges) for kind in kinds)
    ):
        return []
    # Columns are in row-major order, and so are their bytes while they are one element thick.
    step = first.columns
    for touched, pick in zip(first.touched, first.cut.picks, strict=True):
        if not (isinstance(pick, range) and pick.step > 0):
            break
        step //= len(touched)
        if len(touched) < len(pick):
            break
    step = int(np.lcm(step, first.unit_columns))
    count = min(slices, -(-first.columns // step), first.row_bytes // tuning.DISK_ROW_BYTES)
    return [step * (number * -(-first.columns // step) // count) for number in range(1, count)]
