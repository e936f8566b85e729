"""A dataset's fields, bound to the files as they were at one moment. It never changes."""

import os
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any

import msgspec
import numpy as np

from h5prefetch.client.channel import Plan
from h5prefetch.client.delivery import Contents, MakeArray, ReadySlot
from h5prefetch.dataset import alignment, blocks, pairing
from h5prefetch.dataset.alignment import RowMap, RowWindows, Samples
from h5prefetch.dataset.boxes import BoxField, same_function
from h5prefetch.dataset.derived import (
    AttributeField,
    DerivedField,
    LocalNumbers,
    Numbers,
    RealRows,
    Seeds,
)
from h5prefetch.dataset.fields import Attr, Field, Index, Leaf, Mask, Seed
from h5prefetch.dataset.findings import Findings, Recipe
from h5prefetch.dataset.groups import BatchGroup
from h5prefetch.dataset.parts import Parts
from h5prefetch.dataset.sorts import Agreement
from h5prefetch.dataset.sparse import SparseField, delivered
from h5prefetch.dataset.splits import Reach
from h5prefetch.dataset.stored import RangeField, RowField, Spec, StoredField
from h5prefetch.errors import Error, UsageError
from h5prefetch.model import values
from h5prefetch.model.arrays import Array
from h5prefetch.wire import protocol
from h5prefetch.wire.connection import Connection


