"""Times one shuffled order through plain h5py and through h5prefetch, and compares the values."""

import sys
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import h5py
import hdf5plugin  # noqa: F401 (it lets h5py read what h5prefetch can)
import numpy as np
from tqdm import tqdm

from h5prefetch import Dataset, Field, Index, Loader
from h5prefetch.errors import DamagedError, UsageError

_COMPARED_BYTES = 64 << 20


@dataclass
class Race:
    h5py_rate: float
    """Samples a second, as is `rate`."""
    h5py_samples: int
    rate: float
    samples: int
    first_batch_seconds: float
    compared: int
    stats: dict[str, Any]

    def lines(self) -> list[str]:
        ratio = self.rate / self.h5py_rate
        return [
            f"h5py        {self.h5py_rate:12,.1f} samples/s  ({self.h5py_samples:,} samples)",
            f"h5prefetch  {self.rate:12,.1f} samples/s  ({self.samples:,} samples, "
            f"{ratio:,.1f} times h5py)",
            f"The values agree on all {self.compared:,} samples that were compared.",
        ]


def race(
    file: str, path: str, axis: int, batch_size: int, seconds: float, socket: str | None = None
) -> Race:
    """Each side gets `seconds`, or at most two epochs. h5prefetch goes first, on a cold cache."""
    data = Dataset(file, (Field(path, axis=axis), Index()), socket=socket)
    if not len(data):
        raise UsageError(f"{path!r} has no samples along axis {axis}; choose another --axis")
    order: list[int] = []
    kept: list[Any] = []
    samples, first_batch, began = 0, 0.0, time.perf_counter()
    with Loader(data, batch_size, shuffle=True, shard=(0, 1)) as loader:
        batches = (batch for _ in range(2) for batch in loader)
        for values, numbers in _timed(batches, "h5prefetch", 2 * len(loader), seconds):
            first_batch = first_batch or time.perf_counter() - began
            samples += len(numbers)
            if len(order) < min(len(data), 100_000):
                order += numbers.tolist()
            if not kept or len(kept) * getattr(kept[0], "nbytes", 1 << 16) < _COMPARED_BYTES:
                kept += list(values.copy()[: 4096 - len(kept)])
        rate = samples / (time.perf_counter() - began)
        stats = loader.stats()

    with h5py.File(file, "r", locking=False) as handle:
        dataset, plain = handle[path], []
        lead = (slice(None),) * (axis % dataset.ndim)
        count, began = 0, time.perf_counter()
        for number in _timed(order, "h5py", len(order), seconds):
            sample = dataset[(*lead, number)]
            count += 1
            if count <= len(kept):
                plain.append(sample)
        plain_rate = count / (time.perf_counter() - began)
    for number, ours, theirs in zip(order, kept, plain, strict=False):
        if not _same(ours, theirs):
            raise DamagedError(f"sample {number} of {path!r} differs from h5py's; please report it")
    return Race(plain_rate, count, rate, samples, first_batch, len(plain), stats)


def _timed(items: Iterable[Any], label: str, total: int, seconds: float) -> Iterable[Any]:
    deadline = time.perf_counter() + seconds
    for item in tqdm(items, label, total, leave=False, disable=not sys.stderr.isatty()):
        yield item
        if time.perf_counter() > deadline:
            return


def _same(ours: Any, theirs: Any) -> bool:
    ours, theirs = np.asarray(ours), np.asarray(theirs)
    if ours.dtype.names:
        return all(_same(ours[name], theirs[name]) for name in ours.dtype.names)
    if ours.dtype.hasobject:
        return ours.shape == theirs.shape and all(map(_same, ours.flat, theirs.flat))
    return np.array_equal(ours, theirs, equal_nan=ours.dtype.kind in "fc")
