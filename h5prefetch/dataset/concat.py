"""`concat`: one dataset from several whose fields have one structure."""

import contextlib
import copy
import dataclasses
import sys
import threading
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, cast

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from h5prefetch.dataset import casts
from h5prefetch.dataset.binding import Binding
from h5prefetch.dataset.dataset import Dataset
from h5prefetch.dataset.fields import Attr, Field, Index, Leaf, Mask, Seed
from h5prefetch.dataset.findings import Recipe
from h5prefetch.dataset.groups import BatchGroup
from h5prefetch.dataset.joined import Joined, JoinedPart
from h5prefetch.dataset.locating import Part
from h5prefetch.dataset.sorts import Agreement
from h5prefetch.dataset.sparse import Csr
from h5prefetch.dataset.stored import Spec, common_shape
from h5prefetch.errors import ArgumentTypeError, ChangedError, MissingDatasetError, UsageError
from h5prefetch.model.arrays import Array, group_order, offsets, run_edges
from h5prefetch.user import arguments
from h5prefetch.wire.connection import Connection

_FORMS = {np.ndarray: "one array", list: "a list", tuple: "(values, offsets)", Csr: "sparse"}


def concat(datasets: Iterable[Dataset]) -> Dataset:
    """The samples of several datasets, end to end.

    Their fields must have one structure and the same types, and may lie in any files, paths or
    layouts. `Index()` counts through all of them.
    """
    if isinstance(datasets, Dataset | str | bytes) or not isinstance(datasets, Iterable):
        raise ArgumentTypeError(
            f"concat takes a list of datasets, not {type(datasets).__name__}; write concat([a, b])"
        )
    return Concatenated([plain(each) for each in datasets], renumber=True)


def plain(dataset: Any) -> Dataset:
    """One of ours, whose samples the daemon can make. torch's wrappers of such are unwrapped."""
    name, torch = type(dataset).__name__, sys.modules.get("torch.utils.data")
    if torch and _reads_as(dataset, torch.Subset):
        return plain(dataset.dataset).subset(dataset.indices)
    if torch and _reads_as(dataset, torch.ConcatDataset):
        return Concatenated([plain(each) for each in dataset.datasets], renumber=False)
    if not isinstance(dataset, Dataset):
        raise ArgumentTypeError(
            f"dataset must be an h5prefetch.Dataset, or torch's Subset or ConcatDataset of such, "
            f"not {name}; for a class of your own, use h5prefetch.DataLoader"
        )
    if method := dataset._own_reader():
        raise ArgumentTypeError(
            f"{name} overrides {method}, which a Loader never calls, since the daemon makes whole "
            "batches; move that work to Loader(transform=...), or use torch's DataLoader"
        )
    if len(dataset) != dataset._count:
        raise ArgumentTypeError(
            f"{name} overrides __len__ to give {len(dataset)}, but a Loader would deliver all "
            f"{dataset._count} samples; use Dataset.subset() or a sampler instead"
        )
    return dataset


def _reads_as(dataset: Any, kind: type) -> bool:
    methods = "__getitem__", "__getitems__", "__len__"
    own = (getattr(type(dataset), name, None) is getattr(kind, name, None) for name in methods)
    return isinstance(dataset, kind) and all(own)


