"""The eight workloads: how each one's files are made, and where each sample lies in them."""

import math
import shutil
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import h5py
import numpy as np
from numpy.typing import NDArray

import h5prefetch

Array = NDArray[Any]
Values = Callable[[np.random.Generator, tuple[int, ...]], Array]
Piece = tuple[str, str, tuple[Any, ...]]
"""A file, a dataset in it and an index into that: one field of one sample."""

NAMES = ("tiles", "rows", "raw", "pairs", "pairs-gzip", "volumes", "episodes", "files")
LAYOUTS = (
    *("jpegs", "crops", "groups", "bitshuffle", "virtual"),
    *("text", "sparse", "patches", "channels", "blosc2", "groups-gzip"),
)
"""The workloads of `layouts.py`."""
SEED = 0
_BLOCK_BYTES = 64 << 20


def photos(rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
    count, height, width, colours = shape
    blocks = rng.integers(0, 249, (count, 14, 14, colours), np.uint8)
    enlarged = blocks.repeat(height // 14, axis=1).repeat(width // 14, axis=2)
    return enlarged + rng.integers(0, 8, shape, np.uint8)


def fields(rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
    return rng.standard_normal(shape, np.float32).cumsum(axis=1).round(1)


def pairs(rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
    return rng.zipf(1.3, shape) % 50_000


def make_once(path: Path, write: Callable[[Path], None]) -> None:
    """Write a file or folder unless it is there. An interrupted run leaves no half of one."""
    if path.exists():
        return
    print(f"making {path}", file=sys.stderr)
    partial = path.with_name(path.name + ".partial")
    shutil.rmtree(partial, ignore_errors=True)
    path.parent.mkdir(parents=True, exist_ok=True)
    write(partial)
    partial.rename(path)


@dataclass
class Workload(ABC):
    name: str
    folder: Path
    count: int
    """How many it has of what it grows by: samples, episodes or files."""
    batch: int
    ragged: ClassVar[bool] = False
    """Whether samples differ in size, so that a batch holds lists of them."""

    @cached_property
    def path(self) -> Path:
        return self.folder / f"{self.name}-{self.count}.h5"

    @property
    def samples(self) -> int:
        return self.count

    @cached_property
    def files(self) -> list[str]:
        return [str(self.path)]

    @cached_property
    def nbytes(self) -> int:
        """The size of the decoded data, of which a budget is a share."""
        return sum(dataset.nbytes for dataset in self.datasets())

    @cached_property
    def chunks(self) -> int:
        return sum(dataset.id.get_num_chunks() for dataset in self.datasets() if dataset.chunks)

    def make(self) -> None:
        make_once(self.path, lambda path: self.write(path, np.random.default_rng(SEED)))

    def datasets(self) -> Iterator[h5py.Dataset]:
        for name in self.files:
            with h5py.File(name) as file:
                paths: list[str] = []
                file.visit(paths.append)
                yield from (file[path] for path in paths if isinstance(file[path], h5py.Dataset))

    def dataset(self, socket: str, *more: Any) -> Any:
        """The workload as h5prefetch reads it. A batch is a tuple, ending in the `more` fields."""
        return h5prefetch.Dataset(self.pattern(), (*self.fields(), *more), socket=socket)

    def pattern(self) -> str:
        return str(self.path)

    @abstractmethod
    def fields(self) -> tuple[Any, ...]: ...

    @abstractmethod
    def pieces(self, sample: int) -> tuple[Piece, ...]: ...

    @abstractmethod
    def write(self, path: Path, rng: np.random.Generator) -> None: ...

    @abstractmethod
    def in_ram(self) -> Callable[[Array], tuple[Array, ...]]:
        """Load everything, and return a function that takes a batch from it."""


@dataclass
class Single(Workload):
    """One dataset in one file."""

    values: Values
    sample_shape: tuple[int, ...]
    dtype: str
    storage: dict[str, Any] = field(default_factory=dict)
    axis: int = 0

    def fields(self) -> tuple[Any, ...]:
        return (h5prefetch.Field("data", axis=self.axis),)

    def pieces(self, sample: int) -> tuple[Piece, ...]:
        return ((self.files[0], "data", self.along(sample)),)

    def along(self, rows: Any) -> tuple[Any, ...]:
        """The index that picks `rows` on the sample axis."""
        return (slice(None),) * self.axis + (rows,)

    def write(self, path: Path, rng: np.random.Generator) -> None:
        with h5py.File(path, "w") as file:
            data = file.create_dataset("data", self._shape(self.count), self.dtype, **self.storage)
            depth = data.chunks[self.axis] if data.chunks else 1
            step = depth * math.ceil(_BLOCK_BYTES / (depth * data.nbytes / self.count))
            for start in range(0, self.count, step):
                stop = min(start + step, self.count)
                data[self.along(slice(start, stop))] = self.values(rng, self._shape(stop - start))

    def in_ram(self) -> Callable[[Array], tuple[Array, ...]]:
        with h5py.File(self.path) as file:
            data = np.ascontiguousarray(np.moveaxis(file["data"][...], self.axis, 0))
        return lambda samples: (np.take(data, samples, axis=0),)

    def _shape(self, count: int) -> tuple[int, ...]:
        return (*self.sample_shape[: self.axis], count, *self.sample_shape[self.axis :])


class Episodes(Workload):
    """A group for each episode. A sample is the next frames and actions, while they last."""

    STEPS, FRAMES, ACTIONS = 100, 2, 16
    STARTS = STEPS - ACTIONS + 1

    @property
    def samples(self) -> int:
        return self.count * self.STARTS

    def fields(self) -> tuple[Any, ...]:
        return (
            h5prefetch.Field("demo_*/image", window=range(self.FRAMES)),
            h5prefetch.Field("demo_*/action", window=range(self.ACTIONS)),
        )

    def pieces(self, sample: int) -> tuple[Piece, ...]:
        episode, step = divmod(sample, self.STARTS)
        return (
            (self.files[0], f"demo_{episode}/image", (slice(step, step + self.FRAMES),)),
            (self.files[0], f"demo_{episode}/action", (slice(step, step + self.ACTIONS),)),
        )

    def write(self, path: Path, rng: np.random.Generator) -> None:
        with h5py.File(path, "w") as file:
            for episode in range(self.count):
                file[f"demo_{episode}/image"] = photos(rng, (self.STEPS, 84, 84, 3))
                file[f"demo_{episode}/action"] = rng.standard_normal((self.STEPS, 7), np.float32)

    def in_ram(self) -> Callable[[Array], tuple[Array, ...]]:
        with h5py.File(self.path) as file:
            images, actions = (
                np.concatenate(
                    [file[f"demo_{episode}/{key}"][...] for episode in range(self.count)]
                )
                for key in ("image", "action")
            )

        def take(samples: Array) -> tuple[Array, ...]:
            rows = (samples // self.STARTS * self.STEPS + samples % self.STARTS)[:, None]
            return (
                np.take(images, rows + np.arange(self.FRAMES), axis=0),
                np.take(actions, rows + np.arange(self.ACTIONS), axis=0),
            )

        return take


class Files(Workload):
    """A file for each sample."""

    @cached_property
    def path(self) -> Path:
        return self.folder / f"{self.name}-{self.count}"

    @cached_property
    def files(self) -> list[str]:
        return [str(self.path / f"sample-{sample}.h5") for sample in range(self.count)]

    def pattern(self) -> str:
        return str(self.path / "sample-*.h5")

    def fields(self) -> tuple[Any, ...]:
        return (h5prefetch.Field("data", axis=None),)

    def pieces(self, sample: int) -> tuple[Piece, ...]:
        return ((self.files[sample], "data", (slice(0, 64),)),)

    def write(self, path: Path, rng: np.random.Generator) -> None:
        path.mkdir()
        for name in self.files:
            with h5py.File(path / Path(name).name, "w") as file:
                file["data"] = fields(rng, (64, 96, 16))

    def in_ram(self) -> Callable[[Array], tuple[Array, ...]]:
        data = np.stack([dataset[...] for dataset in self.datasets()])
        return lambda samples: (np.take(data, samples, axis=0),)


def prepare(name: str, folder: Path, scale: float = 1.0) -> Workload:
    """A workload with `scale` times its usual samples. Its files are made if they are missing."""

    def scaled(count: int) -> int:
        return max(2, round(count * scale))

    def single(count: int, batch: int, kind: Any, axis: int = 0, **storage: Any) -> Single:
        return Single(name, folder, scaled(count), batch, *kind, storage=storage, axis=axis)

    photo, pair = (photos, (224, 224, 3), "uint8"), (pairs, (2,), "int64")
    volume = (fields, (4, 512, 512), "float32")
    # The chunks that h5py picks for 40,000 photos.
    tile = (min(1250, scaled(5000)), 14, 14, 1)
    workload = {
        "tiles": single(5000, 64, photo, compression="gzip", chunks=tile),
        "rows": single(5000, 64, photo, compression="gzip", chunks=(1, 224, 224, 3)),
        "raw": single(10_000, 64, photo),
        "pairs": single(16_000_000, 4096, pair),
        "pairs-gzip": single(16_000_000, 4096, pair, compression="gzip", chunks=True),
        "volumes": single(96, 2, volume, axis=3, compression="gzip", shuffle=True, chunks=True),
        "episodes": Episodes(name, folder, scaled(200), 64),
        "files": Files(name, folder, scaled(2000), 8),
    }[name]
    workload.make()
    return workload
