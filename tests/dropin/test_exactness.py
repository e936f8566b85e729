"""Batches, side effects and random state equal torch's, for classes of every habit."""

import itertools
import multiprocessing
import pickle

import dropin_classes as classes
import numpy as np
import pytest
import torch
from dropin_classes import ROWS, Lazy, compare
from torch.utils import data as td

from h5prefetch import DataLoader
from h5prefetch.dropin import order

pytestmark = [pytest.mark.usefixtures("daemon"), pytest.mark.filterwarnings("error:h5prefetch")]

# The least share of its reads that is prefetched. Those of `y` and `order` are made on the spot.
HABITS = {
    "Lazy": 0.6,
    "EachCall": 0.45,
    "InInit": 0.9,
    "FileObject": 0.9,
    "Direct": 0.9,
    "Table": 0.2,
    "Batched": 0,
    "Augments": 0.7,
    "Steered": 0.4,
}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("habit", HABITS)
def test_a_class_gives_torchs_batches(h5, habit, workers):
    stats = compare(lambda: getattr(classes, habit)(h5), 8, True, num_workers=workers)
    assert stats["foreseen"] >= HABITS[habit], stats
    assert stats["served"] == 1, stats


@pytest.mark.parametrize("workers", [0, 2])
def test_an_iterable_dataset_is_served(h5, workers):
    assert compare(lambda: classes.Stream(h5), 7, num_workers=workers, epochs=1)["served"] == 1


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_persistent_workers_of_every_start_method(h5, method):
    options = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": method}
    assert compare(lambda: classes.EachCall(h5), 8, True, **options)["foreseen"] > 0.45


def test_persistent_workers_tell_each_other_of_a_table(h5):
    options = {"num_workers": 2, "persistent_workers": True}
    assert compare(lambda: classes.Table(h5), 8, True, **options)["foreseen"] > 0.2


class Adaptive:
    """Each batch follows the latest draw of the training step."""

    def __iter__(self):
        for _ in range(12):
            yield torch.randint(ROWS, (4,))


class Restarting:
    """It is its own iterator."""

    def __iter__(self):
        self.rows = iter(range(0, ROWS, 2))
        return self

    def __next__(self):
        return [next(self.rows) for _ in range(4)]


def noisy_collate(samples):
    return np.stack([x for (x, _, _), _ in samples]) + np.random.rand()


OPTIONS = {
    "in order": lambda: {"batch_size": 10, "drop_last": True},
    "no batches": lambda: {"batch_size": None, "shuffle": True},
    "generator": lambda: {"batch_size": 8, "shuffle": True, "generator": torch.Generator()},
    "weighted": lambda: {"batch_size": 8, "sampler": td.WeightedRandomSampler(range(ROWS), 60)},
    "distributed": lambda: {"batch_size": 8, "sampler": td.DistributedSampler(range(ROWS), 2, 1)},
    "one pass only": lambda: {"batch_sampler": iter([[5, 1], [1], [9, 9, 9]])},
    "collate": lambda: {"batch_size": 8, "shuffle": True, "collate_fn": noisy_collate},
    "own iterator": lambda: {"batch_sampler": Restarting()},
    "adaptive": lambda: {"batch_sampler": Adaptive()},
}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("name", OPTIONS)
def test_any_sampler_and_collate_fn(h5, name, workers):
    stats = compare(lambda: Lazy(h5), options=OPTIONS[name], num_workers=workers, epochs=1)
    assert stats["foreseen"] > 0.25, stats


