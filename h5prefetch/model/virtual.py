"""Virtual datasets whose mappings are plain boxes."""

from collections.abc import Sequence
from itertools import accumulate

import msgspec
import numpy as np

from h5prefetch.model.arrays import Array
from h5prefetch.model.layout import Layout, MappedBox


class BoxFinder:
    """Finds the boxes that a region touches, without looking at all of them."""

    def __init__(self, boxes: Sequence[MappedBox], rank: int) -> None:
        self._lows = np.array([box.start for box in boxes], np.int64).reshape(-1, rank)
        self._highs = self._lows + np.array([box.extent for box in boxes]).reshape(-1, rank)
        self._axis = max(range(rank), key=lambda axis: len({box.start[axis] for box in boxes}))
        self._order = self._lows[:, self._axis].argsort()
        self._starts = self._lows[self._order, self._axis]
        self._reach = np.maximum.accumulate(self._highs[self._order, self._axis])

    def touching(self, start: Sequence[int], extent: Sequence[int]) -> Array:
        low, axis = np.array(start), self._axis
        high = low + extent
        near: Array = self._order[
            self._reach.searchsorted(low[axis], "right") : self._starts.searchsorted(high[axis])
        ]
        return near.compress(((self._lows[near] < high) & (self._highs[near] > low)).all(axis=1))


def unfolded(layouts: Sequence[Layout], axes: tuple[int, ...]) -> list[Layout]:
    """The same rows in the same order, with sources in place of datasets that only join them.

    Rows then come from the sources' own chunks, as if the user had named those files.
    """
    return [
        part
        for layout in layouts
        for part in (layout.boxes and axes and _joined(layout, axes[0])) or (layout,)
    ]


def _joined(layout: Layout, axis: int) -> list[Layout]:
    """The sources, if they lie whole and end to end along the axis."""
    shape = layout.shape
    if not -len(shape) <= axis < len(shape):
        return []
    axis %= len(shape)
    boxes = sorted(layout.boxes, key=lambda box: box.start[axis])
    edges = [0, *accumulate(box.extent[axis] for box in boxes)]
    if edges != [*(box.start[axis] for box in boxes), shape[axis]]:
        return []
    parts = []
    for box in boxes:
        source, extent = box.source, box.extent
        # Contiguous values lie alike with or without axes of length 1, as in a stack of frames.
        fits = source.shape == extent or source.storage == "contiguous"
        spans = extent == (*shape[:axis], extent[axis], *shape[axis + 1 :])
        if not (fits and spans and box.source_extent == source.shape):
            return []
        own = {"element_bytes": layout.element_bytes, "packing": layout.packing}
        parts.append(msgspec.structs.replace(source, shape=extent, **own))
    # One part answers for the files on the way to all of them, which could be thousands.
    parts[0] = msgspec.structs.replace(parts[0], depends=(layout.file, *layout.depends))
    return [
        part if part.depends else msgspec.structs.replace(part, depends=(layout.file,))
        for part in parts
    ]
