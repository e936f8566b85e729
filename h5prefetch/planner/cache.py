"""Accounting for the shared cache of decoded bands. It sees addresses, never values.

Bands are kept sample-major, so a cached row is one copy however it was chunked. An *entry* is the
bands that one job decoded, and is evicted as a whole. A cached row is copied to its slot as soon
as any window is known to need it, so an entry whose next use is known is one that a copy is
waiting to read, and its memory is pinned. Of the others, those that no open loader will come back
to go first, then those of data too large to keep, and the least recently used within each rank.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import pairwise
from math import prod
from typing import Any

import numpy as np

from h5prefetch.errors import BudgetError, Failure
from h5prefetch.model.arrays import Array, distinct, ranges, round_up, run_edges
from h5prefetch.planner import tuning
from h5prefetch.planner.extents import PAGE, Extents
from h5prefetch.planner.table import Table, TablePart

ABSENT, FILLING = 0, -1
_ALIGNMENT = 16
_NO_UNITS: Array = np.empty(0, np.int64)


class Worth(IntEnum):
    """How sure it is that an entry will be used again."""

    UNUSED = 0
    REVISITED = 1
    RESIDENT = 2


@dataclass(slots=True, eq=False)
class Entry:
    number: int
    offset: int
    size: int
    units: Array
    addresses: Array
    """For each unit, where its band starts."""
    parts: list[TablePart]
    jobs: int = 0
    abandoned: bool = False
    failed: dict[int, Failure] = field(default_factory=dict)

    def failures_by_band(self) -> dict[int, Failure]:
        """`failed`, extended to the other units of the same bands."""
        failures: dict[int, Failure] = {}
        for unit, failure in self.failed.items():
            if unit not in failures:
                address = self.addresses[self.units.searchsorted(unit)]
                failures |= dict.fromkeys(self.units[self.addresses == address].tolist(), failure)
        return failures


class Cache:
    def __init__(self, capacity: int) -> None:
        self.bytes = self.leaving_bytes = 0
        self.address = np.zeros(1024, np.int64)
        """For each unit: where its band starts, or ABSENT, or FILLING."""
        self.worth: dict[int, Worth] = {}
        """By table key. A key that is missing is UNUSED."""
        self.entries: dict[int, Entry] = {}
        self._entry_of = np.zeros(1024, np.int32)
        self._parts: dict[Any, TablePart] = {}
        self._unit_numbers = Extents(1 << 62)
        self._entry_numbers = Extents(1 << 31)
        self._space = Extents(capacity)
        self._space.take(PAGE)  # No band may start at ABSENT.
        self._last_use = np.zeros(64, np.int64)
        self._last_table = np.zeros(64, np.int64)
        self._evictable = np.zeros(64, bool)
        self._tick = 0
        self._pins = np.zeros(64, np.int32)
        self._leaving: list[Entry] = []

    @property
    def staying_bytes(self) -> int:
        return self.bytes - self.leaving_bytes

    def register(self, tables: list[Table]) -> None:
        """Number the tables' units, sharing the numbers of parts that are known already.

        Nothing has changed if this raises.
        """
        for table in tables:
            table.bind([self._share(part) for part in table.parts])
        try:
            self._fit_arrays()
        except MemoryError:
            for table in tables:
                self._release(table.parts)
            raise BudgetError(
                f"the daemon has no address space to keep track of {tables[0].parts[0].layout} "
                "and the fields beside it; lift its `ulimit -v`, or store them in larger chunks"
            ) from None

    def unregister(self, table: Table) -> None:
        self._release(table.parts)
        with contextlib.suppress(MemoryError):
            self._fit_arrays()

    def _fit_arrays(self) -> None:
        """Follow the highest unit number in use, down as well as up."""
        size = max(1024, self._unit_numbers.end)
        if not size <= len(self.address) <= 4 * size:
            known = np.concatenate([_NO_UNITS, *(each.units for each in self.entries.values())])
            resized: list[Array] = [
                np.zeros(size, old.dtype) for old in (self.address, self._entry_of)
            ]
            # Untouched pages take no memory, so only what is set is copied.
            resized[0][known], resized[1][known] = self.address[known], self._entry_of[known]
            self.address, self._entry_of = resized

    def pin(self, table: Table, units: Array) -> Array:
        """Keep the memory of these cached units until `unpin` is called with the result."""
        entries: Array = self._entry_of.take(units)
        dense = len(entries) > len(self._pins) // 4
        entries = np.bincount(entries).nonzero()[0] if dense else distinct(entries)
        self._tick += 1
        self._last_use[entries] = self._tick
        self._last_table[entries] = table.key
        self._pins[entries] += 1
        return entries

    def unpin(self, entries: Array) -> list[Entry]:
        """Returns the evicted entries that were only waiting for this, and are now gone."""
        self._pins[entries] -= 1
        gone = [entry for entry in self._leaving if not self._pins[entry.number]]
        for entry in gone:
            self._leaving.remove(entry)
            self.leaving_bytes -= charge(entry.size)
            self.remove(entry)
        return gone

    def add(self, table: Table, heads: Array, make_room: Callable[[int], bool]) -> Entry | None:
        """Begin an entry for the bands with these sorted first units, if there is room."""
        numbers = table.part_of_unit(heads)
        runs = list(_runs(table, heads, numbers))
        size = _lay_out(runs, 0)[1]
        offset = self._space.take(size) if make_room(charge(size)) else None
        if offset is None:
            return None
        number = self._entry_numbers.take(1) or 0
        if number >= len(self._last_use):
            self._last_use = _grown(self._last_use)
            self._last_table = _grown(self._last_table)
            self._pins = _grown(self._pins)
            self._evictable = _grown(self._evictable)
        repeats, parts = table.band_units[numbers], [part for part, _, _ in runs]
        units, addresses = ranges(heads, repeats), _lay_out(runs, offset)[0].repeat(repeats)
        entry = self.entries[number] = Entry(number, offset, size, units, addresses, parts)
        for part in parts:
            part.users += 1
        self.bytes += charge(size)
        self.address[units] = FILLING
        self._entry_of[units] = number
        self._last_table[number] = table.key
        return entry

    def publish(self, entry: Entry, failed: Array | list[int]) -> None:
        """Make a filled entry readable, but for the `failed` units."""
        good = np.isin(entry.units, failed, invert=True) if len(failed) else entry.units >= 0
        self.address[entry.units] = np.where(good, entry.addresses, ABSENT)
        entry.units = entry.units[good]
        entry.addresses = entry.addresses[:0].copy()
        self._tick += 1
        self._last_use[entry.number] = self._tick
        self._evictable[entry.number] = True

    def evict(self, nbytes: int, most: Worth, pinned_too: bool) -> list[Entry]:
        """Evict entries worth at most `most`, until `nbytes` will be free or none is left.

        Returns those that are gone. A pinned one takes no new readers, and goes with its last.
        """
        numbers = (self._evictable & (pinned_too | (self._pins == 0))).nonzero()[0]
        worth = np.zeros(len(numbers), np.int8)
        tables = self._last_table[numbers]
        for key, value in self.worth.items():
            worth[tables == key] = value
        numbers, worth = numbers[worth <= most], worth[worth <= most]
        goal, gone = self.staying_bytes - nbytes, []
        for number in numbers[np.lexsort((self._last_use[numbers], worth))]:
            if self.staying_bytes <= goal:
                break
            entry = self.entries[number]
            if self._pins[number]:
                self._hide(entry)
                self._leaving.append(entry)
                self.leaving_bytes += charge(entry.size)
            else:
                self.remove(entry)
                gone.append(entry)
        return gone

    def remove(self, entry: Entry) -> None:
        del self.entries[entry.number]
        self._hide(entry)
        self._entry_numbers.give(entry.number, 1)
        self._space.give(entry.offset, entry.size)
        self.bytes -= charge(entry.size)
        self._release(entry.parts)

    def _hide(self, entry: Entry) -> None:
        self.address[entry.units] = ABSENT
        entry.units = entry.units[:0]
        self._evictable[entry.number] = False

    def _share(self, part: TablePart) -> TablePart:
        shared = self._parts.setdefault(part.key, part)
        if not shared.users and (units := shared.geometry.units):
            shared.first_unit = self._unit_numbers.take(units) or 0
        shared.users += 1
        return shared

    def _release(self, parts: list[TablePart]) -> None:
        for part in parts:
            part.users -= 1
            if not part.users:
                del self._parts[part.key]
                if part.geometry.units:
                    self._unit_numbers.give(part.first_unit, part.geometry.units)


def _runs(table: Table, heads: Array, numbers: Array) -> Iterator[tuple[TablePart, int, int]]:
    """For each part among these bands: how many it has, and their bytes."""
    for a, b in pairwise(run_edges(numbers).tolist()):
        part = table.parts[numbers[a]]
        geometry = part.geometry
        last = (int(heads[b - 1]) - part.first_unit) // geometry.band_units
        rows = (b - a - 1) * geometry.band_rows + prod(geometry.cached_band_shape(last))
        yield part, b - a, rows * geometry.row_bytes


def _lay_out(runs: list[tuple[TablePart, int, int]], offset: int) -> tuple[Array, int]:
    """The bands' addresses, and where they end."""
    addresses: list[int] = []
    for part, bands, nbytes in runs:
        geometry = part.geometry
        offset = round_up(offset, _ALIGNMENT)
        step = geometry.band_rows * geometry.row_bytes
        addresses += range(offset, offset + bands * step, step)
        offset += nbytes
    return np.array(addresses), round_up(offset, PAGE)


def charge(size: int) -> int:
    return size + tuning.CACHE_ENTRY_BYTES


def _grown(array: Array) -> Array:
    return np.concatenate([array, np.zeros_like(array)])
