"""Puts blocks of a virtual dataset together from its sources, without h5py."""

import functools
import itertools
import math
import time
from collections import defaultdict
from collections.abc import Callable
from operator import mul
from typing import Any, NamedTuple

import numpy as np

from h5prefetch.chunks.grid import Shape, as_bytes, chunk_box, chunk_counts
from h5prefetch.errors import Error
from h5prefetch.model import dtypes
from h5prefetch.model.arrays import Array
from h5prefetch.model.layout import Layout, MappedBox
from h5prefetch.model.status import Tally
from h5prefetch.model.virtual import BoxFinder
from h5prefetch.planner.geometry import steps_of
from h5prefetch.storage.reader import Reader
from h5prefetch.system.memory import Region
from h5prefetch.transfer.reading import RunReader

Decode = Callable[[Layout, Shape, Array, Array, Tally], dict[int, Error]]

_LOT_BYTES = 1 << 20
"""Of a source's chunks, decoded together."""
_MOST_WASTE = 4
"""A read may be so many times what is wanted of it, if that saves a read for each short run."""


class _Piece(NamedTuple):
    """What one source gives to one block."""

    position: int
    start: Shape
    target: Array
    """Its place in the block, in the source's axes."""


class VirtualBlocks:
    def __init__(self, reader: Reader, decode: Decode, layout: Layout, tally: Tally) -> None:
        self.errors: dict[int, Error] = {}
        self._reader, self._decode, self._layout, self._tally = reader, decode, layout, tally
        # As bytes, values keep their padding, and no type needs a case of its own.
        self._item = np.dtype((np.void, dtypes.decode(layout.dtype).itemsize))

    def fill(self, block: Shape, numbers: list[int], outs: list[Array]) -> dict[int, Error]:
        """Gives the causes of failures, by position."""
        layout, finder = self._layout, _finder(self._layout)
        pieces: defaultdict[Layout, list[_Piece]] = defaultdict(list)
        for position, number in enumerate(numbers):
            chunk = as_bytes(outs[position]).view(self._item).reshape(block)
            start, extent = chunk_box(layout.shape, block, number)
            left = math.prod(extent)
            for box in finder.touching(start, extent):
                pieces[box.source].append(piece := _piece(box, position, start, chunk))
                left -= piece.target.size
            if left:
                chunk[...] = np.void(layout.fill or bytes(self._item.itemsize))
        for source, own in pieces.items():
            if source.chunks is not None:
                self._from_chunks(source, source.chunks, own)
                continue
            try:
                self._from_contiguous(source, own)
            except Error as error:
                self.errors = dict.fromkeys((piece.position for piece in own), error) | self.errors
        return self.errors

    def _from_contiguous(self, source: Layout, pieces: list[_Piece]) -> None:
        """Pieces that are one run at both ends are read together, straight into their places."""
        steps, starts, buffers = steps_of(source.shape, self._item.itemsize), [], []
        for _, start, target in pieces:
            first = source.offset + sum(map(mul, start, steps))
            if target.flags.c_contiguous and _span(target, steps, 0) == target.nbytes:
                starts.append(first)
                buffers.append(as_bytes(target))
            else:
                self._from_runs(source, first, steps, target)
        if starts:
            began = time.perf_counter()
            self._reader.read(source.file, starts, buffers)
            self._tally.read_seconds += time.perf_counter() - began
            self._tally.reads += len(starts)
            self._tally.bytes_read += sum(map(len, buffers))

    def _from_runs(self, source: Layout, first: int, steps: list[int], target: Array) -> None:
        # One read spans the axes from `inner` on.
        for inner in range(target.ndim + 1):
            span = _span(target, steps, inner)
            if span <= _MOST_WASTE * target.itemsize * math.prod(target.shape[inner:]):
                break
        starts = np.array([first])
        for length, step in zip(target.shape[:inner], steps, strict=False):
            starts = np.add.outer(starts, np.arange(length) * step).ravel()
        if len(starts) * span == target.nbytes and target.flags.c_contiguous:
            self._read(source, starts, span, as_bytes(target))
            return
        self._read(source, starts, span, buffer := np.empty(len(starts) * span, np.uint8))
        strides = steps_of(target.shape[:inner], span) + steps[inner:]
        target[...] = np.ndarray(target.shape, self._item, buffer, 0, strides)

    def _read(self, source: Layout, starts: Array, span: int, memory: Array) -> None:
        reader, count = RunReader(self._reader, [source.file], self._tally), len(starts)
        reads = starts, np.full(count, span), np.arange(count) * span
        reader.read(np.zeros(count, int), reads, Region(memory))
        if reader.errors:
            raise reader.errors[0]

    def _from_chunks(self, source: Layout, chunks: Shape, pieces: list[_Piece]) -> None:
        """Each chunk is decoded once, however many pieces it has a share in."""
        shares: defaultdict[int, list[tuple[int, Array, Any]]] = defaultdict(list)
        steps = steps_of(chunk_counts(source.shape, chunks), 1)
        for position, start, target in pieces:
            axes = map(_overlaps, start, target.shape, chunks)
            for overlap in itertools.product(*axes):
                number = sum(each[0] * step for each, step in zip(overlap, steps, strict=True))
                placed, taken = (tuple(each[i] for each in overlap) for i in (1, 2))
                shares[number].append((position, target[placed], taken))
        numbers = sorted(shares)
        step = max(1, _LOT_BYTES // (math.prod(chunks) * self._item.itemsize))
        for first in range(0, len(numbers), step):
            lot = numbers[first : first + step]
            outs = np.empty((len(lot), *chunks), self._item)
            errors = self._decode(source, chunks, np.array(lot), outs, self._tally)
            for at, (number, chunk) in enumerate(zip(lot, outs, strict=True)):
                for position, target, taken in shares[number]:
                    if at in errors:
                        self.errors.setdefault(position, errors[at])
                    else:
                        target[...] = chunk[taken]


@functools.lru_cache(maxsize=8)
def _finder(layout: Layout) -> BoxFinder:
    return BoxFinder(layout.boxes, len(layout.shape))


def _piece(box: MappedBox, position: int, origin: Shape, chunk: Array) -> _Piece:
    """Axes of length 1 may come and go between a box and its source. The others pair in order."""
    placed, kept = [], []
    for start, length, at, size in zip(box.start, box.extent, origin, chunk.shape, strict=True):
        low, high = max(start, at), min(start + length, at + size)
        placed.append(slice(low - at, high - at) if length > 1 else low - at)
        if length > 1:
            kept.append(low - start)
    shifts = iter(kept)
    pairs = zip(box.source_start, box.source_extent, strict=True)
    first = tuple(start + (next(shifts) if length > 1 else 0) for start, length in pairs)
    axes: Any = (*(slice(None) if length > 1 else None for length in box.source_extent), ...)
    return _Piece(position, first, chunk[(*placed, ...)][axes])


def _span(target: Array, steps: list[int], axis: int) -> int:
    """The bytes of its source from the first element to the last, along the axes from this on."""
    return target.itemsize + sum(map(mul, target.shape[axis:], steps[axis:])) - sum(steps[axis:])


def _overlaps(start: int, length: int, step: int) -> list[tuple[int, slice, slice]]:
    """Along one axis: each chunk that a piece touches, and their overlap within either."""
    found = []
    for chunk in range(start // step, (start + length - 1) // step + 1):
        at = chunk * step
        low, high = max(start, at), min(start + length, at + step)
        found.append((chunk, slice(low - start, high - start), slice(low - at, high - at)))
    return found
