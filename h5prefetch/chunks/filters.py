"""Undoes HDF5's filters without h5py, and with the GIL released.

imagecodecs loads an extension when one of its functions is first named, so a pipeline costs only
the codecs that it uses.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import imagecodecs
import numpy as np
from numpy.typing import NDArray

from h5prefetch.chunks.inflating import Inflater
from h5prefetch.model.layout import Filter
from h5prefetch.native import kernel

DEFLATE, SHUFFLE, FLETCHER32, SZIP = 1, 2, 3, 4
LZF, BLOSC, LZ4, ZSTD = 32000, 32001, 32004, 32015

Bytes = NDArray[np.uint8]
Codec = Callable[..., Any]
"""`codec(data, out=buffer)` gives the part of `buffer` that it filled."""

FAULTS = (RuntimeError, ValueError, OverflowError)
"""What decoding raises for bad data."""

_CHECKSUM_BYTES = 4
_BLOSC_HEADER_BYTES = 16


class Pipeline(NamedTuple):
    """How to decode the chunks that share a filter mask."""

    decode: Codec | None
    """Undoes everything but `shuffled`. None when that leaves nothing to do."""
    shuffled: int
    """The element size of a shuffle that is undone last, for many chunks at once; else 0."""
    limit: int
    """The most bytes that a stored chunk can take."""
    inflater: Inflater | None
    """A faster way for several chunks, if all that `decode` does is inflate."""


def is_direct(stage: Filter) -> bool:
    """Whether this module can undo the filter."""
    if stage.id == SHUFFLE:
        return len(stage.parameters) == 1 and stage.parameters[0] > 0
    if stage.id == SZIP:
        return len(stage.parameters) == 4 and _is_sound_szip(*stage.parameters[1:])
    return stage.id in (DEFLATE, FLETCHER32, LZF, BLOSC, LZ4, ZSTD)


@functools.lru_cache(maxsize=256)
def pipeline(filters: tuple[Filter, ...], mask: int, nbytes: int) -> Pipeline:
    """The decoder for chunks of `nbytes` that skipped the filters whose bits are set in `mask`."""
    stages = [
        stage
        for i, stage in enumerate(filters)
        if not mask >> i & 1 and (stage.id, stage.parameters) != (SHUFFLE, (1,))
    ]
    shuffled = 0
    if stages and stages[0].id == SHUFFLE and nbytes % stages[0].parameters[0] == 0:
        shuffled = stages.pop(0).parameters[0]
    decode, limit = None, nbytes
    for stage in stages:
        decode = _before(stage, limit, decode)
        if stage.id == FLETCHER32:
            limit += _CHECKSUM_BYTES
        elif stage.id != SHUFFLE:
            # Compression can grow data, though never by this much.
            limit += nbytes + 1024
    inflates = [stage.id for stage in stages] == [DEFLATE]
    return Pipeline(decode, shuffled, limit, Inflater() if inflates else None)


def unshuffle(planes: Bytes, out: Bytes, size: int) -> None:
    """Interleave the byte planes of each chunk. Both arrays hold chunks along their last axis."""
    if kernel.loops:
        kernel.loops.unshuffle(planes, out, planes.shape[-1], size)
        return
    source = planes.reshape(*planes.shape[:-1], size, -1)
    target = out.reshape(*out.shape[:-1], -1, size)
    if size > 16 or out.size < 512 * size:
        target[...] = source.swapaxes(-1, -2)
    else:
        # Several times faster than one transposed copy, whose inner loop is `size` long.
        for byte in range(size):
            target[..., byte] = source[..., byte, :]


def _before(stage: Filter, limit: int, rest: Codec | None) -> Codec:
    """Undo `stage`, which gives at most `limit` bytes, and then the `rest`."""
    if stage.id == FLETCHER32:
        then = rest or _copy
        return lambda data, out: then(_verified(data), out=out)
    codec = _codec(stage)
    if rest is None:
        return codec
    return lambda data, out: rest(memoryview(codec(data, out=np.empty(limit, np.uint8))), out=out)


def _codec(stage: Filter) -> Codec:
    if stage.id == SHUFFLE:
        return functools.partial(_unshuffle_one, stage.parameters[0])
    if stage.id == SZIP:
        return functools.partial(_szip, stage.parameters)
    if stage.id == BLOSC:
        return _blosc
    if stage.id == LZ4:
        return _lz4
    name = {DEFLATE: "deflate_decode", LZF: "lzf_decode", ZSTD: "zstd_decode"}[stage.id]
    codec: Codec = getattr(imagecodecs, name)
    return codec


def _fitted(out: Any, length: int) -> Any:
    if length > len(out):
        raise ValueError(f"it decodes to {length} bytes, where at most {len(out)} fit")
    return out[:length]


def _copy(data: memoryview, out: Any) -> Any:
    out = _fitted(out, len(data))
    np.asarray(out)[:] = data
    return out


def _unshuffle_one(size: int, data: memoryview, out: Any) -> Any:
    source, target = np.asarray(data), np.asarray(_fitted(out, len(data)))
    whole = len(data) - len(data) % size
    if whole:
        unshuffle(source[:whole], target[:whole], size)
    target[whole:] = source[whole:]
    return target


def _verified(data: memoryview) -> memoryview:
    body, stored = data[:-_CHECKSUM_BYTES], bytes(data[-_CHECKSUM_BYTES:])
    if body:
        right = imagecodecs.h5checksum_fletcher32(body).to_bytes(_CHECKSUM_BYTES, "little")
        # Before 1.6.3, HDF5 swapped the bytes of each half. It still accepts that.
        if stored == right or stored == bytes((right[1], right[0], right[3], right[2])):
            return body
    raise ValueError("its fletcher32 checksum is wrong")


def _is_sound_szip(block: int, bits: int, scanline: int) -> bool:
    """libaec divides by these, and allocates by them, unchecked."""
    return (
        2 <= block <= 32
        and not block % 2
        and 0 < scanline <= 4096
        and (0 < bits <= 32 or bits == 64)
    )


def _szip(parameters: tuple[int, ...], data: memoryview, out: Any) -> Any:
    if len(data) <= 4:
        raise ValueError("its szip header is cut short")
    out = _fitted(out, int.from_bytes(data[:4], "little"))
    # Given the header, imagecodecs reports that length even when the data ends early.
    return imagecodecs.szip_decode(data[4:], *parameters, out=out)


def _blosc(data: memoryview, out: Any) -> Any:
    # The library trusts the header, and would read past the end of a short chunk.
    if not _BLOSC_HEADER_BYTES <= int.from_bytes(data[12:16], "little") <= len(data):
        raise ValueError("its blosc header does not match its size")
    out = _fitted(out, int.from_bytes(data[4:8], "little"))
    return imagecodecs.blosc_decode(data, numthreads=1, out=out)


def _lz4(data: memoryview, out: Any) -> Any:
    total, block = int.from_bytes(data[:8], "big"), int.from_bytes(data[8:12], "big")
    out = _fitted(out, total)
    # The library trusts the framing, so walk it first.
    position = 12
    for _ in range(0, total, block or 1):
        position += 4 + int.from_bytes(data[position : position + 4], "big")
        if position > len(data) or not block:
            raise ValueError("its lz4 blocks do not match its size")
    return imagecodecs.lz4h5_decode(data, out=out)
