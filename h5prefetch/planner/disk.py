"""The disk tier: where a table's finished rows lie in a cache file, and which are there yet.

Bands lie end to end, sample-major, as in the memory cache. A file that is too small holds the first
bands, and the rest are decoded as if there were no disk. Each band is cut into *blocks*, which are
what is read back and what has a checksum: a single row, unless rows are tiny or boxes are wanted.

A band that one pass decodes whole is written as it is. A larger one may be many times the memory,
so it takes two rounds, in place. Its rows are cut into *groups* that fit a buffer. Each pass writes
its columns' share of every group into that group's part of the file, and then each group is read,
put in order and written back.
"""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from math import prod
from typing import Any

import msgspec
import numpy as np

from h5prefetch.model import dtypes
from h5prefetch.model.arrays import Array, offsets, run_edges
from h5prefetch.planner import tuning
from h5prefetch.planner.geometry import Geometry
from h5prefetch.planner.table import Table

LEFT_OUT, UNSAVED, SAVING, SAVED = range(4)
"""The states of a band. The first is 0, so that bands beyond a file's room take no memory."""
Marked = Callable[[int, int], Array]
"""Says which of a range of blocks a file has."""
_SURVEYED_BLOCKS = 1 << 16


class DiskLayout:
    """Arrays with an entry for each part. Bands and blocks are counted through all the parts."""

    def __init__(self, table: Table) -> None:
        grids = [part.geometry for part in table.parts]
        self.row_bytes = table.row_bytes
        self.rows = np.array([grid.cached_bytes // max(1, grid.row_bytes) for grid in grids])
        self.band_rows = table.band_shape.prod(axis=1)
        self.block_rows = np.array([_block_rows(grid, table.boxes) for grid in grids])
        self.band_blocks = -(-self.band_rows // self.block_rows)
        whole, rest = np.divmod(self.rows, self.band_rows)
        self.first_band = offsets(whole + (rest > 0))
        self.first_block = offsets(whole * self.band_blocks - (-rest // self.block_rows))
        self.start = offsets(self.rows * self.row_bytes)
        self.nbytes, self.blocks = int(self.start[-1]), int(self.first_block[-1])
        kept = self.rows > 0
        self.by_row = not table.boxes and bool((self.block_rows[kept] == 1).all())
        self.block_bytes = int((self.block_rows * self.row_bytes)[kept].max())
        self.first_band_bytes = int(
            (np.minimum(self.band_rows, self.rows) * self.row_bytes)[kept][0]
        )

    def part_of_band(self, bands: Array) -> Array:
        return self.first_band.searchsorted(bands, "right") - 1

    def first_blocks(self, bands: Array) -> Array:
        part = self.part_of_band(bands)
        firsts: Array = (bands - self.first_band[part]) * self.band_blocks[part]
        return firsts + self.first_block[part]

    def end_blocks(self, bands: Array) -> Array:
        """Where each band's blocks end. A part's last band may be short."""
        part = self.part_of_band(bands)
        ends: Array = self.first_blocks(bands) + self.band_blocks[part]
        return ends.clip(max=self.first_block[part + 1])

    def locate(self, blocks: Array) -> tuple[Array, Array]:
        """Each block's offset in the file, and its size."""
        part = self.first_block.searchsorted(blocks, "right") - 1 if len(self.rows) > 1 else 0
        band, inside = np.divmod(blocks - self.first_block[part], self.band_blocks[part])
        step, size, depth = self.block_rows[part], self.row_bytes[part], self.band_rows[part]
        first = band * depth + inside * step
        end = np.minimum(np.minimum(first + step, (band + 1) * depth), self.rows[part])
        return self.start[part] + first * size, (end - first) * size


class DiskTable:
    """One table in one file, for all the lanes that read it."""

    def __init__(
        self, table: Table, file: Any, room: int, marked: Marked, buffer_bytes: int
    ) -> None:
        """`room` is the file's, and `buffer_bytes` is a wish."""
        layout = self.layout = DiskLayout(table)
        self.file = file
        """The planner only passes it on."""
        self.states = np.zeros(layout.first_band[-1], np.int8)
        self._kept = self.states[: self._survey(room, marked)]
        self.saved = int(np.count_nonzero(self._kept == SAVED))
        self.unsaved = len(self._kept) - self.saved
        """With those that are being saved."""
        self.lost = False
        """Whether the file has proved damaged. Nothing more is read from it, or written to it."""
        self._writable = True
        self._write_seconds = self._decode_seconds = 0.0

        self.pass_bytes = max(1, min(tuning.UNIT_BYTES, buffer_bytes // 4))
        self._group_bytes = buffer_bytes - self.pass_bytes
        kinds = [kind for kind in table.geometries if kind.units]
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

    def takes_two_rounds(self, geometry: Geometry) -> bool:
        return geometry.band_units > 1 or geometry.columns > geometry.pass_chunks(self.pass_bytes)

    def group_rows(self, geometry: Geometry, boxes: bool) -> int:
        step = _block_rows(geometry, boxes)
        blocks = max(1, self._group_bytes // (step * geometry.row_bytes))
        return min(geometry.band_rows, blocks * step)

    def groups(self, table: Table, bands: Array) -> tuple[list[tuple[int, int]], list[int]]:
        """The groups of those bands that take two rounds, and about the bytes of each."""
        groups, sizes = [], []
        parts = self.layout.part_of_band(bands)
        for a, b in pairwise(run_edges(parts).tolist()):
            geometry, first = table.parts[parts[a]].geometry, self.layout.first_band[parts[a]]
            if self.takes_two_rounds(geometry):
                step = self.group_rows(geometry, table.boxes)
                for band in bands[a:b].tolist():
                    starts = range(0, prod(geometry.cached_band_shape(band - first)), step)
                    groups += [(band, start) for start in starts]
                    sizes += [step * geometry.row_bytes] * len(starts)
        return groups, sizes

    def begin(self, table: Table, heads: Array) -> "Saving":
        """Start to save the bands with these first units."""
        bands = self.bands(table, heads)
        self.states[bands] = SAVING
        return Saving(self, bands)

    def settle(self, bands: Array, state: int) -> None:
        """End the saving of these bands."""
        state = LEFT_OUT if state == UNSAVED and not self._writable else state
        self.states[bands] = state
        self.unsaved -= len(bands) * (state != UNSAVED)
        self.saved += len(bands) * (state == SAVED)

    def stop_saving(self) -> None:
        self._writable = False
        unsaved = self._kept == UNSAVED
        self._kept[unsaved] = LEFT_OUT
        self.unsaved -= int(np.count_nonzero(unsaved))

    def observe(self, write_seconds: float, decode_seconds: float) -> None:
        self._write_seconds = tuning.WRITE_MEMORY * self._write_seconds + write_seconds
        self._decode_seconds = tuning.WRITE_MEMORY * self._decode_seconds + decode_seconds

    def _survey(self, room: int, marked: Marked) -> int:
        """Set the states of the bands that fit, and count them. A table may declare billions."""
        layout, total = self.layout, len(self.states)
        step = max(1, _SURVEYED_BLOCKS // int(layout.band_blocks.max()))
        for first in range(0, total, step):
            bands = np.arange(first, min(first + step, total))
            firsts, ends = layout.first_blocks(bands), layout.end_blocks(bands)
            start, size = layout.locate(ends - 1)
            whole = np.logical_and.reduceat(marked(firsts[0], ends[-1]), firsts - firsts[0])
            fitting = int(np.count_nonzero(start + size <= room))
            self.states[first : first + fitting] = np.where(whole[:fitting], SAVED, UNSAVED)
            if fitting < len(bands):
                return first + fitting
        return total

    def _save_bytes(self, kind: Geometry) -> int:
        chunks = kind.pass_chunks(self.pass_bytes)
        finished = kind.band_rows * int(np.diff(kind.column_edges).max())
        # A list's selection is copied once more on its way.
        return (kind.buffer_factor * kind.chunk_bytes + finished) * chunks + finished

    def _arrange_bytes(self, kind: Geometry, boxes: bool) -> int:
        if not self.takes_two_rounds(kind):
            return 0
        rows = self.group_rows(kind, boxes)
        return rows * kind.row_bytes + max(
            self.pass_bytes, rows * int(np.diff(kind.column_edges).max())
        )


@dataclass(slots=True, eq=False)
class Saving:
    """Bands on their way to the disk. They can be read once its last job has ended."""

    disk: DiskTable
    bands: Array
    jobs: int = 0
    abandoned: bool = False

    def leave_out(self, bands: Array) -> None:
        """For those that have a damaged chunk."""
        bad = np.isin(self.bands, bands)
        self.disk.settle(self.bands[bad], LEFT_OUT)
        self.bands = self.bands[~bad]


def can_keep(table: Table) -> bool:
    """The page cache holds uncompressed data already."""
    return bool(table.units) and not table.contiguous


def digests(table: Table) -> tuple[bytes, bytes]:
    """One of what the user has named, and one of all that the file's bytes depend on."""
    name, version = hashlib.blake2b(digest_size=16), hashlib.blake2b(digest_size=16)
    kinds = {part.geometry for part in table.parts}
    views = {kind: _view(kind, table.boxes) for kind in kinds}
    for part in table.parts:
        layout, view = part.layout, views[part.geometry]
        name.update(msgspec.msgpack.encode((layout.file.path, layout.path, view)))
        version.update(msgspec.msgpack.encode((layout, view)))
    return name.digest(), version.digest()


def _view(geometry: Geometry, boxes: bool) -> bytes:
    picks = [repr(pick) for pick in geometry.cut.picks]
    grid = geometry.block, geometry.direct, _block_rows(geometry, boxes)
    members = geometry.conversion.members
    converted = members and (members.paths, members.stacked), geometry.conversion.unpack
    view = geometry.cut.axes, picks, dtypes.encode(geometry.dtype), converted, boxes, grid
    return hashlib.blake2b(msgspec.msgpack.encode(view), digest_size=16).digest()


def _block_rows(geometry: Geometry, boxes: bool) -> int:
    if boxes:
        return geometry.band_rows
    if geometry.row_bytes >= tuning.DISK_ROW_BYTES:
        return 1
    return min(geometry.band_rows, tuning.DISK_BLOCK_BYTES // max(1, geometry.row_bytes))
