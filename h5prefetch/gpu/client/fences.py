"""Leases whose slots go back to the daemon only when the GPU has finished with them.

A view that has been dropped may still have copies or kernels queued. So an event is recorded
behind them, and the slot waits for that. Only the loop's thread knows the user's current stream:
events are recorded when it takes a slot or is about to block, and never from a finalizer.
"""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from h5prefetch.client.leases import Leases
from h5prefetch.gpu.arrays import current_stream
from h5prefetch.gpu.cuda import Event, Gpu
from h5prefetch.model.memory import HostSegment
from h5prefetch.wire import protocol


class _Fence(NamedTuple):
    events: list[Event]
    numbers: list[int]


class FencedLeases(Leases):
    def __init__(self, segment: HostSegment, framework: str, gpus: Callable[[], list[Gpu]]) -> None:
        """`gpus` gives those on which the user may have queued work."""
        super().__init__(segment)
        self._framework, self._gpus = framework, gpus
        self._fences: deque[_Fence] = deque()
        self._spare_events: dict[Gpu, list[Event]] = {}
        self._borrowed: set[int] = set()
        """Slots that are not lent. The daemon announces no other until they are back."""
        self._has_waited = False

    def hold(self, ready: protocol.Ready, owner: object) -> None:
        self._record()
        self._has_waited = False
        if not ready.lent:
            self._borrowed.add(ready.number)
        super().hold(ready, owner)

    def released(self, wait: bool = False) -> list[int]:
        if wait:
            self._record()
            self._wait()
        numbers = []
        while self._fences and all(event.query() for event in self._fences[0].events):
            fence = self._fences.popleft()
            numbers += fence.numbers
            for event in fence.events:
                self._spare_events[event.gpu].append(event)
        self._borrowed.difference_update(numbers)
        return numbers

    @property
    def pending(self) -> bool:
        return bool(self._ended or self._fences)

    def _record(self) -> None:
        if numbers := self._pop_ended():
            self._fences.append(_Fence(list(map(self._event, self._gpus())), numbers))

    def _event(self, gpu: Gpu) -> Event:
        spares = self._spare_events.setdefault(gpu, [])
        event = spares.pop() if spares else Event(gpu)
        event.record(current_stream(self._framework, gpu))
        return event

    def _wait(self) -> None:
        # One slot is nearly always enough, and waiting for the newest would leave the GPU idle.
        fences = list(self._fences)
        for fence in fences if self._has_waited or self._borrowed else fences[:1]:
            for event in fence.events:
                event.synchronize()
        self._has_waited = True
