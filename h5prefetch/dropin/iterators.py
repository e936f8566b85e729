"""torch's own iterators, which send a ticket for each batch and get a ledger back with it."""

import functools
import itertools
import time
from typing import Any

from torch.utils.data import dataloader

from h5prefetch.dropin import fetcher, order
from h5prefetch.dropin.fetcher import Fetcher, Setup, Ticket
from h5prefetch.dropin.forking import Copy
from h5prefetch.dropin.ledger import Why
from h5prefetch.dropin.order import Order, Turn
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


class _Loop:
    """What both iterators add to torch's."""

    def __init__(self, loader: Any, record: Record) -> None:
        self._record, self._step_seconds = record, 0.0
        self._begin()
        super().__init__(loader)  # type: ignore[call-arg]

    def _begin(self) -> None:
        self._numbers = itertools.count()
        self._coming: Order = Why.NO_ORDER
        self._left_at: float | None = None

    def _next_index(self: Any) -> Ticket:
        indices, number = super()._next_index(), next(self._numbers)  # type: ignore[misc]
        if why := self._record.no_foresight:
            self._coming = why
        elif not number and self._dataset_kind == dataloader._DatasetKind.Map:
            self._coming = self._draw_ahead()
        seconds = self._step_seconds * max(1, self._num_workers)
        return Ticket(indices, Turn(number, self._coming, seconds))

    def _next_data(self: Any) -> Any:
        if self._left_at is not None:
            self._step_seconds = time.monotonic() - self._left_at
        try:
            batch, ledger = super()._next_data()  # type: ignore[misc]
        except StopIteration:
            self._end()
            raise
        self._record.add(ledger)
        self._left_at = time.monotonic()
        return batch


class InProcess(_Loop, dataloader._SingleProcessDataLoaderIter):  # type: ignore[misc]
    def _end(self) -> None:
        self._dataset_fetcher.close()

    def _draw_ahead(self) -> Order:
        """A probe is a copy of this process, so it has the sampler."""
        sampler: Order = self._sampler_iter
        return sampler


class InWorkers(_Loop, dataloader._MultiProcessingDataLoaderIter):  # type: ignore[misc]
    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        self._end()
        self._begin()
        super()._reset(loader, first_iter)

    def _end(self) -> None:
        self._copy: Copy | None = None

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
