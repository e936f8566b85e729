"""Where pieces go, and the first path there: copies out of finished bands in memory."""

from dataclasses import dataclass

import numpy as np

from h5prefetch.model.arrays import Array
from h5prefetch.native import kernel, runs
from h5prefetch.native.records import Link
from h5prefetch.planner import tuning
from h5prefetch.planner.demand import Pieces, RowPlaces
from h5prefetch.planner.table import Table
from h5prefetch.system.memory import Region


@dataclass(slots=True)
class Destination:
    """Pieces, sorted by unit, and the memory that their places are in."""

    pieces: Pieces
    memory: Region
    boxes: bool = False
    repeat_edges: bool = False

    @property
    def mode(self) -> int:
        return Link.BOXES + self.repeat_edges if self.boxes else Link.ROWS


def as_numbers(values: Array) -> Array:
    """As the C takes them."""
    return np.ascontiguousarray(values, np.int64)


def box_links(forms: Array, starts: Array, repeat_edges: bool) -> Array:
    """One for each box, whose block has one of these forms and starts."""
    links = np.zeros((len(starts), Link.COLUMNS), np.int64)
    links[:, Link.AT], links[:, Link.FORM] = starts, forms
    links[:, Link.MODE] = Link.BOXES + repeat_edges
    links[:, Link.FIRST] = numbers = np.arange(len(starts))
    links[:, Link.STOP] = numbers + 1
    return links


def from_bands(
    table: Table, pieces: Pieces, starts: Array, source: Array, target: Array, repeat_edges: bool
) -> None:
    """Each piece's band begins at one of `starts` in the source."""
    places = as_numbers(pieces.place)
    if not table.boxes:
        size = table.uniform_bytes or table.row_bytes[table.part_of_unit(pieces.unit)]
        runs.copy(source, starts + as_numbers(pieces.position) * size, target, places, size)
        return
    (part, band, _), forms = table.bands_of(pieces.unit), table.forms.of_bands
    links = box_links(forms.start[part], starts, repeat_edges)
    links[:, Link.NUMBER] = band
    kernel.loops.place(forms.numbers, links, as_numbers(pieces.position), places, target, source)


def clear(table: Table, rows: RowPlaces, memory: Region) -> None:
    size = table.uniform_bytes
    if 0 < size <= tuning.TEMPORARY_BYTES:
        zero = np.zeros(size, np.uint8)
        runs.copy(zero, np.zeros_like(rows.place), memory.bytes, rows.place, size)
        return
    for place, size in zip(rows.place.tolist(), table.row_bytes[rows.part].tolist(), strict=True):
        memory.view(place, size).fill(0)
