"""What follows from a sample's place in the order: `Seed`, a local `Index` and `loader.epoch`."""

from itertools import count, islice

import numpy as np
import pytest

from h5prefetch import Dataset, Index, Loader, Seed

ORDERS = [{}, {"shuffle": True}, {"shuffle": "chunks"}, {"sampler": [5, 5, 7] * 30}]


@pytest.fixture
def seeded(daemon, path):
    return Dataset(path, ("y", Seed()))


def seeds(batches):
    return [seed for _, each in batches for seed in each.tolist()]


def test_seeds_are_the_same_in_every_release(seeded):
    batch = next(iter(Loader(seeded, 2)))[1]
    assert (batch.dtype, batch.tolist()) == (np.int64, [4914554436083059049, 3852498300406625982])


@pytest.mark.parametrize("order", ORDERS, ids=str)
def test_seeds_differ_by_place_epoch_and_seed_and_repeat_on_resume(seeded, order):
    loader, first, second = (Loader(seeded, size, seed=3, **order) for size in (8, 8, 5))
    epochs = seeds(loader) + seeds(loader)
    everything = epochs + seeds(Loader(seeded, 8, seed=4, **order))
    assert len(set(everything)) == len(everything)
    assert min(everything) >= 0
    head = seeds(islice(first, 3))
    second.load_state_dict(first.state_dict())
    assert head + seeds(second) + seeds(second) == epochs


def test_a_samples_seed_does_not_depend_on_the_number_of_ranks(seeded):
    def pairs(batches):
        return [pair for batch in batches for pair in zip(*batch, strict=True)]

    def ranks(world):
        return [Loader(seeded, 5, True, seed=1, shard=(n, world), even=False) for n in range(world)]

    before, after = ranks(2), ranks(3)
    found = [pair for loader in before for pair in pairs(islice(loader, 4))]
    for loader in after:
        loader.load_state_dict(before[0].state_dict())
        found += pairs(loader)
    assert sorted(found) == sorted(pairs(ranks(1)[0]))


def test_outside_a_loader_seeds_follow_numpys_global_generator(seeded):
    np.random.seed(0)
    found = seeds([seeded[[1, 1]], seeded[[1]]])
    np.random.seed(0)
    assert len(set(found)) == 3
    assert seeds([seeded[[1, 1]]]) == found[:2]


@pytest.mark.parametrize("order", [*ORDERS[:3], {"sampler": [5, -1, 5]}], ids=str)
def test_a_local_index_is_the_place_in_the_subset(daemon, path, order):
    data = Dataset(path, ("y", Index(), Index(local=True)))
    subset, picks = data.subset(np.s_[::-1]).subset(np.s_[::3]), np.arange(100)[::-3]
    for y, whole, local in [*Loader(subset, 4, seed=0, **order), subset[[2, -1]]]:
        assert y.tolist() == whole.tolist() == picks[local].tolist()
        assert local.min() >= 0
    assert data[7] == (7, 7, 7)


def test_the_epoch_is_the_one_that_runs_or_else_the_next(data):
    loader = Loader(data, 50)
    assert loader.epoch == 0
    assert [loader.epoch for _ in loader] == [0, 0]
    assert loader.epoch == 1
    for _ in loader:
        state = loader.state_dict()
        break
    assert loader.epoch == 2
    loader.set_epoch(7)
    assert loader.epoch == 7
    loop = iter(loader)
    assert [loader.epoch for _ in loop] == [7, 7]
    assert loader.epoch == 8
    loader.load_state_dict(state)
    assert loader.epoch == 1


def test_an_endless_iterator_stays_in_its_epoch(data):
    loader = Loader(data, 2, sampler=(n % 100 for n in count()))
    next(iter(loader))
    assert loader.epoch == 0
