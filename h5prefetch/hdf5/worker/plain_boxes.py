"""Tells whether values in other files lie in plain boxes, which can be read without HDF5."""

import math
from collections.abc import Callable

from h5prefetch.chunks.grid import Shape
from h5prefetch.hdf5.requests import Node
from h5prefetch.hdf5.worker.library import Id
from h5prefetch.hdf5.worker.mappings import Mapping, bounds
from h5prefetch.hdf5.worker.sources import OpenDataset, PlainDataset
from h5prefetch.model.layout import Layout, MappedBox
from h5prefetch.model.virtual import BoxFinder

_SPARE_CHUNK_BYTES = 4 << 20
"""The budget has room for the virtual dataset's blocks. A source's chunk may be so much larger."""


class PlainBoxes:
    """It is shown each mapping while its source is open."""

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


def external_boxes(dataset: OpenDataset, layout: Layout) -> tuple[MappedBox, ...]:
    """One for each raw file, if all hold whole rows. Rows past a file's end are a gap of zeros."""
    if dataset.type.reason or dataset.type.dtype.hasobject or not all(dataset.shape or [0]):
        return ()
    (rows, *rest), origin = layout.shape, (0,) * len(layout.shape)
    row_bytes, boxes, first = math.prod(rest) * layout.itemsize, [], 0
    for number, stamp in enumerate(dataset.stamps):
        _, offset, nbytes = dataset.creation.get_external(number)
        declared = min(nbytes, (rows - first) * row_bytes)
        present = min(declared, max(0, stamp.size - offset))
        if offset < 0 or declared % row_bytes or present % row_bytes:
            return ()
        if present:
            shape = (present // row_bytes, *rest)
            source = Layout(stamp, layout.path, shape, layout.dtype, "contiguous", offset=offset)
            boxes.append(MappedBox(source, (first, *origin[1:]), shape, origin, shape))
        first += declared // row_bytes
    return tuple(boxes) if first == rows else ()


def _box(selection: Id) -> tuple[Shape, Shape] | None:
    """Its start and extent, if it has all the elements between its corners."""
    first, last = bounds(selection)
    extent = tuple(b - a + 1 for a, b in zip(first, last, strict=True))
    return (first, extent) if math.prod(extent) == selection.get_select_npoints() else None


def _squeezed(extent: Shape) -> list[int]:
    return [length for length in extent if length != 1]
