"""torch's own iterators, which send a ticket for each batch and get a ledger back with it."""

import functools
import itertools
from typing import Any

from torch.utils.data import dataloader

from h5prefetch.dropin import fetcher, order
from h5prefetch.dropin.fetcher import Fetcher, Setup, Ticket
from h5prefetch.dropin.forking import Copy
from h5prefetch.dropin.ledger import Why
from h5prefetch.dropin.order import Order
from h5prefetch.dropin.record import Record


def iterator(loader: Any, collate: Any, record: Record) -> Any:
    kind = InWorkers if loader.num_workers else InProcess
    return kind(_Standin(loader, record.setup(collate)), record)


class _Standin:
    """The loader as an iterator's constructor sees it."""

    def __init__(self, loader: Any, setup: Setup) -> None:
        self._loader, self.collate_fn = loader, _Courier(setup, loader.num_workers > 0)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)


class _Courier:
    """Unpickling it imports this module, which is how a spawned worker comes by the patch below."""

    def __init__(self, setup: Setup, in_worker: bool) -> None:
        self.setup, self.in_worker = setup, in_worker


class InProcess(dataloader._SingleProcessDataLoaderIter):  # type: ignore[misc]
    def __init__(self, loader: Any, record: Record) -> None:
        self._record, self._numbers = record, itertools.count()
        super().__init__(loader)

    def _next_index(self) -> Ticket:
        coming = self._record.no_foresight or _is_iterable(self) or self._sampler_iter
        return Ticket(super()._next_index(), next(self._numbers), coming)

    def _next_data(self) -> Any:
        try:
            batch, ledger = super()._next_data()
        except StopIteration:
            self._dataset_fetcher.close()
            raise
        self._record.add(ledger)
        return batch


class InWorkers(dataloader._MultiProcessingDataLoaderIter):  # type: ignore[misc]
    def __init__(self, loader: Any, record: Record) -> None:
        self._record = record
        super().__init__(loader)

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        self._numbers = itertools.count()
        self._copy: Copy | None = None
        self._coming: Order = Why.NO_ORDER
        super()._reset(loader, first_iter)

    def _next_index(self) -> Ticket:
        indices, number = super()._next_index(), next(self._numbers)
        if not number:
            self._coming = self._record.no_foresight or _is_iterable(self) or self._draw_ahead()
        return Ticket(indices, number, self._coming)

    def _next_data(self) -> Any:
        try:
            batch, ledger = super()._next_data()
        except StopIteration:
            self._copy = None
            raise
        self._record.add(ledger)
        return batch

    def _draw_ahead(self) -> Order:
        """After the first draw, by which a sampler has mostly taken its seed from wherever."""
        if not getattr(self, "_in_order", True):
            return Why.UNORDERED
        if not self._record.may_gain:
            return Why.NO_ORDER
        try:
            self._copy, share = order.draw_ahead(self._sampler_iter, self._num_workers)
        except OSError:
            return Why.PROBE_FAILED
        return share


def _is_iterable(iterator: Any) -> str:
    """An iterable dataset has no sampler to draw ahead."""
    return Why.NO_ORDER if iterator._dataset_kind == dataloader._DatasetKind.Iterable else ""


def _patch(real: Any) -> None:
    @functools.wraps(real)
    def create_fetcher(kind: Any, dataset: Any, batched: bool, collate: Any, drop: bool) -> Any:
        if not isinstance(collate, _Courier):
            return real(kind, dataset, batched, collate, drop)
        if collate.in_worker:
            fetcher.pass_on_log(collate.setup.ledger)
        plain = real(kind, dataset, batched, lambda samples: samples, drop)
        return Fetcher(plain, collate.setup, kind == dataloader._DatasetKind.Iterable)

    dataloader._DatasetKind.create_fetcher = staticmethod(create_fetcher)


_patch(dataloader._DatasetKind.create_fetcher)
