"""Who has which bytes of one GPU: each loader's ring of slots, and tables that are kept whole.

It sees numbers only. The caller allocates what is taken here, and frees what is evicted.
"""

from collections.abc import Hashable, Mapping

from h5prefetch.errors import BudgetError
from h5prefetch.model.arrays import round_up
from h5prefetch.model.sizes import format_size
from h5prefetch.planner import tuning


class Tier:
    """Keys with sizes, of which those that nobody uses can be evicted."""

    def __init__(self) -> None:
        self.bytes = 0
        self._sizes: dict[Hashable, int] = {}
        """Least recently used first."""
        self._users: dict[Hashable, int] = {}
        """Of those in use, which are never evicted."""

    @property
    def busy_bytes(self) -> int:
        return sum(self._sizes[key] for key in self._users)

    def in_use(self, key: Hashable) -> bool:
        return key in self._users

    def use(self, key: Hashable, size: int) -> None:
        if key not in self._sizes:
            self._sizes[key] = size
            self.bytes += size
        self._users[key] = self._users.get(key, 0) + 1

    def leave(self, key: Hashable) -> None:
        """One user is done with a key, which stays until its room is needed."""
        self._users[key] -= 1
        if not self._users[key]:
            del self._users[key]
        self._sizes[key] = self._sizes.pop(key)

    def forget(self, key: Hashable) -> None:
        self._users.pop(key, None)
        self.bytes -= self._sizes.pop(key)

    def evict(self, most: int) -> list[Hashable]:
        """Drop unused keys until at most so many bytes are left, and return them."""
        evicted = []
        for key in [key for key in self._sizes if key not in self._users]:
            if self.bytes > most:
                self.forget(key)
                evicted.append(key)
        return evicted


class DeviceBudget:
    def __init__(self, limit: int, granule: int) -> None:
        self.limit, self.granule = limit, granule
        self.ring_bytes = 0
        self.tables = Tier()

    @property
    def cache_bytes(self) -> int:
        return self.tables.bytes

    @property
    def used(self) -> int:
        return self.ring_bytes + self.cache_bytes

    @property
    def room(self) -> int:
        """What is free, or can be made so."""
        return self.limit - self.ring_bytes - self.tables.busy_bytes

    def rounded(self, nbytes: int) -> int:
        return round_up(nbytes, self.granule)

    def admit(
        self, slot_bytes: int, depth: int, tables: Mapping[Hashable, int]
    ) -> tuple[list[int], list[Hashable]]:
        """Take a ring of up to `depth` slots, and those of `tables` that fit beside it.

        Returns the sizes of the ring's segments and the tables' keys. Call `evict` next.

        Raises:
            BudgetError: there is no room for one slot. Nothing has changed.
        """
        least = self.rounded(slot_bytes)
        if least > self.room:
            raise self._too_large(slot_bytes)
        headroom = 2 * self.rounded(2 * slot_bytes)
        kept = []
        for key in sorted(tables, key=tables.__getitem__):
            if self.tables.in_use(key) or self.rounded(tables[key]) + headroom <= self.room:
                self.tables.use(key, self.rounded(tables[key]))
                kept.append(key)
        # Half of what is left stays for the next loader.
        segments = self._segments(slot_bytes, depth, max(least, self.room // 2))
        self.ring_bytes += sum(segments)
        return segments, kept

    def give_segment(self, size: int) -> None:
        self.ring_bytes -= size

    def evict(self, everything: bool = False) -> list[Hashable]:
        """Drop unused tables until the limit holds, and return their keys."""
        return self.tables.evict(0 if everything else self.limit - self.ring_bytes)

    def _segments(self, slot_bytes: int, depth: int, room: int) -> list[int]:
        sizes = []
        while slot_bytes and depth > 0:
            whole = room // self.granule * self.granule
            slots = min(
                depth, max(1, tuning.DEVICE_SEGMENT_BYTES // slot_bytes), whole // slot_bytes
            )
            if not slots:
                break
            sizes.append(self.rounded(slots * slot_bytes))
            depth, room = depth - sizes[-1] // slot_bytes, room - sizes[-1]
        return sizes

    def _too_large(self, slot_bytes: int) -> BudgetError:
        held = self.limit - self.room
        others = f", of which {format_size(held)} is in use" if held else ""
        return BudgetError(
            f"one batch takes {format_size(self.rounded(slot_bytes))} of GPU memory, but the "
            f"device budget is {format_size(self.limit)}{others}; use a smaller batch_size, or "
            "raise the budget with H5PREFETCH_DEVICE_CACHE, --device-cache or [cache] device"
        )
