"""`walk_heaps`, against a walk over Python's unbounded integers."""

import struct
from random import Random
from typing import Any

import numpy as np
from buffers import damage, exact, int64s

ENDED, LARGEST = 1 << 62, 1 << 56


def try_walk_heaps(kernel: Any, chance: Random) -> str:
    data, lines, indexes = bytearray(), [], []
    for _ in range(chance.randint(0, 4)):
        heap, wanted = _heap(chance), sorted(chance.sample(range(12), chance.randint(0, 5)))
        first, offset = len(indexes), chance.randrange(1 << 40)
        lines += [len(data), len(heap), offset, first, first + len(wanted), len(wanted)]
        data += heap
        indexes += wanted
    starts, sizes = [-1] * len(indexes), [0] * len(indexes)
    sound = chance.random() < 0.6
    if not sound:
        damage(chance, lines, lines, indexes, starts, sizes)
    arguments = [int64s(each) for each in (lines, indexes, starts, sizes)]
    try:
        kernel.walk_heaps(exact(data), *arguments)
    except ValueError:
        assert not sound, "sound arguments were refused"
        return "refused"
    if not sound:
        return "stayed inside"
    for at in range(0, len(lines), 6):
        lines[at : at + 6] = _walk(data, lines[at : at + 6], indexes, starts, sizes)
    found = [np.frombuffer(each.raw, np.int64).tolist() for each in arguments]
    assert found == [lines, indexes, starts, sizes], "the walk differs"
    return "equal"


def _heap(chance: Random) -> bytes:
    heap = b""
    for _ in range(chance.randint(0, 10)):
        size = chance.randrange(40)
        declared = chance.choice([*[size] * 12, LARGEST, (1 << 64) - 1, chance.getrandbits(9)])
        heap += struct.pack("<H6xQ", chance.randrange(12), declared)
        heap += chance.randbytes(size + 7 & ~7)
    return heap[: chance.choice([None, chance.randint(0, len(heap))])]


def _walk(
    data: bytearray, line: list[int], indexes: list[int], starts: list[int], sizes: list[int]
) -> list[int]:
    place, length, offset, first, stop, left = line
    at = 0
    while left and at + 16 <= length:
        index, size = struct.unpack_from("<H6xQ", data, place + at)
        if not index or size > LARGEST:
            return [place, length, ENDED, first, stop, left]
        for n in range(first, stop):
            if indexes[n] == index and starts[n] < 0:
                starts[n], sizes[n], left = offset + at + 16, size, left - 1
        at += 16 + -(-size // 8) * 8
    return [place, length, offset + at, first, stop, left]


CASES = [try_walk_heaps]
