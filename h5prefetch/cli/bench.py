"""`h5prefetch bench` and `demo`: one shuffle, timed with h5py and with h5prefetch, and compared."""

import argparse
import contextlib
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

import h5py
import numpy as np
from tqdm import tqdm

from h5prefetch import Dataset, Field, Index, Loader
from h5prefetch.cli.table import render
from h5prefetch.client.endpoint import Endpoint
from h5prefetch.dataset.files import reaching
from h5prefetch.errors import DamagedError, UsageError
from h5prefetch.hdf5.worker.remote_file import RemoteFile
from h5prefetch.hdf5.worker.service import h5py_alone
from h5prefetch.model.sizes import format_size
from h5prefetch.model.urls import is_url
from h5prefetch.read import describe
from h5prefetch.storage.remote import current
from h5prefetch.storage.remote.names import Given

T = TypeVar("T")

_COMPARED_BYTES = 64 << 20
_TELLING_SECONDS = 0.25
_IMAGES, _SIDE = 4000, 64
_RATIO = 16
"""Of the demo's data to the memory that its daemon gets."""


def run(args: argparse.Namespace) -> None:
    options = dict(args.storage_options)
    with reaching(args.file, options) as name:
        layout = describe(name, args.path)
    if not layout.shape:
        raise UsageError(f"{layout} is a single value; name a dataset that has samples")
    print(f"{layout}, shape {layout.shape}, in shuffled batches of {args.batch_size}:", flush=True)
    file, path = os.fsdecode(layout.file.path), os.fsdecode(layout.path)
    if is_url(name):  # A stamp's name lacks the URL's query.
        file = args.file if layout.file.path == name else file
    result = race(file, path, args.axis, args.batch_size, args.seconds, args.socket, options)
    stats = result.stats
    stages = {"reading": "read_seconds", "decoding": "decode_seconds", "copying": "copy_seconds"}
    total = sum(stats[key] for key in stages.values()) or 1.0
    rows = [
        (name, f"{stats[key]:.2f} s", f"{stats[key] / total:.0%}") for name, key in stages.items()
    ]
    print(
        *result.lines(),
        "",
        render(("The daemon's threads", "time", "share"), rows),
        "",
        f"The daemon read {format_size(stats['bytes_read'])}.",
        f"Chunks decoded: {stats['chunks_decoded']:,}, or {stats['decodes_per_chunk']:.1f} for "
        "each chunk and epoch.",
        f"Bottleneck: {stats['bottleneck']}. {stats['remedy']}",
        sep="\n",
    )
    if result.ours.later_seconds < _TELLING_SECONDS:
        print("This dataset is so small that the rates mean little.")


def demo(_: argparse.Namespace) -> None:
    rng = np.random.default_rng(0)
    colours = rng.integers(0, 248, (_IMAGES, 8, 8, 3), np.uint8)
    images = colours.repeat(_SIDE // 8, axis=1).repeat(_SIDE // 8, axis=2)
    images += rng.integers(0, 8, images.shape, np.uint8)
    memory = images.nbytes // _RATIO
    with tempfile.TemporaryDirectory(prefix="h5prefetch-demo-") as folder:
        file = os.path.join(folder, "images.h5")
        with h5py.File(file, "w") as handle:
            chunks = handle.create_dataset("images", data=images, compression="gzip").chunks
        print(
            f'{_IMAGES:,} images of {_SIDE}x{_SIDE}x3, saved with compression="gzip" in the '
            f"chunks that h5py picks, {chunks}.\nThey take {format_size(images.nbytes)}, which is "
            f"{_RATIO} times the {format_size(memory)} of memory that h5prefetch gets.\n"
            "Reading them in shuffled order:",
            flush=True,
        )
        socket = _own_daemon(memory, disk=2 * images.nbytes)
        result = race(file, "images", axis=0, batch_size=32, seconds=3, socket=socket)
    count = np.prod(-(-np.array(images.shape) // chunks))
    print(
        *result.lines(),
        f"Decodes of each chunk: {result.stats['chunks_decoded'] / count:.1f}. "
        f"{format_size(result.stats['disk_bytes_read'])} came back from the disk cache.",
        sep="\n",
    )


def _own_daemon(memory: int, disk: int) -> str:
    """The socket of a private daemon, whatever service or settings the user has."""
    for name in [name for name in os.environ if name.startswith("H5PREFETCH_")]:
        del os.environ[name]
    os.environ.update(H5PREFETCH_HOST_CACHE=str(memory), H5PREFETCH_DISK_CACHE=str(disk))
    with contextlib.closing(Endpoint(None).connect()) as connection:
        return connection.path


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
