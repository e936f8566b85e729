"""GPUs and copies: the thin layer over the CUDA driver.

Work runs in a GPU's primary context, which torch, CuPy and JAX share. Each call makes that
context current and restores the caller's, so any thread may call anything. Pointers and streams
are plain integers, and the caller keeps the memory behind a pointer alive until its copy ends.
"""

import contextlib
import functools
import re
import threading
import time
import uuid as uuids
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from h5prefetch.errors import DeviceError, UsageError
from h5prefetch.gpu import driver, frameworks

DEFAULT_STREAM = 0

_PORTABLE = 1
_DEVICE_MEMORY = 2
_CAPTURE_SECONDS = 0.01
"""How often to look whether a graph capture has ended."""

_gpus: dict[int, "Gpu"] = {}


class Gpu:
    """One GPU. Finding and describing it creates no context; the first real work does."""

    def __init__(self, index: int) -> None:
        self.index = index
        """This process's number for it, which depends on CUDA_VISIBLE_DEVICES."""
        self._device = driver.call("cuDeviceGet", index)
        identity = driver.call("cuDeviceGetUuid", self._device)
        self.uuid = f"GPU-{uuids.UUID(bytes=bytes(identity.bytes))}"
        """The same in every process, and as `nvidia-smi -L` prints it."""
        name = driver.call("cuDeviceGetName", 256, self._device)
        self.name: str = name.partition(b"\0")[0].decode()
        self.total_memory = int(driver.call("cuDeviceTotalMem", self._device))
        self._context: Any = None
        self._lock = threading.Lock()

    def __repr__(self) -> str:
        return f"cuda:{self.index} ({self.name})"

    @classmethod
    def all(cls) -> list["Gpu"]:
        return [cls.at(index) for index in range(driver.call("cuDeviceGetCount"))]

    @classmethod
    def in_use(cls) -> list["Gpu"]:
        """Those on which this process may have queued work."""
        return [gpu for gpu in cls.all() if gpu.active]

    @classmethod
    def at(cls, index: int) -> "Gpu":
        if index not in _gpus or driver.forked():
            count = driver.call("cuDeviceGetCount")
            if not 0 <= index < count:
                raise DeviceError(
                    f"there is no cuda:{index}: this process sees {count} GPU(s), numbered from 0. "
                    "Choose one of them, or check CUDA_VISIBLE_DEVICES"
                )
            _gpus.setdefault(index, cls(index))
        return _gpus[index]

    @classmethod
    def find(cls, device: object, output: str = "dlpack") -> "Gpu":
        """The GPU that a user names. Plain `"cuda"` is the current one of `output`'s framework."""
        match = re.fullmatch(r"cuda(?::([0-9]+))?", str(device))
        if match is None:
            raise UsageError(f"device must be 'cpu', 'cuda' or 'cuda:N', not {device!r}")
        driver.api()  # A missing driver is the first thing to say, before a missing framework.
        index = frameworks.current_device(output) if match[1] is None else int(match[1])
        return (cls.of_thread() or cls.at(0)) if index is None else cls.at(index)

    @classmethod
    def of_thread(cls) -> "Gpu | None":
        """The one whose context is current."""
        code, device = driver.api().cuCtxGetDevice()
        return None if int(code) else cls.at(int(device))

    @classmethod
    def by_uuid(cls, uuid: str) -> "Gpu":
        """The GPU that another process uses, checked to be one that this process may share."""
        for gpu in cls.all():
            if gpu.uuid == uuid:
                gpu.check_shareable()
                return gpu
        raise DeviceError(
            f"the daemon cannot see {uuid}. Start it with a CUDA_VISIBLE_DEVICES that includes "
            "that GPU, or with none"
        )

    @classmethod
    def of_pointer(cls, pointer: int) -> "Gpu":
        """The GPU whose memory `pointer` is in."""
        names = driver.api().CUpointer_attribute
        wanted = [names.CU_POINTER_ATTRIBUTE_MEMORY_TYPE, names.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL]
        kind, index = driver.call("cuPointerGetAttributes", len(wanted), wanted, pointer)
        if int(kind) != _DEVICE_MEMORY:
            raise DeviceError(
                f"the array at {pointer:#x} claims to be on a GPU, but is not in GPU memory. "
                "Pass host memory as a NumPy array"
            )
        return cls.at(int(index))

    @property
    def active(self) -> bool:
        """Whether anything in this process has begun to use it."""
        return self._context is not None or bool(
            driver.call("cuDevicePrimaryCtxGetState", self._device)[1]
        )

    @functools.cached_property
    def peers(self) -> list["Gpu"]:
        """The others that can reach this one's memory."""
        can_reach = functools.partial(driver.call, "cuDeviceCanAccessPeer")
        others = (gpu for gpu in self.all() if gpu is not self)
        return [gpu for gpu in others if can_reach(gpu._device, self._device)]

    def attribute(self, name: str) -> int:
        key = getattr(driver.api().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(driver.call("cuDeviceGetAttribute", key, self._device))

    def check_shareable(self) -> None:
        """Raise unless two processes can share memory here.

        This creates no context: in exclusive-process mode that would lock the trainer out.
        """
        instead = "use pin_memory=True and copy each batch to the GPU"
        if self.attribute("COMPUTE_MODE") != 0:
            raise DeviceError(
                f"{self} is in exclusive-process or prohibited mode, so the daemon and the trainer "
                f"cannot both use it. Run `nvidia-smi -c DEFAULT`, or {instead}"
            )
        needed = ("VIRTUAL_MEMORY_MANAGEMENT", "HANDLE_TYPE_POSIX_FILE_DESCRIPTOR")
        if not all(self.attribute(f"{name}_SUPPORTED") for name in needed):
            raise DeviceError(
                f"{self} cannot share memory between processes: it or its driver lacks CUDA "
                f"virtual memory management. Update the driver, or {instead}"
            )

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Make the primary context current in this thread, for the length of the block."""
        api = self._push()
        try:
            yield
        finally:
            api.cuCtxPopCurrent()

    def call(self, name: str, *arguments: Any) -> Any:
        api = self._push()
        try:
            return driver.call(name, *arguments)
        finally:
            api.cuCtxPopCurrent()

    def try_call(self, name: str, refusal: int, *arguments: Any) -> bool:
        """For a function with no result. False if it gives that status code."""
        api = self._push()
        try:
            code = int(getattr(api, name)(*arguments)[0])
        finally:
            api.cuCtxPopCurrent()
        if code != refusal:
            driver.check(name, code)
        return not code

    @property
    def context(self) -> Any:
        """The primary one. It is never released: arrays may live until the process ends."""
        if self._context is None:
            with self._lock:
                if self._context is None:
                    self._context = driver.call("cuDevicePrimaryCtxRetain", self._device)
        return self._context

    def _push(self) -> Any:
        api = driver.api()  # Before the lock, which a fork may have copied while it was held.
        driver.check("cuCtxPushCurrent", int(api.cuCtxPushCurrent(self.context)[0]))
        return api

    def copy_to_device(self, target: int, source: int, nbytes: int, stream: int) -> None:
        """Queue a copy from the host. It is asynchronous if the source is registered."""
        if nbytes:
            self.call("cuMemcpyHtoDAsync", target, source, nbytes, stream)

    def copy_to_host(self, target: int, source: int, nbytes: int, stream: int) -> None:
        """Queue a copy to the host. It is asynchronous if the target is registered."""
        if nbytes:
            self.call("cuMemcpyDtoHAsync", target, source, nbytes, stream)

    def copy_on_device(self, target: int, source: int, nbytes: int, stream: int) -> None:
        if nbytes:
            self.call("cuMemcpyDtoDAsync", target, source, nbytes, stream)

    def memset(self, target: int, byte: int, nbytes: int, stream: int) -> None:
        if nbytes:
            self.call("cuMemsetD8Async", target, byte, nbytes, stream)

    def synchronize(self, stream: int | None = None) -> None:
        """Wait for one stream, or for all of this process's work on this GPU."""
        if stream is not None:
            self.call("cuStreamSynchronize", stream)
        while stream is None and not self.try_call("cuCtxSynchronize", driver.CAPTURING):
            time.sleep(_CAPTURE_SECONDS)

    def register(self, pointer: int, nbytes: int) -> None:
        """Page-lock host memory for every GPU. Unregister it before it is unmapped."""
        with self.current():
            (code,) = driver.api().cuMemHostRegister(pointer, nbytes, _PORTABLE)
        if int(code):
            raise DeviceError(
                f"could not page-lock {nbytes} bytes of host memory (cuMemHostRegister: "
                f"{code.name}). Free some memory, or use pin_memory=False"
            )

    def unregister(self, pointer: int) -> None:
        self.call("cuMemHostUnregister", pointer)


def on_collection(owner: object, free: Callable[..., object], *arguments: Any) -> Callable[[], Any]:
    """Free a driver resource once: when `owner` is collected, or when the result is called."""
    finalizer = weakref.finalize(owner, _free_quietly, free, arguments)
    # At exit the driver frees everything, and other exit handlers may still use the resource.
    finalizer.atexit = False
    return finalizer


def _free_quietly(free: Callable[..., object], arguments: tuple[Any, ...]) -> None:
    # Freeing fails only after a fork or in a ruined context, where nothing is left to free.
    with contextlib.suppress(DeviceError):
        free(*arguments)
