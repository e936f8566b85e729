"""Batches in page-locked host memory, and batches in GPU memory.

CUDA starts at the first loop, and never in a constructor: launchers fork, and choose each rank's
GPU, after the loader has been made.
"""

import contextlib
import functools
from typing import Any

import numpy as np

from h5prefetch.client.delivery import SMALL_BYTES, Delivery, Shape
from h5prefetch.client.leases import Leases
from h5prefetch.errors import DeviceError
from h5prefetch.gpu import arrays, driver, frameworks
from h5prefetch.gpu.client.copies import DeviceCopies
from h5prefetch.gpu.client.leases import DeviceLeases, PinnedLeases
from h5prefetch.gpu.cuda import Gpu
from h5prefetch.gpu.device_array import DeviceArray
from h5prefetch.model.arrays import Array
from h5prefetch.system.memory import HostSegment
from h5prefetch.user.outputs import is_numeric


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
        return PinnedLeases(segment, Gpu.find("cuda", self._framework))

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

    def leases(self, segment: HostSegment) -> Leases:
        self._copies = DeviceCopies(self._gpu)
        return Leases(segment)

    def array(
        self, memory: Any, offset: int, shape: Shape, dtype: np.dtype[Any], copy: bool
    ) -> Any:
        array = np.ndarray(shape, dtype, memory, offset)
        return self.convert(array) if is_numeric(dtype) else array.copy()

    def finish_copies(self) -> None:
        self._copies.finish(self.timeout)

    def close(self) -> None:
        self._copies.clear()

    def _uploaded(self, array: Array) -> Any:
        if not is_numeric(array.dtype):
            return array
        if self._output == "jax":  # It orders all work on its own arrays by itself.
            return arrays.upload(array, "jax", self._gpu)
        copy = self._copies.of_host(array)
        if not self.one_batch_a_slot:  # Otherwise closing the slot waits, once for all fields.
            self.finish_copies()
        return arrays.adopt(copy, self._output)


class OnDevice(Uploaded):
    """The daemon fills slots in GPU memory."""

    one_batch_a_slot = True

    def options(self) -> dict[str, Any]:
        self._gpu.check_shareable()
        return {"device": self._gpu.uuid}

    def leases(self, segment: HostSegment) -> Leases:
        self._copies = DeviceCopies(self._gpu)
        return DeviceLeases(segment, self._output, self._gpu)

    def array(
        self, memory: Any, offset: int, shape: Shape, dtype: np.dtype[Any], copy: bool
    ) -> Any:
        if not isinstance(memory, DeviceArray):
            return super().array(memory, offset, shape, dtype, copy)
        array = DeviceArray(memory.pointer + offset, shape, dtype, self._gpu, memory.owner)
        if not (copy or array.nbytes <= SMALL_BYTES):
            return arrays.adopt(array, self._output)
        if self._output == "jax":
            return arrays.adopt(array, "jax").copy()
        return arrays.adopt(self._copies.of_device(array), self._output)
