"""NWB: series in physical units, and the indexes of ragged columns."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from h5prefetch.conventions import netcdf
from h5prefetch.conventions.meaning import (
    Axis,
    Condition,
    Coordinate,
    Item,
    Matters,
    name_of,
    parent,
    said,
)
from h5prefetch.model.arrays import Array
from h5prefetch.model.packing import Packing

OWN = ("conversion", "offset", "unit")
TYPE_ATTRIBUTES, INDEX = ("neurodata_type", "data_type"), "VectorIndex"
_MOST_NESTING = 8
_PACE_STEPS = 8


def is_series(attributes: netcdf.Attributes) -> bool:
    """Other files have an `offset` too, so it counts only beside these."""
    return "conversion" in attributes and "unit" in attributes


def packing(attributes: netcdf.Attributes) -> Packing:
    scale, offset = (float(netcdf.number(attributes, name) or 0) for name in OWN[:2])
    return Packing(None if scale == 1 else scale, offset or None)


def axes(data: Item) -> list[Axis]:
    times = _beside(data, "timestamps")
    found = [Axis(("time",), partial(_seconds, times) if times else None)]
    if ids := _of_electrodes(data, "id"):
        found.append(Axis(("electrode",), ids))
    return found


def conditions(data: Item, rows: set[int]) -> Iterator[Condition]:
    if 1 not in rows and (locations := _of_electrodes(data, "location")):
        yield Condition.of("electrodes/location", locations(), Matters.JOINED, (1,))


def rate(data: Item) -> float:
    """By its first timestamps if it has those, and 0 if they keep no pace."""
    if times := _beside(data, "timestamps"):
        steps = np.diff(times.values(_PACE_STEPS + 1).astype(float))
        regular = len(steps) == _PACE_STEPS and np.ptp(steps) < steps.mean() / 100
        return 1 / float(steps.mean()) if regular else 0.0
    group = parent(data)
    start = group and group.member("starting_time")
    found = np.ravel(start.attributes.get("rate", ()) if start else ())
    return float(found[0]) if len(found) and found.dtype.kind in "iuf" else 0.0


def _of_electrodes(data: Item, name: str) -> Callable[[], Coordinate] | None:
    """A column of the table of electrodes, for each of a series' channels."""
    region = _beside(data, "electrodes")
    if region is None or region.shape != (data.shape or ())[1:2]:
        return None
    table = region.referent("table")
    column = table and table.member(name)
    if column is None or len(column.shape or ()) != 1 or column.shape == (0,):
        return None
    return lambda: Coordinate(netcdf.coordinate(column).labels.take(region.values(), mode="clip"))


def channel_factor(data: Item) -> tuple[float, str]:
    """The further conversion that all channels share, or why there is none."""
    if (factors := _beside(data, "channel_conversion")) is None:
        return 1.0, ""
    values = factors.values()
    if (values == values[0]).all():
        return float(values[0]), ""
    return 1.0, (
        f"{factors.path!r} has another factor for each channel: read that with axis=None, and "
        "multiply by it and by conversion in a transform"
    )


def is_index(item: Item | None) -> bool:
    return any(said(item, name) == INDEX for name in TYPE_ATTRIBUTES)


def index_of(column: bytes) -> bytes:
    return column + b"_index"


def offsets(index: Item) -> Array:
    """An index holds where each row ends. One of another index counts that one's rows."""
    edges = np.append(0, index.values().astype(np.int64))
    for _ in range(_MOST_NESTING):
        if (inner := index.referent("target")) is None or not is_index(inner):
            break
        index, edges = inner, np.append(0, inner.values().astype(np.int64)).take(edges, mode="clip")
    return edges


def _beside(data: Item, name: str) -> Item | None:
    group = parent(data) if name_of(data) == "data" else None
    found = group and group.member(name)
    return found if found and len(found.shape or ()) == 1 and found.shape != (0,) else None


def _seconds(times: Item) -> Coordinate:
    return Coordinate(times.values().astype(float), "seconds", is_time=True)
