"""Imports kvikio where that is safe, and opens files with it."""

import importlib.util
import os
import threading
from typing import Any

from h5prefetch.errors import DeviceError, MissingPackageError
from h5prefetch.memory import driver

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


def reopen(kvikio: Any, fd: int, flags: str, *, device: bool) -> Any:
    """A `CuFile` of the very file that `fd` is, whatever its name. The caller still owns `fd`."""
    # A file for host memory stays clear of cuFile, which would start CUDA to no purpose, and
    # needs no second descriptor.
    host = {"compat_mode": kvikio.CompatMode.ON, "auto_direct_io_write": False}
    with _lock, kvikio.defaults.set({} if device else host):
        return kvikio.CuFile(f"/proc/self/fd/{fd}", flags)
