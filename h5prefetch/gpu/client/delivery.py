"""Batches in page-locked host memory, and batches in GPU memory.

CUDA starts at the first loop, and never in a constructor: launchers fork, and choose each rank's
GPU, after the loader has been made.
"""

import contextlib
import functools
import os
import warnings
from typing import Any, NamedTuple

import numpy as np

from h5prefetch.client.delivery import SMALL_BYTES, Contents, Delivery, Shape, Slot
from h5prefetch.client.leases import Leases
from h5prefetch.errors import DeviceError
from h5prefetch.gpu import arrays, driver, frameworks
from h5prefetch.gpu.client.fences import FencedLeases
from h5prefetch.gpu.cuda import Gpu
from h5prefetch.gpu.device_array import DeviceArray
from h5prefetch.gpu.pins import Pins
from h5prefetch.gpu.segment import DeviceSegment
from h5prefetch.model.arrays import Array
from h5prefetch.model.memory import HostSegment
from h5prefetch.model.outputs import is_numeric
from h5prefetch.wire import protocol
from h5prefetch.wire.connection import Connection


class Pinned(Delivery):
    """Slots are page-locked. So are copies, under torch; otherwise those are ordinary memory."""

    def __init__(self, output: str) -> None:
        super().__init__(output)
        driver.require()
        self._output, self._framework = output, "dlpack"
        self._as_view = self.convert

    def options(self) -> dict[str, Any]:
        Gpu.at(0)  # With no GPU, say so before a window opens.
        if self._output == "torch":
            # A torch without CUDA queues no copies, though something beside it may.
            with contextlib.suppress(DeviceError):
                frameworks.load("torch")
                self._framework, self.convert = "torch", self._pinned_tensor
        return {"pinned": True}

    def leases(self, segment: HostSegment) -> Leases:
        return _PinnedLeases(segment, self._framework)

    def accept(self, ready: protocol.Ready, leases: Leases, connection: Connection) -> Slot:
        assert isinstance(leases, _PinnedLeases)
        for offset, _ in ready.freed:
            leases.pins.unpin(offset)
        return super().accept(ready, leases, connection)

    def array(
        self, memory: Any, offset: int, shape: Shape, dtype: np.dtype[Any], copy: bool
    ) -> Any:
        array: Array = np.ndarray(shape, dtype, memory, offset)
        if copy or array.nbytes <= SMALL_BYTES:
            return self.convert(array if self._framework == "torch" else array.copy())
        return self._as_view(array)

    def _pinned_tensor(self, array: Array) -> Any:
        """A copy from torch's own allocator, which guards it while it is being read."""
        if not is_numeric(array.dtype):
            return array.copy()
        source = self._as_view(array)
        torch = frameworks.load("torch")
        return torch.empty(source.shape, dtype=source.dtype, pin_memory=True).copy_(source)


class _PinnedLeases(FencedLeases):
    def __init__(self, segment: HostSegment, framework: str) -> None:
        gpu = Gpu.find("cuda", framework)
        others = [each for each in Gpu.all() if each is not gpu]
        # A host batch does not say which GPU it is copied to.
        super().__init__(segment, framework, lambda: [gpu, *(g for g in others if g.active)])
        self.pins = Pins(gpu, segment)
        self._warned = False

    def take(self, ready: protocol.Ready) -> Array:
        if ready.lent and ready.size > SMALL_BYTES:
            try:
                self.pins.pin(ready.offset, ready.size)
            except DeviceError as error:
                if not self._warned:
                    self._warned = True
                    message = f"batches are not pinned, so copies to the GPU will wait: {error}"
                    warnings.warn(message, RuntimeWarning, stacklevel=2)
        return super().take(ready)

    def close(self) -> None:
        """Batches that the user keeps become ordinary memory, once no copy is reading them."""
        if self._pid != os.getpid():
            return
        with contextlib.suppress(DeviceError):
            for gpu in self._gpus():
                gpu.synchronize()
        self.pins.close()
        super().close()


