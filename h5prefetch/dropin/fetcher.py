"""Makes one epoch's batches in one process, as torch's own fetcher does, with the hooks on."""

import contextlib
import logging
import os
import pickle
import sys
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Subset

from h5prefetch.client.endpoint import Endpoint
from h5prefetch.dropin import declared, handover, insides, order
from h5prefetch.dropin.knowledge import Knowledge
from h5prefetch.dropin.ledger import Ledger
from h5prefetch.dropin.order import Coming
from h5prefetch.dropin.requests import Waiter
from h5prefetch.user import progress

if TYPE_CHECKING:
    from h5prefetch.dropin.reader import Dispatcher


@dataclass
class Setup:
    """Goes to the workers in place of `collate_fn`, which is all of ours that torch hands them."""

    collate: Callable[[Any], Any]
    endpoint: Endpoint | None
    """None if the daemon that the user named is missing."""
    knowledge: Knowledge
    foresight: bool
    traced: int
    """How many more samples' reads are to be reported, for the verdict of `h5prefetch run`."""
    sender: handover.Sender | None = None
    """In a worker."""
    ledger: Ledger = field(default_factory=Ledger)

    def enter_worker(self, sender: handover.Sender, pipe: Any) -> None:
        def report(wait: Any) -> None:
            with contextlib.suppress(OSError):  # The loop is busy, or has gone.
                os.write(pipe.fileno(), pickle.dumps(wait))

        def keep(record: logging.LogRecord) -> bool:
            """The loop's process shows each of our log lines only once."""
            self.ledger.notes.append(("log", (record.levelno, record.getMessage())))
            return False

        self.sender, progress.forward = sender, report
        logging.getLogger("h5prefetch").filters[:] = [keep]
        self.knowledge.take_news()
        handover.keep_freed_memory()


class Ticket(NamedTuple):
    """Goes to a fetcher in place of a batch's indices."""

    indices: Any
    more: list[int]
    """Indices of its coming batches, from where the last ticket's ended."""
    news: Sequence[bytes] = ()


class BatchFetcher:
    def __init__(self, plain: Any, setup: Setup) -> None:
        """`plain` is torch's fetcher, made not to collate."""
        self._plain, self._setup = plain, setup
        self._reader: Dispatcher | None = None
        self._waiter = Waiter()
        self._open = contextlib.ExitStack()
        self.close = weakref.finalize(self, self._open.close)
        data = declared.joined(plain.dataset) if plain.auto_collation else None
        self._inner, tables = _unwrapped(plain.dataset)
        self._coming = Coming(tables)
        parts = setup.ledger, self._coming, self._waiter, setup.foresight
        self._declared = None if data is None else declared.Declared(data, *parts)
        if self._declared:
            self._open.callback(self._declared.close)

    def fetch(self, ticket: Ticket) -> Any:
        setup, indices, began = self._setup, ticket.indices, time.perf_counter()
        for news in ticket.news:
            setup.knowledge.hear(news)
        numbers = order.integers(indices if self._plain.auto_collation else [indices])
        self._coming.begin(numbers, ticket.more)
        if reader := self._reader or self._new_reader():
            reader.trace = [] if setup.traced > 0 else None
        with self._waiter.batch(), reader.serving() if reader else contextlib.nullcontext():
            with handover.collating(setup.sender):
                samples = self._samples(indices, numbers)
                fetched = time.perf_counter()
                batch = setup.collate(samples)
            del samples
        if setup.traced and reader:
            self._trace(reader, len(numbers), began, fetched)
        if setup.sender is None:
            return batch, setup.ledger.take()
        if news := setup.knowledge.take_news():
            setup.ledger.notes.append(("news", (os.getpid(), news)))
        return setup.sender.pack(batch), setup.ledger.take()

    def _samples(self, indices: Any, numbers: list[int]) -> Any:
        plain, coming = self._plain, self._coming
        if self._declared and (samples := self._declared.samples(numbers)) is not None:
            return samples
        if not (numbers and plain.auto_collation):
            return plain.fetch(indices)
        if getattr(self._inner, "__getitems__", None):
            coming.begin([], [])  # Its reads belong to no one sample.
            return plain.fetch(indices)
        dataset = plain.dataset
        return [dataset[index] for coming.place, index in enumerate(indices, coming.first)]

    def _new_reader(self) -> "Dispatcher | None":
        """h5py is never imported for a program that does not use it."""
        if "h5py" in sys.modules and not insides.fault("h5py"):
            from h5prefetch.dropin.reader import Dispatcher

            setup = self._setup
            parts = setup.knowledge, setup.ledger, self._coming, self._waiter, setup.foresight
            self._reader = Dispatcher(setup.endpoint, *parts)
            self._open.callback(self._reader.close)
        return self._reader

    def _trace(self, reader: "Dispatcher", samples: int, began: float, fetched: float) -> None:
        setup, coming, by_place = self._setup, self._coming, defaultdict(list)
        if reader.trace is not None:
            setup.traced = max(0, setup.traced - max(1, samples)) or -1
            setup.ledger.counts["class_seconds"] += fetched - began
            setup.ledger.counts["collate_seconds"] += time.perf_counter() - fetched
        for place, read in reader.trace or ():
            by_place[place].append(read)
        places = range(coming.first, coming.first + max(1, samples))
        # A class may read more for its first sample, such as a table.
        traces = [(coming.index(p), by_place[p]) for p in places if p and reader.trace is not None]
        highest = max(coming.index(place) or 0 for place in places)
        setup.ledger.notes.append(("trace", (traces, samples, highest)))


def _unwrapped(dataset: Any) -> tuple[Any, list[Any]]:
    """The dataset inside torch's `Subset`s, and their indices."""
    tables = []
    plain = list, tuple, range, np.ndarray, torch.Tensor
    while type(dataset) is Subset and type(dataset.indices) in plain:
        tables.append(dataset.indices)
        dataset = dataset.dataset
    return dataset, tables
