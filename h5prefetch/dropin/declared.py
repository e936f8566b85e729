"""Our own `Dataset` inside a torch loader: its batches are planned ahead as a `Loader`'s are."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from h5prefetch.client.channel import Channel
from h5prefetch.client.delivery import Delivery
from h5prefetch.dataset import by_index, concat
from h5prefetch.dataset.binding import SlotBatches
from h5prefetch.dataset.dataset import Dataset
from h5prefetch.dataset.groups import BatchGroup
from h5prefetch.dropin.ledger import Ledger, Why
from h5prefetch.dropin.order import Coming
from h5prefetch.dropin.requests import Waiter
from h5prefetch.errors import BudgetError, Error


def joined(dataset: Any) -> Dataset | None:
    """One `Dataset` that gives these samples a batch at a time, if there is one that is exact."""
    try:
        data = concat.plain(dataset)
    except Error:
        return None
    if data._binding.wants_local and data is not dataset:
        return None  # Under torch's wrappers, `Index(local=True)` counts within what they wrap.
    # torch reads a ConcatDataset sample by sample, which draws other random numbers.
    draws = data._binding.has_boxes or data._binding.wants_seeds
    return None if draws and _is_concatenated(dataset) else copy.copy(data)


def _is_concatenated(dataset: Any) -> bool:
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    return isinstance(dataset, ConcatDataset)


class Declared(by_index.IndexReader):
    """Takes the place of a dataset's reader for one epoch.

    A batch's seeds are drawn when it is read, as always. One that turns out otherwise than it was
    planned is read by index.
    """

    def __init__(
        self, data: Dataset, ledger: Ledger, coming: Coming, waiter: Waiter, foresight: bool
    ) -> None:
        self._data, self._ledger, self._coming, self._waiter = data, ledger, coming, waiter
        self._why: str = Why.BOXES if data._binding.has_boxes else "" if foresight else Why.OFF
        self._window: Channel[BatchGroup] | None = None
        self._next_place, self._connected = 0, False

    def samples(self, indices: list[int]) -> list[Any] | None:
        """None leaves them to torch's wrappers, which have their own rules and errors."""
        if not (indices and 0 <= min(indices) <= max(indices) < len(self._data)):
            return None
        if not self._connected:
            try:
                super().__init__(self._data._endpoint, self._data._binding)
            except Error:
                return None
            self._connected, self._data._local.reader = True, self
        return self._data.__getitems__(indices)

    def close(self) -> None:
        self._stop(Why.UNORDERED)
        if self._connected:
            self._close()
            del self._data._local.reader

    def _batches(self, group: BatchGroup) -> list[list[Any]]:
        counts = self._ledger.counts
        counts["daemon"] += 1
        counts["predictable"] += 1
        try:
            batches = None if self._why else self._from_window(group)
        except BudgetError as error:
            self._stop(f"{Why.REFUSED}: {error}")
            batches = None
        except BaseException:
            self._stop(Why.REFUSED)
            raise
        key = ("not_foreseen", self._why) if batches is None else "foreseen"
        counts[key] += len(group.samples)
        return super()._batches(group) if batches is None else batches

    def _from_window(self, group: BatchGroup) -> list[list[Any]] | None:
        binding, size = self._binding, len(group.samples)
        if (window := self._window) is None:
            request = binding.open_request(group, batch_samples=size, hold=1)
            delivery = Delivery("numpy", always_copy=True)
            window = self._window = Channel(
                self._data._endpoint, request, delivery=delivery, plan=binding.plan
            )
        if window.first is None or not np.array_equal(window.first.samples, group.samples):
            window.restart()
            self._next_place = self._coming.first
        window.fill(self._groups(size))
        ready = self._waiter.next_slot(window)
        with contextlib.closing(SlotBatches(binding, group, ready)) as slot:
            return list(map(SlotBatches.next, [slot] * group.batches))

    def _groups(self, size: int) -> Iterator[BatchGroup]:
        """The coming batches that are known, and not yet planned."""
        while indices := self._coming.indices(self._next_place, self._next_place + size):
            if not 0 <= min(indices) <= max(indices) < len(self._data):
                return
            self._next_place += len(indices)
            local, edges = np.array(indices), list(range(len(indices) + 1))
            yield BatchGroup(self._data._whole_numbers(local), edges, local)

    def _stop(self, why: str) -> None:
        if self._window is not None:
            self._window.close()
        self._window, self._why = None, why
