"""Fields whose values the client works out itself, with no read."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from h5prefetch.dataset.alignment import RowMap, RowWindows
from h5prefetch.dataset.groups import BatchGroup
from h5prefetch.dataset.stored import Spec
from h5prefetch.model.arrays import Array


class DerivedField(ABC):
    spec: Spec

    @abstractmethod
    def batch(self, group: BatchGroup, at: slice, common: Array) -> Any:
        """For these samples of the group: a new array or list, which the user may change."""


class Numbers(DerivedField):
    spec = Spec((), np.dtype(np.int64))

    def batch(self, group: BatchGroup, at: slice, common: Array) -> Array:
        return group.samples[at].astype(np.int64)


class LocalNumbers(Numbers):
    def batch(self, group: BatchGroup, at: slice, common: Array) -> Array:
        return (group.samples if group.local is None else group.local)[at].astype(np.int64)


class Seeds(Numbers):
    def batch(self, group: BatchGroup, at: slice, common: Array) -> Array:
        assert group.seeds is not None
        return group.seeds[at].copy()


class RealRows(DerivedField):
    def __init__(self, row_map: RowMap, windows: RowWindows) -> None:
        self._row_map, self._windows = row_map, windows
        self.spec = Spec(windows.offsets.shape, np.dtype(bool))

    def batch(self, group: BatchGroup, at: slice, common: Array) -> Array:
        return self._windows.spread(self._row_map(common))[1]


class AttributeField(DerivedField):
    """Numbers of one shape are stacked. Text and unequal shapes come as a list."""

    def __init__(self, row_map: RowMap, found: list[Any]) -> None:
        self._row_map, self._values, self._stacked = row_map, found, None
        self.spec = Spec((), np.dtype(object))
        plain = all(isinstance(each, np.ndarray | np.generic) for each in found)
        if plain and len({each.shape for each in found}) == 1:
            kinds = {each.dtype.kind for each in found}
            if kinds <= set("biufc") or kinds == {"S"} or len({v.dtype for v in found}) == 1:
                stacked = np.stack(found)
                self.spec = Spec(stacked.shape[1:], stacked.dtype)
                self._stacked = None if stacked.dtype.hasobject else stacked

    def batch(self, group: BatchGroup, at: slice, common: Array) -> Any:
        rows = self._row_map(common)
        if self._stacked is not None:
            return self._stacked[rows]
        chosen = (self._values[row] for row in rows.tolist())
        return [each.copy() if isinstance(each, np.ndarray | np.void) else each for each in chosen]
