"""The NumPy copies that put rows and boxes in their places. All large ones release the GIL."""

from functools import cache
from math import gcd, prod
from typing import Any

import numpy as np

from h5prefetch.arrays import Array
from h5prefetch.memory.host import Region
from h5prefetch.planning.geometry import Geometry, Indexer

_ALL = slice(None)
_ONE_BY_ONE_BYTES = 32 << 10
"""From this size on, copying a piece twice costs more than a Python call for each."""
_TEMPORARY_BYTES = 256 << 10


@cache
def opaque(nbytes: int) -> np.dtype[Any]:
    """The type in which NumPy moves so many bytes fastest."""
    return np.dtype({1: "u1", 2: "u2", 4: "u4", 8: "u8", 16: "c16"}.get(nbytes, f"V{nbytes}"))


def take(values: Array, lead: int, indexers: tuple[Indexer, ...]) -> Array:
    """Index the axes after the first `lead`, each on its own."""
    slices = (each if isinstance(each, slice) else _ALL for each in indexers)
    values = values[(_ALL,) * lead + (*slices, ...)]
    for axis, each in enumerate(indexers, lead):
        if not isinstance(each, slice):
            values = values.take(each, axis)
    return values


def put(target: Array, indexers: tuple[Indexer, ...], values: Array) -> None:
    """The reverse of `take`: each indexer acts on its own axis."""
    arrays = [axis for axis, each in enumerate(indexers) if not isinstance(each, slice)]
    if len(arrays) > 1:
        first, last = arrays[0], arrays[-1] + 1
        spelled = (
            np.arange(target.shape[axis])[each] if isinstance(each, slice) else each
            for axis, each in enumerate(indexers[first:last], first)
        )
        indexers = (*indexers[:first], *np.ix_(*spelled), *indexers[last:])
    target[(*indexers, ...)] = values


def rows_at(
    memory: Region, places: Array, cell: tuple[int, ...], dtype: np.dtype[Any]
) -> tuple[Array, Array] | None:
    """An array with a row starting at every possible offset, and the indices of `places` in it.

    Its rows overlap, so one NumPy call can write to many slots. None if it would be too large.
    """
    low, step = int(places.min()), gcd(dtype.itemsize, 8)
    count = (int(places.max()) - low) // step + 1
    if count * prod(cell) * dtype.itemsize >= 1 << 62:
        return None
    strides = [dtype.itemsize * prod(cell[axis + 1 :]) for axis in range(len(cell))]
    rows: Array = np.ndarray((count, *cell), dtype, memory.bytes, low, (step, *strides))
    return rows, (places - low) // step


def scatter_rows(
    geometry: Geometry,
    chunks: Array,
    columns: range,
    index: tuple[Array, ...],
    places: Array,
    memory: Region,
) -> None:
    """Copy rows out of `chunks`, whose axes are column, band, the sample axes and the rest.

    `index` gives each row's band and its position there.
    """
    dtype, lead = geometry.dtype, len(index)
    if chunks.dtype == dtype and dtype.names and not dtype.hasobject:
        dtype = opaque(dtype.itemsize)
        chunks = chunks.view(dtype)
    piece_bytes = min(geometry.row_bytes, geometry.chunk_bytes // geometry.band_rows)
    many = len(places) > 1 and piece_bytes < _ONE_BY_ONE_BYTES and not dtype.hasobject
    found = rows_at(memory, places, geometry.cell, dtype) if many else None
    if found is None:
        rows = [memory.array(place, geometry.cell, dtype) for place in places.tolist()]
        positions = list(zip(*(each.tolist() for each in index), strict=True))
        for chunk, column in zip(chunks, columns, strict=True):
            taken, placed = geometry.column(column)
            values = take(chunk, lead, taken)
            for row, position in zip(rows, positions, strict=True):
                put(row, placed, values[(*position, ...)])
        return

    target, where = found
    step = max(1, _TEMPORARY_BYTES // piece_bytes)
    cuts = [slice(start, start + step) for start in range(0, len(places), step)]
    if chunks.shape[1] == 1 and lead > 1:
        chunks, index, lead = chunks[:, 0], index[1:], lead - 1
    steps = [(where[cut], tuple(each[cut] for each in index)) for cut in cuts]
    for chunk, column in zip(chunks, columns, strict=True):
        taken, placed = geometry.column(column)
        _scatter(take(chunk, lead, taken), lead, target, placed, steps)


def _scatter(
    values: Array,
    lead: int,
    target: Array,
    placed: tuple[Indexer, ...],
    steps: list[tuple[Array, tuple[Array, ...]]],
) -> None:
    if not all(isinstance(each, slice) for each in placed):
        for where, index in steps:
            put(target, (where, *placed), values[index])
        return
    target = target[(_ALL, *placed)]
    if 1 in target.shape[1:]:
        # NumPy's loop over the axes that remain is slow, even if they have length 1.
        shape = [n for n in target.shape[1:] if n != 1]
        target = target.reshape(len(target), *shape)
        values = values.reshape(*values.shape[:lead], *shape)
    for where, index in steps:
        target[where] = values[index]


def move_rows(source: Array, index: Array, memory: Region, places: Array) -> None:
    """Copy elements of the flat, opaque array `source`, each of which is a whole row."""
    size = source.itemsize
    if places[-1] - places[0] == (len(places) - 1) * size and (np.diff(places) == size).all():
        source.take(
            index, out=memory.array(int(places[0]), places.shape, source.dtype), mode="clip"
        )
        return
    found = rows_at(memory, places, (), source.dtype)
    assert found is not None
    target, where = found
    step = max(1, _TEMPORARY_BYTES // size)
    for start in range(0, len(places), step):
        target[where[start : start + step]] = source.take(index[start : start + step])


def copy_box(
    geometry: Geometry,
    values: Array,
    origin: list[int],
    box: list[list[int]],
    memory: Region,
    place: int,
    placed: tuple[Indexer, ...],
    repeat_edges: bool,
) -> None:
    """Copy a box's share of one band, whose `values` start at `origin` along the sample axes.

    A band at the edge of its part also fills what the box has beyond that edge.
    """
    sources: list[Indexer] = []
    targets, outside = [], []
    axes = zip(*box, origin, geometry.band_shape, geometry.lead_shape, strict=True)
    for axis, (start, stop, first, step, size) in enumerate(axes):
        end = min(first + step, size)
        low = start if first == 0 else max(start, first)
        high = stop if end == size else min(stop, end)
        targets.append(slice(low - start, high - start))
        if first <= low and high <= end:
            sources.append(slice(low - first, high - first))
        else:
            wanted = np.arange(low, high)
            sources.append(wanted.clip(first, end - 1) - first)
            outside.append((_ALL,) * axis + ((wanted < first) | (wanted >= end),))
    values = take(values, 0, tuple(sources))
    if not repeat_edges:
        for beyond in outside:
            values[beyond] = None if values.dtype.hasobject else np.zeros((), values.dtype)

    # A box keeps the order of axes that the file has.
    order = geometry.cut.axes + geometry.cut.rest
    extents = [stop - start for start, stop in zip(*box, strict=True)] + list(geometry.cell)
    shape = tuple(extents[order.index(axis)] for axis in range(len(order)))
    put(memory.array(place, shape, geometry.dtype).transpose(order), (*targets, *placed), values)
