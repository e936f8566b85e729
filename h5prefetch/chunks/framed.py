"""The LZ4 and bitshuffle filters, which compress a chunk in blocks.

A header gives the decoded size of the chunk and of a block. Each block follows its stored size.
"""

import functools
import itertools
import struct
from typing import Any

import imagecodecs
import numpy as np

from h5prefetch.chunks.codec import Codec, UnusualError, fitted
from h5prefetch.native import kernel

_HEADER, _SIZE = struct.Struct(">QI"), struct.Struct(">I")
_UNCOMPRESSED, _LZ4, _ZSTD = 0, 2, 3
_GROUP = 8
"""Bitshuffle takes elements in groups of so many, and stores any others as they are."""


def lz4(data: memoryview, out: Any) -> Any:
    total, block = _header(data)
    out = fitted(out, total)
    _edges(data, total, block)  # The library trusts the framing.
    return imagecodecs.lz4h5_decode(data, out=out)


def bitshuffle(parameters: tuple[int, ...]) -> Codec | None:
    _, _, size, count, compression, *_ = (*parameters, 0, 0, 0, 0, 0)
    if not 0 < size < 1 << 24 or count % _GROUP or count * size >= 1 << 31:
        return None
    if compression == _UNCOMPRESSED:
        return functools.partial(_unshuffle, size, count or _usual_count(size))
    decompress = {_LZ4: _lz4_blocks, _ZSTD: _zstd_blocks}.get(compression)
    return decompress and functools.partial(_decompress_and_unshuffle, decompress, size)


def _usual_count(size: int) -> int:
    """The elements of a block where a file says 0. The format fixes this choice."""
    return max(128, 8192 // size // _GROUP * _GROUP)


def _header(data: memoryview) -> tuple[int, int]:
    if len(data) < _HEADER.size:
        raise ValueError("its header is cut short")
    return _HEADER.unpack_from(data)


def _edges(data: memoryview, total: int, block: int) -> list[int]:
    """Where each block's size is stored, and then where the last block ends."""
    edges, size_at = [position := _HEADER.size], _SIZE.unpack_from
    try:
        for _ in range(0, total, block):
            edges.append(position := position + 4 + size_at(data, position)[0])
    except (struct.error, ValueError):
        position = len(data) + 1
    if position > len(data):
        raise ValueError("its blocks do not match its size")
    return edges


def _decompress_and_unshuffle(decompress: Any, size: int, data: memoryview, out: Any) -> Any:
    total, block = _header(data)
    block = block or _usual_count(size) * size
    if block % (_GROUP * size):
        raise UnusualError
    planes, whole = np.empty(len(fitted(out, total)), np.uint8), total - total % (_GROUP * size)
    edges = _edges(data, whole, block)
    rest = data[edges[-1] :][: total - whole]
    if (decompress(data, edges, block, planes[:whole]) if whole else 0) + len(rest) != total:
        raise ValueError("its blocks do not match its size")
    if rest:
        planes[whole:] = rest
    return _unshuffle(size, min(block, whole) // size, planes.data, out)


def _lz4_blocks(data: memoryview, edges: list[int], block: int, out: Any) -> int:
    # The LZ4 filter's decoder takes all blocks in one call. But to it, a block that is stored in
    # its own length is not compressed, and here it is.
    sizes = [end - start - 4 for start, end in itertools.pairwise(edges)]
    if block not in sizes and sizes[-1] != len(out) % block:
        if _header(data) != (len(out), block):
            data = memoryview(_HEADER.pack(len(out), block) + data[_HEADER.size : edges[-1]])
        return len(imagecodecs.lz4h5_decode(data, out=out))
    return sum(
        len(imagecodecs.lz4_decode(data[start + 4 :][:size], out=out[at : at + block]))
        for at, start, size in zip(range(0, len(out), block), edges, sizes, strict=False)
    )


def _zstd_blocks(data: memoryview, edges: list[int], block: int, out: Any) -> int:
    """Each block is a frame, and frames that lie end to end decode in one call."""
    frames = b"".join([data[start + 4 : end] for start, end in itertools.pairwise(edges)])
    return len(imagecodecs.zstd_decode(frames, out=out))


def _unshuffle(size: int, count: int, data: memoryview, out: Any) -> Any:
    """`count` is a block's elements."""
    if len(data) % size:
        raise ValueError("it does not hold whole elements")
    out, whole = fitted(out, len(data)), len(data) - len(data) % (_GROUP * size)
    if whole:
        kernel.loops.unshuffle_bits(data[:whole], out[:whole], min(count, whole // size), size)
    out[whole:] = data[whole:]
    return out
