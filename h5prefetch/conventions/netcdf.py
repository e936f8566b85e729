"""netCDF and CF, taken as xarray takes them: packing, times, and dimensions with coordinates.

Dimensions are HDF5's scales and labels, so those of any file are found in the same way.
"""

import re
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, Literal

import numpy as np
from msgspec.structs import replace

from h5prefetch.conventions.meaning import (
    Axis,
    Condition,
    Coordinate,
    Item,
    Matters,
    name_of,
    parent,
    said,
    text,
)
from h5prefetch.model import dtypes
from h5prefetch.model.arrays import Array
from h5prefetch.model.packing import Clock, Packing

Attributes = Mapping[str, Any]

_CHANGING = ("scale_factor", "add_offset", "_Unsigned")
OWN = (
    *(*_CHANGING, "_FillValue", "missing_value"),
    *("units", "calendar", "flag_values", "flag_masks", "flag_meanings", "CLASS", "NAME"),
)
LINKS = ("DIMENSION_LIST", "DIMENSION_LABELS")
LABEL_TYPE = np.dtype("M8[us]")

_MOST_MISSING = 64
_NO_VARIABLE = "This is a netCDF dimension but not a netCDF variable"
_SINCE = re.compile(r"\s*(\w+)\s+since\s+(.*\S)\s*", re.IGNORECASE)
_MOMENT = re.compile(
    r"(?P<year>\d{1,4})(?:-(?P<month>\d\d?)(?:-(?P<day>\d\d?))?|(?P<month2>\d\d)(?P<day2>\d\d))?"
    r"(?:[T ]\s*(?P<hour>\d\d?)(?::(?P<minute>\d\d?)(?::(?P<second>\d\d?)(?:\.(?P<part>\d*))?)?)?)?"
    r"\s*(?:Z|UTC|GMT)?\s*(?:(?P<sign>[-+ ])(?P<hours>\d\d?)(?::?(?P<minutes>\d\d))?)?"
)
_TICKS = {
    name: nanoseconds
    for names, nanoseconds in {
        "day d": 86_400 * 10**9,
        "hour hr h": 3_600 * 10**9,
        "minute min": 60 * 10**9,
        "second sec s": 10**9,
        "millisecond millisec msec ms": 10**6,
        "microsecond microsec usec us": 10**3,
        "nanosecond nsec ns": 1,
    }.items()
    for name in names.split()
}
_SPELLINGS = {
    spelling: names.split()[0]
    for names in (
        *("hPa hectopascal mb mbar millibar", "Pa pascal", "K kelvin degk", "% percent"),
        *("degC celsius degree_celsius degree_c degrees_celsius degrees_c", "V volt"),
        *("m meter metre", "km kilometer kilometre", "s sec second", "h hr hour", "d day"),
        "degree deg degree_north degrees_north degree_n degrees_n degreen degreesn",
        "degree degree_east degrees_east degree_e degrees_e degreee degreese",
    )
    for spelling in names.lower().split()[1:] + names.split()[:1]
}
_MOST_COMPARED = 1 << 14
"""Values of an auxiliary coordinate. Two larger grids differ in their first lines too."""
TIMES = re.compile(r"time|date|step|year|month|day|hour|^t$|expver", re.IGNORECASE)
PLACES = re.compile(r"[xy]|r?(?:lat|lon)|latitude|longitude|easting|northing", re.IGNORECASE)
_QUANTITIES = re.compile(
    r"lev|height|depth|altitude|pressure|isobaric|^z$|band|channel|wave|freq|thresh|ntile|variable",
    re.IGNORECASE,
)
"""Coordinates that say what was measured, as others say where, when or in which run."""
_PROLEPTIC, _MIXED = "proleptic_gregorian", ("standard", "gregorian")
_FIRST_GREGORIAN = (1582, 10, 15)


def packing(attributes: Attributes, stored: np.dtype[Any]) -> Packing:
    """Raises ValueError for attributes that make no sense."""
    scale, offset = (number(attributes, name) for name in ("scale_factor", "add_offset"))
    kind = _real_kind(text(attributes.get("_Unsigned", "")), stored)
    real = np.dtype(f"{kind}{stored.itemsize}") if kind else stored
    fill = _numbers(attributes, "_FillValue")
    if kind and fill.dtype.kind in "iu":
        fill = fill.astype(real)  # It wraps, as the values do.
    codes = [*fill.tolist(), *_numbers(attributes, "missing_value").tolist()]
    single = scale is not None and scale.dtype.char == "f"
    if offset is not None:
        single = single and offset.dtype.char == "f" and stored.name not in ("int32", "uint32")
    found = Packing(
        None if scale is None else float(scale),
        None if offset is None else float(offset),
        single,
        kind,
        tuple(dict.fromkeys(code for code in codes if _can_hold(real, code))),
    )
    try:
        return replace(found, clock=_clock(attributes))
    except ValueError as error:
        return replace(found, fault=str(error))


