"""Which of torch's loaders run through us: ours, those rebuilt from ours, or on request all.

Importing this patches torch's class, and costs a loader that is none of those one look.
"""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch.utils.data

from h5prefetch.dropin import insides

if TYPE_CHECKING:
    from h5prefetch.dropin.record import Record

RECORD, _OWNER = "_h5prefetch_record", "_h5prefetch_dataset"
"""Attributes, under names that no class of the user's has."""

_for_all: list[tuple[bool, Callable[["Record"], None]]] = []


class Marked:
    """A `collate_fn` that carries its loader's record.

    Accelerate rebuilds a loader as one of torch's own from the arguments, and this is how the new
    one is known.
    """

    def __init__(self, function: Any, record: "Record", dataset: Any) -> None:
        vars(self).update({"__wrapped__": unmarked(function), RECORD: record, _OWNER: id(dataset)})

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self.__wrapped__(*arguments, **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name not in ("__name__", "__qualname__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.__wrapped__, name, value)

    def __eq__(self, other: object) -> bool:
        return bool(self.__wrapped__ == unmarked(other))

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)


def unmarked(function: Any) -> Any:
    return function.__wrapped__ if isinstance(function, Marked) else function


def inherited(function: Any, dataset: Any) -> "Record | None":
    """The record of the loader that had this function, if it had this dataset too."""
    is_rebuilt = isinstance(function, Marked) and getattr(function, _OWNER) == id(dataset)
    return getattr(function, RECORD) if is_rebuilt else None


def adopt_all(foresight: bool, watch: Callable[["Record"], None]) -> None:
    _for_all[:] = [(foresight, watch)]


def _record_of(loader: Any) -> "Record | None":
    record: Record | None = vars(loader).get(RECORD)
    if record is None and isinstance(loader.collate_fn, Marked):
        record = getattr(loader.collate_fn, RECORD)
    for foresight, watch in _for_all:
        from h5prefetch.dropin import record as records

        record = vars(loader)[RECORD] = record or records.Record(foresight)
        record.foresight &= foresight
        watch(record)
    return record


def _patch(real: Callable[[Any], Any]) -> None:
    @functools.wraps(real)
    def get_iterator(self: Any) -> Any:
        if (record := _record_of(self)) is None:
            return real(self)
        record.workers = self.num_workers
        if why := insides.fault("torch"):
            record.step_aside(why)
            return real(self)
        from h5prefetch.dropin import iterators

        if self.num_workers:
            self.check_worker_number_rationality()
        return iterators.iterator(self, unmarked(self.collate_fn), record)

    torch.utils.data.DataLoader._get_iterator = get_iterator


if hasattr(torch.utils.data.DataLoader, "_get_iterator"):
    _patch(torch.utils.data.DataLoader._get_iterator)
