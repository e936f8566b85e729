"""Makes one epoch's batches in one process, through torch's own fetcher, with the hooks on."""

import contextlib
import itertools
import logging
import sys
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from torch.utils.data import Subset, default_collate, default_convert

from h5prefetch.client.endpoint import Endpoint
from h5prefetch.dropin import declared, versions
from h5prefetch.dropin.declared import PlannedReader
from h5prefetch.dropin.ledger import Family, Ledger, Member, Why
from h5prefetch.dropin.order import Turn
from h5prefetch.errors import Error
from h5prefetch.model import arguments

if TYPE_CHECKING:
    from h5prefetch.dropin.reader import Reader


@dataclass
class Setup:
    """Goes to the workers in place of `collate_fn`, which is all of ours that torch hands them."""

    collate: Callable[[Any], Any]
    endpoint: Endpoint | None
    """None if the daemon that the user named is missing."""
    families: dict[Family, list[Member]]
    ledger: Ledger = field(default_factory=Ledger)


class Ticket(NamedTuple):
    """Goes to the workers in place of a batch's indices."""

    indices: Any
    turn: Turn


class Fetcher:
    def __init__(self, plain: Any, setup: Setup, iterable: bool) -> None:
        """`plain` is torch's fetcher, made not to collate."""
        self._plain, self._setup, self._iterable = plain, setup, iterable
        self._reader: Reader | None = None
        self._data = declared.joined(plain.dataset) if plain.auto_collation else None
        self._planned: PlannedReader | None = None
        self._numbers = itertools.count()
        self._open = contextlib.ExitStack()
        self.close = weakref.finalize(self, self._open.close)

    def fetch(self, ticket: Ticket) -> tuple[Any, Ledger]:
        if (samples := self._from_declared(ticket)) is not None:
            batch = self._setup.collate(samples)
        elif reader := self._reader or self._new_reader():
            batch = self._hooked(reader, ticket)
        else:
            batch = self._setup.collate(self._plain.fetch(ticket.indices))
        return batch, self._setup.ledger.take()

    def samples(self, index: Any) -> Iterable[Callable[[], object]]:
        dataset = self._plain.dataset
        if self._plain.auto_collation and not _takes_batches(dataset):
            return (partial(dataset.__getitem__, each) for each in index)
        return [partial(self._plain.fetch, index)]

    def whole(self, index: Any) -> None:
        try:
            samples = self._plain.fetch(index)
        except StopIteration:
            raise
        except Exception:
            if self._iterable:
                raise
            return
        if self._setup.collate not in (default_collate, default_convert):
            with contextlib.suppress(Exception):
                self._setup.collate(samples)

    def _new_reader(self) -> "Reader | None":
        """h5py is never imported for a program that does not use it."""
        if "h5py" in sys.modules and not versions.fault("h5py"):
            from h5prefetch.dropin.reader import Reader

            setup = self._setup
            self._reader = Reader(setup.endpoint, setup.ledger, setup.families, self._iterable)
            self._open.callback(self._reader.close)
        return self._reader

    def _hooked(self, reader: "Reader", ticket: Ticket) -> Any:
        foresight, unfinished = reader.foresight, [ticket.indices]
        turn = ticket.turn
        if self._iterable and turn.order == Why.NO_ORDER:
            # The dataset is its own order, and every batch has the same dummy indices.
            turn = Turn(next(self._numbers), itertools.repeat(ticket.indices), turn.seconds)
        foresight.turn = turn
        try:
            with reader.serving():
                samples = self._plain.fetch(ticket.indices)
                unfinished.clear()
                return self._setup.collate(samples)
        finally:
            if dry_run := foresight.dry_run:  # This is a probe, forked in one of those reads.
                with reader.serving():
                    dry_run.finish(self, unfinished)

    def _from_declared(self, ticket: Ticket) -> list[Any] | None:
        if (data := self._data) is None:
            return None
        try:
            indices = arguments.integers(ticket.indices, "indices")
            if len(indices) and not 0 <= indices.min() <= indices.max() < len(data):
                return None  # torch's wrappers have their own rules and errors for those.
            if self._planned is None:
                self._planned = data._local.reader = PlannedReader(data, self._setup.ledger)
                self._open.callback(self._planned.close)
        except Error:
            self._data = None
            return None
        self._planned.turn = ticket.turn
        return data.__getitems__(indices.tolist())


def _takes_batches(dataset: Any) -> bool:
    method = getattr(type(dataset), "__getitems__", None)
    if method is not None and method is getattr(Subset, "__getitems__", None):
        return _takes_batches(dataset.dataset)
    return bool(getattr(dataset, "__getitems__", None))


def pass_on_log(ledger: Ledger) -> None:
    """A worker leaves our log lines to the loop's process, which shows each only once."""

    def keep(record: logging.LogRecord) -> bool:
        ledger.log.append((record.levelno, record.getMessage()))
        return False

    logging.getLogger("h5prefetch").filters[:] = [keep]
