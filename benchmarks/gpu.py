"""Shuffled batches into GPU memory, beside torch's own way: `python -m benchmarks.gpu`.

It needs a GPU, torch with CUDA, and the `cuda12` or `cuda13` extra. On the tests' stand-in driver
it runs as a rehearsal, and no figure means anything.
"""

import argparse
import contextlib
import importlib
import itertools
import os
import tempfile
import time
import traceback
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np

import h5prefetch
from benchmarks import daemon
from h5prefetch.gpu.cuda import DEFAULT_STREAM, Gpu
from h5prefetch.gpu.device_array import DeviceArray
from h5prefetch.model.sizes import parse_size
from h5prefetch.system import machine

_KINDS = 251
"""Rows repeat after so many, and every row begins and ends with its label."""
_BATCHES = 80
"""In an epoch. A batch is 24 MiB at the default size."""
_STEP_SECONDS = 0.01
_PEER = "DataLoader(pin_memory=True)"


@dataclass
class Data:
    name: str
    file: Path
    row_bytes: int
    batch: int
    gzip: bool = False

    def __len__(self) -> int:
        return self.batch * _BATCHES

    def __getitem__(self, index: int) -> Any:
        """The usual way: each worker opens the file, and reads one row at a time."""
        if not hasattr(self, "_opened"):
            file = h5py.File(self.file)
            self._opened = file["x"], file["y"][:]
        return self._opened[0][index], self._opened[1][index]

    @property
    def batch_bytes(self) -> int:
        return self.batch * self.row_bytes

    def write(self) -> None:
        rows = np.random.default_rng(0).integers(0, 16, (_KINDS, self.row_bytes), np.uint8)
        rows[:, 0] = rows[:, -1] = np.arange(_KINDS)
        options = {"chunks": (1, self.row_bytes), "compression": "gzip"} if self.gzip else {}
        with h5py.File(self.file, "w") as file:
            file["y"] = np.arange(len(self)) % _KINDS
            x = file.create_dataset("x", (len(self), self.row_bytes), "u1", **options)
            if self.gzip:
                chunks = [zlib.compress(row, 1) for row in rows[: len(self)]]
                for row in range(len(self)):
                    x.id.write_direct_chunk((row, 0), chunks[row % _KINDS])
            else:
                for start in range(0, len(self), _KINDS):
                    x[start : start + _KINDS] = rows[: len(self) - start]


class Trainer:
    """Takes each batch to the GPU and checks it there. A busy one then multiplies matrices."""

    output, host_output = "torch", "torch"

    def __init__(self) -> None:
        import torch

        self.gpu, self._products = Gpu.find("cuda", "torch"), 0
        self._wrong = torch.zeros((), dtype=torch.int64, device="cuda")
        self._matrix = torch.randn(4096, 4096, dtype=torch.bfloat16, device="cuda")

    def step(self, x: Any, y: Any) -> None:
        x, y = x.to("cuda", non_blocking=True), y.to("cuda", non_blocking=True)
        self._wrong += (x[:, :: x.shape[1] - 1] != y[:, None]).sum()
        for _ in range(self._products):
            self._matrix @ self._matrix

    def finish(self) -> None:
        wrong = int(self._wrong.item())
        self._wrong.zero_()
        if wrong:
            raise ValueError(f"{wrong} values were wrong")

    @contextlib.contextmanager
    def busy(self, data: Data) -> Iterator[float]:
        """Gives the steps a second on a batch that is on the GPU already."""
        x = self._wrong.new_zeros((data.batch, data.row_bytes)).byte()
        batches = [(x, self._wrong.new_zeros(data.batch))]
        self._products = 10
        self._products = max(1, round(10 * _STEP_SECONDS * steps(self, batches, 3, 0.3)))
        try:
            yield steps(self, batches, 50, 2)
        finally:
            self._products = 0


class Rehearsal(Trainer):
    """For the stand-in, which runs no kernels."""

    output, host_output = "dlpack", "numpy"

    def __init__(self) -> None:
        self.gpu = Gpu.find("cuda")

    def step(self, x: Any, y: Any) -> None:
        x, y = (v.to_host() if isinstance(v, DeviceArray) else np.from_dlpack(v) for v in (x, y))
        if (x[:, :: x.shape[1] - 1] != y[:, None]).any():
            raise ValueError("values were wrong")

    def finish(self) -> None:
        """Every step has ended."""

    @contextlib.contextmanager
    def busy(self, data: Data) -> Iterator[float]:
        yield 1 / _STEP_SECONDS


