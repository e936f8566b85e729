"""A loaded state gives exactly the batches of an unbroken run."""

import itertools
import json
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest
from daemons import id_file

from h5prefetch import Dataset, Field, Loader

ORDERS = {
    "sequential": {},
    "shuffle": {"shuffle": True},
    "dropping": {"shuffle": True, "drop_last": True},
    "chunks": {"shuffle": "chunks", "shuffle_buffer": 512},
    "sharded": {"shuffle": True, "shard": (1, 3)},
    "sharded chunks": {"shuffle": "chunks", "shuffle_buffer": 512, "shard": (1, 3)},
    "sampler": {"sampler": list(range(64))[::-1], "lookahead": 0},
    "array": {"sampler": np.arange(-30, 30)},
    "batch sampler": {"batch_sampler": [[3, 1], [], [2], [9, 9, 9]], "batch_size": 1},
    "sharded sampler": {"sampler": np.arange(100), "shard": (1, 3)},
    "sharded batches": {"batch_sampler": [[3, 1], [2], [9]], "batch_size": 1, "shard": (1, 2)},
    "workers": {"shuffle": True, "transform": np.copy, "num_workers": 2},
}


def lists(batches):
    return [batch.tolist() for batch in batches]


def state_after(loader, batches):
    assert len(list(itertools.islice(loader, batches))) == batches
    return loader.state_dict()


