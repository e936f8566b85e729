"""The loops that copy, against loops over Python's unbounded integers."""

from collections.abc import Iterator
from itertools import accumulate, islice, product
from math import prod
from operator import mul
from random import Random
from typing import Any

import imagecodecs
import numpy as np
from buffers import damage, exact, int64s

MOST_COPIES = 20_000
"""With steps of zero, any count stays inside its buffers, and only takes long."""
Line = list[int]


def try_scatter(kernel: Any, chance: Random) -> str:
    item, rows = chance.choice([1, 2, 3, 4, 8, 16, 24]), chance.choice([0, 1, 3, 20])
    lengths, table, chunk_bytes, row_bytes = _geometry(chance, item)
    first = chance.randrange(prod(lengths))
    columns, bands = chance.randint(1, prod(lengths) - first), chance.randint(1, 3)
    starts = [chance.randrange(bands) * columns * chunk_bytes for _ in range(rows)]
    places = [row * row_bytes for row in chance.sample(range(rows), rows)]
    source, target = (
        chance.randbytes(bands * columns * chunk_bytes),
        bytes(max(rows, 1) * row_bytes),
    )
    numbers, sound = [item, first, columns, chunk_bytes], chance.random() < 0.4
    if not sound:
        match chance.randrange(5):
            case 0:
                source, target = chance.choice([(source[:-1], target), (source, target[:-1])])
            case 1:
                damage(chance, numbers, resize=False)
            case _:
                damage(chance, starts, places, lengths, table, table)
    try:
        right = _scatter(source, starts, target, places, lengths, table, *numbers)
    except TimeoutError:
        return "too long to try"
    out = exact(target)
    indices = map(int64s, (places, lengths, table))
    try:
        kernel.scatter(exact(source), int64s(starts), out, *indices, *numbers)
    except ValueError:
        assert not sound, "sound arguments were refused"
        return "refused"
    assert right is not None, "a copy that leaves its buffers was not refused"
    assert out.raw in right, "the copy differs"
    return "equal"


def _geometry(chance: Random, item: int) -> tuple[Line, Line, int, int]:
    """Some pieces along each axis, which lie side by side in a row."""
    axes: list[list[Line]] = []
    from_step = to_step = item
    for _ in range(chance.choice([0, 1, 1, 2, 2, 3, 4])):
        size, stride = chance.randint(1, 4), chance.choice([1, 1, 2])
        lines, filled = [], 0
        for _ in range(chance.randint(1, 2)):
            start = chance.choice([0, chance.randrange(size)])
            count = len(range(start, size, stride))
            lines.append([start * from_step, filled * to_step, count, stride * from_step, to_step])
            filled += count
        axes.insert(0, lines)
        from_step, to_step = from_step * size, to_step * filled
    table = [number for lines in axes for line in lines for number in line]
    return [len(lines) for lines in axes], table, from_step, to_step


class _Anything:
    def __contains__(self, _: object) -> bool:
        return True


def _scatter(
    source: bytes, starts: Line, target: bytes, places: Line, lengths: Line, table: Line, *rest: int
) -> list[bytes] | _Anything | None:
    """What the target may hold afterwards, or None if there is no such copy."""
    item, first, columns, chunk_bytes = rest
    lines = [table[at : at + 5] for at in range(0, len(table) - 4, 5)]
    if len(starts) != len(places) or sum(lengths) != len(lines) or min([item, *lengths]) < 1:
        return None
    out, written = bytearray(target), bytearray(len(target))
    copies, clash = 0, False
    for column in range(columns):
        number, piece = first + column, []
        for length, end in reversed(list(zip(lengths, accumulate(lengths), strict=True))):
            number, position = divmod(number, length)
            piece.append(lines[end - length + position])
        begin = (
            column * chunk_bytes + sum(line[0] for line in piece),
            sum(line[1] for line in piece),
        )
        for side, (offsets, buffer) in enumerate([(starts, source), (places, target)]):
            reach = item + sum((line[2] - 1) * line[3 + side] for line in piece)
            if any(not 0 <= begin[side] + at <= len(buffer) - reach for at in offsets):
                return None
        if any(line[2] < 1 or min(line[3:]) < 0 for line in piece):
            return None
        copies += 100 + len(starts) * prod(line[2] for line in piece)
        if copies > MOST_COPIES:
            raise TimeoutError
        for index in product(*(range(line[2]) for line in piece)) if starts else ():
            steps = list(zip(index, piece, strict=True))
            taken = begin[0] + sum(i * line[3] for i, line in steps)
            placed = begin[1] + sum(i * line[4] for i, line in steps)
            for start, place in zip(starts, places, strict=True):
                where = slice(placed + place, placed + place + item)
                clash |= any(written[where])
                out[where], written[where] = source[taken + start :][:item], b"\1" * item
    # Where pieces overlap, which of them wins is not promised.
    return _Anything() if clash else [bytes(out)]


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
    if chance.random() < 0.5:
        damage(chance, starts, places, sizes)
    runs, out = list(zip(starts, places, sizes, strict=False)), exact(right)
    sound = len(starts) == len(places) == len(sizes) and all(
        0 <= start <= start + size <= len(source) and 0 <= place <= len(right) - size
        for start, place, size in runs
    )
    try:
        kernel.copy(exact(source), int64s(starts), out, int64s(places), int64s(sizes))
    except ValueError:
        assert not sound, "sound arguments were refused"
        return "refused"
    assert sound, "a copy that leaves its buffers was not refused"
    for start, place, size in runs:
        right[place : place + size] = source[start : start + size]
    assert out.raw == right, "the copy differs"
    return "equal"


def try_list_runs(kernel: Any, chance: Random) -> str:
    rank, lines, counts = chance.randint(0, 4), [], []
    for _ in range(chance.randint(1, 4)):
        axes = [[chance.randint(0, 4), *chance.choices(range(-9, 99), k=2)] for _ in range(rank)]
        lines += [*chance.choices(range(1000), k=3), *(n for axis in axes for n in axis)]
        counts.append(prod(axis[0] for axis in axes))
    skip = chance.randrange(max(1, counts[0]))
    numbers, room = [rank, skip], chance.randint(0, sum(counts) - skip)
    if not (sound := chance.random() < 0.5):
        damage(chance, lines)
        damage(chance, numbers, resize=False)
        room += chance.randint(0, 3)
    out = exact(bytes(24 * room))
    try:
        kernel.list_runs(int64s(lines), *numbers, out)
    except (ValueError, OverflowError):
        assert not sound, "sound arguments were refused"
        return "refused"
    if not sound:
        return "stayed in its buffers"
    right = list(islice(_runs(lines, rank), skip, skip + room))
    found = np.frombuffer(out.raw, np.int64).reshape(3, room).T.tolist()
    assert found == right, "the runs differ"
    return "equal"


def _runs(lines: Line, rank: int) -> Iterator[Line]:
    for at in range(0, len(lines), 3 + 3 * rank):
        start, place, size, *axes = lines[at : at + 3 + 3 * rank]
        for index in product(*map(range, axes[::3])):
            taken, placed = (sum(map(mul, index, axes[side::3])) for side in (1, 2))
            yield [start + taken, size, place + placed]


CASES = [try_copy, try_list_runs, try_scatter, try_unshuffle, try_unshuffle_bits]
