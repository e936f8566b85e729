"""A user's program, as it was run to make the fixtures and is run again to check them.

The fixtures depend on every number here. Add scenes; do not change these.
"""

import h5py
import numpy as np

from h5prefetch import Attr, Dataset, Field, Index, Loader, Mask, Seed, concat

PARTS = {"part-2.h5": 37, "part-10.h5": 66}
FIELDS = {
    "plain": lambda: {"index": Index(), "x": "x", "y": "y"},
    "windows": lambda: {
        "index": Index(),
        "x": Field("x", window=range(-1, 2), select=np.s_[::8]),
        "mask": Mask(Field("y", window=[0, 3], edge="zero")),
        "first": Attr("/", "first"),
    },
    "boxes": lambda: {"index": Index(), "y": "y", "x": Field("x", boxes=_two_rows)},
    "seeds": lambda: {"index": Index(), "x": Seed(), "y": "y"},
    "span": lambda: {"index": Index(), "x": Field("x", span=slice(3, -4))},
}


def _two_rows(samples, rng):
    start = rng.integers(0, 30, (len(samples), 1))
    return samples % 2, start, start + 2


class EpochSampler:
    """Its order follows `set_epoch`, as a `DistributedSampler`'s does."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 103

    def __iter__(self):
        return ((7 * i + 11 * self.epoch) % 103 for i in range(103))


def write_data(folder):
    first = 0
    for name, rows in PARTS.items():
        ids = np.arange(first, first + rows)
        with h5py.File(folder / name, "w") as file:
            x = ids.astype("i4")[:, None].repeat(16, 1)
            file.create_dataset("x", data=x, chunks=(5, 16), compression="gzip")
            file["y"], file.attrs["first"] = ids, first
        first += rows


def dataset(folder, fields="plain"):
    if fields == "joined":
        return concat([Dataset(folder / name, FIELDS["plain"]()) for name in reversed(PARTS)])
    return Dataset(folder / "part-*.h5", FIELDS[fields]())


def split(folder, fields="plain", **options):
    sets = dataset(folder, fields).split(**options)
    return [[int(sample["index"]) for sample in each] for each in sets]


def loader(folder, fields="plain", subset=None, **options):
    """From arguments that JSON can hold."""
    data = dataset(folder, fields)
    if options.get("sampler") == "random":
        import torch

        torch.manual_seed(7)  # As it was when the epoch began, which format 1 leaves to the user.
        options["sampler"] = torch.utils.data.RandomSampler(range(103))
    if options.get("sampler") == "by epoch":
        options["sampler"] = EpochSampler()
    if "shard" in options:
        options["shard"] = tuple(options["shard"])
    return Loader(data if subset is None else data.subset(subset), **options)


def two_epochs(loader):
    """For each batch, its samples and the sum of each one's `x`, which tells what was read."""
    return [
        [[b["index"].tolist(), b["x"].reshape(len(b["x"]), -1).sum(1).tolist()] for b in loader]
        for _ in range(2)
    ]


def written_dict():
    text = [f"na\u00efve {'x' * row}" for row in range(20)]
    ragged = [np.arange(row % 5, dtype="i4") + row for row in range(20)]
    return {"scores": written_values("f4", 20), "text": text, "inner/ids": ragged}


def written_values(dtype, rows=50):
    return (np.arange(rows * 6).reshape(rows, 2, 3) * 7 % 251).astype(dtype)