def resumed(loader, state):
    loader.load_state_dict(json.loads(json.dumps(state)))
    return loader


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("options", ORDERS.values(), ids=ORDERS)
def test_resuming_at_every_position(data, options):
    options = {"batch_size": 16} | options
    loader, seen = Loader(data, **options), []
    states = [loader.state_dict()]
    for _ in range(4):
        for batch in loader:
            seen.append(batch.tolist())
            states.append(loader.state_dict())
    other, length = Loader(data, **options | {"seed": 9, "shuffle_buffer": 64}), len(loader)
    for done, state in enumerate(states[: 2 * length + 1]):
        assert resumed(other, state).state_dict() == state
        assert state["format"] == 1 or not options.keys().isdisjoint({"sampler", "batch_sampler"})
        assert state["position"]["epoch"] == done // length
        other.set_epoch(done // length)
        assert lists(other) + lists(other) == seen[done : (done // length + 2) * length]


def test_resuming_in_a_new_process(data, path):
    loader = Loader(data, 10, True)
    list(loader)
    states = [loader.state_dict(), state_after(pickle.loads(pickle.dumps(loader)), 3)]
    rest = lists(loader) + lists(loader)
    script = """
import json, sys, h5prefetch
for state in json.load(sys.stdin):
    loader = h5prefetch.Loader(h5prefetch.Dataset(sys.argv[1], "y"), 10, True)
    loader.load_state_dict(state)
    print(json.dumps([batch.tolist() for _ in range(2) for batch in loader]))
"""
    command = [sys.executable, "-c", script, path]
    output = subprocess.check_output(command, input=json.dumps(states), text=True)
    assert list(map(json.loads, output.splitlines())) == [rest, rest[3:]]


def test_skipped_data_is_not_read(start_daemon, path):
    daemon, data = start_daemon(), Dataset(path, "x")
    loader = Loader(data, 8, sampler=range(100))
    state = state_after(loader, 10)
    loader.close()
    daemon.kill()
    daemon.start()
    assert np.concatenate(list(resumed(loader, state)))[:, 0].tolist() == list(range(80, 100))
    assert daemon.status()["chunks_decoded"] == 3


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("options", [{}, {"sampler": range(100)}])
def test_the_batch_size_may_change(data, options):
    state = state_after(Loader(data, 10, **options), 3)
    rest = np.concatenate(list(resumed(Loader(data, 7, **options), state)))
    assert rest.tolist() == list(range(30, 100))


def test_random_boxes_resume_too(daemon, path):
    def boxes(samples, rng):
        start = rng.integers(0, 98, len(samples))
        return 0, start, start + 2

    data = Dataset(path, Field("y", boxes=boxes), length=40)
    state = state_after(Loader(data, 4), 3)
    assert lists(resumed(Loader(data, 4), state)) == lists(Loader(data, 4))[3:]


def test_a_sampler_with_no_length_resumes_after_its_last_batch(data):
    class Unsized:
        def __iter__(self):
            return iter(range(4))

    state = state_after(Loader(data, 2, sampler=Unsized(), lookahead=0), 2)
    assert lists(resumed(Loader(data, 2, sampler=Unsized()), state)) == [[0, 1], [2, 3]]


def test_an_endless_generator_resumes_after_many_loops(data):
    loader = Loader(data, 2, sampler=itertools.cycle(range(100)))
    state_after(loader, 3)
    state = state_after(loader, 4)
    other = resumed(Loader(data, 2, sampler=itertools.cycle(range(100))), state)
    assert next(iter(other)).tolist() == [14, 15]


def test_a_sampler_that_does_not_repeat_itself_is_refused(data):
    state = state_after(Loader(data, 2, sampler=[0, 1, 2, 3]), 1)
    loader = resumed(Loader(data, 2, sampler=[3, 2, 1, 0]), state)
    for _ in range(2):
        with pytest.raises(ValueError, match=r"has not repeated.*strict_resume=False"):
            list(loader)
    lenient = Loader(data, 2, sampler=[3, 2, 1, 0], strict_resume=False)
    assert lists(resumed(lenient, state)) == [[1, 0]]


@pytest.mark.parametrize("shuffle", [False, True, "chunks"])
@pytest.mark.parametrize("worlds", [(2, 3), (3, 1), (1, 4, 2), (4, 2, 3)])
@pytest.mark.parametrize("even", [False, True])
def test_other_world_sizes_see_each_remaining_sample(daemon, path, shuffle, worlds, even):
    data, state, seen = Dataset(path, ("x", "y")), None, []
    for stretch, world in enumerate(worlds, 1):
        options = {"even": even, "shuffle_buffer": 1024}
        loaders = [Loader(data, 3, shuffle, shard=(r, world), **options) for r in range(world)]
        steps = None if stretch == len(worlds) else 2
        taken = [
            [y for _, y in itertools.islice(resumed(each, state) if state else each, steps)]
            for each in loaders
        ]
        seen += np.concatenate(list(itertools.chain(*taken))).tolist()
        state = loaders[0].state_dict()
    assert set(seen) == set(range(100))
    assert len(seen) - 100 < (world if even else 1)
    assert not even or len(set(map(len, taken))) == 1


def test_a_state_from_other_data_is_refused_with_the_reason(daemon, path, tmp_path):
    def elsewhere(folder, *arguments, **options):
        (tmp_path / folder).mkdir()
        return Dataset(id_file(tmp_path / folder / path.name, *arguments, **options), "x")

    data = Dataset(path, "x")
    state = state_after(Loader(data, 10, "chunks"), 1)
    others = {
        "100 samples, and this dataset has 99": elsewhere("shorter", 99),
        "other shapes": elsewhere("wider", 100, 9),
        "chunked in another way": elsewhere("rechunked", 100, chunks=(5, 8)),
        "other names": Dataset(shutil.copy(path, tmp_path / "other.h5"), "x"),
        "other datasets": Dataset(path, "y"),
        "another size": Dataset(path, Field("x", select=np.s_[:2])),
        "another subset": data.subset(np.arange(100)[::-1]),
    }
    for reason, other in others.items():
        with pytest.raises(ValueError, match=reason):
            resumed(Loader(other, 10, "chunks"), state)
    with pytest.raises(ValueError, match="ordered by chunks"):
        resumed(Loader(data, 10, True), state)
    for junk, remedy in (({}, "state_dict"), (None, "state_dict"), ({"format": 3}, "upgrade")):
        with pytest.raises(ValueError, match=remedy):
            resumed(Loader(data), junk)
    moved = elsewhere("moved", 100, chunks=(8, 8))
    assert len(list(resumed(Loader(moved, 10, "chunks"), state))) == 9
