"""Refuses fields whose rows line up in number, but whose parts seem not to belong together.

Fields pair by position. Lengths and names are only evidence, so each error says how to overrule it.
"""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest

import numpy as np

from h5prefetch.conventions import labels
from h5prefetch.dataset.alignment import Alignment
from h5prefetch.dataset.boxes import ChosenBoxField
from h5prefetch.dataset.fields import Attr, Field
from h5prefetch.dataset.findings import Findings, Recipe
from h5prefetch.dataset.parts import Parts
from h5prefetch.errors import UsageError
from h5prefetch.model.arrays import Array
from h5prefetch.wire.protocol import Attributes, Lookup

Key = tuple[bytes, ...]
"""What tells one name from the others of its field: `7` for `run/x_07.h5`."""

_WORDS = re.compile(rb"0*(\d+)|([A-Za-z\x80-\xff]+)")
_LAST_WORD = re.compile(rb"[0-9A-Za-z\x80-\xff]*\Z")
_MOST_VARIABLES = 32
"""More datasets than this side by side are episodes or classes, whatever their names."""
_SETS_OF_SAMPLES = re.compile(rb"train|test|val(?:id|\b|_)|dev\b|^[0-9a-f-]{8,}$", re.IGNORECASE)


@dataclass(frozen=True)
class Lineup:
    """One field's parts, in order."""

    label: str
    lookup: Lookup
    file: Array
    names: Sequence[bytes]
    starts: Array
    """The first common row of each part, then the number of rows."""

    @cached_property
    def file_firsts(self) -> Array:
        """The first part of each file, then the number of parts."""
        return self.file.searchsorted(np.arange(len(self.lookup.files) + 1))

    @cached_property
    def file_keys(self) -> list[Key]:
        return _keys(self.lookup.files)

    @cached_property
    def part_keys(self) -> list[Key]:
        names = list(set(self.names))
        keys, files = dict(zip(names, _keys(names), strict=True)), self.file_keys
        pairs = zip(self.file.tolist(), self.names, strict=True)
        return [files[file] + keys[name] for file, name in pairs]

    @cached_property
    def starred(self) -> tuple[Key, ...]:
        """Each pattern's levels, up to the last that has a `*`."""
        each = map(_levels, self.lookup.patterns)
        return tuple(
            levels[: max((n for n, level in enumerate(levels, 1) if b"*" in level), default=0)]
            for levels in each
        )

    @cached_property
    def groups(self) -> list[tuple[int, Key]]:
        """For each part of a field with one pattern: its file, and what the stars matched."""
        tail = len(_levels(self.lookup.patterns[0])) - len(self.starred[0])
        pairs = zip(self.file.tolist(), self.names, strict=True)
        return [(file, _levels(name)[: -tail or None]) for file, name in pairs]

    def shown(self, part: int) -> str:
        if part >= len(self.names):
            return f"no further part of {self.label}"
        file = os.fsdecode(self.lookup.files[self.file[part]])
        return f"{os.fsdecode(self.names[part])!r} of {file}"


def check(
    recipe: Recipe, found: Findings, alignment: Alignment, boxed: list[ChosenBoxField]
) -> None:
    # An attribute that is given twice, once with rows, has been thought about.
    placed = {(attr.patterns, attr.name) for attr in found.attributes if attr.rows is not None}
    for attr, values in found.attributes.items():
        if (attr.patterns, attr.name) not in placed:
            _check_attribute(attr, recipe.lookups[attr], values, alignment)
    _check_lineups(_lineups(recipe, found, alignment), ", or say how they pair with rows=")
    for parts in alignment.with_rows:
        _check_joined(parts)
        if (offsets := parts.offsets) is not None and not parts.field.by_position:
            theirs = Lineup(
                "its offsets", offsets.lookup, offsets.file, offsets.names, parts.starts
            )
            _check_lineups([_lineup(parts, parts.starts), theirs])
    _check_labels(alignment.plain)
    checked = [bound for bound in boxed if not bound.field.by_position]
    for function in {bound.function for bound in checked}:
        shared = (bound.parts for bound in checked if bound.function == function)
        _check_lineups(_lineup(parts, np.arange(len(parts) + 1)) for parts in shared)


