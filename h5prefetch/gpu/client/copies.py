"""Copies of arrays in GPU memory, which are as safe on any stream as the slots that they spare.

A framework's own copy would be queued behind the trainer's kernels, and its memory would be
reused with regard to one stream alone. These run on a stream of their own, and their memory is
reused only behind a fence. Arrays share blocks, so that a label costs no allocation and no fence.
"""

import dataclasses
import weakref
from typing import Any

import numpy as np

from h5prefetch.client.delivery import SMALL_BYTES, Shape
from h5prefetch.errors import DeviceError, WaitError
from h5prefetch.gpu import frameworks
from h5prefetch.gpu.arrays import ALIGNMENT
from h5prefetch.gpu.cuda import Gpu
from h5prefetch.gpu.device_array import DeviceArray
from h5prefetch.gpu.streams import Fence, Stream
from h5prefetch.model.arrays import Array, round_up

_SMALL_BLOCK, _LARGE_BLOCK = 256 << 10, 2 << 20
"""Apart, so that kept labels do not keep the large arrays that came with them."""
_IDLE_BYTES, _IDLE_BLOCKS = 64 << 20, 3
"""What is kept for reuse is bounded by the larger of these."""


@dataclasses.dataclass(eq=False)
class _Idle:
    memory: DeviceArray
    fence: Fence | None = None
    """Made at the next copy, since a finalizer may run inside a graph capture."""


class DeviceCopies:
    """For one thread at a time. Blocks come back from any."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._stream = gpu, Stream(gpu)
        self._idle: list[_Idle] = []
        self._room: dict[int, DeviceArray] = {}
        """The unused end of the latest block of each size."""
        self._sources: list[object] = []

    def of_device(self, array: DeviceArray) -> DeviceArray:
        copy = self._empty(array.shape, array.dtype, array.nbytes)
        self._sources.append(array)
        self._gpu.copy_on_device(copy.pointer, array.pointer, array.nbytes, self._stream.handle)
        return copy

    def of_host(self, array: Array) -> DeviceArray:
        array = np.asarray(array, array.dtype.newbyteorder("="), order="C")
        copy = self._empty(array.shape, array.dtype, array.nbytes)
        self._sources.append(array)
        self._gpu.copy_to_device(copy.pointer, array.ctypes.data, array.nbytes, self._stream.handle)
        return copy

    def finish(self, timeout: float) -> None:
        """Wait for the copies so far. None may be handed out before this."""
        sources, self._sources = self._sources, []
        if sources and not Fence([self._gpu], lambda _: self._stream.handle).wait(timeout or None):
            raise WaitError(
                f"{self._gpu} did not copy a batch within timeout={timeout} seconds; raise it, or "
                "see with nvidia-smi whether the GPU hangs"
            )

    def clear(self) -> None:
        """Free the idle blocks, and each of the others with its last array."""
        idle, self._idle, self._room = self._idle, [], {}
        idle.clear()

    def _empty(self, shape: Shape, dtype: np.dtype[Any], nbytes: int) -> DeviceArray:
        size = round_up(nbytes, ALIGNMENT)
        step = _SMALL_BLOCK if nbytes <= SMALL_BYTES else _LARGE_BLOCK
        room = self._room.pop(step, None)
        if room is None or room.nbytes < size:
            room = self._block(round_up(size or 1, step))
        if room.nbytes > size and room.nbytes <= step:
            self._room[step] = room.view(size, room.nbytes - size)
        return dataclasses.replace(room, shape=shape, dtype=dtype)

    def _block(self, size: int) -> DeviceArray:
        memory = self._reuse(size) or self._allocate(size)
        owner = dataclasses.replace(memory)
        weakref.finalize(owner, self._keep, self._idle, memory).atexit = False
        return dataclasses.replace(memory, owner=owner)

    def _reuse(self, size: int) -> DeviceArray | None:
        idle, fence = list(self._idle), None
        for block in idle:
            if block.fence is None:
                block.fence = fence = fence or Fence(Gpu.in_use())
            if size <= block.memory.nbytes <= 2 * size and block.fence.passed():
                self._idle.remove(block)
                return block.memory
        if idle and self._is_full() and not size <= idle[0].memory.nbytes <= 2 * size:
            del self._idle[0]  # The sizes have changed.
        return None

    def _allocate(self, size: int) -> DeviceArray:
        try:
            return DeviceArray.empty(self._gpu, (size,), np.uint8)
        except DeviceError:
            self._idle.clear()
            frameworks.empty_caches()
            return DeviceArray.empty(self._gpu, (size,), np.uint8)

    def _keep(self, idle: list[_Idle], memory: DeviceArray) -> None:
        if idle is self._idle and not self._is_full():
            idle.append(_Idle(memory))

    def _is_full(self) -> bool:
        sizes = [block.memory.nbytes for block in list(self._idle)]
        return len(sizes) >= _IDLE_BLOCKS and sum(sizes) >= _IDLE_BYTES
