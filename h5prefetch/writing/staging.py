"""The fixed memory in which copies of batches wait for the disk."""

import contextlib
import mmap
import threading
from typing import Any

import numpy as np
import numpy.typing as npt

from h5prefetch.errors import DeviceError
from h5prefetch.gpu.cuda import Gpu
from h5prefetch.gpu.device_array import DeviceArray

PIECE_BYTES = 8 << 20
"""A batch is copied in pieces of this size, or of one row if that is larger."""

_CAPACITY = 4 * PIECE_BYTES
_STEP = 16 << 10
"""The least that a piece takes, which also bounds the number of pieces that wait."""


class Staging:
    """A ring, from which one thread takes space and another frees it in the same order.

    An offset is valid both in host memory and on each GPU, and either is allocated at first use.
    """

    def __init__(self, row_bytes: int) -> None:
        self.capacity = max(_CAPACITY, 2 * _rounded(row_bytes))
        memory = mmap.mmap(-1, self.capacity, mmap.MAP_PRIVATE)
        self._host = np.frombuffer(memory, np.uint8)
        self._pinned_by: Gpu | None = None
        self._tried_pinning = False
        self._device: dict[Gpu, DeviceArray | None] = {}
        self._changed = threading.Condition()
        self._head = self._tail = 0  # They only grow. An offset is one modulo the capacity.

    @property
    def head(self) -> int:
        """Freeing up to here frees all that has been taken so far."""
        return self._head

    def take(self, nbytes: int) -> int:
        """Wait for space, and return its offset."""
        nbytes = _rounded(nbytes)
        with self._changed:
            while True:
                start, lap = self._head, -(-self._head // self.capacity) * self.capacity
                if self._tail == start:
                    start = self._tail = self._head = lap  # Reuse the pages that are warm.
                elif start % self.capacity + nbytes > self.capacity:
                    start = lap
                if start + nbytes - self._tail <= self.capacity:
                    self._head = start + nbytes
                    return start % self.capacity
                self._changed.wait()

    def free(self, head: int) -> None:
        with self._changed:
            self._tail = max(self._tail, head)
            self._changed.notify()

    def host(self, offset: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> npt.NDArray[Any]:
        return np.ndarray(shape, dtype, self._host, offset)

    def pin(self, gpu: Gpu) -> None:
        """Make copies from GPUs asynchronous. If that fails they still work, and merely wait."""
        if not self._tried_pinning:
            self._tried_pinning = True
            with contextlib.suppress(DeviceError):
                gpu.register(self._host.ctypes.data, self.capacity)
                self._pinned_by = gpu

    def device(self, gpu: Gpu) -> DeviceArray | None:
        """The ring on a GPU, unless that is too full to hold one."""
        if gpu not in self._device:
            self._device[gpu] = None
            with contextlib.suppress(DeviceError):
                self._device[gpu] = DeviceArray.empty(gpu, (self.capacity,), np.uint8)
        return self._device[gpu]

    def close(self) -> None:
        self._device.clear()
        if self._pinned_by is not None:
            with contextlib.suppress(DeviceError):
                self._pinned_by.unregister(self._host.ctypes.data)
        self._pinned_by, self._host = None, np.empty(0, np.uint8)


def _rounded(nbytes: int) -> int:
    return max(1, -(-nbytes // _STEP)) * _STEP