def bandwidth(gpu: Gpu, nbytes: int) -> float:
    """Bytes a second from page-locked memory to the GPU, at best."""
    source, target = (
        int(gpu.call("cuMemHostAlloc", nbytes, 0)),
        DeviceArray.empty(gpu, (nbytes,), "u1"),
    )
    times = []
    for _ in range(10):
        start = time.perf_counter()
        gpu.copy_to_device(target.pointer, source, nbytes, DEFAULT_STREAM)
        gpu.synchronize(DEFAULT_STREAM)
        times.append(time.perf_counter() - start)
    gpu.call("cuMemFreeHost", source)
    return nbytes / min(times)


def steps(trainer: Trainer, loader: Iterable[Any], warm: int, seconds: float) -> float:
    """Steps a second, over as many epochs as it takes, after `warm` steps."""
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    for batch in itertools.islice(batches, warm):
        trainer.step(*batch)
    trainer.finish()
    start, count = time.perf_counter(), 0
    while time.perf_counter() < start + seconds:
        trainer.step(*next(batches))
        count += 1
    trainer.finish()
    return count / (time.perf_counter() - start)


class Bench:
    def __init__(self, trainer: Trainer, seconds: float, deadline: float) -> None:
        self.trainer, self._seconds, self._deadline = trainer, seconds, deadline
        self.failures = 0

    def measure(self, run: Callable[[], float]) -> float | str:
        """Steps a second, or why there is no figure. One failure costs no other its turn."""
        if time.monotonic() > self._deadline:
            return "no time left"
        try:
            return run()
        except ModuleNotFoundError as error:
            return f"no {error.name}"
        except Exception:
            traceback.print_exc()
            self.failures += 1
            return "failed"

    def peer(self, data: Data) -> float:
        """With the better of two numbers of workers."""
        from torch.utils.data import DataLoader

        options = {"shuffle": True, "pin_memory": True, "persistent_workers": True}
        cores, rates = machine.cores(), []
        for workers in {max(2, cores // 2), min(cores, 32)}:
            loader = DataLoader(data, data.batch, num_workers=workers, **options)
            rates.append(steps(self.trainer, loader, 2 * workers, self._seconds))
        return max(rates)

    def ours(
        self,
        data: Data,
        host_share: float = 2,
        device_share: float = 0,
        backend: str = "posix",
        pinned: bool = False,
    ) -> float:
        """The shares are the caches' sizes, as parts of the data. Caches are filled untimed."""
        if backend == "kvikio":
            importlib.import_module("kvikio")
        nbytes, config = len(data) * data.row_bytes, data.file.with_name("config.toml")
        config.write_text(f'[io]\nbackend = "{backend}"\n')
        host = max(int(host_share * nbytes), 8 << 20)
        device = (
            int(device_share * nbytes) + 20 * data.batch_bytes + (4 << 20) * (1 + 4 * device_share)
        )
        where = {"device": "cuda", "output": self.trainer.output}
        if pinned:
            where = {"pin_memory": True, "output": self.trainer.host_output}
        with daemon.running(
            host, "--config", str(config), "--device-cache", str(int(device))
        ) as served:
            dataset = h5prefetch.Dataset(data.file, ("x", "y"), socket=served.socket)
            with h5prefetch.Loader(dataset, data.batch, True, timeout=60, **where) as loader:
                # The second epoch is planned before the first has filled the caches.
                warm = 2 * _BATCHES if host_share > 1 else _BATCHES // 4
                rate = steps(self.trainer, loader, warm, self._seconds)
            if device_share and not served.status().devices[0].cache_bytes:
                raise ValueError("nothing was cached on the GPU")
        return rate

    def loaders(self, data: Data, kvikio: bool) -> Iterator[tuple[str, float | str]]:
        ours = partial(self.ours, data)
        runs = {
            _PEER: partial(self.peer, data),
            "pin_memory=True": partial(ours, pinned=True),
            'device="cuda", uploaded': ours,
            'device="cuda", from the device cache': partial(ours, device_share=1),
        }
        if kvikio:
            runs['device="cuda", through kvikio'] = partial(ours, backend="kvikio")
        return ((name, self.measure(run)) for name, run in runs.items())


def delivery(bench: Bench, datasets: list[Data], link: float) -> None:
    _head("From cached data, to a trainer that only checks it (targets: 80%, and 2 times)")
    _head_row("Data", "Loader", "GB/s", "Of the bandwidth", "Times the peer")
    for data in datasets:
        peer: float | str = ""
        for name, rate in bench.loaders(data, kvikio=not data.gzip):
            peer, size = rate if name == _PEER else peer, data.batch_bytes
            figures = _over(rate, 1e9 / size, ".2f"), _over(rate, link / size, ".0%")
            _row(data.name, name, *figures, _over(rate, peer, ".1f"))


def busy_trainer(bench: Bench, datasets: list[Data], _link: float) -> None:
    data = datasets[0]
    with bench.trainer.busy(data) as alone:
        _head(f"A trainer that keeps the GPU busy: {data.name}, {alone:.1f} steps a second alone")
        _head_row("Loader", "Steps a second", "Of its rate alone")
        for name, rate in bench.loaders(data, kvikio=False):
            _row(name, _over(rate, 1, ".1f"), _over(rate, alone, ".1%"))


def scaling(bench: Bench, datasets: list[Data], _link: float) -> None:
    plain, packed = datasets[0], datasets[-1]
    _head('GB/s by cores, for trainer and daemon together, with device="cuda"')
    _head_row("Cores", f"{plain.name}, cached", f"{packed.name}, a quarter cached", "Peer on gzip")
    allowed = sorted(os.sched_getaffinity(0))
    try:
        for cores in (n for n in (2, 4, 8, 16) if n <= len(allowed)):
            os.sched_setaffinity(0, allowed[:cores])
            runs = (
                partial(bench.ours, plain),
                partial(bench.ours, packed, 0.25),
                partial(bench.peer, packed),
            )
            rates = map(bench.measure, runs)
            _row(cores, *(_over(rate, 1e9 / packed.batch_bytes, ".2f") for rate in rates))
    finally:
        os.sched_setaffinity(0, allowed)


def _over(rate: float | str, unit: float | str, form: str) -> str:
    if isinstance(rate, str) or isinstance(unit, str):
        return rate if isinstance(rate, str) else ""
    return format(rate / unit, form)


def _head(title: str) -> None:
    print(f"\n### {title}\n")


def _head_row(*titles: str) -> None:
    _row(*titles)
    _row(*["---"] * len(titles))


def _row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def main() -> None:
    parts = {"delivery": delivery, "busy": busy_trainer, "cores": scaling}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", default="1920MiB", help="of each of three files")
    parser.add_argument("--seconds", type=float, default=1.5, help="timed for each figure")
    parser.add_argument("--within", type=float, default=3600, help="seconds to start figures in")
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    options = parser.parse_args()
    deadline, rehearsal = time.monotonic() + options.within, "CUDA_STANDIN" in os.environ
    try:
        trainer = Rehearsal() if rehearsal else Trainer()
    except (h5prefetch.Error, ImportError) as error:
        raise SystemExit(f"the benchmark cannot start: {error}") from None
    batch = max(1, parse_size(options.size) // _BATCHES // (192 << 10))
    link = bandwidth(trainer.gpu, min(parse_size(options.size), 256 << 20))
    print(f"{trainer.gpu.name}: {link / 1e9:.1f} GB/s from page-locked host memory.")
    bench = Bench(trainer, options.seconds, deadline)
    with tempfile.TemporaryDirectory(prefix="h5prefetch-bench-") as folder:
        datasets = [
            Data("192 KiB rows", Path(folder, "large.h5"), 192 << 10, batch),
            Data("16 KiB rows", Path(folder, "small.h5"), 16 << 10, 12 * batch),
            Data("192 KiB rows, gzip", Path(folder, "gzip.h5"), 192 << 10, batch, gzip=True),
        ]
        for data in datasets:
            data.write()
        for name in options.only:
            parts[name](bench, datasets, link)
    if bench.failures:
        raise SystemExit(f"{bench.failures} of the figures failed")


if __name__ == "__main__":
    main()
