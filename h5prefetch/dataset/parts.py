"""What the daemon has said of a field's parts, resolved against that field."""

import os
from math import prod

import msgspec
import numpy as np

from h5prefetch.dataset import casts
from h5prefetch.dataset.fields import Field
from h5prefetch.dataset.rows import Spans
from h5prefetch.dataset.sorts import Description
from h5prefetch.dataset.translation import Translation
from h5prefetch.errors import OutOfRangeError, UsageError
from h5prefetch.model import dtypes, values
from h5prefetch.model.arrays import Array, Type, offsets
from h5prefetch.model.conversion import Conversion
from h5prefetch.model.selection import Cut, View
from h5prefetch.wire import protocol

_RAGGED = "ragged=True to get each sample's own bytes"
_DTYPE = "a dtype= to cast both to"
# `shuffle="chunks"` and saved states depend on these two.
_VALUE_OVERHEAD_BYTES, _ROW_OVERHEAD_BYTES = 48, 256


class Offsets:
    """Those that cut each part into rows of unequal lengths, end to end. Fields may share them."""

    def __init__(self, lookup: protocol.Lookup, found: protocol.Attributes) -> None:
        self.lookup, self.file, self.names = lookup, np.array(found.file), found.name
        lists = [values.unpack(each) for each in found.packed]
        self.rows = np.array([len(each) - 1 for each in lists], np.int64)
        """By part."""
        self._starts = offsets(self.rows)
        for part, each in enumerate(lists):
            if each[0] < 0 or int(each[-1]) >= 1 << 62 or (each[1:] < each[:-1]).any():
                raise UsageError(
                    f"{self.name(part)} cannot be offsets, which never fall and start from 0 or "
                    "more; if it holds lengths, store their running total, with a 0 before it"
                )
        self._edges = np.concatenate(lists, dtype=np.int64, casting="unsafe")

    def name(self, part: int) -> str:
        file = self.lookup.files[self.file[part]]
        return f"dataset {os.fsdecode(self.names[part])!r} of {os.fsdecode(file)}"

    def of_part(self, part: int) -> Array:
        return self._edges[self._starts[part] + part : self._starts[part + 1] + part + 1]

    @property
    def extents(self) -> tuple[Array, Array]:
        """Each part's first offset, and its last."""
        parts = np.arange(len(self.rows))
        return self._edges[self._starts[:-1] + parts], self._edges[self._starts[1:] + parts]

    def ranges(self, rows: Array) -> tuple[Array, Array, Array]:
        """Each row's part, start and stop."""
        part = self._starts.searchsorted(rows, "right") - 1
        at = rows + part
        return part, self._edges[at], self._edges[at + 1]

    def check(self, field: str, file: Array, lengths: Array) -> None:
        """Against a field's parts: the file of each, and its length along the sample axis."""
        if not np.array_equal(file, self.file):
            files = len(self.lookup.files)
            ours, theirs = (np.bincount(each, minlength=files) for each in (self.file, file))
            at = int((ours != theirs).argmax())
            raise UsageError(
                f"{field} has {theirs[at]} parts in {os.fsdecode(self.lookup.files[at])}, and its "
                f"offsets have {ours[at]}; give both paths the same wildcards"
            )
        ends = self.extents[1]
        for part in np.flatnonzero(ends > lengths)[:1].tolist():
            raise OutOfRangeError(
                f"{self.name(part)} ends at {ends[part]}, but that part of {field} has "
                f"{lengths[part]} entries; check that they belong together, and the field's axis"
            )


