"""Folds a listing's repeated groups, datasets and files into the patterns that a `Field` takes."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from h5prefetch.hdf5.requests import Listed
from h5prefetch.model.layout import Layout
from h5prefetch.model.names import natural_key

_MANY_NUMBERED = 8
"""So many names that differ in a number are one kind of thing, even if they are not all alike."""
_MANY_NAMED = 32
"""So many members of one group that are alike are one kind of thing, whatever their names."""
_NUMBER = re.compile(rb"\d+")


class FoundDataset(NamedTuple):
    file: int
    listed: Listed
    linked: bool = False
    """Whether it lies in another file, as a detector's frames lie beside its master file."""


class Family(NamedTuple):
    """The datasets that one pattern stands for, in the order in which a field has them."""

    pattern: bytes
    found: list[FoundDataset]

    @property
    def layouts(self) -> list[Layout]:
        """Of those that can be read."""
        return [each.listed.layout for each in self.found if each.listed.layout is not None]


def fold(found: list[FoundDataset]) -> list[Family]:
    entries = [
        Family(b"/".join(levels), sorted(own, key=_order)) for levels, own in _fold(found, 0)
    ]
    return sorted(entries, key=lambda entry: natural_key(entry.pattern))


def starred(name: bytes) -> bytes:
    return _NUMBER.sub(b"*", name)


def matcher(pattern: bytes) -> re.Pattern[bytes]:
    return re.compile(b"[^/]*".join(map(re.escape, pattern.split(b"*"))))


def _order(found: FoundDataset) -> tuple[object, ...]:
    return found.file, natural_key(found.listed.name)


def _fold(
    found: list[FoundDataset], depth: int
) -> Iterator[tuple[tuple[bytes, ...], list[FoundDataset]]]:
    """The levels from `depth` on, of datasets whose earlier levels have been folded alike."""
    members: dict[bytes, list[FoundDataset]] = defaultdict(list)
    ended: list[FoundDataset] = []
    for each in found:
        levels = each.listed.name.split(b"/")
        (members[levels[depth]] if depth < len(levels) else ended).append(each)
    if ended:
        yield (), ended
    forms = {name: _form(own, depth) for name, own in members.items()}
    linked = {name for name, own in members.items() if all(each.linked for each in own)}
    for pattern, names in _patterns(forms, linked):
        for inner, own in _fold([each for name in names for each in members[name]], depth + 1):
            yield (pattern, *inner), own


def _form(found: list[FoundDataset], depth: int) -> object:
    """What repeats have in common: the names within a group, or the rank of a dataset."""
    inner = {tuple(each.listed.name.split(b"/")[depth + 1 :]) for each in found}
    if inner != {()}:
        return frozenset(starred(b"/".join(levels)) for levels in inner)
    return len(layout.shape) if (layout := found[0].listed.layout) else None


def _patterns(
    forms: dict[bytes, object], linked: set[bytes]
) -> Iterator[tuple[bytes, list[bytes]]]:
    """For the members of one group: each pattern, and the names that it stands for."""
    numbered = defaultdict(list)
    for name in forms:
        numbered[starred(name)].append(name)
    commonest = max(Counter(forms.values()).values(), default=0)
    if len(numbered) >= _MANY_NAMED and commonest > 0.9 * len(forms):
        yield b"*", list(forms)
        return
    for pattern, names in numbered.items():
        own = {forms[name] for name in names}
        repeats = isinstance(forms[names[0]], frozenset) or linked.issuperset(names)
        if (len(names) > 1 and len(own) == 1 and repeats) or len(names) >= _MANY_NUMBERED:
            yield pattern, names
        else:
            yield from ((name, [name]) for name in names)
