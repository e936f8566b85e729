"""Parts are translated to one meaning, or refused. The result is in rows, positions and types."""

from dataclasses import dataclass, replace

import numpy as np

from h5prefetch.dataset import coordinates, unpacking
from h5prefetch.dataset.coordinates import Select
from h5prefetch.dataset.fields import Field
from h5prefetch.dataset.sorts import Agreement, Description, Sort, Sorts
from h5prefetch.dataset.unpacking import Unpacking
from h5prefetch.errors import UsageError
from h5prefetch.model.arrays import Array
from h5prefetch.model.conversion import Reading
from h5prefetch.model.selection import Cut, resolve
from h5prefetch.wire import protocol

_WIDEST = (1 << 31) - 1


@dataclass(frozen=True)
class Columns:
    """Where the columns of a sparse matrix's parts go in a sample."""

    shapes: Array
    """Of each sort's matrix."""
    sample_shape: tuple[int, ...]
    places: Array | None
    """A line for each order that parts have: each column's place, or -1. None if all are there."""
    order: Array
    """By sort: its line."""


@dataclass(frozen=True)
class Translation:
    """Lists go by sort, as `Sorts` has them."""

    sort: Array
    """By part."""
    examples: list[int]
    kinds: list[protocol.Kind]
    axes: tuple[int, ...]
    select: Select
    """That of the parts whose readings have none."""
    selects: list[Select]
    unpacking: Unpacking
    readings: list[Reading]
    bounds: Array | None = None
    """By part: the first row and the stop of a span of labels."""
    row_labels: Array | None = None
    columns: Columns | None = None

    def of_columns(self, found: Description) -> "Translation":
        """For the dataset that has the column of each of a sparse matrix's values."""
        kinds, sort = found.described.kinds, np.array(found.described.kind)
        examples = np.unique(sort, return_index=True)[1].tolist()
        assert self.columns is not None
        # Narrow numbers let the window hold more rows, so each chunk is decoded less often.
        stored = Unpacking(np.dtype("u2" if self.columns.shapes[:, 1].max() < 1 << 16 else "u4"))
        return Translation(
            sort, examples, kinds, (0,), (), [()] * len(kinds), stored, [], self.bounds
        )


def translate(field: Field, found: Description, agreement: Agreement) -> Translation:
    sorts = Sorts(field, found)
    _check_matrix(field, sorts)
    bounds = coordinates.span_bounds(field, sorts)
    has_rows = np.array([not (sorts.is_sparse and not sort.shape[0]) for sort in sorts.all])
    if bounds is not None:
        has_rows = np.bincount(sorts.of_part, bounds[:, 1] > bounds[:, 0]) > 0
    filled = [sort for sort in sorts.all if not sort.like]
    read = [sort for sort, rows in zip(sorts.all, has_rows, strict=True) if rows and not sort.like]
    read = read or filled

    own = coordinates.selects(field, sorts, read, agreement)
    unread = field.select
    if any(select is not field.select for select in own.values()):
        unread = coordinates.stand_by(own[read[0]], read[0], sorts.axes)
    selects = [own.get(sort, unread) for sort in sorts.all]
    columns = _columns(field, sorts, own) if sorts.is_sparse else None
    if columns is not None:
        selects = [()] * len(selects)

    usual = selects[0] if field.labels or columns else field.select
    decided = unpacking.decide(field, sorts, read, agreement)
    readings = [
        Reading(
            None if select == usual else select,
            decided.tables.get(sort, b""),
            sort.meaning.factor if field.unpack else 1.0,
            sort.packing.clock if field.unpack and sort.meaning.bounds_of else None,
            None if _form(sort.kind) == _form(stored) else _form(sort.kind),
        )
        for sort, select, stored in zip(sorts.all, selects, _stored(sorts), strict=True)
    ]
    return Translation(
        sorts.of_part,
        sorts.examples,
        [sort.kind for sort in sorts.all],
        (0,) if sorts.is_sparse else sorts.axes,
        usual,
        selects,
        replace(decided, tables={}),
        readings if set(readings) != {Reading()} else [],
        bounds,
        coordinates.row_labels(field, sorts) if found.meanings else None,
        columns,
    )


def _form(kind: protocol.Kind) -> tuple[tuple[int, ...], str]:
    return kind.shape, kind.dtype


def _stored(sorts: Sorts) -> list[protocol.Kind]:
    described = sorts.found.described
    return [described.kinds[described.kind[part]] for part in sorts.examples]


def _check_matrix(field: Field, sorts: Sorts) -> None:
    first = sorts.all[0]
    if not sorts.is_sparse:
        if field.sparse:
            raise UsageError(
                f"{first.name} is no sparse matrix, so it has no sparse rows; leave out sparse="
            )
        return
    for sort in sorts.all:
        if sort.meaning.by_column:
            raise unpacking.by_column(sort)
        if sort.meaning.matrix is None or sort.shape[1] > _WIDEST:
            raise UsageError(
                f"{sort.name} is no sparse matrix with a shape of up to {_WIDEST:,} columns, as "
                f"other parts of {field} are; give it a Dataset of its own"
            )
    others = field.boxes, field.offsets, field.member, field.ragged or None
    if sorts.axes not in ((0,), (-2,)) or any(each is not None for each in others):
        raise UsageError(
            f"{first.name} is a sparse matrix, whose samples are its rows; leave out axis, boxes, "
            "offsets, member and ragged, and give sparse=True to keep the rows sparse"
        )


def _columns(field: Field, sorts: Sorts, selects: dict[Sort, Select]) -> Columns:
    lines: dict[tuple[Select, int], tuple[int, Cut]] = {}
    order = np.zeros(len(sorts.all), np.int64)
    for number, sort in enumerate(sorts.all):
        if sort not in selects:
            continue
        key = selects[sort], sort.shape[1]
        if key not in lines:
            lines[key] = len(lines), resolve((0,), key[0], sort.shape, sort.name)
        order[number], cut = lines[key]
        shape = next(iter(lines.values()))[1].row_shape
        if cut.row_shape != shape:
            raise UsageError(
                f"{next(iter(selects)).name} has {shape[0]:,} columns, and {sort.name} "
                f"{cut.row_shape[0]:,}, with no names to match them by; crop both with select="
            )
    if field.sparse and not shape:
        raise UsageError(f"{field} selects a single column, which is no matrix; give it in a list")
    shapes = np.array([sort.shape for sort in sorts.all], np.int64)
    if all(cut.picks[0] == range(width) for (_, width), (_, cut) in lines.items()):
        return Columns(shapes, shape, None, order)
    places = np.full((len(lines), max(width for _, width in lines)), -1, np.int32)
    for line, cut in lines.values():
        taken = np.asarray(cut.picks[0], np.int64)
        places[line, taken] = np.arange(len(taken))
        if np.count_nonzero(places[line] >= 0) < len(taken):
            raise UsageError(f"{field} selects a column twice; name each once")
    return Columns(shapes, shape, places, order)
