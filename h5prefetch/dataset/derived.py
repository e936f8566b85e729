"""Fields whose values the client works out itself, with no read."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from h5prefetch.dataset.groups import BatchGroup
from h5prefetch.dataset.rows import RowMap, RowWindows, Samples
from h5prefetch.dataset.stored import Spec
from h5prefetch.model import values
from h5prefetch.model.arrays import Array


class DerivedField(ABC):
    spec = Spec((), np.dtype(np.int64))

    @abstractmethod
    def batch(self, group: BatchGroup, at: slice) -> Any:
        """For these samples of the group: a new array or list, which the user may change."""


class Numbers(DerivedField):
    def __init__(self, table: Array | None = None) -> None:
        self._table = table
        """What to give for each sample, if not its own number."""

    def batch(self, group: BatchGroup, at: slice) -> Array:
        samples = group.samples[at]
        return (samples if self._table is None else self._table[samples]).astype(np.int64)


class LocalNumbers(DerivedField):
    def batch(self, group: BatchGroup, at: slice) -> Array:
        return (group.samples if group.local is None else group.local)[at].astype(np.int64)


class Seeds(DerivedField):
    def batch(self, group: BatchGroup, at: slice) -> Array:
        assert group.seeds is not None
        return group.seeds[at].copy()


class RealRows(DerivedField):
    def __init__(self, samples: Samples, row_map: RowMap, windows: RowWindows) -> None:
        self._samples, self._row_map, self._windows = samples, row_map, windows
        self.spec = Spec(windows.offsets.shape, np.dtype(bool))

    def batch(self, group: BatchGroup, at: slice) -> Array:
        return self._windows.spread(self._row_map(self._samples.rows(group.samples[at])))[1]


class AttributeField(DerivedField):
    """Numbers of one shape are stacked. Text and unequal shapes come as a list."""

    def __init__(self, samples: Samples, row_map: RowMap, packed: list[bytes]) -> None:
        found = list(map(values.unpack, packed))
        self._samples, self._row_map, self._values, self._stacked = samples, row_map, found, None
        self.spec = Spec((), np.dtype(object))
        plain = all(isinstance(each, np.ndarray | np.generic) for each in found)
        if plain and len({each.shape for each in found}) == 1:
            kinds = {each.dtype.kind for each in found}
            if kinds <= set("biufc") or kinds == {"S"} or len({v.dtype for v in found}) == 1:
                stacked = np.stack(found)
                self.spec = Spec(stacked.shape[1:], stacked.dtype)
                self._stacked = None if stacked.dtype.hasobject else stacked

    def batch(self, group: BatchGroup, at: slice) -> Any:
        rows = self._row_map(self._samples.rows(group.samples[at]))
        if self._stacked is not None:
            return self._stacked[rows]
        chosen = (self._values[row] for row in rows.tolist())
        return [each.copy() if isinstance(each, np.ndarray | np.void) else each for each in chosen]
