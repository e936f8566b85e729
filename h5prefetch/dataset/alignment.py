"""How fields line up row by row, and which rows are left as samples.

*Common rows* are the count that all fields share. A `RowMap` takes them to one field's own rows,
and `Samples` takes sample numbers to them.
"""

from dataclasses import dataclass

import numpy as np

from h5prefetch.conventions import labels
from h5prefetch.dataset.fields import Attr, Field
from h5prefetch.dataset.parts import Parts
from h5prefetch.dataset.sorts import BY_POSITION
from h5prefetch.errors import OutOfRangeError, UsageError
from h5prefetch.model.arrays import Array, distinct, offsets, ranges

_PACE_ROWS = 8
"""So many rows with a gap after each are a part with a pace of its own."""

Runs = tuple[Array, Array]
"""Sorted, disjoint ranges of rows: their starts and their stops."""


@dataclass(frozen=True)
class RowMap:
    """With neither member, a field's rows are the common rows."""

    rows: Array | None = None
    part_starts: Array | None = None
    """The field's row `i` stands beside the common rows from `part_starts[i]` on."""

    def __call__(self, common: Array) -> Array:
        if self.rows is not None:
            return self.rows[common]
        if self.part_starts is not None:
            return self.part_starts.searchsorted(common, "right") - 1
        return common

    def first_common_rows(self, own: Array) -> Array:
        """The first common row beside each of these rows or a later one."""
        if self.rows is not None:
            return np.maximum.accumulate(self.rows).searchsorted(own)
        return own if self.part_starts is None else self.part_starts[own]

    @property
    def is_identity(self) -> bool:
        return self.rows is None and self.part_starts is None


class Samples:
    """The common rows that no field has dropped, numbered from 0."""

    def __init__(self, rows: int, kept: list[Runs]) -> None:
        self._starts, stops = _intersect([(np.array([0]), np.array([rows])), *kept])
        self._firsts = offsets(stops - self._starts)
        self.count = int(self._firsts[-1])

    def rows(self, samples: Array) -> Array:
        if len(self._starts) <= 1:
            return samples + self._starts[0] if self._starts.any() else samples
        run = self._firsts.searchsorted(samples, "right") - 1
        return samples - self._firsts[run] + self._starts[run]  # type: ignore[no-any-return]

    def before(self, rows: Array) -> Array:
        """How many samples lie before each of these common rows."""
        if not self.count:
            return np.zeros_like(rows)
        run = (self._starts.searchsorted(rows, "right") - 1).clip(0)
        inside = (rows - self._starts[run]).clip(0, np.diff(self._firsts)[run])
        return self._firsts[run] + inside  # type: ignore[no-any-return]


class RowWindows:
    """A field's window, and the stretches of rows that it may not leave."""

    def __init__(self, parts: Parts, episodes: Array | None) -> None:
        assert parts.field.window is not None
        self.offsets = parts.field.window
        edges, self.gaps = parts.starts, np.empty(0, np.int64)
        if parts.field.continuous:
            _check_one_series(parts)
            if not parts.field.by_position:
                self.gaps = _gaps(parts, episodes)
            edges = np.append(edges[[0, -1]], self.gaps)
        elif len(parts.field.axes) > 1:
            shapes = parts.spans.shapes
            edges = offsets(np.repeat(shapes[:, -1], shapes[:, :-1].prod(axis=1)))
        self._edges = distinct(edges) if episodes is None else distinct(edges, episodes)

    def spread(self, rows: Array) -> tuple[Array, Array]:
        """For each row, those of its window, moved inside the stretch; and which were inside."""
        stretch = self._edges.searchsorted(rows, "right")
        wanted = rows[:, None] + self.offsets
        low, high = self._edges[stretch - 1, None], self._edges[stretch, None] - 1
        inside = np.minimum(np.maximum(wanted, low), high)
        return inside, inside == wanted

    def ends(self, rows: Array) -> tuple[Array, Array]:
        """The first and the last row that each one's window takes."""
        stretch = self._edges.searchsorted(rows, "right")
        low, high = self._edges[stretch - 1], self._edges[stretch] - 1
        first, last = ((rows + n).clip(low, high) for n in (self.offsets.min(), self.offsets.max()))
        return first, last

    def whole(self, row_map: RowMap) -> Runs:
        """The common rows whose windows need no filling."""
        starts = self._edges[:-1] + max(0, -int(self.offsets.min()))
        stops = self._edges[1:] - max(0, int(self.offsets.max()))
        starts, stops = starts[starts < stops], stops[starts < stops]
        if row_map.rows is None:
            return starts, stops
        rows = row_map.rows
        kept = starts.searchsorted(rows, "right") > stops.searchsorted(rows, "right")
        changes = np.flatnonzero(np.diff(kept, prepend=False, append=False))
        return changes[::2], changes[1::2]


