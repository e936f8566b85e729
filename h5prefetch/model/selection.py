"""What a field takes from each of its parts: the sample axes, and a selection over the rest."""

from dataclasses import dataclass

import msgspec

from h5prefetch.errors import AxisError, OutOfRangeError

Member = str | tuple[str, ...] | None


class Span(msgspec.Struct, frozen=True):
    """A slice, in a form that can be hashed and sent."""

    start: int | None = None
    stop: int | None = None
    step: int | None = None


Pick = int | Span | tuple[int, ...] | None
"""The selection along one axis. None stands for `...`."""


class View(msgspec.Struct, frozen=True):
    """A field's way of looking at a part, before the part's shape is known."""

    axes: tuple[int, ...]
    select: tuple[Pick, ...]
    dtype: str
    """The delivered type, as `dtypes.encode` writes it."""
    member: Member = None
    """Of a compound type. Several are stacked on a new last axis."""
    unpack: bool = False


@dataclass(frozen=True, slots=True)
class Cut:
    """A view resolved against one shape."""

    axes: tuple[int, ...]
    """The sample axes. A row is one position along them, counted with the last fastest."""
    rest: tuple[int, ...]
    picks: tuple[range | tuple[int, ...], ...]
    """The positions taken along each of the `rest` axes."""
    kept: tuple[bool, ...]
    """False where an integer removes the axis."""

    @property
    def cell(self) -> tuple[int, ...]:
        """The shape of one row, with removed axes left in at length 1."""
        return tuple(len(pick) for pick in self.picks)

    @property
    def row_shape(self) -> tuple[int, ...]:
        return tuple(n for n, kept in zip(self.cell, self.kept, strict=True) if kept)


def resolve(
    axes: tuple[int, ...], select: tuple[Pick, ...], shape: tuple[int, ...], name: object
) -> Cut:
    """Check a view against the shape of the part called `name`."""
    lead = _resolve_axes(axes, shape, name)
    rest = tuple(axis for axis in range(len(shape)) if axis not in lead)
    given = [pick for pick in select if pick is not None]
    if len(given) > len(rest):
        raise OutOfRangeError(
            f"select has {len(given)} entries, but {name} with shape {shape} has {len(rest)} "
            f"axes{' besides the sample axes; leave those out of select' if lead else ''}"
        )
    gap = select.index(None) if None in select else len(given)
    given[gap:gap] = [Span()] * (len(rest) - len(given))
    picks = tuple(
        _resolve_pick(pick, axis, shape, name) for pick, axis in zip(given, rest, strict=True)
    )
    return Cut(lead, rest, picks, tuple(not isinstance(pick, int) for pick in given))


def _resolve_axes(axes: tuple[int, ...], shape: tuple[int, ...], name: object) -> tuple[int, ...]:
    rank = len(shape)
    for axis in axes:
        if not -rank <= axis < rank:
            choices = f"an axis from 0 to {rank - 1}, or " if rank else ""
            raise AxisError(
                f"axis {axis} is out of range for {name} with shape {shape}; "
                f"use {choices}axis=None to take it whole"
            )
    lead = tuple(axis % rank for axis in axes)
    if len(set(lead)) < len(lead):
        raise AxisError(f"axis={axes} names one axis of {name} twice; name each once")
    return lead


def _resolve_pick(
    pick: int | Span | tuple[int, ...], axis: int, shape: tuple[int, ...], name: object
) -> range | tuple[int, ...]:
    size = shape[axis]
    if isinstance(pick, Span):
        return range(size)[pick.start : pick.stop : pick.step]
    positions = (pick,) if isinstance(pick, int) else pick
    for position in positions:
        if not -size <= position < size:
            raise OutOfRangeError(
                f"select asks for position {position} along axis {axis} of {name}, which has "
                f"shape {shape}; use a position below {size}"
            )
    return tuple(position % size for position in positions)
