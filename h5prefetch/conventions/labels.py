"""Finds labels in a coordinate, as xarray's `sel` does, and gaps in it.

`where` always names the coordinate and its dataset, for errors.
"""

import datetime
import difflib
import re
from typing import Any

import numpy as np

from h5prefetch.errors import ArgumentTypeError, MissingLabelError, UsageError
from h5prefetch.model.arrays import Array, find
from h5prefetch.user import arguments

Label = str | int | float | np.datetime64
Wanted = Label | tuple[Label, ...] | slice

_SHOWN = 3


def parse(given: Any, argument: str) -> Wanted:
    """What a user wrote, in plain values."""
    if isinstance(given, slice):
        return parse_slice(given, argument)
    if hasattr(given, "__array__") and not isinstance(given, np.generic):
        given = np.asarray(given)[()]
    if not arguments.is_list(given):
        return _label(given, argument)
    return tuple(_label(each, argument) for each in given)


def parse_slice(given: slice, argument: str) -> slice:
    start, stop = (
        end if end is None else _label(end, argument) for end in (given.start, given.stop)
    )
    if given.step is not None and not (hasattr(given.step, "__index__") and given.step > 0):
        raise UsageError(f"{argument} has the step {given.step!r}; give a positive integer")
    return slice(start, stop, None if given.step is None else int(given.step))


def _label(value: Any, argument: str) -> Label:
    if isinstance(value, datetime.datetime) and value.tzinfo:
        value = value.astimezone(datetime.UTC).replace(tzinfo=None)
    if isinstance(value, datetime.date | np.datetime64):
        return np.datetime64(str(value), "us")
    value = value.item() if isinstance(value, np.generic) else value
    value = value.decode(errors="surrogateescape") if isinstance(value, bytes) else value
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise ArgumentTypeError(
            f"{argument} has {value!r:.80}; a label is a number, a name or a date"
        )
    return value


def select(labels: Array, wanted: Wanted, where: str) -> Array | int:
    """Positions. A single label gives one, unless it is a date that covers several."""
    if isinstance(wanted, tuple):
        return positions(labels, _typed(wanted, labels, where), where)
    if not isinstance(wanted, slice):
        if not _covers_several(labels, wanted, where):
            return int(positions(labels, _typed((wanted,), labels, where), where)[0])
        wanted = slice(wanted, wanted)
    first, stop = between(labels, wanted, where)
    if first == stop:
        raise nothing_between(labels, wanted, where)
    return np.arange(first, stop, wanted.step)


def positions(labels: Array, wanted: Array, where: str, remedy: str = "") -> Array:
    """Of each of `wanted`, which must be there once."""
    if not len(wanted):
        return np.empty(0, np.int64)
    labels, wanted = comparable(labels, wanted)
    order = labels.argsort(kind="stable")
    ordered = labels[order]
    at, there = find(ordered, wanted) if len(labels) else (order, np.zeros(len(wanted), bool))
    if not there.all():
        absent, more = wanted[~there][0], np.count_nonzero(~there) - 1
        raise MissingLabelError(
            f"{where} has no {shown(absent)}{f', and lacks {more:,} more' * bool(more)}; "
            f"{_near(ordered, absent)}{remedy}"
        )
    if (twice := ordered.searchsorted(wanted, "right") - at > 1).any():
        raise UsageError(
            f"{where} repeats {shown(wanted[twice][0])}, so that label names no one position; "
            f"make the labels unique, or select by position{remedy}"
        )
    return order[at]


def comparable(one: Array, other: Array) -> tuple[Array, Array]:
    """A grid is the same in single and in double precision."""
    if one.dtype.kind == other.dtype.kind == "f":
        narrow = min(one.dtype, other.dtype, key=lambda dtype: dtype.itemsize)
        return one.astype(narrow, copy=False), other.astype(narrow, copy=False)
    if one.dtype.kind != other.dtype.kind and {one.dtype.kind, other.dtype.kind} & set("SM"):
        return one.astype(bytes), other.astype(bytes)
    return one, other


