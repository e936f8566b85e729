"""The ZFP filter, whose parameters hold the header that its chunks leave out."""

import functools
import math
import struct
from typing import Any

import imagecodecs
import numpy as np

from h5prefetch.chunks.codec import Codec, fitted

_MAGIC = b"zfp\x05"
_TYPES = ("i4", "i8", "f4", "f8")
_LONG_MODE = 0xFFF
_LONG_HEADER_BITS = 148
_MOST_FIXED_BITS = 2048
_BLOCK_HEADER_BITS = 32


def zfp(parameters: tuple[int, ...]) -> Codec | None:
    """Expert settings, the default and the highest rates have a long header."""
    if len(parameters) not in (4, 6):
        return None
    header = struct.pack(f"<{len(parameters) - 1}I", *parameters[1:])
    bits = int.from_bytes(header[4:12], "little")
    dtype, rank, mode = np.dtype(_TYPES[bits & 3]), (bits >> 2 & 3) + 1, bits >> 52
    width = 48 // rank
    shape = tuple((bits >> 4 + width * axis) % (1 << width) + 1 for axis in reversed(range(rank)))
    if header[:4] != _MAGIC or (mode == _LONG_MODE) != (len(parameters) == 6):
        return None
    block_bits = max(_MOST_FIXED_BITS, _BLOCK_HEADER_BITS + 4**rank * (8 * dtype.itemsize + 1))
    blocks = math.prod(-(-length // 4) for length in shape)
    least_bits = blocks * (mode + 1 if mode < _MOST_FIXED_BITS else 1)
    if mode == _LONG_MODE:
        padded_bits = parameters[4] % (1 << 15) + 1
        least_bits, block_bits = blocks * padded_bits, max(block_bits, padded_bits)
        header = header[: _LONG_HEADER_BITS // 8 + 1]
    return functools.partial(
        _decode, header, shape, dtype, least_bits // 8, blocks * block_bits // 8
    )


def _decode(
    header: bytes,
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    least: int,
    most: int,
    data: memoryview,
    out: Any,
) -> Any:
    out = fitted(out, math.prod(shape) * dtype.itemsize)
    if len(data) < least:
        raise ValueError("its zfp stream is cut short")
    # The library never looks for the end of its input, so it gets all that it could ask for.
    stream = np.zeros(len(header) + max(most, len(data)) + 16, np.uint8)
    stream.data[: len(header)] = header
    if 8 * len(header) < _LONG_HEADER_BITS:
        stream[len(header) :][: len(data)] = data
    else:  # The header ends in the middle of a byte.
        stream[len(header) - 1] &= 0xF
        stream[len(header) :][: len(data)] = np.asarray(data) >> 4
        stream[len(header) - 1 :][: len(data)] |= np.asarray(data) << 4
    imagecodecs.zfp_decode(stream, out=np.asarray(out).view(dtype).reshape(shape))
    return out
