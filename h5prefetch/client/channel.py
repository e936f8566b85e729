"""The client's end of a window: plans go out and ready slots come back, in order.

    with Channel(endpoint, request, plan) as channel:
        while channel.fill(items):
            item, slot = channel.next()

An item is whatever its owner needs in order to plan a slot, and to read it. The channel can make
every plan again until its slot has been taken. So when the daemon drops slots to make room, or dies
and is replaced, the same plans are sent again and the loop loses nothing.
"""

import contextlib
import functools
import mmap
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, Generic, NamedTuple, Self, TypeVar

from msgspec.structs import replace

from h5prefetch.client.delivery import Delivery, ReadySlot
from h5prefetch.client.endpoint import PATIENCE_SECONDS, Endpoint
from h5prefetch.client.leases import Leases
from h5prefetch.client.waits import BatchWait
from h5prefetch.errors import AccessError, WaitError
from h5prefetch.model.status import ClientStatus, OwnCode
from h5prefetch.storage.remote.credentials import renewed
from h5prefetch.system.memory import PatchedSegment, shared_segment_type
from h5prefetch.user import progress
from h5prefetch.wire import protocol
from h5prefetch.wire.connection import AbsentError, Connection

T = TypeVar("T")

_MESSAGE_BYTES = 8 << 20
_MESSAGE_PLANS = 4096
_MOST_LOSSES = 3
_LEAST_SECONDS = 0.001


class Plan(NamedTuple):
    """What one slot is to hold."""

    samples: int
    batches: int
    fields: list[protocol.Items]
    nbytes: int
    """Of the values."""


class _Planned(NamedTuple, Generic[T]):
    item: T
    """Kept in place of its plan, which is larger."""
    nbytes: int
    """What it counts for against the daemon's grant."""


