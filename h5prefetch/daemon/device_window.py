"""Served windows whose slots the client page-locks, or that go on to a GPU from the host."""

import asyncio
import contextlib
import logging
import os
import struct
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

from h5prefetch.daemon.engine import Engine, Notice
from h5prefetch.daemon.listener import Peer
from h5prefetch.daemon.served_window import ServedWindow
from h5prefetch.errors import Failure
from h5prefetch.gpu import driver
from h5prefetch.gpu.daemon.memory import GpuMemory
from h5prefetch.gpu.daemon.uploads import DirectReads, RoutedSlot, Upload, Uploader
from h5prefetch.planner import events
from h5prefetch.planner.demand import Demand
from h5prefetch.planner.window import Lane, Slot
from h5prefetch.user.outputs import is_numeric
from h5prefetch.wire import protocol

log = logging.getLogger(__name__)

PATIENCE_SECONDS = 2.0
"""How long a slot waits for room on the GPU that is about to be given back."""


class PinnedWindow(ServedWindow):
    """Pages that a client has locked outlive their freeing, so it hears of that at once."""

    def __init__(
        self, engine: Engine, request: protocol.Open, lanes: list[Lane], peer: Peer
    ) -> None:
        super().__init__(engine, request, lanes, peer)
        self._locked: set[int] = set()
        """The offsets of the extents that the client may have locked."""
        self._pipe: list[int] = []
        """Both ends until the first slot, then ours, and none once the client is cut off."""

    def open(self) -> None:
        self._pipe = list(os.pipe2(os.O_CLOEXEC | os.O_NONBLOCK))
        try:
            super().open()
        except BaseException:
            self._close_pipe()
            raise

    def close(self) -> None:
        self._close_pipe()
        super().close()

    def notice(self, command: Notice) -> None:
        super().notice(command)
        if isinstance(command, events.Free) and command.offset in self._locked:
            self._locked.remove(command.offset)
            try:
                os.write(self._pipe[-1], struct.pack("=q", command.offset))
            except OSError:  # A client that missed one would copy from the old pages.
                self._close_pipe()
                self._peer.hang_up()

    def _announce(self, slot: Slot) -> None:
        if len(self._pipe) == 2:
            self._peer.send_descriptor(self._pipe[0])
            os.close(self._pipe.pop(0))
        if self._pipe:
            self._locked.add(slot.offset)
            super()._announce(slot)

    def _close_pipe(self) -> None:
        self._locked.clear()
        while self._pipe:
            os.close(self._pipe.pop())


