"""The loaders that people use today, each timed at its best setting.

- forum: torch's `DataLoader`, with one h5py read for each sample.
- expert: one sorted read for each batch, or `read_direct` for each large sample, with the whole
  budget as HDF5's chunk cache.
- hidefix: the lock-free Rust reader, on threads.
- buffered: a budget's worth of the shuffle at a time, as `buffered.py` says.
"""

import functools
import importlib.util
import itertools
import resource
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import h5py
import numpy as np
from torch.utils.data import DataLoader

from benchmarks import buffered
from benchmarks.timing import CORES, check, consume, shuffled, time_epoch, warm
from benchmarks.workloads import Array, Files, Single, Workload

_LARGE_SAMPLE = 4096
_CACHE_SLOTS = 100_003
_SPARE_DESCRIPTORS = 256


class Reader:
    """Reads batches in one way. It opens files when first asked, so in each worker anew."""

    peer: str
    by_sample = True
    """Whether a smaller batch costs the same for each sample."""

    def __init__(self, workload: Workload, cache: int) -> None:
        self.workload = workload
        self.cache = cache
        room = resource.getrlimit(resource.RLIMIT_NOFILE)[0] - _SPARE_DESCRIPTORS
        self._file = functools.lru_cache(room)(self.open_file)
        self.dataset = functools.lru_cache(room)(self.open_dataset)

    def __getitem__(self, samples: Array) -> Sequence[Array]:
        rows = [self.sample(sample) for sample in samples.tolist()]
        return [np.stack(column) for column in zip(*rows, strict=True)]

    def sample(self, sample: int) -> list[Array]:
        pieces = self.workload.pieces(sample)
        return [self.dataset(name, path)[index] for name, path, index in pieces]

    def open_file(self, name: str) -> Any:
        return h5py.File(name)

    def open_dataset(self, name: str, path: str) -> Any:
        return self._file(name)[path]

    def loader(self, order: Iterable[Array], workers: int) -> Iterable[Sequence[Any]]:
        return DataLoader(self, None, sampler=order, **_workers(workers))

    def close(self) -> None:
        self.dataset.cache_clear()
        self._file.cache_clear()


class Forum(Reader):
    peer = "forum"

    def __getitems__(self, samples: Array) -> list[list[Array]]:
        return [self.sample(sample) for sample in samples.tolist()]

    def sample(self, sample: int) -> list[Array]:
        if not isinstance(self.workload, Files):
            return super().sample(sample)
        # With a file for each sample, people open and close it. The expert keeps them open.
        ((name, path, index),) = self.workload.pieces(sample)
        with h5py.File(name) as file:
            return [file[path][index]]

    def loader(self, order: Iterable[Array], workers: int) -> Iterable[Sequence[Any]]:
        return DataLoader(self, batch_sampler=order, **_workers(workers))


class UsersClass:
    """The torch dataset that users write: files kept open, and one read for each array."""

    def __init__(self, workload: Workload) -> None:
        self._workload = workload
        self._file = functools.cache(h5py.File)
        # A few datasets are kept, with their chunk caches. Thousands are looked up each time.
        self._dataset = functools.lru_cache(8)(lambda name, path: self._file(name)[path])

    def __len__(self) -> int:
        return self._workload.samples

    def __getitem__(self, sample: int) -> list[Any]:
        pieces = self._workload.pieces(sample)
        return [self._dataset(name, path)[index] for name, path, index in pieces]


def users_loader(workload: Workload, workers: int, kind: Any = DataLoader) -> Any:
    """A shuffling loader of that kind over the class that users write."""
    collate = _as_lists if workload.ragged else None
    options = {"shuffle": True, "collate_fn": collate, **_workers(workers)}
    return kind(UsersClass(workload), workload.batch, **options)


def _as_lists(samples: list[list[Any]]) -> list[list[Any]]:
    return [list(column) for column in zip(*samples, strict=True)]


class Expert(Reader):
    peer = "expert"

    def open_file(self, name: str) -> Any:
        return h5py.File(name, rdcc_nbytes=self.cache, rdcc_nslots=_CACHE_SLOTS)


class Sorted(Expert):
    by_sample = False

    def __getitem__(self, samples: Array) -> Sequence[Array]:
        assert isinstance(self.workload, Single)
        data = self.dataset(self.workload.files[0], "data")
        # A batch stays sorted: its order is nothing to a trainer.
        values = data[self.workload.along(np.sort(samples))]
        return [np.ascontiguousarray(np.moveaxis(values, self.workload.axis, 0))]


class Direct(Expert):
    def __init__(self, workload: Workload, cache: int, example: list[Array]) -> None:
        super().__init__(workload, cache)
        self._example = example

    def __getitem__(self, samples: Array) -> Sequence[Array]:
        batch = [np.empty((len(samples), *each.shape), each.dtype) for each in self._example]
        for place, sample in enumerate(samples.tolist()):
            for out, (name, path, index) in zip(batch, self.workload.pieces(sample), strict=True):
                self.dataset(name, path).read_direct(out[place], index)
        return batch


class Hidefix(Reader):
    peer = "hidefix"

    def open_file(self, name: str) -> Any:
        import hidefix

        return hidefix.Index(name)

    def open_dataset(self, name: str, path: str) -> Any:
        return self._file(name).dataset(path)

    def sample(self, sample: int) -> list[Array]:
        # It takes only slices, and drops the axes of length one.
        return [
            self.dataset(name, path)[_slices(index, self.dataset(name, path))]
            for name, path, index in self.workload.pieces(sample)
        ]

    def loader(self, order: Iterable[Array], workers: int) -> Iterable[Sequence[Any]]:
        return _Threaded(self, order, workers) if workers else _Serial(self, order)


