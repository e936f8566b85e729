"""Our own `Dataset` inside the drop-in loader."""

import pytest
from dropin_classes import compare
from processes import FIELDS, ids, is_epoch
from torch.utils import data as td

from h5prefetch import DataLoader, Dataset, Field, Index, Seed


def boxes(samples, rng):
    start = rng.integers(0, 90, (len(samples), 1))
    return 0, start, start + 5


def plain(path):
    return Dataset(path, {**FIELDS, "index": Index()})


def drawing(path):
    return Dataset(path, (Field("x", boxes=boxes), Seed()), length=50)


class Doubled(Dataset):
    def __getitem__(self, index):
        return 2 * super().__getitem__(index)


MAKERS = {
    "alone": (plain, 1),
    "subset": (lambda path: td.Subset(plain(path).subset(range(10, 90)), range(5, 60)), 1),
    "concat": (lambda path: td.ConcatDataset([plain(path), td.Subset(plain(path), [7, 3])]), 1),
    "seeds": (lambda path: Dataset(path, ("y", Seed())), 1),
    "boxes and seeds": (drawing, 0),
    "those in a concat": (lambda path: td.ConcatDataset([drawing(path)] * 2), 0),
    "local": (lambda path: td.Subset(Dataset(path, ("y", Index(local=True))), range(9, 40)), 0),
    "subclass": (lambda path: Doubled(path, "y"), 0),
}


@pytest.mark.parametrize(
    ("name", "workers"), [*((name, 0) for name in MAKERS), ("subset", 2), ("boxes and seeds", 2)]
)
def test_it_gives_torchs_batches(daemon, path, name, workers):
    make, foreseen = MAKERS[name]
    assert compare(lambda: make(path), 16, True, num_workers=workers)["foreseen"] == foreseen


@pytest.mark.parametrize("workers", [0, 2])
def test_a_shuffle_takes_a_few_decodes_with_a_quarter_of_the_memory(id_path, start_daemon, workers):
    daemon = start_daemon("4MiB", "--disk-cache", 0)
    assert is_epoch(ids(DataLoader(Dataset(id_path, FIELDS), 16, True, num_workers=workers)))
    assert daemon.status()["chunks_decoded"] < 12 * 128