def _gaps(parts: Parts, episodes: Array | None) -> Array:
    """The rows that do not follow on the one before: in the coordinate, or else as stored."""
    step = (parts.field.span and parts.field.span[-1].step) or 1
    if (found := parts.row_labels()) is None:
        starts = parts.spans.starts
        starts = distinct(starts[(starts > 0) & (starts < parts.rows)])
        gaps: Array = starts[parts.spans.stored(starts) - parts.spans.stored(starts - 1) != step]
        return gaps
    stored, kept = found
    if (at := labels.disorder(kept, episodes)) is not None:
        before, own = (parts.name(part) for part in parts.part_of(np.array([at - 1, at])))
        raise UsageError(
            f"{parts.field} is no one series: its coordinate {labels.disorder_at(kept, at)}, in "
            f"{own}{f', after {before}' * (before != own)}. Give each step once and the files in "
            f"order, or leave out continuous=; {BY_POSITION}"
        )
    gaps = labels.gaps(stored, kept, step)
    lengths = np.diff(parts.starts)
    inner = np.bincount(parts.part_of(np.setdiff1d(gaps, parts.starts)), minlength=len(parts))
    for part in np.flatnonzero((lengths >= _PACE_ROWS) & (inner == lengths - 1))[:1].tolist():
        raise UsageError(
            f"{parts.field} is no one series: {parts.name(part)} takes other steps than the rest, "
            f"as {labels.listed(kept[parts.starts[part] :], 3)}. Leave it out with span=, or give "
            f"it a Dataset of its own; {BY_POSITION}"
        )
    return gaps


def _check_one_series(parts: Parts) -> None:
    if parts.columns is not None:
        return
    for kind, part in enumerate(parts.examples):
        if parts.row_shapes[kind] != parts.row_shapes[0]:
            raise UsageError(
                f"a row of {parts.name(0)} has shape {parts.row_shapes[0]}, and one of "
                f"{parts.name(part)} {parts.row_shapes[kind]}, so no window can hold both; crop "
                "them alike with select=, or leave out continuous="
            )
    if parts.widths is not None:
        raise UsageError(
            f"the parts of {parts} have elements of unlike sizes, so no window can hold both; "
            "leave out ragged= or continuous="
        )


def common_rows(fields: list[Parts], wholes: list[tuple[str, int]], given: dict[str, int]) -> int:
    """The number of common rows.

    Args:
        wholes: The part counts of fields that repeat.
        given: Other counts that must agree, under the words that say so.
    """
    lengths = {}
    for parts in fields:
        rows = parts.field.rows
        if rows is None:
            lengths[f"{parts} has {parts.rows} rows"] = parts.rows
            continue
        if len(rows) and not (rows.min() >= 0 and rows.max() < parts.rows):
            bad = rows.min() if rows.min() < 0 else rows.max()
            raise OutOfRangeError(
                f"rows= of {parts.field} holds {bad}, but that field has {parts.rows} rows; keep "
                f"it within 0 to {parts.rows - 1}"
            )
        lengths[f"rows= of {parts.field} has {len(rows)} entries"] = len(rows)
    if not fields:
        lengths = {f"{name} has {count} parts": count for name, count in wholes if count > 1}
    lengths |= given
    if not lengths and not wholes:
        raise UsageError("no field says how many samples there are; give the Dataset a length=")
    first = next(iter(lengths), "")
    for other, count in lengths.items():
        if count != lengths[first]:
            raise UsageError(
                f"fields must line up row by row, but {first} and {other}; check each field's "
                "axis and files, or say how they line up with rows="
            )
    return lengths.get(first, 1)


def repeat_map(
    name: str,
    files: tuple[bytes, ...],
    file: Array,
    fields: list[Parts],
    rows: int,
    episodes: dict[Field, Array],
) -> RowMap:
    """Line up a field whose parts are single values. `file` holds the file of each part."""
    count = len(file)
    if count == 1:
        return RowMap(part_starts=np.zeros(1, np.int64))
    plain = [parts for parts in fields if parts.field.rows is None]
    for parts in plain:
        for starts in (parts.starts, parts.cut_at(episodes.get(parts.field))[0]):
            if len(starts) - 1 == count:
                return RowMap(part_starts=starts[:-1])
    for parts in plain:
        if parts.lookup.files == files and np.array_equal(file, np.arange(len(files))):
            return RowMap(part_starts=parts.starts[parts.file.searchsorted(file)])
    if count == rows:
        return RowMap()
    for parts in fields:
        if parts.field.rows is not None and len(parts) == count:
            return RowMap(rows=parts.part_of(parts.field.rows))
    if not fields:
        raise UsageError(f"{name} has {count} parts, but there are {rows} samples; give it rows=")
    raise UsageError(
        f"{name} has {count} parts, but {fields[0].field} has {len(fields[0])} parts and {rows} "
        "rows; it needs one part, or one for each part, episode, file or row of that field"
    )


