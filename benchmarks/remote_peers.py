"""h5py over fsspec and over remfile, each under torch's `DataLoader`."""

import functools
import itertools
import multiprocessing
import os
import statistics
import threading
import time
from collections.abc import Callable
from typing import Any

import fsspec
import h5py
import remfile
from torch.utils.data import DataLoader

from benchmarks.timing import CORES, shuffled
from benchmarks.workloads import Workload

_BLOCKS = (128 << 10, 1 << 20, 8 << 20)
_WORKERS = (4 * CORES, 16 * CORES)
"""They mostly wait, so there are many more than cores."""
_MOST_WORKERS = 64
_LONGER = 3
"""Than for a local peer, since the first reads also fetch the index."""


def _fsspec(url: str, block: int, cache: int) -> Any:
    options = {"maxblocks": max(2, cache // block)}
    files = fsspec.filesystem("http")
    return files.open(url, block_size=block, cache_type="blockcache", cache_options=options)


def _remfile(url: str, block: int, cache: int) -> Any:
    return remfile.File(url, _min_chunk_size=block, _max_cache_size=max(cache, 16 * block))


class _Timed:
    """The class that users write. In place of a sample it gives the seconds that one took."""

    def __init__(self, workload: Workload, open_file: Callable[[str], Any]) -> None:
        self._workload = workload
        self._dataset = functools.lru_cache(8)(lambda name, path: h5py.File(open_file(name))[path])

    def __getitem__(self, sample: int) -> float:
        pieces = self._workload.pieces(sample)
        if len(self._workload.files) == 1:  # With a file for each sample, opening is the work.
            for name, path, _ in pieces:
                self._dataset(name, path)
        began = time.perf_counter()
        for name, path, index in pieces:
            self._dataset(name, path)[index]
        return time.perf_counter() - began


def best_rates(
    workload: Workload, url: Callable[[str], str], budget: int, seconds: float
) -> dict[str, float]:
    def rate(opener: Any, block: int, workers: int) -> float:
        samples = _Timed(workload, lambda name: opener(url(name), block, budget // workers))
        return _rate(samples, workload, workers, _LONGER * seconds)

    settings = [*itertools.product(_BLOCKS, {min(count, _MOST_WORKERS) for count in _WORKERS})]
    peers = {"fsspec": _fsspec, "remfile": _remfile}
    return {name: max(rate(peer, *each) for each in settings) for name, peer in peers.items()}


def _rate(samples: _Timed, workload: Workload, workers: int, seconds: float) -> float:
    """From the later half of the samples that came in time, and from one at least."""
    context = multiprocessing.get_context("fork")
    done = context.Event()

    def exit_when_done(_: int) -> None:
        # torch would wait for each worker's sample, which can take a minute.
        threading.Thread(target=lambda: (done.wait(), os._exit(0)), daemon=True).start()

    order = itertools.cycle(shuffled(workload, workload.samples)[0].tolist())
    options = {"multiprocessing_context": context, "worker_init_fn": exit_when_done}
    loader = DataLoader(
        samples, None, sampler=order, num_workers=workers, in_order=False, **options
    )
    times, results = [], iter(loader)
    deadline = time.monotonic() + seconds
    try:
        while not times or time.monotonic() < deadline:
            times.append(next(results))
    finally:
        done.set()
    return workers / statistics.mean(times[len(times) // 2 :])
