"""The orders that h5prefetch computes: that they are fair, cheap, and the same in every release."""

import itertools

import numpy as np
import pytest
from daemons import id_file

from h5prefetch import Dataset, Field, Index, Loader
from h5prefetch.order.permutation import Permutation, key_of

SORTED_UP_TO = 1 << 14


def shuffled(length, epoch, positions=None):
    positions = np.arange(length) if positions is None else np.array(positions)
    return Permutation(length, key_of(0, epoch))(positions)


def assert_uniform(cells, count, freedom=None):
    """Chi-squared lies within five deviations, so the counts are neither lumpy nor too even."""
    counts, freedom = np.bincount(np.ravel(cells), minlength=count), freedom or count - 1
    statistic = ((counts - counts.mean()) ** 2).sum() / counts.mean()
    assert abs(statistic - freedom) < 5 * (2 * freedom) ** 0.5


def flat(batches):
    return np.concatenate(list(batches)).tolist()


@pytest.mark.parametrize("length", [0, 1, 2, 97, SORTED_UP_TO, SORTED_UP_TO + 1, 1 << 16, 999_983])
def test_the_shuffle_is_a_bijection(length):
    assert np.array_equal(np.sort(shuffled(length, 0)), np.arange(length))


def test_all_orders_of_a_small_set_are_equally_likely():
    numbers = {order: n for n, order in enumerate(itertools.permutations(range(4)))}
    assert_uniform([numbers[tuple(shuffled(4, epoch))] for epoch in range(2400)], 24)


