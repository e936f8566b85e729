"""Our own description of a dataset, which outlasts h5py's objects while its file is unchanged."""

import array
import re
from math import prod
from typing import Any, NamedTuple

import msgspec
import numpy as np

from h5prefetch.dropin.selections import Picks, Shape, shape_of
from h5prefetch.model.layout import Filter
from h5prefetch.system.versions import Version

FileKey = tuple[Version, Any]
"""With the manner in which it was opened."""
Family = tuple[Any, ...]
"""Names datasets that are alike enough to be the parts of one field."""
ChunkIndex = tuple["array.array[int]", "array.array[int]"]
"""Each chunk's offset and size, in the order of the grid. One of size 0 is left to h5py."""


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


def family_of(file: bytes, path: bytes, dtype: np.dtype[Any], rank: int) -> Family:
    name = path.rpartition(b"/")[2]
    numbered = re.search(rb"\d", name)
    return dtype, rank, file.count(b"/"), path.count(b"/"), b"*" if numbered else name