class Concatenated(Dataset):
    """A *member* is one of the given datasets, and a *whole* is what members may be subsets of."""

    def __init__(self, datasets: list[Dataset], renumber: bool) -> None:
        """Without `renumber`, `Index()` gives what it gives in each member, as under torch."""
        if not datasets:
            raise UsageError("there are no datasets to join; give at least one")
        first = datasets[0]
        self._build, self._endpoint = first._build, first._endpoint
        self._recipe = Recipe(first._recipe.leaves, {}, None, None)
        self._indices, self._used, self._local = None, False, threading.local()
        self._renumber = renumber
        self._wholes: list[Dataset] = []
        self._members: list[tuple[int, Array | None]] = []
        """Each one's place in `_wholes`, and its samples there."""
        known: dict[int, int] = {}
        for member in (each for dataset in datasets for each in self._unnested(dataset)):
            if id(member._recipe) not in known:
                known[id(member._recipe)] = len(self._wholes)
                self._wholes.append(_with_indices(member, None))
            self._members.append((known[id(member._recipe)], member._indices))
        self._refresh()

    @property
    def parts(self) -> list[Part]:
        """Those of each dataset in turn. Subsets of one dataset share its parts."""
        starts = offsets([len(whole) for whole in self._wholes]).tolist()
        return [
            part._replace(first_sample=start + part.first_sample)
            for whole, start in zip(self._wholes, starts, strict=False)
            for part in whole.parts
        ]

    def locate(self, samples: ArrayLike) -> tuple[Array, Array]:
        numbers = self._whole_numbers(arguments.samples(np.ravel(samples), len(self)))
        starts = offsets([len(whole) for whole in self._wholes])
        if (table := self._table(starts.tolist())) is not None:
            numbers = table[numbers]
        first_parts = offsets([len(whole.parts) for whole in self._wholes])
        owners = starts.searchsorted(numbers, "right") - 1
        part, row = np.empty_like(numbers), np.empty_like(numbers)
        if len(numbers):
            order = group_order(owners)
            for at in np.split(order, run_edges(owners[order])[1:-1]):
                owner = owners[at[0]]
                part[at], row[at] = self._wholes[owner].locate(numbers[at] - starts[owner])
            part += first_parts[owners]
        return part.reshape(np.shape(samples)), row.reshape(np.shape(samples))

    def _unnested(self, dataset: Dataset) -> list[Dataset]:
        """So that joining one more in a loop makes no deep tree."""
        if not (isinstance(dataset, Concatenated) and dataset._indices is None):
            return [dataset]
        if dataset._renumber and not self._renumber:
            return [dataset]
        return [_with_indices(dataset._wholes[at], picks) for at, picks in dataset._members]

    def _bind(self, connection: Connection, agreements: Sequence[Agreement] = ()) -> Binding:
        wholes = [_with_indices(whole, None) for whole in self._wholes]
        agreements = agreements or [Agreement() for _ in self._recipe.leaves]
        fields = list(map(self._matching_fields, wholes))
        shared = [[agreements[at] for at in np.argsort(own)] for own in fields]
        known = None
        # The earlier ones are bound again if later ones have brought more categories.
        while known != (known := [len(each.categories) for each in agreements]):
            for whole, own in zip(wholes, shared, strict=True):
                whole._binding = whole._bind(connection, own)
        for at, picks in self._members:
            if picks is not None and picks.max(initial=-1) >= len(wholes[at]):
                raise ChangedError(
                    f"the files have changed, and now hold {len(wholes[at])} samples, too few for "
                    "a subset that was joined; make the datasets anew"
                )
        self._wholes = wholes
        each = [JoinedPart(whole._binding, own) for whole, own in zip(wholes, fields, strict=True)]
        specs = self._common_specs(each)
        sources, starts = _merged(wholes, each, connection, shared)
        table = None if self._renumber else self._table([0] * len(wholes), always=True)
        indices = {
            field: _local if leaf.local else partial(_numbers, table)
            for field, leaf in enumerate(self._recipe.leaves)
            if isinstance(leaf, Index)
        }
        return cast(Binding, Joined(sources, self._table(starts), specs, indices))

    def _table(self, starts: list[int], always: bool = False) -> Array | None:
        """Each sample's number, where the wholes' begin at `starts`. None if that is its own."""
        counts = [len(self._wholes[at]) for at, _ in self._members]
        firsts = [starts[at] for at, _ in self._members]
        all_whole = all(picks is None for _, picks in self._members)
        if all_whole and not always and firsts == offsets(counts)[:-1].tolist():
            return None
        members = zip(self._members, counts, firsts, strict=True)
        return np.concatenate(
            [first + (np.arange(n) if picks is None else picks) for (_, picks), n, first in members]
        )

    def _matching_fields(self, other: Dataset) -> list[int]:
        ours, theirs = (each._build(range(len(each._recipe.leaves))) for each in (self, other))
        if (places := _corresponding(ours, theirs)) is None:
            first, second = (each._build(each._recipe.leaves) for each in (self, other))
            raise UsageError(
                f"datasets can only be joined if their fields have one structure, but one has "
                f"{first!r:.300} and another {second!r:.300}; give them the same keys and nesting"
            )
        return places

    def _common_specs(self, sources: list[JoinedPart]) -> list[Any]:
        leaves, specs = [], []
        for whole, source in zip(self._wholes, sources, strict=True):
            own = source.binding.specs
            leaves.append([whole._recipe.leaves[field] for field in source.fields])
            specs.append([own[field] for field in source.fields])
        by_dataset = leaves, specs, [source.empty_batch() for source in sources]
        by_field = zip(*(zip(*each, strict=True) for each in by_dataset), strict=True)
        return [_common_spec(*map(list, field)) for field in by_field]


def _with_indices(dataset: Dataset, indices: Array | None) -> Dataset:
    result = copy.copy(dataset)
    result._indices = indices
    return result


def _local(group: BatchGroup) -> Array:
    return group.samples if group.local is None else group.local


def _numbers(table: Array | None, group: BatchGroup) -> Array:
    return group.samples if table is None else table[group.samples]


def _merged(
    wholes: list[Dataset],
    sources: list[JoinedPart],
    connection: Connection,
    shared: list[list[Agreement]],
) -> tuple[list[JoinedPart], list[int]]:
    """Datasets that differ only in their files are read as one over all of those, with no copy.

    Also gives where each whole's samples begin among those of the result.
    """
    alike: dict[Hashable, list[int]] = {}
    for at, (whole, source) in enumerate(zip(wholes, sources, strict=True)):
        layout = _layout(whole)
        alike.setdefault((layout, *source.fields) if layout else at, []).append(at)
    merged, starts, count = [], [0] * len(wholes), 0
    for members in alike.values():
        each = [(sources[at], [at]) for at in members]
        # Files may hold one field in ways that no one dataset reads, such as dense and sparse.
        with contextlib.suppress(UsageError, MissingDatasetError):
            if len(members) > 1:
                recipe = _over_all_files([wholes[at]._recipe for at in members])
                binding = Binding(recipe, connection, shared[members[0]])
                if binding.count != sum(len(wholes[at]) for at in members):
                    raise ChangedError("the files changed while they were being opened; try again")
                each = [(JoinedPart(binding, sources[members[0]].fields), members)]
        for source, own in each:
            merged.append(source)
            for at in own:
                starts[at], count = count, count + len(wholes[at])
    return merged, starts


