"""Memory that a GPU shares: device segments with other processes, and locked pages with the host.

Device segments go by file descriptor, through CUDA virtual memory management. One lives until the
last process has unmapped it and closed its descriptors, so a client's batches outlive the daemon.
"""

import contextlib
import os
from typing import Any

import numpy as np

from h5prefetch.errors import DeviceError, UsageError
from h5prefetch.gpu import driver
from h5prefetch.gpu.cuda import DEFAULT_STREAM, Gpu, on_collection
from h5prefetch.gpu.device_array import DeviceArray
from h5prefetch.gpu.streams import free_when_unused
from h5prefetch.system.memory import HostSegment


class DeviceSegment:
    """One shared allocation. Here it stays mapped until it is closed and its last view is gone."""

    def __init__(self, gpu: Gpu, handle: Any, size: int) -> None:
        """Map an allocation, taking over its handle even on failure."""
        self.gpu = gpu
        self.size = size
        """What was asked for, rounded up to the GPU's granularity (usually 2 MiB)."""
        self._mapping: _Mapping | None = None
        self._mapping = _Mapping(gpu, handle, size)
        self.pointer = self._mapping.pointer

    @classmethod
    def create(cls, gpu: Gpu, size: int) -> "DeviceSegment":
        """New memory, filled with zeros so that no client sees what another left in it."""
        gpu.check_shareable()
        size = rounded(gpu, size)
        segment = cls(gpu, gpu.call("cuMemCreate", size, _properties(gpu), 0), size)
        gpu.call("cuMemsetD8", segment.pointer, 0, size)
        gpu.synchronize(DEFAULT_STREAM)
        return segment

    @classmethod
    def attach(cls, gpu: Gpu, fd: int, size: int) -> "DeviceSegment":
        """Map the whole of an exported segment. The caller still owns `fd`, and may close it."""
        size = rounded(gpu, size)
        handle = gpu.call("cuMemImportFromShareableHandle", fd, _descriptor_type())
        segment = cls(gpu, handle, size)
        # Enabling peer access, as frameworks do, does not cover memory that is mapped like this.
        for peer in list(gpu.peers):
            try:
                gpu.call("cuMemSetAccess", segment.pointer, size, [_read_write(peer)], 1)
            except DeviceError:  # A GPU can have only so many peers.
                gpu.peers.remove(peer)
        return segment

    def export(self) -> int:
        """A new descriptor, which the caller owns."""
        handle = self._open().handle
        fd = int(self.gpu.call("cuMemExportToShareableHandle", handle, _descriptor_type(), 0))
        os.set_inheritable(fd, False)
        return fd

    def view(self, offset: int, nbytes: int) -> DeviceArray:
        """A flat run of bytes, which keeps the memory mapped."""
        whole = DeviceArray(self.pointer, (self.size,), np.dtype(np.uint8), self.gpu, self._open())
        return whole.view(offset, nbytes)

    def close(self) -> None:
        """Let go. Unmapping comes behind all the work that this process has queued."""
        self._mapping = None

    def _open(self) -> "_Mapping":
        if self._mapping is None:
            raise UsageError("the segment is closed")
        return self._mapping


def rounded(gpu: Gpu, size: int) -> int:
    """The memory that a segment of `size` bytes really takes."""
    minimum = driver.api().CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
    step = int(gpu.call("cuMemGetAllocationGranularity", _properties(gpu), minimum))
    return max(1, -(-size // step)) * step


class _Mapping:
    def __init__(self, gpu: Gpu, handle: Any, size: int) -> None:
        self.handle = handle
        with contextlib.ExitStack() as undo:
            undo.callback(gpu.call, "cuMemRelease", handle)
            self.pointer = int(gpu.call("cuMemAddressReserve", size, 0, 0, 0))
            undo.callback(gpu.call, "cuMemAddressFree", self.pointer, size)
            gpu.call("cuMemMap", self.pointer, size, 0, handle, 0)
            undo.callback(gpu.call, "cuMemUnmap", self.pointer, size)
            gpu.call("cuMemSetAccess", self.pointer, size, [_read_write(gpu)], 1)
            # Unmapping need not wait, and a kernel that lost its memory would ruin the context.
            on_collection(self, free_when_unused, undo.pop_all().close)


def _descriptor_type() -> Any:
    return driver.api().CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR


def _properties(gpu: Gpu) -> Any:
    api = driver.api()
    properties = api.CUmemAllocationProp()
    properties.type = api.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.requestedHandleTypes = _descriptor_type()
    _locate(properties.location, gpu)
    # GPUDirect Storage can write only into memory that was created with this flag.
    direct = gpu.attribute("GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED")
    properties.allocFlags.gpuDirectRDMACapable = direct
    return properties


def _read_write(gpu: Gpu) -> Any:
    access = driver.api().CUmemAccessDesc()
    access.flags = driver.api().CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    _locate(access.location, gpu)
    return access


def _locate(location: Any, gpu: Gpu) -> None:
    location.type = driver.api().CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    location.id = gpu.index


class Pins:
    """The page-locked ranges of one host segment, in this process.

    A slot's extent is reused and freed whole, so its offset names it.
    """

    def __init__(self, gpu: Gpu, segment: HostSegment) -> None:
        self._gpu, self._pointer = gpu, segment.pointer
        self._bytes: object = segment.bytes
        """Keeps the segment mapped until its ranges have been let go."""
        self._locked: dict[int, bool] = {}

    def pin(self, offset: int, nbytes: int) -> None:
        """Raises DeviceError the first time that a range cannot be locked."""
        if offset not in self._locked:
            self._locked[offset] = False
            self._gpu.register(self._pointer + offset, nbytes)
            self._locked[offset] = True

    def unpin(self, offset: int) -> None:
        """Call this once a range's pages are replaced: the GPU would go on reading the old ones."""
        if self._locked.pop(offset, False):
            with contextlib.suppress(DeviceError):  # A ruined context has nothing to let go of.
                self._gpu.unregister(self._pointer + offset)

    def close(self) -> None:
        for offset in list(self._locked):
            self.unpin(offset)
        self._bytes = None
