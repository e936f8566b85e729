"""Free ranges of an address space."""

import mmap
from bisect import bisect_left

PAGE = mmap.PAGESIZE


class Extents:
    """Hands out the lowest range that fits, and joins neighbours when they come back."""

    def __init__(self, size: int) -> None:
        self._starts = [0]
        self._stops = [size]

    @property
    def end(self) -> int:
        """Where the last free range starts."""
        return self._starts[-1]

    def take(self, size: int) -> int | None:
        for index, start in enumerate(self._starts):
            if self._stops[index] - start > size:
                self._starts[index] += size
                return start
            if self._stops[index] - start == size:
                del self._starts[index], self._stops[index]
                return start
        return None

    def give(self, start: int, size: int) -> None:
        stop = start + size
        index = bisect_left(self._starts, start)
        if index < len(self._starts) and self._starts[index] == stop:
            del self._starts[index]
            stop = self._stops.pop(index)
        if index and self._stops[index - 1] == start:
            self._stops[index - 1] = stop
        else:
            self._starts.insert(index, start)
            self._stops.insert(index, stop)
