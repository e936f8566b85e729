"""One client's look-ahead: its slots, the memory under them, and a lane for each field."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from h5prefetch.errors import Failure
from h5prefetch.model.arrays import Array, round_up
from h5prefetch.planner import tuning
from h5prefetch.planner.backlog import Backlog
from h5prefetch.planner.demand import Demand, plan_bytes
from h5prefetch.planner.disk import DiskTable
from h5prefetch.planner.extents import PAGE, Extents
from h5prefetch.planner.siblings import find_siblings
from h5prefetch.planner.table import Table

FIELD_ALIGNMENT = 256


@dataclass(slots=True, eq=False)
class Slot:
    """Memory for one batch, or for several small ones."""

    number: int
    demands: list[Demand]
    samples: int
    batches: int = 1
    starts: list[int] = field(init=False)
    """Each field's offset within the slot."""
    nbytes: int = field(init=False)
    """What it counts for against the client's grant."""
    size: int = field(init=False)
    plan_bytes: int = field(init=False)
    offset: int = 0
    end_sample: int = 0
    """How many samples the window had admitted, with these."""
    serial: int = 0
    """Its place among all that the window has admitted. Numbers come again after a rewind."""
    packing: int = 0
    """The jobs that it waits for, before it can be admitted."""
    dropped: bool = False
    lent: bool = False
    """Whether the client may keep views of it. Otherwise it copies the values out at once."""
    failures: dict[int, tuple[int, Failure]] = field(default_factory=dict)
    """By field: the offset of its first item that could not be read, and why."""
    unfollowed: dict[int, int] = field(init=False)
    """The fields whose references are still to be followed, and the room for their values."""
    values: dict[int, tuple[Array, Array | None]] = field(default_factory=dict)
    """For those that have been: the values' edges, and their bytes if the room was too small."""
    postponed: bool = False
    """Whether the room has proved too small, so that they must wait until they are needed."""

    def __post_init__(self) -> None:
        self.lay_out([demand.nbytes for demand in self.demands])
        self.nbytes = max(PAGE, sum(demand.expected_bytes for demand in self.demands))
        self.plan_bytes = tuning.SLOT_ENTRY_BYTES + sum(
            demand.plan_bytes for demand in self.demands
        )

    def lay_out(self, sizes: list[int]) -> None:
        self.starts, self.unfollowed, end = [], {}, 0
        for index, (demand, size) in enumerate(zip(self.demands, sizes, strict=True)):
            self.starts.append(end)
            end = round_up(end + size, FIELD_ALIGNMENT)
            if demand.table.variable and size:
                self.unfollowed[index] = size
        self.size = round_up(max(end, 1), PAGE)

    @property
    def cost(self) -> int:
        return self.size + self.plan_bytes

    @property
    def item_bytes(self) -> int:
        return sum(demand.item_bytes for demand in self.demands)

    def fail(self, lane: int, place: int, failure: Failure) -> None:
        if lane not in self.failures or place < self.failures[lane][0]:
            self.failures[lane] = (place, failure)


@dataclass(slots=True, eq=False)
class Lane:
    """One field of one window."""

    table: Table
    sample_items: float = 1.0
    """How many rows or boxes a sample takes."""
    sample_bytes: float = 0.0
    reused: bool = False
    """Whether several samples may take the same row."""
    repeat_edges: bool = False
    """Whether a box that leaves its part repeats the edge. Otherwise it has zeros there."""

    window: "Window" = field(init=False)
    index: int = field(init=False)
    backlog: Backlog = field(init=False)
    siblings: list["Lane"] = field(init=False)
    """The window's other lanes that need the same chunks."""
    resident: bool = False
    """Whether the budget holds all of this field, so that every decoded band is kept."""
    cache_full: bool = False
    disk: DiskTable | None = None
    spills: bool = False
    """Whether no window could hold a band's uses, and the disk is going to take every band."""
    wants_disk: bool = False
    """Whether it has asked for one."""
    changed: bool = False
    """Whether something has happened that may have made units due."""
    wake: int = 0
    queued: int = 0
    unit_seconds: float = 0.0
    margin: float = tuning.VALUE_MARGIN
    """Of variable-length values over their estimate. It rises when a slot proves too small."""

    @property
    def disk_in_use(self) -> DiskTable | None:
        return None if self.resident else self.disk

    @property
    def reach(self) -> float:
        """Over how many consecutive samples the uses of one band are spread."""
        table, window = self.table, self.window
        if self.resident or not (table.most_band_rows > 1 or (table.units and self.reused)):
            return 0
        return min(window.span + table.spread, window.epoch_samples)

    @property
    def span(self) -> float:
        """How many samples its window gains from holding. None, if rows come from the disk."""
        disk = self.disk_in_use
        return 0 if disk and disk.layout.by_row and (disk.is_whole or self.spills) else self.reach

    def room_for(self, demand: Demand) -> int:
        if not self.table.variable:
            return demand.nbytes
        most = self.window.grant * tuning.MOST_MARGIN_SHARE / len(self.window.lanes)
        return max(demand.expected_bytes, int(min(demand.expected_bytes * self.margin, most)))

    def slot_cost(self, samples: float) -> int:
        items = int(samples * self.sample_items)
        return int(samples * self.sample_bytes) + FIELD_ALIGNMENT + plan_bytes(self.table, items)


