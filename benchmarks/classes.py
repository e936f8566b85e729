"""Dataset classes in the habits of public projects, each with data laid out as its project's is."""

import random
from pathlib import Path
from typing import Any, ClassVar

import fsspec
import h5py
import numpy as np
import torch
from scipy import ndimage

from benchmarks.workloads import SEED, Workload, fields, make_once, pairs, photos


class Habit:
    usual: ClassVar[int]
    """How many it has of what it grows by."""
    batch: ClassVar[int]
    predictable: ClassVar[bool] = True
    """Whether the index decides the read."""

    def __init__(self, folder: Path, scale: float) -> None:
        self.count = max(2, round(self.usual * scale))
        self.folder = folder / f"{type(self).__name__.lower()}-{self.count}"
        self.files: dict[int, Any] = {}
        make_once(self.folder, self._make)

    def __len__(self) -> int:
        return self.count

    def name(self, number: int = 0) -> str:
        return str(self.folder / f"part_{number}.h5")

    def write(self, folder: Path, rng: np.random.Generator) -> None:
        raise NotImplementedError

    def _make(self, folder: Path) -> None:
        folder.mkdir()
        self.write(folder, np.random.default_rng(SEED))


class Robomimic(Habit):
    usual, batch = 40, 16
    STEPS, WINDOW = 120, 10
    VECTORS: ClassVar = {"obs/eef_pos": 3, "obs/eef_quat": 4, "obs/gripper": 2, "actions": 7}
    CAMERAS = "obs/agentview_image", "obs/wrist_image"

    def __len__(self) -> int:
        return self.count * self.STEPS

    def write(self, folder: Path, rng: np.random.Generator) -> None:
        with h5py.File(folder / "part_0.h5", "w") as file:
            for demo in range(self.count):
                for key in self.CAMERAS:
                    file[f"data/demo_{demo}/{key}"] = photos(rng, (self.STEPS, 84, 84, 3))
                for key, width in self.VECTORS.items():
                    file[f"data/demo_{demo}/{key}"] = rng.random((self.STEPS, width))

    def __getitem__(self, index: int) -> Any:
        if not self.files:
            self.files[0] = h5py.File(self.name(), "r", swmr=True, libver="latest")
        demo, step = divmod(index, self.STEPS)
        sample: dict[str, Any] = {"obs": {}}
        for key in (*self.CAMERAS, *self.VECTORS):
            values = self.files[0][f"data/demo_{demo}/{key}"][step : step + self.WINDOW]
            padded = np.concatenate([values, *[values[-1:]] * (self.WINDOW - len(values))])
            (sample["obs"] if "/" in key else sample)[key.rpartition("/")[2]] = padded
        return sample


class Act(Habit):
    usual, batch, predictable = 24, 8, False
    STEPS, VISITS = 30, 16

    def __len__(self) -> int:
        return self.count * self.VISITS

    def write(self, folder: Path, rng: np.random.Generator) -> None:
        for episode in range(self.count):
            with h5py.File(folder / f"part_{episode}.h5", "w") as file:
                frames = rng.integers(0, 256, (self.STEPS, 480, 640, 3), np.uint8)
                file.create_dataset("observations/images/top", data=frames, chunks=(1, 480, 640, 3))
                file["observations/qpos"], file["action"] = rng.random((2, self.STEPS, 14), "f4")
                file.attrs["sim"] = True

    def __getitem__(self, index: int) -> Any:
        with h5py.File(self.name(index % self.count), "r") as root:
            is_sim, shape = root.attrs["sim"], root["/action"].shape
            step = np.random.choice(shape[0])
            qpos, frame = root["/observations/qpos"][step], root["/observations/images/top"][step]
            action = root["/action"][step if is_sim else max(0, step - 1) :]
        padded = np.zeros(shape, np.float32)
        padded[: len(action)] = action
        images = torch.einsum("k h w c -> k c h w", torch.from_numpy(np.stack([frame]))) / 255.0
        return images, torch.from_numpy(qpos), padded, np.arange(shape[0]) >= len(action)


