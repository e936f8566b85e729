"""The indices that mean the same to h5py and to us. Every other one, and every fault, is h5py's."""

import operator
from typing import Any

import numpy as np

Pick = int | range | tuple[int, ...]
"""Ascending positions along one axis, of which there is at least one. An integer drops the axis."""
Picks = tuple[Pick, ...]
Shape = tuple[int, ...]


def parse(index: Any, shape: Shape) -> Picks | None:
    items = index if type(index) is tuple else (index,)
    if len(items) < 2 and shape and all(shape):
        if not items or items[0] is ...:
            return tuple(map(range, shape))
        if type(row := items[0]) in (int, np.int64) and 0 <= row < shape[0]:
            return (int(row), *map(range, shape[1:]))
    return _parse(index, shape)


def _parse(index: Any, shape: Shape) -> Picks | None:
    items = list(index) if isinstance(index, tuple) else [index]
    gap = next((at for at, item in enumerate(items) if item is Ellipsis), len(items))
    del items[gap : gap + 1]
    if len(items) > len(shape):
        return None
    items[gap:gap] = [slice(None)] * (len(shape) - len(items))
    picks = []
    for item, length in zip(items, shape, strict=True):
        try:
            pick = _pick(item, length)
        except (TypeError, ValueError):
            return None
        if pick is None:
            return None
        picks.append(pick)
    lists = [(axis, pick) for axis, pick in enumerate(picks) if isinstance(pick, tuple)]
    for axis, listed in lists:
        if len(run := range(*bounds(listed))) == len(listed):
            picks[axis] = run
    return tuple(picks) if len(lists) <= 1 else None


def shape_of(picks: Picks) -> Shape:
    return tuple([len(pick) for pick in picks if not isinstance(pick, int)])


def count(pick: Pick) -> int:
    return 1 if isinstance(pick, int) else len(pick)


def bounds(pick: Pick) -> tuple[int, int]:
    """The first position, and the one after the last."""
    return (pick, pick + 1) if isinstance(pick, int) else (pick[0], pick[-1] + 1)


def as_index(pick: Pick, origin: int) -> slice | list[int]:
    """For NumPy, within an axis that starts at `origin`. It keeps the axis."""
    if isinstance(pick, tuple):
        return [position - origin for position in pick]
    start, stop = bounds(pick)
    return slice(start - origin, stop - origin, pick.step if isinstance(pick, range) else 1)


def within(outer: Picks, inner: Picks) -> tuple[Any, ...] | None:
    """The index that takes `inner` from the values of `outer`, if those hold it all."""
    index: list[Any] = []
    for have, want in zip(outer, inner, strict=True):
        if have == want:
            index += [] if isinstance(have, int) else [slice(None)]
        elif type(have) is not range or have.step != 1 or isinstance(want, tuple):
            return None
        elif have.start <= bounds(want)[0] and bounds(want)[1] <= have.stop:
            index.append(want - have.start if isinstance(want, int) else as_index(want, have.start))
        else:
            return None
    return (*index, ...)


def _pick(item: Any, length: int) -> Pick | None:
    if type(item) is slice:
        positions = range(*item.indices(length))
        return positions if positions and positions.step > 0 else None
    if type(item) is int or getattr(item, "ndim", None) == 0:
        position = operator.index(item)
        return position % length if -length <= position < length else None
    if type(item) in (list, range, np.ndarray):
        array = np.asarray(item)
        if array.ndim == 1 and array.size and array.dtype.kind in "iu":
            ascending = bool((array[1:] > array[:-1]).all())
            if ascending and array[0] >= 0 and array[-1] < length:
                return tuple(array.tolist())
    return None
