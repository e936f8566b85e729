"""The loops that copy, against loops over Python's unbounded integers."""

from random import Random
from typing import Any

import imagecodecs
import numpy as np
from buffers import damage, exact, int64s


def try_unshuffle(kernel: Any, chance: Random) -> str:
    item = chance.choice([1, 2, 3, 4, 8, 16, 24])
    numbers = [item * chance.randint(1, 200), item]
    planes = chance.randbytes(numbers[0] * chance.randint(0, 3))
    size = len(planes)
    if chance.random() < 0.4:
        damage(chance, numbers, resize=False)
    elif chance.random() < 0.2:
        size = max(0, size + chance.choice([-numbers[0], -1, 1]))
    (chunk_bytes, item), out = numbers, exact(bytes(size))
    sound = (
        size == len(planes) and min(numbers) > 0 and chunk_bytes % item == size % chunk_bytes == 0
    )
    try:
        kernel.unshuffle(exact(planes), out, chunk_bytes, item)
    except ValueError:
        assert not sound, "sound arguments were refused"
        return "refused"
    assert sound, "buffers that hold no whole chunks were not refused"
    if planes:
        right = np.frombuffer(planes, np.uint8).reshape(-1, item, chunk_bytes // item)
        assert out.raw == right.swapaxes(1, 2).tobytes(), "the values differ"
    return "equal"


def try_unshuffle_bits(kernel: Any, chance: Random) -> str:
    item, groups = chance.choice([1, 2, 3, 4, 8, 16, 24]), chance.randint(1, 200)
    numbers = [8 * chance.randint(1, groups), item]
    planes = chance.randbytes(8 * groups * item - (chance.random() < 0.1))
    size = len(planes) + chance.choice([-8, 1, *[0] * 10])
    if chance.random() < 0.4:
        damage(chance, numbers, resize=False)
    (count, item), out = numbers, exact(bytes(max(size, 0)))
    fits = min(numbers) > 0 and count * item <= size == len(planes)
    sound = fits and count % 8 == size % (8 * item) == 0
    try:
        kernel.unshuffle_bits(exact(planes), out, count, item)
    except ValueError:
        assert not sound, "sound arguments were refused"
        return "refused"
    assert sound, "buffers that hold no whole groups were not refused"
    right = imagecodecs.bitshuffle_decode(planes, itemsize=item, blocksize=count)
    assert out.raw == right, "the values differ"
    return "equal"


def try_copy(kernel: Any, chance: Random) -> str:
    source, right = chance.randbytes(chance.randint(0, 200)), bytearray(200)
    sizes = [chance.randint(0, len(source)) for _ in range(chance.randint(0, 8))]
    starts = [chance.randint(0, len(source) - size) for size in sizes]
    places = [chance.randint(0, len(right) - size) for size in sizes]
    if chance.random() < 0.3:
        sizes = [min(sizes, default=0)]
    if chance.random() < 0.5:
        damage(chance, starts, places, sizes)
    given, sizes = int64s(sizes), sizes * len(starts) if len(sizes) == 1 else sizes
    runs, out = list(zip(starts, places, sizes, strict=False)), exact(right)
    sound = len(starts) == len(places) == len(sizes) and all(
        0 <= start <= start + size <= len(source) and 0 <= place <= len(right) - size
        for start, place, size in runs
    )
    try:
        kernel.copy(exact(source), int64s(starts), out, int64s(places), given)
    except ValueError:
        assert not sound, "sound arguments were refused"
        return "refused"
    assert sound, "a copy that leaves its buffers was not refused"
    for start, place, size in runs:
        right[place : place + size] = source[start : start + size]
    assert out.raw == right, "the copy differs"
    return "equal"


CASES = [try_copy, try_unshuffle, try_unshuffle_bits]