def _lineups(recipe: Recipe, found: Findings, alignment: Alignment) -> Iterator[Lineup]:
    """The fields that pair by position. `rows=` says outright how a field pairs."""
    for leaf, row_map in alignment.row_maps.items():
        if row_map.rows is not None or (isinstance(leaf, Field) and leaf.by_position):
            continue
        if row_map.part_starts is not None:
            starts = np.append(row_map.part_starts, alignment.common_rows)
        elif isinstance(leaf, Attr):
            starts = np.arange(alignment.common_rows + 1)
        else:
            starts = found.parts[leaf].starts
        if isinstance(leaf, Attr):
            own = found.attributes[leaf]
            yield Lineup(repr(leaf), recipe.lookups[leaf], np.array(own.file), own.name, starts)
        else:
            yield _lineup(found.parts[leaf], starts)


def _lineup(parts: Parts, starts: Array) -> Lineup:
    return Lineup(repr(parts.field), parts.lookup, parts.file, parts.names, starts)


def _check_lineups(lineups: Iterable[Lineup], other_way: str = "") -> None:
    """The error shows the first pair that differs."""
    # Fields of one form that agree with the first of them agree with each other.
    models: dict[object, Lineup] = {}
    for lineup in lineups:
        for model in models.values():
            if (found := next(_mismatches(model, lineup), None)) is not None:
                raise UsageError(
                    f"parts seem to be paired wrongly: {model.label} and {lineup.label} line up by "
                    f"position, but {found}. Check that both match the same files and groups, in "
                    f"the same order. If that is meant, give a Field by_position=True{other_way}"
                )
        stars = lineup.starred if any(lineup.starred) else None
        models.setdefault((len(lineup.names), len(lineup.lookup.files), stars), lineup)


def _check_labels(fields: list[Parts]) -> None:
    """Fields from other files, with the same span, whose rows have other times or labels."""
    firsts: dict[str, tuple[Parts, Array]] = {}
    for parts in fields:
        if (found := parts.row_labels()) is None:
            continue
        own = found[1]
        span = repr((parts.field.span, parts.field.period, own.dtype.kind == "M"))
        first, theirs = firsts.setdefault(span, (parts, own))
        if first.lookup.files != parts.lookup.files and not labels.are_same(theirs, own):
            at = labels.first_difference(theirs, own)
            one, other = (each.name(int(each.part_of(np.array(at)))) for each in (first, parts))
            raise UsageError(
                f"rows seem to be paired wrongly: {labels.shown(theirs[at])} of {one} stands "
                f"beside {labels.shown(own[at])} of {other}. Give both a span= that they share. "
                "If that is meant, give one by_position=True"
            )


def _check_joined(parts: Parts) -> None:
    """Datasets of one group and one length, whose names differ in more than a number."""
    field = parts.field
    meant = field.by_position or field.rows is not None or field.boxes or field.continuous
    if meant or not field.axes:
        return
    group = os.path.dirname(parts.names[0])
    in_first_file = parts.names[: parts.file.searchsorted(parts.file[0], "right")]
    at = [n for n, name in enumerate(in_first_file) if os.path.dirname(name) == group]
    if not 1 < len(at) <= _MOST_VARIABLES or np.ptp(np.diff(parts.stored_starts)[at]):
        return
    names = [os.path.basename(parts.names[n]) for n in at]
    words = {re.sub(rb"\d+", b"", name) for name in names}
    if len(words) > 1 and not any(map(_SETS_OF_SAMPLES.search, names)):
        first, second = (os.fsdecode(name) for name in names[:2])
        folder = os.fsdecode(os.path.dirname(field.patterns[0]))
        both = {name: os.path.join(folder, name) for name in (first, second)}
        raise UsageError(
            f"datasets would be joined along their rows: {field} gives the samples of {first!r}, "
            f"and then those of {second!r}. To have both in each sample, give a dict of fields, as "
            f"{both}. If joining is meant, give the field by_position=True"
        )