def are_same(one: Array, other: Array) -> bool:
    return np.array_equal(
        *comparable(one, other), equal_nan=one.dtype.kind == other.dtype.kind == "f"
    )


def are_same_set(one: Array, other: Array) -> bool:
    return len(one) == len(other) and are_same(np.sort(one), np.sort(other))


def first_difference(one: Array, other: Array) -> int:
    count = min(len(one), len(other))
    return int(np.append(np.not_equal(*comparable(one[:count], other[:count])), True).argmax())


def are_tiles(one: Array, other: Array) -> bool:
    """Whether two pieces of one grid. All longitudes, from another meridian on, are no piece."""
    if len(one) != len(other) or len(one) < 2 or not {one.dtype.kind, other.dtype.kind} <= {*"iuf"}:
        return False
    steps = np.diff(np.array([one, other], float))
    globe = np.isclose(abs(steps[0].mean()) * len(one), 360)
    return np.allclose(steps[0], steps[1], rtol=0.01) and not globe


def are_opposed(one: Array, other: Array) -> bool:
    """Whether they cover a stretch in common, in opposite directions."""
    if any(len(a) < 2 or a.dtype.kind not in "iuf" or disorder(a) for a in (one, other)):
        return False
    overlap = max(one.min(), other.min()) < min(one.max(), other.max())
    return bool(overlap and (one[0] < one[1]) != (other[0] < other[1]))


def between(labels: Array, wanted: slice, where: str) -> tuple[int, int]:
    """The first position, and the one after the last. Both ends count."""
    ends = [wanted.start, wanted.stop]
    if ends == [None, None]:
        return 0, len(labels)
    falling = check_order(labels, where)
    if len(labels) == 1 and None not in ends:
        falling = bool(_period(ends[0], labels, where)[0] > _period(ends[1], labels, where)[1])
    low, high = ends[::-1] if falling else ends
    inside = np.ones(len(labels), bool)
    if low is not None:
        inside &= labels >= _period(low, labels, where)[0]
    if high is not None:
        inside &= labels <= _period(high, labels, where)[1]
    at = np.flatnonzero(inside)
    return (int(at[0]), int(at[-1]) + 1) if len(at) else (0, 0)


def nothing_between(labels: Array, wanted: slice, where: str) -> MissingLabelError:
    start, stop = (each if each is None else shown(each) for each in (wanted.start, wanted.stop))
    return MissingLabelError(
        f"{where} has nothing from {start or 'its start'} to {stop or 'its end'}; it runs "
        f"{extent(labels)}, and a slice must run the same way"
    )


def check_order(labels: Array, where: str, remedy: str = "give a list of labels") -> bool:
    """Whether they fall. They have to do that, or rise."""
    if (at := disorder(labels)) is not None:
        raise UsageError(f"{where} {disorder_at(labels, at)}; mend the file, or {remedy}")
    return len(labels) > 1 and bool(labels[1] < labels[0])


def disorder(labels: Array, free: Array | None = None) -> int | None:
    """The first position that breaks the order of most, but for those that are `free`."""
    rises, falls = labels[1:] > labels[:-1], labels[1:] < labels[:-1]
    # Time runs forwards, however few steps show it.
    rising = rises.sum() >= falls.sum() or (labels.dtype.kind == "M" and not falls.all())
    bad = np.flatnonzero(~(rises if rising else falls)) + 1
    bad = bad if free is None else np.setdiff1d(bad, free)
    return int(bad[0]) if len(bad) else None


def disorder_at(labels: Array, at: int) -> str:
    if (labels[:at] == labels[at]).any():
        return f"repeats {shown(labels[at])}"
    return f"is out of order: {shown(labels[at])} follows {shown(labels[at - 1])}"


