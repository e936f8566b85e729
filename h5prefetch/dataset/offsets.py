"""Rows that are ranges of a dataset, as the rows of a sparse matrix are."""

import os

import numpy as np

from h5prefetch.errors import OutOfRangeError, UsageError
from h5prefetch.model import values
from h5prefetch.model.arrays import Array, offsets
from h5prefetch.wire import protocol


class Offsets:
    """The offsets of every part, end to end. Fields that name the same ones share them."""

    def __init__(self, lookup: protocol.Lookup, found: protocol.Attributes) -> None:
        self.lookup, self.digest = lookup, found.digest
        self.file, self.names = np.array(found.file), found.name
        lists = [values.unpack(each) for each in found.packed]
        self.rows = np.array([len(each) - 1 for each in lists], np.int64)
        """By part."""
        self._starts = offsets(self.rows)
        for part, each in enumerate(lists):
            if each[0] < 0 or int(each[-1]) >= 1 << 62 or (each[1:] < each[:-1]).any():
                raise UsageError(
                    f"{self.name(part)} cannot be offsets, which never fall and start from 0 or "
                    "more; if it holds lengths, store their running total, with a 0 before it"
                )
        self._edges = np.concatenate(lists, dtype=np.int64, casting="unsafe")

    def name(self, part: int) -> str:
        file = self.lookup.files[self.file[part]]
        return f"dataset {os.fsdecode(self.names[part])!r} of {os.fsdecode(file)}"

    def of_part(self, part: int) -> Array:
        return self._edges[self._starts[part] + part : self._starts[part + 1] + part + 1]

    @property
    def extents(self) -> tuple[Array, Array]:
        """Each part's first offset, and its last."""
        parts = np.arange(len(self.rows))
        return self._edges[self._starts[:-1] + parts], self._edges[self._starts[1:] + parts]

    def ranges(self, rows: Array) -> tuple[Array, Array, Array]:
        """Each row's part, start and stop."""
        part = self._starts.searchsorted(rows, "right") - 1
        at = rows + part
        return part, self._edges[at], self._edges[at + 1]

    def check(self, field: str, file: Array, lengths: Array) -> None:
        """Against a field's parts: the file of each, and its length along the sample axis."""
        if not np.array_equal(file, self.file):
            files = len(self.lookup.files)
            ours, theirs = (np.bincount(each, minlength=files) for each in (self.file, file))
            at = int((ours != theirs).argmax())
            raise UsageError(
                f"{field} has {theirs[at]} parts in {os.fsdecode(self.lookup.files[at])}, and its "
                f"offsets have {ours[at]}; give both paths the same wildcards"
            )
        ends = self.extents[1]
        for part in np.flatnonzero(ends > lengths)[:1].tolist():
            raise OutOfRangeError(
                f"{self.name(part)} ends at {ends[part]}, but that part of {field} has "
                f"{lengths[part]} entries; check that they belong together, and the field's axis"
            )
