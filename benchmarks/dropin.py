"""The section on `h5prefetch.DataLoader`. Its docstring is printed above its table."""

import contextlib
import os
import random
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import h5py
import numpy as np

import h5prefetch
from benchmarks import bounds, timing
from benchmarks.daemon import run_epochs, running
from benchmarks.options import Options
from benchmarks.report import MIB, Row
from benchmarks.timing import CORES
from benchmarks.workloads import LAYOUTS, SEED, Workload

_AMPLIFIED = "tiles", "volumes"
_LEAST_BUDGET = 12 * MIB
_EPOCHS = 2


class OpensInEachCall:
    def __init__(self, workload: Workload) -> None:
        self.workload = workload

    def __len__(self) -> int:
        return self.workload.samples

    def __getitem__(self, sample: int) -> list[Any]:
        ((name, path, index),) = self.workload.pieces(sample)
        with h5py.File(name, "r") as file:
            return [file[path][index]]


class OpensLazily(OpensInEachCall):
    file: Any = None

    def __getitem__(self, sample: int) -> list[Any]:
        ((name, path, index),) = self.workload.pieces(sample)
        if self.file is None:
            self.file = h5py.File(name, "r")
        return [self.file[path][index]]


class LooksUp(OpensLazily):
    def __init__(self, workload: Workload) -> None:
        super().__init__(workload)
        self.table = np.random.default_rng(SEED).permutation(workload.samples)

    def __getitem__(self, sample: int) -> list[Any]:
        return super().__getitem__(self.table[sample])


class Unforeseeable(OpensLazily):
    def __getitem__(self, sample: int) -> list[Any]:
        return super().__getitem__(random.SystemRandom().randrange(len(self)))


def dropin(options: Options) -> Iterator[Row]:
    """`h5prefetch.DataLoader` over unchanged classes

    Samples a second, with the better of no workers and one a core. With memory for a quarter of
    the data and no disk cache, two epochs from empty caches are set against a declared `Loader`,
    or where there is least to gain against torch's `DataLoader`. Reads that nothing can foresee
    have a sixteenth and a disk cache, and the two epochs after the first are set against the floor.
    """
    # Imported before any clock starts, as torch's own is.
    h5prefetch.DataLoader([0])
    for workload in options.workloads(*_AMPLIFIED, "raw", *LAYOUTS):
        rows = _amplified if workload.name in _AMPLIFIED else _least_to_gain
        for row in rows(workload):
            yield {"workload": workload.name, **row}


def _amplified(workload: Workload) -> Iterator[Row]:
    budget = workload.nbytes // 4
    with running(budget) as daemon:
        declared = run_epochs(daemon, workload, _EPOCHS).rate()
    for kind in (OpensInEachCall, OpensLazily, LooksUp):
        yield _row(
            kind.__name__, _best(workload, _maker(workload, kind), budget), "Loader", declared
        )
    make = _maker(workload, Unforeseeable)
    best = _best(workload, make, workload.nbytes // 16, 2 * workload.nbytes, untimed=1)
    yield _row(Unforeseeable.__name__, best, "floor", bounds.floor(workload))


def _least_to_gain(workload: Workload) -> Iterator[Row]:
    from benchmarks import peers

    seconds = min(map(sum, peers.users_seconds(workload, _EPOCHS)))
    best = _best(
        workload,
        lambda workers: peers.users_loader(workload, workers, h5prefetch.DataLoader),
        max(workload.nbytes // 4, _LEAST_BUDGET),
    )
    yield _row("UsersClass", best, "DataLoader", _EPOCHS * workload.samples / seconds)


def _maker(workload: Workload, kind: type) -> Callable[[int], Any]:
    return lambda workers: h5prefetch.DataLoader(
        kind(workload), workload.batch, shuffle=True, num_workers=workers
    )


def _best(
    workload: Workload, make: Callable[[int], Any], budget: int, disk: int = 0, untimed: int = 0
) -> Row:
    results = []
    for workers in (0, CORES):
        timing.warm(workload)
        with _serving(budget, disk):
            loader = make(workers)
            for _ in range(untimed):
                timing.time_epoch(loader, workload.samples)
            start = time.perf_counter()
            for _ in range(_EPOCHS):
                timing.time_epoch(loader, workload.samples)
            rate = _EPOCHS * workload.samples / (time.perf_counter() - start)
            results.append({"h5prefetch": rate, "workers": workers, **loader.stats()})
            del loader
    return max(results, key=lambda result: result["h5prefetch"])


@contextlib.contextmanager
def _serving(budget: int, disk: int) -> Iterator[None]:
    with (
        running(budget, disk=disk) as daemon,
        mock.patch.dict(os.environ, H5PREFETCH_SOCKET=daemon.socket),
    ):
        yield


def _row(name: str, best: Row, reference: str, rate: float) -> Row:
    shown = {key: best[key] for key in ("h5prefetch", "workers", "served", "foreseen")}
    ratio = best["h5prefetch"] / rate
    return {"class": name, **shown, "against": reference, "its rate": rate, "ratio": ratio}
