"""Who has which bytes of a tier that keeps whole tables under keys: a GPU's memory, or a disk."""

from collections.abc import Hashable


class Tier:
    """It sees numbers only. The caller allocates what is taken here, and frees what is evicted."""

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
