"""How fields line up row by row: the steps of `rows.py` are worked out here, once."""

import numpy as np

from h5prefetch.conventions import labels
from h5prefetch.dataset.fields import Attr, Field
from h5prefetch.dataset.findings import Findings, Recipe
from h5prefetch.dataset.parts import Parts
from h5prefetch.dataset.rows import RowMap, RowWindows, Samples
from h5prefetch.dataset.sorts import BY_POSITION
from h5prefetch.errors import OutOfRangeError, UsageError
from h5prefetch.model.arrays import Array, distinct

_PACE_ROWS = 8
"""So many rows with a gap after each are a part with a pace of its own."""


class Alignment:
    """A field has rows, or boxes, or *single values*: one for each part, which repeat."""

    def __init__(self, recipe: Recipe, found: Findings) -> None:
        self._lookups, every = recipe.lookups, found.parts.values()
        self._singles: dict[Field | Attr, Array] = {
            parts.field: parts.file for parts in every if _is_single(parts.field)
        } | {attr: np.array(each.file) for attr, each in found.attributes.items()}
        """The file of each part."""
        self.with_rows = [p for p in every if p.field.boxes is None and not _is_single(p.field)]
        self.plain = [parts for parts in self.with_rows if parts.field.rows is None]
        """Those whose rows are the common rows."""
        boxed = [p for p in every if p.field.boxes is not None and len(p.field.axes) == 1]
        self.episodes = self._cut_episodes(recipe.episodes, self.with_rows + boxed)
        self.common_rows = self._count(recipe.length)
        self.row_maps: dict[Field | Attr, RowMap] = {
            parts.field: RowMap(parts.field.rows) for parts in self.with_rows
        }
        for leaf in self._singles:
            placed = isinstance(leaf, Attr) and leaf.rows is not None
            self.row_maps[leaf] = self._placed(leaf) if placed else self._repeated(leaf)
        self.windows = {
            field: _windows(parts, self.episodes.get(field))
            for field, parts in found.parts.items()
            if field.window is not None
        }
        kept = [own.whole(self.row_maps[f]) for f, own in self.windows.items() if f.edge == "drop"]
        self.samples = Samples(self.common_rows, kept)

    def starts_beside(self, leaf: Field | Attr, parts: Parts) -> Array | None:
        """Where a field's rows start for each value, if it has a part, episode or file for each."""
        file, files = self._singles[leaf], self._lookups[leaf].files
        if len(file) == 1:
            return parts.starts[[0, -1]]
        for starts in (parts.starts, parts.cut_at(self.episodes.get(parts.field))[0]):
            if len(starts) - 1 == len(file):
                return starts
        if parts.lookup.files == files and np.array_equal(file, np.arange(len(files))):
            return parts.starts[parts.file.searchsorted(np.arange(len(files) + 1))]
        return None

    def _cut_episodes(self, episodes: Array | None, fields: list[Parts]) -> dict[Field, Array]:
        """Episodes cut the fields whose rows they count, and a span then applies to each."""
        if episodes is None or not fields:
            return {}
        counted = min(self.plain, key=lambda parts: parts.field.span is not None, default=fields[0])
        rows, result = int(counted.stored_starts[-1]), {}
        if (np.diff(episodes) < 0).any() or ((episodes < 0) | (episodes > rows)).any():
            raise UsageError(
                f"episodes must be the first row of each episode: ascending, and from 0 to {rows}; "
                "from lengths, make it with np.cumsum"
            )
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

    def _count(self, length: int | None) -> int:
        """The common rows. All that gives their number is listed, under the words that say so."""
        counts = {}
        for parts in self.with_rows:
            if (rows := parts.field.rows) is None:
                counts[f"{parts} has {parts.rows} rows"] = parts.rows
            else:
                _check_rows(parts.field, rows, parts.rows, f"that field has {parts.rows} rows")
                counts[f"rows= of {parts.field} has {len(rows)} entries"] = len(rows)
        for leaf, file in self._singles.items():
            if leaf.rows is not None:
                counts[f"rows= of {leaf} has {len(leaf.rows)} entries"] = len(leaf.rows)
            elif len(file) > 1 and not self.with_rows:
                counts[f"{leaf} has {len(file)} parts"] = len(file)
        if length is not None:
            counts[f"length is {length}"] = length
        if not counts and not self._singles:
            raise UsageError("no field says how many samples there are; give the Dataset a length=")
        first = next(iter(counts), "")
        for other, count in counts.items():
            if count != counts[first]:
                raise UsageError(
                    f"fields must line up row by row, but {first} and {other}; check each field's "
                    "axis and files, or say how they line up with rows="
                )
        return counts.get(first, 1)

    def _repeated(self, leaf: Field | Attr) -> RowMap:
        """For single values without `rows`."""
        count, rows = len(self._singles[leaf]), self.common_rows
        if count == 1:
            return RowMap(part_starts=np.zeros(1, np.int64))
        for parts in self.plain:
            if (starts := self.starts_beside(leaf, parts)) is not None:
                return RowMap(part_starts=starts[:-1])
        if count == rows:
            return RowMap()
        for parts in self.with_rows:
            if parts.field.rows is not None and len(parts) == count:
                return RowMap(rows=parts.part_of(parts.field.rows))
        first = self.with_rows[0]
        raise UsageError(
            f"{leaf} has {count} parts, but {first.field} has {len(first)} parts and {rows} "
            "rows; it needs one part, or one for each part, episode, file or row of that field"
        )

    def _placed(self, attr: Field | Attr) -> RowMap:
        """For an attribute with `rows`, which are those of a field with the same parts.

        Numbers that no such field shares, and that all could be parts, are parts.
        """
        rows, count = attr.rows, len(self._singles[attr])
        assert rows is not None
        found = [(parts, self.starts_beside(attr, parts)) for parts in self.with_rows]
        beside = [(parts.field, starts) for parts, starts in found if starts is not None]
        beside.sort(key=lambda pair: pair[0].patterns != attr.patterns)
        sharing = [
            (f, at) for f, at in beside if f.rows is not None and np.array_equal(f.rows, rows)
        ]
        starts, owner = np.arange(count + 1), f"it has {count} parts"
        if sharing or (beside and rows.max(initial=0) >= count):
            field, starts = (sharing or beside)[0]
            owner = f"{field} has {starts[-1]} rows"
        _check_rows(attr, rows, starts[-1], owner)
        return RowMap(rows=starts.searchsorted(rows, "right") - 1)


def _is_single(field: Field) -> bool:
    return not field.axes and field.rows is None and not field.continuous


def _check_rows(leaf: Field | Attr, rows: Array, count: int, owner: str) -> None:
    if len(bad := rows[(rows < 0) | (rows >= count)]):
        raise OutOfRangeError(
            f"rows= of {leaf} holds {bad[0]}, but {owner}; keep it within 0 to {count - 1}"
        )


def _windows(parts: Parts, episodes: Array | None) -> RowWindows:
    field, gaps = parts.field, np.empty(0, np.int64)
    if field.continuous:
        _check_one_series(parts)
        if not field.by_position:
            gaps = _gaps(parts, episodes)
    return RowWindows(field, parts.spans, episodes, gaps)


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
