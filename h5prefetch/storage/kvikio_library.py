"""Imports kvikio where that is safe, and opens files with it."""

import functools
import importlib.util
import logging
import mmap
import os
import threading
from typing import Any

from h5prefetch.errors import DeviceError, MissingPackageError
from h5prefetch.gpu import driver

BOUNCE_BYTES = 64 << 20
"""The bound on the page-locked buffers of kvikio's threads, each of which takes one."""
GUEST_THREADS = BOUNCE_BYTES // (16 << 20)
"""The most to ask for in a user's process, where the buffers keep their default size."""
GDS_DRIVER = "/proc/driver/nvidia-fs"
START_SECONDS = 20.0

_log = logging.getLogger("h5prefetch")
_lock = threading.Lock()
_loaded_in: int | None = None


def absence() -> str:
    """Why kvikio cannot work here, as far as that shows without importing it. Otherwise empty."""
    if importlib.util.find_spec("kvikio") is None:
        return f"kvikio is not installed: {driver.INSTALL}"
    # Even host reads ask the driver about their buffer, and without one cuFile may hang.
    if not driver.installed():
        return f"{driver.NO_DRIVER}, and kvikio needs it for every read: install the driver"
    return ""


def may_have_gds() -> bool:
    """Whether the GPUDirect Storage driver is loaded, or the user insists on cuFile without it."""
    mode = os.environ.get("KVIKIO_COMPAT_MODE", "").lower()
    return os.path.exists(GDS_DRIVER) or mode in ("off", "false", "no", "0")


@functools.cache
def start_cufile() -> int | None:
    """The most that cuFile takes of a GPU's memory, or None where it is not used.

    Without GPUDirect Storage it has nothing to give, and starting it has been seen to hang.
    """

    def start() -> int | None:
        if load(1).defaults.is_compat_mode_preferred():
            return None
        cufile = importlib.import_module("kvikio.cufile_driver")
        cufile.driver_open()
        return int(cufile.get("max_device_cache_size")) << 10

    try:
        return driver.in_background(start).result(START_SECONDS) if may_have_gds() else None
    except (RuntimeError, TimeoutError) as error:
        cause = str(error) or f"it did not start in {START_SECONDS:.0f} s"
        _log.warning("GPUDirect Storage is not used, since cuFile failed: %s", cause)
        return None


def load(threads: int) -> Any:
    """The module, with at least `threads` in its pool, which the whole process shares."""
    global _loaded_in
    if _loaded_in not in (None, os.getpid()):
        raise DeviceError("kvikio's threads do not survive a fork. Use the 'spawn' start method")
    if reason := absence():
        raise MissingPackageError(reason)
    try:
        import kvikio
        import kvikio.defaults
    except (ImportError, OSError, RuntimeError) as error:  # The last is a missing libcufile.
        raise MissingPackageError(f"kvikio does not import ({error}): {driver.INSTALL}") from error
    _loaded_in = os.getpid()
    with _lock:
        if kvikio.defaults.get("num_threads") < threads:
            kvikio.defaults.set("num_threads", threads)
    return kvikio


def tune() -> None:
    """Fit the buffers of all threads within the bound, and give small reads to the threads too.

    Only for the daemon: other uses of kvikio than ours fail if a buffer is smaller than a task.
    """
    defaults = load(1).defaults
    defaults.set("gds_threshold", 0)
    pages = max(1, BOUNCE_BYTES // defaults.get("num_threads") // mmap.PAGESIZE)
    if pages * mmap.PAGESIZE < defaults.get("bounce_buffer_size"):
        defaults.set("bounce_buffer_size", pages * mmap.PAGESIZE)


def reopen(kvikio: Any, fd: int, flags: str, *, device: bool) -> Any:
    """A `CuFile` of the very file that `fd` is, whatever its name. The caller still owns `fd`."""
    # A file for host memory stays clear of cuFile, which would start CUDA to no purpose, and
    # needs no second descriptor.
    plain = {"compat_mode": kvikio.CompatMode.ON, "auto_direct_io_write": False}
    through_cufile = device and start_cufile() is not None
    with _lock, kvikio.defaults.set({} if through_cufile else plain):
        return kvikio.CuFile(f"/proc/self/fd/{fd}", flags)