class DeviceWindow(ServedWindow):
    """Every CUDA call runs on its one thread, in the order asked."""

    def __init__(
        self,
        engine: Engine,
        request: protocol.Open,
        lanes: list[Lane],
        peer: Peer,
        closing: set[asyncio.Future[None]],
    ) -> None:
        """It is among the `closing` from its end until it has given its GPU memory back."""
        super().__init__(engine, request, lanes, peer)
        self._loop = asyncio.get_running_loop()
        self._thread = ThreadPoolExecutor(1, "h5prefetch-upload")
        self._started: Future[Uploader]
        self._stopped, self._closing = False, closing
        self._first = self._delivered = 0
        """The client wants no slot before the first, and has been sent all before the second."""
        self._patience: asyncio.TimerHandle | None = None
        self._keeps_host = any(not is_numeric(lane.table.dtype) for lane in lanes)

    async def start(self, gpu_memory: GpuMemory, direct: DirectReads | None) -> None:
        """Take the ring and the cached tables, or raise with nothing taken."""
        self.device = f"cuda:{gpu_memory.gpu.index}"
        user = self._peer.credentials.uid
        done, stuck = partial(self._on_loop, self._uploaded), partial(self._on_loop, self._wait)
        self._started = self._thread.submit(
            Uploader, gpu_memory, direct, self.window, user, done, stuck
        )
        try:
            started = asyncio.wrap_future(self._started)
            self._uploader = await asyncio.wait_for(started, driver.START_SECONDS)
        except BaseException as error:
            self._stop()
            self.segment.close()
            if isinstance(error, TimeoutError):
                raise driver.never_started() from None
            raise

    def open(self) -> None:
        try:
            super().open()
        except BaseException:
            self._stop()
            raise

    def close(self) -> None:
        self._stop()
        super().close()

    @property
    def waiting(self) -> bool:
        return super().waiting or self._delivered <= self.window.wanted < self.window.next_announced

    def step(self, step: protocol.Step, slots: list[Slot]) -> None:
        step.released = [number for number in step.released if number < self._delivered]
        if step.released:
            self._on_thread(self._uploader.release, step.released)
        super().step(step, slots)

    def restart(self, number: int) -> None:
        if number >= self.window.next_announced:
            self._first = number
            self._on_thread(self._uploader.drop_before, number)
        super().restart(number)

    def notice(self, command: Notice) -> None:
        if isinstance(command, events.Free):
            self._on_thread(self._uploader.unpin, command.offset)
        super().notice(command)

    def _slot(self, plan: protocol.SlotPlan, demands: list[Demand]) -> Slot:
        slot = RoutedSlot(plan.number, demands, plan.samples, plan.batches)
        for index, demand in enumerate(demands):
            if route := self._uploader.route(index, demand):
                slot.routes[index] = route
                slot.plan_bytes += route.rows.nbytes + route.real.nbytes + route.skip.nbytes
        return slot

    def _announce(self, slot: Slot) -> None:
        self._on_thread(self._uploader.add, slot)

    def _uploaded(self, upload: Upload) -> None:
        if upload.descriptor is not None:
            if not self._stopped:
                self._peer.send_descriptor(upload.descriptor)
            os.close(upload.descriptor)
        if self._stopped:
            return
        slot, window = upload.slot, self.window
        self._count(upload)
        for failure in upload.failures:
            slot.fail(*failure)
        ready = self._ready(slot)
        ready.device, ready.retired = upload.place, upload.retired
        self._delivered = slot.number + 1
        # A slot that was dropped before it took a place is no concern of the client's.
        dropped = slot.number < self._first and upload.place is None and not upload.failures
        if not self._keeps_host:
            ready.offset, ready.size, ready.lent = 0, 0, True
        if not dropped:
            self._send(ready)
        if dropped or not self._keeps_host:
            self._engine.handle(events.Advanced(window, window.wanted, [slot.number]))
            self._watch_for_idleness()

    def _count(self, upload: Upload) -> None:
        self.tally.add(upload.tally)
        self._engine.tally.add(upload.tally)
        self.window.rows += upload.hits
        self.window.hits += upload.hits

    def _wait(self, number: int) -> None:
        """The user may hold those slots for ever, and then an error is better than a hang."""
        if self._patience:
            self._patience.cancel()
        if not self._stopped:
            asked = self.window.wanted >= number
            action = partial(self._on_thread, self._uploader.give_up) if asked else self._wait
            self._patience = self._loop.call_later(PATIENCE_SECONDS, action, number)

    def _on_thread(self, function: Callable[..., None], *arguments: Any) -> None:
        if not self._stopped:
            self._thread.submit(self._guarded, function, *arguments)

    def _guarded(self, function: Callable[..., None], *arguments: Any) -> None:
        try:
            function(*arguments)
        except Exception as error:
            log.exception("an upload to a GPU failed")
            self._on_loop(self._send, protocol.Failed(Failure.of(error)))

    def _on_loop(self, function: Callable[[Any], None], argument: Any) -> None:
        with contextlib.suppress(RuntimeError):  # The daemon is stopping.
            self._loop.call_soon_threadsafe(function, argument)

    def _stop(self) -> None:
        if not self._stopped:
            closed = self._loop.run_in_executor(self._thread, self._guarded, self._close_uploader)
            self._closing.add(closed)
            closed.add_done_callback(self._closing.discard)
        self._stopped = True
        self._thread.shutdown(wait=False)

    def _close_uploader(self) -> None:
        if not self._started.cancelled() and self._started.exception() is None:
            self._started.result().close()
