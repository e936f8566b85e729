"""Members of a compound type, taken as a plain array.

Its axes are the dataset's, then those of a member that is an array, then one for a list of members.
"""

import difflib
import re
from dataclasses import dataclass, replace

import numpy as np

from h5prefetch.errors import MissingMemberError, UsageError
from h5prefetch.model import dtypes
from h5prefetch.model.arrays import Array, Type
from h5prefetch.model.selection import Cut, Pick, resolve

_NAMES_SHOWN = 32


@dataclass(frozen=True)
class Members:
    paths: tuple[tuple[str, ...], ...]
    """The names that lead to each, through nested compounds."""
    stacked: bool
    dtype: Type
    """One that holds them all."""
    shape: tuple[int, ...]
    """Of each."""

    @classmethod
    def find(cls, member: str | tuple[str, ...], stored: Type, name: object) -> "Members":
        """`name` is that of a part whose type is `stored`."""
        wanted = (member,) if isinstance(member, str) else member
        if not wanted or stored.names is None:
            raise UsageError(f"{name} is {stored}, which has no members; leave out member=")
        paths, types, shapes = zip(*(_find(each, stored, name) for each in wanted), strict=True)
        numbers = all(each.kind in "biufc" for each in types)
        text = all(each.kind == "S" for each in types)
        for other, dtype, shape in zip(wanted, types, shapes, strict=True):
            if shape != shapes[0] or not (numbers or text or dtype == types[0]):
                raise UsageError(
                    f"members {wanted[0]!r} and {other!r} of {name} cannot be stacked, being "
                    f"{types[0]} of shape {shapes[0]} and {dtype} of shape {shape}; give each a "
                    "Field of its own"
                )
        common = types[0] if len(set(types)) == 1 else np.result_type(*set(types))
        return cls(paths, not isinstance(member, str), common, shapes[0])

    @property
    def axes(self) -> tuple[int, ...]:
        """The lengths of those that follow the dataset's own."""
        return self.shape + (len(self.paths),) * self.stacked

    def resolve(
        self, axes: tuple[int, ...], select: tuple[Pick, ...], shape: tuple[int, ...], name: object
    ) -> Cut:
        """Samples lie along the dataset's own axes, and `select` never covers the stacked one."""
        cut = resolve(resolve(axes, (), shape, name).axes, select, shape + self.shape, name)
        if not self.stacked:
            return cut
        rest, picks = (*cut.rest, len(shape + self.shape)), (*cut.picks, range(len(self.paths)))
        return replace(cut, rest=rest, picks=picks, kept=(*cut.kept, True))

    def take(self, records: Array, dtype: Type) -> Array:
        """A new array, in which no padding holds what the memory had before."""
        make = np.zeros if dtype.names else np.empty
        result: Array = make(records.shape + self.axes, dtype)
        for position, path in enumerate(self.paths):
            values = records
            for step in path:
                values = values[step]
            result[(..., position) if self.stacked else ...] = values
        return result


def _find(member: str, stored: Type, name: object) -> tuple[tuple[str, ...], Type, tuple[int, ...]]:
    path = (member,) if member in (stored.names or ()) else tuple(re.split(r"[./]", member))
    dtype = stored
    shape: tuple[int, ...] = ()
    for step in path:
        if step not in (names := dtype.names or ()):
            near = " or ".join(map(repr, difflib.get_close_matches(step, names)))
            shown = ", ".join(map(repr, (names or stored.names or ())[:_NAMES_SHOWN]))
            hint = f"did you mean {near}?" if near else f"it has {shown}"
            raise MissingMemberError(f"{name} has no member {member!r}; {hint}")
        dtype = dtype[step]
        while dtype.subdtype is not None:
            shape += dtype.shape
            dtype = dtype.base
    return path, dtypes.native(dtype), shape
