"""`open` and `read`, against the calls of `os`, on files in the scratch folder."""

import contextlib
import os
from itertools import accumulate, islice, pairwise
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
from buffers import damage, exact, int64s, spoiled
from fuzz_places import cast, random_cast, random_values

NAMES = [b"one", b"two", b"caf\xe9", b"missing", b"", b"one/below", b"long" * 2000]
Line = list[int]


def try_open(kernel: Any, chance: Random) -> str:
    for name in NAMES[:3]:
        Path(os.fsdecode(name)).touch()
    paths = b"".join(name + b"\0" for name in chance.choices(NAMES, k=chance.randint(0, 6)))
    size, sound = 8 * paths.count(0), chance.random() < 0.5
    if not sound:
        paths, size = paths[: chance.randint(0, len(paths))], chance.randint(0, size + 20)
    before, out = len(os.listdir("/proc/self/fd")), exact(b"\x55" * size)
    kernel.open(exact(paths), out)
    whole = paths.split(b"\0")[:-1]
    for at, descriptor in enumerate(np.frombuffer(out.raw, np.int64, size // 8).tolist()):
        if at < len(whole) and os.path.exists(whole[at]):
            assert os.path.samestat(os.fstat(descriptor), os.stat(whole[at]))
            assert os.get_blocking(descriptor)
            assert not os.get_inheritable(descriptor)
            os.close(descriptor)
        else:
            assert descriptor == -1
    assert len(os.listdir("/proc/self/fd")) == before, "a descriptor was left open"
    return "equal" if sound else "equal though cut"


def _try_casting(kernel: Any, chance: Random) -> str:
    (code, stored, wanted), length = random_cast(kernel, chance), chance.choice([99, 99, 300_000])
    values, starts = random_values(chance, length, stored), chance.choices(range(50), k=4)
    counts = [chance.choice([0, 5, length - 50]) for _ in starts]
    right = cast(values, wanted)
    right = [right[start:][:count].tobytes() for start, count in zip(starts, counts, strict=True)]
    lists = [[n * stored.itemsize for n in each] for each in (starts, counts)]
    lists.append([0, *accumulate(map(len, right[:-1]))])
    if not (sound := chance.random() < 0.6):
        damage(chance, *lists)
    with open("numbers", "w+b", 0) as file:
        file.write(values.tobytes())
        out = exact(bytes(sum(map(len, right))))
        done = kernel.read(*map(int64s, ([file.fileno(), -1, 0, 4], *lists)), out, code)
    assert not sound or (done and out.raw == b"".join(right)), "the numbers differ"
    return "equal" if sound else "stayed in its buffers"


def try_read(kernel: Any, chance: Random) -> str:
    if chance.random() < 0.2:
        return _try_casting(kernel, chance)
    with contextlib.ExitStack() as stack:
        files, (offsets, sizes, places) = [], ([], [], [])
        end, scale = 0, chance.choice([1, 1, 30, 400])
        for name in NAMES[: chance.randint(0, 3)]:
            file, size = stack.enter_context(open(name, "w+b", 0)), chance.randint(1, 500 * scale)
            file.write(chance.randbytes(size))
            reads, offset = chance.choice([chance.randint(0, 6), 40]), 0
            stamp = chance.choice([[size, os.fstat(file.fileno()).st_ctime_ns], [-1, 0]])
            files.append([file.fileno(), *stamp, reads])
            for _ in range(reads):
                # Those that follow each other, or lie close, are joined.
                near = min(size, offset + chance.randint(0, 5 * scale))
                offset = chance.choice([offset, *[near] * 10, chance.randint(0, size)])
                offsets.append(offset)
                sizes.append(chance.randint(0, min(size - offset, chance.choice([60, 8 * scale]))))
                places.append(end + chance.choice([0, 0, 5]))
                offset, end = offset + sizes[-1], places[-1] + sizes[-1]
        sound = chance.random() < 0.4
        if not sound and files and chance.random() < 0.3:
            line, at = chance.choice(files), chance.randrange(4)
            line[at] = spoiled(chance, line[at]) if at else -1  # Never another's descriptor.
        elif not sound:
            damage(chance, offsets, sizes, places)
            end = chance.choice([end, end, max(0, end - 1)])
        right, out = _read(files, offsets, sizes, places, end), exact(bytes(end))
        lines = [number for line in files for number in line]
        done = kernel.read(*map(int64s, (lines, offsets, sizes, places)), out)
    assert right is not None or not sound
    assert done == (right is not None), f"it said {done}"
    assert not done or _overlap(places, sizes) or out.raw == right, "the bytes differ"
    return "equal" if done else "refused"


def try_set_depth(kernel: Any, chance: Random) -> str:
    """The read after it starts with helper threads."""
    kernel.set_depth(chance.choice([-1, 0, 1, 2, 5, 1000]))
    return try_read(kernel, chance)


def _overlap(places: Line, sizes: Line) -> bool:
    """Which of two such runs wins is not promised."""
    runs = sorted(run for run in zip(places, sizes, strict=True) if run[1])
    return any(place + size > following for (place, size), (following, _) in pairwise(runs))


def _read(files: list[Line], offsets: Line, sizes: Line, places: Line, end: int) -> bytes | None:
    counts = [line[3] for line in files]
    if min(counts, default=0) < 0 or not sum(counts) == len(offsets) == len(sizes) == len(places):
        return None
    out, reads = bytearray(end), zip(offsets, sizes, places, strict=True)
    try:
        for descriptor, *stamp, count in files:
            for offset, size, place in islice(reads, count):
                if not 0 <= place <= place + size <= end:
                    return None
                if len(data := os.pread(descriptor, size, offset) if size else b"") < size:
                    return None
                out[place : place + size] = data
            if stamp[0] != -1:
                now = os.fstat(descriptor)
                if stamp != [now.st_size, now.st_ctime_ns]:
                    return None
    except OSError:
        return None
    return bytes(out)


CASES = [try_open, try_read, try_set_depth]
