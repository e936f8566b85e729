"""`pack` and `claim`, against sorting and searching lists of the same pieces."""

from random import Random
from typing import Any

import numpy as np
from buffers import damage, exact, int64s


def try_pack(kernel: Any, chance: Random) -> str:
    count, bits = chance.choice([1, 2, 50, 999]), chance.choice([0, 3, 12, 13, 30, 61])
    width, sound = chance.choice([8, 8, 16, 32]), chance.random() < 0.6
    low = chance.randrange(1 << 40)
    units = [low + chance.getrandbits(bits) for _ in range(count)]
    positions, places = [chance.randbytes(width) for _ in units], chance.sample(range(999), count)
    sizes = [chance.choice([2, 4, 8]) if width == 8 else width, chance.choice([2, 4, 8])]
    if not sound:
        damage(chance, units, places)
        if chance.random() < 0.3:
            damage(chance, sizes, resize=False)
    try:
        plan = kernel.pack(int64s(units), exact(b"".join(positions)), int64s(places), 7, *sizes)
    except ValueError:
        assert not sound, "sound arguments were refused"
        return "refused"
    if not sound:
        return "stayed in its buffers"
    order, heads = sorted(range(count), key=units.__getitem__), sorted(set(units))
    edges = [*np.searchsorted(sorted(units), heads), count]
    right = [np.array([0, 7, len(heads), count, *sizes, *heads]), np.array(edges, "u4")]
    right += [positions[i][: sizes[0]] for i in order]
    right.append(np.array([places[i] for i in order], f"u{sizes[1]}"))
    assert plan == b"".join(map(bytes, right)), "they differ"
    return "equal"


def try_claim(kernel: Any, chance: Random) -> str:
    width, sound, slots, plans = chance.choice([8, 8, 16, 32]), chance.random() < 0.6, [], []
    for _ in range(chance.randint(0, 5)):
        units = sorted(chance.choices(range(40), k=chance.choice([0, 1, 5, 99])))
        size = chance.choice([2, 4, 8]) if width == 8 else width
        place_size, base, step = chance.choice([2, 4, 8]), *chance.choices(range(99), k=2)
        positions = [chance.randbytes(size) for _ in units]
        places = chance.choices(range(999), k=len(units))
        slots.append(list(zip(units, positions, [base + n * step for n in places], strict=True)))
        heads = sorted(set(units))
        header = [base, step, len(heads), len(units), size, place_size]
        edges = [*map(units.index, heads), len(units)]
        if not sound and chance.random() < 0.4:
            damage(chance, header, heads, edges)
        sections = np.array(header + heads, np.int64), np.array(edges, np.int64).astype("u4")
        plan = b"".join(
            [*map(bytes, sections), *positions, bytes(np.array(places, f"u{place_size}"))]
        )
        plans.append(bytearray(plan if units else b""))
    heads = sorted(chance.choices(range(40), k=chance.choice([0, 2, 30])))
    firsts, numbers = chance.choices(range(-1, 4), k=len(heads)), [width]
    if not sound and chance.random() < 0.4:
        damage(chance, heads, firsts)
        damage(chance, numbers, resize=False)
    ends = exact(b"\x55" * 8 * len(heads))
    try:
        data = kernel.claim(tuple(plans), int64s(heads), int64s(firsts), ends, *numbers)
    except ValueError:
        assert not sound, "sound arguments were refused"
        return "refused"
    if not sound:
        return "stayed in its buffers"
    right, counts = [], []
    for head, first in zip(heads, firsts, strict=True):
        right += [piece for slot in slots[max(0, first) :] for piece in slot if piece[0] == head]
        counts.append(len(right))
    places = bytes(np.array([place for _, _, place in right], np.int64))
    assert data == places + b"".join(at.ljust(width, b"\0") for _, at, _ in right), "they differ"
    assert np.frombuffer(ends.raw, np.int64).tolist() == counts, "the ends differ"
    return "equal"


CASES = [try_pack, try_claim]
