"""The disk cache's reads and writes, and their checksums, against equals in Python."""

from itertools import accumulate, pairwise
from random import Random
from typing import Any

import numpy as np
from buffers import damage, exact, int64s
from fuzz_places import FROM_SLAB, ROWS

_WORD = (1 << 64) - 1
_PRIMES = [0x9E3779B185EBCA87, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9]
_PRIMES += [0x85EBCA77C2B2AE63, 0x27D4EB2F165667C5]
_FAR = 1 << 23
"""No write beyond this is tried."""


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


def _sums(data: bytes, step: int, seed: int) -> bytes:
    blocks = enumerate(range(0, len(data), step), seed)
    return np.array([_checksum(data[at : at + step], own) for own, at in blocks], "u8").tobytes()


def _strips(chance: Random) -> tuple[list[list[int]], bytes, bytes]:
    """Lines with no descriptor, their bytes, and a file that has them."""
    sizes = chance.choices(
        [0, 9, 100, 5000, 1 << 18, 600_001], [9, 9, 9, 9, 1, 1], k=chance.randint(1, 5)
    )
    data, gap = chance.randbytes(sum(sizes)), bytes(chance.choice([0, 0, 3]))
    lines, stored, marks = [], b"", b""
    for start, stop in pairwise(accumulate(sizes, initial=0)):
        step, seed = max(1, (stop - start) // chance.choice([1, 1, 3, 50])), chance.getrandbits(62)
        offset, mark = len(stored), len(data) + len(gap) * len(sizes) + len(marks)
        lines.append([offset, mark, seed, step, stop - start, start])
        stored += data[start:stop] + gap
        marks += _sums(data[start:stop], step, seed)
    return lines, data, stored + marks


def _for(file: Any, lines: list[list[int]]) -> Any:
    return int64s([number for line in lines for number in (file.fileno(), *line)])


def _row_form(size: int) -> list[int]:
    """Of a block with one axis, along which lie rows of that size."""
    return [1, 1, size, size, 0, _FAR, _FAR, 1, size, 0, 0, 0, 0]


def try_locate_blocks(kernel: Any, chance: Random) -> str:
    cuts, count = (
        sorted(chance.sample(range(1, 50), chance.choice([0, 0, 2]))),
        chance.randint(0, 5),
    )
    slices, seed = len(cuts) + 1, chance.getrandbits(62)
    where = [chance.randint(0, 99) for _ in range(3 * 4 * slices)]
    bands, numbers, places = (chance.choices(range(4), k=count) for _ in range(3))
    steps, sizes = (chance.choices(range(50, 99), k=chance.choice([1, count])) for _ in range(2))
    lists = [where, cuts, bands, numbers, places, steps, sizes]
    if not (sound := chance.random() < 0.6):
        damage(chance, *lists)
    try:
        lines, nbytes = kernel.locate_blocks(seed, *map(int64s, lists))
    except ValueError:
        assert not sound, "sound arguments were refused"
        return "refused"
    if not sound:
        return "stayed in its buffers"
    right = []
    for at, (band, number, place) in enumerate(zip(bands, numbers, places, strict=True)):
        edges = pairwise([0, *cuts, sizes[at % len(sizes)]])
        for strip, (start, stop) in enumerate(edges, band * slices):
            descriptor, offset, marks = where[3 * strip :][:3]
            step = stop - start if cuts else steps[at % len(steps)]
            right += descriptor, offset + number * step, marks + 8 * number
            right += seed + (strip << 28) + number, step, stop - start, place + start
    assert nbytes == (sum(right[5::7]) if all(right[::7]) else -1)
    assert nbytes < 0 or lines == int64s(right).raw, "the lines differ"
    return "equal"


def try_read_blocks(kernel: Any, chance: Random) -> str:
    lines, data, stored = _strips(chance)
    places, sizes, outputs = [line[5] for line in lines], [line[4] for line in lines], ()
    memory = out = exact(bytes(len(data)))
    if (harm := chance.choice(["", "", "file", "arguments"])) == "file":
        flipped = [line[0] + chance.randrange(line[4]) for line in lines if line[4]]
        flipped += [line[1] + chance.randrange(8) for line in lines if line[4]]
        if not flipped:
            return "nothing to read"
        at = chance.choice(flipped)
        stored = stored[:at] + bytes([stored[at] ^ 1 << chance.randrange(8)]) + stored[at + 1 :]
    if chance.random() < 0.5:  # Each line is a pass, and gives its bytes as one row.
        forms = [number for size in sizes for number in _row_form(max(1, size))]
        links = [
            number
            for at, size in enumerate(sizes)
            for number in (at, 0, 13 * at, 0, ROWS, at, at + 1, 0, 0, 0) * bool(size)
        ]
        if harm == "arguments":
            damage(chance, forms, links, places)
        outputs = ((*map(int64s, (forms, links, [0] * len(sizes), places)), out),)
        lines, memory = [[*line[:5], 0] for line in lines], exact(bytes(max(sizes)))
    if harm == "arguments":
        damage(chance, *lines, resize=False)
    if chance.random() < 0.3:
        kernel.set_depth(chance.choice([1, 5]))
    with open("blocks", "w+b", 0) as file:
        file.write(stored)
        try:
            kernel.read_blocks(_for(file, lines), memory, outputs)
        except OSError:
            assert harm, "sound blocks were refused"
            return "refused"
    assert harm != "file", "damage went unnoticed"
    assert harm or out.raw == data, "the bytes differ"
    return "stayed in its buffers" if harm else "equal"


def try_write_blocks(kernel: Any, chance: Random) -> str:
    lines, data, right = _strips(chance)
    if not (sound := chance.random() < 0.6):
        damage(chance, *lines, resize=False)
    if any(offset > _FAR for line in lines for offset in line[:2]):
        return "too large to try"
    with open("blocks", "w+b", 0) as file:
        try:
            kernel.write_blocks(_for(file, lines), exact(data))
        except OSError:
            assert not sound, "sound arguments were refused"
            return "refused"
        assert not sound or file.read().ljust(len(right), b"\0") == right, "the bytes differ"
    return "equal" if sound else "stayed in its buffers"


def try_write_slab(kernel: Any, chance: Random) -> str:
    rows, group_rows, start, width = (chance.randint(1, 30) for _ in range(4))
    numbers = [offset := chance.randint(0, 99), rows, group_rows, start + width + 2, start, width]
    data, firsts = chance.randbytes(rows * width), range(0, rows, group_rows)
    if not (sound := chance.random() < 0.6):
        damage(chance, numbers, resize=False)
    if any(abs(numbers[at]) > _FAR for at in (0, 3, 4)):
        return "too large to try"
    with open("slab", "w+b", 0) as file:
        try:
            kernel.write_slab(file.fileno(), *numbers, exact(data), sums := int64s(firsts))
        except OSError:
            assert not sound, "sound arguments were refused"
            return "refused"
        stored = file.read()
    for group, first in enumerate(firsts if sound else ()):
        part = data[first * width :][: group_rows * width]
        at = offset + first * numbers[3] + len(part) // width * start
        assert stored[at:][: len(part)] == part, "the bytes differ"
        assert sums.raw[8 * group :][:8] == _sums(part, len(part), at)
    return "equal" if sound else "stayed in its buffers"


def try_arrange(kernel: Any, chance: Random) -> str:
    """Rows of two tiles of pixels, with a column for each channel of each."""
    rows, channels, size = (
        chance.randint(1, 9),
        chance.randint(1, 5),
        chance.choice([1, 1, 1, 2, 4]),
    )
    height, tile = chance.choice([(1, 1), (1, 14), (5, 14), (40, 50), (2, 9000)])
    pixels, offset = height * tile, chance.randint(0, 99)
    right = chance.randbytes(rows * 2 * pixels * channels * size)
    values = np.frombuffer(right, f"u{size}").reshape(rows, height, 2, tile, channels)
    values = values.transpose(0, 2, 4, 1, 3).reshape(rows, 2 * channels, pixels)
    cuts = sorted({0, channels, 2 * channels, chance.randint(0, channels)})
    form = [4, 1, size, size, 0, rows, rows, 1, 0, 0, 0, 0, 0]
    axes = [(height, height, 1), (2 * tile, tile, channels), (channels, 1, 1)]
    for at, (length, extent, grid_step) in enumerate(axes):
        form += length, extent, grid_step, 0, length, at + 1, at, at + 1
    form += [number for length, *_ in axes for number in (0, length, 1, 0, 1)]
    stored, sums, links = bytes(offset), [], []
    for slab, (a, b) in enumerate(pairwise(cuts)):
        data = values[:, a:b].tobytes()
        sums += np.frombuffer(_sums(data, len(data), len(stored)), np.int64).tolist()
        stored += data
        width = (b - a) * (size == 1 and b - a <= 4 and chance.random() < 0.7)
        for column in range(a, b, width or 1):
            links += slab, (column - a) * pixels * size, 0, column, FROM_SLAB, 0, 0, 0, width, 0
    step, edges = len(right) // rows, [cut * pixels * size for cut in cuts]
    line = [offset, len(stored), 7, step, len(right), 0]
    if (harm := chance.choice(["", "", "file", "arguments"])) == "file":
        at = chance.randrange(offset, len(stored))
        stored = stored[:at] + bytes([stored[at] ^ 1]) + stored[at + 1 :]
    elif harm:
        damage(chance, line, edges, sums, form, links)
    if max(line[:2] + line[4:5], default=0) > _FAR:
        return "too large to try"
    with open("group", "w+b", 0) as file:
        file.write(stored)
        try:
            kernel.arrange(_for(file, [line]), *map(int64s, (edges, sums, form, links)))
        except OSError:
            assert harm, "sound arguments were refused"
            return "refused"
        file.seek(offset)
        assert harm != "file", "damage went unnoticed"
        assert harm or file.read() == right + _sums(right, step, 7), "the bytes differ"
    return "stayed in its buffers" if harm else "equal"


CASES = [try_arrange, try_locate_blocks, try_read_blocks, try_write_blocks, try_write_slab]