class Parts:
    """A *kind* is a number that parts share if they are stored and read alike."""

    def __init__(
        self, field: Field, found: Description, how: Translation, edges: Offsets | None = None
    ) -> None:
        described, wanted = found.described, how.unpacking.dtype
        self.field, self.lookup, self.digest = field, found.lookup, described.digest
        self.found = Description(found.lookup, described, member=found.member)
        self.names, self.inodes = described.name, described.inodes
        shapes = {kind.shape for kind in described.kinds}
        if how.columns is not None:
            shapes = set(map(tuple, how.columns.shapes.tolist()))
        self.shapes = sorted(shapes)
        """Of the arrays that the field names, as their files have them."""
        self.kinds, self.kind, self.file = how.kinds, how.sort, np.array(described.file)
        self.examples, self.readings = how.examples, how.readings
        self.categories, self.columns = how.unpacking.categories, how.columns
        self.column_parts: Parts | None = None
        """Of a sparse matrix: those that have the column of each value."""
        self._bounds, self._row_labels = how.bounds, how.row_labels
        self.cuts: list[Cut] = []
        self.stored: list[Type] = []
        """Both are by kind, and of the members if the field names any."""
        unpack, names = how.unpacking.unpack, map(self.name, how.examples)
        for kind, select, name in zip(self.kinds, how.selects, names, strict=True):
            stored = dtypes.native(dtypes.decode(kind.dtype))
            conversion = Conversion.of(stored, field.member, unpack, wanted, name)
            self.cuts.append(conversion.resolve(how.axes, select, kind.shape, name))
            self.stored.append(conversion.dtype)
        self.cast: Type | None = None
        """What the client casts to, where the daemon does not."""
        self.widths: Array | None = None
        """By kind: the bytes of an element, where each sample is cut back to its own."""
        self.dtype = self._own_dtype() if wanted is None else self._cast_dtype(wanted)
        """The type in which the daemon delivers."""
        self.view = View(how.axes, how.select, dtypes.encode(self.dtype), field.member, unpack)
        pairs = list(zip(self.kinds, self.cuts, strict=True))
        self.lead_shapes = np.array(
            [[kind.shape[axis] for axis in cut.axes] for kind, cut in pairs], np.int64
        ).reshape(len(pairs), len(field.axes))
        """By kind, as are `row_shapes` and `row_bytes`."""
        self.row_shapes = [cut.row_shape for cut in self.cuts]
        self.row_bytes = np.array([_row_bytes(cut, self.dtype, kind) for kind, cut in pairs])
        # NumPy takes all variable-length types for one.
        codes = list(map(dtypes.encode, self.stored)) if self.dtype.hasobject else []
        different = list(dict.fromkeys(codes))
        self.variable_types = list(map(dtypes.decode, different))
        self.variable_type = np.array(list(map(different.index, codes)))
        """By kind: its position among `variable_types`."""
        self.offsets, lengths = edges, self.lead_shapes[self.kind]
        if edges is not None:
            edges.check(repr(field), self.file, lengths[:, 0])
            lengths = edges.rows[:, None]
        self.spans = Spans(lengths, field.span, how.bounds)
        self._span_owners: Array | None = None
        """The part of each span, if each episode has its own."""
        self.stored_starts, self.starts = self.spans.stored_starts, self.spans.starts
        """Each part's first row: among all that are stored, and among those that count."""
        self.uniform = len(set(zip(self.row_shapes, self.row_bytes.tolist(), strict=True))) == 1

    def __len__(self) -> int:
        return len(self.kind)

    def __str__(self) -> str:
        """Two fields can differ in their files alone."""
        more = " and on" if len(self.lookup.files) > 1 else ""
        return f"{self.field} of {self.found.file_name(0)}{more}"

    @property
    def rows(self) -> int:
        return int(self.starts[-1])

    def name(self, part: int) -> str:
        return self.found.name(part)

    def row_labels(self) -> tuple[Array, Array] | None:
        """The coordinate of the rows that are stored, and of those that count, if it is known."""
        if (stored := self._row_labels) is None:
            return None
        return stored, stored[self.spans.stored(np.arange(self.rows))]

    def span_numbering(self) -> list[bytes]:
        """What of the span decides which sample has which number."""
        if self.field.span is None:
            return []
        bounds = [] if self._bounds is None else [self._bounds.astype("<i8").tobytes()]
        return [msgspec.json.encode(self.field.span), *bounds]

    def part_of(self, rows: Array) -> Array:
        return self.starts.searchsorted(rows, "right") - 1

    def span_each(self, episodes: Array) -> Array:
        """Apply the span to each of these episodes. Gives their first rows, of those that count."""
        starts, owners = _cut(self.stored_starts, episodes)
        lengths, bounds = np.diff(starts)[:, None], self._bounds
        if bounds is not None:
            bounds = bounds[owners] + (self.stored_starts[owners] - starts[:-1])[:, None]
            step = (self.field.period and self.field.period.step) or 1
            bounds[:, 0] = np.maximum(bounds[:, 0], bounds[:, 0] % step)
            bounds = bounds.clip(0, lengths)
        self.spans, self._span_owners = Spans(lengths, self.field.span, bounds), owners
        self.starts = self.spans.starts[owners.searchsorted(np.arange(len(self) + 1))]
        return self.spans.starts[:-1]

    def cut_at(self, episodes: Array | None) -> tuple[Array, Array]:
        """Where parts start once episodes have cut them, and which uncut part each comes from."""
        if self._span_owners is not None:
            return self.spans.starts, self._span_owners
        return _cut(self.starts, episodes)

    def stored_cut_at(self, episodes: Array | None) -> Array:
        """The same starts, among all the rows that are stored."""
        if episodes is None or self._span_owners is not None:
            return self.spans.stored_starts
        cuts = self.spans.stored(np.setdiff1d(episodes, self.starts))
        return _cut(self.stored_starts, cuts)[0]

    def _own_dtype(self) -> Type:
        first, ragged = self.stored[0], self.field.ragged
        text = all(dtype.kind == "S" for dtype in self.stored)
        opaque = all(map(casts.is_opaque, self.stored))
        if text or (opaque and ragged):
            widths = np.array([dtype.itemsize for dtype in self.stored])
            if np.ptp(widths) and ragged and (opaque or ragged != "concat"):
                self.widths = widths
            return self.stored[widths.argmax()]
        self._check_alike("give the field " + (_RAGGED if opaque else _DTYPE))
        return first

    def _check_alike(self, remedy: str) -> None:
        first = self.stored[0]
        for dtype, part in zip(self.stored, self.examples, strict=True):
            if dtype != first:
                if dtype.hasobject or first.hasobject:
                    remedy = "no dtype joins those, so read them with separate Datasets"
                raise UsageError(
                    f"{self.name(0)} is {casts.type_name(first)}, but {self.name(part)} is "
                    f"{casts.type_name(dtype)}; {remedy}"
                )

    def _cast_dtype(self, wanted: Type) -> Type:
        for dtype, part in zip(self.stored, self.examples, strict=True):
            if not casts.is_possible(dtype, wanted):
                raise casts.refusal(self.name(part), dtype, wanted)
        if any(dtype.hasobject for dtype in self.stored):
            self._check_alike("")
            self.cast = wanted
            return self.stored[0]
        text = [dtype.kind == "S" for dtype in self.stored]
        if (all(text) and casts.parses(self.stored[0], wanted)) or (
            any(text) and wanted.kind == "U"
        ):
            self.cast = self._sized(wanted)
            return self._sized(np.dtype(bytes))
        return self._sized(wanted)

    def _sized(self, wanted: Type) -> Type:
        """A type such as `str` takes its length from what is cast."""
        cast = (np.empty(0, dtype).astype(wanted).dtype for dtype in self.stored)
        return wanted if wanted.itemsize else max(cast, key=lambda dtype: dtype.itemsize)


def _cut(starts: Array, episodes: Array | None) -> tuple[Array, Array]:
    owners = np.arange(len(starts) - 1)
    if episodes is None:
        return starts, owners
    cuts = np.setdiff1d(episodes, starts)
    at = starts.searchsorted(cuts)
    return np.insert(starts, at, cuts), np.insert(owners, at, at - 1)


def _row_bytes(cut: Cut, dtype: Type, kind: protocol.Kind) -> int:
    """For variable-length values it is an estimate, with the objects that a batch makes of them."""
    count = prod(cut.cell)
    if not (count and dtype.hasobject):
        return count * dtype.itemsize
    return count * (kind.element_bytes + _VALUE_OVERHEAD_BYTES) + _ROW_OVERHEAD_BYTES
