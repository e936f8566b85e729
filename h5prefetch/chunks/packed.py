"""The filters that pack numbers into fewer bits, and may round them.

Scale-offset stores each value as its distance from the least. ZFP's parameters hold the header that
its chunks leave out.
"""

import functools
import math
import struct
from typing import Any

import imagecodecs
import numpy as np

from h5prefetch.chunks.codec import Codec, UnusualError, fitted
from h5prefetch.model.arrays import Array

_HEADER = struct.Struct("<IB8s8x")
"""The bits of a distance, and the size and bytes of the least value."""
_DECIMALS, _INTEGERS = 0, 2
_EXACT_DECIMALS = 10
"""Up to here a power of ten is exact as a float, whichever library works it out."""
_MOST_BITS = 57
"""So many lie within eight bytes, wherever they start."""

_ZFP_MAGIC = b"zfp\x05"
_ZFP_TYPES = ("i4", "i8", "f4", "f8")
_LONG_MODE = 0xFFF
_LONG_HEADER_BITS = 148
_MOST_FIXED_BITS = 2048
_BLOCK_HEADER_BITS = 32


def scale_offset(parameters: tuple[int, ...]) -> Codec | None:
    if len(parameters) < 10:
        return None
    kind, factor, count, is_float, size, _, big_endian, has_fill = parameters[:8]
    if is_float:
        known = kind == _DECIMALS and size in (4, 8) and factor <= _EXACT_DECIMALS
    else:
        known = kind == _INTEGERS and size in (1, 2, 4, 8) and factor < 8 * size
    if not known or big_endian:
        return None
    dtype = np.dtype(f"<{'f' if is_float else 'u'}{size}")
    fill = np.frombuffer(struct.pack("<2I", *parameters[8:10]), dtype)[0] if has_fill else None
    return functools.partial(_add_least, dtype, count, factor, fill)


def _add_least(
    dtype: np.dtype[Any], count: int, decimals: int, fill: Any, data: memoryview, out: Any
) -> Any:
    out = fitted(out, count * dtype.itemsize)
    if len(data) < _HEADER.size:
        raise ValueError("its scale-offset header is cut short")
    bits, size, least = _HEADER.unpack_from(data)
    full = bits == 8 * dtype.itemsize
    if size != len(least) or not (full or bits <= min(_MOST_BITS, 8 * dtype.itemsize)):
        raise UnusualError
    packed, values = np.asarray(data[_HEADER.size :]), np.asarray(out).view(dtype)
    if 8 * len(packed) < count * bits:
        raise ValueError("it holds fewer values than a chunk has")
    if full:
        values.view(np.uint8)[:] = packed[: len(out)]
        return out
    distances = _unpack(packed, count, bits, np.dtype(f"u{dtype.itemsize}"))
    values[:] = distances
    if dtype.kind == "f":
        values /= dtype.type(10**decimals)
    values += np.frombuffer(least, dtype)[0]
    if fill is not None:
        values[distances == (1 << bits) - 1] = fill
    return out


def _unpack(packed: Array, count: int, bits: int, dtype: np.dtype[Any]) -> Array:
    """Numbers of so many bits each, the highest first. Every eighth starts on a byte."""
    groups = -(-count // 8)
    padded = np.zeros(groups * bits + 8, np.uint8)
    padded[: min(len(packed), len(padded))] = packed[: len(padded)]
    firsts, skipped = np.divmod(np.arange(8) * bits, 8)
    word = np.dtype(">u4" if bits <= 25 else ">u8")
    words: Array = np.ndarray((bits + 1, groups), word, padded, 0, (1, bits))
    lanes = words[firsts].astype(word.newbyteorder("="))
    lanes >>= (8 * word.itemsize - bits - skipped).astype(lanes.dtype)[:, None]
    lanes &= (1 << bits) - 1
    return lanes.T.astype(dtype, order="C").reshape(-1)[:count]


def zfp(parameters: tuple[int, ...]) -> Codec | None:
    """Expert settings, the default and the highest rates have a long header."""
    if len(parameters) not in (4, 6):
        return None
    header = struct.pack(f"<{len(parameters) - 1}I", *parameters[1:])
    bits = int.from_bytes(header[4:12], "little")
    dtype, rank, mode = np.dtype(_ZFP_TYPES[bits & 3]), (bits >> 2 & 3) + 1, bits >> 52
    width = 48 // rank
    shape = tuple((bits >> 4 + width * axis) % (1 << width) + 1 for axis in reversed(range(rank)))
    if header[:4] != _ZFP_MAGIC or (mode == _LONG_MODE) != (len(parameters) == 6):
        return None
    block_bits = max(_MOST_FIXED_BITS, _BLOCK_HEADER_BITS + 4**rank * (8 * dtype.itemsize + 1))
    blocks = math.prod(-(-length // 4) for length in shape)
    least_bits = blocks * (mode + 1 if mode < _MOST_FIXED_BITS else 1)
    if mode == _LONG_MODE:
        padded_bits = parameters[4] % (1 << 15) + 1
        least_bits, block_bits = blocks * padded_bits, max(block_bits, padded_bits)
        header = header[: _LONG_HEADER_BITS // 8 + 1]
    return functools.partial(
        _decode_zfp, header, shape, dtype, least_bits // 8, blocks * block_bits // 8
    )


def _decode_zfp(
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
