"""Reads bytes of known place in the process that wants them, with no HDF5 and no round trip.

Whatever goes wrong raises OSError, and the read then goes to h5py, which has the last word.
"""

import itertools
import os
from collections.abc import Callable, Iterator
from math import prod
from typing import Any, NamedTuple

import imagecodecs
import numpy as np

from h5prefetch.dropin.selections import Pick, Picks, Shape, as_index, bounds, count
from h5prefetch.dropin.sources import ChunkIndex, Read, Source
from h5prefetch.model.arrays import Array
from h5prefetch.storage import copied

SHUFFLE = 2
DECODERS: dict[int, Callable[..., Any]] = {
    1: imagecodecs.deflate_decode,
    32000: imagecodecs.lzf_decode,
    32004: imagecodecs.lz4h5_decode,
    32015: imagecodecs.zstd_decode,
}
"""By HDF5's number for the filter. A chunk may have one of them, after a shuffle."""
MOST_CHUNKS = 512
"""Of one read. HDF5's cost for each is lower than ours."""
_MOST_RUNS = 8192
_MOST_SPAN_BYTES = 16 << 20
_QUICK_GAP_BYTES, _SLOW_GAP_BYTES = 16 << 10, 2 << 20
"""What could be read in the time that starting a read takes."""


class ByteSource(NamedTuple):
    """Where a file's bytes are: in the file, or in a copy."""

    descriptor: int
    slow: bool = False
    copy: tuple[int, int] | None = None
    """Where they start there, and how many there are."""

    @property
    def gap(self) -> int:
        return _SLOW_GAP_BYTES if self.slow else _QUICK_GAP_BYTES

    def fill(self, into: Any, offset: int) -> Array:
        if self.copy:
            copied.read(self.descriptor, *self.copy, offset, into)
        elif os.preadv(self.descriptor, (into,), offset) != into.nbytes:
            raise OSError("the file is too short")
        return into  # type: ignore[no-any-return]


def read_run(source: Source, index: Any, place: ByteSource) -> Array | None:
    """The quick way, for integers and then a slice, which take one run of contiguous data."""
    shape, first, axis = source.shape, 0, 0
    rows: Shape = ()
    for item in index if type(index) is tuple else (index,):
        if axis == len(shape):
            return None
        length = shape[axis]
        if type(item) is int or isinstance(item, np.integer):
            if rows or not 0 <= item < length:
                return None
            first = first * length + int(item)
        elif type(item) is slice:
            start, stop, step = item.indices(length)
            if step != 1 or stop <= start or (rows and stop - start < length):
                return None
            first, rows = first * length + start, (*rows, stop - start)
        elif item is ... and (index is ... or (index[-1] is ... and axis == len(index) - 1)):
            break
        else:
            return None
        axis += 1
    rest = shape[axis:]
    offset = source.offset + first * prod(rest) * source.dtype.itemsize
    return place.fill(np.empty(rows + rest, source.dtype), offset)


def read(wanted: Read, place: ByteSource, chunks: ChunkIndex | None, into: Array) -> Array:
    """`into` is contiguous, and has the stored type."""
    source, picks = wanted
    box = into.reshape([count(pick) for pick in picks])
    if chunks is None:
        _read_box(place, source.offset, source.shape, picks, box)
    else:
        _read_chunks(wanted, place, chunks, box)
    return into


