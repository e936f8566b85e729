"""Sparse matrices. The daemon reads each row's values and columns, and a batch is made of both."""

import importlib
import sys
from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from h5prefetch.client.delivery import Contents
from h5prefetch.dataset.boxes import RangeField
from h5prefetch.dataset.groups import BatchGroup
from h5prefetch.dataset.parts import Parts
from h5prefetch.dataset.rows import RowMap, RowWindows
from h5prefetch.dataset.stored import host_view
from h5prefetch.errors import DamagedError, MissingPackageError, UsageError
from h5prefetch.model.arrays import Array, offsets, ranges, run_edges

Convert = Callable[[Array], Any]


@dataclass(frozen=True)
class Csr:
    """Rows in arrays of their own, on the host. Columns may be unsorted within a row."""

    values: Array
    columns: Array
    edges: Array
    width: int

    @classmethod
    def joined(cls, pieces: list["Csr"], places: Array) -> "Csr":
        """`places` has the place of each of their rows, end to end."""
        values = np.concatenate([each.values for each in pieces])
        columns = np.concatenate([each.columns for each in pieces])
        lengths, order = np.concatenate([np.diff(each.edges) for each in pieces]), places.argsort()
        at = ranges(offsets(lengths)[:-1][order], lengths[order])
        return cls(values[at], columns[at], offsets(lengths[order]), pieces[0].width)

    def dense(self) -> Array:
        result = np.zeros((len(self.edges) - 1, self.width), self.values.dtype)
        np.add.at(result.reshape(-1), self._places(), self.values)  # An entry may be there twice.
        return result

    def deliver(self, convert: Convert) -> Any:
        """In the sparse type of the framework whose arrays `convert` makes."""
        values, shape = convert(self.values), (len(self.edges) - 1, self.width)
        framework = type(values).__module__.partition(".")[0].removesuffix("lib")
        own = self if framework == "numpy" else self._sorted()
        values = values if own is self else convert(own.values)
        index = np.int32 if own.edges[-1] < 1 << 31 else np.int64
        columns, edges = (convert(a.astype(index, copy=False)) for a in (own.columns, own.edges))
        if framework == "torch":
            make = sys.modules["torch"].sparse_csr_tensor
            return make(edges, columns, values, shape, check_invariants=False)
        if framework not in _TYPES:
            raise UsageError('sparse=True needs output="numpy", "torch", "cupy" or "jax"')
        return _sparse_type(framework)((values, columns, edges), shape=shape)

    def _places(self) -> Array:
        places = (np.arange(len(self.edges) - 1) * self.width).repeat(np.diff(self.edges))
        places += self.columns
        return places

    def _sorted(self) -> "Csr":
        """Only SciPy takes columns in any order, or twice."""
        falls = np.flatnonzero(self.columns[1:] <= self.columns[:-1]) + 1
        if np.isin(falls, self.edges).all():
            return self
        places = self._places()
        order = places.argsort()
        firsts = run_edges(places := places[order])[:-1]
        values = np.add.reduceat(self.values[order], firsts, dtype=self.values.dtype)
        edges = places[firsts].searchsorted(np.arange(len(self.edges)) * self.width)
        return Csr(values, self.columns[order[firsts]], edges, self.width)


_TYPES = {
    "numpy": ("scipy.sparse", "csr_array"),
    "cupy": ("cupyx.scipy.sparse", "csr_matrix"),
    "jax": ("jax.experimental.sparse", "BCSR"),
}


def _sparse_type(framework: str) -> Any:
    module, name = _TYPES[framework]
    try:
        return getattr(importlib.import_module(module), name)
    except ImportError as error:
        raise MissingPackageError(
            f"sparse=True gives arrays of {module}, which cannot be imported ({error}); "
            'run `pip install scipy`, or use a Loader with output="torch"'
        ) from None


def delivered(values: list[Any], convert: Convert) -> list[Any]:
    return [each.deliver(convert) if type(each) is Csr else each for each in values]


class _ColumnField(RangeField):
    def measure(self, contents: Contents, group: BatchGroup, common: Array) -> None:
        """That of the values serves for both."""


class SparseField(RangeField):
    """The values of a matrix. The daemon reads their columns as the next field."""

    def __init__(self, parts: Parts, row_map: RowMap, windows: RowWindows | None) -> None:
        super().__init__(parts, row_map, windows)
        assert parts.columns is not None
        assert parts.column_parts is not None
        self._columns = parts.columns
        self.column_field = _ColumnField(parts.column_parts, row_map, windows)

    @property
    def _shape(self) -> tuple[int, ...]:
        window = () if self.windows is None else self.windows.offsets.shape
        return window + self._columns.sample_shape

    def measure(self, contents: Contents, group: BatchGroup, common: Array) -> None:
        contents.kinds, start, stop = self.boxes(group, common)
        contents.edges = offsets((stop - start).ravel()).tolist()

    def rows(self, values: Contents, columns: Contents, at: slice, keep: Convert) -> Any:
        """These samples of a slot, which is in host memory."""
        assert values.kinds is not None
        first, stop = at.start * self.sample_items, at.stop * self.sample_items
        edges, parts = np.array(values.edges[first : stop + 1]), values.kinds[first:stop]
        start, count = int(edges[0]), int(edges[-1] - edges[0])
        found = host_view(values, start * self.dtype.itemsize, (count,), self.dtype)
        index = self.column_field.dtype
        where = host_view(columns, start * index.itemsize, (count,), index)
        rows = self._matched(found, where, edges - start, parts)
        if self.field.sparse:
            return rows
        return keep(rows.dense().reshape(at.stop - at.start, *self._shape))

    def _matched(self, values: Array, columns: Array, edges: Array, parts: Array) -> Csr:
        """With the columns that are wanted, under their numbers in a sample."""
        places, width = self._columns.places, prod(self._columns.sample_shape)
        sorts = self.parts.kind[parts]
        self._check(columns, edges, parts, self._columns.shapes[sorts, 1])
        if places is None:
            own = bool(self.field.sparse)  # Dense rows are made at once, and need no copy first.
            return Csr(np.array(values, copy=own), columns.astype(np.int32), edges, width)
        if len(places) > 1:
            columns = columns + (self._columns.order[sorts] * places.shape[1]).repeat(
                np.diff(edges)
            )
        columns = places.reshape(-1).take(columns)
        kept = np.flatnonzero(columns >= 0)
        if len(kept) == len(columns):
            return Csr(values.copy(), columns, edges, width)
        return Csr(values[kept], columns[kept], kept.searchsorted(edges), width)

    def _check(self, columns: Array, edges: Array, parts: Array, widths: Array) -> None:
        """A column beyond the matrix would land in another sample."""
        filled = np.flatnonzero(np.diff(edges))
        if not len(filled):
            return
        last = np.maximum.reduceat(columns, edges[filled])
        for row in filled[last >= widths[filled]][:1]:
            raise DamagedError(
                f"{self.parts.name(parts[row])} has a value outside its {widths[row]:,} columns; "
                "the file is damaged, so restore it from a copy"
            )
