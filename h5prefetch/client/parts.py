"""What the daemon has said of a field's parts, resolved against that field."""

import os
from math import prod
from typing import Any

import numpy as np

from h5prefetch import dtypes, protocol
from h5prefetch.arrays import Array, offsets
from h5prefetch.client.fields import Field
from h5prefetch.errors import UsageError
from h5prefetch.selection import View, resolve


class Parts:
    def __init__(self, field: Field, lookup: protocol.Lookup, found: protocol.Described) -> None:
        self.field, self.lookup, self.digest = field, lookup, found.digest
        self.kinds, self.names = found.kinds, found.name
        self.kind, self.file = np.array(found.kind), np.array(found.file)
        examples = self._examples = np.unique(self.kind, return_index=True)[1].tolist()
        self.cuts = [
            resolve(field.axes, field.select, kind.shape, self.name(part))
            for kind, part in zip(self.kinds, examples, strict=True)
        ]
        self.stored = [dtypes.native(dtypes.decode(kind.dtype)) for kind in self.kinds]
        self.dtype = self._delivered_dtype()
        pairs = list(zip(self.kinds, self.cuts, strict=True))
        self.lead_shapes = np.array(
            [[kind.shape[axis] for axis in cut.axes] for kind, cut in pairs], np.int64
        ).reshape(len(pairs), len(field.axes))
        """By kind, as are `row_shapes` and `row_bytes`."""
        self.row_shapes = [cut.row_shape for cut in self.cuts]
        self.row_bytes = np.array([cut.row_bytes(self.dtype, k.element_bytes) for k, cut in pairs])
        self.starts = offsets(self.lead_shapes.prod(axis=1)[self.kind])
        self.rows = int(self.starts[-1])
        self.uniform = len(set(zip(self.row_shapes, self.row_bytes.tolist(), strict=True))) == 1

    def __len__(self) -> int:
        return len(self.kind)

    def __str__(self) -> str:
        """Two fields can differ in their files alone."""
        more = " and on" if len(self.lookup.files) > 1 else ""
        return f"{self.field} of {self.file_name(0)}{more}"

    @property
    def view(self) -> View:
        return View(self.field.axes, self.field.select, dtypes.encode(self.dtype))

    def name(self, part: int) -> str:
        return f"dataset {self.path(part)!r} of {self.file_name(part)}"

    def path(self, part: int) -> str:
        return self.names[part].decode(errors="surrogateescape")

    def file_name(self, part: int) -> str:
        return os.fsdecode(self.lookup.files[self.file[part]])

    def part_of(self, rows: Array) -> Array:
        return self.starts.searchsorted(rows, "right") - 1

    def cut_at(self, episodes: Array | None) -> tuple[Array, Array]:
        """Where parts start once episodes have cut them, and which uncut part each comes from."""
        owners = np.arange(len(self))
        if episodes is None:
            return self.starts, owners
        cuts = np.setdiff1d(episodes, self.starts)
        at = self.starts.searchsorted(cuts)
        return np.insert(self.starts, at, cuts), np.insert(owners, at, at - 1)

    def spread(self, kind: int) -> int | None:
        """How many consecutive rows it takes to use up the chunks of one, if it has chunks."""
        described, axes = self.kinds[kind], self.cuts[kind].axes
        if not axes or described.chunks is None:
            return None
        if prod(described.chunks[axis] for axis in axes) == 1:
            return 1
        return max(1, described.chunks[axes[0]] * prod(described.shape[a] for a in axes[1:]))

    def _delivered_dtype(self) -> np.dtype[Any]:
        first, wanted = self.stored[0], self.field.dtype
        if all(dtype.hasobject for dtype in self.stored):
            wanted = None  # Each variable-length sample is cast when it is unpacked.
        if wanted is not None:
            return self._cast(wanted)
        if all(dtype.kind == "S" for dtype in self.stored):
            return max(self.stored, key=lambda dtype: dtype.itemsize)
        for dtype, part in zip(self.stored, self._examples, strict=True):
            if dtype != first:
                raise UsageError(
                    f"{self.name(0)} is {first}, but {self.name(part)} is {dtype}; give the field "
                    "a dtype= to cast both to"
                )
        return first

    def _cast(self, wanted: np.dtype[Any]) -> np.dtype[Any]:
        for dtype, part in zip(self.stored, self._examples, strict=True):
            fixed = not (dtype.hasobject or wanted.hasobject or wanted.subdtype)
            if not (fixed and np.can_cast(dtype, wanted, "unsafe")):
                raise UsageError(
                    f"{self.name(part)} is {dtype}, which cannot be delivered as {wanted}; leave "
                    "out dtype, and convert it in a transform"
                )
        # A type such as `str` takes its length from what is cast.
        cast = (np.empty(0, dtype).astype(wanted).dtype for dtype in self.stored)
        return wanted if wanted.itemsize else max(cast, key=lambda dtype: dtype.itemsize)
