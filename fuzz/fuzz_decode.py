"""`decode`, on a file of the chunks of a `Scene`, against the same indexing as `place`."""

import os
import zlib
from random import Random
from typing import Any

import numpy as np
from buffers import damage, exact, int64s
from fuzz_places import BAND, BOXES, ROWS, Scene

COLUMNS, NBYTES, OFFSET, SIZE, AT, STAGED, STATUS, INDIRECT = 12, 2, 7, 8, 9, 10, 11, 4


def inflate(data: Any, out: Any) -> Any:
    values = zlib.decompress(data)
    out[: len(values)] = values
    return values


class Hooks:
    def __init__(self, scene: Scene, records: Any, file: bytes, stored: Any, decoded: Any) -> None:
        self.scene, self.file, self.stored, self.decoded = scene, file, stored, decoded
        self.records = np.frombuffer(records, np.int64).reshape(-1, COLUMNS)

    def read(self, first: int, stop: int) -> None:
        for record in self.records[first:stop].tolist():
            raw, size = record[STAGED] < 0, record[SIZE]
            memory, at = (self.decoded, record[AT]) if raw else (self.stored, record[STAGED])
            if not record[STATUS]:
                memory[at : at + size] = self.file[record[OFFSET] :][:size]

    def refused(self, position: int, error: BaseException) -> None:
        assert isinstance(error, zlib.error | ValueError)

    def supply(self, first: int, stop: int) -> None:
        for chunk, record in zip(self.scene.chunks[first:stop], self.records[first:], strict=False):
            if record[STATUS]:
                self.decoded[record[AT] : record[AT] + record[NBYTES]] = chunk.tobytes()


def try_decode(kernel: Any, chance: Random) -> str:
    scene = Scene(kernel, chance, chance.choice([ROWS, BOXES, BAND]))
    nbytes, file, records = scene.chunks[0].nbytes, b"", []
    for chunk in scene.chunks:
        shuffled, coded, data = (
            chance.choice([0, chunk.itemsize]),
            chance.random() < 0.7,
            chunk.tobytes(),
        )
        if shuffled:
            data = np.frombuffer(data, "u1").reshape(-1, shuffled).T.tobytes()
        if coded:
            data = zlib.compress(data)[: chance.choice([None, None, None, -3])]
        status = chance.choice([0, 0, 0, INDIRECT])
        records += 0, 1 << 20, nbytes, 999 + 2 * nbytes, coded - 1, coded, shuffled
        records += len(file), len(data), 0, 0, status
        file += data + bytes(chance.choice([0, 0, 9]))
    passes, flushes = chance.choice([1, 2, 50]), []
    sizes = [passes * (2 * nbytes + 99), passes * nbytes]
    if spoiled := chance.random() < 0.3:
        damage(chance, records, resize=False)
        sizes[chance.randrange(2)] //= chance.choice([1, 1, 2, 1000])
    stored, decoded = (
        memoryview(exact(bytes(size))).cast("B") if size else memoryview(bytearray())
        for size in sizes
    )
    scene.links[-1][-1] = 1

    def call(forms: Any, links: Any, *rest: Any) -> None:
        lines = int64s(records)
        with open("chunks", "w+b", 0) as opened:
            opened.write(file)
            held = [opened.fileno(), len(file), os.fstat(opened.fileno()).st_ctime_ns, 0]
            files = int64s(chance.choice([held, held, []]))
            output = forms, links, *rest, None, lambda: flushes.append(1)
            hooks = Hooks(scene, lines, file, stored, decoded)
            arguments = files, stored, decoded, False, passes * nbytes, [inflate]
            kernel.decode(lines, *arguments, chance.randrange(3), (output,), hooks)

    if not spoiled:
        outcome = scene.attempt(chance, call)
        assert outcome != "equal" or flushes == [1]
        return outcome
    lists = scene.form, [n for link in scene.links for n in link], scene.positions, scene.places
    try:
        call(*map(int64s, lists), exact(scene.right))
    except (ValueError, IndexError):
        return "refused"
    return "stayed in its buffers"


def try_set_decoders(kernel: Any, chance: Random) -> str:
    """A turn that is not given back would hang the next pass."""
    kernel.set_decoders(chance.choice([-1, 0, 1, 1, 2]))
    return try_decode(kernel, chance)


CASES = [try_decode, try_set_decoders]
