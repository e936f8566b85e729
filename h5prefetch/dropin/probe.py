"""Runs the user's class ahead of the loop, in a sealed copy of the process, and reports its reads.

The copy is forked in the middle of a read, and goes on from there. A read that the daemon would
serve gives it zeros, which can reach nobody and at worst lead it to other reads than the real ones.
Those that stay with h5py give it their values, so an index that is looked up in a file is followed.
"""

import contextlib
import itertools
import math
import multiprocessing
import os
import pickle
import time
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection
from typing import Any, Generic, NamedTuple, NoReturn, Protocol, TypeVar

import numpy as np

from h5prefetch.dropin import costs, forking, selections
from h5prefetch.dropin.ledger import Why
from h5prefetch.dropin.order import Share, Upcoming, rest_of
from h5prefetch.dropin.sources import Read
from h5prefetch.model.arrays import Array

T = TypeVar("T")

PATIENCE_SECONDS = 10.0
"""A probe that is silent for longer is stuck, as on a lock that a thread held at the fork."""
_WHOLE_RUNS = 16
"""So many samples run to their end at first, and one in so many later, to count their reads."""
_MESSAGE_READS, _MESSAGE_SECONDS = 256, 0.01
_FREE_SECONDS = 2.0
"""The processor time that a probe may use before it has to save as much as it costs."""


class Work(Protocol):
    """What the user's code does for a batch."""

    def samples(self, index: Any) -> Iterable[Callable[[], object]]:
        """In pieces that can each be cut short."""

    def whole(self, index: Any) -> None:
        """With everything else that may draw random numbers."""


class Message(NamedTuple):
    reads: list[tuple[int, Any]]
    """Each with the number of its batch."""
    batch: int
    """The one that the probe has reached."""
    last: bool = False
    why: str = ""
    """Why it is the last, unless the epoch ends there."""


class Probe(Generic[T]):
    """The parent's end."""

    def __init__(self, copy: forking.Copy, pipe: Connection, batch: int) -> None:
        self._copy, self._pipe = copy, pipe
        self.batch, self.ended, self.why = batch, False, ""

    def receive(self, seconds: float) -> list[tuple[int, T]] | None:
        """None if nothing has come in that time."""
        if self.ended or not self._pipe.poll(seconds):
            return None
        try:
            message: Message = pickle.loads(self._pipe.recv_bytes())
        except (EOFError, OSError):
            unsealed = self._copy.end() == forking.UNSEALED
            message = Message([], self.batch, True, Why.UNSEALED if unsealed else Why.PROBE_FAILED)
        self.batch, self.why = message.batch, message.why
        if message.last:
            self.close()
        return message.reads

    def close(self) -> None:
        self.ended = True
        self._copy.end()
        self._pipe.close()


class _Enough(BaseException):
    """The sample has made all the reads that a sample makes."""


class DryRun:
    """The copy's end."""

    def __init__(self, pipe: Connection, batch: int, upcoming: Upcoming, whole: bool) -> None:
        self._pipe, self._batch, self._upcoming, self._whole = pipe, batch, upcoming, whole
        self._reads: list[tuple[int, Any]] = []
        self._sent_at = self._saved = 0.0
        self._samples = self._count = self._most = 0
        self._limit: int | None = None

    def read(self, read: Read) -> Array:
        self._count += 1
        # A class that has caught `_Enough` may try other samples, which it never really will.
        if self._limit is None or self._count <= self._limit:
            self._reads.append((self._batch, read))
            self._saved += costs.seconds(read)
        self._report()
        if self._count == self._limit:
            raise _Enough
        return np.zeros(selections.shape_of(read.picks), read.source.dtype)

    def finish(self, work: Work, unfinished: list[Any]) -> NoReturn:
        """Go through the epoch. `unfinished` has the present batch, if zeros have made it fail."""
        try:
            again = ((self._batch, index) for index in unfinished)
            with contextlib.suppress(StopIteration):
                for batch, index in itertools.chain(again, self._upcoming):
                    self._batch = batch
                    self._run(work, index)
                    self._report()
            self._end()
        finally:
            os._exit(1)

    def stream(self, describe: Callable[[Any], object]) -> NoReturn:
        """In place of `finish`, where a batch's reads can be told without making them."""
        try:
            self._saved = math.inf
            for batch, index in self._upcoming:
                self._batch = batch
                self._reads.append((self._batch, describe(index)))
                self._report()
            self._end()
        finally:
            os._exit(1)

    def _run(self, work: Work, index: Any) -> None:
        if self._whole:
            return work.whole(index)
        for sample in work.samples(index):
            counted = self._samples < _WHOLE_RUNS or not self._samples % _WHOLE_RUNS
            self._samples, self._count = self._samples + 1, 0
            self._limit = None if counted else self._most or None
            with contextlib.suppress(_Enough, Exception):
                sample()
            if self._limit is None:
                self._most = max(self._most, self._count)
        return None

    def _report(self) -> None:
        now = time.monotonic()
        if len(self._reads) >= _MESSAGE_READS or now > self._sent_at + _MESSAGE_SECONDS:
            if time.process_time() > _FREE_SECONDS + self._saved:
                self._end(Why.PROBE_COSTLY)
            self._send(Message(self._reads, self._batch))
            self._reads, self._sent_at = [], time.monotonic()

    def _end(self, why: str = "") -> NoReturn:
        self._send(Message(self._reads, self._batch, True, why))
        os._exit(0)

    def _send(self, message: Message) -> None:
        try:
            self._pipe.send_bytes(pickle.dumps(message))
        except BaseException:
            os._exit(1)


def start(batch: int, order: Share | Iterator[Any], whole: bool) -> Probe[Any] | DryRun:
    """It returns twice, once in each process. `order` gives the batches after this one.

    With `whole`, no sample is cut short, which keeps random generators in step with the real ones.
    """
    with contextlib.ExitStack() as stack:
        ours, theirs = multiprocessing.Pipe(duplex=False)
        keep = [stack.enter_context(theirs)]
        if isinstance(order, Share):
            keep.append(stack.enter_context(order.connect()))
            upcoming = order.after(batch, keep[-1])
        else:
            upcoming = enumerate(rest_of(order), batch + 1)
        if copy := forking.fork(*(each.fileno() for each in keep)):
            return Probe(copy, ours, batch)
        stack.pop_all()
        return DryRun(theirs, batch, upcoming, whole)
