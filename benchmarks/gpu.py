"""Shuffled batches into GPU memory, beside torch's own way: `python -m benchmarks.gpu`.

It needs a real GPU, torch with CUDA, and the `cuda12` or `cuda13` extra.
"""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch

import h5prefetch
from benchmarks import daemon
from h5prefetch.gpu.cuda import Gpu
from h5prefetch.model.sizes import parse_size

_IMAGE = (3, 256, 256)
_IMAGE_BYTES = int(np.prod(_IMAGE))
_BATCH = 128
_WARM_EPOCHS, _TIMED_EPOCHS = 2, 3
"""The second epoch is planned before the first has filled the caches."""


class Rows(torch.utils.data.Dataset[Any]):
    """The usual way: each worker opens the file, and reads one row at a time."""

    def __init__(self, file: Path, path: str, rows: int) -> None:
        self._file, self._path, self._rows = file, path, rows
        self._dataset: Any = None

    def __len__(self) -> int:
        return self._rows

    def __getitem__(self, index: int) -> Any:
        if self._dataset is None:
            self._dataset = h5py.File(self._file)[self._path]
        return self._dataset[index]


def make(file: Path, rows: int) -> None:
    """Images whose first byte is their number, modulo 256, stored plainly and with gzip."""
    rng = np.random.default_rng(0)
    with h5py.File(file, "w") as opened:
        raw = opened.create_dataset("raw", (rows, *_IMAGE), "u1")
        options = {"chunks": (1, *_IMAGE), "compression": "gzip", "compression_opts": 1}
        packed = opened.create_dataset("gzip", raw.shape, "u1", **options)
        for start in range(0, rows, _BATCH):
            images = rng.integers(0, 16, (_BATCH, *_IMAGE), np.uint8)
            images[:, 0, 0, 0] = np.arange(start, start + _BATCH) % 256
            raw[start : start + _BATCH] = packed[start : start + _BATCH] = images


def bandwidth() -> float:
    """Bytes a second from page-locked memory to the GPU, at best."""
    source = torch.zeros(256 << 20, dtype=torch.uint8, pin_memory=True)
    target, times = source.to("cuda"), []
    for _ in range(10):
        torch.cuda.synchronize()
        start = time.perf_counter()
        target.copy_(source, non_blocking=True)
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return source.numel() / min(times)


def rate(loader: Iterable[Any], rows: int) -> float:
    """Bytes a second that reach the GPU. A small kernel reads every batch, as a check."""
    seconds = []
    for _ in range(_WARM_EPOCHS + _TIMED_EPOCHS):
        start, total = time.perf_counter(), torch.zeros((), dtype=torch.int64, device="cuda")
        for batch in loader:
            total += batch.to("cuda", non_blocking=True)[:, 0, 0, 0].sum()
        if total.item() != (np.arange(rows) % 256).sum():
            raise SystemExit("an epoch did not have each row once")
        seconds.append(time.perf_counter() - start)
    return rows * _IMAGE_BYTES * _TIMED_EPOCHS / sum(seconds[_WARM_EPOCHS:])


def peer_rate(file: Path, path: str, rows: int) -> float:
    """With the best of a few numbers of workers."""
    cores = len(os.sched_getaffinity(0))
    options = {"shuffle": True, "pin_memory": True, "persistent_workers": True}
    loaders = (
        torch.utils.data.DataLoader(Rows(file, path, rows), _BATCH, num_workers=workers, **options)
        for workers in {min(4, cores), min(16, cores)}
    )
    return max(rate(loader, rows) for loader in loaders)


@contextlib.contextmanager
def serving(folder: Path, host: int, device: int) -> Iterator[str]:
    """The socket of a new daemon with these budgets."""
    socket = str(folder / "daemon.sock")
    command = [str(Path(sys.executable).with_name("h5prefetchd")), "--socket", socket]
    command += ["--host-cache", str(host), "--device-cache", str(device)]
    with subprocess.Popen(command, env=daemon.environment()) as process:
        try:
            daemon.Daemon(process, socket).await_start()
            yield socket
        finally:
            process.terminate()


def own_rates(file: Path, path: str, rows: int) -> Iterator[tuple[str, float]]:
    nbytes, ring = rows * _IMAGE_BYTES, 20 * _BATCH * _IMAGE_BYTES
    for name, device_cache, options in (
        ("pin_memory=True", ring, {"pin_memory": True}),
        ('device="cuda", data past the device cache', ring, {"device": "cuda"}),
        ('device="cuda", data in the device cache', nbytes + ring, {"device": "cuda"}),
    ):
        with serving(file.parent, 2 * nbytes, device_cache) as socket:
            data = h5prefetch.Dataset(file, path, socket=socket)
            with h5prefetch.Loader(data, _BATCH, True, output="torch", **options) as loader:
                yield name, rate(loader, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", default="2GiB", help="of each dataset; at least 1GiB")
    rows = max(parse_size(parser.parse_args().size), 1 << 30) // _IMAGE_BYTES // _BATCH * _BATCH
    try:
        gpu = Gpu.find("cuda", "torch")
    except h5prefetch.Error as error:
        raise SystemExit(str(error)) from None
    link = bandwidth()
    print(f"{gpu.name}: {link / 1e9:.1f} GB/s from page-locked host memory\n")
    print("| Storage | Loader | GB/s | Of that bandwidth | Times the peer |")
    print("| --- | --- | ---: | ---: | ---: |")
    with tempfile.TemporaryDirectory(prefix="h5prefetch-bench-") as folder:
        make(file := Path(folder, "images.h5"), rows)
        for path in ("raw", "gzip"):
            peer = peer_rate(file, path, rows)
            for name, each in [("torch DataLoader", peer), *own_rates(file, path, rows)]:
                figures = f"{each / 1e9:.2f} | {each / link:.0%} | {each / peer:.1f}"
                print(f"| {path} | {name} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
