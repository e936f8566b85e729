"""Writes a `Dataset` for a folded listing: the most data whose rows line up."""

import os
from collections import Counter
from dataclasses import dataclass, field
from math import prod
from typing import Any

import numpy as np

from h5prefetch.cli.folding import Entry, Found, matcher
from h5prefetch.model import dtypes, variable
from h5prefetch.model.layout import Layout

_MOST_FIELDS = 12
_MOST_MEMBERS = 4
_SPARSE_PARTS = b"data", b"indices", b"indptr"

Rows = tuple[tuple[int, int], ...]
"""Each part's file, and its number of rows."""


@dataclass
class _Candidate:
    entry: Entry
    rows: Rows
    nbytes: int
    options: dict[str, Any] = field(default_factory=dict)

    def code(self, span: bool) -> str:
        path = repr(_path(self.entry.pattern))
        options = [f"{name}={value!r}" for name, value in self.options.items()]
        options += ["span=slice(-1)"] * span
        return f"Field({', '.join([path, *options])})" if options else path


def sparse_groups(entries: list[Entry]) -> list[bytes]:
    """The groups that hold a compressed sparse matrix."""
    lists = {e.pattern for e in entries if {len(each.shape) for each in e.layouts} == {1}}
    groups = (os.path.dirname(each) for each in sorted(lists) if each.endswith(b"indptr"))
    return [g for g in groups if all(os.path.join(g, name) in lists for name in _SPARSE_PARTS)]


def suggest(entries: list[Entry], files: int, axis: int, by_row: list[bytes]) -> dict[str, str]:
    """The code of each field, by its key. `by_row` are the sparse groups that are stored so."""
    every = [found for entry in entries for found in entry.found]
    usable = {entry.pattern: entry for entry in entries if _is_usable(entry, files, every)}
    sparse = {
        os.path.join(group, name): group
        for group in sparse_groups(entries)
        for name in _SPARSE_PARTS
    }
    made = (
        _ranges(entry, usable.get(os.path.join(sparse[pattern], b"indptr")))
        if sparse.get(pattern) in by_row
        else _plain(entry, axis)
        for pattern, entry in usable.items()
        if pattern not in sparse or sparse[pattern] in by_row
    )
    candidates = [each for each in made if each and any(rows for _, rows in each.rows)]
    if not candidates:
        return {}
    rows = max(
        {each.rows: None for each in candidates},
        key=lambda rows: sum(each.nbytes for each in _beside(rows, candidates)),
    )
    chosen = _beside(rows, candidates)
    least = sorted(each.nbytes for each in chosen)[-_MOST_FIELDS:][0]
    chosen = [each for each in chosen if each.nbytes >= least][:_MOST_FIELDS]
    keys = _keys([each.entry.pattern for each in chosen])
    return {key: each.code(each.rows != rows) for key, each in zip(keys, chosen, strict=True)}


def _beside(rows: Rows, candidates: list[_Candidate]) -> list[_Candidate]:
    """With those that have one more row in each of several episodes, as observations do."""
    longer = tuple((file, count + 1) for file, count in rows)
    episodes = len({count for _, count in rows}) > 1 or len(rows) > len(dict(rows))
    return [each for each in candidates if each.rows == rows or (episodes and each.rows == longer)]


def _is_usable(entry: Entry, files: int, every: list[Found]) -> bool:
    """Whether its pattern gives exactly these datasets, and some in each file."""
    layouts = entry.layouts
    if len(layouts) < len(entry.found) or len({each.file for each in entry.found}) < files:
        return False
    if len({len(each.shape) for each in layouts}) > 1 or _is_dimension(layouts):
        return False
    if b"*" not in entry.pattern:
        return True
    matches = matcher(entry.pattern).fullmatch
    return sum(1 for each in every if matches(each.listed.name)) == len(layouts)


def _is_dimension(layouts: list[Layout]) -> bool:
    """netCDF has a dataset with no values for each dimension that has no coordinates."""
    return all("never written" in each.reason for each in layouts)


def _plain(entry: Entry, axis: int) -> _Candidate | None:
    layouts, options = entry.layouts, _type_options(entry.layouts)
    rank = len(layouts[0].shape)
    if options is None:
        return None
    # Many datasets in one group are a sample each, as images are.
    whole = not rank or b"*" in os.path.basename(entry.pattern)
    own = None if whole else axis % rank if -rank <= axis < rank else 0
    if own != 0:
        options = {"axis": own, **options}
    rest = {tuple(n for at, n in enumerate(each.shape) if at != own) for each in layouts}
    if len(rest) > 1:
        options["ragged"] = True
    counts = [1 if own is None else each.shape[own] for each in layouts]
    return _candidate(entry, counts, options)


def _ranges(entry: Entry, offsets: Entry | None) -> _Candidate | None:
    options = _type_options(entry.layouts)
    if offsets is None or offsets is entry or options is None:
        return None
    if [each.file for each in offsets.found] != [each.file for each in entry.found]:
        return None
    counts = [each.shape[0] - 1 for each in offsets.layouts]
    return _candidate(entry, counts, {"offsets": _path(offsets.pattern), **options})


def _candidate(entry: Entry, counts: list[int], options: dict[str, Any]) -> _Candidate:
    rows = tuple(zip((each.file for each in entry.found), counts, strict=True))
    return _Candidate(entry, rows, sum(map(stored_bytes, entry.layouts)), options)


def stored_bytes(layout: Layout) -> int:
    item = variable.in_rows(dtypes.decode(layout.dtype))
    return prod(layout.shape) * (item.itemsize + layout.element_bytes)


def _type_options(layouts: list[Layout]) -> dict[str, Any] | None:
    """None if no one field can have all these types."""
    types = [dtypes.native(dtypes.decode(code)) for code in {each.dtype for each in layouts}]
    packings = [each.packing for each in layouts if each.packing]
    if any(each.changes_values for each in packings) and not any(p.fault for p in packings):
        return {"unpack": True} if all(each.kind in "iuf" for each in types) else None
    if types[0].names and (members := _numbers_in_all(types)):
        return {"member": members[:_MOST_MEMBERS], "dtype": "float32"}
    if all(each == types[0] for each in types) or all(each.kind == "S" for each in types):
        return {}
    if all(each.kind in "biufc" for each in types):
        return {"dtype": np.result_type(*types).name}
    return {"ragged": True} if all(t.kind == "V" and not t.names for t in types) else None


def _numbers_in_all(types: list[np.dtype[Any]]) -> list[str]:
    if any(each.hasobject for each in types) and len(types) > 1:
        return []
    own = [[name for name in t.names or () if t[name].kind in "biuf"] for t in types]
    return [name for name in own[0] if all(name in each for each in own)]


def _path(pattern: bytes) -> str:
    return os.fsdecode(pattern.lstrip(b"/"))


def _keys(patterns: list[bytes]) -> list[str]:
    """Each one's last level that has no star, or its whole path where that would be ambiguous."""
    short = [
        next((level for level in each.split(b"/")[::-1] if level and b"*" not in level), each)
        for each in patterns
    ]
    counts = Counter(short)
    pairs = zip(short, patterns, strict=True)
    return [_path(name if counts[name] == 1 else pattern) for name, pattern in pairs]
