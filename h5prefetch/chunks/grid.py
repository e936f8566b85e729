"""A dataset cut into equal chunks, which are numbered in row-major order, and where each lies.

Data that is not stored in chunks is cut into blocks, which take their place.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from h5prefetch.errors import DamagedError, Error
from h5prefetch.model.layout import Layout

Shape = tuple[int, ...]

_OVERHEAD_BYTES = 1024  # An index's arrays and its key, however few its chunks.

UNWRITTEN = -1
"""In place of a filter mask."""


def chunk_counts(shape: Shape, block: Shape) -> Shape:
    return tuple(-(-length // step) for length, step in zip(shape, block, strict=True))


def chunk_box(shape: Shape, block: Shape, number: int) -> tuple[Shape, Shape]:
    """A chunk's first element, and the shape of the part of it that is inside the dataset."""
    start, extent = [], []
    for length, step in zip(shape[::-1], block[::-1], strict=True):
        number, place = divmod(number, -(-length // step))
        start.append(place * step)
        extent.append(min(step, length - place * step))
    return tuple(start[::-1]), tuple(extent[::-1])


def as_bytes(array: NDArray[Any]) -> NDArray[np.uint8]:
    """A flat view of a C-contiguous array."""
    return array.reshape(-1).view(np.uint8)


def chunk_error(layout: Layout, block: Shape, number: int, cause: Error) -> Error:
    """`cause`, saying where it happened."""
    start, _ = chunk_box(layout.shape, block, number)
    noun = "block" if layout.chunks is None else "chunk"
    return type(cause)(f"cannot read the {noun} at {start} of {layout}: {cause}")


def damage(detail: object) -> DamagedError:
    return DamagedError(f"{detail}. The file is damaged: restore it from a copy")


class ChunkIndex:
    """Arrays with an entry for each stored chunk, in the order of their numbers."""

    __slots__ = ("_masks", "_numbers", "_offsets", "_sizes", "nbytes")

    def __init__(self, frames: list[bytes], chunks: int) -> None:
        """Takes over `frames`, the answer to an `Index` request, freeing them as it goes."""
        counts = [len(frame) // 8 for frame in frames[::4]]
        numbers, *columns = (_column(frames, i, counts) for i in range(4))
        if not _ascends(numbers):
            order = np.argsort(numbers)
            numbers = numbers[order]
            columns = [column[order] for column in columns]
            if not _ascends(numbers):
                raise DamagedError("the index lists a chunk twice")
        self._offsets, self._sizes, self._masks = columns
        self._numbers = None if len(numbers) == chunks else numbers.view(np.int64)
        self.nbytes = _OVERHEAD_BYTES + sum(column.nbytes for column in columns)
        self.nbytes += 0 if self._numbers is None else numbers.nbytes

    @property
    def ranges(self) -> tuple[NDArray[Any], NDArray[Any]]:
        """The offsets and sizes of all stored chunks."""
        return self._offsets, self._sizes

    def entries(self, numbers: NDArray[np.int64]) -> tuple[NDArray[Any], ...]:
        """Their offsets, sizes and filter masks."""
        if not len(self._sizes):
            return numbers * 0, numbers * 0, np.full(len(numbers), UNWRITTEN)
        rows = numbers if self._numbers is None else self._numbers.searchsorted(numbers)
        offsets, sizes, masks = (
            column.take(rows, mode="clip") for column in (self._offsets, self._sizes, self._masks)
        )
        if self._numbers is None:
            return offsets, sizes, masks
        stored = self._numbers.take(rows, mode="clip") == numbers
        return offsets, sizes * stored, np.where(stored, masks.astype(np.int64), UNWRITTEN)


def _column(frames: list[bytes], column: int, counts: list[int]) -> NDArray[Any]:
    pieces = [
        np.frombuffer(frame, f"u{len(frame) // count}")
        for frame, count in zip(frames[column::4], counts, strict=True)
    ]
    frames[column::4] = [b""] * len(counts)
    return np.concatenate(pieces) if pieces else np.empty(0, np.uint64)


def _ascends(numbers: NDArray[Any]) -> bool:
    return bool((numbers[1:] > numbers[:-1]).all())
