"""Chooses between libdeflate and the two ways in which `native/_inflate.c` inflates.

Which is faster depends on the data and on the processor, so each kind of chunk has a race that
never ends: the loser still gets a turn now and then.
"""

from itertools import count

_LIBRARY, _MANY_MATCHES, _FEW_MATCHES = _WAYS = range(3)
_OPENING_TURNS = 2 * len(_WAYS)
_TURNS_BETWEEN_TRIALS = 32


class Inflater:
    """Threads share it with no lock, since a lost update only costs a little speed."""

    def __init__(self) -> None:
        self._turns = count()
        self._costs = [float("inf")] * len(_WAYS)
        """The time for each stored byte."""

    def choose(self) -> int:
        turn = next(self._turns)
        if turn < _OPENING_TURNS or not turn % _TURNS_BETWEEN_TRIALS:
            return turn % len(_WAYS)
        return min(_WAYS, key=self._costs.__getitem__)

    def record(self, way: int, cost: float) -> None:
        # Page faults and neighbours only ever add time, so a rise is believed slowly.
        self._costs[way] = min(cost, 0.9 * self._costs[way] + 0.1 * cost)
