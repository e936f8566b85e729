"""A dataset's fields, bound to the files as they were at one moment. It never changes.

It turns samples into a plan for the daemon, and the slot that comes back into batches.
"""

import os
from collections.abc import Callable, Container, Sequence
from typing import Any

import msgspec
import numpy as np

from h5prefetch.client.channel import Plan
from h5prefetch.client.delivery import Contents, MakeArray, ReadySlot
from h5prefetch.dataset import blocks, pairing
from h5prefetch.dataset.alignment import Alignment
from h5prefetch.dataset.boxes import ChosenBoxField, RangeField, same_function
from h5prefetch.dataset.derived import (
    AttributeField,
    DerivedField,
    LocalNumbers,
    Numbers,
    RealRows,
    Seeds,
)
from h5prefetch.dataset.fields import Attr, Index, Leaf, Mask, Seed
from h5prefetch.dataset.findings import Findings, Recipe
from h5prefetch.dataset.groups import BatchGroup
from h5prefetch.dataset.sorts import Agreement
from h5prefetch.dataset.sparse import SparseField, delivered
from h5prefetch.dataset.splits import Reach
from h5prefetch.dataset.stored import RowField, StoredField
from h5prefetch.errors import Error, UsageError
from h5prefetch.model.arrays import Array
from h5prefetch.wire import protocol
from h5prefetch.wire.connection import Connection


