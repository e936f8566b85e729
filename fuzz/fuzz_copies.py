"""The loops that copy, against loops over Python's unbounded integers."""

from random import Random
from typing import Any

import imagecodecs
import numpy as np
from buffers import damage, exact, int64s

_WORD = (1 << 64) - 1
_PRIMES = [0x9E3779B185EBCA87, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9]
_PRIMES += [0x85EBCA77C2B2AE63, 0x27D4EB2F165667C5]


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


def try_checksums(kernel: Any, chance: Random) -> str:
    data, count = chance.randbytes(chance.choice([200, 9000])), chance.randint(0, 4)
    sizes, seeds = (
        chance.choices(range(len(data)), k=count),
        chance.choices(range(1 << 40), k=count),
    )
    places = [chance.randint(0, len(data) - size) for size in sizes]
    if not (sound := chance.random() < 0.6):
        damage(chance, places, sizes, seeds)
    sums = int64s(seeds)
    try:
        kernel.checksums(exact(data), int64s(places), int64s(sizes), sums)
    except ValueError:
        assert not sound, "sound arguments were refused"
        return "refused"
    runs = zip(places, sizes, seeds, strict=True)
    right = [_checksum(data[at : at + size], seed & _WORD) for at, size, seed in runs]
    assert np.frombuffer(sums.raw, np.uint64).tolist() == right, "the checksums differ"
    return "equal"


def _checksum(data: bytes, seed: int) -> int:
    if len(data) < 4096:
        return _xxh64(data, seed)
    words = np.frombuffer(data, "<u8", len(data) // 64 * 8).reshape(-1, 8)
    firsts = np.array([_mixed(seed, lane + 1) for lane in range(8)], np.uint64)
    keys = firsts + np.arange(1, len(words) + 1, dtype=np.uint64)[:, None] * np.uint64(_PRIMES[0])
    low, high = (words ^ keys).view("<u4").reshape(-1, 8, 2).astype(np.uint64).transpose(2, 0, 1)
    folded = np.array([keys[-1], words.sum(axis=0), (low * high).sum(axis=0)]).tobytes()
    return _xxh64(data[words.nbytes :], _xxh64(folded, seed + len(data)))


def _turned(value: int, bits: int) -> int:
    return ((value & _WORD) << bits | (value & _WORD) >> 64 - bits) & _WORD


def _mixed(total: int, word: int) -> int:
    return _turned(total + word * _PRIMES[1], 31) * _PRIMES[0] & _WORD


def _xxh64(data: bytes, seed: int) -> int:
    p1, p2, p3, p4, p5 = _PRIMES
    words = np.frombuffer(data, "<u8", len(data) // 8).tolist()
    total, striped = seed + p5, len(words) // 4 * 4
    if striped:
        lanes = [seed + p1 + p2, seed + p2, seed, seed - p1]
        for at, word in enumerate(words[:striped]):
            lanes[at % 4] = _mixed(lanes[at % 4], word)
        total = sum(map(_turned, lanes, (1, 7, 12, 18)))
        for lane in lanes:
            total = (total ^ _mixed(0, lane)) * p1 + p4
    total, rest = total + len(data), data[8 * len(words) :]
    for word in words[striped:]:
        total = _turned(total ^ _mixed(0, word), 27) * p1 + p4
    if len(rest) >= 4:
        total, rest = (
            _turned(total ^ int.from_bytes(rest[:4], "little") * p1, 23) * p2 + p3,
            rest[4:],
        )
    for byte in rest:
        total = _turned(total ^ byte * p5, 11) * p1
    for shift, factor in ((33, p2), (29, p3), (32, 1)):
        total = (total ^ (total & _WORD) >> shift) * factor
    return total & _WORD


CASES = [try_checksums, try_copy, try_unshuffle, try_unshuffle_bits]
