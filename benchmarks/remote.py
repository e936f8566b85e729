"""The section on remote files."""

import contextlib
import copy
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.daemon import check_batches, run_epochs, running
from benchmarks.options import Options
from benchmarks.report import MIB, Row
from benchmarks.workloads import Workload

_LEAST_BUDGET = 12 * MIB
_DISK_FACTOR = 4
"""Room for the stored bytes and the decoded ones."""


class Server:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        command = [sys.executable, Path(__file__).with_name("slow_server.py"), folder]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._port = int(self._process.stdout.readline())

    def url(self, file: str) -> str:
        return f"http://127.0.0.1:{self._port}/{Path(file).relative_to(self._folder)}"

    def serving(self, workload: Workload) -> Workload:
        """The same workload, which h5prefetch reads from this server."""
        served = copy.copy(workload)
        served.pattern = lambda: [*map(self.url, workload.files)]
        return served

    def sent(self) -> int:
        """The bytes since the last call."""
        self._process.stdin.write(b"\n")
        self._process.stdin.flush()
        return int(self._process.stdout.readline())

    def close(self) -> None:
        self._process.communicate()


def remote(options: Options) -> Iterator[Row]:
    """Remote files: a server on loopback that waits 30 ms before each reply

    Samples a second over two whole epochs of a uniform shuffle, opening included, with memory for a
    quarter of the data and a disk cache in a new folder. `local` is the same run from the file.
    `fetched` is in multiples of the files' size, and `again` is that of a second daemon with the
    same folder. The server shares the cores. Each peer is h5py under torch's `DataLoader`, with its
    best block size and workers, timed for some seconds with opening left out.
    """
    with contextlib.closing(Server(options.folder)) as server:
        for workload in options.workloads("tiles", "rows", "files"):
            yield _row(workload, server, options)


def _row(workload: Workload, server: Server, options: Options) -> Row:
    budget, served = max(workload.nbytes // 4, _LEAST_BUDGET), server.serving(workload)
    disk = _DISK_FACTOR * workload.nbytes
    stored = sum(Path(file).stat().st_size for file in workload.files)
    with _folder() as flags, running(budget, *flags, disk=disk) as daemon:
        local = run_epochs(daemon, workload).rate()
    server.sent()
    with _folder() as flags:
        with running(budget, *flags, disk=disk) as daemon:
            run, fetched = run_epochs(daemon, served), server.sent()
            check_batches(daemon, served)
        with running(budget, *flags, disk=disk) as daemon:
            began = time.perf_counter()
            served.dataset(daemon.socket)
            opening = time.perf_counter() - began
            run_epochs(daemon, served, 1)
            again = server.sent()
    row: Row = {"workload": workload.name, "h5prefetch": run.rate(), "local": local}
    row |= {"of local": run.rate() / local, "fetched": fetched / stored, "again": again / stored}
    row |= {"reopening s": opening, "peak MiB": run.peak_bytes / MIB}
    if options.peers:
        from benchmarks import remote_peers

        rates = remote_peers.best_rates(workload, server.url, budget, options.peer_seconds)
        row |= rates | {"vs best peer": run.rate() / max(rates.values())}
    return row


@contextlib.contextmanager
def _folder() -> Iterator[tuple[str, str]]:
    with tempfile.TemporaryDirectory(prefix="h5prefetch-bench-") as name:
        yield "--cache-dir", name
