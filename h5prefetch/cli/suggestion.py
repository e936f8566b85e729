"""Writes a `Dataset` for a folded listing: the most data whose rows line up.

Each field is tried before it is suggested, so none is one that `Dataset` would refuse.
"""

import os
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple

import numpy as np

from h5prefetch.cli.meanings import Along
from h5prefetch.cli.trials import Trials, Variable
from h5prefetch.conventions import anndata, nwb
from h5prefetch.conventions.meaning import text
from h5prefetch.dataset.fields import Field
from h5prefetch.errors import Error
from h5prefetch.model import dtypes, variable
from h5prefetch.model.layout import Layout

_MOST_FIELDS = 12
_MOST_MEMBERS = 4
_MOST_LABELS = 40
"""That are worth writing out."""

_APART = {b"obsp", b"__categories", b"specifications", b"#refs#", b"#subsystem#"}

Rows = tuple[tuple[int, int], ...]
"""Each part's file, and its number of rows."""


class SharedGenes(NamedTuple):
    """Too many to write out, so the code works them out."""

    path: str
    files: int

    def lines(self, dataset: Callable[[str], str]) -> list[str]:
        return [
            f"names = {dataset(f'Field({self.path!r}, dtype=str, by_position=True)')}[:]",
            "names, counts = np.unique(names, return_counts=True)",
            f"genes = names[counts == {self.files}]  # Those that all files have.",
        ]


class Suggestion(NamedTuple):
    fields: dict[str, str]
    """The code of each, by its key."""
    refusals: list[tuple[str, str]]
    """What would have been among them, and why it is not."""
    shared: SharedGenes | None


@dataclass(eq=False)
class _Candidate:
    path: bytes
    rows: Rows
    nbytes: int
    options: dict[str, Any] = field(default_factory=dict)
    dimension: str = ""
    shared: SharedGenes | None = None

    def field(self, rows: Rows) -> Field:
        return Field(_path(self.path), **self._options(rows))

    def code(self, rows: Rows) -> str:
        shown = {name: repr(value) for name, value in self._options(rows).items()}
        shown |= {"select": "{'var': genes}"} if self.shared else {}
        options = [
            f"{name}={value}".replace("None, -1, None", "-1") for name, value in shown.items()
        ]
        path = repr(_path(self.path))
        return f"Field({', '.join([path, *options])})" if options else path

    def _options(self, rows: Rows) -> dict[str, Any]:
        return self.options if self.rows == rows else {**self.options, "span": slice(-1)}


def suggest(variables: list[Variable], trials: Trials, axis: int | None) -> Suggestion:
    """With no `axis`, samples are what the format calls so: cells, times, units or frames."""
    by_path = {each.path: each for each in variables}
    made = (_candidate(each, by_path, trials, axis) for each in variables)
    candidates = [each for each in made if each and any(rows for _, rows in each.rows)]
    own = {each for each in candidates if axis is None and _is_formats(each, by_path)}
    if any(each.dimension for each in own):
        candidates = [each for each in candidates if each in own or not each.dimension]
    refusals: list[tuple[str, str]] = []
    tried: set[_Candidate] = set()
    while candidates:
        rows, chosen = _most(candidates, own)
        faults = {each: trials.refusal([each.field(rows)]) for each in chosen if each not in tried}
        tried.update(chosen)
        refused = {each: error for each, error in faults.items() if error}
        if not (refused := refused or _misfit(chosen, rows, trials)):
            keys = _keys([each.path for each in chosen])
            fields = {key: each.code(rows) for key, each in zip(keys, chosen, strict=True)}
            shared = next((each.shared for each in chosen if each.shared), None)
            return Suggestion(fields, refusals, shared)
        refusals += ((os.fsdecode(a.path), f"left out below: {e}.") for a, e in refused.items())
        candidates = [each for each in candidates if each not in refused]
    return Suggestion({}, refusals, None)


def _is_formats(candidate: _Candidate, by_path: dict[bytes, Variable]) -> bool:
    """Whether it runs along what its format takes for the samples."""
    rows = candidate.dimension == "obs" or "offsets" in candidate.options
    return rows or _time_axis(by_path[candidate.path]) is not None


