"""Turns labels into positions, part by part, so that a place in a sample is the same in all."""

import contextlib
from itertools import product

import numpy as np

from h5prefetch.conventions import labels, netcdf
from h5prefetch.conventions.meaning import Dimension, Matters
from h5prefetch.conventions.netcdf import same_units
from h5prefetch.dataset.fields import Field
from h5prefetch.dataset.sorts import BY_POSITION, Agreement, Sort, Sorts, Taken
from h5prefetch.errors import AxisError, Error, MissingLabelError, UsageError
from h5prefetch.model.arrays import Array, offsets
from h5prefetch.model.selection import Pick, Span, resolve
from h5prefetch.user import arguments

Select = tuple[Pick, ...]

_ENDLESS = 1 << 60
_RATE_TOLERANCE = 0.01
"""A recorder's calibrated rate differs a little from day to day."""


def selects(
    field: Field, sorts: Sorts, read: list[Sort], agreement: Agreement
) -> dict[Sort, Select]:
    """For each sort whose rows are read: the field's own selection, unless it needs another."""
    selector, first = _Selector(field, sorts, agreement), next(s for s in sorts.all if not s.like)
    if first is not read[0]:
        # The first part sets the order even where a span leaves it out, so that the spans for
        # training and for testing agree. Only one that does not fit the others is passed over.
        with contextlib.suppress(Error):
            trial = _Selector(field, sorts, Agreement())
            for each, sort in (trial, first), (trial, read[0]), (selector, first):
                each.select(sort)
    found = {sort: selector.select(sort) for sort in read}
    for sort in () if field.by_position else read:
        _check_conditions(field, sort, agreement)
        _check_rate(field, sort, sorts.axes, agreement)
    return found


def _check_conditions(field: Field, sort: Sort, agreement: Agreement) -> None:
    binding = Matters(bool(field.axes) + field.continuous)
    for own in sort.meaning.conditions:
        if own.matters > binding or (own.axes and field.ragged):
            continue
        # Where the labels of its axes differ, those have been matched or refused already.
        matter = "condition", own.name, *(sort.dimension(axis).digest for axis in own.axes)
        name, first = agreement.first(matter, (sort.name, own))
        if first.digest != own.digest or not same_units(first.units, own.units):
            theirs, ours = (f"{each.shown} {each.units}".strip() for each in (first, own))
            raise UsageError(
                f"coordinates differ: {own.name!r} is {theirs} for {name}, but {ours} for "
                f"{sort.name}. Give each its own Field, with files=; {BY_POSITION}"
            )


def _check_rate(field: Field, sort: Sort, axes: tuple[int, ...], agreement: Agreement) -> None:
    """It matters where a sample takes a number of steps."""
    in_rows = any(axis in (0, -len(sort.shape)) for axis in axes)
    steps = field.window is not None or field.boxes or not (in_rows or field.ragged)
    if steps and (rate := sort.meaning.rate) > 0:
        name, first = agreement.first("rate", (sort.name, rate))
        if abs(rate / first - 1) > _RATE_TOLERANCE:
            raise UsageError(
                f"rates differ: {name} has {first:g} rows a second, and {sort.name} {rate:g}, so "
                f"their samples would last unequally long. Resample one of them; {BY_POSITION}"
            )


def check_orders(one: Agreement, other: Agreement) -> None:
    """Of two fields from other files, such as an input whose north is its target's south.

    Neither is turned round for the other, since a program may be doing that itself.
    """
    for a, b in product(one.axes.values(), other.axes.values()):
        # Three letters make "lat" and "Latitude" one name.
        alike = a.dimension.name[:3].lower() == b.dimension.name[:3].lower()
        if not alike or a.listed or b.listed or a.dimension.digest == b.dimension.digest:
            continue
        ours, theirs = a.labels(), b.labels()
        turned = labels.are_same_set(ours, theirs) and not labels.are_same(ours, theirs)
        is_place = netcdf.PLACES.fullmatch(a.dimension.name)
        if turned or (is_place and labels.are_opposed(ours, theirs)):
            raise UsageError(
                f"two fields have their labels in other orders: {a.where} gives "
                f"{labels.listed(ours)}, but {b.where} gives {labels.listed(theirs)}. List them "
                f"for one, as select={{{b.dimension.name!r}: [...]}}, or select ::-1 along "
                "that axis. If that is meant, give one by_position=True"
            )