@pytest.mark.parametrize("size", [5, None])
@pytest.mark.parametrize(
    "make",
    [
        lambda: td.SequentialSampler(range(ROWS)),
        lambda: td.RandomSampler(range(ROWS)),
        lambda: td.RandomSampler(range(ROWS), replacement=True, num_samples=90),
        lambda: td.SubsetRandomSampler(np.arange(9, 60)),
        lambda: td.WeightedRandomSampler(range(ROWS), 60),
        lambda: td.DistributedSampler(range(ROWS), 2, 1),
        lambda: [7, 3, 3, 8, 1, 2, 0],
    ],
)
def test_the_rest_of_torchs_samplers_is_known_without_drawing(make, size):
    iterator = iter(td.BatchSampler(make(), size, False) if size else make())
    next(iterator)
    state, coming = torch.get_rng_state(), order.coming(iterator, bool(size))
    guessed = list(itertools.takewhile(bool, map(coming, itertools.count())))
    assert torch.equal(state, torch.get_rng_state())
    assert guessed == [batch if size else [batch] for batch in iterator]


def test_torchs_wrappers_of_a_class_are_foreseen(h5):
    def make():
        return td.Subset(td.ConcatDataset([classes.InInit(h5)] * 2), range(50, 150))

    assert compare(make, 8, True)["foreseen"] > 0.8


class Loud(Lazy):
    """It leaves a trace of every call wherever another process could see it."""

    def __init__(self, path, folder):
        super().__init__(path)
        folder.mkdir()
        self.folder, self.log = folder, open(folder / "kept", "w", buffering=1)  # noqa: SIM115
        self.notes = open(path, "rb", buffering=0)  # noqa: SIM115
        self.count, self.rows = multiprocessing.Value("i"), torch.zeros(ROWS).share_memory_()

    def __len__(self):
        print("len")
        return ROWS

    def sample(self, index):
        print("sample", index)
        print(index, file=self.log)
        with open(self.folder / "opened", "a") as log:
            print(index, file=log)
        with self.count.get_lock():
            self.count.value += 1
        note = self.notes.read(1)
        row = self.file["x"][index]
        self.rows[index] += float(row[1])
        torch.save(torch.tensor(row[1]), self.folder / f"{index}.pt")
        return row, note

    def traces(self):
        self.log.close(), self.notes.close()
        saved = {path.name: torch.load(path).item() for path in self.folder.glob("*.pt")}
        logs = [(self.folder / name).read_text() for name in ("kept", "opened")]
        return self.count.value, self.rows.tolist(), saved, logs


@pytest.mark.parametrize("workers", [0, 1])
def test_the_class_is_called_exactly_as_torch_calls_it(h5, tmp_path, capfd, workers):
    made = []

    def make():
        print("begin")
        made.append(Loud(h5, tmp_path / str(len(made))))
        return made[-1]

    assert compare(make, 8, True, num_workers=workers, epochs=1)["foreseen"] > 0.9
    assert made[0].traces() == made[1].traces()
    _, theirs, ours = capfd.readouterr().out.split("begin")
    assert sorted(ours.split()) == sorted(theirs.split())


def test_without_foresight_reads_are_still_served(h5):
    stats = (loader := DataLoader(classes.InInit(h5), 8, foresight=False)).stats()
    assert (stats["reads"], stats["not_served"]) == (0, {})
    list(loader)
    assert loader.stats()["not_foreseen"]["foresight is off"] >= ROWS - 1


@pytest.mark.parametrize("workers", [0, 1])
def test_a_failed_batch_raises_as_torchs_does_and_the_loop_can_go_on(h5, workers):
    def run(kind):
        order = [[1], [2, ROWS], [3]]
        batches = iter(kind(Lazy(h5), batch_sampler=order, num_workers=workers))
        first = next(batches)
        with pytest.raises(IndexError, match="out of range"):
            next(batches)
        return first, list(batches)

    classes.assert_equal(run(td.DataLoader), run(DataLoader))


def test_it_is_a_torch_loader_that_pickles_and_leaves_torchs_own_alone(h5, daemon):
    loader = pickle.loads(pickle.dumps(DataLoader(Lazy(h5), 8)))
    assert isinstance(loader, td.DataLoader)
    assert loader.collate_fn == td.default_collate
    loader.collate_fn = len
    assert list(loader) == [8] * 12
    assert loader.stats()["served"]
    before = daemon.status()["bytes_delivered"]
    list(td.DataLoader(loader.dataset, 8))
    assert daemon.status()["bytes_delivered"] == before
