"""Virtual datasets whose mappings are plain boxes."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate
from math import prod

import msgspec

from h5prefetch.model.layout import Layout, MappedBox


class BoxFinder:
    """Finds the boxes that a region touches, without looking at all of them."""

    def __init__(self, boxes: Sequence[MappedBox], rank: int) -> None:
        axis = max(range(rank), key=lambda axis: len({box.start[axis] for box in boxes}))
        self._axis, self._boxes = axis, sorted(boxes, key=lambda box: box.start[axis])
        self._starts = [box.start[axis] for box in self._boxes]
        self._reach = [*accumulate((b.start[axis] + b.extent[axis] for b in self._boxes), max)]

    def touching(self, start: Sequence[int], extent: Sequence[int]) -> list[MappedBox]:
        low, high = start[self._axis], start[self._axis] + extent[self._axis]
        return [
            box
            for box in self._boxes[bisect_right(self._reach, low) : bisect_left(self._starts, high)]
            if all(map(_overlap, start, extent, box.start, box.extent))
        ]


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
    """The sources, if they lie end to end along the axis."""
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
        spans = box.extent == (*shape[:axis], box.extent[axis], *shape[axis + 1 :])
        if not spans or (part := _as_dataset(box)) is None:
            return []
        parts.append(
            msgspec.structs.replace(
                part, element_bytes=layout.element_bytes, packing=layout.packing
            )
        )
    # One part answers for the files on the way to all of them, which could be thousands.
    parts[0] = msgspec.structs.replace(parts[0], depends=(layout.file, *layout.depends))
    return [
        part if part.depends else msgspec.structs.replace(part, depends=(layout.file,))
        for part in parts
    ]


def _as_dataset(box: MappedBox) -> Layout | None:
    """A whole source is one, and so is any run of a contiguous source's bytes."""
    source = box.source
    if source.shape == box.source_extent == box.extent:
        return source
    first = last = 0
    for size, start, length in zip(source.shape, box.source_start, box.source_extent, strict=True):
        first, last = first * size + start, last * size + start + length - 1
    if source.storage != "contiguous" or last - first + 1 != prod(box.extent):
        return None
    offset = source.offset + first * source.itemsize
    return msgspec.structs.replace(source, shape=box.extent, offset=offset)


def _overlap(start: int, length: int, other_start: int, other_length: int) -> bool:
    return start < other_start + other_length and other_start < start + length
