"""HDF5's scale-offset filter: each value is stored as its distance from the least, in few bits."""

import functools
import struct
from typing import Any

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
    return functools.partial(_decode, dtype, count, factor, fill)


def _decode(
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
