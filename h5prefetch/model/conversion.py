"""What `member` and `unpack` make of a part's stored values, before anything is selected."""

from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from h5prefetch.errors import UsageError
from h5prefetch.model import variable
from h5prefetch.model.arrays import Array
from h5prefetch.model.members import Members
from h5prefetch.model.packing import Packing
from h5prefetch.model.selection import Cut, Pick, resolve

Type = np.dtype[Any]


@dataclass(frozen=True)
class Conversion:
    stored: Type
    members: Members | None
    unpack: bool
    dtype: Type
    """Of the result."""

    @classmethod
    def of(
        cls,
        stored: Type,
        member: str | tuple[str, ...] | None,
        unpack: bool,
        wanted: Type | None,
        name: object,
    ) -> "Conversion":
        """Numbers take the `wanted` type at once, so that they are rounded only once."""
        members = None if member is None else Members.find(member, stored, name)
        dtype = stored if members is None else members.dtype
        if unpack and (dtype.kind not in "iuf" or wanted is None or wanted.kind != "f"):
            raise UsageError(
                f"{name} is {dtype}, which cannot be unpacked to {wanted}; leave out unpack="
            )
        if (members or unpack) and wanted is not None and {dtype.kind, wanted.kind} <= set("biuf"):
            dtype = wanted
        return cls(stored, members, unpack, dtype)

    def __bool__(self) -> bool:
        """Whether there is anything to do."""
        return self.members is not None or self.unpack

    @property
    def axes(self) -> tuple[int, ...]:
        """The lengths of those that it adds after the dataset's own."""
        return () if self.members is None else self.members.axes

    @property
    def loaded(self) -> Type:
        """The type of the chunks that `apply` takes."""
        return variable.REFERENCE if self.dtype.hasobject else variable.fixed_members(self.stored)

    def resolve(
        self, axes: tuple[int, ...], select: tuple[Pick, ...], shape: tuple[int, ...], name: object
    ) -> Cut:
        """`shape` is the dataset's own."""
        return (resolve if self.members is None else self.members.resolve)(
            axes, select, shape, name
        )

    def apply(self, chunks: Array, packing: Packing | None) -> Array:
        """`chunks` is left as it is, since other fields may be served from it."""
        if self.members is None:
            return (packing or Packing()).unpack(chunks, self.dtype) if self.unpack else chunks
        if not self.dtype.hasobject:
            return self.members.take(chunks, self.dtype)
        references = chunks.reshape(-1, 1).repeat(count := prod(self.axes), axis=1)
        references["length"] = np.arange(count)
        return references.reshape(chunks.shape + self.axes)
