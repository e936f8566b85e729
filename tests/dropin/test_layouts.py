"""Classes in the habits of public projects, over their layouts, give torch's batches."""

import itertools

import fsspec
import h5py
import numpy as np
import pytest
import torch
from dropin_classes import compare, opened, said
from torch.utils import data as td

RNG, TURNS = np.random.default_rng(0), itertools.count()


def put(group, name, shape, dtype="f4", **attributes):
    """Layouts take turns: contiguous, in small chunks, and compressed."""
    storage = [{}, {"chunks": (1, *shape[1:])}, {"compression": "gzip"}][next(TURNS) % 3]
    values = RNG.integers(1, 100, shape).astype(dtype)
    group.create_dataset(name, data=values, **storage).attrs.update(attributes)


def created(path):
    path.parent.mkdir(exist_ok=True)
    return h5py.File(path, "w")


class Layout(td.Dataset):
    length, served = 48, 1

    def __init__(self, folder):
        self.folder, self.handles = folder, {}

    def __len__(self):
        return self.length

    def options(self):
        return {"batch_size": 6, "shuffle": True, "collate_fn": list}

    def handle(self, name):
        if name not in self.handles:
            self.handles[name] = opened(self.folder / name)
        return self.handles[name]


class ParallelFolders(Layout):
    def write(self):
        for kind in ("input", "target", "mask", "background"):
            for number in range(1, 7):
                with created(self.folder / kind / f"pt-{number}.h5") as file:
                    put(file, "images", (1 if kind == "background" else 8, 8, 8), "u1")

    def __getitem__(self, index):
        sample = {}
        for kind in ("input", "target", "mask", "background"):
            number, row = (index // 12, 0) if kind == "background" else divmod(index, 8)
            with opened(self.folder / kind / f"pt-{number + 1}.h5") as file:
                sample[kind] = torch.from_numpy(file["images"][row]) / 255
        return sample


class PCam(Layout):
    def write(self):
        with created(self.folder / "x.h5") as x, created(self.folder / "y.h5") as y:
            put(x, "x", (48, 12, 12, 3), "u1"), put(y, "y", (48, 1, 1, 1), "u1")

    def __getitem__(self, index):
        with opened(self.folder / "x.h5") as x, opened(self.folder / "y.h5") as y:
            return x["x"][index], int(y["y"][index, 0, 0, 0])


class AudioSet(Layout):
    def write(self):
        for number in range(6):
            with created(self.folder / f"part{number}.h5") as file:
                put(file, "waveform", (8, 400), "i2"), put(file, "target", (8, 20), "?")
                file["audio_name"] = np.array([f"Y{number}{n}.wav" for n in range(8)], "S20")

    def options(self):
        def balanced(state=np.random.RandomState(1)):  # noqa: B008
            for _ in range(8):
                yield [{"file": f"part{n}.h5", "row": state.randint(8)} for n in range(6)]

        return {"batch_sampler": balanced(), "collate_fn": list}

    def __getitem__(self, meta):
        with opened(self.folder / meta["file"]) as file:
            name, wave = file["audio_name"][meta["row"]].decode(), file["waveform"][meta["row"]]
            return name, wave / 32767, file["target"][meta["row"]].astype(np.float32)


class FastMRI(Layout):
    slices = tuple((f"file_brain_{'ABCDEF'[n]}X.h5", k) for n in range(6) for k in range(5 + n))
    length = len(slices)

    def write(self):
        for number, (name, last) in enumerate(dict(self.slices).items()):
            with created(self.folder / name) as file:
                put(file, "kspace", (last + 1, 2, 8, 6 + number), "c8")
                file["mask"], file.attrs["max"] = RNG.random(6 + number), number

    def __getitem__(self, index):
        name, place = self.slices[index]
        with opened(self.folder / name) as file:
            return file["kspace"][place], np.asarray(file["mask"]), dict(file.attrs)


class Robomimic(Layout):
    KEYS = "obs/image", "obs/pos", "actions"

    def write(self):
        with h5py.File(self.folder / "demos.hdf5", "w", libver="latest") as file:
            for demo in range(6):
                for key, shape, dtype in zip(
                    self.KEYS, [(8, 8, 3), (3,), (7,)], "Bdd", strict=True
                ):
                    put(file, f"data/demo_{demo}/{key}", (8, *shape), dtype)

    def __getitem__(self, index):
        if not self.handles:
            options = {"swmr": True, "libver": "latest", "rdcc_nbytes": 0}
            self.handles[0] = h5py.File(self.folder / "demos.hdf5", "r", **options)
        demo, step = divmod(index, 8)
        start, stop = max(0, step - 1), min(8, step + 3)
        rows = np.arange(step - 1, step + 3)
        windows = {k: self.handles[0][f"data/demo_{demo}/{k}"][start:stop] for k in self.KEYS}
        taken = rows.clip(0, 7)
        return {key: values[taken - start] for key, values in windows.items()}, taken == rows


class Aloha(Layout):
    """The step is drawn at random."""

    def write(self):
        for episode in range(6):
            with created(self.folder / f"episode_{episode}.hdf5") as file:
                for camera in ("top", "wrist"):
                    put(file, f"observations/images/{camera}", (20, 6, 8, 3), "u1")
                put(file, "action", (20, 14))

    def __getitem__(self, index):
        with opened(self.folder / f"episode_{index % 6}.hdf5") as root:
            step = np.random.choice(root["/action"].shape[0])
            frames = [root[f"/observations/images/{name}"][step] for name in ("top", "wrist")]
            action = root["/action"][step : step + 10]
        padded = np.zeros((10, 14), np.float32)
        padded[: len(action)] = action
        return np.stack(frames), padded, np.arange(10) >= len(action)


class FlatEpisodes(Layout):
    def write(self):
        with created(self.folder / "flat.h5") as file:
            put(file, "pixels", (96, 8, 8), "u1"), put(file, "action", (96, 4))
            file["ep_offset"] = np.arange(0, 96, 16)

    def __getitem__(self, index):
        file = self.handle("flat.h5")
        start = file["ep_offset"][index // 8] + index % 8
        return file["pixels"][start : start + 8 : 4], file["action"][start : start + 8]


class Era5(Layout):
    CHANNELS = (5, 1, 2)

    def write(self):
        for year in range(6):
            with created(self.folder / f"{1979 + year}.h5") as file:
                put(file, "fields", (20, 6, 12, 16))

    def locate(self, index):
        return self.handle(f"{1979 + index // 8}.h5")["fields"], 6 + index % 8

    def __getitem__(self, index):
        fields, now = self.locate(index)
        channels, back = np.unique(self.CHANNELS, return_inverse=True)
        before = fields[now - 6 : now + 1 : 6, channels, 2:10, :12]
        return before[:, back], fields[now + 6, channels, 2:10, :12][back]


class Era5Virtual(Era5):
    served = 0

    def write(self):
        super().write()
        layout = h5py.VirtualLayout((120, 6, 12, 16), "f4")
        for year in range(6):
            source = h5py.VirtualSource(f"{1979 + year}.h5", "fields", (20, 6, 12, 16))
            layout[20 * year : 20 * year + 20] = source
        with created(self.folder / "all.h5") as file:
            file.create_virtual_dataset("fields", layout)

    def locate(self, index):
        return self.handle("all.h5")["fields"], 6 + 2 * index


class TheWell(Layout):
    def write(self):
        with created(self.folder / "well.hdf5") as file:
            put(file, "t0_fields/density", (6, 12, 16, 16))

    def __getitem__(self, index):
        if not self.handles:
            self.handles[0] = opened(fsspec.filesystem("file").open(self.folder / "well.hdf5"))
        trajectory, time = divmod(index, 8)
        return torch.as_tensor(self.handles[0]["t0_fields"]["density"][trajectory, time : time + 4])


class DeepCam(Layout):
    length = 24

    def write(self):
        for number in range(24):
            with created(self.folder / f"data-1996-{number:02}-1.h5") as file:
                put(file, "climate/data", (8, 12, 16))
                file["climate/labels_0"] = RNG.integers(0, 3, (8, 12))

    def __getitem__(self, index):
        with opened(self.folder / f"data-1996-{index:02}-1.h5") as file:
            return file["climate/data"][..., [0, 1, 2, 10]], file["climate/labels_0"][...]


class UNetGrid(Layout):
    def write(self):
        for number in range(6):
            with created(self.folder / f"case_{number}" / "volume.h5") as file:
                put(file, "raw", (24, 24, 24)), put(file, "label", (24, 24, 24), "u1")

    def corner(self, index):
        return 12 * np.array(np.unravel_index(index % 8, (2, 2, 2)))

    def __getitem__(self, index):
        box = tuple(slice(start, start + 10) for start in self.corner(index))
        with opened(self.folder / f"case_{index // 8}" / "volume.h5") as file:
            return file["raw"][box], file["label"][box]


class UNetRandom(UNetGrid):
    def corner(self, index):
        return np.random.randint(0, 15, 3)


class AnnData(Layout):
    def write(self):
        with created(self.folder / "cells.h5ad") as file:
            file["X/indptr"] = ends = np.append(0, RNG.integers(1, 300, 48).cumsum())
            put(file, "X/data", (ends[-1],)), put(file, "X/indices", (ends[-1],), "i4")

    def __getitem__(self, index):
        matrix = self.handle("cells.h5ad")["X"]
        start, stop = matrix["indptr"][index : index + 2]
        dense = np.zeros(100, np.float32)
        values = matrix["data"][start:stop]
        dense[matrix["indices"][start:stop]] = values
        return dense


class Minari(Layout):
    def write(self):
        with created(self.folder / "main_data.hdf5") as file:
            for episode in range(6):
                group = file.create_group(f"episode_{episode}")
                put(group, "observations", (9, 11), "f8"), put(group, "actions", (8, 3))

    def __getitem__(self, index):
        with opened(self.folder / "main_data.hdf5") as file:
            group, step = file[f"episode_{index // 8}"], index % 8
            seen = group["observations"][()]
            return seen[step], group["actions"][step], seen[step + 1]


class JetTables(Layout):
    def write(self):
        with created(self.folder / "jets.h5") as file:
            put(file, "jets", (48,), [(f"m{n}", "fdih"[n % 4]) for n in range(30)])

    def __getitem__(self, index):
        names = ["m7", "m0", "m29", "m2"]
        jet = self.handle("jets.h5")["jets"].fields(names)[index]
        return np.array([jet[name] for name in names], np.float32)


class Reanalysis(Layout):
    length = 45

    def write(self):
        for year in range(6):
            with created(self.folder / f"t2m_{2000 + year}.nc") as file:
                put(file, "t2m", (8, 10, 12), "i2", scale_factor=0.1 + year, add_offset=270 - year)

    def __getitem__(self, index):
        pieces = []
        for year in range(index // 8, (index + 3) // 8 + 1):
            packed = self.handle(f"t2m_{2000 + year}.nc")["t2m"]
            values = packed[max(0, index - 8 * year) : index + 4 - 8 * year]
            pieces.append(values * packed.attrs["scale_factor"] + packed.attrs["add_offset"])
        return np.concatenate(pieces)


def descendants(kind):
    return [each for child in kind.__subclasses__() for each in (child, *descendants(child))]


@pytest.mark.parametrize("kind", descendants(Layout))
def test_a_public_layout_gives_torchs_batches(tmp_path, kind):
    kind(tmp_path).write()
    stats = compare(lambda: kind(tmp_path), options=kind(tmp_path).options)
    assert stats["served"] == kind.served, stats


DECLARED = {PCam, Robomimic, Era5, FastMRI, DeepCam, Minari}


def noting(function, results):
    return lambda *given, **named: results.append(function(*given, **named)) or results[-1]


@pytest.mark.parametrize("kind", [each for each in descendants(Layout) if each is not AudioSet])
def test_a_printed_dataset_gives_the_arrays_that_the_class_read(
    tmp_path, daemon, monkeypatch, kind
):
    (theirs := kind(tmp_path)).write()
    (_, code), pasted, read = said(kind(tmp_path)), {}, []
    assert bool(code) == (kind in DECLARED), code
    if code:
        exec(code, pasted)
        assert len(pasted["data"]) == len(theirs)
        with pasted["loader"] as loader:
            assert sum(len(batch[0]) for batch in loader) == len(theirs)
        for name in ("__getitem__", "__array__"):
            monkeypatch.setattr(h5py.Dataset, name, noting(getattr(h5py.Dataset, name), read))
        for index in range(len(theirs)):
            read.clear(), theirs[index]
            arrays = pasted["data"][index]
            if "Mask" in code:
                arrays = [each[arrays[-1]] for each in arrays[:-1]]
            assert [each.tolist() for each in arrays] == [each.tolist() for each in read]
