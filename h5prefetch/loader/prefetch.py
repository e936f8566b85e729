"""Keeps the window full of a course's coming batches, and hands them out one by one.

Orders are drawn a slot at a time, as one is used up, and in bulk only while the loop would be
waiting anyway. The window follows one course, and runs on into its sequel where the next epoch's
order is ours. A user's sampler is never started early.
"""

import contextlib
import threading
import time
from collections.abc import Callable
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

from h5prefetch.client import tracebacks
from h5prefetch.client.channel import Channel
from h5prefetch.client.delivery import Delivery, Parcel
from h5prefetch.client.endpoint import PATIENCE_SECONDS, Endpoint
from h5prefetch.errors import WaitError
from h5prefetch.loader.timing import Timing
from h5prefetch.model.arrays import Array
from h5prefetch.model.progress import ProgressBar
from h5prefetch.model.status import ClientStatus
from h5prefetch.order.course import Course
from h5prefetch.order.schedule import Schedule
from h5prefetch.order.state import Position

P = ParamSpec("P")
T = TypeVar("T")

_FIRST_DRAWING_SECONDS = 0.05
"""How long to draw before the daemon starts, so that its first decodes serve many batches."""
_DRAWING_SECONDS = 0.005
"""How long to draw before looking whether the wanted batch has come."""
_TICK_SECONDS = 0.5


class Batch(NamedTuple):
    value: Any
    samples: Array
    last: bool
    """Whether the epoch is known to end with it."""
    error: Exception | None = None
    """What this batch raises. Those after it may be sound."""


