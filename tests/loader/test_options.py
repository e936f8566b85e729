"""What a user of torch's `DataLoader` does is used, or refused with the remedy."""

import pickle
import shutil
import time
import warnings
from collections import UserList

import numpy as np
import pytest
import torch
from daemons import write
from torch.utils import data as td

from h5prefetch import Dataset, Field, Loader, Seed


class Labelled(Dataset):
    def __getitem__(self, index):
        return super().__getitem__(index) + 1000 * index


class Batched(Dataset):
    def __getitems__(self, indices):
        return [each * 1001 for each in super().__getitems__(indices)]


class Both(Labelled):
    def __getitems__(self, indices):
        return [each * 1001 for each in Dataset.__getitems__(self, indices)]


class Looping(Labelled):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


class ThroughMany(Dataset):
    def __getitem__(self, index):
        return self.__getitems__([index])[0] * 1001


class ThroughOne(Dataset):
    def __getitems__(self, indices):
        return [self[index] * 1001 for index in indices]


class Pairs(Dataset):
    def __len__(self):
        return super().__len__() // 2

    def __getitem__(self, index):
        return super().__getitem__(2 * index + 1)


class Short(Dataset):
    def __len__(self):
        return 10


def flat(loader):
    return [number for batch in loader for number in batch.tolist()]


@pytest.mark.parametrize("kind", [Labelled, Batched, Both, Looping, ThroughMany, ThroughOne])
def test_an_override_runs_once_under_torch_and_in_subsets(daemon, path, kind):
    data = kind(path, "y")
    assert data[3] == 3003
    assert flat(td.DataLoader(data, 8)) == [1001 * n for n in range(100)]
    subset = pickle.loads(pickle.dumps(data.subset([9, 7, 5, 3]).subset([1, 2, -1])))
    assert isinstance(subset, kind)
    assert flat(td.DataLoader(subset, 2)) == list(subset) == [7007, 5005, 3003]
    assert subset.locate([0])[1].tolist() == [7]
    for each in (data, subset):
        with pytest.raises(TypeError, match=rf"{kind.__name__} overrides __getitem.*transform"):
            Loader(each)


def test_an_override_of_len(daemon, path):
    pairs, short = Pairs(path, "y"), Short(path, "y")
    assert flat(td.DataLoader(pairs, 8)) == list(range(1, 100, 2))
    assert list(pairs.subset([-1, 0])) == [99, 1]
    assert flat(td.DataLoader(short, 8)) == list(short) == list(range(10))
    for use in (Loader, lambda data: data.subset([1])):
        with pytest.raises(ValueError, match=r"overrides __len__.*subset\(\)"):
            use(short)


def test_subclasses_that_only_add_things_work(daemon, path):
    class Mine(Dataset):
        def __len__(self):
            return super().__len__()

    class MyLoader(Loader):
        def __init__(self, data):
            super().__init__(data, 2)
            self.dataset, self.batch_size, self.sampler, self.seed = data, 2, None, 5

    with warnings.catch_warnings(action="error"):
        assert flat(MyLoader(Mine(path, "y").subset([4, 2]))) == [4, 2]


@pytest.mark.parametrize(
    ("name", "value", "remedy"),
    [
        ("collate_fn", list, "transform="),
        ("generator", torch.Generator(), "seed="),
        ("prefetch_factor", 2, "lookahead="),
        ("persistent_workers", True, "leave it out"),
        ("worker_init_fn", print, "before the loop"),
        ("multiprocessing_context", "spawn", "threads"),
        ("in_order", False, "leave it out"),
        ("batch_size", None, "batch_sampler="),
        ("shufle", True, ""),
    ],
)
def test_dataloaders_other_arguments_name_their_remedy(data, name, value, remedy):
    with pytest.raises(TypeError, match=f"{name}.*{remedy}"):
        Loader(data, **{name: value})


def test_their_defaults_pass(data):
    assert len(Loader(data, collate_fn=None, persistent_workers=False, in_order=True)) == 100


def test_assigning_a_setting_is_never_ignored_in_silence(data):
    loader = Loader(data, 50)
    fixed = {"batch_size": 2, "sampler": [1], "batch_sampler": [[1]], "drop_last": True}
    for name, value in (fixed | {"dataset": data.subset([1])}).items():
        with pytest.raises(ValueError, match=f"assigning {name}.*make a new one"):
            setattr(loader, name, value)
    for name in ("transform", "collate_fn", "shuffle"):
        with pytest.raises(AttributeError, match=f"assigning {name}"):
            setattr(loader, name, None)
    assert flat(pickle.loads(pickle.dumps(loader))) == list(range(100))


def test_the_epoch_can_be_named_through_the_sampler(data):
    one, other = (Loader(data, 10, True, shard=(1, 2)) for _ in range(2))
    one.set_epoch(3)
    other.batch_sampler.sampler.set_epoch(3)
    assert flat(one) == flat(other)
    assert (one.sampler, len(one.batch_sampler)) == (None, 5)


