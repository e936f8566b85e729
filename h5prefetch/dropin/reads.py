"""A read: our own description of a dataset, and the positions that an index picks from it.

A description outlasts h5py's objects while its file is unchanged. Only indices that mean the same
to h5py and to us are parsed. Every other one, and every fault, is h5py's.
"""

import array
import operator
import re
from math import prod
from typing import Any, NamedTuple

import msgspec
import numpy as np

from h5prefetch.model.layout import Filter
from h5prefetch.system.versions import Version

Pick = int | range | tuple[int, ...]
"""Ascending positions along one axis, of which there is at least one. An integer drops the axis."""
Picks = tuple[Pick, ...]
Shape = tuple[int, ...]
FileKey = tuple[Version, Any]
"""With the manner in which it was opened."""
Family = tuple[Any, ...]
"""Names datasets that are alike enough to be the parts of one field."""
ChunkIndex = tuple["array.array[int]", "array.array[int]"]
"""Each chunk's offset and size, in the order of the grid. One of size 0 is left to h5py."""

_MOST_WASTE, _FREE_BYTES = 8, 64 << 10


class Source(msgspec.Struct, frozen=True, gc=False, cache_hash=True):
    """A contiguous or chunked dataset of a file that is open read-only."""

    key: FileKey
    file: bytes
    path: bytes
    shape: Shape
    dtype: np.dtype[Any]
    family: Family
    offset: int = 0
    """Where contiguous data starts."""
    chunks: Shape = ()
    filters: tuple[Filter, ...] = ()
    cache_bytes: int = 0
    """Of h5py's chunk cache."""
    direct: bool = True
    """Whether we can read it in this process."""
    variable: np.dtype[Any] | None = None
    """h5py's type, if values vary in length. `dtype` is then that of the references to them."""

    @property
    def version(self) -> Version:
        return self.key[0]

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize


class Read(NamedTuple):
    source: Source
    picks: Picks

    @property
    def nbytes(self) -> int:
        return prod(shape_of(self.picks)) * self.source.dtype.itemsize

    def is_worth(self, nbytes: int) -> bool:
        """Whether so much may be fetched in order to take this read from it."""
        return nbytes <= _MOST_WASTE * self.nbytes + _FREE_BYTES


def family_of(file: bytes, path: bytes, dtype: np.dtype[Any], rank: int) -> Family:
    name = path.rpartition(b"/")[2]
    numbered = re.search(rb"\d", name)
    return dtype, rank, file.count(b"/"), path.count(b"/"), b"*" if numbered else name


def parse_index(index: Any, shape: Shape) -> Picks | None:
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


def positions_of(pick: Pick) -> range | tuple[int, ...]:
    return range(pick, pick + 1) if isinstance(pick, int) else pick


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
