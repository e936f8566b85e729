"""Classes of every habit that public h5py datasets have, and how to compare two loaders over one.

Workers that are spawned import this by name.
"""

import random
import time

import fsspec
import h5py
import numpy as np
import torch
from daemons import write
from torch.utils import data as td

from h5prefetch import DataLoader
from h5prefetch.cli.verdict import verdict
from h5prefetch.dropin.adoption import RECORD

ROWS, WIDTH = 96, 1024
SETTLING_SECONDS = 0.02
"""A file is not served until a further write would show in its times."""


def settled(path, **datasets):
    write(path, **datasets)
    time.sleep(SETTLING_SECONDS)
    return path


def make_file(path, first=0):
    """Each read of `x` or `z` makes h5py decode 384 KiB, which is worth serving.

    At level 0 that takes little time all the same.
    """
    x = np.arange(first, first + ROWS * WIDTH, dtype="f4").reshape(ROWS, WIDTH)
    gzip = {"chunks": (ROWS, WIDTH // 4), "compression": "gzip", "compression_opts": 0}
    order = np.random.default_rng(0).permutation(ROWS)
    return settled(path, x=(x, gzip), z=(-x, gzip), y=np.arange(ROWS), order=order)


def opened(path):
    """A small chunk cache lets a small file stand for a large one."""
    return h5py.File(path, "r", rdcc_nbytes=1024)


class Lazy(td.Dataset):
    def __init__(self, path):
        self.path, self._file, self.calls = path, None, []

    def __len__(self):
        return ROWS

    @property
    def file(self):
        if self._file is None:
            self._file = opened(self.path)
        return self._file

    def __getitem__(self, index):
        self.calls.append(index)
        return self.sample(index), len(self.calls)

    def sample(self, index):
        return self.file["x"][index], self.file["y"][index], self.file["z"][index, 10:900]


class EachCall(Lazy):
    def sample(self, index):
        with opened(self.path) as file:
            assert isinstance(file["x"], h5py.Dataset)
            return {"x": file["x"][index, ...], "y": file["y"][index]}


class InInit(Lazy):
    def __init__(self, path):
        super().__init__(path)
        self.x = self.file["x"]

    def sample(self, index):
        row = self.x[index]
        row += 1
        return row


class FileObject(Lazy):
    def sample(self, index):
        with fsspec.open(str(self.path)) as stream, opened(stream) as file:
            return file["x"][index]


class Direct(Lazy):
    def sample(self, index):
        out = np.zeros((2, WIDTH))
        self.file["x"].read_direct(out, np.s_[index], np.s_[1])
        return out, self.file["z"].astype("f8")[index]


class Table(Lazy):
    """The index is looked up in the file."""

    def sample(self, index):
        return self.file["x"][self.file["order"][index]]


class Batched(Lazy):
    def __getitems__(self, indices):
        rows, places = np.unique(indices, return_inverse=True)
        return list(self.file["x"][rows][places])


class Augments(Lazy):
    """It draws from every generator, before and after reading."""

    def sample(self, index):
        start = random.randrange(50) + np.random.randint(50) + int(torch.randint(50, ()))
        row = self.file["x"][index, start : start + 800]
        return row * random.random() + np.random.rand() + torch.rand(()).item()


class Steered(Lazy):
    """Each read depends on the values of the one before."""

    def sample(self, index):
        for _ in range(5):
            row = self.file["x"][index]
            index = (int(row[0]) // WIDTH * 7 + 1) % ROWS
        return row


class Calls:
    def __init__(self, function, length=16):
        self.function, self.length = function, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.function(index)


class Stream(td.IterableDataset):
    def __init__(self, path):
        self.path = path

    def __iter__(self):
        worker = td.get_worker_info()
        rows = range(worker.id, ROWS, worker.num_workers) if worker else range(ROWS)
        assert worker is None or worker.dataset is self
        with opened(self.path) as file:
            for row in random.sample(rows, len(rows)):
                yield file["x"][row]


def history(loader, epochs=2):
    """All that a program could observe: batches, and the random state around them."""
    seen = []
    for _ in range(epochs):
        seen += [(batch, torch.rand(())) for batch in loader]
        seen.append((random.random(), np.random.rand(), torch.rand(())))
    return seen


def compare(make, *arguments, epochs=2, options=dict, **fixed):
    """Run both loaders from the same seeds, each on a new dataset. Returns our stats."""
    results, settles_at = [], time.monotonic() + SETTLING_SECONDS
    for kind in (td.DataLoader, DataLoader):
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        dataset = make()
        loader = kind(dataset, *arguments, **options(), **fixed)
        results.append((history(loader, epochs), getattr(dataset, "calls", None)))
        time.sleep(max(0, settles_at - time.monotonic()))
    assert_equal(*results)
    return loader.stats()


def said(dataset, batch_size=4):
    """The lines and the code with which `h5prefetch run` would end."""
    time.sleep(SETTLING_SECONDS)
    loader = DataLoader(dataset, batch_size, True, collate_fn=len)
    vars(loader)[RECORD].traces = []
    list(loader)
    counts = vars(loader)[RECORD].ledger.counts
    counts["seconds"] = counts["wait_seconds"]  # Whatever else the machine was doing.
    return verdict([vars(loader)[RECORD]], suggests=True)


def assert_equal(theirs, ours):
    assert type(ours) is type(theirs)
    if isinstance(theirs, dict):
        assert list(ours) == list(theirs)
        assert_equal(list(theirs.values()), list(ours.values()))
    elif isinstance(theirs, list | tuple):
        for pair in zip(theirs, ours, strict=True):
            assert_equal(*pair)
    elif isinstance(theirs, torch.Tensor):
        assert_equal(theirs.numpy(), ours.numpy())
    elif isinstance(theirs, np.ndarray | np.generic):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        assert ours.dtype.metadata == theirs.dtype.metadata
        assert np.array_equal(ours, theirs)
    else:
        assert ours == theirs
