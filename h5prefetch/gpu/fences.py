"""Waits for queued GPU work that have a bound, and frees that come behind it.

The driver's own waits have no timeout and hear no signal. So they run on threads that may be left
behind, and a hung GPU costs a thread and not the loop.
"""

import contextlib
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait

from h5prefetch.errors import DeviceError
from h5prefetch.gpu import driver
from h5prefetch.gpu.cuda import Event, Gpu

_SPIN_SECONDS = 0.0002
"""About what it takes to start a thread and to be woken by it."""


class Fence:
    """A point behind the work that this process has queued so far, on any stream of `gpus`."""

    def __init__(self, gpus: Iterable[Gpu], stream: Callable[[Gpu], int] | None = None) -> None:
        """With `stream`, it is behind only that one of each GPU."""
        self._events: list[Event] = []
        self._waits: list[Future[None]] = []
        for gpu in gpus:
            event = Event(gpu)
            if stream is not None:
                event.record(stream(gpu))
            elif not event.record_context():
                self._waits.append(driver.in_background(gpu.synchronize))
                continue
            self._events.append(event)

    def passed(self) -> bool:
        self._events = [event for event in self._events if not event.query()]
        while self._waits and self._waits[-1].done():
            self._waits.pop().result()
        return not (self._events or self._waits)

    def wait(self, seconds: float | None) -> bool:
        """False if it has not been passed within so many seconds."""
        deadline = time.perf_counter() + _SPIN_SECONDS
        while not self.passed():
            if time.perf_counter() > deadline:
                self._waits += [driver.in_background(each.synchronize) for each in self._events]
                self._events = []
                wait(self._waits, seconds)
                return self.passed()
        return True


def free_when_unused(free: Callable[[], object], patience: float = 0.05) -> None:
    """Call `free` behind all queued work: here, or on another thread if the GPUs are slow."""

    def finish() -> None:
        # Freeing fails only in a ruined context, where no work is left and nothing to free.
        with contextlib.suppress(DeviceError):
            fence.wait(None)
        with contextlib.suppress(DeviceError):
            free()

    fence = Fence(())
    with contextlib.suppress(DeviceError):
        if not (fence := Fence(Gpu.in_use())).wait(patience):
            driver.in_background(finish)
            return
    finish()
