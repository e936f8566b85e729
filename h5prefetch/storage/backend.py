"""Chooses between the `preadv` and kvikio readers, by trying them."""

import dataclasses
import os
import threading
import time
from concurrent.futures import Future
from typing import Literal

import numpy as np

from h5prefetch.errors import ConfigError, DamagedError
from h5prefetch.model import libc
from h5prefetch.model.layout import Stamp
from h5prefetch.native import runs
from h5prefetch.storage import kvikio_library, standby
from h5prefetch.storage.kvikio_reader import KvikioReader
from h5prefetch.storage.posix_reader import PosixReader
from h5prefetch.storage.reader import Reader
from h5prefetch.storage.stamps import stamp_of

_TRIAL_READS, _TRIAL_BYTES, _TRIAL_ROUNDS = 16, 64 << 10, 5
_TRIAL_SECONDS = 20.0


@dataclasses.dataclass(frozen=True)
class Backend:
    """The readers in use."""

    host: Reader
    device: Reader | None
    """Without one, data for a GPU is read into host memory and copied."""
    choice: str

    @property
    def reason(self) -> str:
        """Which is in use and why, in plain words."""
        return "; ".join([self.choice, *standby.notices()])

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
    trial = kvikio_library.absence() or _bounded_trial(posix, max_open, threads)
    if isinstance(trial, str):
        if backend == "kvikio":
            raise ConfigError(f'[io] backend is "kvikio", but {trial}; or set it to "auto"')
        return Backend(posix, None, f"posix, because {trial}")
    kvikio, ratio = standby.WithStandby(trial[0], posix), trial[1]
    if backend == "kvikio":
        return Backend(kvikio, kvikio, "kvikio, as configured")
    measured = f"its host reads took {ratio:.2f} times as long as posix's"
    if ratio <= 1:
        return Backend(kvikio, kvikio, f"kvikio: {measured}")
    return Backend(posix, kvikio, f"posix for host memory, kvikio for GPU memory: {measured}")


def _bounded_trial(posix: Reader, max_open: int, threads: int) -> tuple[Reader, float] | str:
    """A proven reader and its time relative to posix, or else what went wrong."""
    outcome: Future[tuple[Reader, float] | str] = Future()

    def attempt() -> None:
        try:
            kvikio = KvikioReader(max_open, threads)
            kvikio_library.shrink_bounce_buffers()
            outcome.set_result((kvikio, _trial(kvikio, posix)))
        except Exception as error:
            outcome.set_result(f"kvikio failed a trial read ({error})")

    # A broken driver can block for ever, and such a thread must not keep the process alive.
    threading.Thread(target=attempt, name="h5prefetch-trial", daemon=True).start()
    try:
        return outcome.result(_TRIAL_SECONDS)
    except TimeoutError:
        return f"kvikio did not finish a trial read in {_TRIAL_SECONDS:.0f} s: check nvidia-smi"


def _trial(kvikio: Reader, posix: Reader) -> float:
    data = os.urandom(_TRIAL_READS * _TRIAL_BYTES)
    # In memory, because a service may have nowhere to write.
    with open(libc.memory_file("h5prefetch-trial"), "wb") as file:
        file.write(data)
        file.flush()
        stamp = stamp_of(b"/proc/self/fd/%d" % file.fileno(), os.fstat(file.fileno()))
        return _best_seconds(kvikio, stamp, data) / _best_seconds(posix, stamp, data)


def _best_seconds(reader: Reader, file: Stamp, expected: bytes) -> float:
    target = np.zeros((_TRIAL_READS, _TRIAL_BYTES), np.uint8)
    # Backwards, so that no reader can merge neighbours, which a shuffle seldom has.
    offsets, buffers = range(0, len(expected), _TRIAL_BYTES)[::-1], list(target[::-1])
    times = []
    try:
        for _ in range(_TRIAL_ROUNDS):
            start = time.perf_counter()
            reader.read(file, offsets, buffers)
            times.append(time.perf_counter() - start)
    finally:
        reader.close()
    if target.tobytes() != expected:
        raise DamagedError(f"{reader.name} returned the wrong bytes")
    return min(times)