class Channel(Generic[T]):
    """`plan` must always give the same plan for an item."""

    def __init__(
        self,
        endpoint: Endpoint,
        request: protocol.Open,
        plan: Callable[[T], Plan],
        delivery: Delivery | None = None,
        timeout: float = 0,
    ) -> None:
        self._endpoint, self._request, self._plan = endpoint, request, plan
        self._delivery, self._timeout = delivery or Delivery("numpy"), timeout
        self._delivery.timeout = timeout
        self._planned: deque[_Planned[T]] = deque()
        """The slots that have not been taken. The first is slot `wanted`."""
        self.wanted = self.slot_bytes = self._planned_bytes = self._ahead_bytes = 0
        self.ended = False
        """Whether no more plans are coming."""
        self._busy_seconds = self._wait_seconds = 0.0
        """Not yet reported."""
        self.held_by: OwnCode | None = None
        self.left_at: float | None = None
        """Since when the loop has been busy with a slot. None between loops."""
        self._sent = self._sent_bytes = 0
        """How many of `_planned` the daemon has, and their size."""
        self._plans: dict[int, Plan] = {}
        """New ones, until they are sent."""
        self._ready: dict[int, tuple[protocol.Ready, Any]] = {}
        """Each with what `Leases.accept` made of it."""
        self._unwanted: list[int] = []
        self._told: tuple[int, int | None] | None = None
        self._connection: Connection | None = None
        self._leases: Leases | None = None
        self._lost_at: list[float] = []
        self._renewed = False
        """Whether the request has keys that no slot has yet come of."""
        self._connect(timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def first(self) -> T | None:
        """The item whose slot comes next."""
        return self._planned[0].item if self._planned else None

    @property
    def has_room(self) -> bool:
        return not self._planned or self._planned_bytes < self._ahead_bytes

    def push(self, item: T) -> int:
        """Add a slot, and give the size of its values."""
        plan = self._plans[self.wanted + len(self._planned)] = self._plan(item)
        self._planned.append(_Planned(item, max(mmap.PAGESIZE, plan.nbytes)))
        self._planned_bytes += self._planned[-1].nbytes
        return plan.nbytes

    def fill(self, items: Iterator[T], last: bool = False) -> bool:
        """Push items while there is room, and say whether any slot is to come.

        With `last`, no others will follow these.
        """
        while self.has_room:
            if (item := next(items, None)) is None:
                self.ended = last
                break
            self.push(item)
        return bool(self._planned)

    def poll(self) -> tuple[T, ReadySlot] | None:
        """The first item and its slot, if that is ready."""
        self._count_busy()
        return self._take() if self._await(0, self._timeout or PATIENCE_SECONDS) else None

    def next(
        self,
        wait: BatchWait | None = None,
        meanwhile: Callable[[], bool] | None = None,
        impatient: bool = False,
    ) -> tuple[T, ReadySlot]:
        """Wait for the first item's slot. `wait` shows the user what for.

        `meanwhile` does a little other work, and says whether it has more. An `impatient` caller
        gets an error if the daemon stops answering.
        """
        assert self._planned
        began = answered = self._count_busy()
        while True:
            now = time.monotonic()
            left = max(0, began + self._timeout - now) if self._timeout else PATIENCE_SECONDS
            if wait is not None and left:
                wait.ask(self.stats, left)
            has_work = meanwhile is not None and meanwhile()
            if self._await(0 if has_work else min(left, progress.TICK_SECONDS), left):
                self._wait_seconds += time.monotonic() - began if self._request.planned else 0
                return self._take()
            if not left:
                raise WaitError(
                    f"no batch came within timeout={self._timeout} seconds; raise it, or see "
                    "what the daemon is doing with `h5prefetch status`"
                )
            if impatient and now > answered + PATIENCE_SECONDS:
                if self.stats(PATIENCE_SECONDS) is None:
                    raise WaitError("the daemon does not answer; see that it is not stopped")
                answered = time.monotonic()

    def restart(self) -> None:
        """Give up all that is planned, which frees the window."""
        self.wanted += len(self._planned)
        self._unwanted += self._ready
        self._planned.clear()
        self._plans.clear()
        self._ready.clear()
        self._planned_bytes = self._sent = self._sent_bytes = 0
        self.ended = False
        if self._connection is not None:
            self._connection.send(protocol.Restart(self.wanted))
            self._flush()

    def release(self) -> None:
        """Hand back what has been let go, without asking for more."""
        if self._connection is not None and self._leases is not None:
            released = self._leases.released()
            step = protocol.Step(max(0, self.wanted - 1), released, held_by=self.held_by)
            self._connection.send(step)

    def verify(self, seconds: float) -> None:
        """Raise if the files have changed. A new connection checks that by itself."""
        if self._connection is not None:
            with self._recovering():
                self._connection.request(
                    protocol.Verify(), protocol.Done, self._handle, seconds or None
                )
        if self._connection is None:  # A new epoch may begin with new values.
            self._request = replace(self._request, resumes=b"")

    def borrow_segments(self, known: dict[int, int]) -> tuple[protocol.DiskRows, dict[int, int]]:
        """What the disk cache has, and a descriptor for each new segment, which is the caller's."""
        if (connection := self._connection) is not None:
            with contextlib.suppress(AbsentError):
                rows = connection.request(
                    protocol.BorrowDisk(known), protocol.DiskRows, self._handle, PATIENCE_SECONDS
                )
                new = (number for number in rows.segments if number not in known)
                return rows, {number: connection.receive_descriptor() for number in new}
        return protocol.DiskRows(), {}

    def stats(self, seconds: float) -> ClientStatus | None:
        if self._connection is not None:
            request = protocol.GetStats(self._busy_seconds, self._wait_seconds)
            self._busy_seconds = self._wait_seconds = 0.0
            with contextlib.suppress(AbsentError, WaitError):
                return self._connection.request(
                    request, protocol.Stats, self._handle, seconds
                ).status
        return None

    def close(self) -> None:
        connection, self._connection = self._connection, None
        leases, self._leases = self._leases, None
        self._ready.clear()
        if connection is not None:
            connection.close()
        if leases is not None:
            self._delivery.close()
            leases.close()

    def _count_busy(self) -> float:
        now = time.monotonic()
        if self.left_at is not None and self._request.planned:
            self._busy_seconds += now - self.left_at
            self.left_at = now
        return now

    def _take(self) -> tuple[T, ReadySlot]:
        assert self._leases is not None
        ready, planned = self._ready.pop(self.wanted), self._planned.popleft()
        self.wanted += 1
        self._planned_bytes -= planned.nbytes
        self._sent -= 1
        self._sent_bytes -= planned.nbytes
        self._lost_at.clear()
        self._renewed, self.left_at = False, time.monotonic()
        return planned.item, ReadySlot(self._delivery, self._leases, *ready, self._request.hold)

    def _await(self, seconds: float, left: float) -> bool:
        """Tell the daemon what is new, then wait for the wanted slot or for other news.

        `left` is what remains of the timeout, if there is one, for finding a daemon again.
        """
        if self._connection is None:
            self._connect(min(self._timeout, max(left, _LEAST_SECONDS)))
        with self._recovering():
            if not self._receive(seconds):
                return False
            kinds = [failure.kind for _, _, failure in self._ready[self.wanted][0].failures]
            return not (AccessError.__name__ in kinds and self._renew())
        return False

    def _receive(self, seconds: float) -> bool:
        connection, leases = self._connection, self._leases
        assert connection is not None
        assert leases is not None
        self._flush()
        while self.wanted not in self._ready:
            if leases.pending and seconds:
                # The daemon may need a slot that the GPU is still reading.
                self._unwanted += leases.released(wait=True)
                if leases.pending and not self._unwanted:
                    seconds = 0  # The wait for the GPU has used up the time.
            if self._unwanted:
                self._flush()
            if (message := connection.receive(seconds)) is None:
                return False
            self._handle(message)
            if not isinstance(message, protocol.Ready):
                break
        return self.wanted in self._ready

    def _flush(self) -> None:
        assert self._connection is not None
        assert self._leases is not None
        released = self._leases.released() + self._unwanted
        while True:
            slots = self._next_plans()
            complete = self.ended and self._sent == len(self._planned)
            state = self.wanted, self.wanted + self._sent if complete else None
            if not (released or slots or state != self._told):
                return
            step = protocol.Step(
                self.wanted, released, slots, state[1], self._busy_seconds, self._wait_seconds
            )
            step.held_by = self.held_by
            self._connection.send(step)
            released, self._unwanted, self._told = [], [], state
            self._busy_seconds = self._wait_seconds = 0.0

    def _next_plans(self) -> list[protocol.SlotPlan]:
        plans: list[protocol.SlotPlan] = []
        nbytes = 0
        while (
            self._sent < len(self._planned)
            and nbytes < _MESSAGE_BYTES
            and len(plans) < _MESSAGE_PLANS
        ):
            if self._sent and self._sent_bytes >= self._ahead_bytes:
                break
            number, planned = self.wanted + self._sent, self._planned[self._sent]
            plan = self._plans.pop(number, None) or self._plan(planned.item)
            plans.append(protocol.SlotPlan(number, plan.samples, plan.batches, plan.fields))
            nbytes += sum(len(items.data) for items in plan.fields)
            self._sent += 1
            self._sent_bytes += planned.nbytes
        return plans

    def _handle(self, message: protocol.Reply) -> None:
        match message:
            case protocol.Ready(number):
                assert self._connection is not None
                assert self._leases is not None
                accepted = self._leases.accept(message, self._connection)
                if number >= self.wanted:
                    self._ready[number] = message, accepted
                else:
                    self._unwanted.append(number)
            case protocol.Extent(offset, size):
                self._adopt(offset, size)
            case protocol.Grant(ahead_bytes, slot_bytes):
                self._ahead_bytes, self.slot_bytes = ahead_bytes, slot_bytes
            case protocol.Rewind(number):
                self._rewind(number)
            case protocol.Failed(failure):
                raise failure.error()

    def _adopt(self, offset: int, size: int) -> None:
        assert self._connection is not None
        assert self._leases is not None
        assert isinstance(self._leases.segment, PatchedSegment)
        try:
            with self._connection.descriptor() as fd:
                self._leases.segment.adopt(offset, size, fd)
        except BaseException:
            self._lose()  # Or the slot that follows would be read from the wrong pages.
            raise

    def _rewind(self, number: int) -> None:
        """The plans from slot `number` on have to be sent again, as room allows."""
        while self._sent > max(0, number - self.wanted):
            self._sent -= 1
            self._sent_bytes -= self._planned[self._sent].nbytes

    def _connect(self, timeout: float) -> None:
        while self._connection is None:
            connection = self._connection = self._endpoint.connect(timeout)
            try:
                with self._recovering():
                    self._open(connection, timeout)
            except BaseException:
                self.close()
                raise

    def _open(self, connection: Connection, timeout: float) -> None:
        opened = connection.request(self._request, protocol.Opened, self._handle, timeout or None)
        self._request = replace(self._request, resumes=opened.edition)
        with connection.descriptor() as fd:
            self._leases = self._delivery.leases(shared_segment_type().attach(fd, opened.size))
        connection.send(protocol.Restart(self.wanted))

    @contextlib.contextmanager
    def _recovering(self) -> Iterator[None]:
        """Ends the block early, with no connection, if a new one may do better."""
        try:
            yield
        except AbsentError:
            self._lose()
        except AccessError:
            if not self._renew():
                raise

    def _renew(self) -> bool:
        """A store's keys may have expired. With new ones, go on as after a daemon's death."""
        if self._renewed or (request := _with_new_keys(self._request)) == self._request:
            return False
        self._request, self._renewed = request, True
        self._lose()
        return True

    def _lose(self) -> None:
        self.close()
        self._rewind(0)
        self._unwanted, self._told = [], None
        self._lost_at.append(time.monotonic())
        dying = self._lost_at[-1] - self._lost_at[0] > PATIENCE_SECONDS
        if dying and len(self._lost_at) >= _MOST_LOSSES:
            raise self._endpoint.gone()


def _with_new_keys(request: protocol.Open) -> protocol.Open:
    new = functools.cache(lambda storage: storage and renewed(storage))
    fields = [replace(each, storage=new(each.storage)) for each in request.fields]
    attributes = [
        replace(each, lookup=replace(each.lookup, storage=new(each.lookup.storage)))
        for each in request.attributes
    ]
    return replace(request, fields=fields, attributes=attributes)
