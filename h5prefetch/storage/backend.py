"""Chooses between the `preadv` and kvikio readers. kvikio is the default only where it can win."""

import contextlib
import dataclasses
import os
from typing import Literal

from h5prefetch.errors import ConfigError, DamagedError
from h5prefetch.gpu import driver
from h5prefetch.native import runs
from h5prefetch.storage import kvikio_library
from h5prefetch.storage.kvikio_reader import KvikioReader, given_up
from h5prefetch.storage.reader import PosixReader, Reader
from h5prefetch.storage.stamps import stamp_of
from h5prefetch.system import libc

_DIRECT_ROW_BYTES = 256 << 10
"""A future takes some 25 µs of one thread, so smaller rows come faster by way of the host."""


@dataclasses.dataclass(frozen=True)
class Backend:
    """The readers in use."""

    host: Reader
    device: KvikioReader | None
    """Without one, data for a GPU is read into host memory and copied."""
    choice: str
    forced: bool = False

    @property
    def least_device_row(self) -> int | None:
        """The size from which rows go straight to a GPU, if any do. This starts cuFile."""
        if self.device is None or (kvikio_library.start_cufile() is None and not self.forced):
            return None
        return 0 if self.forced else _DIRECT_ROW_BYTES

    @property
    def reason(self) -> str:
        """Which is in use and why, in plain words."""
        return "; ".join([self.choice, *given_up.values()])

    def close(self) -> None:
        self.host.close()
        if self.device is not None:
            self.device.close()


def choose(backend: Literal["auto", "kvikio", "posix"], max_open: int, threads: int) -> Backend:
    """The readers for an `[io] backend` setting. This creates no CUDA context.

    Raises:
        ConfigError: kvikio was asked for, and does not work.
    """
    posix = PosixReader(max_open)
    runs.set_depth(threads)
    if backend == "posix":
        return Backend(posix, None, "posix, as configured")
    obstacle = kvikio_library.absence()
    if not (obstacle or backend == "kvikio" or kvikio_library.may_have_gds()):
        obstacle = "kvikio is faster only with GPUDirect Storage, and nvidia-fs is not loaded"
    trial = obstacle or _bounded_trial(max_open, threads)
    if isinstance(trial, str):
        if backend == "kvikio":
            raise ConfigError(f'[io] backend is "kvikio", but {trial}; or set it to "auto"')
        return Backend(posix, None, f"posix, because {trial}")
    if backend == "kvikio":
        return Backend(trial, trial, "kvikio, as configured", forced=True)
    return Backend(posix, trial, "posix, and kvikio for large rows that go to a GPU")


def _bounded_trial(max_open: int, threads: int) -> KvikioReader | str:
    """A proven reader, or else what went wrong. A broken driver can block for ever."""
    seconds = kvikio_library.START_SECONDS
    try:
        return driver.in_background(lambda: _trial(max_open, threads)).result(seconds)
    except TimeoutError:
        return f"kvikio did not finish a trial read in {seconds:.0f} s: check nvidia-smi"
    except Exception as error:
        return f"kvikio failed a trial read ({error})"


def _trial(max_open: int, threads: int) -> KvikioReader:
    reader, data, found = KvikioReader(max_open, threads), os.urandom(4096), bytearray(4096)
    kvikio_library.tune()
    # In memory, because a service may have nowhere to write.
    with open(libc.memory_file("h5prefetch-trial"), "wb", 0) as file:
        file.write(data)
        stamp = stamp_of(b"/proc/self/fd/%d" % file.fileno(), os.fstat(file.fileno()))
        with contextlib.closing(reader):
            for cause in reader.attempt({0: (stamp, [0], [found])}).values():
                raise DamagedError(cause)
    if found != data:
        raise DamagedError("it returned the wrong bytes")
    return reader
