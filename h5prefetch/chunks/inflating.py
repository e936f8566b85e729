"""Inflates several chunks at once with the kernel, where that measures faster than libdeflate.

Which is faster depends on the data and on the processor, so each kind of chunk has a race that
never ends: the loser still gets a turn now and then.
"""

import time
from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

from h5prefetch.native import kernel

_LIBRARY, _MANY_MATCHES, _FEW_MATCHES = _WAYS = range(3)
_OPENING_TURNS = 2 * len(_WAYS)
_TURNS_BETWEEN_TRIALS = 32


class Inflater:
    """Threads share it with no lock, since a lost update only costs a little speed."""

    def __init__(self) -> None:
        self._turns = count()
        self._costs = [float("inf")] * len(_WAYS)
        """Seconds for each stored byte."""

    def run(
        self, streams: Sequence[Any], outs: Sequence[Any], library: Callable[[int], None]
    ) -> None:
        """`library` is called with the index of each stream that the kernel has not inflated."""
        way, began = self.choose(), time.perf_counter()
        inflate = self.compiled(way)
        done = inflate(streams, outs) if inflate else [False] * len(streams)
        for index in range(len(streams)):
            if not done[index]:
                library(index)
        self.record(way, (time.perf_counter() - began) / sum(map(len, streams)))

    def choose(self) -> int:
        turn = next(self._turns)
        if turn < _OPENING_TURNS or not turn % _TURNS_BETWEEN_TRIALS:
            return turn % len(_WAYS)
        return min(_WAYS, key=self._costs.__getitem__)

    def compiled(self, way: int) -> Callable[[Sequence[Any], Sequence[Any]], list[bool]] | None:
        """What takes streams and their buffers, and says which it has inflated."""
        if way == _LIBRARY or kernel.loops is None:
            return None
        inflate, few_matches = kernel.loops.inflate, way == _FEW_MATCHES
        return lambda streams, outs: inflate(streams, outs, few_matches)

    def record(self, way: int, cost: float) -> None:
        # Page faults and neighbours only ever add time, so a rise is believed slowly.
        self._costs[way] = min(cost, 0.9 * self._costs[way] + 0.1 * cost)
