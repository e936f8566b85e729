"""Loads the CUDA driver through cuda-bindings, and turns its status codes into errors.

Nothing is imported or initialised before the first call, and no call here creates a context.
"""

import contextlib
import ctypes
import functools
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from h5prefetch.errors import DeviceError, MissingPackageError

T = TypeVar("T")

INSTALL = "pip install '.[cuda13]' in h5prefetch's checkout (or [cuda12], for a CUDA 12 driver)"
"""For kvikio and CuPy."""
NO_DRIVER = "the NVIDIA driver (libcuda.so.1) is not installed or not visible"
NOT_READY, CAPTURING = 600, 900
START_SECONDS = 120.0
"""Many GPUs without the persistence daemon take most of a minute."""

_FORKED = (
    "CUDA cannot be used in a process that was forked after its parent used it. "
    "Start the process with the 'spawn' method, or fork before the first use of a GPU"
)
_MISMATCH = "the NVIDIA driver is broken or does not match its kernel module. Check nvidia-smi"
_ADVICE = {
    2: "the GPU is out of memory. Free some, or lower the batch size or [cache] device. "
    "JAX takes most of a GPU unless XLA_PYTHON_CLIENT_PREALLOCATE=false",
    3: _FORKED,
    34: "libcuda.so.1 is the toolkit's stub. Take its directory off LD_LIBRARY_PATH",
    46: "the GPU is busy: in exclusive-process mode only one process may use it. "
    "Choose another GPU, or run `nvidia-smi -c DEFAULT`",
    100: "no GPU is visible. Check nvidia-smi and CUDA_VISIBLE_DEVICES, or use device='cpu'",
    700: "a kernel used an illegal address, which ends CUDA for this process. Restart it",
    803: _MISMATCH,
    804: _MISMATCH,
}

_initialised_in: int | None = None


def installed() -> bool:
    """Whether the driver's library loads. This takes no more than a few milliseconds."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def forked() -> bool:
    """Whether CUDA's state is a parent's, which this process must not use or free."""
    return _initialised_in is not None and _initialised_in != os.getpid()


def started() -> bool:
    return _initialised_in == os.getpid()


def require() -> None:
    """Raise for whatever is known to be in the way before CUDA starts. This does not start it."""
    if forked():
        raise DeviceError(_FORKED)
    if not installed():
        raise DeviceError(
            f"no GPU can be used: {NO_DRIVER}. Install it (a container needs --gpus), "
            "or use device='cpu'"
        )
    _bindings()


def api() -> Any:
    """The `cuda.bindings.driver` module, initialised."""
    if forked():
        raise DeviceError(_FORKED)
    return _load()


def call(name: str, *arguments: Any) -> Any:
    """Call a driver function. Returns its one result, or a list if it has another number."""
    code, *results = getattr(api(), name)(*arguments)
    check(name, int(code))
    return results[0] if len(results) == 1 else results


def check(name: str, code: int) -> None:
    if code == 0:
        return
    advice = _ADVICE.get(code, "the CUDA driver refused a call. Check nvidia-smi and dmesg")
    _, label = _bindings().cuGetErrorName(_bindings().CUresult(code))
    raise DeviceError(f"{advice} ({name}: {(label or b'error').decode()}, {code})")


def in_background(work: Callable[[], T], or_here: bool = True) -> Future[T]:
    """Run a call that may never return, on a thread that does not keep the process alive.

    `or_here` is for when no thread can start, as at exit.
    """
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    def run_apart() -> None:
        if started():  # Or its waits would break a graph that the trainer is capturing.
            relaxed = api().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
            with contextlib.suppress(RuntimeError):
                api().cuThreadExchangeStreamCaptureMode(relaxed)
        run()

    try:
        threading.Thread(target=run_apart, name="h5prefetch-gpu", daemon=True).start()
    except RuntimeError:
        if or_here:
            run()
    return future


def never_started() -> DeviceError:
    return DeviceError(f"CUDA did not start in {START_SECONDS:.0f} s. Check nvidia-smi and dmesg")


@functools.cache
def _load() -> Any:
    global _initialised_in
    require()
    try:
        (code,) = in_background(lambda: _bindings().cuInit(0)).result(START_SECONDS)
    except TimeoutError:
        raise never_started() from None
    check("cuInit", int(code))
    _initialised_in = os.getpid()
    return _bindings()


def _bindings() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise MissingPackageError(
            "using a GPU needs cuda-bindings, for the daemon too: pip install '.[cuda]' in "
            "h5prefetch's checkout (and 'cuda-bindings<13', for a CUDA 12 driver)"
        ) from error
    return driver
