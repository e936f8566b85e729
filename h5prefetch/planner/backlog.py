"""The pieces that one field of one window still waits for, indexed by unit.

A slot's pieces are sorted by band. Each run of them that one unit serves is a *need*. The
needs of all slots lie in flat arrays in slot order, so finding everything that a set of units
can serve takes a fixed number of NumPy calls.
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from h5prefetch.model.arrays import Array, find, group_order, narrow, offsets, ranges, run_edges
from h5prefetch.planner.demand import Pieces
from h5prefetch.planner.table import Table


@dataclass(slots=True)
class Needs:
    unit: Array
    slot: Array
    start: Array
    count: Array

    def __len__(self) -> int:
        return len(self.unit)

    def __getitem__(self, index: Array | slice) -> "Needs":
        return Needs(self.unit[index], self.slot[index], self.start[index], self.count[index])

    def distinct_pieces(self) -> Array:
        """The first of each run of needs that are for the same pieces, from different units."""
        return run_edges(((self.slot - self.slot[0]) << 32) + self.start)[:-1]


@dataclass(slots=True)
class _Plan:
    """One slot's waiting pieces."""

    position: Array
    place: Array
    """In steps from `base`, which for rows of one size is a small number."""
    base: int
    step: int
    needs: int


@dataclass(slots=True)
class Claim:
    """Needs that have left the backlog. Any thread may spell them out."""

    needs: Needs
    plans: dict[int, _Plan]

    def __getitem__(self, cut: slice) -> "Claim":
        return Claim(self.needs[cut], self.plans)

    def slots(self) -> set[int]:
        return set(self.needs.slot.tolist())

    def pieces(self) -> Pieces:
        """In the order of the needs. This is the work for each row, so jobs do it."""
        needs = self.needs
        order = group_order(needs.slot)
        slots, counts = needs.slot[order], needs.count[order]
        index, edges = ranges(needs.start[order], counts), offsets(counts)
        by_slot = run_edges(slots)
        plans = [self.plans[slot] for slot in slots[by_slot[:-1]].tolist()]
        bounds = edges[by_slot]
        picks = [index[a:b] for a, b in pairwise(bounds.tolist())]
        pairs = list(zip(plans, picks, strict=True))
        position = np.concatenate([plan.position.take(pick, axis=0) for plan, pick in pairs])
        place = np.concatenate([plan.place.take(pick) for plan, pick in pairs], dtype=np.int64)
        place *= plans[0].step
        place += np.array([plan.base for plan in plans]).repeat(bounds[1:] - bounds[:-1])
        if (order[1:] < order[:-1]).any():
            index = ranges(edges[order.argsort()], needs.count)
            position, place = position.take(index, axis=0), place.take(index)
        return Pieces(needs.unit.repeat(needs.count), position, place)


class Backlog:
    def __init__(self, table: Table) -> None:
        self._table = table
        self._plans: dict[int, _Plan] = {}
        empty = np.empty(0, np.int64)
        self._needs = Needs(empty, empty, empty.astype(np.int32), empty.astype(np.int32))
        self._earliest = np.empty(0, bool)
        """Marks each unit's first need, whose slot is that unit's deadline."""
        self._added: list[Needs] = []

    def __bool__(self) -> bool:
        return bool(self._plans)

    def __contains__(self, slot: int) -> bool:
        return slot in self._plans

    @property
    def first_slot(self) -> int:
        return next(iter(self._plans))

    @property
    def needs(self) -> Needs:
        if self._added:
            self._merge()
        return self._needs

    def add(self, slot: int, pieces: Pieces, base: int, nbytes: int) -> None:
        """Add the pieces of the newest slot, whose places count from `base`."""
        table = self._table
        order = group_order(pieces.unit)
        units = pieces.unit.take(order)
        edges = run_edges(units)
        unit, start, count = units[edges[:-1]], edges[:-1], np.diff(edges)
        if table.most_band_units > 1:
            repeats = table.band_units[table.part_of_unit(unit)]
            unit, start, count = ranges(unit, repeats), start.repeat(repeats), count.repeat(repeats)
        position = pieces.position if table.boxes else narrow(pieces.position, table.most_band_rows)
        step = table.uniform_bytes or 1
        place = narrow(pieces.place // step, nbytes // step).take(order)
        self._plans[slot] = _Plan(position.take(order, axis=0), place, base, step, len(unit))
        slots = np.full(len(unit), slot)
        self._added.append(Needs(unit, slots, start.astype(np.int32), count.astype(np.int32)))

    def deadlines(self) -> tuple[Array, Array]:
        """Each waiting unit and the first slot that needs it, earliest first."""
        needs = self.needs
        return needs.unit[self._earliest], needs.slot[self._earliest]

    def claim(self, units: Array, whole_bands: bool = False) -> tuple[Claim, Array]:
        """Remove all that these distinct units serve.

        The claim is in the order of `units`. With it comes each need's position there. With
        `whole_bands`, each piece comes once, however many of its band's units were waiting.
        """
        order = units.argsort()
        position, found = find(units[order], self.needs.unit)
        taken, plans = self._remove(found)
        rank = order[position[found]]
        if whole_bands and len(rank) and self._table.most_band_units > 1:
            first = taken.distinct_pieces()
            taken, rank = taken[first], rank[first]
        by_rank = group_order(rank) if len(rank) else rank
        return Claim(taken[by_rank], plans), rank[by_rank]

    def claim_bands(self, found: Array) -> Claim:
        """Remove the needs that `found` marks, for bands that are served whole.

        Each piece comes once, however many of its band's units were waiting. Slot order is kept.
        """
        taken, plans = self._remove(found)
        if self._table.most_band_units > 1:
            taken = taken[taken.distinct_pieces()]
        return Claim(taken, plans)

    def drop_from(self, slot: int) -> None:
        if not self._plans or next(reversed(self._plans)) < slot:
            return
        keep = int(self.needs.slot.searchsorted(slot))
        self._needs, self._earliest = self._needs[np.arange(keep)], self._earliest[:keep]
        self._plans = {number: plan for number, plan in self._plans.items() if number < slot}

    def _merge(self) -> None:
        parts = [self._needs, *self._added]
        merged = Needs(*(np.concatenate([getattr(p, f) for p in parts]) for f in _ARRAYS))
        known = len(self._needs)
        new, first = np.unique(merged.unit[known:], return_index=True)
        position, found = find(new, self._needs.unit[self._earliest])
        earliest = np.zeros(len(merged), bool)
        earliest[:known] = self._earliest
        earliest[known + first] = True
        earliest[known + first[position[found]]] = False
        self._needs, self._earliest, self._added = merged, earliest, []

    def _remove(self, found: Array) -> tuple[Needs, dict[int, _Plan]]:
        taken, plans = self._needs[found.nonzero()[0]], {}
        if len(taken):
            left = ~found
            self._needs, self._earliest = self._needs[left], self._earliest[left]
            edges = run_edges(taken.slot)
            counts = (edges[1:] - edges[:-1]).tolist()
            for slot, count in zip(taken.slot[edges[:-1]].tolist(), counts, strict=True):
                plan = plans[slot] = self._plans[slot]
                plan.needs -= count
                if not plan.needs:
                    del self._plans[slot]
        return taken, plans


_ARRAYS = ("unit", "slot", "start", "count")