def units(attributes: Attributes) -> str:
    """With all else that says what a number is: a calendar, or the meanings of flags."""
    found = text(attributes.get("units", "")).strip()
    if _SINCE.fullmatch(found):
        return f"{found} ({_calendar(attributes)})"
    flags = attributes.get("flag_values", attributes.get("flag_masks"))
    if flags is not None and "flag_meanings" in attributes:
        pairs = zip(np.ravel(flags), text(attributes["flag_meanings"]).split(), strict=False)
        return ", ".join(f"{flag} for {word}" for flag, word in sorted(pairs))
    return found


def same_units(one: str, other: str) -> bool:
    """A part that names none is no evidence, and neither is another way of writing a unit."""
    return not (one and other) or one == other or _spelled(one) == _spelled(other)


def _spelled(unit: str) -> str:
    def word(found: re.Match[str]) -> str:
        own = found[0].lower().removesuffix("s") if len(found[0]) > 3 else found[0]
        return _SPELLINGS.get(own, found[0])

    unit = re.sub(r"[A-Za-z_]+", word, re.sub(r"\*\*|\^", "", unit))
    unit = re.sub(r"/ ?([A-Za-z]+)(\d?)", lambda per: f"{per[1]}-{per[2] or 1}", unit)
    return unit.replace(" ", "")


def is_scale(attributes: Attributes) -> bool:
    return text(attributes.get("CLASS", "")) == "DIMENSION_SCALE"


def is_bare_dimension(attributes: Attributes) -> bool:
    """netCDF keeps a dataset with no values for each dimension that has no coordinate."""
    return text(attributes.get("NAME", "")).startswith(_NO_VARIABLE)


def axes(item: Item) -> list[Axis]:
    rank = len(item.shape or ())
    scales: list[Item | None] = [item] if is_scale(item.attributes) else [*item.scales()]
    labels = [text(each) for each in np.ravel(item.attributes.get("DIMENSION_LABELS", ()))]
    if not scales and not labels:
        return []
    scales, labels = (scales + [None] * rank)[:rank], (labels + [""] * rank)[:rank]
    return list(map(_axis, scales, labels))


def bounded(item: Item) -> Item | None:
    """The coordinate whose cells a variable bounds. CF lets that one's units stand for both."""
    if len(item.shape or ()) != 2 or "units" in item.attributes:
        return None
    scale = next(iter(item.scales()), None)
    return scale if name_of(item) in (said(scale, "bounds"), said(scale, "climatology")) else None


def conditions(item: Item, rows: set[int]) -> Iterator[Condition]:
    """Its scalar and auxiliary coordinates, but for times and those along the axes of `rows`."""
    names = said(item, "coordinates").split()
    if not names or (group := parent(item)) is None:
        return
    own = [scale and scale.path for scale in item.scales()]
    for name in names:
        other = None if TIMES.search(name) else group.member(name) or group.member(f"/{name}")
        if other is None or other.dtype.kind not in "iufSO" or is_scale(other.attributes):
            continue
        theirs = [scale.path for scale in other.scales() if scale]
        along = tuple(axis for axis, path in enumerate(own) if path in theirs)
        if not rows.isdisjoint(along) or (found := coordinate(other, _MOST_COMPARED)).is_time:
            continue
        if along:
            matters = Matters.ALWAYS if found.labels.dtype.kind == "S" else Matters.JOINED
        else:
            vertical = "positive" in other.attributes or said(other, "axis") == "Z"
            named = any(map(_QUANTITIES.search, (name, said(other, "standard_name"))))
            measured = vertical or named or _spelled(found.units) in ("Pa", "hPa")
            matters = Matters.ALWAYS if measured else Matters.SERIES
        yield Condition.of(name, found, matters, along)


def coordinate(item: Item, most: int | None = None) -> Coordinate:
    values, unit = np.atleast_1d(item.values(most)), units(item.attributes)
    if values.dtype.kind in "SO":
        if values.ndim == 2 and values.dtype == "S1":  # Text as an array of characters.
            values = np.array([b"".join(row) for row in values])
        return Coordinate(values.astype(bytes))
    values = values.astype(dtypes.native(values.dtype), copy=False)
    if not (_SINCE.match(unit) or any(name in item.attributes for name in _CHANGING)):
        return Coordinate(values, unit)
    try:
        found = packing(item.attributes, values.dtype)
    except ValueError:
        return Coordinate(values, unit)
    if found.clock is not None:
        return Coordinate(found.unpack(values, LABEL_TYPE), is_time=True)
    if found.changes_values:
        scaled = np.dtype(np.float32 if found.single else np.float64)
        values = found.unpack(values, scaled if found.scales else found.real_type(values.dtype))
    return Coordinate(values, unit, bool(found.fault), found.fault)


