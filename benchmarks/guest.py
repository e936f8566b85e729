"""What checking a guest's rights adds to a start: `python -m benchmarks.guest`, as root.

The owner and a guest each take a first batch from many files, from a fresh service.
"""

import argparse
import multiprocessing
import os
import shutil
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import h5py
import numpy as np

import h5prefetch
from benchmarks.daemon import running

_GUEST = 54321


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=100_000)
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name)).chmod(0o755)
        with h5py.File(folder / "0.h5", "w") as file:
            file["data"] = np.ones((8, 16), np.float32)
        for number in range(1, args.files):
            shutil.copyfile(folder / "0.h5", folder / f"{number}.h5")
        (folder / "c.toml").write_text(f'[server]\nallow_groups = [{_GUEST}]\nroots = ["."]')
        runs = [[_start(folder, uid) for uid in (0, _GUEST)] for _ in range(args.runs)]
    for figure, unit in enumerate(("seconds", "CPU seconds of the daemon and its workers")):
        owner, guest = (statistics.median(run[who][figure] for run in runs) for who in (0, 1))
        print(f"{unit}: owner {owner:.2f}, guest {guest:.2f}, ratio {guest / owner:.2f}")


def _start(folder: Path, uid: int) -> tuple[float, float]:
    with (
        running(64 << 20, "--config", str(folder / "c.toml")) as daemon,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as client,
    ):
        os.chmod(os.path.dirname(daemon.socket), 0o755)
        # The first loads the client's modules, which may lie where the guest cannot read.
        client.submit(_first_batch, folder / "0.h5", daemon.socket, 0).result()
        before = daemon.cpu_seconds()
        seconds = client.submit(_first_batch, folder / "*.h5", daemon.socket, uid).result()
        return seconds, daemon.cpu_seconds() - before


def _first_batch(files: Path, socket: str, uid: int) -> float:
    os.setgid(uid)
    os.setuid(uid)
    start = time.perf_counter()
    with h5prefetch.Loader(h5prefetch.Dataset(files, "data", socket=socket), 64, True) as batches:
        next(iter(batches))
        return time.perf_counter() - start


if __name__ == "__main__":
    main()