def gaps(labels: Array, kept: Array, step: int) -> Array:
    """Where one of the `kept` labels is not `step` usual steps after the one before it.

    The usual step is a short one among those of `labels`. Months and jitter may miss it by half.
    """
    steps = abs(np.diff(labels.astype(np.int64) if labels.dtype.kind in "Mu" else labels))
    if not len(steps := steps[steps > 0]):
        return np.empty(0, np.int64)
    usual = np.partition(steps, at := (len(steps) - 1) // 4)[at]
    taken: Array = abs(np.diff(kept.astype(np.int64) if kept.dtype.kind in "Mu" else kept))
    return np.flatnonzero(~(abs(taken - step * float(usual)) < usual / 2)) + 1


def shown(label: Any) -> str:
    if isinstance(label, np.datetime64):
        return str(np.datetime_as_string(label, "auto"))
    if isinstance(label, bytes):
        return repr(label.decode(errors="replace"))
    return repr(label) if isinstance(label, str) else str(label)


def extent(labels: Array) -> str:
    return f"from {shown(labels[0])} to {shown(labels[-1])}" if len(labels) else "over nothing"


def listed(labels: Array, most: int = 2 * _SHOWN) -> str:
    return ", ".join(map(shown, labels[:most])) + ", ..." * (len(labels) > most)


def _near(ordered: Array, absent: Any) -> str:
    if not len(ordered):
        return "it is empty"
    if ordered.dtype.kind != "S":
        at = int(ordered.searchsorted(absent))
        return f"the nearest: {listed(ordered[max(0, at - 1) : at + 1])}"
    names = {each.decode(errors="replace").lower(): each for each in ordered.tolist()}
    near = difflib.get_close_matches(absent.decode(errors="replace").lower(), names, _SHOWN)
    if near:
        return f"did you mean {' or '.join(shown(names[each]) for each in near)}?"
    return f"it has {listed(ordered)}"


def _typed(wanted: tuple[Label, ...], labels: Array, where: str) -> Array:
    return np.array([_period(each, labels, where)[0] for each in wanted])


def _period(label: Label, labels: Array, where: str) -> tuple[Any, Any]:
    """The first and the last value that a label covers: "2019" is all of that year."""
    kind, value = labels.dtype.kind, None
    if kind == "M" and isinstance(label, str):
        date = _date(label, where)
        return date.astype(labels.dtype), (date + 1).astype(labels.dtype) - 1
    if kind == "S" and isinstance(label, str):
        value = label.encode(errors="surrogateescape")
    if kind == "M" and isinstance(label, np.datetime64):
        return label, label
    if kind in "biuf" and isinstance(label, int | float):
        number = labels.dtype.type(label) if kind == "f" else label
        return number, number
    if value is None:
        holds = {"M": 'dates, which are given as "2019-12-20"', "S": "names"}.get(kind, "numbers")
        raise UsageError(
            f"{shown(label)} is no label of {where}, which holds {holds}: {listed(labels)}"
        )
    return value, value


def _date(label: str, where: str) -> np.datetime64:
    text = re.sub(r"^(\d{4})(\d\d)(\d\d)\b", r"\1-\2-\3", label.strip().removesuffix("Z"))
    text = re.sub(r"(?<=[-/])(\d)(?!\d)", r"0\1", text).replace("/", "-")
    try:
        if re.fullmatch(r"\d{4}(-\d\d){0,2}([T ][\d:.]{2,15})?", text):
            return np.datetime64(text)
    except ValueError:
        pass
    raise UsageError(
        f'{label!r} is no date, and {where} holds dates; write "2019", "2019-12-20" or '
        '"2019-12-20T06:00", in UTC'
    )


def _covers_several(labels: Array, label: Label, where: str) -> bool:
    if labels.dtype.kind != "M" or not isinstance(label, str):
        return False
    dtype = _date(label, where).dtype
    return np.datetime_data(dtype)[0] in ("Y", "M") or bool((labels.astype(dtype) != labels).any())
