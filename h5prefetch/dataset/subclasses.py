"""Subclasses of `Dataset` that read their samples with code of their own.

In a subset, that code must go on seeing the numbers of the whole, as under torch's `Subset`. It may
look up labels by them.
"""

import copy
import functools
import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np

from h5prefetch.model.arrays import Array
from h5prefetch.user import arguments


def is_inside(dataset: object, method: str) -> bool:
    """Whether that method has called us. No flag can tell, as we do not see an override start."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        code = frame.f_code
        receiver = code.co_name == method and code.co_argcount and code.co_varnames[0]
        if receiver and frame.f_locals.get(receiver) is dataset:
            return True
    return False


def subset(dataset: Any, picks: Array) -> Any:
    """An instance of the user's class still, with its attributes and methods."""
    result = copy.copy(dataset)
    whole: type = type(dataset)
    result.__class__, result._picks = _class_for(whole), picks
    return result


class _Picked:
    _picks: Array
    _whole_class: type

    def __len__(self) -> int:
        return len(self._picks)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, tuple):
            return self._whole()[(self._pick([index[0]])[0].item(), *index[1:])]
        if isinstance(index, slice | list) or np.ndim(index):
            return self._whole()[self._pick(index).tolist()]
        return self._whole()[self._pick([arguments.integer(index, "an index")])[0].item()]

    def __getitems__(self, indices: Sequence[int]) -> Any:
        return self._whole().__getitems__(self._pick(indices).tolist())

    def __reduce__(self) -> tuple[Any, ...]:
        return subset, (self._whole(), self._picks)

    def locate(self, samples: Any) -> Any:
        return self._whole().locate(self._pick(np.ravel(samples)).reshape(np.shape(samples)))

    def subset(self, indices: Any) -> Any:
        return subset(self._whole(), self._pick(indices))

    def _pick(self, indices: Any) -> Array:
        return self._picks[arguments.samples(indices, len(self))]

    def _whole(self) -> Any:
        whole: Any = object.__new__(self._whole_class)
        whole.__dict__ = self.__dict__
        return whole


@functools.cache
def _class_for(whole: type) -> type:
    return type(whole.__name__, (_Picked, whole), {"_whole_class": whole})
