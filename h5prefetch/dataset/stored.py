"""Fields that are bound to their data: what each asks of the daemon, and how it makes a batch."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple

import numpy as np

from h5prefetch.client.delivery import Contents, MakeArray
from h5prefetch.dataset import casts
from h5prefetch.dataset.groups import BatchGroup
from h5prefetch.dataset.parts import Parts
from h5prefetch.dataset.rows import RowMap, RowWindows
from h5prefetch.dataset.variable_length import VariableBatch
from h5prefetch.errors import UsageError
from h5prefetch.model import variable
from h5prefetch.model.arrays import Array, Type, offsets
from h5prefetch.model.conversion import Reading
from h5prefetch.wire import protocol

Shape = tuple[int, ...]


class Spec(NamedTuple):
    """One sample of a field. An axis whose length varies is None."""

    shape: tuple[int | None, ...]
    dtype: np.dtype[Any]

    @property
    def categories(self) -> list[Any] | None:
        """Of a categorical column: what its codes are positions in."""
        categories: list[Any] | None = getattr(self, "_categories", None)
        return categories

    def with_categories(self, categories: list[Any] | None) -> "Spec":
        if categories is None:
            return self
        spec = _CategoricalSpec(*self)
        spec._categories = categories
        return spec


class _CategoricalSpec(Spec):
    """It is still a pair, as programs unpack and compare it."""

    _categories: list[Any]


def host_view(contents: Contents, offset: int, shape: Shape, dtype: np.dtype[Any]) -> Array:
    """Values in host memory, as they lie."""
    return np.ndarray(shape, dtype, contents.memory, contents.start + offset)


class StoredField(ABC):
    """A field whose values the daemon reads."""

    sample_items = 1
    sample_bytes = 0.0
    """The mean size of a sample, where it is known beforehand."""
    fixed_shape: Shape | None = None
    """The shape of every sample, if there is just one."""
    _reused = True
    """Whether an epoch may ask for the same values more than once."""

    def __init__(self, parts: Parts) -> None:
        self.parts, self.field, self.dtype = parts, parts.field, parts.dtype
        self._element = _element(parts) if self.field.ragged else None
        """Of variable-length arrays that are to take the forms of other ragged fields."""

    @property
    def _is_single(self) -> bool:
        """Whether a sample is one element."""
        return False

    @property
    @abstractmethod
    def _shape(self) -> tuple[int | None, ...]:
        """Of a sample as the daemon delivers it."""

    @abstractmethod
    def items(self, group: BatchGroup, common: Array) -> tuple[protocol.Items, int]:
        """What to ask for these common rows, and its size in bytes."""

    @abstractmethod
    def kinds(self, group: BatchGroup, common: Array) -> Array:
        """The kind of each sample's part."""

    @abstractmethod
    def shapes(self, group: BatchGroup, common: Array) -> list[Shape]: ...

    def describe(self, files: int, first: BatchGroup | None) -> protocol.FieldSpec:
        """`first` is a group to judge the size of samples by, where that is not known."""
        parts, field = self.parts, self.field
        readings: dict[Reading, int] = {}
        numbers = [readings.setdefault(each, len(readings)) for each in parts.readings]
        return protocol.FieldSpec(
            *(files, parts.lookup.patterns, parts.digest, parts.view),
            *(self.sample_items, self.sample_bytes),
            boxes=field.boxes is not None or parts.offsets is not None,
            readings=tuple(readings),
            reading=tuple(np.array(numbers)[parts.kind].tolist()) if readings else (),
            reused=self._reused,
            repeat_edges=field.edge == "repeat",
            storage=parts.lookup.storage,
        )

    def measure(self, contents: Contents, group: BatchGroup, common: Array) -> None:
        """Work out where samples of differing shapes lie."""
        if self.dtype.hasobject and len(self.parts.variable_types) > 1:
            contents.kinds = self.parts.variable_type[self.kinds(group, common)]
        if self.fixed_shape is not None:
            return
        shapes = contents.shapes = self.shapes(group, common)
        contents.edges = offsets([prod(shape) for shape in shapes]).tolist()
        if self.parts.widths is not None:
            # The bytes of an element count as a last axis.
            widths = self.parts.widths[self.kinds(group, common)].tolist()
            contents.shapes = [(*shape, n) for shape, n in zip(shapes, widths, strict=True)]

    def batch(
        self, contents: Contents, start: int, stop: int, make: MakeArray, keep: Callable[..., Any]
    ) -> Any:
        """Samples `start` to `stop` of a slot. `keep` converts an array that is not in the slot."""
        if self.parts.widths is not None:
            return self._trimmed(contents, start, stop, make, keep)
        if self.dtype.hasobject:
            return self._variable(contents, start, stop, make, keep)
        if self.parts.cast is None:
            return self._batch(contents, start, stop, make, keep)
        return self._batch(contents, start, stop, lambda *at: keep(self._cast(make(*at))), keep)

    def _batch(
        self, contents: Contents, start: int, stop: int, make: MakeArray, keep: Callable[..., Any]
    ) -> Any:
        dtype, shape, ragged = self.dtype, self.fixed_shape, self.field.ragged
        if shape is not None and not ragged:
            first = start * prod(shape) * dtype.itemsize
            return make(contents, first, (stop - start, *shape), dtype)
        shapes, firsts = self._samples(contents, start, stop)
        pairs = zip(firsts, shapes, strict=False)
        if ragged == "concat":
            lengths = [each[0] if each else 1 for each in shapes]
            joined = (sum(lengths), *self._one_shape([each[1:] for each in shapes], 1))
            return make(contents, firsts[0] * dtype.itemsize, joined, dtype), keep(offsets(lengths))
        if ragged:
            return [make(contents, at * dtype.itemsize, each, dtype) for at, each in pairs]
        stacked = (len(shapes), *self._one_shape(shapes, 0))
        return make(contents, firsts[0] * dtype.itemsize, stacked, dtype)

    def _samples(self, contents: Contents, start: int, stop: int) -> tuple[list[Shape], list[int]]:
        """Their shapes, and the number of each one's first element and then of their end."""
        if (shape := self.fixed_shape) is not None:
            size = prod(shape)
            return [shape] * (stop - start), [size * at for at in range(start, stop + 1)]
        assert contents.shapes is not None
        return contents.shapes[start:stop], contents.edges[start : stop + 1]

    def _variable(
        self, contents: Contents, start: int, stop: int, make: MakeArray, keep: Callable[..., Any]
    ) -> Any:
        shapes, firsts = self._samples(contents, start, stop)
        kinds = np.zeros(len(shapes), int) if contents.kinds is None else contents.kinds[start:stop]
        batch = VariableBatch(contents, firsts, self.parts.variable_types, kinds, make)
        element = self._element if self._is_single else None
        concat = element is not None and self.field.ragged == "concat"
        if element is not None and concat and (joined := batch.joined(element)):
            return tuple(map(keep, joined))
        samples = batch.samples(shapes, None if self.parts.cast is None else self._cast)
        return samples if element is None else self._ragged(samples, element, keep)

    def _trimmed(
        self, contents: Contents, start: int, stop: int, make: MakeArray, keep: Callable[..., Any]
    ) -> Any:
        """The daemon pads elements to the widest part's size, and each is cut back to its own."""
        assert contents.shapes is not None
        dtype, samples = self.dtype, []
        places = zip(contents.edges[start:stop], contents.shapes[start:stop], strict=True)
        for at, (*shape, width) in places:
            padded = make(contents, at * dtype.itemsize, tuple(shape), dtype)
            samples.append(padded.astype(f"{dtype.kind}{width}"))
        if self.field.ragged != "concat":
            return samples
        uint8 = np.dtype(np.uint8)
        return self._ragged([each.reshape(-1).view(uint8) for each in samples], uint8, keep)

    def _ragged(self, samples: list[Array], dtype: Type, keep: Callable[..., Any]) -> Any:
        if self.field.ragged != "concat":
            return [keep(each.astype(dtype, copy=False)) for each in samples]
        joined = np.concatenate(samples, dtype=dtype) if samples else np.empty(0, dtype)
        return keep(joined), keep(offsets([len(each) for each in samples]))

    def _cast(self, stored: Any) -> Any:
        if (wanted := self.parts.cast) is None:
            return stored
        try:
            return casts.cast(stored, wanted)
        except casts.FAULTS as error:
            parts = self.parts
            name = parts.name(0) if len(parts) == 1 else f"a part of {parts}"
            raise casts.refusal(name, self.dtype, wanted, f"{error!s:.200}") from None

    @property
    def spec(self) -> Spec:
        shape = self._shape
        if self._element is not None and self._is_single:
            return Spec((None,), self._element)
        if self.parts.cast is None or self.dtype.hasobject:
            return Spec(shape, self.dtype).with_categories(self.parts.categories)
        return Spec(shape, self.parts.cast)

    def _one_shape(self, shapes: list[Shape], skipped: int) -> Shape:
        if not shapes:
            return tuple(n or 0 for n in self.spec.shape[skipped:])
        for shape in shapes:
            if shape != shapes[0]:
                where = " after their first axis" if skipped else ""
                raise UsageError(
                    f"a batch of {self.field} mixes shapes {shapes[0]} and {shape}{where}; "
                    "give the field ragged=True for a list, or select= to crop them alike"
                )
        return shapes[0]


