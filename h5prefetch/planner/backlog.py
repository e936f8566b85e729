"""The pieces that one field of one window still waits for.

Each slot's pieces are packed once into a *plan*, sorted by band, which never changes. A visit
serves every slot that has come by then, so all that waits for a unit follows from one number: its
*deadline*, the first slot that needs it. The event loop keeps just those, and its work does not
grow with the window. A job looks its own pieces up in the plans, with `native/_plans.c`.
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from h5prefetch.model.arrays import Array, ranges, run_edges
from h5prefetch.native import kernel
from h5prefetch.planner.demand import Pieces
from h5prefetch.planner.table import Table

_NOTHING: Array = np.empty(0, np.int64)
_NEVER = 1 << 62


@dataclass(slots=True)
class Needs:
    """What some units serve in a run of slots. Any thread may spell it out."""

    table: Table
    units: Array
    """In ascending order."""
    deadlines: Array
    plans: tuple[bytearray, ...]
    first: int
    """The number of the first plan's slot."""

    @property
    def slots(self) -> range:
        return range(max(self.first, int(self.deadlines.min())), self.first + len(self.plans))

    def of(self, chosen: Array | slice) -> "Needs":
        units, deadlines = self.units[chosen], self.deadlines[chosen]
        return Needs(self.table, units, deadlines, self.plans, self.first)

    def cut(self, count: int) -> list["Needs"]:
        """Into at most so many runs of slots, of which the first is its first slot alone."""
        low, high = self.slots.start - self.first, len(self.plans)
        step = max(1, -(-(high - low - 1) // max(1, count - 1)))
        edges = [low, *(range(low + 1, high, step) if count > 1 else ()), high]
        return [
            Needs(self.table, self.units, self.deadlines, self.plans[a:b], self.first + a)
            for a, b in pairwise(edges)
        ]

    def pieces(self) -> Pieces:
        """Sorted by unit. This is the work for each row, so jobs do it."""
        table, plans, heads = self.table, self.plans, self.units
        if table.most_band_units > 1:
            heads = heads - table.bands_of(heads)[2]
        edges, width = np.zeros(len(heads) + 1, np.int64), 16 * table.rank if table.boxes else 8
        data = kernel.loops.claim(plans, heads, self.deadlines - self.first, edges[1:], width)
        numbers, count = np.frombuffer(data, np.int64), int(edges[-1])
        position = numbers[count:].reshape(count, 2, table.rank) if table.boxes else numbers[count:]
        return Pieces(self.units.repeat(edges[1:] - edges[:-1]), position, numbers[:count])


class Backlog:
    def __init__(self, table: Table) -> None:
        self._table = table
        self.first_slot = _NEVER
        """The earliest deadline."""
        self._plans: list[bytearray] = []
        """One for each slot from `first_slot` on. That of a slot that needs nothing is empty."""
        self._units = self._deadlines = _NOTHING
        self._added: list[tuple[Array, int]] = []
        self._waits: Array = np.empty(0, bool)
        """By unit, from the table's lowest. Only the pages in use take memory."""

    def __bool__(self) -> bool:
        return self.first_slot != _NEVER

    def add(self, slot: int, plan: bytearray, heads: Array) -> None:
        """The newest slot waits for the bands with these first units."""
        table = self._table
        if table.most_band_units > 1:
            heads = ranges(heads, table.band_units[table.part_of_unit(heads)])
        if not len(self._waits):
            self._waits = np.zeros(len(table.unit_range), bool)
        places = heads - table.unit_range.start
        if len(new := heads[~self._waits.take(places)]):
            self._waits[places] = True
            self._added.append((new, slot))
            self.first_slot = min(self.first_slot, slot)
        self._plans += [bytearray()] * (slot - self.first_slot - len(self._plans))
        self._plans.append(plan)

    def deadlines(self) -> tuple[Array, Array]:
        """Each waiting unit and the first slot that needs it, earliest first."""
        if self._added:
            units, slots = zip(*self._added, strict=True)
            self._units = np.concatenate([self._units, *units])
            added = np.repeat(slots, list(map(len, units)))
            self._deadlines, self._added = np.concatenate([self._deadlines, added]), []
        return self._units, self._deadlines

    def claim(self, units: Array, whole_bands: bool = False) -> Needs | None:
        """Remove those of these units that wait.

        With `whole_bands`, the first unit of each band stands for all of them.
        """
        if not self:
            return None
        (waiting, deadlines), numbers = self.deadlines(), self._table.unit_range
        self._waits[units[(units >= numbers.start) & (units < numbers.stop)] - numbers.start] = (
            False
        )
        left = self._waits.take(waiting - numbers.start)
        if not len(taken := (~left).nonzero()[0]):
            return None
        units, table = waiting[taken], self._table
        if whole_bands and table.most_band_units > 1:
            units = units - table.bands_of(units)[2]
        order = units.argsort(kind="stable")
        order = order[run_edges(units[order])[:-1]]
        plans, first = tuple(self._plans), self.first_slot
        claim = Needs(table, units[order], deadlines[taken[order]], plans, first)
        self._keep(left)
        return claim

    def drop_from(self, slot: int) -> None:
        if self and slot < self.first_slot + len(self._plans):
            units, deadlines = self.deadlines()
            self._waits[units[deadlines >= slot] - self._table.unit_range.start] = False
            del self._plans[max(0, slot - self.first_slot) :]
            self._keep(deadlines < slot)

    def _keep(self, left: Array) -> None:
        self._units, self._deadlines = self._units[left], self._deadlines[left]
        first = int(self._deadlines[0]) if len(self._units) else _NEVER
        del self._plans[: first - self.first_slot]
        self.first_slot = first
