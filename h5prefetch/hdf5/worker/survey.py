"""Visits every source of a virtual dataset.

That tells whether its values lie in plain boxes, which can be read without HDF5, and which blocks
to read it in.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from h5py import h5d, h5s

from h5prefetch.chunks.grid import Shape
from h5prefetch.errors import DamagedError
from h5prefetch.hdf5.requests import Node
from h5prefetch.hdf5.worker.files import OPENED_AHEAD
from h5prefetch.hdf5.worker.library import Id
from h5prefetch.hdf5.worker.mappings import Mapping, bounds
from h5prefetch.hdf5.worker.sources import MISSING, OpenDataset, PlainDataset, Sources, Virtual
from h5prefetch.model.layout import Layout, MappedBox
from h5prefetch.model.virtual import BoxFinder

_BLOCK_BYTES = 256 << 10

_SPARE_CHUNK_BYTES = 4 << 20
"""The budget has room for the virtual dataset's blocks. A source's chunk may be so much larger."""


class Survey(NamedTuple):
    block: Shape | None
    """None if any will do."""
    whole: bool
    """Whether every source is there."""


def survey(
    sources: Sources,
    dataset: OpenDataset,
    plain: "PlainBoxes | None" = None,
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
            seen[key] = _survey_virtual(sources, dataset, plain, seen)
    return seen[key]


def _survey_virtual(
    sources: Sources,
    dataset: Virtual,
    plain: "PlainBoxes | None",
    seen: dict[tuple[object, int], Survey],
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
        if plain:
            plain.add(mapping, source, selection)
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


class PlainBoxes:
    """It is shown each mapping, its open source, and what it selects there."""

    def __init__(self, dataset: OpenDataset, describe: Callable[[Node], Layout | None]) -> None:
        self._dataset, self._describe = dataset, describe
        self._layouts: dict[Node, Layout | None] = {}
        self._obstacle = "" if dataset.shape else "it has no axes"
        self.boxes: list[MappedBox] = []

    def add(self, mapping: Mapping, source: OpenDataset, selection: Id) -> None:
        self._obstacle = self._obstacle or self._add(mapping, source, selection)

    def obstacle(self, block: Shape | None) -> str:
        """Why HDF5 has to put it together. Empty if it need not."""
        if self._obstacle:
            return self._obstacle
        stored = self._dataset.type
        finder = BoxFinder(self.boxes, len(self._dataset.shape + stored.axes))
        if any(len(finder.touching(box.start, box.extent)) > 1 for box in self.boxes):
            return "its mappings overlap"
        most = math.prod(block or ()) + _SPARE_CHUNK_BYTES // stored.element.itemsize
        if any(math.prod(box.source.chunks or ()) > most for box in self.boxes):
            return "it takes small parts of large chunks"
        return ""

    def _add(self, mapping: Mapping, source: OpenDataset, selection: Id) -> str:
        stored = self._dataset.type
        here, there = _box(mapping.virtual), _box(selection)
        if here is None or there is None or _squeezed(here[1]) != _squeezed(there[1]):
            return "its mappings are not plain boxes"
        if any(a + n > size for a, n, size in zip(*there, source.shape, strict=True)):
            return "a mapping reaches past its source"
        if stored.reason or (source.type.code, source.type.axes) != (stored.code, stored.axes):
            return "HDF5 converts the values of its sources"
        if source.node not in self._layouts and isinstance(source, PlainDataset):
            self._layouts[source.node] = self._describe(source.node)
        layout = self._layouts.get(source.node)
        if layout is None or layout.storage == "fallback":
            return f"only HDF5 can read its source {source.node}"
        axes, zeros = stored.axes, (0,) * len(stored.axes)
        self.boxes.append(
            MappedBox(layout, here[0] + zeros, here[1] + axes, there[0] + zeros, there[1] + axes)
        )
        return ""


def _box(selection: Id) -> tuple[Shape, Shape] | None:
    """Its start and extent, if it has all the elements between its corners."""
    first, last = bounds(selection)
    extent = tuple(b - a + 1 for a, b in zip(first, last, strict=True))
    return (first, extent) if math.prod(extent) == selection.get_select_npoints() else None


def _squeezed(extent: Shape) -> list[int]:
    return [length for length in extent if length != 1]
