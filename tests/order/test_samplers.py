"""Samplers that draw at random, across a resume and across ranks."""

import json
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils import data as td

from h5prefetch import Loader

ROWS = range(100)
RANDOM = {
    "random": lambda generator: td.RandomSampler(ROWS, generator=generator),
    "replacement": lambda generator: td.RandomSampler(ROWS, True, 170, generator),
    "subset": lambda generator: td.SubsetRandomSampler(range(5, 60), generator),
    "weighted": lambda generator: td.WeightedRandomSampler(ROWS, 130, generator=generator),
}


def lists(batches):
    return [batch.tolist() for batch in batches]


def flat(batches):
    return [number for batch in lists(batches) for number in batch]


def resumed(loader, state):
    loader.load_state_dict(json.loads(json.dumps(state)))
    return loader


@pytest.mark.parametrize("make", RANDOM.values(), ids=RANDOM)
@pytest.mark.parametrize("own", [False, True])
@pytest.mark.parametrize("form", ["plain", "batched", "sharded"])
def test_torchs_samplers_resume_and_leave_the_global_generator_alone(data, make, own, form):
    def loader():
        sampler = make(torch.Generator().manual_seed(1) if own else None)
        if form == "batched":
            return Loader(data, batch_sampler=td.BatchSampler(sampler, 10, False))
        return Loader(data, 10, sampler=sampler, shard=form == "sharded" and (1, 2))

    def steps(loader):
        """Each takes a random number, as dropout does."""
        while True:
            for batch in loader:
                yield batch.tolist(), torch.rand(()).item()

    torch.manual_seed(0)
    unbroken, whole, saved = loader(), [], []
    length = len(unbroken)
    for step in islice(steps(unbroken), 3 * length):
        whole.append(step)
        saved.append((unbroken.state_dict(), torch.get_rng_state()))

    state, _ = saved[length + 1]
    assert state["format"] == 2
    before = torch.manual_seed(99).get_state()
    assert lists(resumed(loader(), state)) == [batch for batch, _ in whole[length + 2 : 2 * length]]
    assert torch.equal(torch.get_rng_state(), before)

    for done in length, length + 2:
        state, generator = saved[done - 1]
        other = resumed(loader(), state)
        torch.set_rng_state(generator)
        assert next(steps(other)) == whole[done]
        generator, other = torch.get_rng_state(), resumed(loader(), other.state_dict())
        torch.set_rng_state(generator)
        assert list(islice(steps(other), len(whole) - done - 1)) == whole[done + 1 :]


class Counting:
    """It counts its own epochs."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        self.epoch += 1
        return iter(np.random.default_rng(self.epoch).permutation(100))


def test_a_sampler_that_counts_its_epochs_resumes(data):
    loader = Loader(data, 10, sampler=Counting())
    list(loader)
    running = iter(loader)
    next(running)
    other = resumed(Loader(data, 10, sampler=Counting()), loader.state_dict())
    assert [lists(other), lists(other)] == [lists(running), lists(loader)]


def test_another_epoch_told_to_the_sampler_starts_from_its_beginning(data):
    loader = Loader(data, 10, sampler=(sampler := td.DistributedSampler(ROWS, 1, 0)))
    next(iter(loader))
    resumed(loader, loader.state_dict())
    sampler.set_epoch(1)
    assert flat(loader) == list(sampler)


def test_another_ranks_random_sampler_is_not_resumed(data, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "0")
    loader = Loader(data, 10, sampler=td.RandomSampler(ROWS))
    next(iter(loader))
    state = loader.state_dict()
    monkeypatch.setenv("RANK", "1")
    with pytest.raises(ValueError, match=r"rank 0's sampler.*own state.*shard=True"):
        list(resumed(Loader(data, 10, sampler=td.RandomSampler(ROWS)), state))


@pytest.mark.parametrize("count", [0, 2, 65])
@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("even", [False, True])
def test_ranks_take_turns_at_a_samplers_indices(data, count, drop_last, even):
    order = np.arange(count)[::-1] + 7
    for rank, sampler in zip(
        (0, 2, 4), (order, order.tolist(), torch.tensor([*order])), strict=True
    ):
        options = {"shard": (rank, 6), "drop_last": drop_last, "even": even}
        loader = Loader(data, 4, sampler=sampler, **options)
        batches = lists(loader)
        assert batches == lists(Loader(data.subset(order), 4, **options))
        assert len(loader) == len(batches)


def test_ranks_take_turns_at_a_batch_samplers_batches(data):
    loader = Loader(data, batch_sampler=[[3, 1], [2], [9, 9], [4], [5]], shard=(1, 2))
    assert (lists(loader), len(loader)) == ([[2], [4], [3, 1]], 3)


@pytest.mark.parametrize("batched", [False, True])
def test_a_shared_sampler_resumes_at_other_world_sizes(data, batched):
    def loader(rank, world):
        sampler = td.RandomSampler(ROWS)
        order = {"batch_size": 3, "sampler": sampler}
        if batched:
            order = {"batch_sampler": td.BatchSampler(sampler, 3, False)}
        return Loader(data, **order, shard=(rank, world), even=False)

    state, seen = None, []
    for world, steps in (2, 2), (1, 1), (4, 3), (3, None):
        loaders = [loader(rank, world) for rank in range(world)]
        for each in loaders:
            torch.manual_seed(world)
            seen += flat(islice(resumed(each, state) if state else each, steps))
        state = loaders[-1].state_dict()
    assert sorted(seen) == list(ROWS)


def test_ranks_that_nobody_has_seeded_share_one_order(data):
    epochs = [], []
    for rank in range(2):
        torch.seed()
        loader = Loader(data, 10, sampler=td.RandomSampler(ROWS), shard=(rank, 2))
        for epoch in epochs:
            epoch += flat(loader)
    assert epochs[0] != epochs[1]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(ROWS)


def test_a_share_is_not_divided_again(data):
    with pytest.raises(ValueError, match=r"DistributedSampler already.*leave out shard"):
        Loader(data, sampler=td.DistributedSampler(ROWS, 2, 0), shard=True)