def time_fault(stored: Array, found: Packing, unit: str, wanted: np.dtype[Any]) -> str:
    """Why some of these stored times cannot be given in the `wanted` type."""
    there = ~np.isnan(found.unpack(stored, np.dtype(float))) & (stored != np.iinfo(np.int64).min)
    times = found.unpack(stored[there], LABEL_TYPE)
    if np.isnat(times).any():
        return f"it holds {stored[there][np.isnat(times)][0]} {unit}, which is no date"
    if _PROLEPTIC not in unit and (times < np.datetime64("1582-10-15")).any():
        return "its dates before 1582-10-15 are in the Julian calendar, which NumPy lacks"
    if (lost := np.isnat(found.unpack(stored[there], wanted))).any():
        return f'{times[lost][0]} is beyond the range of {wanted}: give dtype="datetime64[us]"'
    return ""


def _axis(scale: Item | None, label: str) -> Axis:
    if scale is None or not scale.shape:
        return Axis((label,) if label else ())
    bare = is_bare_dimension(scale.attributes)
    names = label, "" if bare else said(scale, "NAME"), name_of(scale)
    is_list = len(scale.shape) == 1 or (len(scale.shape) == 2 and scale.dtype == "S1")
    usable = is_list and not bare and scale.dtype.kind in "iufSO"
    return Axis(
        tuple(dict.fromkeys(filter(None, names))), partial(coordinate, scale) if usable else None
    )


def _calendar(attributes: Attributes) -> str:
    return text(attributes.get("calendar", "standard")).strip().lower()


def _clock(attributes: Attributes) -> Clock | None:
    """Raises ValueError for times that NumPy cannot hold."""
    if not (since := _SINCE.fullmatch(unit := text(attributes.get("units", "")))):
        return None
    calendar, word = _calendar(attributes), since[1].lower()
    if calendar not in (_PROLEPTIC, *_MIXED):
        raise ValueError(f"its times are in the calendar {calendar!r}, which NumPy lacks")
    tick, moment = (
        _TICKS.get(word) or _TICKS.get(word.removesuffix("s")),
        _MOMENT.fullmatch(since[2]),
    )
    if tick is None or moment is None:
        raise ValueError(f"its units {unit!r} do not count a fixed step since a date")
    part = {name.rstrip("2"): value for name, value in moment.groupdict().items() if value}
    date = int(part["year"]), int(part.get("month", 1)), int(part.get("day", 1))
    hour, minute, second, hours, minutes = (
        int(part.get(name, 0)) for name in ("hour", "minute", "second", "hours", "minutes")
    )
    zone = (60 * hours + minutes) * (-1 if part.get("sign") == "-" else 1)
    days = _days(*date, julian=calendar != _PROLEPTIC and date < _FIRST_GREGORIAN)
    seconds = ((days * 24 + hour) * 60 + minute - zone) * 60 + second
    return Clock(tick, seconds, int(part.get("part", "").ljust(9, "0")[:9]))


def _days(year: int, month: int, day: int, julian: bool) -> int:
    """Since 1970. Years are counted from March, so that a leap day comes last."""
    if not (1 <= month <= 12 and 1 <= day <= 31):
        raise ValueError(f"its units count from {year}-{month}-{day}, which is no date")
    year, month = year - (month < 3), (month + 9) % 12
    days = 365 * year + year // 4 + (153 * month + 2) // 5 + day
    return days - 719_471 if julian else days - year // 100 + year // 400 - 719_469


def _real_kind(unsigned: str, stored: np.dtype[Any]) -> Literal["", "i", "u"]:
    if stored.kind == "i" and unsigned == "true":
        return "u"
    return "i" if stored.kind == "u" and unsigned == "false" else ""


def number(attributes: Attributes, name: str) -> Any:
    if name not in attributes:
        return None
    values = _numbers(attributes, name)
    if len(values) != 1 or not np.isfinite(values[0]):
        raise ValueError(f"{name} is {attributes[name]!r}, and must be one number")
    return values[0]


def _numbers(attributes: Attributes, name: str) -> Array:
    values = np.ravel(value := attributes.get(name, ()))
    if values.dtype.kind not in "iuf" or len(values) > _MOST_MISSING:
        raise ValueError(f"{name} is {value!r}, and must be a number")
    return values


def _can_hold(dtype: np.dtype[Any], value: float) -> bool:
    """A code that no stored value equals marks nothing, and NaN is missing as it is."""
    with np.errstate(all="ignore"):
        return bool(np.array(value).astype(dtype).item() == value)
