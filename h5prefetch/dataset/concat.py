"""`concat`: one dataset from several whose fields have one structure.

`Concatenated` is the `Dataset`: it matches the fields, and numbers the samples. `Joined` is its
binding: it deals a batch's samples to the datasets' own bindings, and puts their values together.
"""

import contextlib
import copy
import dataclasses
import functools
import sys
import threading
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, cast

import msgspec
import numpy as np

from h5prefetch.client.channel import Plan
from h5prefetch.client.delivery import Contents, MakeArray
from h5prefetch.dataset import casts
from h5prefetch.dataset.binding import Binding
from h5prefetch.dataset.dataset import Dataset
from h5prefetch.dataset.derived import DerivedField, LocalNumbers, Numbers
from h5prefetch.dataset.fields import Attr, Field, Index, Leaf, Mask, Seed
from h5prefetch.dataset.findings import Recipe
from h5prefetch.dataset.groups import BatchGroup
from h5prefetch.dataset.locating import Part
from h5prefetch.dataset.sorts import Agreement
from h5prefetch.dataset.sparse import Convert, Csr
from h5prefetch.dataset.splits import Reach
from h5prefetch.dataset.stored import Spec, common_shape, host_view
from h5prefetch.errors import ArgumentTypeError, ChangedError, MissingDatasetError, UsageError
from h5prefetch.model.arrays import Array, distinct, group_order, offsets, run_edges
from h5prefetch.user import arguments
from h5prefetch.wire import protocol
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


