"""Fields whose samples are boxes that a function of the user's chooses."""

import inspect
from math import prod
from typing import Any

import numpy as np

from h5prefetch.dataset.groups import BatchGroup
from h5prefetch.dataset.parts import Parts
from h5prefetch.dataset.stored import Shape, StoredField, common_shape
from h5prefetch.errors import ArgumentTypeError, OutOfRangeError, UsageError
from h5prefetch.model.arrays import Array
from h5prefetch.user import arguments
from h5prefetch.wire import protocol


def same_function(one: Any, other: Any) -> bool:
    """A bound method is a new object each time, and a callable object may not be hashable."""
    return one is other or (inspect.ismethod(one) and one == other)


class BoxField(StoredField):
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

    @property
    def _shape(self) -> tuple[int | None, ...]:
        rank = len(self.field.axes)
        shapes = [self._box_shape(kind, [None] * rank) for kind in range(len(self.parts.kinds))]
        return common_shape(shapes)

    def describe(self, files: int, group: BatchGroup | None) -> protocol.FieldSpec:
        nbytes = self.items(group, group.samples)[1] / max(1, len(group.samples)) if group else 0
        return self._field_spec(files, nbytes, reused=True)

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

    def items(self, group: BatchGroup, common: Array) -> tuple[protocol.Items, int]:
        part, start, stop = group.boxes[self.function]
        owner, origin = self._owners[part], self._origins[part]
        row_bytes = self.parts.row_bytes[self.parts.kind[owner]]
        nbytes = int((stop - start).prod(axis=1, dtype=float) @ row_bytes)
        lines = np.column_stack((owner, origin + start, origin + stop))
        return protocol.Items.of(lines, 1 << 62), nbytes

    def kinds(self, group: BatchGroup, common: Array) -> Array:
        return self.parts.kind[self._owners[group.boxes[self.function][0]]]

    def shapes(self, group: BatchGroup, common: Array) -> list[Shape]:
        _, start, stop = group.boxes[self.function]
        kinds = self.kinds(group, common)
        return list(map(self._box_shape, kinds.tolist(), (stop - start).tolist()))