class _Selector:
    def __init__(self, field: Field, sorts: Sorts, agreement: Agreement) -> None:
        self._field, self._sorts, self._agreement = field, sorts, agreement
        self._known: dict[tuple[int, Dimension, int], Pick] = {}

    def select(self, sort: Sort) -> Select:
        field, axes = self._field, self._sorts.axes
        if not field.labels and (field.member or not sort.meaning.dimensions):
            return field.select
        cut = resolve(axes, field.select, sort.shape, sort.name)
        named = {sort.axis(name): name for name in field.labels}
        for axis in named.keys() & set(cut.axes):
            raise AxisError(
                f"select names {named[axis]!r}, which the samples of {field} run along; take some "
                "of those with span= or subset(), or name another axis="
            )
        own = []
        for place, (axis, pick) in enumerate(zip(cut.rest, cut.picks, strict=True)):
            key = axis, sort.dimension(axis), sort.shape[axis]
            if key not in self._known:
                self._known[key] = self._along(sort, axis, place, pick, named.get(axis))
            own.append(self._known[key])
        if all(pick is None for pick in own):
            return field.select
        given = (_as_pick(a) if kept else a[0] for a, kept in zip(cut.picks, cut.kept, strict=True))
        return tuple(b if a is None else a for a, b in zip(own, given, strict=True))

    def _along(
        self, sort: Sort, axis: int, place: int, pick: range | tuple[int, ...], name: str | None
    ) -> Pick:
        """None where the positions that the field gives are right."""
        field, dimension, where = self._field, sort.dimension(axis), sort.where(axis)
        wanted = None if name is None else field.labels[name]
        if wanted is not None and dimension.fault:
            raise UsageError(f"{where} has no labels to select by, as {dimension.fault}")
        if not dimension.digest:
            return None if wanted is None else _by_position(wanted, where)

        def coordinate() -> Array:
            return self._sorts.found.labels(dimension)

        compared = not (field.by_position or self._is_its_own(dimension, sort.shape[axis]))
        if compared and dimension.units:
            other, units = self._agreement.first(
                ("units", dimension.name), (where, dimension.units)
            )
            if not same_units(units, dimension.units):
                raise UsageError(
                    f"{other} is in {units!r}, but {where} in {dimension.units!r}; {BY_POSITION}"
                )
        at = None if wanted is None else labels.select(coordinate(), wanted, where)
        if isinstance(at, int):
            return at

        def taken() -> Array:
            return coordinate().take(np.asarray(pick, int) if at is None else at)

        if compared:
            whole = resolve(self._sorts.axes, field.select, (_ENDLESS,) * len(sort.shape), where)
            by_position = whole.picks[place] != range(_ENDLESS)
            matter = place, repr(field.select if by_position else wanted)
            own = Taken(where, dimension, taken, isinstance(wanted, tuple))
            order = self._order(self._agreement.axes.setdefault(matter, own), own, by_position)
            if order is not None:
                at = order if at is None else at[order]
        return None if at is None else _as_pick(at)

    def _is_its_own(self, dimension: Dimension, length: int) -> bool:
        """Each part has its own times, as it has its own rows, and a station has its own place."""
        place = netcdf.PLACES.fullmatch(dimension.name) and not self._field.continuous
        single = length == 1 and (place or netcdf.TIMES.search(dimension.name))
        return dimension.is_time or bool(single)

    def _order(self, first: Taken, own: Taken, by_position: bool) -> Array | None:
        """Of a part's labels, to make them the first's. None if they are those already."""
        if first.dimension.digest == own.dimension.digest:
            return None
        wanted, has = first.labels(), own.labels()
        if labels.are_same(wanted, has):
            return None
        # Names, such as genes', are matched even where a part has more of them.
        names = wanted.dtype.kind == has.dtype.kind == "S"
        turned = labels.are_same_set(wanted, has)
        if self._field.ragged and not (turned or names):
            return None
        apart = not (self._field.axes or self._field.continuous)
        if apart and netcdf.PLACES.fullmatch(own.dimension.name) and labels.are_tiles(wanted, has):
            return None
        if not by_position and (turned or names):
            remedy = f". {first.where} has it: select= those that all parts share; {BY_POSITION}"
            return labels.positions(has, wanted, own.where, remedy)
        at = max(0, labels.first_difference(wanted, has) - 2)
        raise UsageError(
            f"coordinates differ: {first.where} gives {'..., ' * bool(at)}"
            f"{labels.listed(wanted[at:])}, but {own.where} gives {'..., ' * bool(at)}"
            f"{labels.listed(has[at:])}. Take labels that all parts share, as "
            f"select={{{own.dimension.name!r}: [...]}}; {BY_POSITION}"
        )


def stand_by(select: Select, model: Sort, axes: tuple[int, ...]) -> Select:
    """One of the same shape that fits any part, for those whose rows are never read."""
    cut = resolve(axes, select, model.shape, model.name)
    return tuple((0,) * n if kept else 0 for n, kept in zip(cut.cell, cut.kept, strict=True))