class RowField(StoredField):
    """Each sample is one row, or a window of them."""

    def __init__(self, parts: Parts, row_map: RowMap, windows: RowWindows | None) -> None:
        super().__init__(parts)
        self.row_map, self.windows = row_map, windows
        self._window_shape = () if windows is None else windows.offsets.shape
        self.sample_items = prod(self._window_shape)
        self._reused = self.sample_items > 1 or not row_map.is_identity
        if parts.uniform and parts.widths is None:
            self.fixed_shape = self._window_shape + parts.row_shapes[0]
        rows = np.diff(parts.starts)
        total = float(parts.row_bytes[parts.kind] @ rows.astype(float))
        self.sample_bytes = self.sample_items * total / max(1, parts.rows)

    @property
    def _is_single(self) -> bool:
        return self.windows is None and not any(self.parts.row_shapes)

    @property
    def _shape(self) -> tuple[int | None, ...]:
        return self._window_shape + common_shape(self.parts.row_shapes)

    def items(self, group: BatchGroup, common: Array) -> tuple[protocol.Items, int]:
        parts, rows = self.parts, self.row_map(common)
        rows, real = (rows, None) if self.windows is None else self.windows.spread(rows)
        if parts.uniform:
            nbytes = rows.size * int(parts.row_bytes[0])
        else:
            nbytes = int(parts.row_bytes[parts.kind[parts.part_of(rows)]].sum())
        rows = parts.spans.stored(rows)
        if real is not None and self.field.edge == "zero":
            rows = np.where(real, rows, ~rows)
        return protocol.Items.of(rows, int(parts.stored_starts[-1])), nbytes

    def kinds(self, group: BatchGroup, common: Array) -> Array:
        return self.parts.kind[self.parts.part_of(self.row_map(common))]

    def shapes(self, group: BatchGroup, common: Array) -> list[Shape]:
        kinds = self.kinds(group, common).tolist()
        return [self._window_shape + self.parts.row_shapes[kind] for kind in kinds]


def common_shape(shapes: list[Any]) -> tuple[int | None, ...]:
    if len(set(map(len, shapes))) > 1:
        return (None,) * max(map(len, shapes))
    return tuple(each[0] if len(set(each)) == 1 else None for each in zip(*shapes, strict=True))


def _element(parts: Parts) -> Type | None:
    """The one type of the elements, if every part holds variable-length arrays."""
    found = [each for each in map(variable.element, parts.stored) if each is not None]
    if len(found) < len(parts.stored) or any(each.hasobject for each in found):
        return None
    if parts.cast is not None:
        return parts.cast if parts.cast.itemsize else None
    try:
        return np.result_type(*set(found))
    except TypeError:
        return None
