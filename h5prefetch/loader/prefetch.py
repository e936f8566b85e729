"""Keeps the window full of an epoch's coming batches, and hands them out one by one.

The order is asked for a slot's worth as one is used up, and in bulk only while the loop would be
waiting anyway. The window follows one epoch's queue, and runs on into the next epoch where that
order is ours. A user's sampler is never started early.
"""

import time
from typing import Any, NamedTuple

from h5prefetch.client.channel import Channel
from h5prefetch.client.delivery import Delivery
from h5prefetch.client.endpoint import Endpoint
from h5prefetch.client.leases import clear_frames
from h5prefetch.client.waits import BatchWait, Timing
from h5prefetch.dataset.binding import Binding, SlotBatches
from h5prefetch.dataset.groups import BatchGroup
from h5prefetch.errors import WaitError
from h5prefetch.loader.lookahead import EpochQueue
from h5prefetch.model.arrays import Array
from h5prefetch.model.status import ClientStatus
from h5prefetch.order.cursor import Cursor
from h5prefetch.order.state import Position

_FIRST_PLANNING_SECONDS = 0.05
"""How long to plan before the daemon starts, so that its first decodes serve many batches."""
_PLANNING_SECONDS = 0.005
"""How long to plan before looking whether the wanted batch has come."""
_PLANS_PER_SLOT = 2
"""One more than was used, so that the window can grow."""


class Batch(NamedTuple):
    value: Any
    samples: Array
    last: bool
    """Whether the epoch is known to end with it."""
    error: Exception | None = None
    """What this batch raises. Those after it may be sound."""