def attribute_map(
    attr: Attr,
    files: tuple[bytes, ...],
    file: Array,
    fields: list[Parts],
    episodes: dict[Field, Array],
) -> RowMap:
    """Line up an attribute that has `rows`, which are those of a field with the same parts.

    Numbers that no such field shares, and that all could be parts, are parts, as with `axis=None`.
    """
    rows = attr.rows
    assert rows is not None
    found = [(p, owner_starts(p, episodes.get(p.field), files, file)) for p in fields]
    beside = [(parts, starts) for parts, starts in found if starts is not None]
    beside.sort(key=lambda pair: pair[0].field.patterns != attr.patterns)
    sharing = [
        pair
        for pair in beside
        if pair[0].field.rows is not None and np.array_equal(pair[0].field.rows, rows)
    ]
    starts, owner = np.arange(len(file) + 1), f"it has {len(file)} parts"
    if sharing or (beside and rows.max(initial=0) >= len(file)):
        parts, starts = (sharing or beside)[0]
        owner = f"{parts.field} has {parts.rows} rows"
    if len(bad := rows[(rows < 0) | (rows >= starts[-1])]):
        raise OutOfRangeError(
            f"rows= of {attr} holds {bad[0]}, but {owner}; keep it within 0 to {starts[-1] - 1}"
        )
    return RowMap(rows=starts.searchsorted(rows, "right") - 1)


def owner_starts(
    parts: Parts, episodes: Array | None, files: tuple[bytes, ...], file: Array
) -> Array | None:
    """Where a field's rows start for each single value, if it has a part, episode or file each."""
    if len(file) == 1:
        return parts.starts[[0, -1]]
    for starts in (parts.starts, parts.cut_at(episodes)[0]):
        if len(starts) - 1 == len(file):
            return starts
    if parts.lookup.files == files and np.array_equal(file, np.arange(len(files))):
        return parts.starts[parts.file.searchsorted(np.arange(len(files) + 1))]
    return None


def cut_episodes(
    episodes: Array | None, with_rows: list[Parts], boxed: list[Parts]
) -> dict[Field, Array]:
    """Episodes cut the fields whose rows they count, and a span then applies to each episode."""
    fields = with_rows + boxed
    if episodes is None or not fields:
        return {}
    plain = [parts for parts in with_rows if parts.field.rows is None]
    counted = min(plain, key=lambda parts: parts.field.span is not None, default=fields[0])
    rows, result = int(counted.stored_starts[-1]), {}
    _check_episodes(episodes, rows)
    for parts in fields:
        field, stored = parts.field, parts.stored_starts[-1]
        if field.span is not None and stored == rows:
            result[field] = (
                parts.span_each(episodes)
                if len(field.axes) == 1
                else parts.spans.before(episodes[episodes < rows])
            )
        elif parts.rows == rows:
            result[field] = episodes
    return result


def _check_episodes(episodes: Array, rows: int) -> None:
    if (np.diff(episodes) < 0).any() or ((episodes < 0) | (episodes > rows)).any():
        raise UsageError(
            f"episodes must be the first row of each episode: ascending, and from 0 to {rows}; "
            "from lengths, make it with np.cumsum"
        )


def block_starts(starts: Array, sizes: Array) -> Array:
    """Cut the stretches between `starts` into blocks of each one's size."""
    counts = -(-np.diff(starts) // sizes)
    serial = ranges(np.zeros_like(counts), counts)
    return serial * sizes.repeat(counts) + starts[:-1].repeat(counts)  # type: ignore[no-any-return]


def _intersect(all_runs: list[Runs]) -> Runs:
    edges = np.concatenate([each for runs in all_runs for each in runs])
    steps = np.concatenate([np.full(len(a), step) for a, _ in all_runs for step in (1, -1)])
    order = np.lexsort((steps, edges))
    edges, depth = edges[order], steps[order].cumsum()
    inside = np.flatnonzero(depth[:-1] == len(all_runs))
    return edges[inside], edges[inside + 1]
