"""Puts one field's batch together from pieces, given the places of each piece's samples."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np

from h5prefetch.client.delivery import Contents, Shape
from h5prefetch.errors import UsageError
from h5prefetch.model.arrays import Array, offsets


def view(contents: Contents, offset: int, shape: Shape, dtype: np.dtype[Any]) -> Array:
    """Values in host memory, as they lie."""
    return np.ndarray(shape, dtype, contents.memory, contents.start + offset)


def items(pieces: list[Any], places: list[Array]) -> Any:
    """One list from several. A single piece, of any form, is the batch already."""
    if len(pieces) == 1:
        return pieces[0]
    found = [item for piece in pieces for item in piece]
    return [found[at] for at in np.concatenate(places).argsort().tolist()]


def arrays(pieces: list[Any], places: list[Array]) -> Array | tuple[Array, Array]:
    """A new stacked array, or new `(values, offsets)`."""
    if isinstance(pieces[0], tuple):
        _check_alike([values for values, _ in pieces], " after their first axis")
        cut = [[values[a:b] for a, b in pairwise(edges.tolist())] for values, edges in pieces]
        samples = items(cut, places)
        return np.concatenate(samples), offsets([len(each) for each in samples])
    _check_alike(pieces, "")
    widest = max(pieces, key=lambda piece: piece.itemsize).dtype  # Text differs in its length.
    result = np.empty((sum(map(len, places)), *pieces[0].shape[1:]), widest)
    for piece, at in zip(pieces, places, strict=True):
        result[at] = piece
    return result


def converted(value: Any, convert: Callable[[Array], Any]) -> Any:
    if isinstance(value, list):
        return value
    return tuple(map(convert, value)) if isinstance(value, tuple) else convert(value)


def _check_alike(pieces: list[Array], where: str) -> None:
    for piece in pieces:
        if piece.shape[1:] != pieces[0].shape[1:]:
            raise UsageError(
                f"a batch of joined datasets mixes shapes {pieces[0].shape[1:]} and "
                f"{piece.shape[1:]}{where}; give the field ragged=True in each for a list, or "
                "select= to crop them alike"
            )
