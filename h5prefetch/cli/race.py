"""Times one shuffled order through plain h5py and through h5prefetch, and compares the values."""

import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

import h5py
import numpy as np
from tqdm import tqdm

from h5prefetch import Dataset, Field, Index, Loader
from h5prefetch.dataset.files import reaching
from h5prefetch.errors import DamagedError, UsageError
from h5prefetch.hdf5.worker.remote_file import RemoteFile
from h5prefetch.hdf5.worker.service import h5py_alone
from h5prefetch.model.urls import is_url
from h5prefetch.storage.remote import current
from h5prefetch.storage.remote.names import Given

T = TypeVar("T")

_COMPARED_BYTES = 64 << 20


@dataclass
class Lap:
    """One side's times. The first batch pays for starting, so it is kept out of the rate."""

    began: float = field(default_factory=time.perf_counter)
    first_seconds: float = 0.0
    later_seconds: float = 0.0
    later_samples: int = 0

    @property
    def rate(self) -> float:
        return self.later_samples / self.later_seconds

    def over(self, items: Iterable[T], size: Callable[[T], int], seconds: float) -> Iterator[T]:
        """The items, until `seconds` have passed after the first."""
        for item in items:
            passed = time.perf_counter() - self.began
            if self.first_seconds:
                self.later_seconds = passed - self.first_seconds
                self.later_samples += size(item)
            else:
                self.first_seconds = passed
            yield item
            if self.later_seconds > seconds:
                return


@dataclass
class Race:
    h5py: Lap
    ours: Lap
    batch_size: int
    compared: int
    stats: dict[str, Any]

    def lines(self) -> list[str]:
        ratio = self.ours.rate / self.h5py.rate
        # h5py is timed sample by sample, since one whole batch can take it minutes.
        first = self.h5py.first_seconds + (self.batch_size - 1) / self.h5py.rate
        return [
            f"            {'first batch':>12}  {'then':>12}",
            f"h5py        {first:10.2f} s  {self.h5py.rate:12,.1f} samples/s",
            f"h5prefetch  {self.ours.first_seconds:10.2f} s  {self.ours.rate:12,.1f} samples/s, "
            f"{ratio:,.{1 if ratio >= 1 else 3}f} times h5py",
            f"The values agree on all {self.compared:,} samples that were compared. "
            "h5py's first batch is worked out from its rate.",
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
    lap = Lap()
    with Loader(data, batch_size, shuffle=True, seed=0, shard=(0, 1)) as loader:
        batches = _shown((each for _ in range(2) for each in loader), "h5prefetch", 2 * len(loader))
        for values, numbers in lap.over(batches, lambda batch: len(batch[1]), seconds):
            if len(order) < 100_000:
                order += numbers.tolist()
            room = _COMPARED_BYTES // max(getattr(values[0], "nbytes", 0), 1 << 14) - len(kept)
            if room > 0 or not kept:
                kept += list(values[: max(1, room)].copy())
        stats = loader.stats()

    try:
        with reaching(file, options) as name, h5py_alone():
            plain, plain_lap = _with_h5py(name, path, axis, order, len(kept), seconds)
    except OSError as error:
        raise DamagedError(
            f"h5prefetch read {path!r} at {lap.rate:,.1f} samples/s, but h5py cannot read it for "
            f"comparison: {error}. If it names other files, run this in their folder"
        ) from None
    for number, ours, theirs in zip(order, kept, plain, strict=False):
        if not _same(ours, theirs):
            raise DamagedError(f"sample {number} of {path!r} differs from h5py's; please report it")
    return Race(plain_lap, lap, min(batch_size, len(data)), len(plain), stats)


def _with_h5py(
    file: bytes, path: str, axis: int, order: list[int], keep: int, seconds: float
) -> tuple[list[Any], Lap]:
    """The first `keep` samples, and the times."""
    source = RemoteFile(current.get().look([file], None)[0], []) if is_url(file) else file
    with h5py.File(source, "r", locking=False) as handle:
        dataset = handle[os.fsencode(path)]
        if dataset.is_virtual or not dataset.id.get_create_plist().all_filters_avail():
            import hdf5plugin  # noqa: F401 (it lets h5py read what h5prefetch can)
        kept: list[Any] = []
        # h5py cannot index the axes of an array type, so those are taken from what it gives.
        lead = (slice(None),) * (axis % (dataset.ndim + dataset.dtype.ndim))
        samples = (
            (dataset if len(lead) < dataset.ndim else dataset[()])[(*lead, number)]
            for number in _shown(order, "h5py", len(order))
        )
        lap = Lap()
        for sample in lap.over(samples, lambda _: 1, seconds):
            if len(kept) < keep:
                kept.append(sample)
        return kept, lap


def _shown(items: Iterable[T], label: str, total: int) -> Iterable[T]:
    return tqdm(items, label, total, leave=False, disable=not sys.stderr.isatty())


def _same(ours: Any, theirs: Any) -> bool:
    ours, theirs = np.asarray(ours), np.asarray(theirs)
    if ours.dtype.names:
        return all(_same(ours[name], theirs[name]) for name in ours.dtype.names)
    if ours.dtype.hasobject:
        return ours.shape == theirs.shape and all(map(_same, ours.flat, theirs.flat))
    return np.array_equal(ours, theirs, equal_nan=ours.dtype.kind in "fc")
