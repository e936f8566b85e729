"""Asks the daemon for reads. h5py can stand in, so nobody waits for a daemon that has gone."""

import contextlib
import dataclasses
import os
from typing import Any

import numpy as np

from h5prefetch.client.channel import Channel, Plan
from h5prefetch.client.delivery import ReadySlot
from h5prefetch.client.endpoint import PATIENCE_SECONDS, Endpoint
from h5prefetch.client.saved_rows import SavedRows
from h5prefetch.client.waits import BatchWait
from h5prefetch.dropin.decoding import ByteSource
from h5prefetch.dropin.inference import Fit, InferredField
from h5prefetch.dropin.ledger import UnservedError, Why
from h5prefetch.dropin.reads import ChunkIndex, Read, Source
from h5prefetch.errors import DaemonError, Error
from h5prefetch.model.arrays import Array
from h5prefetch.system.versions import Version
from h5prefetch.wire import protocol
from h5prefetch.wire.connection import AbsentError, Connection

_MOST_CHANNELS = 16
_TELLING_MISSES = 24
"""Fewer slow reads than this are those from which prefetching learns."""
_ASK_EVERY = 7
"""Requests between two questions about what has been saved, once the first few have passed."""


@dataclasses.dataclass(frozen=True)
class Impatient(Endpoint):
    """It may start a private daemon once, and raises as soon as a daemon is missing."""

    reached: list[str] = dataclasses.field(default_factory=list)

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


class Waiter:
    """Says what a batch waits for, once it has taken long."""

    def __init__(self) -> None:
        self._wait = BatchWait()

    def batch(self) -> BatchWait:
        self._wait = BatchWait()
        return self._wait

    def on_storage(self, done: int, samples: int) -> None:
        self._wait.label = "h5prefetch: reading a batch from slow storage"
        self._wait.update(done, samples)

    def next_slot(self, channel: Channel[Any]) -> ReadySlot:
        return channel.next(self._wait, impatient=True)[1]


def open_channel(endpoint: Endpoint, request: protocol.Open) -> Channel[Plan]:
    return Channel(endpoint, request, plan=lambda plan: plan)


def plan(reads: int, items: list[int], nbytes: int) -> Plan:
    return Plan(reads, 1, [protocol.Items(8, np.array(items, np.int64).tobytes())], nbytes)


def values(slot: ReadySlot, offset: int, field: InferredField, read: Read, fit: Fit) -> Array:
    """It holds the slot, so copy it before asking for another."""
    if slot.failures:
        field.failures += 1
        raise UnservedError(Why.REFUSED)
    (contents,) = slot.contents
    if fit.shape is not None:
        return np.ndarray(fit.shape, field.dtype, contents.memory, contents.start + offset)
    return field.view.values(read, contents.memory, contents.start + offset, field.dtype)


def saved_values(saved: SavedRows, field: InferredField, read: Read) -> Array | None:
    if field.view.boxes or (fit := field.fit(read)) is None:
        return None
    exact = fit.shape is not None and not field.dtype.names
    into = np.empty(fit.shape or (), field.dtype) if exact else np.empty(fit.nbytes, np.uint8)
    if not saved.read(field.items(read), into.reshape(-1).view(np.uint8)):
        return None
    return into if exact else field.view.values(read, into, 0, field.dtype)


class ByIndex:
    """Reads that come with no plan, each a request of its own unless the disk cache has it."""

    def __init__(self, endpoint: Endpoint, waiter: Waiter) -> None:
        self._endpoint, self._waiter = endpoint, waiter
        self._channels: dict[InferredField, tuple[Channel[Plan], SavedRows]] = {}
        """The most recently used last."""
        self._requests = 0

    def saved(self, field: InferredField, read: Read) -> SavedRows:
        return self._open(field, read)[1]

    def disk_advice(self, field: InferredField, read: Read) -> str:
        status = self._open(field, read)[0].stats(PATIENCE_SECONDS)
        return status.disk_advice if status else ""

    def read(self, field: InferredField, read: Read) -> Array:
        channel, saved = self._open(field, read)
        try:
            wanted = plan(1, field.items(read), field.view.nbytes(read))
            channel.push(wanted)
            slot = self._waiter.next_slot(channel)
            self._requests += 1
            if self._requests < _ASK_EVERY or not self._requests % _ASK_EVERY:
                saved.refresh(channel)
        except BaseException:
            self._channels.pop(field)[0].close()
            raise
        # The slot goes back with the next request, which saves a message.
        with contextlib.closing(slot):
            return values(slot, 0, field, read, Fit(wanted.nbytes, None))

    def close(self) -> None:
        while self._channels:
            self._channels.popitem()[1][0].close()

    def _open(self, field: InferredField, read: Read) -> tuple[Channel[Plan], SavedRows]:
        if opened := self._channels.pop(field, None):
            return self._channels.setdefault(field, opened)
        if len(self._channels) >= _MOST_CHANNELS:
            self._channels.pop(next(iter(self._channels)))[0].close()
        channel = open_channel(self._endpoint, field.request(read, planned=False))
        _, saved = self._channels[field] = channel, SavedRows()
        saved.refresh(channel)
        return channel, saved


class BorrowedCopies:
    """The daemon's copies, on a local disk, of datasets that lie on slow storage."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._connection: Connection | None = None
        self._descriptor: int | None = None
        self._asked: set[tuple[Version, bytes]] = set()
        self._wanted: list[protocol.Stretch] = []
        self.places: dict[tuple[Version, bytes], ByteSource | None] = {}
        """None for one that has failed."""
        self.pending, self._misses = False, 0

    def want(self, source: Source, chunks: ChunkIndex | None) -> None:
        if (key := (source.version, source.path)) not in self._asked:
            self._asked.add(key)
            start, stop = source.offset, source.offset + source.nbytes
            if chunks is not None:
                offsets, sizes = map(np.asarray, chunks)
                start, stop = int(offsets[sizes > 0].min()), int((offsets + sizes).max())
            self._wanted.append(protocol.Stretch(source.file, *key, start, stop))
            self.pending |= self._connection is not None
        self._misses += 1
        self.pending |= self._misses == _TELLING_MISSES

    def refresh(self) -> None:
        """Ask for what is wanted, and learn what has been finished."""
        self._connection = self._connection or self._endpoint.connect()
        request = protocol.CopyStretches(self._wanted, len(self.places))
        reply = self._connection.request(request, protocol.Copied, None, PATIENCE_SECONDS)
        self._wanted, self.pending = [], reply.pending
        if reply.shifts and self._descriptor is None:
            self._descriptor = self._connection.receive_descriptor()
        for version, path, shift in reply.shifts:
            assert self._descriptor is not None
            self.places[version, path] = ByteSource(self._descriptor, copy=(shift, version[2]))

    def close(self) -> None:
        self.places, self.pending = {}, False
        if self._connection is not None:
            self._connection.close()
        if self._descriptor is not None:
            os.close(self._descriptor)
        self._connection = self._descriptor = None