class Uploaded(Delivery):
    """For batches that this process puts together on the host, and then copies to the GPU."""

    def __init__(self, output: str, device: Any) -> None:
        super().__init__("numpy")
        driver.require()
        frameworks.require(output)
        self._output, self._device = output, device
        self.convert = self._uploaded

    @functools.cached_property
    def _gpu(self) -> Gpu:
        gpu = Gpu.find(self._device, self._output)
        frameworks.load(self._output)
        return gpu

    def array(
        self, memory: Any, offset: int, shape: Shape, dtype: np.dtype[Any], copy: bool
    ) -> Any:
        return self.convert(np.ndarray(shape, dtype, memory, offset).copy())

    def _uploaded(self, array: Array) -> Any:
        return arrays.upload(array, self._output, self._gpu) if is_numeric(array.dtype) else array


class OnDevice(Uploaded):
    """The daemon fills slots in GPU memory."""

    one_batch_a_slot = True

    def options(self) -> dict[str, Any]:
        self._gpu.check_shareable()
        return {"device": self._gpu.uuid}

    def leases(self, segment: HostSegment) -> Leases:
        return _DeviceLeases(segment, self._output, self._gpu)

    def accept(self, ready: protocol.Ready, leases: Leases, connection: Connection) -> Slot:
        assert isinstance(leases, _DeviceLeases)
        return _DeviceSlot(self, ready, leases, leases.map(ready, connection))

    def array(
        self, memory: Any, offset: int, shape: Shape, dtype: np.dtype[Any], copy: bool
    ) -> Any:
        lease, on_device = memory
        if not on_device:
            return super().array(lease.host, offset, shape, dtype, copy)
        array = DeviceArray(lease.memory.pointer + offset, shape, dtype, self._gpu, lease.owner)
        return arrays.adopt(array, self._output, copy or array.nbytes <= SMALL_BYTES)


class _Owner:
    """What every view of a device slot keeps alive. It carries the lease and the mapping."""

    def __init__(self, memory: DeviceArray | None) -> None:
        self.memory = memory


class _Lease(NamedTuple):
    owner: _Owner
    memory: Any
    host: Array
    """Host-only fields are copied out, so that a kept batch keeps nothing of the window."""


class _DeviceSlot(Slot):
    def __init__(
        self, delivery: Delivery, ready: protocol.Ready, leases: Leases, memory: DeviceArray | None
    ) -> None:
        super().__init__(delivery, ready, leases)
        self._memory = memory

    def _lease(self) -> list[Contents]:
        ready, leases, place = self._ready, self._leases, self._ready.device
        if place is not None and len(leases) >= place.slots - 1:
            self._copy = True
        host = leases.segment.view(ready.offset, ready.size)
        lease = _Lease(_Owner(self._memory), self._memory, host)
        leases.hold(ready, lease.owner)
        starts = place.starts if place else {}
        return [
            Contents.of((lease, n in starts), starts.get(n, start), ready.values.get(n))
            for n, start in enumerate(ready.starts)
        ]


class _DeviceLeases(FencedLeases):
    """With the segments of one daemon. Each stays mapped until its last view is gone."""

    def __init__(self, segment: HostSegment, framework: str, gpu: Gpu) -> None:
        super().__init__(segment, framework, lambda: [gpu])
        self._gpu = gpu
        self._mapped: dict[int, DeviceArray] = {}

    def map(self, ready: protocol.Ready, connection: Connection) -> DeviceArray | None:
        """The segment that holds the slot."""
        for number in ready.retired:
            self._mapped.pop(number, None)
        if (place := ready.device) is None:
            return None
        if place.segment not in self._mapped:
            fd = connection.receive_descriptor()
            try:
                segment = DeviceSegment.attach(self._gpu, fd, place.size)
            finally:
                os.close(fd)
            self._mapped[place.segment] = segment.view(0, place.size)
        return self._mapped[place.segment]

    def close(self) -> None:
        # No page is freed from here: the daemon may be copying it into a cache that others use.
        self._mapped.clear()
        self._fences.clear()
        self.segment.close()
