"""What `inspect` says of dimensions, genes and categories, and of where files differ in them."""

import os
from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple

import numpy as np

from h5prefetch.cli.trials import Variable
from h5prefetch.conventions import labels
from h5prefetch.conventions.meaning import Dimension
from h5prefetch.dataset.sorts import Sorts
from h5prefetch.model.arrays import Array


class Along(NamedTuple):
    """One axis of a variable, through all its parts."""

    sorts: Sorts
    axis: int

    @property
    def dimension(self) -> Dimension:
        return self.sorts.all[0].dimension(self.axis)

    def coordinates(self) -> list[tuple[str, Array]]:
        """Each one that some part has, with the first file that has it. Empty if any has none."""
        found, files = self.sorts.found, dict[Dimension, str]()
        for sort, part in zip(self.sorts.all, self.sorts.examples, strict=True):
            if not sort.like:
                files.setdefault(sort.dimension(self.axis), os.path.basename(found.file_name(part)))
        if not all(dimension.digest for dimension in files):
            return []
        return [(file, found.labels(dimension)) for dimension, file in files.items()]

    def shared(self) -> Array | None:
        """The labels that all parts have once, in the first one's order, if they differ in more."""
        each = [own for _, own in self.coordinates()]
        if self.dimension.is_time or all(labels.are_same_set(each[0], own) for own in each):
            return None
        return reduce(lambda a, b: a[np.isin(*labels.comparable(a, _single(b)))], each, each[0])


def dimensions(variables: list[Variable]) -> list[tuple[str, str, str]]:
    """A table's rows: each one's name, length and range."""
    rows = []
    for name, along in _named(variables).items():
        lengths = [sort.shape[along.axis] for sort in along.sorts.all]
        low, high = min(lengths), max(lengths)
        length = f"{low:,}" if low == high else f"{low:,}-{high:,}"
        rows.append((name, length, _range(along)))
    return rows


def notes(variables: list[Variable]) -> Iterator[tuple[str, str]]:
    """Each with the name of what it is about."""
    for name, along in _named(variables).items():
        if note := _difference(along):
            yield name, note
    for variable in variables:
        name = os.fsdecode(variable.path)
        if note := _contents(variable):
            yield name, note
        layouts = variable.entry.layouts
        times = all(layout.packing and layout.packing.clock for layout in layouts)
        units = [*dict.fromkeys(a.notes.units for a in layouts if a.notes and a.notes.units)]
        if len(units) > 1 and not times:
            yield name, f"its units differ between files: {', '.join(map(repr, units[:4]))}."


def _named(variables: list[Variable]) -> dict[str, Along]:
    """By the first variable that has each. A name that groups use for several gets their paths."""
    found: dict[tuple[str, bytes], tuple[bytes, Along]] = {}
    for variable in variables:
        for axis, name in enumerate(variable.names):
            if name and variable.sorts:
                along = Along(variable.sorts, axis)
                found.setdefault((name, along.dimension.digest), (variable.path, along))
    named: dict[str, Along] = {}
    for (name, _), (path, along) in found.items():
        named[f"{name} of {os.fsdecode(path)}" if name in named else name] = along
    return named


def _range(along: Along) -> str:
    if not (each := [own for _, own in along.coordinates() if len(own)]):
        return "-"
    units = f" {along.dimension.units}" * bool(along.dimension.units)
    if along.dimension.is_time and len({own.dtype.kind for own in each}) == 1:
        whole = np.sort(np.concatenate(each))
        return f"{labels.shown(whole[0])} to {labels.shown(whole[-1])}{units}"
    if len(first := each[0]) <= 4 or labels.disorder(first) is not None or first.dtype.kind == "S":
        return labels.listed(first, 4) + units
    return f"{labels.shown(first[0])} to {labels.shown(first[-1])}{units}"


def _difference(along: Along) -> str:
    each, name = along.coordinates(), along.dimension.name
    if along.dimension.is_time:
        return _gaps([own for _, own in each])
    for file, own in each[1:]:
        if labels.are_same(first := each[0][1], own):
            continue
        shown = f"{each[0][0]} has {labels.listed(first, 4)}, and {file} {labels.listed(own, 4)}"
        if (shared := along.shared()) is None:
            return f"its order differs between files: {shown}. Each is read in the first's order."
        return (
            f"its labels differ between files: {shown}. They share {len(shared):,}, which "
            f"select={{{name!r}: [...]}} can take."
        )
    return ""


def _gaps(each: list[Array]) -> str:
    if len({own.dtype.kind for own in each}) != 1:
        return ""
    series = np.concatenate(each)
    if (at := labels.disorder(series)) is not None:
        return f"it {labels.disorder_at(series, at)}, so it is no one series."
    if not len(gaps := labels.gaps(series, series, 1)):
        return ""
    before, after = (labels.shown(series[gaps[0] + n]) for n in (-1, 0))
    count = "a gap" if len(gaps) == 1 else f"{len(gaps):,} gaps, the first"
    return f"it has {count} from {before} to {after}. With continuous=True no window crosses one."


def _contents(variable: Variable) -> str:
    if (sorts := variable.sorts) is None:
        return ""
    if variable.is_sparse:
        if any(sort.meaning.by_column for sort in sorts.all):
            return (
                "a sparse matrix (csc_matrix). It is stored by column, so convert it to CSR first."
            )
        return "a sparse matrix (csr_matrix). A field gives its rows dense, or with sparse=True."
    lists = {
        each.digest: each for sort in sorts.all if (each := sort.meaning.codes) and each.digest
    }
    own = [sorts.found.labels(each) for each in lists.values()]
    if not own or len({each.dtype.kind for each in own}) > 1:
        return ""
    union = np.unique(np.concatenate(own))
    differ = ", which differ between files and are matched by name" * (len(own) > 1)
    return f"{len(union):,} categories{differ}: {labels.listed(union)}."


def _single(own: Array) -> Array:
    values, counts = np.unique(own, return_counts=True)
    return values.compress(counts == 1)
