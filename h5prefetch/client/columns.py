"""Fields that are bound to their data: what each asks of the daemon, and how it makes a batch."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple

import numpy as np

from h5prefetch import protocol, values
from h5prefetch.arrays import Array, offsets
from h5prefetch.client.alignment import RowMap, Windows
from h5prefetch.client.draws import Contents, Draw
from h5prefetch.client.parts import Parts
from h5prefetch.errors import UsageError

Shape = tuple[int, ...]
MakeArray = Callable[[Contents, int, Shape, np.dtype[Any]], Any]
"""Gives the array that starts at a byte offset within a field's contents."""


class Spec(NamedTuple):
    """One sample of a field. An axis whose length varies is None."""

    shape: tuple[int | None, ...]
    dtype: np.dtype[Any]


class Stored(ABC):
    """A field whose values the daemon reads."""

    sample_items = 1
    fixed_shape: Shape | None = None
    """The shape of every sample, if there is just one."""

    def __init__(self, parts: Parts) -> None:
        self.parts, self.field, self.dtype = parts, parts.field, parts.dtype

    @property
    @abstractmethod
    def spec(self) -> Spec: ...

    @abstractmethod
    def describe(self, files: int, draw: Draw | None) -> protocol.FieldSpec:
        """`draw` is a first batch, for fields whose size is not known without one."""

    @abstractmethod
    def items(self, draw: Draw, common: Array) -> tuple[protocol.Items, int]:
        """What to ask for these common rows, and its size in bytes."""

    @abstractmethod
    def shapes(self, draw: Draw, common: Array) -> list[Shape]: ...

    def measure(self, contents: Contents, draw: Draw, common: Callable[[], Array]) -> None:
        """Work out where samples of differing shapes lie."""
        if self.fixed_shape is None:
            contents.shapes = self.shapes(draw, common())
            contents.edges = offsets([prod(shape) for shape in contents.shapes]).tolist()

    def batch(
        self, contents: Contents, start: int, stop: int, make: MakeArray, keep: Callable[..., Any]
    ) -> Any:
        """Samples `start` to `stop` of a slot. `keep` converts an array that is not in the slot."""
        dtype, shape, ragged = self.dtype, self.fixed_shape, self.field.ragged
        if shape is not None:
            first = start * prod(shape)
            if not (ragged or dtype.hasobject):
                return make(contents, first * dtype.itemsize, (stop - start, *shape), dtype)
            shapes = [shape] * (stop - start)
            firsts = [first + index * prod(shape) for index in range(len(shapes) + 1)]
        else:
            assert contents.shapes is not None
            shapes, firsts = contents.shapes[start:stop], contents.edges[start : stop + 1]
        pairs = zip(firsts, shapes, strict=False)
        if dtype.hasobject:
            return [self._unpack(contents.objects[at : at + prod(s)], s) for at, s in pairs]
        if ragged == "concat":
            lengths = [each[0] if each else 1 for each in shapes]
            joined = (sum(lengths), *self._one_shape([each[1:] for each in shapes], 1))
            return make(contents, firsts[0] * dtype.itemsize, joined, dtype), keep(offsets(lengths))
        if ragged:
            return [make(contents, at * dtype.itemsize, each, dtype) for at, each in pairs]
        stacked = (len(shapes), *self._one_shape(shapes, 0))
        return make(contents, firsts[0] * dtype.itemsize, stacked, dtype)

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

    def _unpack(self, packed: list[bytes | None], shape: Shape) -> Any:
        elements = [each or values.pack(_zero(self.dtype)) for each in packed]
        if shape:
            sample = values.unpack_array(elements, self.dtype, shape)
        else:
            sample = values.unpack(elements[0])
        return sample if self.field.dtype is None else _cast(sample, self.field.dtype)

    def _field_spec(self, files: int, sample_bytes: float, reused: bool) -> protocol.FieldSpec:
        parts, field = self.parts, self.field
        return protocol.FieldSpec(
            *(files, field.patterns, parts.digest, parts.view, self.sample_items, sample_bytes),
            boxes=field.boxes is not None,
            reused=reused,
            repeat_edges=field.edge == "repeat",
        )


class Rows(Stored):
    """Each sample is one row, or a window of them."""

    def __init__(self, parts: Parts, row_map: RowMap, windows: Windows | None) -> None:
        super().__init__(parts)
        self.row_map, self.windows = row_map, windows
        self._window_shape = () if windows is None else windows.offsets.shape
        self.sample_items = prod(self._window_shape)
        if parts.uniform:
            self.fixed_shape = self._window_shape + parts.row_shapes[0]
        rows = np.diff(parts.starts)
        total = float(parts.row_bytes[parts.kind] @ rows.astype(float))
        self.sample_bytes = self.sample_items * total / max(1, parts.rows)

    @property
    def spec(self) -> Spec:
        return Spec(self._window_shape + common_shape(self.parts.row_shapes), self.dtype)

    def describe(self, files: int, draw: Draw | None) -> protocol.FieldSpec:
        reused = self.sample_items > 1 or not self.row_map.is_identity
        return self._field_spec(files, self.sample_bytes, reused)

    def items(self, draw: Draw, common: Array) -> tuple[protocol.Items, int]:
        parts, rows = self.parts, self.row_map(common)
        if parts.uniform:
            nbytes = len(rows) * int(parts.row_bytes[0])
        else:
            nbytes = int(parts.row_bytes[parts.kind[parts.part_of(rows)]].sum())
        if self.windows is not None:
            rows, real = self.windows.spread(rows)
            if self.field.edge == "zero":
                rows = np.where(real, rows, ~rows)
        return protocol.Items.of(rows, parts.rows), nbytes * self.sample_items

    def shapes(self, draw: Draw, common: Array) -> list[Shape]:
        parts = self.parts
        kinds = parts.kind[parts.part_of(self.row_map(common))].tolist()
        return [self._window_shape + parts.row_shapes[kind] for kind in kinds]


def common_shape(shapes: list[Any]) -> tuple[int | None, ...]:
    if len(set(map(len, shapes))) > 1:
        return (None,) * max(map(len, shapes))
    return tuple(each[0] if len(set(each)) == 1 else None for each in zip(*shapes, strict=True))


def _zero(dtype: np.dtype[Any]) -> Any:
    """What `edge="zero"` puts in place of a variable-length value."""
    if dtype.names:
        zero = np.zeros((), dtype)
        for name in dtype.names:
            if dtype[name].hasobject:
                zero[name].fill(_zero(dtype[name].base))
        return zero[()]
    element = dtype.metadata.get("vlen", bytes) if dtype.metadata else bytes
    return b"" if element in (bytes, str) else np.empty(0, element)


def _cast(sample: Any, dtype: np.dtype[Any]) -> Any:
    if isinstance(sample, np.ndarray) and sample.dtype == object:
        cast = np.empty(sample.shape, object)
        for index in np.ndindex(sample.shape):
            cast[index] = _cast(sample[index], dtype)
        return cast
    if isinstance(sample, bytes) and dtype.kind == "U":
        sample = sample.decode(errors="surrogateescape")
    return np.asarray(sample).astype(dtype)[()]