class TheWell(Habit):
    usual, batch = 3, 8
    FIELDS, STARTS = ("density", "pressure", "velocity_x", "velocity_y"), 97

    def __len__(self) -> int:
        return self.count * 2 * self.STARTS

    def write(self, folder: Path, rng: np.random.Generator) -> None:
        for number in range(self.count):
            with h5py.File(folder / f"part_{number}.h5", "w") as file:
                group = file.create_group("t0_fields")
                group.attrs["field_names"] = self.FIELDS
                for name in self.FIELDS:
                    group[name] = rng.random((2, 101, 128, 384), "f4")
                    group[name].attrs.update(sample_varying=True, dim_varying=[True, True])

    def __getitem__(self, index: int) -> Any:
        number, rest = divmod(index, 2 * self.STARTS)
        trajectory, step = divmod(rest, self.STARTS)
        parts = []
        with fsspec.open(self.name(number)) as stream, h5py.File(stream, "r") as file:
            for name in file["t0_fields"].attrs["field_names"]:
                field = file["t0_fields"][name]
                assert field.attrs["sample_varying"] and all(field.attrs["dim_varying"])  # noqa: PT018
                parts.append((torch.as_tensor(field[trajectory, step : step + 5]) - 0.5) / 0.3)
        joined = torch.stack(parts, -1)
        axes = torch.linspace(0, 1, 128), torch.linspace(0, 1, 384)
        grid = torch.stack(torch.meshgrid(*axes, indexing="ij"), -1)
        return {"input": joined[:4], "output": joined[4:], "grid": grid}


class Srcnn(Habit):
    usual, batch = 22_000, 16

    def write(self, folder: Path, rng: np.random.Generator) -> None:
        with h5py.File(folder / "part_0.h5", "w") as file:
            file["lr"], file["hr"] = 255 * rng.random((2, self.count, 33, 33), "f4")

    def __getitem__(self, index: int) -> Any:
        with h5py.File(self.name(), "r") as file:
            return (file["lr"][index] / 255.0)[None], (file["hr"][index] / 255.0)[None]


class FourCastNet(Habit):
    usual, batch = 30, 1
    YEARS, CHANNELS = 3, np.arange(20)

    def __len__(self) -> int:
        return self.YEARS * (self.count - 1)

    def write(self, folder: Path, rng: np.random.Generator) -> None:
        for year in range(self.YEARS):
            with h5py.File(folder / f"part_{year}.h5", "w") as file:
                file["fields"] = rng.random((self.count, 21, 721, 180), "f4")

    def __getitem__(self, index: int) -> Any:
        year, step = divmod(index, self.count - 1)
        if year not in self.files:
            self.files[year] = h5py.File(self.name(year), "r")["fields"]
        steps = [self.files[year][step + ahead, self.CHANNELS][:, :720] for ahead in (0, 1)]
        for values in steps:
            values -= np.full((20, 1, 1), 0.5, "f4")
            values /= np.full((20, 1, 1), 0.3, "f4")
        return [torch.as_tensor(values) for values in steps]


class Ssl4mis(Habit):
    usual, batch = 664, 24

    def write(self, folder: Path, rng: np.random.Generator) -> None:
        for number in range(self.count):
            with h5py.File(folder / f"part_{number}.h5", "w") as file:
                image = fields(rng, (216, 256))
                file.create_dataset("image", data=image, compression="gzip")
                file.create_dataset("label", data=(image > 9).astype("u1"), compression="gzip")

    def __getitem__(self, index: int) -> Any:
        file = h5py.File(self.name(index), "r")
        image, label = file["image"][:], file["label"][:]
        if random.random() > 0.75:
            angle = np.random.randint(-20, 20)
            image, label = (
                ndimage.rotate(a, angle, order=0, reshape=False) for a in (image, label)
            )
        image, label = (ndimage.zoom(a, (256 / 216, 1), order=0) for a in (image, label))
        return {"image": torch.from_numpy(image)[None], "label": torch.from_numpy(label)}


class Pairs(Habit):
    usual, batch = 4_000_000, 1024
    STORAGE: ClassVar[dict[str, Any]] = {}

    def write(self, folder: Path, rng: np.random.Generator) -> None:
        with h5py.File(folder / "part_0.h5", "w") as file:
            file.create_dataset("pairs", data=pairs(rng, (self.count, 2)), **self.STORAGE)

    def __getitem__(self, index: int) -> Any:
        if not self.files:
            self.files[0] = h5py.File(self.name(), "r")["pairs"]
        row = self.files[0][index]
        return row[0], row[1]


class PairsGzip(Pairs):
    STORAGE: ClassVar = {"compression": "gzip"}


PUBLIC = Robomimic, Act, TheWell, Srcnn, FourCastNet, Ssl4mis


class ByIndex:
    """One of the benchmark's workloads, with one dataset."""

    file: Any = None

    def __init__(self, workload: Workload) -> None:
        self.workload = workload

    def __len__(self) -> int:
        return self.workload.samples

    def __getitem__(self, sample: int) -> list[Any]:
        ((name, path, index),) = self.workload.pieces(sample)
        if self.file is None:
            self.file = h5py.File(name, "r")
        return [self.file[path][index]]


class ByTable(ByIndex):
    def __init__(self, workload: Workload) -> None:
        super().__init__(workload)
        self.table = np.random.default_rng(SEED).permutation(workload.samples)

    def __getitem__(self, sample: int) -> list[Any]:
        return super().__getitem__(self.table[sample])
