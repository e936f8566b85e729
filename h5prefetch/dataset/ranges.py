"""Fields with `offsets`. Each row is a box along one axis, so the daemon knows nothing of them."""

import numpy as np

from h5prefetch.dataset.alignment import RowMap
from h5prefetch.dataset.groups import BatchGroup
from h5prefetch.dataset.parts import Parts
from h5prefetch.dataset.stored import Shape, StoredField, common_shape
from h5prefetch.model.arrays import Array
from h5prefetch.wire import protocol


class RangeField(StoredField):
    def __init__(self, parts: Parts, row_map: RowMap) -> None:
        super().__init__(parts)
        assert parts.offsets is not None
        self.offsets, self.row_map = parts.offsets, row_map
        first, last = self.offsets.extents
        total = float(parts.row_bytes[parts.kind] @ (last - first).astype(float))
        self.sample_bytes = total / max(1, int(parts.stored_starts[-1]))

    @property
    def _shape(self) -> tuple[int | None, ...]:
        kinds = range(len(self.parts.kinds))
        return common_shape([self._box_shape(kind, [None]) for kind in kinds])

    def describe(self, files: int, group: BatchGroup | None) -> protocol.FieldSpec:
        return self._field_spec(files, self.sample_bytes, reused=not self.row_map.is_identity)

    def items(self, group: BatchGroup, common: Array) -> tuple[protocol.Items, int]:
        part, start, stop = self._ranges(common)
        nbytes = int((stop - start) @ self.parts.row_bytes[self.parts.kind[part]])
        return protocol.Items.of(np.column_stack((part, start, stop)), 1 << 62), nbytes

    def kinds(self, group: BatchGroup, common: Array) -> Array:
        return self.parts.kind[self._ranges(common)[0]]

    def shapes(self, group: BatchGroup, common: Array) -> list[Shape]:
        part, start, stop = self._ranges(common)
        lengths = (stop - start)[:, None].tolist()
        return list(map(self._box_shape, self.parts.kind[part].tolist(), lengths))

    def _ranges(self, common: Array) -> tuple[Array, Array, Array]:
        return self.offsets.ranges(self.parts.spans.stored(self.row_map(common)))
