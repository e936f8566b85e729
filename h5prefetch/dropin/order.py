"""The sampler's coming batches, drawn in a copy of the process.

The sampler itself is asked only when torch would ask it. So one that adapts, or that shares a
random generator with the training step, yields what it always did, and the copy is merely wrong.
"""

import contextlib
import itertools
import os
import pickle
import secrets
import socket
import struct
from collections.abc import Iterator
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

from h5prefetch.dropin import forking
from h5prefetch.dropin.ledger import Why

Upcoming = Iterator[tuple[int, Any]]
"""Each batch's number in the epoch, and its indices."""

_KEPT_BYTES = 64 << 20
"""Of batches that have been asked for, in case a worker asks again."""
_ANSWER_BYTES, _ANSWER_BATCHES = 64 << 10, 16
_PATIENCE_SECONDS = 10.0


class Share(NamedTuple):
    """One worker's batches. torch deals them out in turn."""

    address: str
    workers: int

    def connect(self) -> Connection:
        with socket.socket(socket.AF_UNIX) as peer:
            peer.connect(self.address)
            if not _is_own(peer):
                raise ConnectionRefusedError(self.address)
            return Connection(peer.detach())

    def after(self, number: int, connection: Connection) -> Upcoming:
        with contextlib.suppress(EOFError, OSError), connection:
            while True:
                connection.send((number + self.workers, self.workers))
                if not connection.poll(_PATIENCE_SECONDS) or not (batches := connection.recv()):
                    return
                for batch in batches:
                    number += self.workers
                    yield number, pickle.loads(batch)


Order = Share | Iterator[Any] | str
"""Where the batches after the present one come from, or why they do not."""


class Turn(NamedTuple):
    """Where a batch stands in its loop."""

    batch: int = 0
    order: Order = Why.NO_ORDER
    seconds: float = 0.0
    """How long the training steps take from one batch of this process to its next."""


def draw_ahead(sampler: Iterator[Any], workers: int) -> tuple[forking.Copy, Share]:
    """`sampler` has given its first batch. The copy draws nothing until it is asked."""
    address = f"\0h5prefetch-order-{secrets.token_hex(12)}"
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address)
        listener.listen(socket.SOMAXCONN)
        if copy := forking.fork(listener.fileno()):
            return copy, Share(address, workers)
        try:
            _serve(listener, _Drawn(rest_of(sampler)))
        finally:
            os._exit(0)


def rest_of(sampler: Iterator[Any]) -> Iterator[Any]:
    """Some samplers are their own iterators, and `iter` would start those again."""
    with contextlib.suppress(StopIteration):
        while True:
            yield next(sampler)


class _Drawn:
    def __init__(self, sampler: Iterator[Any]) -> None:
        self._sampler = sampler
        self._batches: dict[int, bytes] = {}
        self._oldest = self._next = 1
        self._bytes = 0

    def answer(self, first: int, step: int) -> list[bytes]:
        batches: list[bytes] = []
        for number in itertools.islice(itertools.count(first, step), _ANSWER_BATCHES):
            if sum(map(len, batches)) > _ANSWER_BYTES or (batch := self._get(number)) is None:
                break
            batches.append(batch)
        return batches

    def _get(self, number: int) -> bytes | None:
        # Plain pickles, since a connection's would move tensors to shared memory.
        for batch in map(
            pickle.dumps, itertools.islice(self._sampler, max(0, number + 1 - self._next))
        ):
            self._batches[self._next] = batch
            self._next, self._bytes = self._next + 1, self._bytes + len(batch)
            while self._bytes > _KEPT_BYTES:
                self._bytes -= len(self._batches.pop(self._oldest))
                self._oldest += 1
        return self._batches.get(number)


def _serve(listener: socket.socket, drawn: _Drawn) -> None:
    sources: list[Any] = [listener]
    while True:
        for ready in wait(sources):
            if isinstance(ready, Connection):
                try:
                    ready.send(drawn.answer(*ready.recv()))
                except (EOFError, OSError):
                    sources.remove(ready)
                    ready.close()
                continue
            with listener.accept()[0] as peer:
                if _is_own(peer):
                    sources.append(Connection(peer.detach()))


def _is_own(peer: socket.socket) -> bool:
    """Any user can reach an abstract address, and what passes here is pickled."""
    credentials = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("iII"))
    return bool(struct.unpack("iII", credentials)[1] == os.geteuid())
