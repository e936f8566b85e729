"""More layouts: what users bring beside plain arrays of rows."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import h5py
import hdf5plugin
import numpy as np

from benchmarks.workloads import SEED, Array, Piece, Single, Values, Workload, fields, photos
from h5prefetch import Dataset, Field

_PHOTO = (224, 224, 3)
_WRITTEN_AT_ONCE = 250


class Layout(Workload):
    """A workload that is only set against torch's `DataLoader`."""

    def in_ram(self) -> Any:
        raise SystemExit(f"{self.name} is timed by --layouts, and has no reference in RAM")


@dataclass
class VariableLength(Layout):
    """One dataset of blobs or strings, of `lengths` bytes."""

    lengths: tuple[int, int]
    text: bool
    ragged = True

    @cached_property
    def nbytes(self) -> int:
        return self.count * sum(self.lengths) // 2

    def fields(self) -> tuple[Any, ...]:
        return (Field("data", ragged=not self.text),)

    def pieces(self, sample: int) -> tuple[Piece, ...]:
        return ((self.files[0], "data", (sample,)),)

    def write(self, path: Path, rng: np.random.Generator) -> None:
        dtype = h5py.string_dtype() if self.text else h5py.vlen_dtype(np.uint8)
        with h5py.File(path, "w") as file:
            data = file.create_dataset("data", (self.count,), dtype)
            for start in range(0, self.count, _WRITTEN_AT_ONCE):
                values = np.empty(min(_WRITTEN_AT_ONCE, self.count - start), dtype)
                for place, length in enumerate(rng.integers(*self.lengths, len(values))):
                    letters = rng.integers(ord("a"), ord("z") + 1, length, np.uint8)
                    values[place] = letters.tobytes() if self.text else letters
                data.write_direct(values, dest_sel=np.s_[start : start + len(values)])


class Boxes(Layout):
    """A workload whose samples are boxes, and so have no number that the files would tell."""

    def dataset(self, socket: str, *more: Any) -> Any:
        return Dataset(self.pattern(), (*self.fields(), *more), length=self.samples, socket=socket)


@dataclass
class Crops(Boxes):
    """Random cubes from one volume of `count` planes."""

    crops: int
    width: int
    side: int
    values: Values
    storage: dict[str, Any]

    @property
    def samples(self) -> int:
        return self.crops

    @cached_property
    def starts(self) -> Array:
        room = np.array([self.count, self.width, self.width]) - self.side + 1
        return np.random.default_rng(SEED).integers(0, room, (self.crops, 3))

    def boxes(self, samples: Array, rng: np.random.Generator) -> tuple[Array, Array, Array]:
        return np.zeros_like(samples), self.starts[samples], self.starts[samples] + self.side

    def fields(self) -> tuple[Any, ...]:
        return (Field("data", axis=(0, 1, 2), boxes=self.boxes),)

    def pieces(self, sample: int) -> tuple[Piece, ...]:
        box = tuple(slice(start, start + self.side) for start in self.starts[sample].tolist())
        return ((self.files[0], "data", box),)

    def write(self, path: Path, rng: np.random.Generator) -> None:
        with h5py.File(path, "w") as file:
            shape = (self.count, self.width, self.width)
            file.create_dataset("data", data=self.values(rng, shape), **self.storage)


class Sparse(Boxes):
    """The rows of a CSR matrix."""

    ragged = True

    @cached_property
    def indptr(self) -> Array:
        lengths = np.random.default_rng(SEED).integers(200, 2000, self.count)
        return np.concatenate([[0], lengths.cumsum()])

    def boxes(self, samples: Array, rng: np.random.Generator) -> tuple[Array, Array, Array]:
        return np.zeros_like(samples), self.indptr[samples, None], self.indptr[samples + 1, None]

    def fields(self) -> tuple[Any, ...]:
        return tuple(Field(path, boxes=self.boxes, ragged=True) for path in ("data", "indices"))

    def pieces(self, sample: int) -> tuple[Piece, ...]:
        row = (slice(self.indptr[sample], self.indptr[sample + 1]),)
        return (self.files[0], "data", row), (self.files[0], "indices", row)

    def write(self, path: Path, rng: np.random.Generator) -> None:
        with h5py.File(path, "w") as file:
            file["indptr"] = self.indptr
            file["data"] = rng.random(self.indptr[-1], np.float32)
            file["indices"] = rng.integers(0, 30_000, self.indptr[-1], np.int32)