def _read_box(place: ByteSource, offset: int, shape: Shape, picks: Picks, box: Array) -> None:
    """One read for each position on the outer axes, of as few axes as is quickest."""
    strides = [prod(shape[axis + 1 :]) * box.itemsize for axis in range(len(shape))]
    edges = [bounds(pick) for pick in picks]
    span, best = box.itemsize, (box.size * (place.gap + box.itemsize), len(shape), box.itemsize)
    for axis in reversed(range(len(shape))):
        span += (edges[axis][1] - edges[axis][0] - 1) * strides[axis]
        if span <= _MOST_SPAN_BYTES or span == prod(box.shape[axis:]) * box.itemsize:
            best = min(best, (prod(box.shape[:axis]) * (place.gap + span), axis, span))
    _, outer, span = best
    if prod(box.shape[:outer]) > _MOST_RUNS:
        raise OSError("it takes too many reads")
    offsets = [offset + sum(edges[axis][0] * strides[axis] for axis in range(outer, len(shape)))]
    for pick, stride in zip(picks[:outer], strides, strict=False):
        offsets = [each + position * stride for each in offsets for position in _positions(pick)]
    if span * len(offsets) == box.nbytes and box.flags.c_contiguous:
        for row, each in zip(box.reshape(len(offsets), -1).view(np.uint8), offsets, strict=True):
            place.fill(row, each)
        return
    buffer, extents = np.empty(span, np.uint8), [stop - start for start, stop in edges[outer:]]
    block = np.ndarray(extents, box.dtype, buffer, 0, strides[outer:])
    index = tuple(as_index(picks[axis], edges[axis][0]) for axis in range(outer, len(shape)))
    for position, each in zip(np.ndindex(box.shape[:outer]), offsets, strict=True):
        place.fill(buffer, each)
        box[position] = block[index]


def _read_chunks(wanted: Read, place: ByteSource, chunks: ChunkIndex, box: Array) -> None:
    (source, picks), (offsets, sizes) = wanted, chunks
    grid = [-(-length // size) for length, size in zip(source.shape, source.chunks, strict=True)]
    axes = [
        list(_cut(pick, size, prod(grid[axis + 1 :])))
        for axis, (pick, size) in enumerate(zip(picks, source.chunks, strict=True))
    ]
    pieces = []
    for piece in itertools.product(*axes):
        numbers, inside, index, there = zip(*piece, strict=True)
        offset, size = offsets[sum(numbers)], sizes[sum(numbers)]
        if not size:
            raise OSError("a chunk is missing or unusual")
        if source.filters or size <= 4 * _QUICK_GAP_BYTES:
            pieces.append((offset, size, index, there))
        else:
            _read_box(place, offset, source.chunks, inside, box[there])
    pieces.sort(key=lambda piece: piece[0])
    data, start = np.empty(0, np.uint8), 0
    for at, (offset, size, index, there) in enumerate(pieces):
        if offset + size > start + len(data):
            start, stop = offset, offset + size
            for later, length, _, _ in itertools.islice(pieces, at + 1, None):
                if later > stop + place.gap or later + length > start + _MOST_SPAN_BYTES:
                    break
                stop = later + length
            data = place.fill(np.empty(stop - start, np.uint8), start)
        box[there] = _decode(source, data[offset - start : offset - start + size])[index]


def _cut(pick: Pick, size: int, stride: int) -> Iterator[tuple[int, Pick, Any, slice]]:
    """For each chunk: its number, its part of the pick, that as an index, and where it goes."""
    positions, done = _positions(pick), 0
    while done < len(positions):
        number, first = divmod(positions[done], size)
        inside: Pick
        if isinstance(positions, range):
            inside = range(first, size, positions.step)[: len(positions) - done]
        else:
            inside = tuple(each % size for each in positions if each // size == number)
        yield number * stride, inside, as_index(inside, 0), slice(done, done + len(inside))
        done += len(inside)


def _decode(source: Source, data: Array) -> Array:
    itemsize = source.dtype.itemsize
    if source.filters:
        stored, data = data, np.empty(prod(source.chunks) * itemsize, np.uint8)
        try:
            size = len(DECODERS[source.filters[-1]](stored, out=data))
        except (RuntimeError, ValueError) as error:
            raise OSError(str(error)) from None
        if size != len(data):
            raise OSError("a chunk is too short")
        if source.filters[0] == SHUFFLE and itemsize > 1:
            planes, data = data.reshape(itemsize, -1), np.empty_like(data)
            for byte, plane in enumerate(planes):
                data[byte::itemsize] = plane
    return np.ndarray(source.chunks, source.dtype, data)


def _positions(pick: Pick) -> range | tuple[int, ...]:
    return range(pick, pick + 1) if isinstance(pick, int) else pick
