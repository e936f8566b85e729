"""Which dataset of which file an h5py object is, in terms that mean the same to the daemon."""

import os
import re
from math import prod
from typing import Any, NamedTuple

import numpy as np

from h5prefetch.dropin.ledger import Family
from h5prefetch.dropin.selections import Picks, Shape, shape_of

Version = tuple[int, ...]
"""Of a file. Writing to it, replacing it and removing it all change this."""


class Source(NamedTuple):
    """A chunked dataset of a file that is open read-only."""

    file: bytes
    path: bytes
    version: Version
    shape: Shape
    dtype: np.dtype[Any]
    chunks: Shape
    filters: tuple[int, ...]
    family: Family


class Read(NamedTuple):
    source: Source
    picks: Picks

    @property
    def nbytes(self) -> int:
        return prod(shape_of(self.picks)) * self.source.dtype.itemsize


def version_of(stat: os.stat_result) -> Version:
    return stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_nlink


def version_at(path: Any) -> Version | None:
    try:
        return version_of(os.stat(path))
    except (OSError, ValueError):
        return None


def family_of(file: bytes, path: bytes, dtype: np.dtype[Any], rank: int) -> Family:
    name = path.rpartition(b"/")[2]
    numbered = re.search(rb"\d", name)
    return dtype, rank, file.count(b"/"), path.count(b"/"), b"*" if numbered else name
