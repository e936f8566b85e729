"""Moves many runs of bytes in one call: compiled where that is possible, and else in Python.

Offsets, sizes and places count bytes, and are C-contiguous int64 arrays.
"""

import os
from itertools import pairwise

import numpy as np

from h5prefetch.model.arrays import Array, run_edges
from h5prefetch.native import kernel

_NO_AXES: Array = np.empty(0, np.int64)
_LOT_BYTES = 256 << 10
"""NumPy copies by way of a temporary array, which should stay in a core's cache."""


def copy(source: Array, starts: Array, target: Array, places: Array, size: int | Array) -> None:
    """Copy runs between two flat arrays of bytes. They have one size, or each its own."""
    if not isinstance(size, np.ndarray):
        _copy_alike(source, starts, target, places, size)
    elif kernel.loops:
        kernel.loops.copy(source, starts, target, places, size)
    elif len(size):
        order = size.argsort()
        for a, b in pairwise(run_edges(size[order]).tolist()):
            if nbytes := int(size[order[a]]):
                _copy_alike(source, starts[order[a:b]], target, places[order[a:b]], nbytes)


def checksums(memory: Array, places: Array, sizes: Array, seeds: Array) -> Array:
    """The XXH64 of each run, as uint64."""
    sums = seeds.astype(np.uint64)
    kernel.loops.checksums(memory, places, sizes, sums)
    return sums


def set_depth(depth: int) -> None:
    """How many reads the compiled loop keeps in flight, over all calls, while storage is slow."""
    if kernel.loops:
        kernel.loops.set_depth(depth)


def read(descriptor: int, offsets: Array, sizes: Array, places: Array, memory: Array) -> None:
    """Raises OSError, also where the file ends early."""
    unchecked = np.array([descriptor, -1, 0, len(offsets)], np.int64)
    if kernel.loops and kernel.loops.read(unchecked, offsets, sizes, places, memory):
        return
    for offset, size, place in zip(offsets.tolist(), sizes.tolist(), places.tolist(), strict=True):
        end = place + size
        while place < end:
            if not (count := os.preadv(descriptor, [memory.data[place:end]], offset)):
                raise OSError(f"it ends before byte {offset + end - place}")
            offset, place = offset + count, place + count


def write(descriptor: int, offsets: Array, sizes: Array, places: Array, memory: Array) -> None:
    """Raises OSError."""
    if kernel.loops:
        kernel.loops.write(descriptor, offsets, sizes, places, memory)
        return
    for offset, size, place in zip(offsets.tolist(), sizes.tolist(), places.tolist(), strict=True):
        end = place + size
        while place < end:
            count = os.pwrite(descriptor, memory.data[place:end], offset)
            offset, place = offset + count, place + count


def _copy_alike(source: Array, starts: Array, target: Array, places: Array, size: int) -> None:
    if kernel.loops:
        kernel.loops.scatter(source, starts, target, places, _NO_AXES, _NO_AXES, size, 0, 1, 0)
    elif 4 * size > _LOT_BYTES or len(starts) < 8:
        for start, place in zip(starts.tolist(), places.tolist(), strict=True):
            target[place : place + size] = source[start : start + size]
    else:
        taken, placed, step = _runs_of(source, size), _runs_of(target, size), _LOT_BYTES // size
        for at in range(0, len(starts), step):
            placed[places[at : at + step]] = taken[starts[at : at + step]]


def _runs_of(memory: Array, size: int) -> Array:
    """An array whose element `i` is the run that starts at byte `i`."""
    return np.ndarray((len(memory) - size + 1,), f"V{size}", memory, 0, (1,))