class Prefetcher:
    """For one thread at a time."""

    def __init__(
        self,
        endpoint: Endpoint,
        cursor: Cursor[Binding],
        delivery: Delivery,
        hold: int,
        lookahead: int | None,
        timeout: float,
    ) -> None:
        self._endpoint, self._delivery = endpoint, delivery
        self._cursor, self._ordering = cursor, cursor.ordering
        self._hold, self.lookahead, self.timeout = hold, lookahead, timeout
        self._channel: Channel[BatchGroup] | None = None
        self.queue: EpochQueue | None = None
        """The one that has the window."""
        self._next_epoch: EpochQueue | None = None
        self._slot: SlotBatches | None = None
        """The one in hand, while it has batches left."""
        self._slot_batches, self._batch_bytes = 1, 1.0
        self._in_transform = 0
        self.timing = Timing()

    def queue_from(self, position: Position) -> EpochQueue:
        """The next epoch's if it starts there, so that what has been prefetched is kept."""
        queue = self._next_epoch
        start = position.order_number, 0, self._ordering.ranks(), self._ordering.seed
        if queue and (queue.start.order_number, position.batches, queue.ranks, queue.seed) == start:
            position.world_size = queue.start.world_size
            return queue
        return EpochQueue(self._cursor, position, self.timing)

    def begin(self, queue: EpochQueue) -> None:
        """Give the window to a new loop. Raises if the files have changed."""
        try:
            self._follow(queue)
            if self._channel is None:
                self._open(queue)
            else:
                self._channel.verify(self.timeout)
        except BaseException:
            self.close()
            raise

    def next(self, queue: EpochQueue, in_transform: int = 0) -> Batch | None:
        """Raises StopIteration at the epoch's end.

        While batches are `in_transform`, this does not wait, and gives None if none is ready.
        """
        self._in_transform = in_transform
        try:
            if queue is not self.queue:
                self._follow(queue)
            slot = self._slot or self._next_slot(queue)
            return None if slot is None else self._take(queue, slot)
        except BaseException as error:
            if not (isinstance(error, StopIteration | WaitError) or error is queue.error):
                self.close()  # It may have come in the middle of a message.
            raise

    def let_go(self) -> None:
        """Free the window. The queue keeps its batches."""
        if self.queue is not None:
            self.queue.unplan()
        self.queue = self._next_epoch = self._slot = None
        self._slot_batches = 1
        if self._channel is not None:
            self._channel.restart()

    def stats(self, seconds: float) -> ClientStatus | None:
        """None if no daemon says within so many seconds."""
        return self._channel.stats(seconds) if self._channel else None

    def close(self) -> None:
        channel, self._channel = self._channel, None
        self.let_go()
        if channel is not None:
            channel.close()

    def _follow(self, queue: EpochQueue) -> None:
        if queue is not self._next_epoch or (self.queue and self.queue.groups):
            self.let_go()
            queue.unplan()
        self.queue, self._next_epoch = queue, None
        if self._channel is not None:
            self._channel.left_at = None

    def _open(self, queue: EpochQueue) -> Channel[BatchGroup]:
        """Ask the daemon for a window, sized by the first batch."""
        if queue.needs_more:
            queue.extend(1)
        first = queue.groups[0] if queue.groups else None
        request = self._ordering.data.open_request(
            first,
            batch_samples=max(1, first.edges[1] if first else 1),
            hold=self._hold,
            **self._ordering.window_options(),
            **self._delivery.options(),
        )
        plan = self._ordering.data.plan
        self._channel = Channel(self._endpoint, request, plan, self._delivery, self.timeout)
        return self._channel

    def _take(self, queue: EpochQueue, slot: SlotBatches) -> Batch:
        self._slot = slot if slot.left > 1 else None
        value = error = None
        try:
            value = slot.next()
        except Exception as raised:
            slot.close()
            if isinstance(raised, WaitError):  # For a GPU. The queue still has the batch.
                self.let_go()
                raise
            clear_frames(error := raised)
        samples = queue.take()
        if error is not None and self._slot is not None:
            self.let_go()  # A slot tells only of its first fault.
        # A state saved after the last batch means the next epoch, so look whether this is it.
        if queue.needs_more and (self.lookahead is None or queue.should_be_complete()):
            queue.extend(1)
        return Batch(value, samples, queue.is_over, error)

    def _next_slot(self, queue: EpochQueue) -> SlotBatches | None:
        channel = self._channel or self._open(queue)
        if channel.left_at is not None:
            channel.held_by = self.timing.culprit()
        if _is_starting(channel):
            self._fill(channel, queue, _FIRST_PLANNING_SECONDS)
        else:
            for _ in range(_PLANS_PER_SLOT):
                if not self._plan(channel, queue):
                    break
        if queue.is_complete and not queue.groups:
            channel.left_at = None
            raise queue.error or StopIteration
        taken = channel.poll()
        if taken is None and not self._in_transform:
            # The first batch's wait is start-up.
            with BatchWait() as wait, self.timing.waiting(counts=channel.wanted > 0):
                taken = channel.next(wait, lambda: self._fill(channel, queue, _PLANNING_SECONDS))
        return taken and SlotBatches(self._ordering.data, *taken)

    def _fill(self, channel: Channel[BatchGroup], queue: EpochQueue, seconds: float) -> bool:
        """Plan until the window is full, or the time is up. True if there is more to plan."""
        deadline = time.monotonic() + seconds
        while self._plan(channel, queue):
            if time.monotonic() > deadline:
                return True
        return False

    def _plan(self, channel: Channel[BatchGroup], present: EpochQueue) -> bool:
        """Add a slot to the window. False if it has no room, or there is nothing to add."""
        queue = self._unplanned(channel, present) if channel.has_room else None
        if queue is None:
            return False
        if queue.planned == len(queue.groups):
            batches = self._batches_to_add(channel, present)
            if not batches:
                return False
            queue.extend(batches)
        if queue.planned < len(queue.groups):
            group = queue.groups[queue.planned]
            slot_bytes = channel.push(group)
            queue.planned += 1
            nbytes = max(slot_bytes, len(group.samples), 1) / group.batches
            # An epoch's last batch may be short, and is no guide to the next.
            self._batch_bytes = max(nbytes, self._batch_bytes) if queue.all_planned else nbytes
        if queue.all_planned:
            channel.ended = not self._runs_on(queue)
        return True

    def _unplanned(self, channel: Channel[BatchGroup], queue: EpochQueue) -> EpochQueue | None:
        if not queue.all_planned:
            return queue
        if not self._runs_on(queue):
            channel.ended = True
            return None
        if self._next_epoch is None:
            start = self._cursor.likely_after(queue.start)
            self._next_epoch = EpochQueue(self._cursor, start, self.timing)
        return None if self._next_epoch.all_planned else self._next_epoch

    def _runs_on(self, queue: EpochQueue) -> bool:
        return self._ordering.sampler is None and queue.error is None

    def _batches_to_add(self, channel: Channel[BatchGroup], queue: EpochQueue) -> int:
        """Slots start with one batch and grow fourfold, so that the first comes soon."""
        batches = min(4 * self._slot_batches, int(channel.slot_bytes / self._batch_bytes))
        if queue.batch_seconds:  # The loop stands still while the user's code fills a slot.
            batches = min(batches, int(_PLANNING_SECONDS / queue.batch_seconds))
        single = self._delivery.one_batch_a_slot or _is_starting(channel)
        batches = self._slot_batches = 1 if single else max(1, batches)
        if self.lookahead is None:
            return batches
        ahead = queue.batches + self._in_transform
        ahead += self._next_epoch.batches if self._next_epoch else 0
        allowed, batches = self.lookahead + 1 - ahead, min(batches, max(1, self.lookahead // 4))
        if allowed >= batches:
            return batches
        return max(1, allowed) if queue.needs_more else 0


def _is_starting(channel: Channel[BatchGroup]) -> bool:
    return channel.first is None and channel.left_at is None
