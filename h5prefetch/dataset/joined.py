"""Several bindings behind the methods of one. Their fields share a window, side by side.

A slot holds each binding's samples apart. So a batch that takes from several is put together here,
with one copy, and one that takes from a single binding is delivered as it lies.
"""

import dataclasses
import functools
from collections.abc import Callable, Container, Mapping
from itertools import pairwise
from typing import Any

import msgspec
import numpy as np

from h5prefetch.client.channel import Plan
from h5prefetch.client.delivery import Contents, MakeArray
from h5prefetch.dataset.binding import Binding
from h5prefetch.dataset.groups import BatchGroup, Share
from h5prefetch.dataset.sparse import Csr
from h5prefetch.dataset.splits import Reach
from h5prefetch.dataset.stored import Spec, host_view
from h5prefetch.errors import UsageError
from h5prefetch.model.arrays import Array, distinct, group_order, offsets, run_edges
from h5prefetch.wire import protocol


@dataclasses.dataclass(frozen=True)
class JoinedPart:
    """A binding, and which of its fields stands for each of the joined ones."""

    binding: Binding
    fields: list[int]

    def empty_batch(self) -> list[Any]:
        binding, group = self.binding, self.no_samples()
        contents = [Contents(np.empty(0, np.uint8), 0) for _ in binding.sizes(group)]
        binding.measure(group, contents)
        values = binding.values(group, 0, contents, host_view, np.asarray)
        return [values[field] for field in self.fields]

    def no_samples(self) -> BatchGroup:
        """One empty batch, for which no function of the user's is called."""
        nothing = np.empty(0, np.int64)
        group = self.binding.prepare(BatchGroup(nothing, [0], seeds=nothing), np.random.default_rng)
        return dataclasses.replace(group, edges=[0, 0])


class Joined:
    def __init__(
        self,
        sources: list[JoinedPart],
        table: Array | None,
        specs: list[Spec],
        indices: Mapping[int, Callable[[BatchGroup], Array]],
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
        counts = np.diff(self._starts) if table is None else self._counts(table)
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
                group.boxes[key * len(self._bindings) + number] = tuple(spread)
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
        convert: Callable[[Array], Any],
        skipped: Container[int] = (),
    ) -> list[Any]:
        at = group.span(batch)
        shares = {n: share for n, share in group.shares.items() if batch in share.batches}
        wanted = {field for field in range(len(self.specs)) if field not in skipped}

        def read(fields: set[int], *output: Any) -> list[list[Any]]:
            return [
                self._read(n, share, batch, contents, fields, output) for n, share in shares.items()
            ]

        result: list[Any] = [None] * len(self.specs)
        for field in wanted & self._indices.keys():
            result[field] = convert(self._indices[field](group)[at].astype(np.int64))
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
            each = read(final, make, convert)
            for field in final:
                result[field] = _items([values[field] for values in each], places)
        if copied := wanted - final:
            each = read(copied, host_view, np.asarray)
            for field in copied:
                joined = _arrays([values[field] for values in each], places)
                result[field] = _converted(joined, convert)
        return result

    def _read(
        self,
        number: int,
        share: Share,
        batch: int,
        contents: list[Contents],
        fields: set[int],
        output: tuple[Any, ...],
    ) -> list[Any]:
        """One binding's values of these fields, in the joined fields' order."""
        source, (make, convert) = self._sources[number], output
        skipped = [own for field, own in enumerate(source.fields) if field not in fields]
        values = source.binding.values(
            share.group,
            share.batches[batch],
            contents[self._fields(number)],
            make,
            convert,
            skipped,
        )
        return [values[own] for own in source.fields]

    def _fields(self, number: int) -> slice:
        """Where a binding's stored fields are in a plan."""
        return slice(self._first_fields[number], self._first_fields[number + 1])

    def _counts(self, numbers: Array) -> Array:
        owners = self._starts.searchsorted(numbers, "right") - 1
        return np.bincount(owners, minlength=len(self._bindings))

    def _shares(self, group: BatchGroup) -> dict[int, Share]:
        if not len(group.samples):
            return {}
        numbers = group.samples if self._table is None else self._table[group.samples]
        owners = self._starts.searchsorted(numbers, "right") - 1
        order, count, shares = group_order(owners), len(self._bindings), {}
        for places in np.split(order, run_edges(owners[order])[1:-1]):
            number = int(owners[places[0]])
            edges = places.searchsorted(group.edges)
            batches = np.flatnonzero(np.diff(edges))
            own = BatchGroup(
                numbers[places] - self._starts[number], [0, *edges[batches + 1].tolist()]
            )
            own.seeds = None if group.seeds is None else group.seeds[places]
            own.boxes = {
                key // count: tuple(each[places] for each in arrays)
                for key, arrays in group.boxes.items()
                if key % count == number
            }
            shares[number] = Share(own, places, {b: n for n, b in enumerate(batches.tolist())})
        return shares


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


def _converted(value: Any, convert: Callable[[Array], Any]) -> Any:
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
