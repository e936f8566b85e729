"""A real `h5prefetchd` for one measurement, and the timing of epochs through it."""

import contextlib
import itertools
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from benchmarks.timing import check, time_epoch
from benchmarks.workloads import SEED, Workload
from h5prefetch import Index, Loader  # Now, since no peer is timed importing either.
from h5prefetch.client.endpoint import fetch_status
from h5prefetch.errors import DaemonError
from h5prefetch.model.status import Status

_START_SECONDS = 30
_SAMPLE_SECONDS = 0.5
_CHECKED_BATCHES = 3


def environment() -> dict[str, str]:
    """Our variables, without the settings of a daemon that the user may have."""
    foreign = ("H5PREFETCH_", "NOTIFY_SOCKET")
    return {name: value for name, value in os.environ.items() if not name.startswith(foreign)}


class Daemon:
    def __init__(self, process: subprocess.Popen[bytes], socket: str) -> None:
        self.pid = process.pid
        self.socket = socket
        self._process = process
        self._peak = 0

    def status(self) -> Status:
        return fetch_status(self.socket)

    def peak_bytes(self) -> int:
        """The most yet seen of the summed high-water marks of the daemon and its living workers."""
        self._peak = max(self._peak, sum(_high_water(each.pid) for each in self._family()))
        return self._peak

    def cpu_seconds(self) -> float:
        return sum(map(_cpu_seconds, self._family()))

    def await_start(self) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(DaemonError):
                self.status()
                return self._await_rest(deadline)
            time.sleep(0.02)
        raise DaemonError("the daemon did not start")

    def watch_memory(self, stop: threading.Event) -> None:
        # Workers come and go, and take their marks with them.
        while not stop.wait(_SAMPLE_SECONDS):
            with contextlib.suppress(psutil.NoSuchProcess):
                self.peak_bytes()

    def _await_rest(self, deadline: float) -> None:
        """Until its worker has imported h5py, which no peer is timed doing either."""
        before = None
        while before != (before := self.cpu_seconds()) and time.monotonic() < deadline:
            time.sleep(0.1)

    def _family(self) -> list[psutil.Process]:
        process = psutil.Process(self.pid)
        return [process, *process.children(recursive=True)]


@contextlib.contextmanager
def running(
    budget: int, *flags: str, disk: int = 0, preload: str = "", **variables: str
) -> Iterator[Daemon]:
    """A daemon at rest, with empty caches of these sizes. Its log is shown if anything fails.

    `preload` names a C file of this folder, which is built and loaded into it before all else.
    """
    with tempfile.TemporaryDirectory(prefix="h5prefetch-bench-") as name:
        folder = Path(name)
        sizes = "--host-cache", str(budget), "--disk-cache", str(disk)
        if preload:
            variables["LD_PRELOAD"] = _build(preload, folder)
        process = _launch(folder, [*sizes, *flags], variables)
        daemon, stop = Daemon(process, str(folder / "daemon.sock")), threading.Event()
        try:
            daemon.await_start()
            threading.Thread(target=daemon.watch_memory, args=(stop,), daemon=True).start()
            yield daemon
        except Exception:
            print((folder / "log").read_text(errors="replace"), file=sys.stderr)
            raise
        finally:
            stop.set()
            _end(process)


@dataclass
class Run:
    """Whole epochs from an empty cache."""

    workload: Workload
    seconds: list[float]
    """Each epoch's time. The first includes making the `Dataset` and the `Loader`."""
    decodes: list[int]
    """The daemon's count of decodes at the end of each epoch, reading ahead included."""
    peak_bytes: int

    def rate(self, epochs: slice = slice(None)) -> float:
        return self.workload.samples * len(self.seconds[epochs]) / sum(self.seconds[epochs])

    @property
    def decodes_per_chunk(self) -> float | None:
        chunks = self.workload.chunks
        return self.decodes[-1] / chunks / len(self.seconds) if chunks else None


def run_epochs(daemon: Daemon, workload: Workload, epochs: int = 2, **options: Any) -> Run:
    seconds: list[float] = []
    decodes: list[int] = []
    start = time.perf_counter()
    with loader(workload, daemon.socket, **options) as batches:
        for _ in range(epochs):
            time_epoch(batches, workload.samples)
            # The clock runs on between epochs, because the daemon works on.
            seconds.append(time.perf_counter() - start - sum(seconds))
            decodes.append(daemon.status().chunks_decoded)
        return Run(workload, seconds, decodes, daemon.peak_bytes())


def loader(workload: Workload, socket: str, *more: Any, **options: Any) -> Any:
    options = {"batch_size": workload.batch, "shuffle": True, "seed": SEED, **options}
    return Loader(workload.dataset(socket, *more), **options)


def check_batches(daemon: Daemon, workload: Workload, **options: Any) -> None:
    with loader(workload, daemon.socket, Index(), **options) as batches:
        for *batch, samples in itertools.islice(batches, _CHECKED_BATCHES):
            check(workload, "h5prefetch", samples, batch)


def _build(source: str, folder: Path) -> str:
    library = str(folder / "preloaded.so")
    command = [os.environ.get("CC", "cc"), "-shared", "-fPIC", "-O2", "-o", library]
    subprocess.run([*command, Path(__file__).with_name(source), "-ldl"], check=True)
    return library


def _launch(folder: Path, flags: list[str], variables: dict[str, str]) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-P", "-c", "from h5prefetch.cli.daemon import main; main()"]
    command += ["--socket", str(folder / "daemon.sock"), *flags]
    with open(folder / "log", "wb") as log:
        return subprocess.Popen(command, stdout=log, stderr=log, env=environment() | variables)


def _end(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    try:
        process.wait(timeout=10)
    except subprocess.TimeoutExpired:
        print("the daemon ignored SIGTERM for 10 seconds, and was killed", file=sys.stderr)
        process.kill()
        process.wait()


def _cpu_seconds(process: psutil.Process) -> float:
    with contextlib.suppress(psutil.NoSuchProcess):
        return sum(process.cpu_times()[:2])
    return 0.0


def _high_water(pid: int) -> int:
    with contextlib.suppress(OSError):
        if mark := re.search(r"VmHWM:\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text()):
            return int(mark[1]) * 1024
    return 0
