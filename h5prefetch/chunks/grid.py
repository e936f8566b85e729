"""A dataset cut into equal chunks, which are numbered in row-major order.

Data that is not stored in chunks is cut into blocks, which take their place.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from h5prefetch.errors import DamagedError, Error
from h5prefetch.model.layout import Layout

Shape = tuple[int, ...]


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
