"""Asks the daemon for reads. h5py can stand in, so nobody waits for one that has gone."""

import contextlib
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from h5prefetch.client.channel import Channel, Plan
from h5prefetch.client.delivery import Delivery, Slot
from h5prefetch.client.endpoint import PATIENCE_SECONDS, Endpoint
from h5prefetch.dropin.lanes import Lane, refusal
from h5prefetch.dropin.ledger import UnservedError, Why
from h5prefetch.dropin.saved_rows import SavedRows
from h5prefetch.dropin.sources import Read
from h5prefetch.errors import DaemonError, Error, WaitError
from h5prefetch.model.arrays import Array
from h5prefetch.wire import protocol
from h5prefetch.wire.connection import AbsentError, Connection

_QUIET_SECONDS = 5.0
"""After so long without news, the daemon is asked whether it is still there."""
_MOST_CHANNELS = 16
_MOST_FAILURES = 16
"""A damaged chunk fails a few reads. A field that fails this often is not worth asking for."""


@dataclass(frozen=True)
class Impatient(Endpoint):
    """It may start a private daemon once, and raises as soon as a daemon is missing."""

    reached: list[str] = field(default_factory=list)

    def connect(self, timeout: float | None = None) -> Connection:
        try:
            if self.path is not None or self.reached:
                return Connection(self.path or self.reached[0])
            connection = super().connect(PATIENCE_SECONDS)
        except AbsentError:
            raise self.gone() from None
        except Error as error:
            raise DaemonError(str(error)) from None
        self.reached.append(connection.path)
        return connection


def open_channel(endpoint: Endpoint, reads: Sequence[tuple[Lane, Read]], planned: bool) -> Channel:
    """For reads like these. Its fields are their lanes, in the order in which they first appear."""
    sizes: dict[Lane, int] = {}
    for lane, read in reads:
        sizes[lane] = sizes.get(lane, 0) + lane.cut.nbytes(read)
    examples, files = dict(reads), list(dict.fromkeys(lane.files for lane in sizes))
    fields = [
        lane.spec(files.index(lane.files), examples[lane], size / len(reads))
        for lane, size in sizes.items()
    ]
    request = protocol.Open(files, b"/", fields, planned=planned, hold=1)
    return Channel(endpoint, request, Delivery("numpy"))


def plan(reads: int, items: Sequence[list[int]], nbytes: int) -> Plan:
    fields = [protocol.Items(8, np.array(each, np.int64).tobytes()) for each in items]
    return Plan(reads, 1, fields, nbytes)


def next_slot(channel: Channel) -> Slot:
    asked = time.monotonic()
    while not channel.wait(_QUIET_SECONDS):
        if time.monotonic() > asked + _QUIET_SECONDS:
            if channel.stats(PATIENCE_SECONDS) is None:
                raise WaitError("the daemon does not answer; see that it is not stopped")
            asked = time.monotonic()
    return channel.take()


def values(slot: Slot, field: int, offset: int, lane: Lane, read: Read) -> Array:
    """It holds the slot, so copy it before asking for another."""
    if slot.failures:
        lane.failures += 1
        raise UnservedError(Why.REFUSED)
    contents = slot.contents[field]
    return lane.cut.values(read, contents.memory, contents.start + offset, lane.dtype)


class ByIndex:
    """Reads that come with no plan, each a request of its own unless the disk cache has it."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._channels: dict[Lane, tuple[Channel, SavedRows]] = {}
        """The most recently used last."""
        self._refused: dict[Lane, str] = {}

    def read(self, lane: Lane, read: Read) -> Array:
        if lane in self._refused or lane.failures >= _MOST_FAILURES:
            raise UnservedError(self._refused.get(lane, Why.REFUSED))
        if lane in self._channels and (saved := self._channels[lane][1].read(read)) is not None:
            return saved
        try:
            slot = self._ask(lane, read)
        except (DaemonError, WaitError):
            raise
        except Error as error:
            self._refused[lane] = refusal(error)
            raise UnservedError(self._refused[lane]) from None
        # The slot goes back with the next request, which saves a message.
        with contextlib.closing(slot):
            return values(slot, 0, 0, lane, read)

    def close(self) -> None:
        while self._channels:
            self._channels.popitem()[1][0].close()

    def _ask(self, lane: Lane, read: Read) -> Slot:
        opened = self._channels.pop(lane, None)
        channel, saved = opened or self._open(lane, read)
        try:
            wanted = plan(1, [lane.items(read)], lane.cut.nbytes(read))
            channel.push(lambda: wanted)
            slot = next_slot(channel)
            saved.refresh(channel)
        except BaseException:
            channel.close()
            raise
        self._channels[lane] = channel, saved
        return slot

    def _open(self, lane: Lane, read: Read) -> tuple[Channel, SavedRows]:
        if len(self._channels) >= _MOST_CHANNELS:
            self._channels.pop(next(iter(self._channels)))[0].close()
        return open_channel(self._endpoint, [(lane, read)], planned=False), SavedRows(lane)
