"""One client's window, as the daemon runs it: plans in, announcements out.

An exception in the planner stops the daemon, so a request that makes no sense is refused first.
"""

import asyncio
import contextlib
import os
import time
from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass

from h5prefetch.daemon.engine import Engine, Notice
from h5prefetch.daemon.listener import Peer
from h5prefetch.errors import DaemonError, Failure, TouchedError, UsageError
from h5prefetch.model.arrays import distinct, round_up
from h5prefetch.model.layout import Stamp
from h5prefetch.model.status import Bottleneck, Tally
from h5prefetch.planner import events
from h5prefetch.planner.demand import Demand
from h5prefetch.planner.extents import PAGE
from h5prefetch.planner.window import Lane, Slot, Window
from h5prefetch.storage.remote.files import RemoteFiles
from h5prefetch.system.memory import PatchedSegment, shared_segment_type
from h5prefetch.wire import protocol

_IDLE_SECONDS = 2.0
_MOST_SLOT_SAMPLES = 1 << 28


@dataclass(slots=True)
class EpochFigures:
    """The one in hand or just ended. Earlier ones say little of it, as they filled the caches."""

    before: Tally
    """The window's, as the epoch began."""
    busy_seconds: float = 0.0
    wait_seconds: float = 0.0
    """Without the wait for the first batch."""
    held_by: Bottleneck | None = None