@dataclass
class _Serial:
    reader: Reader
    order: Iterable[Array]

    def __iter__(self) -> Iterator[Sequence[Array]]:
        return map(self.reader.__getitem__, self.order)


@dataclass
class _Threaded(_Serial):
    threads: int

    def __iter__(self) -> Iterator[Sequence[Array]]:
        with ThreadPoolExecutor(self.threads) as pool:
            yield from pool.map(self.reader.__getitem__, self.order)


@dataclass
class _Epochs:
    """A sampler with the next of its orders for each pass."""

    orders: Iterator[list[Array]]

    def __iter__(self) -> Iterator[Array]:
        yield from next(self.orders)


def steady_rates(workload: Workload, budget: int, seconds: float) -> dict[str, float]:
    """Each peer's best samples a second once it is under way, timing each setting briefly."""
    rates: dict[str, float] = {}
    for make in _readers(workload):
        reader, batch = _checked(make(budget), seconds)
        order = shuffled(workload, batch)
        alone, batches = _boxed(reader, order, 0, seconds)
        # No more than the workers can finish in about that time, or stopping them would be slow.
        together, _ = _boxed(make(budget // CORES), order[: batches * CORES], CORES, seconds)
        rates[reader.peer] = max(rates.get(reader.peer, 0), alone, together)
    if buffered.suits(workload):
        rates["buffered"] = buffered.rate(workload, budget)
    return rates


def epoch_seconds(workload: Workload, budget: int, epochs: int) -> dict[str, list[list[float]]]:
    """For each setting of each peer, the time of each epoch. The first includes opening."""
    times: dict[str, list[list[float]]] = {}
    orders = [shuffled(workload, workload.batch, epoch) for epoch in range(epochs)]
    for make, workers in itertools.product(_readers(workload), (0, CORES)):
        reader, _ = _checked(make(budget // max(workers, 1)), seconds=1)
        loader = reader.loader(_Epochs(iter(orders)), workers)
        seconds = [time_epoch(loader, workload.samples) for _ in orders]
        times.setdefault(reader.peer, []).append(seconds)
        del loader
        reader.close()
    return times


def users_seconds(workload: Workload, epochs: int) -> list[list[float]]:
    """The time of each epoch of `users_loader`, with no workers and with one a core."""
    times = []
    for workers in (0, CORES):
        warm(workload)
        loader = users_loader(workload, workers)
        times.append([time_epoch(loader, workload.samples) for _ in range(epochs)])
        del loader
    return times


def _readers(workload: Workload) -> Iterator[Callable[[int], Reader]]:
    """A maker of each reader that suits the workload, from the size of its chunk cache."""
    plain = Reader(workload, 0)
    example = plain.sample(0)
    plain.close()
    yield functools.partial(Forum, workload)
    if isinstance(workload, Single):
        yield functools.partial(Sorted, workload)
    if example[0].nbytes >= _LARGE_SAMPLE:
        yield functools.partial(Direct, workload, example=example)
    # It takes a contiguous dataset for one chunk, and reads all of a large one for each sample.
    if importlib.util.find_spec("hidefix") and (
        workload.chunks or not isinstance(workload, Single)
    ):
        yield functools.partial(Hidefix, workload)


def _checked(reader: Reader, seconds: float) -> tuple[Reader, int]:
    """Warm and check a reader. Returns it closed, with a batch size that it can read in time."""
    # Some machines drop idle pages within minutes, and a cold peer would flatter us.
    warm(reader.workload)
    samples = np.unique([1, reader.workload.samples - 1])
    reader[np.array([0])]  # Opens the file, outside the timing.
    start = time.perf_counter()
    batch = reader[samples]
    each = (time.perf_counter() - start) / len(samples)
    check(reader.workload, reader.peer, samples, batch)
    reader.close()
    slow = reader.by_sample and each * reader.workload.batch > 4 * seconds
    return reader, max(1, int(seconds / 2 / each)) if slow else reader.workload.batch


def _boxed(reader: Reader, order: list[Array], workers: int, seconds: float) -> tuple[float, int]:
    """Samples a second, and the batches read, in whole rounds of one batch from each worker."""
    marks = [(time.perf_counter(), 0)]
    samples = batches = 0
    for batches, batch in enumerate(reader.loader(order, workers), start=1):
        samples += consume(batch)
        if batches % max(workers, 1) == 0 or batches == len(order):
            marks.append((time.perf_counter(), samples))
            if marks[-1][0] - marks[0][0] > seconds:
                break
    reader.close()
    # The first round pays for starting workers and opening files, which a long run would not feel.
    (start, before), (stop, after) = marks[1 if len(marks) > 3 else 0], marks[-1]
    return (after - before) / (stop - start), batches


def _workers(count: int) -> dict[str, Any]:
    forked = {"persistent_workers": True, "multiprocessing_context": "fork"}
    return {"num_workers": count, **(forked if count else {})}


def _slices(index: tuple[int | slice, ...], dataset: Any) -> tuple[slice, ...]:
    return tuple(
        slice(step, step + 1)
        if isinstance(step, int)
        else slice(step.start or 0, step.stop or int(dataset.shape()[axis]))
        for axis, step in enumerate(index)
    )
