"""The shuffle's Feistel network, against one over Python's unbounded integers."""

from random import Random
from typing import Any

import numpy as np
from buffers import damage, exact, int64s


def try_permute(kernel: Any, chance: Random) -> str:
    numbers = [chance.randint(1, 5000), chance.randint(0, 7)]
    length, bits = numbers
    lows, highs = 1 << bits, -(-length >> bits)
    tables = [
        entry
        for _ in range(chance.randint(0, 3))
        for entry in chance.choices(range(highs), k=lows) + chance.choices(range(lows), k=highs)
    ]
    positions = chance.choices(range(length), k=chance.choice([0, 1, 20, 600]))
    if not (sound := chance.random() < 0.6):
        damage(chance, numbers, positions, tables, resize=False)
    values, packed = int64s(positions), np.array([n % (1 << 32) for n in tables], np.uint32)
    try:
        kernel.permute(values, exact(packed.tobytes()), *numbers)
    except ValueError:
        assert not sound, "sound arguments were refused"
        return "refused"
    found = np.frombuffer(values.raw, np.int64).tolist()
    assert all(0 <= value < numbers[0] for value in found), "a value is outside the set"
    assert len(set(found)) == len(set(positions)), "it is no bijection"
    if not sound:
        return "damaged"
    assert found == [_permuted(each, tables, length, bits) for each in positions], "they differ"
    return "equal"


def _permuted(value: int, tables: list[int], length: int, bits: int) -> int:
    lows, highs = 1 << bits, -(-length >> bits)
    high, low = divmod(value, lows)
    while True:
        for first in range(0, len(tables), lows + highs):
            high = (high + tables[first + low]) % highs
            low ^= tables[first + lows + high]
        if high * lows + low < length:
            return high * lows + low


CASES = [try_permute]