def _locked(
    method: Callable[Concatenate["Prefetcher", P], T],
) -> Callable[Concatenate["Prefetcher", P], T]:
    def locked(self: "Prefetcher", /, *args: P.args, **kwargs: P.kwargs) -> T:
        with self.lock:
            return method(self, *args, **kwargs)

    return locked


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
        self._hold, self.lookahead, self.timeout = hold, lookahead, timeout
        self._channel: Channel | None = None
        self.course: Course | None = None
        self._sequel: Course | None = None
        self._parcel: Parcel | None = None
        self._slot_batches, self._batch_bytes = 1, 1.0
        self._left_at: float | None = None
        self._held_back = 0
        self.timing = Timing()
        self.lock = threading.RLock()
        """Held in every public method, since a `Stocked` loop's thread calls `next` too."""

    @property
    def is_self_contained(self) -> bool:
        """Whether making a batch runs no code of the user's and touches no GPU stream."""
        schedule = self._schedule
        own_order = schedule.sampler is None and not schedule.binding.boxed
        return own_order and self.lookahead is None and type(self._delivery) is Delivery

    @property
    def has_batches_to_spare(self) -> bool:
        """Whether one can be taken early at no cost in decodes, as from a slot that is in hand."""
        channel = self._channel
        return channel is not None and (channel.stride > 1 or self._parcel is not None)

    @_locked
    def course_from(self, position: Position) -> Course:
        """The sequel if it starts there, so that what has been prefetched is kept."""
        schedule, sequel = self._schedule, self._sequel
        start = position.epoch, 0, schedule.ranks(), schedule.seed
        if sequel and (sequel.epoch, position.batches, sequel.ranks, sequel.seed) == start:
            position.world_size = sequel.ranks[1]
            return sequel
        return Course(schedule, position, self.timing)

    @_locked
    def begin(self, course: Course) -> None:
        """Give the window to a new loop. Raises if the files have changed."""
        try:
            self._follow(course)
            if self._channel is None:
                self._open(course)
            else:
                self._channel.verify(self.timeout)
        except BaseException:
            self.close()
            raise

    @_locked
    def next(self, course: Course, held_back: int = 0) -> Batch | None:
        """Raises StopIteration at the epoch's end.

        `held_back` batches have been taken but have not reached the loop yet. With any, this does
        not wait, and gives None if the batch is not ready.
        """
        self._held_back = held_back
        try:
            if course is not self.course:
                self._follow(course)
            parcel = self._parcel or self._next_parcel(course)
            return None if parcel is None else self._take(course, parcel)
        except BaseException as error:
            if not (isinstance(error, StopIteration | WaitError) or error is course.error):
                self.close()  # It may have come in the middle of a message.
            raise

    @_locked
    def let_go(self) -> None:
        """Free the window. The course keeps what it has drawn."""
        if self.course is not None:
            self.course.unplan()
        self.course = self._sequel = self._parcel = None
        self._slot_batches = 1
        if self._channel is not None:
            self._channel.restart()

    @_locked
    def stats(self, seconds: float) -> ClientStatus | None:
        """None if no daemon says within so many seconds."""
        return self._channel.stats(seconds) if self._channel else None

    @_locked
    def close(self) -> None:
        channel, self._channel = self._channel, None
        self.let_go()
        if channel is not None:
            channel.close()

    def _follow(self, course: Course) -> None:
        if course is not self._sequel or (self.course and self.course.draws):
            self.let_go()
            course.unplan()
        self.course, self._sequel, self._left_at = course, None, None

    def _open(self, course: Course) -> Channel:
        """Ask the daemon for a window, sized by the first draw."""
        if not (course.draws or course.drawn):
            course.draw(1)
        schedule, first = self._schedule, course.draws[0] if course.draws else None
        request = schedule.binding.open_request(
            first,
            batch_samples=max(1, first.edges[1] if first else 1),
            hold=self._hold,
            **schedule.window_options(),
            **self._delivery.options(),
        )
        self._channel = Channel(
            self._endpoint, schedule.binding, request, self._delivery, self.timeout
        )
        return self._channel

    def _take(self, course: Course, parcel: Parcel) -> Batch:
        self._parcel = parcel if parcel.position + 1 < parcel.draw.batches else None
        samples = course.take()
        # A state saved after the last batch means the next epoch, so look whether this is it.
        unknown = not (course.draws or course.drawn)
        if unknown and (self.lookahead is None or course.should_be_drawn()):
            course.draw(1)
        try:
            return Batch(parcel.next_batch(), samples, course.is_over)
        except Exception as error:
            parcel.close()
            tracebacks.let_go(error)
            if self._parcel is not None:
                self.let_go()  # A slot tells only of its first fault.
            return Batch(None, samples, course.is_over, error)

    def _next_parcel(self, course: Course) -> Parcel | None:
        channel, began = self._channel or self._open(course), time.monotonic()
        if self._left_at is not None:
            channel.busy_seconds += began - self._left_at
        if course.draws and channel.can_skip_turn:
            self._left_at = began
            return channel.take(self._held_back)
        if not channel.draws and self._left_at is None:
            self._fill(channel, course, began + _FIRST_DRAWING_SECONDS)
        else:
            # One more than were used, so that the window can grow.
            for _ in range(channel.stride + 1):
                if not self._plan(channel, course):
                    break
        if course.drawn and not course.draws:
            self._left_at = None
            raise course.error or StopIteration
        ready = channel.wait(0, self.timeout or PATIENCE_SECONDS)
        if not ready and not self._held_back:
            ready = self._wait(channel, course, began)
        self._left_at = time.monotonic()
        return channel.take(self._held_back) if ready else None

    def _wait(self, channel: Channel, course: Course, began: float) -> bool:
        with contextlib.closing(ProgressBar("h5prefetch: waiting for a batch")) as bar:
            while True:
                now = time.monotonic()
                left = max(0, began + self.timeout - now) if self.timeout else PATIENCE_SECONDS
                more = self._fill(channel, course, now + _DRAWING_SECONDS)
                drawn = time.monotonic()
                ready = channel.wait(0 if more else min(left, _TICK_SECONDS), left)
                if channel.wanted:  # The first batch's wait is start-up.
                    self.timing.daemon += time.monotonic() - drawn
                if ready:
                    channel.wait_seconds += time.monotonic() - began
                    return True
                if not left:
                    raise WaitError(
                        f"no batch came within timeout={self.timeout} seconds; raise it, or see "
                        "what the daemon is doing with `h5prefetch status`"
                    )
                bar.tick()

    def _fill(self, channel: Channel, course: Course, deadline: float) -> bool:
        """Plan until the window is full, or until the deadline. True if there is more to plan."""
        while self._plan(channel, course):
            if time.monotonic() > deadline:
                return True
        return False

    def _plan(self, channel: Channel, present: Course) -> bool:
        """Add a slot to the window. False if it has no room, or there is nothing to add."""
        course = self._unplanned(channel, present) if channel.has_room else None
        if course is None:
            return False
        if course.planned == len(course.draws):
            batches = self._batches_to_draw(channel, present)
            if not batches:
                return False
            course.draw(batches)
        if course.planned < len(course.draws):
            draw = course.draws[course.planned]
            channel.push(draw)
            course.planned += 1
            nbytes = max(draw.value_bytes, len(draw.samples), 1) / draw.batches
            # An epoch's last batch may be short, and is no guide to the next.
            self._batch_bytes = max(nbytes, self._batch_bytes) if course.all_planned else nbytes
        if course.all_planned:
            channel.ended = not self._runs_on(course)
        return True

    def _unplanned(self, channel: Channel, course: Course) -> Course | None:
        if not course.all_planned:
            return course
        if not self._runs_on(course):
            channel.ended = True
            return None
        if self._sequel is None:
            self._sequel = Course(self._schedule, Position(course.epoch + 1), self.timing)
        return None if self._sequel.all_planned else self._sequel

    def _runs_on(self, course: Course) -> bool:
        return self._schedule.sampler is None and course.error is None

    def _batches_to_draw(self, channel: Channel, course: Course) -> int:
        """Slots start with one batch and grow fourfold, so that the first comes soon."""
        batches = min(4 * self._slot_batches, int(channel.slot_bytes / self._batch_bytes))
        if course.batch_seconds:  # The loop stands still while the user's code draws a slot.
            batches = min(batches, int(_DRAWING_SECONDS / course.batch_seconds))
        single = self._delivery.one_batch_a_slot or not (channel.draws or self._left_at)
        batches = self._slot_batches = 1 if single else max(1, batches)
        if self.lookahead is None:
            return batches
        ahead = course.ahead + self._held_back + (self._sequel.ahead if self._sequel else 0)
        allowed, batches = self.lookahead + 1 - ahead, min(batches, max(1, self.lookahead // 4))
        if allowed >= batches:
            return batches
        return 0 if course.draws or course.drawn else max(1, allowed)
