"""Our own `Dataset` inside a torch loader: its batches are planned ahead as a `Loader`'s are."""

import contextlib
import copy
from collections import deque
from functools import partial
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from h5prefetch.client.channel import Channel
from h5prefetch.client.delivery import Delivery
from h5prefetch.dataset import by_index, concat
from h5prefetch.dataset.batches import SlotBatches
from h5prefetch.dataset.dataset import Dataset
from h5prefetch.dataset.groups import BatchGroup
from h5prefetch.dropin import probe
from h5prefetch.dropin.ledger import Ledger, Why
from h5prefetch.dropin.order import Turn
from h5prefetch.dropin.probe import DryRun, Probe
from h5prefetch.errors import BudgetError, Error
from h5prefetch.model import arguments

_FIRST_SECONDS = 0.1
"""How long to plan before the daemon starts, so that its first decodes serve many batches."""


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


class PlannedReader(by_index.IndexReader):
    """Takes the place of a dataset's reader for one epoch.

    A batch's boxes and seeds are drawn when it is read, as always. A probe only says which those
    will be, and a batch that turns out otherwise is read by index.
    """

    def __init__(self, data: Dataset, ledger: Ledger) -> None:
        super().__init__(data._endpoint, data._binding)
        self._data, self._ledger = copy.copy(data), ledger
        self._probe: Probe[BatchGroup] | None = None
        self._window: Channel | None = None
        self._planned: deque[BatchGroup] = deque()
        self._unplanned: deque[BatchGroup] = deque()
        self._why = ""
        self.turn = Turn()

    def close(self) -> None:
        self._stop(Why.MISSED)
        self._close()

    def _batches(self, group: BatchGroup) -> list[list[Any]]:
        self._ledger.wanted = True
        try:
            batches = self._from_window(group)
        except BudgetError as error:
            self._stop(f"{Why.REFUSED}: {error}")
            batches = None
        except BaseException:
            self._stop(Why.PROBE_FAILED)
            raise
        if batches is None:
            self._ledger.not_foreseen[self._why] += len(group.samples)
            return super()._batches(group)
        self._ledger.foreseen += len(group.samples)
        return batches

    def _from_window(self, group: BatchGroup) -> list[list[Any]] | None:
        if not (self._why or self._window):
            self._start(group)
        if (window := self._window) is None:
            return None
        self._fill(window, 0 if self._planned else _FIRST_SECONDS)
        while not self._planned and self._receive(probe.PATIENCE_SECONDS):
            self._fill(window, 0)
        if not (self._planned and _is_same(self._planned.popleft(), group)):
            self._stop(Why.MISSED)
            return None
        window.busy_seconds += self.turn.seconds
        while not window.wait(_FIRST_SECONDS):
            self._fill(window, 0)
        with contextlib.closing(SlotBatches(self._binding, group, window.take())) as slot:
            return list(map(SlotBatches.next, [slot] * group.batches))

    def _start(self, first: BatchGroup) -> None:
        if isinstance(self.turn.order, str):
            self._why = self.turn.order
            return
        try:
            end = probe.start(self.turn.batch, self.turn.order, whole=True)
        except OSError:
            self._why = Why.PROBE_FAILED
            return
        if isinstance(end, DryRun):
            end.stream(self._group)
        self._probe = end
        self._unplanned.append(first)
        request = self._binding.open_request(first, batch_samples=len(first.samples), hold=1)
        self._window = Channel(self._data._endpoint, request, Delivery("numpy", always_copy=True))

    def _group(self, index: Any) -> BatchGroup:
        local = arguments.samples(index, len(self._data))
        return by_index.prepared(self._binding, local, self._data._whole_numbers(local), each=True)

    def _fill(self, window: Channel, seconds: float) -> None:
        while window.has_room and (self._unplanned or self._receive(seconds)):
            if self._unplanned:
                self._planned.append(self._unplanned.popleft())
                window.push(partial(self._binding.plan, self._planned[-1]))
        window.ended = bool(self._probe and self._probe.ended and not self._unplanned)

    def _receive(self, seconds: float) -> bool:
        if self._probe is None or (groups := self._probe.receive(seconds)) is None:
            return False
        self._unplanned += (group for _, group in groups if group.batches)
        return True

    def _stop(self, why: str) -> None:
        for each in (self._probe, self._window):
            if each is not None:
                each.close()
        self._probe = self._window = None
        self._why = why


def _is_same(one: BatchGroup, other: BatchGroup) -> bool:
    boxes = zip(*(sum(each.boxes.values(), ()) for each in (one, other)), strict=True)
    return all(np.array_equal(*pair) for pair in [(one.samples, other.samples), *boxes])
