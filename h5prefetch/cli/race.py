"""Times one shuffled order through plain h5py and through h5prefetch, and compares the values."""

import os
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
from h5prefetch.dataset.files import reaching
from h5prefetch.errors import DamagedError, UsageError
from h5prefetch.hdf5.worker.remote_file import RemoteFile
from h5prefetch.model.urls import is_url
from h5prefetch.storage.remote import current
from h5prefetch.storage.remote.names import Given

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
            f"{ratio:,.{1 if ratio >= 1 else 3}f} times h5py)",
            f"The values agree on all {self.compared:,} samples that were compared.",
        ]


def race(
    file: str,
    path: str,
    axis: int,
    batch_size: int,
    seconds: float,
    socket: str | None = None,
    options: Given = None,
) -> Race:
    """Each side gets `seconds`, or at most two epochs. h5prefetch goes first, on a cold cache."""
    data = Dataset(file, (Field(path, axis=axis), Index()), socket=socket, storage_options=options)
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
            room = _COMPARED_BYTES // max(getattr(values[0], "nbytes", 0), 1 << 14) - len(kept)
            if room > 0 or not kept:
                kept += list(values[: max(1, room)].copy())
        rate = samples / (time.perf_counter() - began)
        stats = loader.stats()

    try:
        with reaching(file, options) as name:
            plain, count, plain_rate = _with_h5py(name, path, axis, order, len(kept), seconds)
    except OSError as error:
        raise DamagedError(
            f"h5prefetch read {path!r} at {rate:,.1f} samples/s, but h5py cannot read it for "
            f"comparison: {error}. If it names other files, run this in their folder"
        ) from None
    for number, ours, theirs in zip(order, kept, plain, strict=False):
        if not _same(ours, theirs):
            raise DamagedError(f"sample {number} of {path!r} differs from h5py's; please report it")
    return Race(plain_rate, count, rate, samples, first_batch, len(plain), stats)


def _with_h5py(
    file: bytes, path: str, axis: int, order: list[int], keep: int, seconds: float
) -> tuple[list[Any], int, float]:
    """The first `keep` samples, how many were read, and their rate."""
    source = RemoteFile(current.get().look([file], None)[0], []) if is_url(file) else file
    with h5py.File(source, "r", locking=False) as handle:
        dataset, kept = handle[os.fsencode(path)], []
        # h5py cannot index the axes of an array type, so those are taken from what it gives.
        lead = (slice(None),) * (axis % (dataset.ndim + dataset.dtype.ndim))
        count, began = 0, time.perf_counter()
        for number in _timed(order, "h5py", len(order), seconds):
            sample = (dataset if len(lead) < dataset.ndim else dataset[()])[(*lead, number)]
            count += 1
            if count <= keep:
                kept.append(sample)
        return kept, count, count / (time.perf_counter() - began)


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