@dataclasses.dataclass(frozen=True)
class _Source:
    """A binding, and which of its fields stands for each of the joined ones."""

    binding: Binding
    fields: list[int]

    def pick(self, by_own_field: Sequence[Any]) -> list[Any]:
        return [by_own_field[field] for field in self.fields]

    def empty_batch(self) -> list[Any]:
        binding, group = self.binding, self.no_samples()
        contents = [Contents(np.empty(0, np.uint8), 0) for _ in binding.sizes(group)]
        binding.measure(group, contents)
        return self.pick(binding.values(group, 0, contents, host_view, np.asarray))

    def no_samples(self) -> BatchGroup:
        """One empty batch, for which no function of the user's is called."""
        nothing = np.empty(0, np.int64)
        group = self.binding.prepare(BatchGroup(nothing, [0], seeds=nothing), np.random.default_rng)
        return dataclasses.replace(group, edges=[0, 0])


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

    def _locate(self, numbers: Array) -> tuple[Array, Array]:
        starts = offsets([len(whole) for whole in self._wholes])
        if (table := self._table(starts.tolist())) is not None:
            numbers = table[numbers]
        first_parts = offsets([len(whole.parts) for whole in self._wholes])
        part, row = np.empty_like(numbers), np.empty_like(numbers)
        for owner, at in _by_owner(numbers, starts):
            part[at], row[at] = self._wholes[owner].locate(numbers[at] - starts[owner])
            part[at] += first_parts[owner]
        return part, row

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
        each = [_Source(whole._binding, own) for whole, own in zip(wholes, fields, strict=True)]
        specs = self._common_specs(each)
        sources, starts = _merged(wholes, each, connection, shared)
        table = None if self._renumber else self._table([0] * len(wholes), always=True)
        indices = {
            field: LocalNumbers() if leaf.local else Numbers(table)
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
        if -1 in (places := list(_places(ours, theirs))):
            first, second = (each._build(each._recipe.leaves) for each in (self, other))
            raise UsageError(
                f"datasets can only be joined if their fields have one structure, but one has "
                f"{first!r:.300} and another {second!r:.300}; give them the same keys and nesting"
            )
        return places

    def _common_specs(self, sources: list[_Source]) -> list[Spec]:
        pairs = zip(sources, self._wholes, strict=True)
        leaves = [source.pick(whole._recipe.leaves) for source, whole in pairs]
        specs = [source.pick(source.binding.specs) for source in sources]
        by_dataset = leaves, specs, [source.empty_batch() for source in sources]
        by_field = zip(*(zip(*each, strict=True) for each in by_dataset), strict=True)
        return [_common_spec(*map(list, field)) for field in by_field]


def _with_indices(dataset: Dataset, indices: Array | None) -> Dataset:
    result = copy.copy(dataset)
    result._indices = indices
    return result


def _merged(
    wholes: list[Dataset],
    sources: list[_Source],
    connection: Connection,
    shared: list[list[Agreement]],
) -> tuple[list[_Source], list[int]]:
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
                each = [(_Source(binding, sources[members[0]].fields), members)]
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


def _places(first: Any, other: Any) -> Iterator[int]:
    """For each field of one structure, its number in another, or -1 where they are not alike.

    Both hold their fields' numbers. The order of a dict's keys is no matter.
    """
    if isinstance(first, int) and isinstance(other, int):
        yield other
    elif isinstance(first, dict) and isinstance(other, dict) and first.keys() == other.keys():
        for key, child in first.items():
            yield from _places(child, other[key])
    elif arguments.is_list(first) and arguments.is_list(other) and len(first) == len(other):
        for pair in zip(first, other, strict=True):
            yield from _places(*pair)
    else:
        yield -1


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


@dataclasses.dataclass(slots=True)
class _Share:
    """The samples of a group that one of several bindings reads."""

    group: BatchGroup
    """In that binding's numbers, and without the batches that it has no part in."""
    places: Array
    """Of those samples, in the whole group."""
    batches: dict[int, int]
    """From a batch's number in the whole group to its number here."""


class Joined:
    """Several bindings behind the methods of one. Their fields share a window, side by side.

    A slot holds each binding's samples apart. So a batch that takes from several is put together
    with one copy, and one that takes from a single binding is delivered as it lies.
    """

    def __init__(
        self,
        sources: list[_Source],
        table: Array | None,
        specs: list[Spec],
        indices: Mapping[int, DerivedField],
    ) -> None:
        """
        Args:
            table: Each sample's number among all the sources' samples, where that is not its own.
            indices: For each `Index` field, what gives its values.
        """
        self._sources, self._table, self.specs, self._indices = sources, table, specs, indices
        bindings = self._bindings = [source.binding for source in sources]
        self._starts = offsets([each.count for each in bindings])
        self.count = self.common_rows = int(self._starts[-1]) if table is None else len(table)
        counts = np.diff(self._starts)
        if table is not None:
            owners = self._starts.searchsorted(table, "right") - 1
            counts = np.bincount(owners, minlength=len(bindings))
        self._weights: list[float] = (counts / max(1, self.count)).tolist()
        self.sample_bytes = float(np.dot(self._weights, [each.sample_bytes for each in bindings]))
        self.inodes = {inode for each in bindings for inode in each.inodes}
        self.files = tuple(files for each in bindings for files in each.files)
        self.has_boxes = any(each.has_boxes for each in bindings)
        self.wants_local = any(each.wants_local for each in bindings)
        self.wants_seeds = any(each.wants_seeds for each in bindings)
        self.in_place = len(bindings) == 1 and bindings[0].in_place

        self._unused = [source.binding.plan(source.no_samples()).fields for source in sources]
        self._first_fields: list[int] = offsets([*map(len, self._unused)]).tolist()
        if self._first_fields[-1] > protocol.MAX_FIELDS:
            raise UsageError(
                f"these datasets have {self._first_fields[-1]} fields between them, and the limit "
                f"is {protocol.MAX_FIELDS}; make one Dataset of the files that are laid out alike"
            )
        forms = [type(value) for value in sources[0].empty_batch()]
        self._lists = {field for field, form in enumerate(forms) if form is list}

    def numbering(self) -> tuple[list[bytes], list[bytes]]:
        each = [binding.numbering() for binding in self._bindings]
        table = [] if self._table is None else [self._table.astype("<i8").tobytes()]
        return [a for own, _ in each for a in own] + table, [a for _, own in each for a in own]

    def block_starts(self, buffer: int, unchunked: int) -> Array:
        pairs = zip(self._bindings, self._starts, strict=False)
        starts = distinct(*(each.block_starts(buffer, unchunked) + at for each, at in pairs))
        if self._table is None:
            return starts
        return run_edges(starts.searchsorted(self._table, "right"))[:-1]

    def reach(self, samples: Array, if_continuous: bool) -> Reach:
        for number, share in self._shares(BatchGroup(samples, [0, len(samples)])).items():
            for places, first, last in self._bindings[number].reach(
                share.group.samples, if_continuous
            ):
                yield share.places[places], first, last

    def open_request(self, first: BatchGroup | None, **options: Any) -> protocol.Open:
        shares = self._shares(first) if first else {}
        requests = [
            each.open_request(shares[number].group if number in shares else None, **options)
            for number, each in enumerate(self._bindings)
        ]
        files: dict[tuple[bytes, ...], int] = {}
        fields = [
            msgspec.structs.replace(
                field,
                files=files.setdefault(request.files[field.files], len(files)),
                sample_bytes=field.sample_bytes * weight,
            )
            for request, weight in zip(requests, self._weights, strict=True)
            for field in request.fields
        ]
        attributes = [each for request in requests for each in request.attributes]
        return msgspec.structs.replace(
            requests[0], files=list(files), fields=fields, attributes=attributes
        )

    def prepare(self, group: BatchGroup, rng: Callable[[int], np.random.Generator]) -> BatchGroup:
        """The bindings take turns with each batch's generator, or their boxes would be alike."""
        if not self.has_boxes:
            return group
        rng = functools.cache(rng)
        faults: dict[int, BaseException] = {}
        for number, share in self._shares(group).items():
            batches = list(share.batches)
            own = self._bindings[number].prepare(share.group, _renumbered(rng, batches))
            if own.error is not None:
                faults.setdefault(batches[own.batches], own.error)
            for key, arrays in own.boxes.items():
                spread = [np.zeros((len(group.samples), *a.shape[1:]), a.dtype) for a in arrays]
                for whole, array in zip(spread, arrays, strict=True):
                    whole[share.places[: len(array)]] = array
                group.boxes[number, key] = tuple(spread)
        return group.failing_at(min(faults), faults[min(faults)]) if faults else group

    def plan(self, group: BatchGroup) -> Plan:
        plans = {n: self._bindings[n].plan(share.group) for n, share in self._shares(group).items()}
        fields = [plans[n].fields if n in plans else each for n, each in enumerate(self._unused)]
        items, nbytes = [a for own in fields for a in own], sum(p.nbytes for p in plans.values())
        return Plan(len(group.samples), group.batches, items, nbytes)

    def sizes(self, group: BatchGroup) -> list[int]:
        sizes = [0] * self._first_fields[-1]
        for number, share in self._shares(group).items():
            sizes[self._fields(number)] = self._bindings[number].sizes(share.group)
        return sizes

    def sample_of(self, group: BatchGroup, field: int, item: int) -> int:
        number = int(np.searchsorted(self._first_fields, field, "right")) - 1
        if (share := self._shares(group).get(number)) is None:
            return 0
        field -= self._first_fields[number]
        return int(share.places[self._bindings[number].sample_of(share.group, field, item)])

    def measure(self, group: BatchGroup, contents: list[Contents]) -> None:
        group.shares = self._shares(group)
        for number, share in group.shares.items():
            self._bindings[number].measure(share.group, contents[self._fields(number)])

    def values(
        self,
        group: BatchGroup,
        batch: int,
        contents: list[Contents],
        make: MakeArray,
        convert: Convert,
        skipped: Container[int] = (),
    ) -> list[Any]:
        at = group.span(batch)
        shares = {n: share for n, share in group.shares.items() if batch in share.batches}
        wanted = {field for field in range(len(self.specs)) if field not in skipped}

        def read(fields: set[int], make: MakeArray, convert: Convert) -> Iterator[list[Any]]:
            """Each binding's values of these fields."""
            for number, share in shares.items():
                source, own = self._sources[number], contents[self._fields(number)]
                others = [at for field, at in enumerate(source.fields) if field not in fields]
                there = share.group, share.batches[batch]
                yield source.pick(source.binding.values(*there, own, make, convert, others))

        result: list[Any] = [None] * len(self.specs)
        for field in wanted & self._indices.keys():
            result[field] = convert(self._indices[field].batch(group, at))
        wanted -= self._indices.keys()
        if not shares:
            empty = self._sources[0].empty_batch()
            for field in wanted:
                result[field] = _converted(empty[field], convert)
            return result

        places = [
            each.places[each.group.span(each.batches[batch])] - at.start for each in shares.values()
        ]
        # Lists are only reordered, so their arrays can take their final form at once.
        final = wanted if len(shares) == 1 else wanted & self._lists
        if final:
            each = list(read(final, make, convert))
            for field in final:
                result[field] = _items([values[field] for values in each], places)
        if copied := wanted - final:
            each = list(read(copied, host_view, np.asarray))
            for field in copied:
                joined = _arrays([values[field] for values in each], places)
                result[field] = _converted(joined, convert)
        return result

    def _fields(self, number: int) -> slice:
        """Where a binding's stored fields are in a plan."""
        return slice(self._first_fields[number], self._first_fields[number + 1])

    def _shares(self, group: BatchGroup) -> dict[int, _Share]:
        numbers = group.samples if self._table is None else self._table[group.samples]
        shares = {}
        for number, places in _by_owner(numbers, self._starts):
            edges = places.searchsorted(group.edges)
            batches = np.flatnonzero(np.diff(edges))
            own = BatchGroup(
                numbers[places] - self._starts[number], [0, *edges[batches + 1].tolist()]
            )
            own.seeds = None if group.seeds is None else group.seeds[places]
            own.boxes = {
                key: tuple(each[places] for each in arrays)
                for (owner, key), arrays in group.boxes.items()
                if owner == number
            }
            shares[number] = _Share(own, places, {b: n for n, b in enumerate(batches.tolist())})
        return shares


def _by_owner(numbers: Array, starts: Array) -> Iterator[tuple[int, Array]]:
    """Each stretch between `starts` that has some of the numbers, and the places of those."""
    if len(numbers):
        owners = starts.searchsorted(numbers, "right") - 1
        order = group_order(owners)
        for places in np.split(order, run_edges(owners[order])[1:-1]):
            yield int(owners[places[0]]), places


def _renumbered(
    rng: Callable[[int], np.random.Generator], batches: list[int]
) -> Callable[[int], np.random.Generator]:
    return lambda batch: rng(batches[batch])


def _items(pieces: list[Any], places: list[Array]) -> Any:
    """One list from several. A single piece, of any form, is the batch already."""
    if len(pieces) == 1:
        return pieces[0]
    found = [item for piece in pieces for item in piece]
    return [found[at] for at in np.concatenate(places).argsort().tolist()]


def _arrays(pieces: list[Any], places: list[Array]) -> Any:
    """A new stacked array, sparse rows or `(values, offsets)`, given the places of the samples."""
    if isinstance(pieces[0], Csr):
        return Csr.joined(pieces, np.concatenate(places))
    if isinstance(pieces[0], tuple):
        _check_alike([values for values, _ in pieces], " after their first axis")
        cut = [[values[a:b] for a, b in pairwise(edges.tolist())] for values, edges in pieces]
        samples = _items(cut, places)
        return np.concatenate(samples), offsets([len(each) for each in samples])
    _check_alike(pieces, "")
    widest = max(pieces, key=lambda piece: piece.itemsize).dtype  # Text differs in its length.
    result = np.empty((sum(map(len, places)), *pieces[0].shape[1:]), widest)
    for piece, at in zip(pieces, places, strict=True):
        result[at] = piece
    return result


def _converted(value: Any, convert: Convert) -> Any:
    if isinstance(value, list | Csr):
        return value
    return tuple(map(convert, value)) if isinstance(value, tuple) else convert(value)


def _check_alike(pieces: list[Array], where: str) -> None:
    for piece in pieces:
        if piece.shape[1:] != pieces[0].shape[1:]:
            raise UsageError(
                f"a batch of joined datasets mixes shapes {pieces[0].shape[1:]} and "
                f"{piece.shape[1:]}{where}; give the field ragged=True in each for a list, or "
                "select= to crop them alike"
            )
