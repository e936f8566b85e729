"""A keyed bijection that is computed in blocks, and so reaches any number of samples.

It is a Feistel network whose round functions are tables, on a domain just larger than the set.
Values that fall outside go round again. All randomness comes from SplitMix64, because NumPy's
generators do not promise the same stream in every release.
"""

import numpy as np

from h5prefetch.model.arrays import Array

_MASK = (1 << 64) - 1
_GOLDEN = 0x9E3779B97F4A7C15
_SORTED_UP_TO = 1 << 14
"""A Feistel network mixes small sets poorly. Sorting random keys is exact."""
_ROUND_PAIRS = 3
_BLOCK = 1 << 15


def key_of(*numbers: int) -> int:
    key = 0
    for number in numbers:
        key = int(hashes(key ^ (number & _MASK), 1)[0])
    return key


def hashes(key: int, count: int) -> Array:
    """The first `count` values of SplitMix64 from the state `key`."""
    return hashes_at(key, np.arange(count))


def hashes_at(key: int, places: Array) -> Array:
    """The values of that stream at these places."""
    values = (places + 1).astype(np.uint64) * np.uint64(_GOLDEN) + np.uint64(key)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        values ^= values >> np.uint64(shift)
        values *= np.uint64(factor)
    values ^= values >> np.uint64(31)
    return values


class Permutation:
    def __init__(self, length: int, key: int) -> None:
        self.length = length
        self._whole: Array | None = None
        if length <= _SORTED_UP_TO:
            self._whole = hashes(key, length).argsort(kind="stable")
            return
        self._bits = length.bit_length() // 2
        lows = 1 << self._bits
        self._highs = -(-length // lows)
        self._rounds = [
            (
                (hashes(key_of(key, pair, 0), lows) % np.uint64(self._highs)).astype(np.int64),
                (hashes(key_of(key, pair, 1), self._highs) % np.uint64(lows)).astype(np.int64),
            )
            for pair in range(_ROUND_PAIRS)
        ]

    def __call__(self, positions: Array) -> Array:
        if self._whole is not None:
            return self._whole[positions]
        values = np.empty(len(positions), np.int64)
        for start in range(0, len(positions), _BLOCK):
            values[start : start + _BLOCK] = self._encrypt(positions[start : start + _BLOCK])
        outside = np.flatnonzero(values >= self.length)
        while len(outside):
            values[outside] = again = self._encrypt(values[outside])
            outside = outside[again >= self.length]
        return values

    def _encrypt(self, values: Array) -> Array:
        high, low = values >> self._bits, values & ((1 << self._bits) - 1)
        unsigned, highs = high.view(np.uint64), np.uint64(self._highs)
        for by_low, by_high in self._rounds:
            high += by_low.take(low)
            # Modulo with no division: where the subtraction wraps, the minimum ignores it.
            np.minimum(unsigned, unsigned - highs, out=unsigned)
            low ^= by_high.take(high)
        high <<= self._bits
        high |= low
        return high
