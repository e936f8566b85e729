"""Kills clients and the daemon at random under load, and looks for wrong rows and for leaks.

    python -m benchmarks.soak [--clients 16] [--kills 200] [--seed 0] [--minutes 0]

Every client checks every element of every batch, and that it comes in its sampler's order.
Then the random programs of tests/differential run for so many minutes.
"""

import argparse
import contextlib
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from h5prefetch import Dataset, Error, Loader
from h5prefetch.client.endpoint import fetch_status

ROWS, WIDTH = 8192, 1024
BUDGET = 64 << 20
_ONLY_FOR_H5PY = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
_ONLY_FOR_H5PY.set_filter(h5py.h5z.FILTER_NBIT)
STORAGE: dict[str, dict[str, Any]] = {
    "gzip": {"chunks": (32, WIDTH), "compression": "gzip"},
    "tiled": {"chunks": (64, WIDTH // 4), "compression": "lzf", "shuffle": True},
    "contiguous": {},
    "fallback": {"chunks": (32, WIDTH), "dcpl": _ONLY_FOR_H5PY},
}
DAEMON_SHARE = 0.2
"""Of the kills."""
PATIENCE_SECONDS = 120


class Usage(NamedTuple):
    descriptors: int
    segments: int
    window_bytes: int


class SoakError(Exception):
    pass


def values(rows: Any) -> Any:
    return (rows[:, None] + np.arange(WIDTH) % 7).astype(np.int32)


def train(path: Path, socket: str, seed: int, checked: Any, index: int) -> None:
    """One client, until it is killed. A wrong row ends it with an exception."""
    rng = np.random.default_rng(seed)
    while True:
        with contextlib.suppress(ConnectionError):  # At first, the daemon may be restarting.
            data = Dataset(path, (str(rng.choice(list(STORAGE))), "id"), socket=socket)
            break
        time.sleep(0.05)
    order, size = np.arange(ROWS), int(rng.integers(4, 64))
    loader = Loader(data, size, sampler=order)
    while True:
        rng.shuffle(order)
        seen, kept = 0, []
        for x, ids in loader:
            kept = [*kept[-2:], (x, ids, order[seen : seen + size])]
            # The oldest is checked again, since it may have outlived its daemon.
            for got, numbers, rows in (kept[0], kept[-1]):
                if not (np.array_equal(numbers, rows) and np.array_equal(got, values(rows))):
                    raise SoakError(f"wrong rows near sample {seen} with seed {seed}")
            seen += len(ids)
            checked[index] += len(ids)
            time.sleep(0.005)
        if seen != ROWS:
            raise SoakError(f"an epoch had {seen} rows with seed {seed}")


class Soak:
    def __init__(self, folder: Path, clients: int, seed: int) -> None:
        self.random, self.folder = random.Random(seed), folder
        self.path, self.socket = folder / "data.h5", str(folder / "d.sock")
        self.context = multiprocessing.get_context("fork")
        self.checked = self.context.RawArray("q", clients)
        self.clients: dict[int, Any] = {}
        self.daemon: subprocess.Popen[bytes] | None = None
        self.workers: set[int] = set()
        self.daemon_kills = self.peak = 0
        with h5py.File(self.path, "w") as file:
            file["id"] = np.arange(ROWS)
            for name, options in STORAGE.items():
                file.create_dataset(name, data=values(np.arange(ROWS)), **options)

    def run(self, kills: int) -> None:
        self.start_daemon()
        idle = self.usage()
        for index in range(len(self.checked)):
            self.start_client(index)
        for _ in range(kills):
            self.await_progress([self.random.choice(list(self.clients))])
            time.sleep(self.random.uniform(0, 0.1))
            if self.random.random() < DAEMON_SHARE:
                self.daemon_kills += 1
                self.stop_daemon(signal.SIGKILL)
                self.start_daemon()
            else:
                index = self.random.choice(list(self.clients))
                self.kill_client(index)
                self.start_client(index)
        self.await_progress(list(self.clients))
        for index in list(self.clients):
            self.kill_client(index)
        self.wait(lambda: self.is_back_to(idle), "the daemon to give everything back")
        self.stop_daemon(signal.SIGTERM)
        self.wait(lambda: not any(map(_is_alive, self.workers)), "every worker to end")
        if left := set(os.listdir(self.folder)) - {"data.h5", "log"}:
            raise SoakError(f"files were left behind: {left}")

    def start_daemon(self) -> None:
        def answers() -> bool:
            with contextlib.suppress(Error):
                return bool(fetch_status(self.socket))
            return False

        command = [sys.executable, "-m", "h5prefetch.cli.daemon", "--socket", self.socket]
        with open(self.folder / "log", "ab") as log:
            self.daemon = subprocess.Popen([*command, "--host-cache", str(BUDGET)], stderr=log)
        self.wait(answers, "the daemon to start")

    def stop_daemon(self, number: int) -> None:
        assert self.daemon is not None
        self.check_processes()
        workers = _children(self.daemon.pid)
        self.workers.update(workers)
        peak = sum(map(_peak_bytes, [self.daemon.pid, *workers]))
        self.peak = max(self.peak, peak)
        self.daemon.send_signal(number)
        self.daemon.wait()
        self.daemon = None
        if peak > 1.1 * BUDGET + ((150 + 50 * len(workers)) << 20):
            raise SoakError(f"the daemon and {len(workers)} workers took {peak >> 20} MiB")
        if "Traceback" in (log := (self.folder / "log").read_text()):
            raise SoakError(f"the daemon met an internal error:\n{log}")

    def start_client(self, index: int) -> None:
        arguments = self.path, self.socket, self.random.getrandbits(32), self.checked, index
        self.clients[index] = self.context.Process(target=train, args=arguments)
        self.clients[index].start()

    def kill_client(self, index: int) -> None:
        self.check_processes()
        client = self.clients.pop(index)
        client.kill()
        client.join()
        client.close()

    def await_progress(self, indices: list[int]) -> None:
        before = list(self.checked)
        self.wait(lambda: all(self.checked[i] > before[i] for i in indices), "clients to go on")

    def usage(self) -> Usage:
        assert self.daemon is not None
        names = []
        for link in Path(f"/proc/{self.daemon.pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                names.append(os.readlink(link))
        # The disk cache keeps its files, which have no name, for the next client.
        names = [name for name in names if not Path(name).name.startswith("#")]
        # Each worker has a socket and a buffer, and more of them start under load.
        descriptors = len(names) - 2 * len(_children(self.daemon.pid))
        segments = sum("memfd:" in name and "h5prefetch-worker" not in name for name in names)
        return Usage(descriptors, segments, fetch_status(self.socket).window_bytes)

    def is_back_to(self, idle: Usage) -> bool:
        return all(now <= then for now, then in zip(self.usage(), idle, strict=True))

    def check_processes(self) -> None:
        if self.daemon is not None and self.daemon.poll() is not None:
            raise SoakError(f"the daemon ended by itself:\n{(self.folder / 'log').read_text()}")
        if not all(client.is_alive() for client in self.clients.values()):
            raise SoakError("a client failed, as its traceback above says")

    def wait(self, condition: Callable[[], bool], what: str) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not condition():
            self.check_processes()
            if time.monotonic() > deadline:
                raise SoakError(f"gave up waiting for {what}")
            time.sleep(0.01)

    def close(self) -> None:
        for client in self.clients.values():
            client.kill()
            client.join()
        if self.daemon is not None:
            self.daemon.kill()
            self.daemon.wait()


def _stat(pid: int | str) -> list[str]:
    """A process's state and parent. One that has gone counts as a zombie."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[:2]
    except OSError:
        return ["Z", "0"]


def _is_alive(pid: int) -> bool:
    return _stat(pid)[0] != "Z"


def _children(pid: int) -> list[int]:
    pids = filter(str.isdecimal, os.listdir("/proc"))
    return [int(each) for each in pids if _stat(each)[1] == str(pid)]


def _peak_bytes(pid: int) -> int:
    with contextlib.suppress(OSError, IndexError):
        return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) << 10
    return 0


def kill_at_random(clients: int, kills: int, seed: int) -> bool:
    with (
        tempfile.TemporaryDirectory(prefix="h5p-soak-") as folder,
        contextlib.closing(Soak(Path(folder), clients, seed)) as soak,
    ):
        try:
            soak.run(kills)
        except SoakError as error:
            print(f"FAILED: {error}", file=sys.stderr)
            return False
    print(f"{clients} clients, {kills} kills ({soak.daemon_kills} of the daemon)")
    print(f"{sum(soak.checked):,} rows checked, none wrong")
    print(f"daemon and workers peaked at {soak.peak >> 20} MiB on a budget of {BUDGET >> 20} MiB")
    print("no descriptor, process, window memory or socket left behind", flush=True)
    return True


def run_programs(minutes: float, seed: int) -> bool:
    folder = Path(__file__).parents[1] / "tests" / "differential"
    command = [sys.executable, str(folder), "--minutes", str(minutes), "--seed", str(seed)]
    with subprocess.Popen(command) as process:
        while True:
            # Ctrl-C reaches it too, and it needs a moment to clean up and to print its counts.
            with contextlib.suppress(KeyboardInterrupt):
                return not process.wait()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--kills", type=int, default=200, help="0 leaves this part out")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--minutes", type=float, default=0, help="of random programs")
    args = parser.parse_args()
    passed = not args.kills or kill_at_random(args.clients, args.kills, args.seed)
    if args.minutes:
        passed &= run_programs(args.minutes, args.seed)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
