"""Prefetches the reads that the rules predict for the coming samples.

Where much would be decoded in vain, a `ReadAhead` has the daemon serve many reads from each chunk.
Where storage is slow, `Overlap` makes many reads at once on threads. Values are handed out only for
the very dataset, version and positions that were read, so a wrong guess costs time alone.
"""

import os
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from h5prefetch.client.delivery import ReadySlot
from h5prefetch.client.endpoint import Endpoint
from h5prefetch.dropin import decoding, requests
from h5prefetch.dropin.decoding import ByteSource
from h5prefetch.dropin.inference import Fit, InferredField
from h5prefetch.dropin.knowledge import Knowledge, Step
from h5prefetch.dropin.order import Coming
from h5prefetch.dropin.reads import Read, Source, shape_of, within
from h5prefetch.dropin.requests import Waiter
from h5prefetch.model.arrays import Array
from h5prefetch.system.versions import version_of

_SLOT_READS = 2048
_THREADS = 16
_AHEAD_SAMPLES, _AHEAD_READS, _AHEAD_BYTES = 64, 128, 64 << 20


def part_of(guess: Read | None, read: Read) -> tuple[Any, ...] | None:
    """The index that takes the read's values from those of the guess, if it holds them."""
    if guess is None or guess.source != read.source:
        return None
    return (...,) if guess.picks == read.picks else within(guess.picks, read.picks)


class _Planned(NamedTuple):
    place: int
    read: Read
    slot: int
    offset: int
    fit: Fit


class ReadAhead:
    """One of each sample's reads, where it is of one field."""

    def __init__(
        self,
        endpoint: Endpoint,
        waiter: Waiter,
        coming: Coming,
        field: InferredField,
        example: Read,
        predict: Callable[[int], Read | None],
    ) -> None:
        self._waiter, self._coming, self._field, self._predict = waiter, coming, field, predict
        self._channel = requests.open_channel(endpoint, field.request(example, planned=True))
        self._planned: deque[_Planned] = deque()
        self._slot: ReadySlot | None = None
        """The one before the channel's wanted one."""
        self._next_place = self._next_slot = self._misses = 0

    def take(self, read: Read, replan: bool) -> Array | None:
        """None if it was not predicted. Copy the values before the next call."""
        if (found := self._find(read)) is None:
            if not replan:
                return None
            # The rule has learned from each miss, but planning anew throws away what is decoded.
            self._misses += 1
            if self._misses & (self._misses - 1):
                return None
            self._let_go()
            self._planned.clear()
            self._channel.restart()
            self._next_place = 0
            if (found := self._find(read)) is None:
                return None
        (planned, index), channel = found, self._channel
        while channel.wanted <= planned.slot:
            self._let_go()
            self._fill()
            self._slot = self._waiter.next_slot(channel)
        assert self._slot is not None
        values = requests.values(self._slot, planned.offset, self._field, planned.read, planned.fit)
        return values if len(index) == 1 else values[index]

    def close(self) -> None:
        self._let_go()
        self._channel.close()

    def _find(self, read: Read) -> tuple[_Planned, tuple[Any, ...]] | None:
        planned, place = self._planned, self._coming.place
        while planned and planned[0].place < place:
            planned.popleft()
        if not planned:
            self._fill(at_least_once=True)
        if planned and planned[0].place == place and (index := part_of(planned[0].read, read)):
            return planned.popleft(), index
        return None

    def _fill(self, at_least_once: bool = False) -> None:
        channel, coming, field = self._channel, self._coming, self._field
        self._next_place = max(self._next_place, coming.place)
        while (channel.has_room or at_least_once) and self._next_place < coming.end:
            items: list[int] = []
            reads = nbytes = 0
            for place in range(self._next_place, coming.end):
                if reads and (reads == _SLOT_READS or nbytes >= channel.slot_bytes):
                    break
                self._next_place = place + 1
                index = coming.index(place)
                read = None if index is None else self._predict(index)
                if read and (fit := field.fit(read)):
                    self._planned.append(_Planned(place, read, self._next_slot, nbytes, fit))
                    items += field.items(read)
                    reads, nbytes = reads + 1, nbytes + fit.nbytes
            if reads:
                channel.push(requests.plan(reads, items, nbytes))
                self._next_slot, at_least_once = self._next_slot + 1, False

    def _let_go(self) -> None:
        slot, self._slot = self._slot, None
        if slot is not None:
            slot.close()


class Overlap:
    def __init__(
        self, knowledge: Knowledge, coming: Coming, copy_of: Callable[[Source], ByteSource | None]
    ) -> None:
        self._knowledge, self._coming, self._copy_of = knowledge, coming, copy_of
        self._pool = ThreadPoolExecutor(_THREADS, "h5prefetch-read")
        self._steps: list[Step] = []
        self._started: dict[tuple[int, Step], tuple[Read, Future[Array]]] = {}
        self._next_place = self._bytes = self._swept = 0

    def take(self, step: Step, read: Read) -> Array | None:
        """None if it was not predicted. The values are the caller's own."""
        place = self._coming.place
        if step not in self._steps:
            self._steps.append(step)
            self._next_place = 0
        if place != self._swept:
            self._swept = place
            for key in [key for key in self._started if key[0] < place]:
                self._pop(key)[1].cancel()
        self._start_more()
        if (place, step) not in self._started:
            return None
        guess, future = self._pop((place, step))
        if not (index := part_of(guess, read)) or future.exception():
            return None
        return future.result() if guess.picks == read.picks else future.result()[index].copy()

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        self._started.clear()

    def _pop(self, key: tuple[int, Step]) -> tuple[Read, Future[Array]]:
        self._bytes -= self._started[key][0].nbytes
        return self._started.pop(key)

    def _start_more(self) -> None:
        coming, rules = self._coming, self._knowledge.rules
        last = min(coming.end, coming.place + _AHEAD_SAMPLES)
        for place in range(max(self._next_place, coming.place), last):
            if len(self._started) >= _AHEAD_READS or self._bytes >= _AHEAD_BYTES:
                return
            self._next_place = place + 1
            if (index := coming.index(place)) is None:
                continue
            for step in self._steps:
                if (place, step) not in self._started and (read := rules[step].predict(index)):
                    self._started[place, step] = read, self._pool.submit(self._read, read)
                    self._bytes += read.nbytes

    def _read(self, read: Read) -> Array:
        """It takes no lock, so it stands in no writer's way, and looks afterwards for a change."""
        source = read.source
        chunks = self._knowledge.files[source.key][source.path] if source.chunks else None
        into = np.empty(shape_of(read.picks), source.dtype)
        if copy := self._copy_of(source):
            return decoding.read(read, copy._replace(slow=True), chunks, into)
        descriptor = os.open(source.file, os.O_RDONLY | os.O_NONBLOCK)
        try:
            into = decoding.read(read, ByteSource(descriptor, slow=True), chunks, into)
            if version_of(os.fstat(descriptor)) != source.version:
                raise OSError("the file has changed")
        finally:
            os.close(descriptor)
        return into