class ServedWindow:
    def __init__(
        self, engine: Engine, request: protocol.Open, lanes: list[Lane], peer: Peer
    ) -> None:
        self._engine, self._peer = engine, peer
        self.tally = Tally()
        self.remote: RemoteFiles | None = None
        self.batches = self.samples = self.bytes_delivered = 0
        self.began: float | None = None
        self.wait_seconds = 0.0
        self.epoch = EpochFigures(Tally())
        self._active = time.monotonic()
        self._idle_timer: asyncio.TimerHandle | None = None
        self.device = "cpu"

        # Address space is free, and with this much of it a window never has to be compacted.
        capacity = round_up(4 * max(engine.planner.budget.asked, 16 << 20), PAGE)
        self.segment = shared_segment_type().create(capacity)
        self._unshared: set[int] = set()
        """The extents of a `PatchedSegment` that the client has not been sent."""
        self.window = Window(
            lanes,
            self.segment,
            capacity,
            batch_samples=request.batch_samples,
            epoch_samples=_or_infinity(request.epoch_samples),
            span=_or_infinity(request.span),
            hold=request.hold,
            planned=request.planned,
        )
        self.window.rank = request.rank % request.world_size
        self.window.world_size, self.window.fills = request.world_size, request.fills
        self._unread: set[Stamp] = set()
        self.stamps = list({stamp: None for lane in lanes for stamp in _stamps(lane)})

    def watch(self, stamps: list[Stamp]) -> None:
        """Add files that the client has values from, and that no slot reads."""
        self._unread = set(stamps).difference(self.stamps)
        self.stamps += self._unread

    def open(self) -> None:
        try:
            self._engine.open(self.window, self)
        except BaseException:
            self.segment.close()
            raise
        self._watch_for_idleness()

    def close(self) -> None:
        if self._idle_timer:
            self._idle_timer.cancel()
        self._engine.handle(events.Closed(self.window))

    @property
    def waiting(self) -> bool:
        """Whether the client has asked for a slot that is not ready."""
        window = self.window
        return window.wanted == window.next_announced < window.expected

    def work_left(self) -> int:
        return self._engine.planner.work_left(self.window)

    def parse(self, step: protocol.Step) -> list[Slot]:
        """Check a step's plans. Nothing has changed if this raises."""
        lanes = self.window.lanes
        if any(len(plan.fields) != len(lanes) for plan in step.slots):
            raise UsageError(f"a plan must have items for each of the {len(lanes)} fields")
        if any(max(plan.samples, plan.batches) > _MOST_SLOT_SAMPLES for plan in step.slots):
            raise UsageError(
                f"a batch may have at most {_MOST_SLOT_SAMPLES:,} samples; use a smaller batch_size"
            )
        slots: list[Slot] = []
        nbytes = 0
        for plan in step.slots:
            slots.append(self._slot(plan, list(map(_demand, lanes, plan.fields))))
            if nbytes > self.window.most_waiting_items:
                break  # The planner sends this one back, and the rest with it.
            nbytes += slots[-1].item_bytes
        return slots

    def step(self, step: protocol.Step, slots: list[Slot]) -> None:
        window = self.window
        self._active = time.monotonic()
        if self.began is None:
            self.began = self._active
        self.count_time(step.busy_seconds, step.wait_seconds)
        self.epoch.held_by = step.held_by
        happened: list[events.Event] = [
            events.Advanced(window, step.wanted, step.released, step.busy_seconds),
            *(events.Planned(window, slot) for slot in slots),
        ]
        if step.ended is not None:
            happened.append(events.Ended(window, step.ended))
        self._engine.handle(*happened)
        self._watch_for_idleness()

    def count_time(self, busy_seconds: float, wait_seconds: float) -> None:
        self.wait_seconds += wait_seconds
        self.epoch.wait_seconds += wait_seconds if self.epoch.busy_seconds else 0.0
        self.epoch.busy_seconds += busy_seconds

    def begin_epoch(self) -> None:
        self.epoch = EpochFigures(copy(self.tally))

    def restart(self, number: int) -> None:
        self._engine.handle(events.Restarted(self.window, number))

    def stamps_of(self, slots: list[Slot]) -> set[Stamp]:
        """The files that these slots read."""
        if len(self.stamps) <= 4:
            return set(self.stamps)
        stamps = self._unread.copy()
        for demand in (demand for slot in slots for demand in slot.demands):
            table = demand.table
            for part in distinct(demand.part if table.boxes else table.part_of_row(demand.rows)):
                layout = table.parts[part].layout
                stamps |= {layout.file, *layout.depends}
        return stamps

    def notice(self, command: Notice) -> None:
        match command:
            case events.Announce(slot=slot):
                self.batches += slot.batches
                self.samples += slot.samples
                self.bytes_delivered += sum(demand.nbytes for demand in slot.demands)
                self._active = time.monotonic()
                self._watch_for_idleness()
                if self._share(slot):
                    self._announce(slot)
            case events.Allocate(offset=offset, size=size) if isinstance(
                self.segment, PatchedSegment
            ):
                self._unshared.add(offset)
                with contextlib.suppress(OSError):  # `_share` reports it, at the slot's turn.
                    self.segment.claim(offset, size, self._peer.credentials.uid == os.geteuid())
            case events.Grant(ahead_bytes=ahead, slot_bytes=size):
                self._send(protocol.Grant(ahead, size))
            case events.Rewind(number=number):
                self._send(protocol.Rewind(number))
            case events.Free(offset=offset, size=size):
                self.segment.free(offset, size)
            case events.Forget():
                self.segment.close()

    def tell(self, text: str, warning: bool) -> None:
        self._send(protocol.Tell(text, warning))

    @property
    def disk_advice(self) -> str:
        lanes = (lane for lane in self.window.lanes if lane.wants_disk and not lane.resident)
        return next(filter(None, (self._engine.disk_cache.advice(lane.disk) for lane in lanes)), "")

    @property
    def is_filling_disk(self) -> bool:
        return any(map(self._engine.disk_cache.is_filling, self.window.lanes))

    def _send(self, message: protocol.Reply) -> None:
        failures = message.failures if isinstance(message, protocol.Ready) else ()
        if any(failure.kind == TouchedError.__name__ for _, _, failure in failures):
            self._peer.hang_up()
        else:
            self._peer.send(message)

    def _share(self, slot: Slot) -> bool:
        """Send the client the slot's memory, if it lacks that. False if the slot has none."""
        if slot.size and slot.offset in self._unshared:
            assert isinstance(self.segment, PatchedSegment)
            if (fd := self.segment.files.get(slot.offset)) is None:
                error = DaemonError("the daemon has too many open files; raise its `ulimit -n`")
                self._peer.send(protocol.Failed(Failure.of(error)))
                self._peer.hang_up()
                return False
            self._unshared.remove(slot.offset)
            self._peer.send_descriptor(fd)
            self._peer.send(protocol.Extent(slot.offset, slot.size))
        return True

    def _slot(self, plan: protocol.SlotPlan, demands: list[Demand]) -> Slot:
        return Slot(plan.number, demands, plan.samples, plan.batches)

    def _announce(self, slot: Slot) -> None:
        self._send(self._ready(slot))

    def _ready(self, slot: Slot) -> protocol.Ready:
        ready = protocol.Ready(slot.number, slot.offset, slot.size, slot.starts, slot.lent)
        for index, (place, failure) in slot.failures.items():
            item = slot.demands[index].item_at(place) if slot.demands else 0
            ready.failures.append((index, item, failure))
        for index, (edges, overflow) in slot.values.items():
            beside = None if overflow is None else overflow.data
            ready.values[index] = protocol.Values(edges.tobytes(), beside)
            self.bytes_delivered += int(edges[-1]) - slot.demands[index].nbytes
        slot.values.clear()
        return ready

    def _watch_for_idleness(self) -> None:
        if self._idle_timer is None and not self.window.idle:
            delay = max(_IDLE_SECONDS, 4 * self.window.step_seconds)
            delay -= time.monotonic() - self._active
            if delay > 0:
                self._idle_timer = asyncio.get_running_loop().call_later(delay, self._check_idle)
            elif not self.waiting:
                self._engine.handle(events.Idled(self.window))
            else:
                self._active = time.monotonic()
                self._engine.handle(events.Stalled(self.window))
                self._watch_for_idleness()

    def _check_idle(self) -> None:
        self._idle_timer = None
        self._watch_for_idleness()


def _demand(lane: Lane, items: protocol.Items) -> Demand:
    table = lane.table
    return Demand(table, items.array(1 + 2 * table.rank if table.boxes else 0))


def _stamps(lane: Lane) -> Iterator[Stamp]:
    yield from lane.table.files
    for part in lane.table.parts:
        yield from part.layout.depends


def _or_infinity(count: int | None) -> float:
    return float("inf") if count is None else count
