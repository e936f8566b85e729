"""Who has which bytes. Windows, the cache and decoding buffers all take theirs from here."""

from collections.abc import Callable

from h5prefetch.errors import BudgetError
from h5prefetch.model.sizes import format_size
from h5prefetch.planner import disk, shares, tuning
from h5prefetch.planner.cache import Cache, Worth
from h5prefetch.planner.events import Allocate, Command, Free, Grant, Rewind, WantDisk
from h5prefetch.planner.extents import PAGE
from h5prefetch.planner.jobs import Job
from h5prefetch.planner.shares import Machine
from h5prefetch.planner.window import Lane, Slot, Window

_REMEDY = "raise the budget with H5PREFETCH_HOST_CACHE, --host-cache or [cache] host"


class Budget:
    def __init__(
        self, limit: int, machine: Machine, cache: Cache, emit: Callable[[Command], None]
    ) -> None:
        self.asked = self.limit = limit
        """`limit` stays above `asked` for as long as reservations need it to."""
        self.ceiling = limit
        """What `used` never passes. It follows a lowered `limit` once memory has come back."""
        self.windows: list[Window] = []
        """The open ones, and closed ones that jobs still write to."""
        self.buffer_bytes = self.buffer_limit = self.one_buffer = 0
        self.cache_limit = limit
        self.hung: set[Job] = set()
        """Jobs that held memory while a client starved, as reads from dead storage do.

        Until they end, each window may overdraw by one slot and one buffer.
        """
        self.unsettled = False
        """Whether there is more to give back, so that the planner should be called again."""
        self.slow_storage = False
        self.uneven = False
        """Whether some share is held up by lent slots, and may fall when they come back."""
        self._pool = limit
        """What resident fields leave."""
        self._machine, self._cache, self._emit = machine, cache, emit

    @property
    def open_windows(self) -> list[Window]:
        return [window for window in self.windows if not window.closed]

    @property
    def window_bytes(self) -> int:
        return sum(window.bytes for window in self.windows)

    @property
    def used(self) -> int:
        return self.window_bytes + self._cache.bytes + self.buffer_bytes

    def check_admission(self, window: Window) -> None:
        """Refuse a window unless one of its batches and one decoding buffer can be reserved."""
        needed = shares.least_bytes([*self.open_windows, window], self._machine)
        if self._make_room(needed, window):
            return
        buffer = shares.one_buffer([window], self._machine)
        if buffer < window.reserved:
            raise self.too_large(window, window.reserved)
        table = max((lane.table for lane in window.lanes), key=self._machine.buffer_bytes)
        part = max(table.parts, key=lambda part: part.geometry.chunk_bytes)
        raise BudgetError(
            f"a chunk of {part.layout} is {format_size(part.geometry.chunk_bytes)} decoded, so "
            f"reading it needs a budget of {_at_least(needed)}{self._against(window)}; {_REMEDY}, "
            "or store the data in smaller chunks"
        )

    def too_large(self, window: Window, cost: int) -> BudgetError:
        others = [other for other in self.open_windows if other is not window]
        needed = shares.least_bytes([*others, window], self._machine) + cost - window.reserved
        return BudgetError(
            f"one batch takes {format_size(cost)}, so it needs a budget of {_at_least(needed)}"
            f"{self._against(window)}; use a smaller batch_size, or {_REMEDY}"
        )

    def reserve(self, window: Window, cost: int) -> bool:
        """Raise a window's reservation for a slot that is larger than any before."""
        if cost <= window.reserved:
            return True
        fits = cost + window.lent <= window.grant
        needed = shares.least_bytes(self.open_windows, self._machine) + cost - window.reserved
        if cost > window.capacity // 2 or not (fits or self._make_room(needed, window)):
            return False
        window.reserved = cost
        if not fits or not window.planned or tuning.FEWEST_SLOTS * cost > window.grant:
            self.rebalance()
            self.settle()  # The slot needs the others' spares now, and no event may follow.
        return True

    def rebalance(self) -> None:
        windows = self.open_windows
        self.slow_storage &= bool(windows)
        self.limit = max(self.asked, shares.least_bytes(windows, self._machine))
        self.ceiling = max(self.ceiling, self.limit)
        result = shares.divide(self.limit, windows, self._machine, self.slow_storage)
        self.buffer_limit, self.cache_limit = result.buffers, result.cache
        self._pool = self.asked - result.resident_bytes
        self.one_buffer = shares.one_buffer(windows, self._machine)
        self.uneven = self.limit > self.asked
        self._cache.worth = {}
        for window, grant in result.grants.items():
            self.uneven |= bool(window.lent) and grant == window.floor
            for lane in window.lanes:
                lane.cache_full, lane.changed = False, True
                if window.planned:
                    worth = Worth.RESIDENT if lane.resident else Worth.REVISITED
                    self._cache.worth[lane.table.key] = worth
                self._ask_for_disk(lane)
            self._regrant(window, grant)

    def rewind(self, window: Window, number: int) -> None:
        """Drop the slots from `number` on, and have the client plan them again."""
        window.drop_from(number)
        window.expected = number
        self._emit(Rewind(window, number))

    def settle(self) -> None:
        """Give back what is held past a share, as far as running jobs allow."""
        goal = self.window_bytes - tuning.FREED_AT_ONCE
        self.unsettled = False
        for window in self.windows:
            limit = window.grant if window.keeps_spares else 0
            while window.spares and window.bytes > limit:
                self.unsettled = self.window_bytes < goal
                if self.unsettled:
                    return
                self._free_spare(window)
        excess = self._excess(0)
        before = self._cache.bytes
        self._evict(min(excess, tuning.FREED_AT_ONCE), Worth.RESIDENT)
        self.unsettled = excess > tuning.FREED_AT_ONCE and self._cache.bytes < before
        if self.ceiling > self.limit and self._excess(0) <= 0:
            self.ceiling = self.limit

    def place(self, window: Window, slot: Slot) -> bool:
        """Give a slot memory, if its window's share and the budget have room now."""
        while True:
            spare = window.find_spare(slot.size)
            growth = slot.cost if spare is None else slot.plan_bytes
            if window.bytes + growth <= window.grant:
                break
            if not window.spares or window.bytes - window.spare_bytes + slot.cost > window.grant:
                return False
            self._free_spare(window)
        if not self.unsettled:
            self._evict(self._excess(growth), Worth.RESIDENT)
        if self._excess(growth) > 0 and not (self.hung and slot.number == window.wanted):
            return False
        while not window.place(slot):
            if not window.spares:
                return False
            self._free_spare(window)
        if spare is None:
            self._emit(Allocate(window, slot.offset, slot.size))
        self._note_overdraft()
        return True

    def may_lend(self, window: Window, slot: Slot) -> bool:
        """Lent slots cannot be reclaimed, so they never take what a newcomer would need."""
        return (
            window.planned
            and slot.number <= window.wanted + tuning.ANNOUNCED_AHEAD
            and len(window.announced) <= window.hold + tuning.ANNOUNCED_AHEAD
            and window.floor + slot.size <= window.grant
            and 2 * (sum(other.lent for other in self.windows) + slot.size) <= self._pool
        )

    def may_buffer(self, window: Window, nbytes: int) -> bool:
        if not nbytes or (self.hung and not window.buffer_bytes):
            return True
        # A window whose reads hang must leave the others a buffer.
        shared = window.buffer_bytes and len(self.windows) > 1
        own_limit = self.buffer_limit - self.one_buffer if shared else self.buffer_limit
        return (
            self.buffer_bytes + nbytes <= self.buffer_limit
            and window.buffer_bytes + nbytes <= own_limit
            and self.used + nbytes <= self.ceiling
        )

    def take_buffer(self, nbytes: int) -> None:
        self.buffer_bytes += nbytes
        self._note_overdraft()

    def make_cache_room(self, lane: Lane, nbytes: int) -> bool:
        """Evict for a new entry.

        A shuffle over data that does not fit would push out each band just before its next use,
        so such a lane keeps what it has and only replaces what nobody will come back to.
        """
        scanning = lane.window.planned and not lane.resident

        def lacking() -> int:
            return max(self._cache.bytes + nbytes - self.cache_limit, self._excess(nbytes))

        if nbytes <= self.cache_limit:
            self._evict(lacking(), Worth.UNUSED if scanning else Worth.REVISITED)
        lane.cache_full = scanning and lacking() > 0
        return lacking() <= 0

    def _make_room(self, needed: int, window: Window) -> bool:
        """Whether reservations of `needed` bytes fit, if past reads by index give theirs up."""
        if needed <= self.asked:
            return True
        others = [each for each in self.open_windows if not each.planned and each is not window]
        if needed - sum(other.surplus for other in others) > self.asked:
            return False
        for other in others:
            other.reserved -= other.surplus
        return True

    def _ask_for_disk(self, lane: Lane) -> None:
        # Reads by index are never resident, but keep in the cache whatever fits there.
        window, table = lane.window, lane.table
        fits = lane.resident if window.planned else table.cached_bytes <= self.cache_limit
        fits &= not window.fills
        if not (fits or lane.wants_disk or window.idle) and disk.can_keep(table):
            lane.wants_disk = True
            self._emit(WantDisk(window, lane))

    def _note_overdraft(self) -> None:
        if self.hung:
            self.ceiling = max(self.ceiling, self.used)

    def _excess(self, growth: int) -> int:
        buffers = max(self.buffer_limit, self.buffer_bytes)
        return self.window_bytes + self._cache.bytes + buffers + growth - self.limit

    def _evict(self, nbytes: int, most: Worth) -> None:
        """Entries that are resident or being read go only while the cache is past its share."""
        cache = self._cache
        goal = cache.bytes - nbytes
        if cache.staying_bytes > goal and cache.staying_bytes:
            # Choosing victims looks at every entry, so choose enough to last a while.
            wanted = max(cache.staying_bytes - goal, cache.bytes // tuning.EVICTED_SHARE)
            gone = cache.evict(wanted, min(most, Worth.REVISITED), pinned_too=False)
            past_share = cache.staying_bytes - max(goal, self.cache_limit)
            if most == Worth.RESIDENT and past_share > 0:
                gone += cache.evict(past_share, most, pinned_too=True)
            for entry in gone:
                self._emit(Free(None, entry.offset, entry.size))

    def _regrant(self, window: Window, grant: int) -> None:
        size = shares.slot_bytes(window, grant, self._pool, self._machine)
        if (grant, size) != (window.grant, window.slot_bytes):
            samples = max(window.batch_samples, size / window.sample_bytes)
            values_share = max(PAGE, samples * window.sample_bytes) / window.slot_cost(samples)
            self._emit(Grant(window, int(grant * values_share), size))
        window.grant, window.slot_bytes = grant, size
        held = window.bytes - window.spare_bytes - sum(slot.cost for slot in window.draining)
        first_dropped = None
        for slot in reversed(window.slots.values()):
            if held <= grant:
                break
            held, first_dropped = held - slot.cost, slot.number
        if first_dropped is not None:
            self.rewind(window, first_dropped)

    def _free_spare(self, window: Window) -> None:
        self._emit(Free(window.memory, *window.free_spare()))

    def _against(self, window: Window) -> str:
        others = sum(other.floor for other in self.open_windows if other is not window)
        held = f", of which other loaders hold {format_size(others)}" if others else ""
        return f", but the budget is {format_size(self.asked)}{held}"


def _at_least(nbytes: int) -> str:
    # Buffers grow a little with the budget, so the bare minimum would be refused again.
    nbytes += nbytes // tuning.ADVICE_MARGIN
    return f"{format_size(nbytes)} ({nbytes} bytes)"
