"""The Blosc and Blosc2 filters.

Blosc2 stores a chunk as a frame: a msgpack header, and then one buffer of the library's. A chunk
of several axes is cut into blocks, which are padded and laid end to end.
"""

import math
import struct
from typing import Any

import imagecodecs
import msgspec
import numpy as np

from h5prefetch.chunks.codec import UnusualError, fitted

_HEADER_BYTES = 16
_MAGIC = b"\x9e\xa8b2frame\0\xd2"
_FRAME = struct.Struct(">11si15xq1xq")
"""The magic, the header's length, and the decoded and stored sizes of all its buffers."""
_LAYERS = slice(87, None)
_BUFFER = struct.Struct("<2xBxi4xi6s9xB")
"""Its flags, its decoded and stored sizes, its filters, and more flags."""
_ZEROS = bytes(7) + b"\x81"
"""What the frame's list of offsets has for a buffer of zeros, which is not stored."""
_OWN_FILTERS = frozenset({0, 1, 2, 3, 4, 35})
_PLUGIN_CODECS = 5
"""Codecs from this one on, and other filters, make the library look for code to load."""
_MOST_PADDING = 16


def blosc(data: memoryview, out: Any) -> Any:
    # The library trusts the header, and would read past the end of a short chunk.
    if not _HEADER_BYTES <= int.from_bytes(data[12:16], "little") <= len(data):
        raise ValueError("its blosc header does not match its size")
    out = fitted(out, int.from_bytes(data[4:8], "little"))
    return imagecodecs.blosc_decode(data, numthreads=1, out=out)


def blosc2(data: memoryview, out: Any) -> Any:
    buffer, nbytes, layers = _open_frame(data)
    if not layers:
        return _decode(buffer, fitted(out, nbytes))
    shape, block = _shapes(layers["b2nd"])
    counts = [-(-length // step) for length, step in zip(shape, block, strict=True)]
    size, odd = divmod(nbytes, math.prod(counts) * math.prod(block))
    if odd or not size or nbytes > _MOST_PADDING * len(out):
        raise UnusualError
    out = fitted(out, math.prod(shape) * size)
    if not buffer or (block[1:] == shape[1:] and nbytes == len(out)):
        return _decode(buffer, out)
    blocks = np.empty(nbytes, np.uint8)
    if len(_decode(buffer, blocks)) != nbytes:
        raise ValueError("its blosc2 header does not match its size")
    _join(blocks.reshape(*counts, *block, size), np.asarray(out).reshape(*shape, size))
    return out


def _decode(buffer: memoryview, out: Any) -> Any:
    if buffer:
        return imagecodecs.blosc2_decode(buffer, numthreads=1, out=out)
    np.asarray(out).fill(0)
    return out


def _open_frame(data: memoryview) -> tuple[memoryview, int, dict[str, bytes]]:
    """The frame's one buffer, its decoded size, and its layers. Zeros have no buffer."""
    try:
        magic, start, total, stored = _FRAME.unpack_from(data)
        flags, nbytes, length, stages, more = _BUFFER.unpack_from(data, start)
    except struct.error:
        raise ValueError("its blosc2 frame is cut short") from None
    if magic != _MAGIC or not 0 < start <= len(data) - stored:
        raise ValueError("its blosc2 header does not match its size")
    layers = _layers(data[:start][_LAYERS])
    if not stored and total > 0 and data[start + _BUFFER.size :][: len(_ZEROS)] == _ZEROS:
        return data[:0], total, layers
    # The last flags are for dictionaries, and for buffers that stand for a repeated value.
    usual = flags >> 5 < _PLUGIN_CODECS and _OWN_FILTERS.issuperset(stages) and not more
    if not usual or (nbytes, length) != (total, stored) or min(nbytes, length - _BUFFER.size) < 1:
        raise UnusualError
    return data[start : start + length], nbytes, layers


def _layers(data: memoryview) -> dict[str, bytes]:
    """A layer may change the order of the values, so one that is not known is left to HDF5."""
    try:
        _, names, contents = msgspec.msgpack.decode(
            data, type=tuple[int, dict[str, int], list[bytes]]
        )
        layers = dict(zip(names, contents, strict=True))
    except (msgspec.DecodeError, ValueError):
        raise UnusualError from None
    if layers.keys() - {"b2nd"}:
        raise UnusualError
    return layers


def _shapes(layer: bytes) -> tuple[list[int], list[int]]:
    """Of the chunk, and of its blocks."""
    try:
        _, _, shape, chunk, block, _, _ = msgspec.msgpack.decode(
            layer, type=tuple[int, int, list[int], list[int], list[int], int, str]
        )
    except (msgspec.DecodeError, ValueError):
        raise UnusualError from None
    if shape != chunk or len(block) != len(shape) or min(shape + block, default=0) < 1:
        raise UnusualError
    return shape, block


def _join(blocks: Any, out: Any) -> None:
    """`blocks` has the axes of their grid and then their own. Both end with an element's bytes."""
    rank = out.ndim - 1
    for place in np.ndindex(blocks.shape[:rank]):
        block = blocks[place]
        target = out[
            tuple(slice(i * n, i * n + n) for i, n in zip(place, block.shape, strict=False))
        ]
        target[...] = block[tuple(map(slice, target.shape))]
