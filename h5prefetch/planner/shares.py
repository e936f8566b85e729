"""How the budget is divided between decoding buffers, resident fields and windows.

A field that fits is kept whole, and its window stays short. For one that does not, a longer
window takes more rows from each decoded chunk, so such windows share what is left equally. Memory
that nobody has a use for is left to the cache.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from h5prefetch.planner import tuning
from h5prefetch.planner.extents import PAGE
from h5prefetch.planner.table import Table
from h5prefetch.planner.window import Lane, Window


@dataclass(frozen=True, slots=True)
class Machine:
    """The sizes that depend on the daemon's settings rather than on its clients."""

    threads: int
    reads: int
    pass_bytes: int
    """How much a job decodes at a time."""

    @classmethod
    def of(cls, limit: int, threads: int, reads: int) -> "Machine":
        # A pass has a fixed cost under the GIL, but what buffers take, the window loses.
        ample = min(tuning.UNIT_BYTES, limit // (tuning.PASSES_SHARE * (threads + 1)))
        pass_bytes = max(
            PAGE, min(tuning.SHORT_PASS_BYTES, limit // tuning.SHORT_PASS_SHARE), ample
        )
        return cls(threads, max(reads, threads + 1), pass_bytes)

    @property
    def slot_factor(self) -> int:
        """Many threads fill slots faster than the event loop could hand small ones out."""
        return max(1, min(tuning.MOST_SLOT_FACTOR, self.threads // tuning.MANY_THREADS))

    def disk_buffer(self, limit: int) -> int:
        """What one job may use to save bands, while every thread does so."""
        return min(
            tuning.DISK_BUFFER_BYTES, limit // (tuning.DISK_BUFFERS_SHARE * (self.threads + 1))
        )

    def buffer_bytes(self, table: Table) -> int:
        """The memory that one job for this table needs while it runs."""
        return table.passes(self.pass_bytes).buffer_bytes


@dataclass(slots=True)
class Shares:
    buffers: int
    resident: set[int]
    """The keys of the tables that are kept whole."""
    resident_bytes: int
    grants: dict[Window, int]
    cache: int


def one_buffer(windows: Sequence[Window], machine: Machine) -> int:
    lanes = (lane for window in windows for lane in window.lanes)
    return max((machine.buffer_bytes(lane.table) for lane in lanes), default=0)


def least_bytes(windows: Sequence[Window], machine: Machine) -> int:
    """The budget below which one of these windows could not go on."""
    return one_buffer(windows, machine) + sum(window.floor for window in windows)


def divide(limit: int, windows: Sequence[Window], machine: Machine, slow_storage: bool) -> Shares:
    """Also marks the resident lanes. `limit` is at least `least_bytes`."""
    one = one_buffer(windows, machine)
    free = limit - least_bytes(windows, machine)
    usual = max(
        min((machine.threads + 1) * one, limit // tuning.BUFFERS_SHARE),
        min(machine.reads * one, limit // tuning.PASSES_SHARE),
    )
    buffers = one + max(0, min(usual - one, free // 2))
    free -= buffers - one
    # No loader is refused for its descriptions and indexes, or left without a window by them.
    own = {lane.table.key: lane.table.own_bytes for window in windows for lane in window.lanes}
    free -= min(sum(own.values()), free // 2)

    resident, size = _choose_resident(windows, free)
    free -= size
    for window in windows:
        for lane in window.lanes:
            lane.resident = lane.table.key in resident

    # The disk's buffers are no part of any reservation, so a crowded budget does without the disk.
    busy = (window for window in windows if not window.idle or window.running or window.queue)
    disks = [lane.disk_in_use for window in busy for lane in window.lanes]
    largest = max((disk.buffer_bytes for disk in disks if disk), default=0)
    wish = max(largest, min((machine.threads + 1) * largest, limit // tuning.DISK_BUFFERS_SHARE))
    if buffers < wish and largest <= buffers + free:
        more = min(wish - buffers, max(largest - buffers, free // 2))
        buffers, free = buffers + more, free - more

    # More jobs in flight keep slow storage busy. Once it has proved slow, they come before windows.
    deep = min(machine.reads * one, limit // tuning.DEEP_BUFFERS_SHARE)
    more = slow_storage * max(0, min(deep - buffers, free // 2))
    buffers, free = buffers + more, free - more

    _mark_spills(windows, free, buffers)
    grants = {window: window.floor for window in windows}
    in_flight = max(
        machine.threads * tuning.THREAD_WINDOW_BYTES,
        slow_storage * machine.reads * tuning.SLOW_JOB_BYTES,
    )
    active = {window: _wish(window, machine, in_flight) for window in windows if not window.idle}
    free = _fill_evenly(grants, active, free)
    free = _fill_evenly(grants, {window: window.grant for window in windows if window.idle}, free)
    deeper = max(0, min(free, deep - buffers))
    return Shares(buffers + deeper, resident, size, grants, free - deeper + size)


def slot_bytes(window: Window, grant: int, pool: int, machine: Machine) -> int:
    """Slots large enough to spread the cost of a message, and small enough for a smooth roll.

    A slot is reserved for good, so it is also a small part of the `pool` that windows share.
    """
    if not any(lane.span for lane in window.lanes):
        most = min(
            grant / (tuning.FEWEST_SLOTS + 1), pool / tuning.SLOT_POOL_SHARE * _factor(window)
        )
        return int(min(most, _short_slot_samples(window, machine) * window.sample_bytes))
    return int(
        min(
            tuning.SLOT_BYTES * machine.slot_factor,
            grant / tuning.LONG_WINDOW_SLOTS,
            max(tuning.SLOT_SAMPLES * window.sample_bytes, grant / tuning.TINY_ROW_SLOTS),
        )
    )


def _mark_spills(windows: Sequence[Window], free: int, buffers: int) -> None:
    """A long window would only fill fresh pages with rows that the disk is getting anyway."""
    active = sum(window.planned and not window.idle for window in windows)
    room = tuning.SPILL_SHARE * free / max(1, active)
    for window in windows:
        for lane in window.lanes:
            disk = lane.disk_in_use
            takes = (
                disk
                and disk.saved + disk.unsaved == len(disk.states)
                and disk.buffer_bytes <= buffers
            )
            lane.spills = bool(takes) and lane.reach * window.sample_bytes > room


def _factor(window: Window) -> int:
    copied = all(
        lane.resident or not lane.table.units or _is_on_disk(lane) for lane in window.lanes
    )
    return tuning.COPIED_FACTOR if copied else 1


def _is_on_disk(lane: Lane) -> bool:
    """Or will be, so that slots keep their size and their pages."""
    return lane.spills or bool((disk := lane.disk_in_use) and disk.is_whole)


def _short_slot_samples(window: Window, machine: Machine) -> float:
    nbytes = tuning.SHORT_SLOT_BYTES * _factor(window) * machine.slot_factor
    samples = min(nbytes / window.sample_bytes, tuning.SLOT_SAMPLES, window.epoch_samples)
    return max(1, min(samples // window.batch_samples, tuning.SLOT_BATCHES)) * window.batch_samples


def _choose_resident(windows: Sequence[Window], free: int) -> tuple[set[int], int]:
    """Every field if all fit. Otherwise small ones, so long as windows keep half the room."""
    sizes: dict[int, tuple[bool, int]] = {}
    for window in sorted(windows, key=lambda window: not window.idle):
        for table in (lane.table for lane in window.lanes):
            if window.planned and table.units:
                padding = table.cached_bytes // tuning.RESIDENT_MARGIN
                padding += min(table.units * 2 * PAGE, tuning.RESIDENT_PADDING_BYTES)
                sizes[table.key] = (window.idle, table.cached_bytes + padding)
    # With a single slot, a loop could not overlap with its own reading.
    active = (window for window in windows if window.planned and not window.idle)
    room = free - sum(max(0, 2 * w.slot_cost(w.batch_samples) - w.floor) for w in active)
    if sum(size for idle, size in sizes.values() if not idle) > room:
        room //= 2
    chosen, total = set(), 0
    for key, (_, size) in sorted(sizes.items(), key=lambda item: item[1]):
        if total + size <= room:
            chosen.add(key)
            total += size
    return chosen, total


def _wish(window: Window, machine: Machine, in_flight: int) -> float:
    """`in_flight` is how many bytes keep all threads at work."""
    if not window.planned:
        return 2 * window.reserved
    samples = _short_slot_samples(window, machine)
    cost = max(window.slot_cost(samples), window.reserved)
    slots = window.hold + tuning.ANNOUNCED_AHEAD
    short = max(slots * cost, in_flight * min(1, cost / tuning.SLOT_BYTES))
    span = max((lane.span for lane in window.lanes), default=0)
    # Twice the span lets the next chunks be decoded while the present ones are delivered.
    return min(short + 2 * span * cost / samples, window.capacity / 2)


def _fill_evenly(grants: dict[Window, int], wishes: dict[Window, float], free: int) -> int:
    """Raise the lowest grants first, none past its wish. Returns what is left of `free`."""

    def raised(level: int) -> dict[Window, int]:
        return {w: max(grants[w], int(min(wish, level))) for w, wish in wishes.items()}

    room = free + sum(grants[window] for window in wishes)
    low, high = 0, room
    while high - low > PAGE // 4:
        level = (low + high + 1) // 2
        low, high = (level, high) if sum(raised(level).values()) <= room else (low, level - 1)
    result = raised(low)
    grants.update(result)
    return room - sum(result.values())
