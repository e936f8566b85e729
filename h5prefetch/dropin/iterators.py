"""torch's own iterators, which send a ticket for each batch and get a ledger back with it."""

import contextlib
import functools
import io
import multiprocessing
import os
import pickle
import time
from typing import Any

from torch.utils.data import dataloader

from h5prefetch.dropin import handover, order
from h5prefetch.dropin.fetcher import BatchFetcher, Setup, Ticket
from h5prefetch.dropin.record import Record
from h5prefetch.user import progress

_AHEAD_SAMPLES = 1 << 16
"""How far each process knows its coming indices."""
_WAITING = "h5prefetch: waiting for the workers"
"""Unless one of them tells what for."""


def iterator(loader: Any, collate: Any, record: Record) -> Any:
    kind = InWorkers if loader.num_workers else InProcess
    return kind(loader, record.setup(collate), record)


class _Standin:
    """The loader as an iterator's constructor sees it."""

    def __init__(self, loader: Any, courier: "_Courier") -> None:
        self._loader, self.collate_fn = loader, courier

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)


class _Courier:
    """Unpickling it imports this module, which is how a spawned worker comes by the patch below."""

    def __init__(self, setup: Setup, worker: tuple[Any, ...] | None = None) -> None:
        self.setup, self.worker = setup, worker


class _Loop:
    """What both iterators add to torch's."""

    def __init__(self, loader: Any, courier: _Courier, record: Record) -> None:
        self._record, self._bar = record, progress.ProgressBar(_WAITING)
        self._begin(max(1, loader.num_workers))
        super().__init__(_Standin(loader, courier))  # type: ignore[call-arg]

    def _begin(self, fetchers: int) -> None:
        self._number, self._left_at = -1, time.monotonic()
        self._batches: order.Batches | None = None
        self._told = list(range(fetchers))
        """For each process, which torch deals batches to in turn: the first that it has not had."""

    def _next_index(self: Any) -> Ticket:
        indices, self._number = super()._next_index(), self._number + 1  # type: ignore[misc]
        if not self._number and self._record.foresight and getattr(self, "_in_order", True):
            self._batches = order.coming(self._sampler_iter, self._auto_collation)
        if self._batches is None or not self._record.looks_ahead:
            return Ticket(indices, [])
        fetchers, number = len(self._told), self._number
        more: list[int] = []
        present = order.integers(indices if self._auto_collation else [indices])
        first = max(number, self._told[number % fetchers])
        for later in range(
            first, number + 1 + fetchers * _AHEAD_SAMPLES // max(1, len(present)), fetchers
        ):
            if not (batch := present if later == number else self._batches(later - 1)):
                break
            more += batch
            self._told[number % fetchers] = later + fetchers
        return Ticket(indices, more)

    def _next_data(self: Any) -> Any:
        began = time.monotonic()
        try:
            with progress.ProgressBar(_WAITING) as self._bar:
                batch, ledger = super()._next_data()  # type: ignore[misc]
        except StopIteration:
            self._end()
            raise
        now = time.monotonic()
        ledger.counts.update(batches=1, seconds=now - self._left_at, wait_seconds=now - began)
        self._left_at = now
        self._take(ledger)
        return batch


class InProcess(_Loop, dataloader._SingleProcessDataLoaderIter):  # type: ignore[misc]
    def __init__(self, loader: Any, setup: Setup, record: Record) -> None:
        super().__init__(loader, _Courier(setup), record)

    def _take(self, ledger: Any) -> None:
        self._record.add(ledger)

    def _end(self) -> None:
        self._dataset_fetcher.close()


class _Post:
    """One worker's queue, which adds to each ticket what the other workers have learned."""

    def __init__(self, queue: Any, pid: int) -> None:
        self._queue, self.pid = queue, pid
        self.news: list[bytes] = []

    def put(self, item: Any) -> None:
        if self.news and type(item) is tuple:
            item, self.news = (item[0], item[1]._replace(news=self.news)), []
        self._queue.put(item)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._queue, name)


class InWorkers(_Loop, dataloader._MultiProcessingDataLoaderIter):  # type: ignore[misc]
    def __init__(self, loader: Any, setup: Setup, record: Record) -> None:
        self._shutdown = True  # Until torch has anything to shut down.
        self._receiver = handover.BlockReceiver()
        self._waits, theirs = multiprocessing.Pipe(duplex=False)
        with theirs:
            for end in (self._waits, theirs):
                os.set_blocking(end.fileno(), False)
            worker = id(self._receiver), loader.prefetch_factor, theirs
            super().__init__(loader, _Courier(setup, worker), record)

    def _reset(self: Any, loader: Any, first_iter: bool = False) -> None:
        if first_iter:
            pids = (worker.pid for worker in self._workers)
            self._index_queues = list(map(_Post, self._index_queues, pids))
        self._begin(self._num_workers)
        super()._reset(loader, first_iter)

    def _try_get_data(self, timeout: float = dataloader._utils.MP_STATUS_CHECK_INTERVAL) -> Any:
        deadline = time.monotonic() + timeout
        while True:
            left = deadline - time.monotonic()
            result = super()._try_get_data(max(0, min(left, progress.TICK_SECONDS)))
            if result[0] or left <= progress.TICK_SECONDS:
                return result
            # A write of this size to a pipe is never divided.
            with contextlib.suppress(BlockingIOError, EOFError):
                waits = io.BytesIO(os.read(self._waits.fileno(), 1 << 20))
                while True:
                    self._bar.show(pickle.load(waits))
            self._bar.tick()

    def _take(self, ledger: Any) -> None:
        self._record.add(ledger)
        for pid, news in (value for kind, value in ledger.notes if kind == "news"):
            for post in self._index_queues:
                post.news += [news] * (post.pid != pid)

    def _end(self) -> None:
        if not self._persistent_workers:
            self._receiver.blocks.clear()


def _patch(real: Any) -> None:
    @functools.wraps(real)
    def create_fetcher(kind: Any, dataset: Any, batched: bool, collate: Any, drop: bool) -> Any:
        if not isinstance(collate, _Courier):
            return real(kind, dataset, batched, collate, drop)
        if collate.worker and collate.setup.sender is None:
            receiver, in_flight, pipe = collate.worker
            collate.setup.enter_worker(handover.Sender(receiver, in_flight), pipe)
        return BatchFetcher(
            real(kind, dataset, batched, lambda samples: samples, drop), collate.setup
        )

    dataloader._DatasetKind.create_fetcher = staticmethod(create_fetcher)


_patch(dataloader._DatasetKind.create_fetcher)