@dataclass
class Groups(Layout):
    """A group of two small arrays for each sample."""

    storage: dict[str, Any]
    KEYS = ("positions", "forces")
    ragged = True

    def fields(self) -> tuple[Any, ...]:
        return tuple(Field(f"item_*/{key}", axis=None, ragged=True) for key in self.KEYS)

    def pieces(self, sample: int) -> tuple[Piece, ...]:
        return tuple((self.files[0], f"item_{sample}/{key}", ()) for key in self.KEYS)

    def write(self, path: Path, rng: np.random.Generator) -> None:
        with h5py.File(path, "w") as file:
            for item, length in enumerate(rng.integers(10, 201, self.count)):
                for key in self.KEYS:
                    values = rng.standard_normal((length, 3))
                    file.create_dataset(f"item_{item}/{key}", data=values, **self.storage)


class Virtual(Layout):
    """One virtual dataset over contiguous files."""

    SOURCES = 8

    @cached_property
    def path(self) -> Path:
        return self.folder / f"{self.name}-{self.count}"

    @cached_property
    def files(self) -> list[str]:
        return [self.pattern(), *(str(self.path / f"{n}.h5") for n in range(self.SOURCES))]

    @cached_property
    def nbytes(self) -> int:
        return self.count * int(np.prod(_PHOTO))

    def pattern(self) -> str:
        return str(self.path / "all.h5")

    def fields(self) -> tuple[Any, ...]:
        return (Field("data"),)

    def pieces(self, sample: int) -> tuple[Piece, ...]:
        return ((self.files[0], "data", (sample,)),)

    def write(self, path: Path, rng: np.random.Generator) -> None:
        path.mkdir()
        layout = h5py.VirtualLayout((self.count, *_PHOTO), np.uint8)
        for number, rows in enumerate(np.array_split(np.arange(self.count), self.SOURCES)):
            shape = (len(rows), *_PHOTO)
            with h5py.File(path / f"{number}.h5", "w") as file:
                file["data"] = photos(rng, shape)
            layout[rows[0] : rows[-1] + 1] = h5py.VirtualSource(f"{number}.h5", "data", shape)
        with h5py.File(path / "all.h5", "w") as file:
            file.create_virtual_dataset("data", layout)


class Channels(Layout):
    """A series of maps. A sample is some steps of some channels, on one tile."""

    STEPS, SHAPE = 3, (16, 96, 192)
    SELECT = ([1, 4, 5, 9, 14], slice(16, 80), slice(32, 160))

    @property
    def samples(self) -> int:
        return self.count - self.STEPS + 1

    def fields(self) -> tuple[Any, ...]:
        return (Field("data", window=range(self.STEPS), select=self.SELECT),)

    def pieces(self, sample: int) -> tuple[Piece, ...]:
        return ((self.files[0], "data", (slice(sample, sample + self.STEPS), *self.SELECT)),)

    def write(self, path: Path, rng: np.random.Generator) -> None:
        with h5py.File(path, "w") as file:
            data = file.create_dataset("data", (self.count, *self.SHAPE), np.float32)
            for step in range(self.count):
                data[step] = rng.random(self.SHAPE, np.float32)


def _scans(rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
    return rng.integers(-1000, 3000, shape, np.int16)


def prepare(name: str, folder: Path, scale: float = 1.0) -> Workload:
    """A layout with `scale` times its usual data. Its files are made if they are missing."""
    workload = next(each for each in _all(folder, scale) if each.name == name)
    workload.make()
    return workload


def _all(folder: Path, scale: float) -> Iterator[Workload]:
    def scaled(count: int, least: int = 8) -> int:
        return max(least, round(count * scale))

    def images(name: str, plugin: Any) -> Single:
        storage = {"chunks": (1, *_PHOTO), **plugin}
        return Single(name, folder, scaled(2500), 64, photos, _PHOTO, "uint8", storage)

    gzip = {"compression": "gzip", "shuffle": True, "chunks": (32, 32, 32)}
    yield VariableLength("jpegs", folder, scaled(10_000), 64, (20_000, 60_000), text=False)
    yield Crops("crops", folder, scaled(512, 64), 4, scaled(2000), 512, 64, _scans, {})
    yield Groups("groups", folder, scaled(10_000), 32, {})
    yield Groups("groups-gzip", folder, scaled(10_000), 32, {"compression": "gzip"})
    yield images("bitshuffle", hdf5plugin.Bitshuffle(cname="lz4"))
    yield Virtual("virtual", folder, scaled(4000), 64)
    yield VariableLength("text", folder, scaled(100_000), 256, (50, 2000), text=True)
    yield Sparse("sparse", folder, scaled(40_000), 128)
    yield Crops("patches", folder, scaled(256, 48), 8, scaled(600), 384, 48, fields, gzip)
    yield Channels("channels", folder, scaled(600), 8)
    yield images("blosc2", hdf5plugin.Blosc2(cname="zstd", clevel=3))