def _most(candidates: list[_Candidate], own: set[_Candidate]) -> tuple[Rows, list[_Candidate]]:
    models = [each for each in candidates if each in own] or candidates
    groups: dict[Hashable, _Candidate] = {(each.rows, each.dimension): each for each in models}
    model = max(groups.values(), key=lambda a: sum(b.nbytes for b in _beside(a, candidates)))
    chosen = _beside(model, candidates)
    largest = sorted(chosen, key=lambda each: -each.nbytes)[:_MOST_FIELDS]
    return model.rows, [each for each in chosen if each in largest]


def _beside(model: _Candidate, candidates: list[_Candidate]) -> list[_Candidate]:
    """With those that have one more row in each of several episodes, as observations do."""
    rows, longer = model.rows, tuple((file, count + 1) for file, count in model.rows)
    episodes = len({count for _, count in rows}) > 1 or len(rows) > len(dict(rows))
    return [
        each
        for each in candidates
        if each.dimension in (model.dimension, "")
        and (each.rows == rows or (episodes and each.rows == longer and not model.dimension))
    ]


def _misfit(chosen: list[_Candidate], rows: Rows, trials: Trials) -> dict[_Candidate, Error]:
    """The largest that does not pair with those larger than it, if there is any."""
    ordered = sorted(chosen, key=lambda each: -each.nbytes)
    fields = [each.field(rows) for each in ordered]
    if len(fields) > 1 and trials.refusal(fields):
        for count in range(2, len(fields) + 1):
            if error := trials.refusal(fields[:count]):
                return {ordered[count - 1]: error}
    return {}


def _candidate(
    found: Variable, by_path: dict[bytes, Variable], trials: Trials, axis: int | None
) -> _Candidate | None:
    layouts, (group, name) = found.entry.layouts, os.path.split(found.path)
    options = {} if found.path != found.entry.pattern else _type_options(layouts)
    if options is None or _is_dimension(layouts) or _is_bookkeeping(found, trials):
        return None
    if found.sorts and any(sort.meaning.factor != 1 for sort in found.sorts.all):
        options["unpack"] = True
    beside = by_path.get(os.path.join(group, os.fsencode(anndata.OFFSETS)))
    if beside and os.fsdecode(name) in (anndata.VALUES, anndata.COLUMNS):
        return _ranges(found, beside, -1, options)
    if (index := by_path.get(nwb.index_of(found.path))) and trials.is_index(index.path):
        while outer := by_path.get(nwb.index_of(index.path)):
            index = outer
        return _ranges(found, index, 0, options)
    return _rows(found, trials, axis, options)


def _is_bookkeeping(found: Variable, trials: Trials) -> bool:
    """Offsets, the names of cells, matrices of cells by cells, schemas, what MATLAB refers to."""
    name = os.fsdecode(os.path.basename(found.path))
    apart = _APART & set(found.path.split(b"/"))
    return bool(apart) or name in (anndata.OFFSETS, "_index") or trials.is_index(found.path)


def _is_dimension(layouts: list[Layout]) -> bool:
    """netCDF has a dataset with no values for each dimension that has no coordinates."""
    return all("never written" in a.reason or (a.notes and a.notes.bare) for a in layouts)


def _time_axis(found: Variable) -> int | None:
    first = found.sorts.all[0] if found.sorts else None
    for axis, name in enumerate(found.names):
        if first and (first.dimension(axis).is_time or name.lower() == "time"):
            return axis
    return None


