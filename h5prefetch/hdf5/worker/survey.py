"""Visits every source of a virtual dataset, and chooses the blocks to read it in."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from h5py import h5d, h5s

from h5prefetch.chunks.grid import Shape
from h5prefetch.errors import DamagedError
from h5prefetch.hdf5.worker.files import OPENED_AHEAD
from h5prefetch.hdf5.worker.library import Id
from h5prefetch.hdf5.worker.mappings import Mapping, bounds
from h5prefetch.hdf5.worker.sources import MISSING, OpenDataset, Sources, Virtual

_BLOCK_BYTES = 256 << 10

Visit = Callable[[Mapping, OpenDataset, Id], None]
"""Is shown a mapping, its open source, and what it selects there."""


class Survey(NamedTuple):
    block: Shape | None
    """None if any will do."""
    whole: bool
    """Whether every source is there."""


def survey(
    sources: Sources,
    dataset: OpenDataset,
    visit: Visit | None = None,
    seen: dict[tuple[object, int], Survey] | None = None,
) -> Survey:
    """Opening the sources checks them against the roots, and records their stamps."""
    if not isinstance(dataset, Virtual):
        chunked = dataset.creation.get_layout() == h5d.CHUNKED
        return Survey(dataset.creation.get_chunk() if chunked else None, True)
    seen = {} if seen is None else seen
    key = dataset.node.file, dataset.node.address
    if key not in seen:
        with sources.deeper(dataset.node):
            seen[key] = _survey_virtual(sources, dataset, visit, seen)
    return seen[key]


def _survey_virtual(
    sources: Sources, dataset: Virtual, visit: Visit | None, seen: dict[tuple[object, int], Survey]
) -> Survey:
    block = None
    # Along each axis, what a block's length must divide if it is not to straddle a gap.
    grain = [0] * len(dataset.shape)
    whole = True
    for number, mapping in enumerate(dataset.mappings):
        if not number % OPENED_AHEAD:
            coming = dataset.mappings[number : number + 2 * OPENED_AHEAD]
            sources.scope.locate_soon([each.file for each in coming], dataset.node)
        try:
            source = sources.mapped(dataset.node, mapping.file, mapping.path)
            selection = dataset.selection(mapping, source)
        except (*MISSING, DamagedError):
            whole = sources.scope.settled = False
            grain = list(map(math.gcd, grain, _grain(mapping.virtual, dataset.shape)))
            continue
        if visit:
            visit(mapping, source, selection)
        inner = survey(sources, source, None, seen)
        if not inner.whole:
            whole = False
            grain[:1] = [1] * len(grain[:1])  # Its gaps could be in any of its rows.
        if block is None and inner.block is not None:
            block = _carried_over(inner.block, source.shape, mapping.virtual)
    if not whole and all(dataset.shape):
        block = block or _run(dataset.shape, dataset.type.dtype.itemsize)
        block = tuple(map(_largest_divisor, grain, block))
    return Survey(block, whole)


def _carried_over(chunks: Shape, shape: Shape, virtual: Id) -> Shape | None:
    """A source's chunks in the virtual dataset's axes. Axes of length one may come and go."""
    first, last = bounds(virtual)
    spans = [b - a + 1 for a, b in zip(first, last, strict=True)]
    if len(spans) == len(chunks):
        return tuple(map(min, chunks, spans))
    steps = [step for step, length in zip(chunks, shape, strict=True) if length > 1]
    if len(steps) < sum(span > 1 for span in spans):
        return None
    return tuple(min(steps.pop(), span) if span > 1 else 1 for span in spans[::-1])[::-1]


def _grain(selection: Id, shape: Shape) -> list[int]:
    """For each axis, the greatest common divisor of a selection's inner edges."""
    if selection.get_select_type() != h5s.SEL_HYPERSLABS:
        return [0] * len(shape)
    edges = selection.get_select_hyper_blocklist().astype(np.int64)
    edges[:, 1] += 1
    edges[edges >= shape] = 0
    divisors: list[int] = np.gcd.reduce(edges.reshape(-1, len(shape))).tolist()
    return divisors


def _run(shape: Shape, itemsize: int) -> Shape:
    block, room = [], _BLOCK_BYTES // itemsize
    for length in shape[::-1]:
        block.append(max(min(length, room), 1))
        room //= length
    return tuple(block[::-1])


def _largest_divisor(number: int, limit: int) -> int:
    """Of `number`, up to `limit`. Everything divides zero."""
    return next(n for n in range(min(number or limit, limit), 0, -1) if number % n == 0)
