"""Streams and events, waits for queued work that have a bound, and frees that come behind it.

The driver's own waits have no timeout and hear no signal. So they run on threads that may be left
behind, and a hung GPU costs a thread and not the loop.
"""

import contextlib
import sys
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from typing import ParamSpec, TypeVar

from h5prefetch.errors import DeviceError
from h5prefetch.gpu import driver
from h5prefetch.gpu.cuda import Gpu, on_collection

P = ParamSpec("P")
T = TypeVar("T")

_NON_BLOCKING = 1
_BLOCKING_SYNC, _DISABLE_TIMING = 1, 2
_SPIN_SECONDS = 0.0002
"""About what it takes to start a thread and to be woken by it."""


class Stream:
    """A stream that never waits for the default one. Pass its `handle` to copies and events."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.handle = int(gpu.call("cuStreamCreate", _NON_BLOCKING))
        self._destroy = on_collection(self, gpu.call, "cuStreamDestroy", self.handle)

    def synchronize(self) -> None:
        self.gpu.synchronize(self.handle)

    def close(self) -> None:
        """Work already queued still runs."""
        self._destroy()


class Event:
    """A point in a stream. It may be recorded again, and counts as done until it first is."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        # A waiting thread sleeps: by default it would spin on a core that decoders need.
        self.handle = int(gpu.call("cuEventCreate", _BLOCKING_SYNC | _DISABLE_TIMING))
        self._destroy = on_collection(self, gpu.call, "cuEventDestroy", self.handle)

    def record(self, stream: int) -> None:
        self.gpu.call("cuEventRecord", self.handle, stream)

    def record_context(self) -> bool:
        """Record it behind every stream. False before CUDA 12.5, and during a graph capture."""
        try:
            self.gpu.call("cuCtxRecordEvent", self.gpu.context, self.handle)
        except RuntimeError:  # Also how cuda-bindings says that the driver lacks a function.
            return False
        return True

    def query(self) -> bool:
        """Whether all the work before the latest record has ended."""
        return self.gpu.try_call("cuEventQuery", driver.NOT_READY, self.handle)

    def synchronize(self) -> None:
        self.gpu.call("cuEventSynchronize", self.handle)

    def close(self) -> None:
        self._destroy()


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


def as_on_this_thread(function: Callable[P, T]) -> Callable[P, T]:
    """Carry this thread's GPU and stream over to a worker of ours, which keeps them afterwards.

    A new thread starts on GPU 0 and the default stream. This imports and starts no framework.
    """
    torch, cupy, jax = map(sys.modules.get, ("torch", "cupy", "jax"))
    gpu = Gpu.of_thread() if driver.started() else None
    torch_stream = torch.cuda.current_stream() if torch and torch.cuda.is_initialized() else None
    cupy_stream = cupy.cuda.get_current_stream() if cupy and gpu else None
    jax_device = jax.config.jax_default_device if jax else None

    def run(*arguments: P.args, **options: P.kwargs) -> T:
        with contextlib.ExitStack() as stack:
            if gpu is not None:
                stack.enter_context(gpu.current())
            # Not `with`: going back to GPU 0 afterwards would make a context there.
            if torch and torch_stream is not None:
                torch.cuda.set_stream(torch_stream)
            if cupy_stream is not None:
                cupy_stream.use()
            if jax and jax_device is not None:
                stack.enter_context(jax.default_device(jax_device))
            return function(*arguments, **options)

    return run
