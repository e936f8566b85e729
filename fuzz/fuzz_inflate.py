"""`inflate` against zlib. It may give up on any stream, but what it finishes must be zlib's."""

import zlib
from random import Random
from typing import Any

import numpy as np
from buffers import exact

STRATEGIES = [zlib.Z_DEFAULT_STRATEGY, zlib.Z_FILTERED, zlib.Z_HUFFMAN_ONLY, zlib.Z_FIXED]


def try_inflate(kernel: Any, chance: Random) -> str:
    values = [_noisy(chance) for _ in range(2)]
    sound = [(_deflated(chance, data), len(data)) for data in values for _ in range(2)]
    share = chance.choice([0, 0.3, 1])
    cases = [
        _damaged(chance, *case) if chance.random() < share else case
        for case in chance.choices(sound, k=chance.choice([0, 3, 4, 5, 8, 13, 40, 100]))
    ]
    outs = [exact(bytes(size)) for _, size in cases]
    done = kernel.inflate([exact(stream) for stream, _ in cases], outs, chance.random() < 0.5)
    for (stream, _), out, finished in zip(cases, outs, done, strict=True):
        if finished:
            assert out.raw == zlib.decompress(stream), "the values differ"
    return "all equal" if done and all(done) else "some equal" if any(done) else "all given up"


def _noisy(chance: Random) -> bytes:
    """Literals of short and long codes, and matches of every length and distance."""
    size, rng = int(2 ** chance.uniform(7.5, 16)), np.random.default_rng(chance.getrandbits(32))
    data = bytearray(rng.geometric(chance.choice([0.003, 0.03, 0.15]), size).astype(np.uint8))
    for _ in range(min(size // chance.choice([30, 400]), 200)):
        at = chance.randrange(1, size)
        distance = min(at, int(2 ** chance.uniform(0, 15)))
        length = min(size - at, int(2 ** chance.uniform(1.6, chance.choice([4, 8.2]))))
        data[at : at + length] = (data[at - distance : at][:length] * length)[:length]
    return bytes(data)


def _deflated(chance: Random, data: bytes) -> bytes:
    level, window, memory = chance.randint(0, 9), chance.randint(9, 15), chance.randint(1, 9)
    packer = zlib.compressobj(level, zlib.DEFLATED, window, memory, chance.choice(STRATEGIES))
    cut, flush = chance.randrange(len(data)), chance.choice([zlib.Z_NO_FLUSH, zlib.Z_SYNC_FLUSH])
    head = packer.compress(data[:cut]) + packer.flush(flush)
    return head + packer.compress(data[cut:]) + packer.flush()


def _damaged(chance: Random, sound: bytes, size: int) -> tuple[bytes, int]:
    stream = bytearray(sound)
    # The first bytes hold the Huffman codes, where one bit changes most.
    at = chance.randrange(chance.choice([min(80, len(stream)), len(stream)]))
    match chance.randrange(6):
        case 0:
            del stream[-int(2 ** chance.uniform(0, 9)) :]
        case 1:
            size = max(0, size + chance.choice([-300, -21, -17, -8, -1, 1, 300]))
        case 2:
            stream[at : at + chance.randrange(20)] = chance.randbytes(chance.randrange(20))
        case 3:
            stream[at:] = bytes([chance.choice([0, 255, 0x55])]) * (len(stream) - at)
        case _:
            stream[at] ^= 1 << chance.randrange(8)
    return bytes(stream), size


CASES = [try_inflate]
