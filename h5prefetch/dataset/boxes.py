"""Fields whose samples are boxes: ranges between offsets, or what a user's function chooses."""

import inspect
from abc import abstractmethod
from math import prod
from typing import Any

import numpy as np
from msgspec.structs import replace

from h5prefetch.dataset.groups import BatchGroup
from h5prefetch.dataset.parts import Parts
from h5prefetch.dataset.rows import RowMap, RowWindows
from h5prefetch.dataset.stored import Shape, StoredField, common_shape
from h5prefetch.errors import ArgumentTypeError, OutOfRangeError, UsageError
from h5prefetch.model.arrays import Array
from h5prefetch.user import arguments
from h5prefetch.wire import protocol


class BoxField(StoredField):
    @abstractmethod
    def boxes(self, group: BatchGroup, common: Array) -> tuple[Array, Array, Array]:
        """Each one's part, and its start and stop with a column for each sample axis."""

    def items(self, group: BatchGroup, common: Array) -> tuple[protocol.Items, int]:
        part, start, stop = self.boxes(group, common)
        row_bytes = self.parts.row_bytes[self.parts.kind[part]]
        nbytes = int((stop - start).prod(axis=1, dtype=float) @ row_bytes)
        return protocol.Items.of(np.column_stack((part, start, stop)), 1 << 62), nbytes

    def kinds(self, group: BatchGroup, common: Array) -> Array:
        return self.parts.kind[self.boxes(group, common)[0]]

    def shapes(self, group: BatchGroup, common: Array) -> list[Shape]:
        part, start, stop = self.boxes(group, common)
        return list(map(self._box_shape, self.parts.kind[part].tolist(), (stop - start).tolist()))

    @property
    def _shape(self) -> tuple[int | None, ...]:
        unknown = [None] * len(self.field.axes)
        return common_shape(
            [self._box_shape(kind, unknown) for kind in range(len(self.parts.kinds))]
        )

    def _box_shape(self, kind: int, extents: list[Any]) -> tuple[Any, ...]:
        """In the order of axes that the file has."""
        cut = self.parts.cuts[kind]
        if not cut.rest and len(extents) == 1:
            return (extents[0],)
        lengths = dict(zip(cut.axes, extents, strict=True))
        lengths |= {
            axis: n for axis, n, kept in zip(cut.rest, cut.cell, cut.kept, strict=True) if kept
        }
        return tuple(lengths[axis] for axis in sorted(lengths))


class RangeField(BoxField):
    """Each sample is a row of `offsets`. Only the rows of a sparse matrix have windows."""

    def __init__(self, parts: Parts, row_map: RowMap, windows: RowWindows | None) -> None:
        super().__init__(parts)
        assert parts.offsets is not None
        self.offsets, self.row_map, self.windows = parts.offsets, row_map, windows
        self.sample_items = 1 if windows is None else len(windows.offsets)
        self._reused = not row_map.is_identity
        first, last = self.offsets.extents
        total = float(parts.row_bytes[parts.kind] @ (last - first).astype(float))
        self.sample_bytes = total / max(1, int(parts.stored_starts[-1])) * self.sample_items

    def boxes(self, group: BatchGroup, common: Array) -> tuple[Array, Array, Array]:
        rows = self.row_map(common)
        rows, real = (rows, None) if self.windows is None else self.windows.spread(rows)
        part, start, stop = self.offsets.ranges(self.parts.spans.stored(rows.ravel()))
        if real is not None and self.field.edge == "zero":
            stop = np.where(real.ravel(), stop, start)
        return part, start[:, None], stop[:, None]


class ChosenBoxField(BoxField):
    """The function numbers parts as `Dataset.parts` does, so each episode is one."""

    def __init__(self, parts: Parts, function: int, episodes: Array | None) -> None:
        super().__init__(parts)
        self.function = function
        """Its key in `BatchGroup.boxes`, which fields that share a function share."""
        starts, self._owners = parts.cut_at(episodes)
        self._lengths = self._whole_lengths = parts.lead_shapes[parts.kind[self._owners]]
        self._origins = np.zeros_like(self._lengths)
        if episodes is not None:
            self._lengths = np.diff(starts)[:, None]
            self._origins = (starts[:-1] - parts.starts[self._owners])[:, None]

    def describe(self, files: int, first: BatchGroup | None) -> protocol.FieldSpec:
        nbytes = self.items(first, first.samples)[1] / max(1, len(first.samples)) if first else 0
        return replace(super().describe(files, first), sample_bytes=nbytes)

    def boxes(self, group: BatchGroup, common: Array) -> tuple[Array, Array, Array]:
        part, start, stop = group.boxes[self.function]
        origin = self._origins[part]
        return self._owners[part], origin + start, origin + stop

    def call(self, samples: Array, rng: np.random.Generator) -> tuple[Array, Array, Array]:
        assert self.field.boxes is not None
        result = self.field.boxes(samples, rng)
        if not arguments.is_list(result) or len(result) != 3:
            raise ArgumentTypeError(f"boxes of {self.field} must return (part, start, stop)")
        count, rank = len(samples), len(self.field.axes)
        arrays = []
        for name, value in zip(("part", "start", "stop"), result, strict=True):
            array = arguments.integers(value, f"{name} from boxes of {self.field}", None)
            shape = (count,) if name == "part" else (count, rank)
            if array.ndim and (array.size != prod(shape) or len(array) != count):
                raise UsageError(
                    f"boxes of {self.field} gave {name} of shape {array.shape} for {count} samples "
                    f"along {rank} axes; it must have shape {shape}"
                )
            arrays.append(array.reshape(shape) if array.ndim else np.full(shape, array))
        return arrays[0], arrays[1], arrays[2]

    def check(self, samples: Array, part: Array, start: Array, stop: Array) -> None:
        count = len(self._owners)
        if start.shape[1] != len(self.field.axes):
            raise UsageError(
                f"{self.field} shares its boxes with a field of another number of axes"
            )
        if (bad := (part < 0) | (part >= count)).any():
            raise OutOfRangeError(
                f"boxes gave part {part[bad][0]} for sample {samples[bad][0]}, but {self.field} "
                f"has {count} parts, numbered from 0"
            )
        shape, origin = self._lengths[part], self._origins[part]
        outside = (start < 0) | (stop > shape)
        fills = (shape > 0) & (self.field.edge != "drop")
        followed = origin + shape < self._whole_lengths[part]
        crosses = ((start < 0) & (origin > 0)) | ((stop > shape) & followed)
        for bad, kind, remedy in (
            (stop < start, UsageError, "a stop must not be below its start"),
            (crosses, OutOfRangeError, "keep it inside its episode, or use a window"),
            (outside & ~fills, OutOfRangeError, 'keep it inside, or use edge="zero" or "repeat"'),
        ):
            if bad.any():
                at = bad.any(axis=1).argmax()
                name = self.parts.name(self._owners[part[at]])
                raise kind(
                    f"the box of sample {samples[at]} runs from {start[at].tolist()} to "
                    f"{stop[at].tolist()} in part {part[at]}, {name}, whose sample axes have "
                    f"lengths {shape[at].tolist()}; {remedy}"
                )


def same_function(one: Any, other: Any) -> bool:
    """A bound method is a new object each time, and a callable object may not be hashable."""
    return one is other or (inspect.ismethod(one) and one == other)
