"""The NumPy copies that put rows and boxes in their places. All large ones release the GIL."""

from functools import cache
from math import gcd, prod
from typing import Any

import numpy as np

from h5prefetch.model.arrays import Array
from h5prefetch.model.memory import Region
from h5prefetch.planner.geometry import Geometry
from h5prefetch.planner.touched import Indexer
from h5prefetch.transfer.passes import PartUnits, Pass

_ALL = slice(None)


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


def can_span(memory: Region, row_bytes: int) -> bool:
    """Whether NumPy can count the bytes of the array that `rows_at` makes."""
    return len(memory.bytes) * row_bytes < 1 << 63


def rows_at(
    memory: Region, places: Array, cell: tuple[int, ...], dtype: np.dtype[Any]
) -> tuple[Array, Array]:
    """An array with a row starting at every possible offset, and the indices of `places` in it.

    Its rows overlap, so that one NumPy call can write to many slots.
    """
    step = gcd(dtype.itemsize, 8)
    count = (len(memory.bytes) - prod(cell) * dtype.itemsize) // step + 1
    strides = [dtype.itemsize * prod(cell[axis + 1 :]) for axis in range(len(cell))]
    rows: Array = np.ndarray((count, *cell), dtype, memory.bytes, 0, (step, *strides))
    return rows, places >> step.bit_length() - 1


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
    taken: list[Indexer] = []
    targets, outside = [], []
    axes = zip(*box, origin, geometry.band_shape, geometry.lead_shape, strict=True)
    for axis, (start, stop, first, step, size) in enumerate(axes):
        end = min(first + step, size)
        low = start if first == 0 else max(start, first)
        high = stop if end == size else min(stop, end)
        targets.append(slice(low - start, high - start))
        if first <= low and high <= end:
            taken.append(slice(low - first, high - first))
        else:
            wanted = np.arange(low, high)
            taken.append(wanted.clip(first, end - 1) - first)
            outside.append((_ALL,) * axis + ((wanted < first) | (wanted >= end),))
    values = take(values, 0, tuple(taken))
    if not repeat_edges:
        for beyond in outside:
            values[beyond] = np.zeros((), values.dtype)

    # A box keeps the order of axes that the file has.
    order = geometry.cut.axes + geometry.cut.rest
    extents = [stop - start for start, stop in zip(*box, strict=True)] + list(geometry.cell)
    shape = tuple(extents[order.index(axis)] for axis in range(len(order)))
    put(memory.array(place, shape, geometry.dtype).transpose(order), (*targets, *placed), values)


def copy_bands(
    run: PartUnits, step: Pass, chunks: Array, addresses: list[int], cache: Region
) -> None:
    """Copy whole bands into a cache, where those of one pass lie end to end."""
    geometry, values = run.geometry, run.sample_major(step, chunks)
    shapes = [geometry.cached_band_shape(band) for band in run.bands[step.start : step.stop]]
    together = max(1, shapes.count(geometry.band_shape))
    for first in range(0, len(shapes), together):
        shape = shapes[first]
        count = together if shape == geometry.band_shape else 1
        target = cache.array(addresses[first], (count, *shape, *geometry.cell), geometry.dtype)
        lead = (slice(first, first + count), *(slice(n) for n in shape))
        for chunk, number in zip(values, step.columns, strict=True):
            column = geometry.column(number)
            piece = take(chunk, 0, (*lead, *column.taken))
            put(target, (*(slice(None),) * len(lead), *column.placed), piece)
