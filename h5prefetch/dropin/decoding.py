"""Reads bytes of known place in the process that wants them, with no HDF5 and no round trip.

Whatever goes wrong raises OSError, and the read then goes to h5py, which has the last word.
"""

import functools
import itertools
import os
from math import prod
from typing import Any, NamedTuple

import numpy as np

from h5prefetch.chunks import codec, filters
from h5prefetch.dropin import reads
from h5prefetch.dropin.ledger import UnservedError, Why
from h5prefetch.dropin.reads import ChunkIndex, Pick, Picks, Read, Shape, Source, bounds
from h5prefetch.model.arrays import Array
from h5prefetch.native import kernel
from h5prefetch.storage.cache_segment import read_copy

REFERENCE = np.dtype([("length", "<u4"), ("heap", "<i8"), ("number", "<u4")])
"""To a variable-length value, in one of the file's global heaps."""
_HEAP_BYTES, _HEAP_HEADER_BYTES, _MOST_VALUE_BYTES = 64 << 10, 16, 2 << 20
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
            read_copy(self.descriptor, *self.copy, offset, into)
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
    box = into.reshape([reads.count(pick) for pick in picks])
    if chunks is None:
        _read_box(place, source.offset, source.shape, picks, box)
    else:
        _read_chunks(wanted, place, chunks, box)
    if source.variable is None:
        return into
    if into.ndim:
        raise UnservedError(Why.TYPE)  # A prediction may be wider than any read.
    into = np.empty((), object)
    into[()] = _from_heap(place, source.variable, *box.item())
    return into


def _from_heap(place: ByteSource, dtype: Any, length: int, heap: int, number: int) -> Any:
    is_text = isinstance(element := dtype.metadata["vlen"], type)
    nbytes = length * (1 if is_text else element.itemsize)
    if not 0 < nbytes <= _MOST_VALUE_BYTES:
        raise UnservedError(Why.TYPE)
    data = np.empty(max(_HEAP_BYTES, nbytes + 3 * _HEAP_HEADER_BYTES), np.uint8)
    filled = os.preadv(place.descriptor, (data.data,), heap)
    size = int.from_bytes(data[8:_HEAP_HEADER_BYTES].data, "little")
    if data[:5].tobytes() != b"GCOL\x01" or size > _MOST_SPAN_BYTES:
        raise OSError("there is no heap")
    data = data[:size] if size <= filled else place.fill(np.empty(size, np.uint8), heap)
    walk = np.array([_HEAP_HEADER_BYTES, size - _HEAP_HEADER_BYTES, _HEAP_HEADER_BYTES, 0, 1, 1])
    found = np.array([number, -1, 0])
    kernel.loops.walk_heaps(data, walk, found[:1], found[1:2], found[2:])
    _, start, stored = found.tolist()
    if start < 0 or stored != nbytes or start + nbytes > size:
        raise OSError("the heap has no such value")
    value = data[start : start + nbytes]
    return value.tobytes().partition(b"\0")[0] if is_text else value.view(element).copy()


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
        offsets = [
            each + position * stride for each in offsets for position in reads.positions_of(pick)
        ]
    if span * len(offsets) == box.nbytes and box.flags.c_contiguous:
        for row, each in zip(box.reshape(len(offsets), -1).view(np.uint8), offsets, strict=True):
            place.fill(row, each)
        return
    buffer, extents = np.empty(span, np.uint8), [stop - start for start, stop in edges[outer:]]
    block = np.ndarray(extents, box.dtype, buffer, 0, strides[outer:])
    index = tuple(reads.as_index(picks[axis], edges[axis][0]) for axis in range(outer, len(shape)))
    for position, each in zip(
        itertools.product(*map(range, box.shape[:outer])), offsets, strict=True
    ):
        place.fill(buffer, each)
        box[position] = block[index]


def _read_chunks(wanted: Read, place: ByteSource, chunks: ChunkIndex, box: Array) -> None:
    (source, picks), (offsets, sizes) = wanted, chunks
    grid, pieces = _grid_strides(source.shape, source.chunks), []
    for piece in itertools.product(*map(_cut, picks, source.chunks, grid)):
        numbers, inside, index, there = zip(*piece, strict=True)
        offset, size = offsets[number := sum(numbers)], sizes[number]
        if not size:
            raise OSError("a chunk is missing or unusual")
        if source.filters or size <= 4 * _QUICK_GAP_BYTES:
            pieces.append((offset, size, index, there))
        else:
            _read_box(place, offset, source.chunks, inside, box[there])
    if len(pieces) == 1 and box.shape == source.chunks:
        box[...] = _decode(source, place.fill(np.empty(size, np.uint8), offset), box)
        return
    pieces.sort(key=lambda piece: piece[0])
    chunk = np.empty(source.chunks if pieces else 0, source.dtype)
    data, start = np.empty(0, np.uint8), 0
    for at, (offset, size, index, there) in enumerate(pieces):
        if offset + size > start + len(data):
            start, stop = offset, offset + size
            for later, length, _, _ in itertools.islice(pieces, at + 1, None):
                if later > stop + place.gap or later + length > start + _MOST_SPAN_BYTES:
                    break
                stop = later + length
            data = place.fill(np.empty(stop - start, np.uint8), start)
        box[there] = _decode(source, data[offset - start : offset - start + size], chunk)[index]


@functools.lru_cache(1024)
def _grid_strides(shape: Shape, chunks: Shape) -> list[int]:
    grid = [-(-length // size) for length, size in zip(shape, chunks, strict=True)]
    return [prod(grid[axis + 1 :]) for axis in range(len(grid))]


@functools.lru_cache(256)
def _cut(pick: Pick, size: int, stride: int) -> list[tuple[int, Pick, Any, slice]]:
    """For each chunk: its number, its part of the pick, that as an index, and where it goes."""
    positions, done = reads.positions_of(pick), 0
    parts: list[tuple[int, Pick, Any, slice]] = []
    while done < len(positions):
        number, first = divmod(positions[done], size)
        inside: Pick
        if isinstance(positions, range):
            inside = range(first, size, positions.step)[: len(positions) - done]
        else:
            inside = tuple(each % size for each in positions if each // size == number)
        parts.append(
            (number * stride, inside, reads.as_index(inside, 0), slice(done, done + len(inside)))
        )
        done += len(inside)
    return parts


def _decode(source: Source, stored: Array, spare: Array) -> Array:
    """The chunk's values, in `spare` unless they are stored as they are."""
    if not source.filters:
        return np.ndarray(source.chunks, source.dtype, stored)
    target: Array = np.ndarray(spare.nbytes, np.uint8, spare)
    decode, shuffled, limit, _ = filters.pipeline(source.filters, 0, len(target))
    data = np.empty_like(target) if shuffled else target
    try:
        if not decode or len(stored) > limit or len(decode(stored.data, out=data)) != len(data):
            raise OSError("a chunk has the wrong size")
    except (*codec.FAULTS, codec.UnusualError) as error:
        raise OSError(str(error)) from None
    if shuffled:
        kernel.loops.unshuffle(data, target, len(data), shuffled)
    return spare
