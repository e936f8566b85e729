"""`h5prefetch doctor`: this machine as h5prefetch sees it, made to be pasted into a bug report."""

import argparse
import contextlib
import os
import platform
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from importlib import metadata
from typing import Any

from h5prefetch import __version__
from h5prefetch.cli.table import printable
from h5prefetch.errors import DamagedError, DeviceError, Error, MissingPackageError
from h5prefetch.model.sizes import format_size
from h5prefetch.system import machine

_PACKAGES = (
    *("h5py", "hdf5plugin", "imagecodecs", "numpy", "pyzmq", "obstore", "torch", "jax"),
    *("cuda-bindings", "cupy-cuda12x", "cupy-cuda13x", "kvikio-cu12", "kvikio-cu13"),
)
_LIMITS: dict[str, tuple[int, Callable[[int], str]]] = {
    "open files": (resource.RLIMIT_NOFILE, str),
    "processes": (resource.RLIMIT_NPROC, str),
    "address space": (resource.RLIMIT_AS, format_size),
    "locked memory": (resource.RLIMIT_MEMLOCK, format_size),
}
_ROWS = 2048


def run(_: argparse.Namespace) -> None:
    checks = {
        "Version": _version,
        "Packages": _packages,
        "Machine": _machine,
        "Limits": _limits,
        "Settings": _settings,
        "GPU": _gpus,
        "Daemon": _daemon,
        "Disk cache": _disk_cache,
        "Test read": _read,
    }
    failed = False
    for label, check in checks.items():
        try:
            text = check()
        except Exception as error:  # Whatever is broken here, the other lines are wanted.
            failed = True
            text = f"FAILED: {error if isinstance(error, Error) else repr(error)}"
        print(f"{label:12}{printable(text)}", flush=True)
    if failed:
        sys.exit(1)


def _version() -> str:
    python = f"Python {platform.python_version()} ({sys.executable})"
    return f"h5prefetch {__version__}, {python}, {platform.platform()}"


def _packages() -> str:
    import h5py

    found = [f"HDF5 {h5py.version.hdf5_version}"]
    for name in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            found.append(f"{name} {metadata.version(name)}")
    return ", ".join(found)


def _machine() -> str:
    whole = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    memory = f"{format_size(machine.memory_limit())} of {format_size(whole)} of memory"
    return f"this job may use {machine.cores()} of {os.cpu_count()} cores, and {memory}"


def _limits() -> str:
    limits = {name: (resource.getrlimit(kind)[0], show) for name, (kind, show) in _LIMITS.items()}
    return ", ".join(
        f"{name} {'unlimited' if limit == resource.RLIM_INFINITY else show(limit)}"
        for name, (limit, show) in limits.items()
    )


def _settings() -> str:
    names = sorted(name for name in os.environ if name.startswith("H5PREFETCH_"))
    return " ".join(f"{name}={os.environ[name]}" for name in names) or "the defaults"


def _gpus() -> str:
    from h5prefetch.gpu.cuda import Gpu

    try:
        return ", ".join(f"{gpu} with {format_size(gpu.total_memory)}" for gpu in Gpu.all())
    except (DeviceError, MissingPackageError) as error:
        return str(error)


def _status() -> Any:
    """Of the daemon that a job would use, which is started if need be."""
    from h5prefetch.client.endpoint import Endpoint, fetch_status

    with contextlib.closing(Endpoint.find(None).connect()) as connection:
        return fetch_status(connection.path)


def _daemon() -> str:
    status = _status()
    kind = "no service; a job starts its own" if status.private else f"a service on {status.socket}"
    return (
        f"{kind}, version {status.version}, with {format_size(status.host_bytes_limit)} of memory "
        f"and {status.threads} threads, reading with {status.backend}"
    )


def _disk_cache() -> str:
    status = _status()
    if status.disk_off:
        return f"off: {status.disk_off}"
    used, limit = format_size(status.disk_bytes_used), format_size(status.disk_bytes_limit)
    return f"{used} of {limit} in {status.disk_folder} ({machine.file_system(status.disk_folder)})"


def _read() -> str:
    """Through a private daemon, since a service may not see the temporary folder."""
    import h5py
    import numpy as np

    from h5prefetch import Dataset, Index, Loader
    from h5prefetch.client.endpoint import Endpoint

    values = np.random.default_rng(0).integers(0, 100, (_ROWS, 256), np.int32)
    with contextlib.closing(Endpoint(None).connect()) as connection:
        socket = connection.path
    with tempfile.TemporaryDirectory(prefix="h5prefetch-doctor-") as folder:
        path = os.path.join(folder, "test.h5")
        with h5py.File(path, "w") as file:
            file.create_dataset("x", data=values, compression="gzip")
        began, data = time.perf_counter(), Dataset(path, ("x", Index()), socket=socket)
        with Loader(data, 64, shuffle=True, seed=0, shard=(0, 1), timeout=60) as loader:
            right = sum(int((x == values[rows]).all(axis=1).sum()) for x, rows in loader)
    if right != _ROWS:
        raise DamagedError(f"only {right} of {_ROWS} rows were right; please report it")
    return f"{right:,} shuffled gzip rows came back right, in {time.perf_counter() - began:.2f} s"