def _rows(
    found: Variable, trials: Trials, axis: int | None, options: dict[str, Any]
) -> _Candidate | None:
    shapes, sorts = list(map(shape_of, found.entry.layouts)), found.sorts
    if sorts is not None:
        shapes = [sorts.all[number].shape for number in sorts.of_part.tolist()]
    filled = [shape for shape in shapes if prod(shape)] or shapes
    if len({*map(len, filled)}) > 1:
        return None
    rank, names = len(filled[0]), found.names
    # Many datasets in one group are a sample each, as images are. Linked files hold many each.
    many = b"*" in os.path.basename(found.path) and not all(a.linked for a in found.entry.found)
    axis = (_time_axis(found) or 0) if axis is None else axis
    own = None if many or not rank else axis % rank if -rank <= axis < rank else 0
    dimension = names[own] if own is not None and len(names) == rank else ""
    if found.is_sparse:
        options = {"sparse": True}
    elif dimension not in ("", "obs") and names.count(dimension) == 1:
        options = {"axis": dimension, **options}
    elif own != 0:
        options = {"axis": own, **options}
    counts = [1 if own is None else shape[own] if len(shape) == rank else 0 for shape in shapes]
    candidate = _made(found, counts, options)
    candidate.dimension = dimension
    rest = [at for at in range(rank) if at != own]
    matched = [at for at in rest if sorts and _select_shared(candidate, Along(sorts, at), trials)]
    alike = shapes if own is None else filled
    if len({tuple(s[at] for at in rest if at not in matched and at < len(s)) for s in alike}) > 1:
        candidate.options["ragged"] = True
    return candidate


def _select_shared(candidate: _Candidate, along: Along, trials: Trials) -> bool:
    """Where parts have other labels along an axis, take those that all have. Says if it has."""
    if (shared := along.shared()) is None or not len(shared):
        return False
    name = along.dimension.name
    labels = (
        np.char.decode(shared, errors="surrogateescape") if shared.dtype.kind == "S" else shared
    )
    if len(shared) > _MOST_LABELS:
        frame = anndata.frame_of(candidate.path)
        if name != "var" or (index := trials.attribute(frame, b"_index")) is None:
            return False
        candidate.shared = SharedGenes(f"{_path(frame)}/{text(index)}", len(trials.files))
    candidate.options.setdefault("select", {})[name] = labels.tolist()
    return True


def _ranges(
    found: Variable, offsets: Variable, more: int, options: dict[str, Any]
) -> _Candidate | None:
    """There are `more` rows than offsets."""
    if [each.file for each in offsets.entry.found] != [each.file for each in found.entry.found]:
        return None
    counts = [max(0, prod(each.shape) + more) for each in offsets.entry.layouts]
    return _made(found, counts, {"offsets": _path(offsets.path), **options})


def _made(found: Variable, counts: list[int], options: dict[str, Any]) -> _Candidate:
    rows = tuple(zip((each.file for each in found.entry.found), counts, strict=True))
    return _Candidate(found.path, rows, sum(map(stored_bytes, found.entry.layouts)), options)


def shape_of(layout: Layout) -> tuple[int, ...]:
    """Of the array that it stands for."""
    return layout.notes.empty[0] if layout.notes and layout.notes.empty else layout.shape


def stored_bytes(layout: Layout) -> int:
    item = variable.in_rows(dtypes.decode(layout.dtype))
    return prod(layout.shape) * (item.itemsize + layout.element_bytes)


def _type_options(layouts: list[Layout]) -> dict[str, Any] | None:
    """None if no one field can have all these types. No cast loses a value."""
    layouts = [each for each in layouts if prod(shape_of(each))] or layouts
    types = [dtypes.native(dtypes.decode(code)) for code in {each.dtype for each in layouts}]
    packings = [each.packing for each in layouts if each.packing]
    if packings and not any(each.fault for each in packings):
        if not all(each.kind in "iuf" for each in types):
            return None
        floats = any(each.scales for each in packings) or any(t.kind == "f" for t in types)
        wide = floats and np.result_type(np.float32, *types) != np.float32
        return {"unpack": True, **({"dtype": "float64"} if wide and not packings[0].clock else {})}
    if types[0].names and (members := _numbers_in_all(types)):
        return _members(members, types)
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


def _members(names: list[str], types: list[np.dtype[Any]]) -> dict[str, Any]:
    """No float holds every 64-bit integer, so those are not stacked with others."""
    narrow = [n for n in names if all(t[n].kind == "f" or t[n].itemsize < 8 for t in types)]
    chosen = (narrow or names)[:_MOST_MEMBERS]
    dtype = np.result_type(*(each[name] for name in chosen for each in types))
    return {"member": chosen, "dtype": dtype.name}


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
