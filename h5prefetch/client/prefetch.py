"""Keeps the window full of an order's coming batches, and hands them out one by one.

All of it runs inside the user's `next()`. Orders are drawn a slot at a time, as one is used up,
and in bulk only while the loop would be waiting anyway.
"""

import contextlib
import time
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from h5prefetch.arrays import Array
from h5prefetch.client.channel import Channel
from h5prefetch.client.delivery import Delivery, Parcel
from h5prefetch.client.drawers import Drawer
from h5prefetch.client.draws import Draw
from h5prefetch.client.endpoint import PATIENCE_SECONDS, Endpoint
from h5prefetch.client.progress import ProgressBar
from h5prefetch.client.schedule import Schedule
from h5prefetch.client.state import Position
from h5prefetch.errors import WaitError
from h5prefetch.status import ClientStatus

_DRAWING_SECONDS = 0.05
"""How long to draw before looking whether the wanted batch has come."""
_TICK_SECONDS = 0.5


class Batch(NamedTuple):
    values: list[Any]
    samples: Array
    last: bool


class Prefetcher:
    def __init__(
        self,
        endpoint: Endpoint,
        schedule: Schedule,
        delivery: Delivery,
        hold: int,
        lookahead: int | None,
        timeout: float,
    ) -> None:
        self._endpoint, self._schedule, self._delivery = endpoint, schedule, delivery
        self._hold, self.lookahead, self._timeout = hold, lookahead, timeout
        self._channel: Channel | None = None
        self._drawer: Drawer | None = None
        self._parcel: Parcel | None = None
        self._first: Draw | None = None
        """An epoch's first draw, until there is a channel to take it."""
        self._ends: dict[int, BaseException | None] = {}
        """For each epoch that has been drawn to its end, the error that ends it."""
        self._epoch = self._ahead = 0
        self._slot_batches, self._batch_bytes = 1, 1.0
        self._left_at: float | None = None
        self.held_back = 0
        """Batches that have been taken, but have not reached the loop yet."""

    def begin(self, position: Position) -> None:
        """Start at `position`, with what has been planned for it if that is anything."""
        channel = self._channel
        head = channel.draws[0] if channel and channel.draws and not self._parcel else None
        planned = head and (head.epoch, head.first_batch) == (position.epoch, 0)
        if planned and not position.batches and self._schedule.sampler is None:
            position.world_size = self._schedule.ranks()[1]
        else:
            self.abandon()
            self._drawer = self._schedule.drawer(position)
            self._first = self._draw(self._drawer, 1)
        self._ends.pop(position.epoch - 1, None)
        self._epoch, self._left_at = position.epoch, None
        if channel is not None:
            channel.verify(self._timeout)

    def open(self) -> None:
        """Ask the daemon for a window, sized by the first draw."""
        schedule, first = self._schedule, self._first
        if self._channel is None:
            request = schedule.binding.open_request(
                first,
                batch_samples=max(1, len(first.samples) if first else 1),
                hold=self._hold,
                **schedule.window_options(),
                **self._delivery.options(),
            )
            self._channel = Channel(self._endpoint, schedule.binding, request, self._delivery)

    def next(self, patient: bool = True) -> Batch | None:
        """Raises StopIteration at the epoch's end. Unless `patient`, None if it is not ready."""
        parcel = self._parcel or self._next_parcel(patient)
        if parcel is None:
            return None
        draw, index = parcel.draw, parcel.position
        final = index + 1 == draw.batches
        self._parcel = None if final else parcel
        self._ahead -= 1
        samples = draw.samples[draw.edges[index] : draw.edges[index + 1]]
        return Batch(parcel.next_batch(), samples, final and self._is_over(cleanly=True))

    def abandon(self) -> None:
        """Drop all that is planned."""
        self._drawer = self._parcel = self._first = None
        self._ends.clear()
        self._ahead, self._slot_batches = 0, 1
        if self._channel is not None:
            self._channel.restart()

    def stats(self, seconds: float) -> ClientStatus | None:
        """None if no daemon says within so many seconds."""
        return self._channel.stats(seconds) if self._channel else None

    def close(self) -> None:
        channel, self._channel = self._channel, None
        self.abandon()
        if channel is not None:
            channel.close()

    def _is_over(self, cleanly: bool = False) -> bool:
        assert self._channel is not None
        draws = self._channel.draws
        if self._epoch not in self._ends or (draws and draws[0].epoch == self._epoch):
            return False
        return not (cleanly and self._ends[self._epoch])

    def _next_parcel(self, patient: bool) -> Parcel | None:
        channel = self._channel
        assert channel is not None
        began = time.monotonic()
        if self._left_at is not None:
            channel.busy_seconds += began - self._left_at
        if self._first is not None:
            self._push(self._first)
            self._first = None
            self._fill(began + _DRAWING_SECONDS)
        elif self._push_next() and channel.has_room:
            self._push_next()
        if self._is_over():
            self._left_at = None
            channel.wait(0)
            raise self._ends.pop(self._epoch) or StopIteration
        if not channel.wait(0, self._timeout or PATIENCE_SECONDS):
            if not patient:
                self._left_at = time.monotonic()
                return None
            self._wait(channel, began)
            channel.wait_seconds += time.monotonic() - began
        parcel = channel.take()
        self._left_at = time.monotonic()
        return parcel

    def _wait(self, channel: Channel, began: float) -> None:
        with contextlib.closing(ProgressBar("h5prefetch: waiting for a batch")) as bar:
            while True:
                now = time.monotonic()
                left = began + self._timeout - now if self._timeout else PATIENCE_SECONDS
                if left <= 0:
                    raise WaitError(
                        f"no batch came within timeout={self._timeout} seconds; raise it, or see "
                        "what the daemon is doing with `h5prefetch status`"
                    )
                more = self._fill(now + _DRAWING_SECONDS / 10)
                if channel.wait(0 if more else min(left, _TICK_SECONDS), left):
                    return
                bar.tick()

    def _fill(self, deadline: float) -> bool:
        """Plan until the window is full, or until the deadline. True if there is more to plan."""
        while self._push_next():
            if time.monotonic() > deadline:
                return True
        return False

    def _push_next(self) -> bool:
        channel, drawer = self._channel, self._drawer
        assert channel is not None
        if drawer is None or not channel.has_room:
            return False
        if drawer.done:
            # Our own order runs on into the next epoch. A user's sampler is never started early.
            if channel.ended or drawer.epoch > self._epoch:
                return False
            drawer = self._drawer = self._schedule.drawer(Position(drawer.epoch + 1))
        batches = min(2 * self._slot_batches, int(channel.slot_bytes / self._batch_bytes))
        batches = self._slot_batches = 1 if self._delivery.one_batch_a_slot else max(1, batches)
        if self.lookahead is not None:
            allowed = self.lookahead + 1 - self._ahead - self.held_back
            batches = min(batches, max(1, self.lookahead // 4))
            if allowed < batches and channel.draws:
                return False
        self._push(self._draw(drawer, batches))
        return True

    def _draw(self, drawer: Drawer, batches: int) -> Draw:
        schedule, draw = self._schedule, drawer.draw(batches)
        if schedule.indices is not None:
            draw.samples = schedule.indices[draw.samples]
        if schedule.binding.common_rows < 1 << 31:
            draw.samples = draw.samples.astype(np.int32)  # A long window holds millions.
        schedule.binding.prepare(draw, partial(schedule.rng, draw.epoch))
        drawer.done |= draw.error is not None
        return draw

    def _push(self, draw: Draw) -> None:
        channel = self._channel
        assert channel is not None
        if draw.batches:
            channel.push(draw)
            self._ahead += draw.batches
            self._batch_bytes = max(draw.value_bytes, len(draw.samples), 1) / draw.batches
        if draw.last or draw.error:
            self._ends[draw.epoch] = draw.error
            channel.ended = self._schedule.sampler is not None or draw.error is not None