class Binding:
    def __init__(
        self, recipe: Recipe, connection: Connection, agreements: Sequence[Agreement] = ()
    ) -> None:
        """In a `concat`, each field has an agreement with those in its place."""
        findings = Findings(recipe, connection, dict(zip(recipe.leaves, agreements, strict=False)))
        self.parts, found, self._attributes = findings.parts, findings.attributes, findings.known
        self.inodes = {inode for parts in self.parts.values() for inode in parts.inodes}
        with_rows = [parts for parts in self.parts.values() if _has_rows(parts.field)]
        boxed = [p for f, p in self.parts.items() if f.boxes is not None and len(f.axes) == 1]
        self.episodes = alignment.cut_episodes(recipe.episodes, with_rows, boxed)
        self.row_maps: dict[Field | Attr, RowMap] = {}
        rows = self.common_rows = self._line_up(recipe, with_rows, found)
        self._windows = {
            field: RowWindows(parts, self.episodes.get(field))
            for field, parts in self.parts.items()
            if field.window is not None
        }
        dropping = [(f, each) for f, each in self._windows.items() if f.edge == "drop"]
        self.samples = Samples(rows, [each.whole(self.row_maps[f]) for f, each in dropping])

        self._fields = [self._bind(leaf, found) for leaf in recipe.leaves]
        read = (bound for bound in self._fields if isinstance(bound, StoredField))
        self.stored = [lane for bound in read for lane in bound.lanes]
        self.in_place = not any(isinstance(bound, SparseField) for bound in self.stored)
        """Whether a batch lies in its slot as it is delivered."""
        self.boxed = [bound for bound in self.stored if isinstance(bound, BoxField)]
        self.count, self.has_boxes = self.samples.count, bool(self.boxed)
        self.wants_local = any(isinstance(leaf, Index) and leaf.local for leaf in recipe.leaves)
        self.wants_seeds = any(isinstance(leaf, Seed) for leaf in recipe.leaves)
        if len(self.stored) > protocol.MAX_FIELDS:
            raise UsageError(
                f"there are {len(self.stored)} fields, and the limit is {protocol.MAX_FIELDS}; "
                "datasets that hold further rows of one field go in that field's path"
            )

        self._check_pairs(recipe, with_rows, found)

    def _line_up(
        self, recipe: Recipe, with_rows: list[Parts], found: dict[Attr, protocol.Attributes]
    ) -> int:
        """Fill in `row_maps`, and give the number of common rows."""
        wholes: dict[Field | Attr, Array] = {
            field: parts.file for field, parts in self.parts.items() if _is_whole(field)
        }
        wholes |= {attr: np.array(each.file) for attr, each in found.items()}
        counts = [(repr(leaf), len(file)) for leaf, file in wholes.items() if leaf.rows is None]
        lengths = ((attr, len(attr.rows)) for attr in found if attr.rows is not None)
        given = {f"rows= of {attr} has {n} entries": n for attr, n in lengths}
        if recipe.length is not None:
            given[f"length is {recipe.length}"] = recipe.length
        rows = alignment.common_rows(with_rows, counts, given)
        self.row_maps |= {parts.field: RowMap(parts.field.rows) for parts in with_rows}
        for leaf, file in wholes.items():
            files, episodes = recipe.lookups[leaf].files, self.episodes
            self.row_maps[leaf] = (
                alignment.attribute_map(leaf, files, file, with_rows, episodes)
                if isinstance(leaf, Attr) and leaf.rows is not None
                else alignment.repeat_map(repr(leaf), files, file, with_rows, rows, episodes)
            )
        return rows

    def _check_pairs(
        self, recipe: Recipe, with_rows: list[Parts], found: dict[Attr, protocol.Attributes]
    ) -> None:
        # One that is given twice, once with rows, has been thought about.
        placed = {(attr.patterns, attr.name) for attr in found if attr.rows is not None}
        for attr in (each for each in found if (each.patterns, each.name) not in placed):
            own = recipe.lookups[attr], found[attr], self.row_maps[attr]
            pairing.check_attribute(attr, *own, with_rows, self.episodes)
        pairing.check(self._lineups(recipe, found), takes_rows=True)
        for parts in with_rows:
            pairing.check_joined(parts)
            if (offsets := parts.offsets) is not None and not parts.field.by_position:
                named = "its offsets", offsets.lookup, offsets.file, offsets.names
                pairing.check((_lineup(parts, parts.starts), pairing.Lineup(*named, parts.starts)))
        pairing.check_labels(with_rows)
        checked = [bound for bound in self.boxed if not bound.field.by_position]
        for function in {bound.function for bound in checked}:
            shared = (bound.parts for bound in checked if bound.function == function)
            pairing.check(_lineup(parts, np.arange(len(parts) + 1)) for parts in shared)

    def _lineups(
        self, recipe: Recipe, found: dict[Attr, protocol.Attributes]
    ) -> Iterator[pairing.Lineup]:
        """The fields that pair by position. `rows=` says outright how a field pairs."""
        for leaf, row_map in self.row_maps.items():
            if row_map.rows is not None or (isinstance(leaf, Field) and leaf.by_position):
                continue
            if row_map.part_starts is not None:
                starts = np.append(row_map.part_starts, self.common_rows)
            elif isinstance(leaf, Attr):
                starts = np.arange(self.common_rows + 1)
            else:
                starts = self.parts[leaf].starts
            if isinstance(leaf, Attr):
                file, names = np.array(found[leaf].file), found[leaf].name
                yield pairing.Lineup(repr(leaf), recipe.lookups[leaf], file, names, starts)
            else:
                yield _lineup(self.parts[leaf], starts)

    @property
    def specs(self) -> list[Spec]:
        return [bound.spec for bound in self._fields]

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
            if (windows := self._windows.get(parts.field)) and len(windows.gaps):
                fields.append(windows.gaps.astype("<i8").tobytes())
            files.append(b"\0".join(map(os.path.basename, parts.lookup.files)))
        return fields, files

    def block_starts(self, buffer: int, unchunked: int) -> Array:
        """The first sample of each stretch that shares chunks."""
        return blocks.starts(self.stored, self.samples, buffer, unchunked)

    def reach(self, samples: Array, if_continuous: bool) -> Reach:
        """With `if_continuous`, nothing unless some window may cross into another part."""
        if if_continuous and not any(field.continuous for field in self._windows):
            return
        places, common = np.arange(len(samples)), self.samples.rows(samples)
        shared = []
        for field, windows in self._windows.items():
            if self.row_maps[field].is_identity:
                shared.append(windows.ends(common))
            elif field.continuous or not if_continuous:
                yield places, *windows.ends(self.row_maps[field](common))
        if shared:
            plain = (f for f in self.parts if f.window is None and _has_rows(f) and f.rows is None)
            firsts, lasts = zip(*shared, *[(common, common)] * any(plain), strict=True)
            yield places, np.min(firsts, axis=0), np.max(lasts, axis=0)

    def open_request(self, first: BatchGroup | None, **options: Any) -> protocol.Open:
        """`first` is a prepared group, from which the size of boxes is judged."""
        files: list[tuple[bytes, ...]] = []
        fields = []
        for bound in self.stored:
            own = bound.parts.lookup.files
            if own not in files:
                files.append(own)
            field = bound.describe(files.index(own), first)
            fields.append(msgspec.structs.replace(field, storage=bound.parts.lookup.storage))
        cwd = self.stored[0].parts.lookup.cwd if self.stored else b"/"
        return protocol.Open(files, cwd, fields, self._attributes, **options)

    def prepare(self, group: BatchGroup, rng: Callable[[int], np.random.Generator]) -> BatchGroup:
        """Call the `boxes` functions, once for each batch. A fault waits for its batch."""
        if not self.boxed:
            return group
        results: dict[int, list[tuple[Array, Array, Array]]] = {c.function: [] for c in self.boxed}
        for batch in range(group.batches):
            try:
                chosen = self._call_boxes(group.samples[group.span(batch)], rng(batch))
            except Exception as error:
                group = group.failing_at(batch, error)
                break
            for function, result in chosen.items():
                results[function].append(result)
        for bound in self.boxed:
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
        """Work out where samples of differing shapes lie in the group's slot."""
        for bound, each in zip(self.stored, contents, strict=True):
            bound.measure(each, group, lambda: self.samples.rows(group.samples))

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
        stored, common = iter(contents), None
        for place, bound in enumerate(self._fields):
            own = next(stored) if isinstance(bound, StoredField) else None
            columns = next(stored) if type(bound) is SparseField else None
            if place in skipped:
                result.append(None)
                continue
            if type(bound) is SparseField:
                assert own is not None
                assert columns is not None
                result.append(bound.rows(own, columns, at, convert))
                continue
            if isinstance(bound, StoredField):
                assert own is not None
                result.append(bound.batch(own, at.start, at.stop, make, convert))
                continue
            if common is None:
                common = self.samples.rows(group.samples[at].astype(np.int64))
            value = bound.batch(group, at, common)
            result.append(convert(value) if isinstance(value, np.ndarray) else value)
        return result

    def _call_boxes(self, samples: Array, rng: np.random.Generator) -> dict[int, Any]:
        samples = samples.astype(np.int64)
        chosen = {}
        for bound in self.boxed:
            if bound.function not in chosen:
                chosen[bound.function] = bound.call(samples.copy(), rng)
            bound.check(samples, *chosen[bound.function])
        return chosen

    def _bind(
        self, leaf: Leaf, found: dict[Attr, protocol.Attributes]
    ) -> StoredField | DerivedField:
        match leaf:
            case Index():
                return LocalNumbers() if leaf.local else Numbers()
            case Seed():
                return Seeds()
            case Mask(field=field):
                return RealRows(self.row_maps[field], self._windows[field])
            case Attr():
                return AttributeField(
                    self.row_maps[leaf], list(map(values.unpack, found[leaf].packed))
                )
            case Field() if self.parts[leaf].columns is not None:
                return SparseField(self.parts[leaf], self.row_maps[leaf], self._windows.get(leaf))
            case Field(offsets=tuple()):
                return RangeField(self.parts[leaf], self.row_maps[leaf])
            case Field(boxes=None):
                return RowField(self.parts[leaf], self.row_maps[leaf], self._windows.get(leaf))
        function = [same_function(leaf.boxes, each.boxes) for each in self.parts].index(True)
        return BoxField(self.parts[leaf], function, self.episodes.get(leaf))


def _lineup(parts: Parts, starts: Array) -> pairing.Lineup:
    return pairing.Lineup(repr(parts.field), parts.lookup, parts.file, parts.names, starts)


def _has_rows(field: Field) -> bool:
    return field.boxes is None and not _is_whole(field)


def _is_whole(field: Field) -> bool:
    return not field.axes and field.rows is None and not field.continuous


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