def _check_attribute(attr: Attr, lookup: Lookup, found: Attributes, alignment: Alignment) -> None:
    """An attribute without `rows`, beside a field whose samples take rows of other parts."""
    if len(set(found.packed)) == 1:
        return
    for parts in (each for each in alignment.with_rows if each.lookup.files == lookup.files):
        field = parts.field
        if field.continuous and field.window is not None and field.patterns == attr.patterns:
            raise UsageError(
                f"an attribute would be that of another part: a window of {field} crosses into "
                f"the next part, while {attr} is that of the sample's own row. For a scale or an "
                "offset, give the field unpack=True; if this is meant, give the Attr "
                f"rows={f'np.arange({parts.rows})' if field.rows is None else ' of that field'}"
            )
        starts = alignment.starts_beside(attr, parts)
        if field.rows is None or starts is None:
            continue
        ours = alignment.row_maps[attr](np.arange(len(field.rows)))
        theirs = starts.searchsorted(field.rows, "right") - 1
        for row in np.flatnonzero(ours != theirs)[:1].tolist():
            path, file = found.name[ours[row]], lookup.files[found.file[ours[row]]]
            raise UsageError(
                f"an attribute would be that of another part: in row {row}, {attr} is that of "
                f"{os.fsdecode(path)!r} of {os.fsdecode(file)}, while {field} reads "
                f"{parts.name(int(parts.part_of(field.rows[row])))}. Give the Attr the rows= of "
                f"the field that it belongs to, or rows=np.arange({len(ours)}) if that has none"
            )


def _mismatches(a: Lineup, b: Lineup) -> Iterator[str]:
    def pair(one: int, other: int) -> str:
        return f"{a.shown(one)} stands beside {b.shown(other)}"

    same_files = a.lookup.files == b.lookup.files
    one_star = len(a.starred) == 1 and a.starred[0] and a.starred == b.starred
    if same_files and one_star and (at := _first_difference(a.groups, b.groups)) is not None:
        yield pair(at, at)
    if len(a.names) == len(b.names) > 1:
        # With one part in each file, the files say all that there is to say.
        by_name = not one_star or not same_files
        if by_name and len(a.names) > min(len(a.lookup.files), len(b.lookup.files)):
            yield from (pair(at, at) for at in _misplaced(a.part_keys, b.part_keys))
        for at, rows in _unequal(a.starts, b.starts):
            yield f"{pair(at, at)}, and they {rows}"
    counts = len(a.lookup.files), len(b.lookup.files)
    if min(counts) == 1:
        return
    if counts[0] == counts[1] and not same_files:
        for at in _misplaced(a.file_keys, b.file_keys):
            yield pair(a.file_firsts[at], b.file_firsts[at])
    # Labels may be cut into fewer files of their own, anywhere.
    if counts[0] == counts[1] or not set(a.lookup.files).isdisjoint(b.lookup.files):
        for at, rows in _unequal(a.starts[a.file_firsts], b.starts[b.file_firsts]):
            yield f"{pair(a.file_firsts[at], b.file_firsts[at])}, and in those files they {rows}"


def _unequal(one: Array, other: Array) -> Iterator[tuple[int, str]]:
    """The first stretch whose length differs, given where each starts."""
    count = min(len(one), len(other))
    one, other = np.diff(one[:count]), np.diff(other[:count])
    for at in np.flatnonzero(one != other)[:1].tolist():
        yield at, f"have {one[at]} and {other[at]} rows"


def _misplaced(one: list[Key], other: list[Key]) -> Iterator[int]:
    """Names with nothing in common are no evidence, and a name that repeats is there by design."""
    if one != other and len(set(one)) == len(set(other)) == len(one) and set(one) & set(other):
        yield _first_difference(one, other) or 0


def _first_difference(one: Sequence[object], other: Sequence[object]) -> int | None:
    return next((at for at, (a, b) in enumerate(zip_longest(one, other)) if a != b), None)


def _shared(sequences: Sequence[bytes] | Sequence[Key]) -> int:
    """How many items all of them start with."""
    at = _first_difference(min(sequences), max(sequences))
    return len(sequences[0]) if at is None else at


def _keys(names: Sequence[bytes]) -> list[Key]:
    """Each name's words and numbers, without those that all have in the same place."""
    shared = len(_LAST_WORD.sub(b"", names[0][: _shared(names)]))
    words = [tuple(a or b for a, b in _WORDS.findall(name, shared)) for name in names]
    if len(set(map(len, words))) == 1:
        columns = [column for column in zip(*words, strict=True) if len(set(column)) > 1]
        return list(zip(*columns, strict=True)) or [()] * len(names)
    tail = _shared([each[::-1] for each in words])
    return [each[: len(each) - tail] for each in words]


def _levels(path: bytes) -> Key:
    return tuple(level for level in path.split(b"/") if level not in (b"", b"."))
