"""Leases whose slots go back to the daemon only when the GPUs have finished with them.

A view that has been dropped may still have copies or kernels queued, on any stream. So its slot
waits behind a fence. Fences are made when the loop takes a slot or is about to block, and never
from a finalizer, which may run inside a graph capture.
"""

import contextlib
import dataclasses
import os
import select
import threading
import warnings
from collections import deque
from functools import partial
from typing import Any

import numpy as np

from h5prefetch.client.delivery import SMALL_BYTES
from h5prefetch.client.leases import Leases
from h5prefetch.errors import DeviceError
from h5prefetch.gpu import driver, frameworks
from h5prefetch.gpu.arrays import current_stream
from h5prefetch.gpu.cuda import DEFAULT_STREAM, Gpu
from h5prefetch.gpu.device_array import DeviceArray
from h5prefetch.gpu.segment import DeviceSegment, Pins
from h5prefetch.gpu.streams import Fence, free_when_unused
from h5prefetch.system.memory import HostSegment
from h5prefetch.user.progress import TICK_SECONDS
from h5prefetch.wire import protocol
from h5prefetch.wire.connection import Connection

_CLOSING_SECONDS = 2.0


class _FencedLeases(Leases):
    def __init__(self, segment: HostSegment) -> None:
        super().__init__(segment)
        self._fences: deque[tuple[Fence, list[int]]] = deque()
        self._borrowed: set[int] = set()
        """Slots that are not lent. The daemon announces no other until they are back."""
        self._has_waited = False

    def _hold(self, ready: protocol.Ready, owner: object) -> None:
        self._record()
        self._has_waited = False
        if not ready.lent:
            self._borrowed.add(ready.number)
        super()._hold(ready, owner)

    def released(self, wait: bool = False) -> list[int]:
        if wait:
            self._record()
        if wait and self._fences:
            # One slot is nearly always enough, and waiting for the newest would idle the GPU.
            fence, _ = self._fences[-1 if self._has_waited or self._borrowed else 0]
            self._has_waited = fence.wait(TICK_SECONDS)
        numbers = []
        while self._fences and self._fences[0][0].passed():
            numbers += self._fences.popleft()[1]
        self._borrowed.difference_update(numbers)
        return numbers

    @property
    def pending(self) -> bool:
        return bool(self._ended or self._fences)

    def _record(self) -> None:
        if numbers := self._pop_ended():
            self._fences.append((self._fence(), numbers))

    def _fence(self) -> Fence:
        return Fence(Gpu.in_use())


class PinnedLeases(_FencedLeases):
    """Each slot is page-locked once, until the daemon says that it has freed the pages."""

    def __init__(self, segment: HostSegment, gpu: Gpu) -> None:
        super().__init__(segment)
        self._pins, self._lock = Pins(gpu, segment), threading.Lock()
        self._freed: int | None = None
        """A pipe of offsets. The daemon writes one before it uses that range again."""
        self._listening = self._warned = False

    def accept(self, ready: protocol.Ready, connection: Connection) -> None:
        """The pipe comes with the first slot. A thread reads it, since the loop may be idle."""
        if not self._listening:
            self._freed = fd = connection.receive_descriptor()
            self._listening = True
            os.set_blocking(fd, False)
            driver.in_background(partial(self._watch, fd), or_here=False)

    def take(self, ready: protocol.Ready, accepted: None) -> list[tuple[Any, int]]:
        if ready.lent and ready.size > SMALL_BYTES:
            try:
                with self._lock:
                    self._unpin_freed()
                    self._pins.pin(ready.offset, ready.size)
            except DeviceError as error:
                if not self._warned:
                    self._warned = True
                    message = f"batches are not pinned, so copies to the GPU will wait: {error}"
                    warnings.warn(message, RuntimeWarning, stacklevel=2)
        return super().take(ready, accepted)

    def close(self) -> None:
        """Batches that the user keeps become ordinary memory, once no copy is reading them."""
        if self._pid == os.getpid():
            free_when_unused(self._close, _CLOSING_SECONDS)

    def _close(self) -> None:
        with self._lock:
            self._pins.close()
        super().close()

    def _fence(self) -> Fence:
        # JAX keeps a host array until it has copied it, and captures graphs on its own threads.
        return Fence(Gpu.in_use(), (lambda _: DEFAULT_STREAM) if frameworks.only_jax() else None)

    def _watch(self, fd: int) -> None:
        poll = select.poll()
        poll.register(fd, select.POLLIN)
        while self._freed is not None:
            poll.poll()
            with self._lock:
                self._unpin_freed()
        os.close(fd)

    def _unpin_freed(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while self._freed is not None:
                if not (data := os.read(self._freed, 1 << 16)):
                    self._freed = None
                for offset in np.frombuffer(data, np.int64).tolist():
                    self._pins.unpin(offset)


class DeviceLeases(_FencedLeases):
    """With the segments of one daemon. Each stays mapped until its last view is gone."""

    def __init__(self, segment: HostSegment, output: str, gpu: Gpu) -> None:
        super().__init__(segment)
        self._output, self._gpu = output, gpu
        self._mapped: dict[int, DeviceArray] = {}

    def accept(self, ready: protocol.Ready, connection: Connection) -> DeviceArray | None:
        """The segment that holds the slot."""
        for number in ready.retired:
            self._mapped.pop(number, None)
        if (place := ready.device) is None:
            return None
        if place.segment not in self._mapped:
            with connection.descriptor() as fd:
                segment = DeviceSegment.attach(self._gpu, fd, place.size)
            self._mapped[place.segment] = segment.view(0, place.size)
        return self._mapped[place.segment]

    def may_lend(self, ready: protocol.Ready, hold: int) -> bool:
        if ready.device is None:
            return False
        # A GPU that is no peer cannot read the slots, but can read copies.
        in_reach = set(Gpu.in_use()) <= {self._gpu, *self._gpu.peers}
        return in_reach and super().may_lend(ready, min(hold, ready.device.slots - 1))

    def take(self, ready: protocol.Ready, accepted: DeviceArray | None) -> list[tuple[Any, int]]:
        """Host-only fields hold no lease: they are copied out, so they keep nothing alive."""
        if accepted is None or ready.device is None:
            return super().take(ready, None)
        owner = dataclasses.replace(accepted)  # It carries both the lease and the mapping.
        self._hold(ready, owner)
        memory, starts = dataclasses.replace(accepted, owner=owner), ready.device.starts
        host = self.segment.view(ready.offset, ready.size)
        return [
            (memory, starts[n]) if n in starts else (host, start)
            for n, start in enumerate(ready.starts)
        ]

    def close(self) -> None:
        # No page is freed from here: the daemon may be copying it into a cache that others use.
        self._mapped.clear()
        self._fences.clear()
        self.segment.close()

    def _fence(self) -> Fence:
        # A fence behind every stream would break the graphs that JAX captures on its own threads.
        if self._output == "jax":
            return Fence([self._gpu], partial(current_stream, "jax"))
        return super()._fence()