class Writes(NamedTuple):
    """The slots that a job may write to: `first`, and all that were admitted before `stop`.

    Slots are announced in order, so it delays nothing to count those that it will pass over.
    """

    lane: Lane
    first: Slot
    stop: int

    @classmethod
    def to(cls, lane: Lane, numbers: range) -> "Writes":
        slots = lane.window.slots
        return cls(lane, slots[numbers.start], slots[numbers.stop - 1].serial + 1)

    def slots(self) -> list[Slot]:
        """Those that have not been dropped."""
        slots = self.lane.window.slots.values()
        return [slot for slot in slots if self.first.serial <= slot.serial < self.stop]


class Window:
    """Slots are numbered by the client, and move from `waiting` to `slots` to `announced`."""

    def __init__(
        self,
        lanes: list[Lane],
        memory: Any,
        capacity: int,
        *,
        batch_samples: int = 1,
        epoch_samples: float = float("inf"),
        span: float = float("inf"),
        hold: int = 2,
        planned: bool = True,
    ) -> None:
        self.lanes = lanes
        for index, lane in enumerate(lanes):
            lane.window, lane.index, lane.backlog = self, index, Backlog(lane.table)
        for lane, places in zip(lanes, find_siblings([each.table for each in lanes]), strict=True):
            lane.siblings = [lanes[place] for place in places]
        self.memory = memory
        """Stands for the client's segment. The planner only passes it on."""
        self.capacity = capacity
        self.batch_samples, self.epoch_samples, self.span = batch_samples, epoch_samples, span
        self.hold = hold
        """How many slots the client may have views of."""
        self.planned = planned
        """False for reads by index, whose future is unknown."""
        self.rank, self.world_size = 0, 1
        self.fills = False
        """Whether the disk cache is to get all of its fields, though no row is asked for."""
        self.sample_bytes = max(1.0, sum(lane.sample_bytes for lane in lanes))

        self.waiting: deque[Slot] = deque()
        self.slots: dict[int, Slot] = {}
        self.announced: dict[int, Slot] = {}
        self.draining: set[Slot] = set()
        """Dropped slots that jobs still write to."""
        self._writers = np.zeros(64, np.int32)
        """For each slot from `_oldest` on: the jobs whose end its memory has to wait for."""
        self._oldest = self._serial = 0
        self.queue: list[tuple[int, int, Any]] = []
        """A heap of the jobs that have not started, by deadline and then by age."""
        self.running = self.buffer_bytes = 0
        self.expected = self.wanted = self.next_announced = self.admitted_samples = 0
        self.ended = self.idle = self.closed = False
        self.step_seconds = 0.0
        """How long the trainer takes over a slot, when it does not have to wait."""
        self.waits = 1.0
        """The share of its latest slots that were not ready when the client asked."""
        self.rows = self.hits = 0

        self.bytes = self.waiting_bytes = self.lent = self.grant = self.slot_bytes = 0
        self._waiting_items = 0
        self.reserved = self.slot_cost(batch_samples)
        """Enough for its largest slot. With this much, it can always make progress."""
        self._space = Extents(capacity)
        self.spares: list[tuple[int, int]] = []
        """Released extents that are still resident. Reusing one saves its page faults."""
        self.given_up = False
        """Whether the client has dropped its plan, as `break` does, and not made another."""
        self._uniform = all(lane.table.uniform_bytes for lane in lanes)
        self.has_references = any(lane.table.variable for lane in lanes)

    @property
    def keeps_spares(self) -> bool:
        return not (self.closed or self.idle or self.given_up)

    @property
    def most_waiting_items(self) -> int:
        return 2 * self.grant + tuning.SPARE_ITEM_BYTES

    @property
    def is_flooded(self) -> bool:
        """Whether the plans that wait for room ask too much, or are too large themselves."""
        return self.waiting_bytes > 2 * self.grant or self._waiting_items > self.most_waiting_items

    @property
    def floor(self) -> int:
        return self.reserved + self.lent

    @property
    def surplus(self) -> int:
        """What is reserved only for large slots that have come and gone."""
        costs = (slot.cost for slot in self.slots.values())
        sizes = (slot.size for slot in self.announced.values())
        return max(0, self.reserved - max(self.slot_cost(self.batch_samples), 0, *costs, *sizes))

    @property
    def spare_bytes(self) -> int:
        return sum(size for _, size in self.spares)

    def slot_cost(self, samples: float) -> int:
        costs = sum(lane.slot_cost(samples) for lane in self.lanes)
        return costs + PAGE + tuning.SLOT_ENTRY_BYTES

    def find_spare(self, size: int) -> int | None:
        """The most recently released spare that fits without much waste."""
        most = size + size // tuning.SPARE_WASTE
        if self.bytes + size > self.grant:
            # New pages cost more than waste that shortens no useful window, or that is rare.
            largest = min(self.reserved, self.grant // tuning.FEWEST_SLOTS)
            if not any(lane.span for lane in self.lanes):
                most = max(most, largest)
            elif self._uniform:
                # Spares from when slots were larger would be wasted every time.
                usual = max(self.slot_bytes, self.slot_cost(self.batch_samples))
                most = max(most, min(largest, usual + usual // tuning.SPARE_WASTE))
        for index in reversed(range(len(self.spares))):
            if size <= self.spares[index][1] <= most:
                return index
        return None

    def wait(self, slot: Slot) -> None:
        self.waiting.append(slot)
        self.waiting_bytes += slot.nbytes
        self._waiting_items += slot.item_bytes

    def place(self, slot: Slot) -> bool:
        """Give the first waiting slot memory and take it into the window."""
        spare = self.find_spare(slot.size)
        if spare is not None:
            slot.offset, slot.size = self.spares.pop(spare)
            self.bytes -= slot.size
        elif (offset := self._space.take(slot.size)) is not None:
            slot.offset = offset
        else:
            return False
        self.bytes += slot.cost
        self._admit()
        return True

    def admit_empty(self, slot: Slot) -> None:
        """Take in a slot that has failed already, and so needs no memory."""
        self._admit()
        slot.size = slot.plan_bytes = 0
        slot.unfollowed.clear()

    def announce(self, slot: Slot) -> None:
        self.announced[slot.number] = self.slots.pop(slot.number)
        self.next_announced += 1
        self.lent += slot.size * slot.lent
        self.bytes -= slot.plan_bytes
        slot.plan_bytes = 0

    def _admit(self) -> None:
        slot = self.waiting.popleft()
        self._end_wait(slot)
        self.admitted_samples += slot.samples
        slot.end_sample = self.admitted_samples
        slot.serial, self._serial = self._serial, self._serial + 1
        self.slots[slot.number] = slot
        if self._serial - self._oldest > len(self._writers):
            oldest = min(each.serial for each in (next(iter(self.slots.values())), *self.draining))
            kept = self._writers[oldest - self._oldest :]
            self._writers = np.concatenate([kept, np.zeros(len(kept) + 64, np.int32)])
            self._oldest = oldest

    def writers(self, slot: Slot) -> int:
        return int(self._writers[slot.serial - self._oldest]) if slot.serial >= self._oldest else 0

    def count_writer(self, writes: Writes, change: int) -> None:
        self._writers[writes.first.serial - self._oldest : writes.stop - self._oldest] += change
        if change < 0 and self.draining:
            for slot in [slot for slot in self.draining if not self.writers(slot)]:
                self.draining.remove(slot)
                self.retire(slot)

    def _end_wait(self, slot: Slot) -> None:
        self.waiting_bytes -= slot.nbytes
        self._waiting_items -= slot.item_bytes

    def retire(self, slot: Slot) -> None:
        """Turn a slot that nobody uses any more into a spare."""
        self.bytes -= slot.plan_bytes
        if slot.size:
            self.spares.append((slot.offset, slot.size))

    def free_spare(self) -> tuple[int, int]:
        offset, size = self.spares.pop(0)
        self._space.give(offset, size)
        self.bytes -= size
        return offset, size

    def drop_from(self, number: int) -> None:
        """Forget the slots from `number` on that have not been announced."""
        while self.waiting and self.waiting[-1].number >= number:
            self._end_wait(self.waiting.pop())
        while self.slots and next(reversed(self.slots)) >= number:
            _, slot = self.slots.popitem()
            slot.dropped = True
            self.admitted_samples -= slot.samples
            if self.writers(slot):
                self.draining.add(slot)
            else:
                self.retire(slot)
        for lane in self.lanes:
            lane.backlog.drop_from(number)
            lane.wake = 0
        self.ended = False

    def rest(self) -> None:
        self.idle = True
        self.reserved -= self.surplus

    def is_ready(self, slot: Slot) -> bool:
        return not slot.unfollowed and self.has_rows(slot)

    def has_rows(self, slot: Slot) -> bool:
        waits = any(lane.backlog.first_slot <= slot.number for lane in self.lanes)
        return not (waits or self.writers(slot))

    def stir(self) -> None:
        for lane in self.lanes:
            lane.changed = True
