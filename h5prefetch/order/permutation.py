"""A keyed bijection that is computed in blocks, and so reaches any number of samples.

It is a Feistel network whose round functions are tables, on a domain just larger than the set.
Values that fall outside go round again. All randomness comes from SplitMix64, because NumPy's
generators do not promise the same stream in every release.
"""

import numpy as np

from h5prefetch.model.arrays import Array
from h5prefetch.native import kernel

_MASK = (1 << 64) - 1
_GOLDEN = 0x9E3779B97F4A7C15
_SORTED_UP_TO = 1 << 14
"""A Feistel network mixes small sets poorly. Sorting random keys is exact."""
_ROUND_PAIRS = 3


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
        highs = -(-length // lows)
        self._tables = np.empty((_ROUND_PAIRS, lows + highs), np.uint32)
        for pair, table in enumerate(self._tables):
            table[:lows] = hashes(key_of(key, pair, 0), lows) % np.uint64(highs)
            table[lows:] = hashes(key_of(key, pair, 1), highs) % np.uint64(lows)

    def __call__(self, positions: Array) -> Array:
        if self._whole is not None:
            return self._whole[positions]
        values = positions.astype(np.int64)
        kernel.loops.permute(values, self._tables, self.length, self._bits)
        return values
