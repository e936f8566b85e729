"""Arguments that lie alone in an allocation of their exact size, and ways to damage them."""

import ctypes
import weakref
from collections.abc import Sequence
from random import Random
from typing import Any

import numpy as np

_LIBC = ctypes.CDLL(None)
_LIBC.malloc.argtypes, _LIBC.malloc.restype = [ctypes.c_size_t], ctypes.c_void_p
_LIBC.free.argtypes = [ctypes.c_void_p]
_EXTREMES = [-(1 << 63), -(1 << 62), -1, 0, 1, 1 << 31, 1 << 32, 1 << 61, 1 << 62, (1 << 63) - 1]


def exact(data: bytes | bytearray) -> Any:
    """Python's own buffers have a header before them or a zero after, which would hide a slip."""
    address = _LIBC.malloc(len(data))
    buffer = (ctypes.c_char * len(data)).from_address(address)
    buffer.raw = bytes(data)
    weakref.finalize(buffer, _LIBC.free, address)
    return buffer


def int64s(numbers: Sequence[int]) -> Any:
    return exact(np.array(numbers, np.int64).tobytes())


def spoiled(chance: Random, number: int) -> int:
    near = number + chance.choice([-8, -1, 1, 8, 100])
    return chance.choice([near if abs(near) < 1 << 63 else 0, chance.choice(_EXTREMES)])


def damage(chance: Random, *lists: list[int], resize: bool = True) -> None:
    """Change a few numbers of these lists, or their lengths."""
    for numbers in chance.choices(lists, k=chance.choice([1, 1, 2, 4])):
        if resize and chance.random() < 0.2:
            numbers[:] = chance.choice([numbers[:-1], [*numbers, 1], []])
        elif numbers:
            at = chance.randrange(len(numbers))
            numbers[at] = spoiled(chance, numbers[at])
