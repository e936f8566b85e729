"""A field's parts, sorted by all that their files say of them.

Parts of one *sort* are read alike, so translating works on sorts, however many parts there are.
"""

import os
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any, NamedTuple, TypeVar

import msgspec
import numpy as np

from h5prefetch.conventions.meaning import Dimension, Meaning
from h5prefetch.dataset.fields import Field
from h5prefetch.errors import AxisError, UsageError
from h5prefetch.model import values
from h5prefetch.model.arrays import Array
from h5prefetch.model.layout import Notes
from h5prefetch.model.packing import Packing
from h5prefetch.wire import protocol

T = TypeVar("T")

BY_POSITION = "if they are to be joined as they lie, give the field by_position=True"


@dataclass(frozen=True)
class Description:
    """What the daemon has said of a field's parts."""

    lookup: protocol.Lookup
    described: protocol.Described
    meanings: list[Meaning] | None = None
    """By part."""
    member: str = ""
    """If the field names groups that stand for arrays: the dataset in each that was described."""
    long_labels: Callable[[], dict[bytes, bytes]] = dict
    """Fetches those that came only as digests."""

    def path(self, part: int) -> str:
        path = self.described.name[part].decode(errors="surrogateescape")
        return path.removesuffix(f"/{self.member}") if self.member else path

    def file_name(self, part: int) -> str:
        return os.fsdecode(self.lookup.files[self.described.file[part]])

    def name(self, part: int) -> str:
        return f"dataset {self.path(part)!r} of {self.file_name(part)}"

    def labels(self, dimension: Dimension) -> Array:
        labels: Array = values.unpack(dimension.labels or self.long_labels()[dimension.digest])
        return labels


@dataclass(frozen=True, eq=False)
class Sort:
    kind: protocol.Kind
    meaning: Meaning
    name: str
    """Of its first part."""
    shape: tuple[int, ...]
    """Of the array that the field names, which for a sparse matrix is not that of `kind`."""
    like: "Sort | None" = None
    """For one with no values: the sort whose type it has taken."""

    @property
    def packing(self) -> Packing:
        return self.kind.packing or _PLAIN

    @property
    def notes(self) -> Notes:
        return self.kind.notes or _NO_NOTES

    def dimension(self, axis: int) -> Dimension:
        known = self.meaning.dimensions
        fits = len(known) == len(self.shape) and -len(known) <= axis < len(known)
        return known[axis] if fits else Dimension()

    def axis(self, name: str) -> int:
        dimensions = [self.dimension(axis) for axis in range(len(self.shape))]
        found = [axis for axis, each in enumerate(dimensions) if name in each.names]
        if len(found) == 1:
            return found[0]
        has = ", ".join(each.name or "?" for each in dimensions)
        has = f"({has})" if any(each.names for each in dimensions) else "without names"
        raise AxisError(
            f"{self.name} has {'several dimensions' if found else 'no dimension'} called {name!r}; "
            f"its dimensions are {has}. Use one of those names, or positions"
        )

    def where(self, axis: int) -> str:
        return f"{self.dimension(axis).name or axis!r} of {self.name}"


_PLAIN, _NO_NOTES, _NO_MEANING = Packing(), Notes(), Meaning()


class Taken(NamedTuple):
    """The labels that a part gives along one axis."""

    where: str
    dimension: Dimension
    labels: Callable[[], Array]
    listed: bool
    """Whether the field has named them one by one."""


@dataclass
class Agreement:
    """What the parts of a field have to share, and those of the fields that `concat` joins."""

    categories: dict[bytes, Array] = field(default_factory=dict)
    """Each list that some part has, by its digest."""
    axes: dict[Hashable, Taken] = field(default_factory=dict)
    """Along each axis of a sample, and under each way of selecting there: the first part's."""
    _firsts: dict[Hashable, Any] = field(default_factory=dict)

    def first(self, matter: Hashable, own: T) -> T:
        """What the first part to speak of this has said."""
        first: T = self._firsts.setdefault(matter, own)
        return first


class Sorts:
    def __init__(self, field: Field, found: Description) -> None:
        described, self.found = found.described, found
        self.of_part = np.array(described.kind)
        keys = [(kind, _NO_MEANING) for kind in described.kinds]
        if found.meanings is not None:
            numbers: dict[tuple[int, Meaning], int] = {}
            pairs = zip(described.kind, found.meanings, strict=True)
            self.of_part = np.array([numbers.setdefault(pair, len(numbers)) for pair in pairs])
            keys = [(described.kinds[kind], meaning) for kind, meaning in numbers]
        self.examples: list[int] = np.unique(self.of_part, return_index=True)[1].tolist()
        self.is_sparse = bool(found.member) and any(meaning.matrix for _, meaning in keys)
        names = map(found.name, self.examples)
        self.all = [self._sort(field, *key, name) for key, name in zip(keys, names, strict=True)]
        filled = [sort for sort in self.all if prod(sort.shape)]
        self.axes = _axes(field, filled or self.all)
        if filled and not self.is_sparse:
            self.all = [
                sort if prod(sort.shape) else self._like(sort, filled[0]) for sort in self.all
            ]

    def _sort(self, field: Field, kind: protocol.Kind, meaning: Meaning, name: str) -> Sort:
        if kind.notes and kind.notes.empty and field.unpack is not False:
            kind = protocol.Kind(*kind.notes.empty, None, 0)
        if meaning.bounds_of:
            units, clock = meaning.bounds_of
            packing = msgspec.structs.replace(kind.packing or _PLAIN, clock=clock)
            kind = msgspec.structs.replace(kind, packing=packing, notes=Notes(units))
        return Sort(kind, meaning, name, (self.is_sparse and meaning.matrix) or kind.shape)

    def _like(self, empty: Sort, model: Sort) -> Sort:
        """A writer that has nothing to store often leaves out the type and the other axes."""
        shape, rank = empty.shape, len(model.shape)
        if not rank or not all(-rank <= axis < rank for axis in self.axes):
            return empty
        lead = {axis % rank for axis in self.axes}
        if len(shape) != rank:
            shape = tuple(0 if axis in (lead or {0}) else n for axis, n in enumerate(model.shape))
        elif not prod(shape[axis] for axis in lead):
            shape = tuple((shape if axis in lead else model.shape)[axis] for axis in range(rank))
        kind = empty.kind
        if (shape, model.kind.dtype) != (kind.shape, kind.dtype):
            kind = msgspec.structs.replace(kind, shape=shape, dtype=model.kind.dtype, chunks=None)
        return replace(empty, kind=kind, shape=shape, like=model)


def _axes(field: Field, sorts: list[Sort]) -> tuple[int, ...]:
    """The sample axes by number. All parts must have their dimensions in one order."""
    first = sorts[0]
    axes = tuple(first.axis(axis) if isinstance(axis, str) else axis for axis in field.axes)
    order = [each.name for each in first.meaning.dimensions]
    for sort in sorts[1:]:
        own = tuple(sort.axis(axis) if isinstance(axis, str) else axis for axis in field.axes)
        names = [each.name for each in sort.meaning.dimensions]
        turned = names != order and sorted(names) == sorted(order) and not field.by_position
        if own != axes or turned:
            raise UsageError(
                f"{first.name} has the dimensions ({', '.join(order)}), but {sort.name} has "
                f"({', '.join(names)}); give each order a Dataset of its own, and join those with "
                "concat"
            )
    return axes