@pytest.mark.parametrize("kind", [UserList, np.array, list])
def test_shard_is_any_sequence(data, kind):
    assert flat(Loader(data, 10, shard=kind([1, 4]))) == list(range(1, 100, 4))


@pytest.mark.parametrize("shuffle", [True, "chunks"])
def test_a_new_loader_for_each_epoch_has_a_new_order(data, shuffle):
    kept = Loader(data, 50, shuffle, seed=0)
    epochs = [flat(kept) for _ in range(3)]
    for epoch in range(3):
        named = Loader(data, 50, shuffle)
        named.set_epoch(epoch)
        assert flat(named) == epochs[epoch]
    loaders = [Loader(data, 50, shuffle) for _ in range(3)]
    orders = [flat(loader) for loader in loaders]
    assert orders[0] == epochs[0]
    later = orders[1:] + [flat(loader) for loader in loaders[1:]]
    assert len(set(map(tuple, epochs + later))) == 7


def test_new_loaders_go_on_from_a_resumed_one(daemon, path, tmp_path):
    data, orders, states = Dataset(path, "y"), [], []
    for _ in range(3):
        loader = Loader(data, 50, True)
        states.append(loader.state_dict())
        orders.append(flat(loader))
    (tmp_path / "moved").mkdir()  # To this process it is new data, as it is after a restart.
    data = Dataset(shutil.copy(path, tmp_path / "moved"), "y")
    loader = Loader(data, 50, True)
    loader.load_state_dict(states[1])
    assert [flat(loader), flat(Loader(data, 50, True))] == orders[1:]


def test_a_new_sharded_loader_may_not_repeat_by_chance(data):
    first = flat(Loader(data, 50, True, shard=(0, 2)))
    again = Loader(data, 50, True, shard=(0, 2))
    for _ in range(2):
        with pytest.raises(ValueError, match=r"repeat the shuffle.*set_epoch.*seed=0"):
            flat(again)
    again.set_epoch(1)
    assert flat(again) != first == flat(Loader(data, 50, True, seed=0, shard=(0, 2)))


def test_seed_none_draws_a_seed_that_the_state_keeps(data):
    loaders = [Loader(data, 10, True, seed=None) for _ in range(3)]
    state = loaders[0].state_dict()
    orders = [flat(loader) for loader in loaders]
    assert len(set(map(tuple, orders))) == 3
    loaders[1].load_state_dict(state)
    assert [flat(loaders[1]), flat(loaders[1])] == [orders[0], flat(loaders[0])]


def test_seed_none_is_refused_where_ranks_cannot_agree(data):
    with pytest.raises(ValueError, match="same seed"):
        flat(Loader(data, 10, True, seed=None, shard=(0, 2)))


def test_ranks_agree_through_the_launcher(data, monkeypatch):
    for name, value in {"RANK": "0", "WORLD_SIZE": "2", "MASTER_PORT": "1"}.items():
        monkeypatch.setenv(name, value)
    data = data.subset(range(100))  # Loaders are counted by their data, through all tests.
    epochs = [
        [n for rank in (0, 1) for n in flat(Loader(data, 10, True, seed=None, shard=(rank, 2)))]
        for _ in range(2)
    ]
    assert epochs[0] != epochs[1]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(100))


def test_integers_that_jax_would_wrap_are_refused(daemon, tmp_path):
    path = write(tmp_path / "ids.h5", x=np.array([-1, 2**31 - 1, 5, 2**31]))
    batches = iter(Loader(Dataset(path, ("x", Seed())), 2, output="jax"))
    assert next(batches)[0].tolist() == [-1, 2**31 - 1]
    with pytest.raises(ValueError, match=r"2147483648.*jax_enable_x64"):
        next(batches)


@pytest.fixture
def slowly(monkeypatch):
    """A function that takes a minute by the loader's clock, so that no load can outweigh it."""
    clock, calls = time.perf_counter, []
    monkeypatch.setattr(time, "perf_counter", lambda: clock() + 60 * len(calls))

    def slowly(value):
        time.sleep(0.02)
        calls.append(None)
        return value

    return slowly


@pytest.mark.parametrize("case", ["transform", "transform threads", "sampler", "boxes", "trainer"])
def test_stats_blames_the_users_slow_code(daemon, path, slowly, case):
    slow = Field("y", boxes=lambda samples, _: (0, slowly(samples), samples + 1))
    options = {
        "transform": {"transform": slowly},
        "transform threads": {"transform": slowly, "num_workers": 1},
        "sampler": {"batch_sampler": (slowly([n]) for n in range(20))},
        "trainer": {"transform": len},
    }.get(case, {})
    data = Dataset(path, slow if case == "boxes" else "y", length=100).subset(range(20))
    with Loader(data, **options) as loader:
        for _ in loader:
            if case == "trainer":
                slowly(None)
    stats = loader.stats()
    if case == "trainer":
        assert stats["bottleneck"] not in ("transform", "sampler", "boxes")
    else:
        assert stats["bottleneck"] == case.split()[0]
        assert stats["bottleneck"] in stats["remedy"]
