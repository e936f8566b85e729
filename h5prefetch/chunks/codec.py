"""What every filter's decoder keeps to, and the decoders that take a few lines."""

import bz2
import functools
from collections.abc import Callable
from typing import Any

import imagecodecs
import numpy as np

from h5prefetch.native import kernel

CHECKSUM_BYTES = 4

Codec = Callable[..., Any]
"""`codec(data, out=buffer)` gives the part of `buffer` that it filled.

It runs in the daemon, on bytes that may be damaged. So it checks whatever its library trusts.
"""

FAULTS = (RuntimeError, ValueError, OverflowError)
"""What a codec raises for bad data."""


class UnusualError(Exception):
    """The chunk may well be sound, but only HDF5 can tell."""


def fitted(out: Any, length: int) -> Any:
    if length > len(out):
        raise ValueError(f"it decodes to {length} bytes, where at most {len(out)} fit")
    return out[:length]


def copy(data: memoryview, out: Any) -> Any:
    out = fitted(out, len(data))
    np.asarray(out)[:] = data
    return out


def shuffle(parameters: tuple[int, ...]) -> Codec | None:
    sound = len(parameters) == 1 and parameters[0] > 0
    return functools.partial(_unshuffle_one, parameters[0]) if sound else None


def _unshuffle_one(size: int, data: memoryview, out: Any) -> Any:
    source, target = np.asarray(data), np.asarray(fitted(out, len(data)))
    whole = len(data) - len(data) % size
    if whole:
        kernel.loops.unshuffle(source[:whole], target[:whole], whole, size)
    target[whole:] = source[whole:]
    return target


def verified(data: memoryview) -> memoryview:
    body, stored = data[:-CHECKSUM_BYTES], bytes(data[-CHECKSUM_BYTES:])
    if body:
        right = imagecodecs.h5checksum_fletcher32(body).to_bytes(CHECKSUM_BYTES, "little")
        # Before 1.6.3, HDF5 swapped the bytes of each half. It still accepts that.
        if stored == right or stored == bytes((right[1], right[0], right[3], right[2])):
            return body
    raise ValueError("its fletcher32 checksum is wrong")


def szip(parameters: tuple[int, ...]) -> Codec | None:
    if len(parameters) != 4:
        return None
    # libaec divides by these, and allocates by them, unchecked.
    _, block, bits, scanline = parameters
    sound = block in range(2, 33, 2) and 0 < scanline <= 4096 and (0 < bits <= 32 or bits == 64)
    return functools.partial(_unszip, parameters) if sound else None


def _unszip(parameters: tuple[int, ...], data: memoryview, out: Any) -> Any:
    if len(data) <= 4:
        raise ValueError("its szip header is cut short")
    out = fitted(out, int.from_bytes(data[:4], "little"))
    # Given the header, imagecodecs reports that length even when the data ends early.
    return imagecodecs.szip_decode(data[4:], *parameters, out=out)


def bzip2(data: memoryview, out: Any) -> Any:
    """imagecodecs would not say whether the stream ended, and so whether its checksum held."""
    stream = bz2.BZ2Decompressor()
    try:
        values = stream.decompress(data, len(out) + 1)
    except OSError as error:
        raise ValueError(f"bzip2 refuses it: {error}") from None
    if not stream.eof:
        raise ValueError("its bzip2 stream does not end with the chunk")
    return copy(memoryview(values), out)