def _layout(dataset: Dataset) -> Hashable:
    """All but the files. None if a sample could depend on which other files there are."""
    recipe = dataset._recipe
    files = {lookup.files for lookup in recipe.lookups.values()}
    if len(files) != 1 or recipe.episodes is not None or recipe.length is not None:
        return None
    keys: list[Hashable] = [msgspec.structs.replace(a, files=()) for a in recipe.lookups.values()]
    for leaf in recipe.leaves:
        field = leaf.field if isinstance(leaf, Mask) else leaf
        if isinstance(field, Attr) or (isinstance(field, Field) and not _is_by_part(field)):
            return None
        options = (each for name, each in vars(field).items() if name != "files")
        keys += [
            type(leaf).__name__,
            *(a.tobytes() if isinstance(a, np.ndarray) else repr(a) for a in options),
        ]
        keys.append(list(recipe.lookups).index(field) if isinstance(field, Field) else None)
    return tuple(keys)


def _is_by_part(field: Field) -> bool:
    """Whether each part alone decides its samples."""
    paced = field.continuous or (field.period and field.period.step)
    return bool(field.axes) and field.rows is None and not (field.boxes or paced)


def _over_all_files(recipes: list[Recipe]) -> Recipe:
    files = tuple(file for each in recipes for file in next(iter(each.lookups.values())).files)
    lookups = {
        leaf: msgspec.structs.replace(a, files=files) for leaf, a in recipes[0].lookups.items()
    }
    return dataclasses.replace(recipes[0], lookups=lookups)


def _corresponding(first: Any, other: Any) -> list[int] | None:
    """For each field of one structure, its place in another. None if they are not alike.

    Both hold their fields' numbers. The order of a dict's keys is no matter.
    """
    found = list(_places(first, other))
    return None if None in found else [each for each in found if each is not None]


def _places(first: Any, other: Any) -> Iterator[int | None]:
    if isinstance(first, int) and isinstance(other, int):
        yield other
    elif isinstance(first, dict) and isinstance(other, dict) and first.keys() == other.keys():
        for key, child in first.items():
            yield from _places(child, other[key])
    elif _is_list(first) and _is_list(other) and len(first) == len(other):
        for pair in zip(first, other, strict=True):
            yield from _places(*pair)
    else:
        yield None


def _is_list(node: Any) -> bool:
    return isinstance(node, tuple | list)


def _common_spec(leaves: list[Leaf], specs: list[Spec], empty: list[Any]) -> Spec:
    """Of one field. The lists go by dataset, and `empty` has its batches of no samples."""
    for leaf, spec, value in zip(leaves, specs, empty, strict=True):
        fault = _mismatch((leaves[0], leaf), specs[0], spec, type(empty[0]), type(value))
        if fault:
            raise UsageError(f"{leaves[0]} cannot be joined with {leaf}: {fault}")
    widest = max(specs, key=lambda spec: spec.dtype.itemsize).dtype
    common = Spec(common_shape([spec.shape for spec in specs]), widest)
    return common.with_categories(specs[0].categories)


def _mismatch(leaves: tuple[Leaf, Leaf], a: Spec, b: Spec, form: type, other_form: type) -> str:
    if any(isinstance(leaf, Index | Seed) for leaf in leaves) and len(set(map(repr, leaves))) > 1:
        return "give every dataset the same in that place"
    if form is not other_form:
        return (
            f"a batch of one is {_FORMS[form]}, and of the other {_FORMS[other_form]}; give both "
            f"the same {'sparse' if Csr in (form, other_form) else 'ragged'}="
        )
    if a.categories != b.categories and a.dtype.kind != "U":
        return "their categories differ; give both the same categories=, or dtype=str for the names"
    if a.dtype != b.dtype and not (a.dtype.kind == b.dtype.kind and a.dtype.kind in "SU"):
        return (
            f"one is {casts.type_name(a.dtype)}, and the other {casts.type_name(b.dtype)}; give "
            "both the same dtype="
        )
    first = int(form is tuple)
    lengths = zip(a.shape[first:], b.shape[first:], strict=False)
    unlike = len(a.shape) != len(b.shape) or any(None not in n and n[0] != n[1] for n in lengths)
    if unlike and form is not list:
        return (
            f"their samples have shapes {a.shape} and {b.shape}; give both ragged=True for a "
            "list, or select= to crop them alike"
        )
    return ""
