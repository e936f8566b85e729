"""What a field makes of a part's stored values, before anything is selected."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

import msgspec
import numpy as np
from msgspec.structs import replace

from h5prefetch.errors import UsageError
from h5prefetch.model import dtypes, variable
from h5prefetch.model.arrays import Array, Type
from h5prefetch.model.layout import Layout
from h5prefetch.model.members import Members
from h5prefetch.model.packing import Clock, Packing
from h5prefetch.model.selection import Cut, Pick, Span, View, resolve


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
        if unpack and (dtype.kind not in "iuf" or wanted is None or wanted.kind not in "iufMU"):
            raise UsageError(
                f"{name} is {dtype}, which cannot be unpacked to {wanted}; leave out unpack="
            )
        numbers = wanted is not None and {dtype.kind, wanted.kind} <= set("biuf")
        if wanted is not None and (unpack or (members and numbers)):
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


class Reading(msgspec.Struct, frozen=True, omit_defaults=True, cache_hash=True):
    """How some parts are read, so that their values mean what those of the field's others do."""

    select: tuple[Pick, ...] | None = None
    """In place of the view's."""
    table: bytes = b""
    """As in `Packing`."""
    factor: float = 1.0
    """Multiplies the part's scale."""
    clock: Clock | None = None
    """For a part whose own attributes name none."""
    empty: tuple[tuple[int, ...], str] | None = None
    """The part has no values, and is taken to have this shape and type."""

    def layout(self, stored: Layout, view: View) -> Layout:
        if self.empty is not None:
            shape, dtype = self.empty
            if prod(shape) or min(shape) < 0:
                raise UsageError(f"{stored} cannot be read as empty with the shape {shape}")
            return Layout(stored.file, stored.path, shape, dtype, "contiguous")
        if self.table:
            if len(self.table) % max(1, dtypes.decode(view.dtype).itemsize):
                raise UsageError(f"the table for {stored} holds no whole number of values")
            return replace(stored, packing=Packing(table=self.table))
        if self.clock is not None:
            return replace(stored, packing=replace(stored.packing or Packing(), clock=self.clock))
        if self.factor != 1:
            packing = stored.packing or Packing()
            scale = self.factor * (1 if packing.scale is None else packing.scale)
            return replace(stored, packing=replace(packing, scale=scale))
        return stored


def as_read(
    layouts: list[Layout], view: View, readings: Sequence[Reading], numbers: Sequence[int]
) -> tuple[list[Layout], list[View]]:
    """Each part's layout and view, given the number of its reading. With none, all are as stored.

    Parts with equal views get the same object.
    """
    if not readings:
        return layouts, [view] * len(layouts)
    if len(numbers) != len(layouts) or max(numbers) >= len(readings):
        raise UsageError("a field's readings do not match its parts")
    picks = (pick for each in readings for pick in each.select or ())
    if any(isinstance(pick, Span) and pick.step is not None and pick.step < 1 for pick in picks):
        raise UsageError("a part's own selection must list the positions that it reverses")
    shared = {view: view}
    own = (view if each.select is None else replace(view, select=each.select) for each in readings)
    views = [shared.setdefault(each, each) for each in own]
    pairs = zip(numbers, layouts, strict=True)
    return [readings[n].layout(layout, view) for n, layout in pairs], [views[n] for n in numbers]