@pytest.mark.parametrize("length", [SORTED_UP_TO, SORTED_UP_TO + 16, 1 << 15, 400_000])
def test_neither_position_nor_neighbour_tells_of_a_sample(length):
    for epoch in range(4):
        order, positions = shuffled(length, epoch), np.arange(length)
        others = [positions, shuffled(length, epoch + 1)]
        others += [np.roll(order, lag) for lag in (1, 2, 128, 512)]
        for other, digit in itertools.product(
            others, (lambda v: v % 16, lambda v: v * 16 // length)
        ):
            assert_uniform(digit(order) * 16 + digit(other), 256, 15 * 15)
        assert (order == positions).sum() < 10
        assert (abs(np.diff(order)) == 1).sum() < 14


def test_a_position_gets_any_sample_as_the_epochs_pass():
    length = SORTED_UP_TO + 16
    first, second, last = np.array([shuffled(length, e, [0, 1, length - 1]) for e in range(800)]).T
    for values in (first, last, (second - first) % length):
        assert_uniform(values % 16, 16)
        assert_uniform(values * 16 // length, 16)


def test_a_billion_samples_shuffle_and_resume(daemon):
    loader = Loader(Dataset(None, Index(), length=10**9), 10_000, True)
    first, state = next(iter(loader)), loader.state_dict()
    state["position"] |= {"batches": 99_999, "samples": 10**9 - 10_000}
    loader.load_state_dict(state)
    (last,) = loader
    assert len({*first, *last}) == 20_000
    assert_uniform(last // 10**7, 100)


# A saved state means a place in these very orders. A change to them needs a new state format.
PINNED = {
    "small True": [72, 70, 55, 50, 31, 75],
    "small True sharded": [93, 27, 46, 55, 7, 54],
    "small True resumed": [34, 13, 59, 97, 95, 25],
    "small chunks": [72, 66, 73, 75, 3, 77],
    "small chunks sharded": [5, 6, 66, 64, 0, 69],
    "small chunks resumed": [24, 31, 25, 29, 36, 34],
    "large True": [10915, 4425, 11142, 16408, 35343, 30793],
    "large True sharded": [39427, 31324, 42694, 18765, 24798, 32483],
    "large True resumed": [10055, 42445, 36676, 33663, 2142, 27113],
    "large chunks": [10814, 39294, 43310, 28520, 13788, 29214],
    "large chunks sharded": [24632, 4829, 6950, 25576, 47530, 3374],
    "large chunks resumed": [9909, 20195, 18456, 33780, 33433, 1736],
}

STATE = {
    "format": 1,
    "order": "chunks",
    "seed": 7,
    "shuffle_buffer": 1000,
    "blocks": "0b892908460f4aee",
    "sampler_epoch": 3,
    "data": {
        "samples": 100,
        "fields": "e1abbb04514c00d0",
        "files": "7f70293e6e08eebe",
        "subset": "",
    },
    "position": {
        "epoch": 3,
        "batches": 1,
        "samples": 6,
        "world_size": 2,
        "earlier": [],
        "checksum": 0,
        "rank": 0,
    },
}


def pinned_orders(folder):
    small = Dataset(id_file(folder / "ids.h5", 100, chunks=(8, 8)), ("x", "y"))
    unchunked = Dataset(id_file(folder / "plain.h5", 50_000, 1), ("x", "y"))
    for name, data in {"small": small, "large": unchunked}.items():
        for shuffle in (True, "chunks"):
            options = {"seed": 7, "shuffle_buffer": len(data) * 10}
            loader = Loader(data, 6, shuffle, shard=(1, 2), **options)
            yield f"{name} {shuffle}", Loader(data, 6, shuffle, **options)
            loader.set_epoch(3)
            yield f"{name} {shuffle} sharded", loader
            resumed = Loader(data, 6, shuffle, shard=(2, 3))
            resumed.load_state_dict(loader.state_dict())
            yield f"{name} {shuffle} resumed", resumed


def test_the_orders_never_change(daemon, tmp_path):
    firsts = {name: next(iter(loader))[1].tolist() for name, loader in pinned_orders(tmp_path)}
    assert firsts == PINNED


def test_a_state_of_format_1_keeps_its_meaning(daemon, path):
    loader = Loader(Dataset(path, ("x", "y")), 6, "chunks", shard=(2, 3))
    loader.load_state_dict(STATE)
    assert loader.state_dict() == STATE
    assert next(iter(loader))[1].tolist() == PINNED["small chunks resumed"]


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """64 MiB in 512 chunks."""
    path = tmp_path_factory.mktemp("large") / "ids.h5"
    return id_file(path, 1 << 16, 256, chunks=(128, 256), compression="lzf")


def test_chunks_decodes_each_chunk_about_once_whatever_the_budget(daemon, start_daemon, large):
    def run(buffer, epochs):
        data = Dataset(large, "x")
        with Loader(data, 64, "chunks", seed=0, shuffle_buffer=buffer) as loader:
            return [flat(x[:, 0].copy() for x in loader) for _ in range(epochs)]

    roomy = run("4MiB", 2), run("12MiB", 1)
    small = start_daemon("8MiB")
    assert run("4MiB", 2) == roomy[0]
    assert small.status()["chunks_decoded"] <= 1.1 * 2 * 512
    assert run("12MiB", 1) == roomy[1]
    assert roomy[0][0] != roomy[0][1]
    assert sorted(roomy[0][0]) == list(range(1 << 16))
    assert len({sample // 128 for sample in roomy[0][0][:64]}) > 16


def test_under_chunks_a_rank_reads_only_its_share(start_daemon, large):
    daemon = start_daemon()
    loader = Loader(Dataset(large, "x"), 64, "chunks", shard=(1, 4), lookahead=0)
    assert len({sample // 128 for x in loader for sample in x[:, 0].tolist()}) == 128
    assert daemon.status()["chunks_decoded"] == 128


@pytest.mark.parametrize("world", [1, 3, 40])
def test_chunks_covers_windows_subsets_and_many_files(daemon, tmp_path, world):
    for number, chunks in enumerate([(4, 8), None, (7, 2), (1, 8)]):
        id_file(tmp_path / f"{number}.h5", 20, first=20 * number, chunks=chunks)
    whole = Dataset(tmp_path / "*.h5", (Field("x", window=[0, 2]), "y"))
    for data in (whole, whole.subset([50, 3, 3, 71, *range(10, 40)])):
        options = {"shuffle_buffer": 2000, "even": False}
        ranks = range(world) if world < 10 else [0, world - 1]
        batches = [b for r in ranks for b in Loader(data, 5, "chunks", shard=(r, world), **options)]
        assert all((x[:, :, 0] == y[:, None] + [0, 2]).all() for x, y in batches)
        if world < 10:
            assert sorted(flat(y for _, y in batches)) == sorted(data[:][1])


@pytest.mark.parametrize("drop_last", [False, True])
def test_under_chunks_ranks_take_equal_steps(daemon, path, drop_last):
    data = Dataset(path, "x")
    loaders = [Loader(data, 4, "chunks", shard=(r, 3), drop_last=drop_last) for r in range(3)]
    for _ in range(3):
        assert {len(list(each)) for each in loaders} == {len(each) for each in loaders}
        assert len({len(each) for each in loaders}) == 1