def _by_position(wanted: labels.Wanted, where: str) -> Pick:
    """As in xarray, a dimension with no coordinate is selected by position."""
    try:
        return arguments.parse_select((wanted,))[0]
    except UsageError:
        raise UsageError(
            f"{where} has no coordinate, so select cannot find {wanted!r:.80} there; give positions"
        ) from None


def _as_pick(positions: Array | range | tuple[int, ...]) -> Pick:
    """A slice where one will do, since that is read and copied faster."""
    if isinstance(positions, range) and positions.step > 0:
        return Span(positions.start, positions.stop, positions.step)
    at = np.asarray(positions, np.int64)
    step = int(at[1] - at[0]) if len(at) > 1 else 1
    if len(at) and step > 0 and (np.diff(at) == step).all():
        return Span(int(at[0]), int(at[-1]) + 1, step)
    return tuple(at.tolist())


def span_bounds(field: Field, sorts: Sorts) -> Array | None:
    """For each part, the first row and the stop that a span of labels leaves, if it is one."""
    if (period := field.period) is None:
        return None
    axis = sorts.axes[-1]
    bounds: Array = np.zeros((len(sorts.all), 2), np.int64)
    filled = {n: sort for n, sort in enumerate(sorts.all) if sort.like is None}
    ends = [end for end in (period.start, period.stop) if end is not None]
    counts = all(isinstance(end, int) for end in ends)
    coordinates = {}
    for number, sort in filled.items():
        dimension, where = sort.dimension(axis), sort.where(axis)
        if counts and not dimension.digest:
            return None
        if dimension.fault or not dimension.digest:
            why = f"as {dimension.fault}" if dimension.fault else "as it has no coordinate"
            raise UsageError(
                f"span cannot find {ends[0]!r} along {where}, {why}; name another axis=, or give "
                "the axis by its number and the span in rows"
            )
        coordinate = coordinates[number] = sorts.found.labels(dimension)
        if counts and coordinate.dtype.kind not in "iuf":
            _check_no_years(ends, coordinate, where)
            continue
        labels.check_order(coordinate, where, "count the span in rows")
        bounds[number] = labels.between(coordinate, period, where)
    if counts and any(each.dtype.kind not in "iuf" for each in coordinates.values()):
        return None
    if coordinates and not np.diff(bounds).any():
        where = filled[min(filled)].where(axis) + " and the parts after it" * (len(filled) > 1)
        error = labels.nothing_between(np.concatenate([*coordinates.values()]), period, where)
        raise MissingLabelError(f"{error}{'. To count rows, give the axis by its number' * counts}")
    bounds = bounds.take(sorts.of_part, axis=0)
    if period.step and len(sorts.axes) == 1:  # It keeps its pace from one part into the next.
        bounds[:, 0] += -offsets(bounds[:, 1] - bounds[:, 0])[:-1] % period.step
    return bounds


def _check_no_years(ends: list[int], coordinate: Array, where: str) -> None:
    if coordinate.dtype.kind == "M" and len(coordinate):
        years = coordinate[[0, -1]].astype("M8[Y]").astype(int) + 1970
        if any(abs(end - years).min() <= 100 for end in ends) and min(ends) >= 1000:
            raise UsageError(
                f"span has {ends[0]}, which could be a year of {where} or a row; write a year as "
                f'"{ends[0]}", or give the axis by its number to count rows'
            )


def row_labels(field: Field, sorts: Sorts) -> Array | None:
    """The coordinate of every stored row, where all parts have one and it is no text."""
    if field.by_position or len(sorts.axes) > 1 or field.offsets is not None:
        return None
    found, units = [], {}
    for sort in sorts.all:
        if sort.like is not None and sorts.axes and not sort.shape[sorts.axes[0]]:
            found.append(np.empty(0))
            continue
        # With no axis, a part is one step, and has its time as a dimension of length 1.
        steps = (n for n, size in enumerate(sort.shape) if size == 1 and sort.dimension(n).is_time)
        axis = sorts.axes[0] if sorts.axes else next(steps, None)
        if axis is None or not (dimension := sort.dimension(axis)).digest:
            return None
        found.append(own := sorts.found.labels(dimension))
        if own.dtype.kind == "S":
            return None
        units["dates" if own.dtype.kind == "M" else dimension.units or "plain numbers"] = sort
    (unit, first), *others = units.items()
    for other, sort in others:
        if not field.continuous:
            return None
        if not same_units(unit, other):
            raise UsageError(
                f"gaps in {field} cannot be found, as its rows count {unit} in {first.name} and "
                f"{other} in {sort.name}; {BY_POSITION}"
            )
    filled = [found[number] for number in sorts.of_part.tolist() if len(found[number])]
    return np.concatenate(filled) if filled else None