class Binding:
    def __init__(
        self, recipe: Recipe, connection: Connection, agreements: Sequence[Agreement] = ()
    ) -> None:
        """In a `concat`, each field has an agreement with those in its place."""
        found = Findings(recipe, connection, dict(zip(recipe.leaves, agreements, strict=False)))
        self.parts, self._attributes = found.parts, found.known
        self.inodes = {inode for parts in self.parts.values() for inode in parts.inodes}
        self.alignment = Alignment(recipe, found)
        self.samples, self.common_rows = self.alignment.samples, self.alignment.common_rows
        self.stored: list[StoredField] = []
        """What the daemon reads, in the order of a plan."""
        self._fields: list[tuple[StoredField | DerivedField, int]] = []
        """By leaf, with its place in `stored`."""
        for leaf in recipe.leaves:
            bound = self._bind(leaf, found)
            self._fields.append((bound, len(self.stored)))
            if isinstance(bound, StoredField):
                self.stored.append(bound)
            if isinstance(bound, SparseField):
                self.stored.append(bound.column_field)
        self.specs = [bound.spec for bound, _ in self._fields]
        self.in_place = not any(isinstance(bound, SparseField) for bound in self.stored)
        """Whether a batch lies in its slot as it is delivered."""
        self._boxed = [bound for bound in self.stored if isinstance(bound, ChosenBoxField)]
        self.count, self.has_boxes = self.samples.count, bool(self._boxed)
        self.wants_local = any(isinstance(leaf, Index) and leaf.local for leaf in recipe.leaves)
        self.wants_seeds = any(isinstance(leaf, Seed) for leaf in recipe.leaves)
        if len(self.stored) > protocol.MAX_FIELDS:
            raise UsageError(
                f"there are {len(self.stored)} fields, and the limit is {protocol.MAX_FIELDS}; "
                "datasets that hold further rows of one field go in that field's path"
            )
        pairing.check(recipe, found, self.alignment, self._boxed)

    @property
    def files(self) -> tuple[tuple[bytes, ...], ...]:
        """Each stored field's."""
        return tuple(parts.lookup.files for parts in self.parts.values())

    @property
    def sample_bytes(self) -> float:
        """The mean size of a sample, without its boxes."""
        return sum(bound.sample_bytes for bound in self.stored)

    def numbering(self) -> tuple[list[bytes], list[bytes]]:
        """What of the fields, and what of the files, decides which sample has which number.

        Saved states hold digests of these. Folders are left out, so that data can move.
        """
        fields, files = [], []
        for parts in self.parts.values():
            fields.append(b"\0".join(name.lstrip(b"/") for name in parts.names))
            fields.append(np.asarray(parts.starts, "<i8").tobytes())
            fields += [msgspec.json.encode(parts.shapes), *parts.span_numbering()]
            if (windows := self.alignment.windows.get(parts.field)) and len(windows.gaps):
                fields.append(windows.gaps.astype("<i8").tobytes())
            files.append(b"\0".join(map(os.path.basename, parts.lookup.files)))
        return fields, files

    def block_starts(self, buffer: int, unchunked: int) -> Array:
        """The first sample of each stretch that shares chunks."""
        return blocks.starts(self.stored, self.samples, buffer, unchunked)

    def reach(self, samples: Array, if_continuous: bool) -> Reach:
        """With `if_continuous`, nothing unless some window may cross into another part."""
        windows, row_maps = self.alignment.windows, self.alignment.row_maps
        if if_continuous and not any(field.continuous for field in windows):
            return
        places, common = np.arange(len(samples)), self.samples.rows(samples)
        shared = []
        for field, own in windows.items():
            if row_maps[field].is_identity:
                shared.append(own.ends(common))
            elif field.continuous or not if_continuous:
                yield places, *own.ends(row_maps[field](common))
        if shared:
            if any(parts.field.window is None for parts in self.alignment.plain):
                shared.append((common, common))
            firsts, lasts = zip(*shared, strict=True)
            yield places, np.min(firsts, axis=0), np.max(lasts, axis=0)

    def open_request(self, first: BatchGroup | None, **options: Any) -> protocol.Open:
        """`first` is a prepared group, from which the size of boxes is judged."""
        files = list(dict.fromkeys(bound.parts.lookup.files for bound in self.stored))
        fields = [
            each.describe(files.index(each.parts.lookup.files), first) for each in self.stored
        ]
        cwd = self.stored[0].parts.lookup.cwd if self.stored else b"/"
        return protocol.Open(files, cwd, fields, self._attributes, **options)

    def prepare(self, group: BatchGroup, rng: Callable[[int], np.random.Generator]) -> BatchGroup:
        """Call the `boxes` functions, once for each batch. A fault waits for its batch."""
        if not self._boxed:
            return group
        results: dict[int, list[tuple[Array, Array, Array]]] = {c.function: [] for c in self._boxed}
        for batch in range(group.batches):
            try:
                chosen = self._call_boxes(group.samples[group.span(batch)], rng(batch))
            except Exception as error:
                group = group.failing_at(batch, error)
                break
            for function, result in chosen.items():
                results[function].append(result)
        for bound in self._boxed:
            nothing = np.empty((0, len(bound.field.axes)), np.int64)
            found = results[bound.function] or [(nothing[:, 0], nothing, nothing)]
            group.boxes[bound.function] = tuple(map(np.concatenate, zip(*found, strict=True)))
        return group

    def plan(self, group: BatchGroup) -> Plan:
        common = self.samples.rows(group.samples)
        requests = [bound.items(group, common) for bound in self.stored]
        items, nbytes = [items for items, _ in requests], sum(size for _, size in requests)
        return Plan(len(group.samples), group.batches, items, nbytes)

    def sizes(self, group: BatchGroup) -> list[int]:
        """The bytes that each stored field takes in the group's slot."""
        common = self.samples.rows(group.samples)
        return [bound.items(group, common)[1] for bound in self.stored]

    def sample_of(self, group: BatchGroup, field: int, item: int) -> int:
        """The place in the group of the sample that an item of its plan belongs to."""
        return item // self.stored[field].sample_items if self.stored else 0

    def measure(self, group: BatchGroup, contents: list[Contents]) -> None:
        """Work out where samples of differing shapes or types lie in the group's slot."""
        for bound, each in zip(self.stored, contents, strict=True):
            if bound.fixed_shape is None or bound.dtype.hasobject:
                bound.measure(each, group, self.samples.rows(group.samples))

    def values(
        self,
        group: BatchGroup,
        batch: int,
        contents: list[Contents],
        make: MakeArray,
        convert: Callable[[Array], Any],
        skipped: Container[int] = (),
    ) -> list[Any]:
        """Of each field, for one of a group's batches. Those `skipped` are None.

        Sparse rows are still on the host, for `sparse.delivered`.
        """
        at = group.span(batch)
        result: list[Any] = []
        for place, (bound, first) in enumerate(self._fields):
            if place in skipped:
                value = None
            elif type(bound) is SparseField:
                value = bound.rows(contents[first], contents[first + 1], at, convert)
            elif isinstance(bound, StoredField):
                value = bound.batch(contents[first], at.start, at.stop, make, convert)
            elif isinstance(value := bound.batch(group, at), np.ndarray):
                value = convert(value)
            result.append(value)
        return result

    def _call_boxes(self, samples: Array, rng: np.random.Generator) -> dict[int, Any]:
        samples = samples.astype(np.int64)
        chosen = {}
        for bound in self._boxed:
            if bound.function not in chosen:
                chosen[bound.function] = bound.call(samples.copy(), rng)
            bound.check(samples, *chosen[bound.function])
        return chosen

    def _bind(self, leaf: Leaf, found: Findings) -> StoredField | DerivedField:
        row_maps, windows = self.alignment.row_maps, self.alignment.windows
        match leaf:
            case Index():
                return LocalNumbers() if leaf.local else Numbers()
            case Seed():
                return Seeds()
            case Mask(field=field):
                return RealRows(self.samples, row_maps[field], windows[field])
            case Attr():
                return AttributeField(self.samples, row_maps[leaf], found.attributes[leaf].packed)
        parts = self.parts[leaf]
        if leaf.boxes is not None:
            function = [same_function(leaf.boxes, each.boxes) for each in self.parts].index(True)
            return ChosenBoxField(parts, function, self.alignment.episodes.get(leaf))
        kind = SparseField if parts.columns else RangeField if parts.offsets else RowField
        return kind(parts, row_maps[leaf], windows.get(leaf))


class SlotBatches:
    """It holds the slot's lease until its last batch has been made."""

    def __init__(self, binding: Binding, group: BatchGroup, slot: ReadySlot) -> None:
        self._binding, self._group, self._slot = binding, group, slot
        self._made = 0
        self._failure: tuple[int, Error] | None = None
        """The first sample that could not be read, and why."""
        for field, item, failure in slot.failures:
            sample = binding.sample_of(group, field, item)
            if self._failure is None or sample < self._failure[0]:
                self._failure = sample, failure.error()
        binding.measure(group, slot.contents)

    @property
    def left(self) -> int:
        return self._group.batches - self._made

    def next(self) -> list[Any]:
        """The value of each field."""
        batch, group, slot = self._made, self._group, self._slot
        self._made += 1
        try:
            if self._failure and (self._failure[0] < group.edges[batch + 1] or not slot.size):
                raise self._failure[1]
            values = self._binding.values(group, batch, slot.contents, slot.array, slot.convert)
            return values if self._binding.in_place else delivered(values, slot.convert)
        finally:
            if not self.left:
                self.close()

    def contents(self) -> list[Contents]:
        """Each stored field's values as they lie in the slot, in place of batches."""
        if self._failure:
            raise self._failure[1]
        return self._slot.contents

    def close(self) -> None:
        self._failure = None
        self._slot.close()
