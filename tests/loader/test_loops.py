"""What a `for` loop over a loader means."""

import contextlib
import itertools
import signal
import threading
import time
import traceback

import h5py
import numpy as np
import pytest
from daemons import id_file, until

import h5prefetch
from h5prefetch import Dataset, Field, Loader

WORKERS = pytest.mark.parametrize("workers", [0, 2])


def lists(batches):
    return [batch.tolist() for batch in batches]


def epochs(data, count, seed=0):
    with Loader(data, 10, True, seed=seed) as loader:
        return [lists(loader) for _ in range(count)]


def outcomes(loader):
    """Each batch, or its error, from one iterator."""
    iterator = iter(loader)
    while True:
        try:
            yield next(iterator).tolist()
        except StopIteration:
            return
        except Exception as error:
            yield error


def test_each_loop_is_a_new_and_repeatable_shuffle(data):
    orders = epochs(data, 3)
    assert len({str(order) for order in orders}) == 3
    assert all(sorted(np.ravel(order)) == list(range(100)) for order in orders)
    assert orders == epochs(data, 3) != epochs(data, 3, seed=1)


def test_a_loop_begins_at_its_first_next_and_break_ends_it(data):
    expected, loader = epochs(data, 3), Loader(data, 10, True)
    iter(loader)
    early = iter(loader)
    assert next(iter(loader)).tolist() == expected[0][0]
    assert loader.state_dict()["position"]["batches"] == 1
    assert lists(loader) == expected[1]
    assert lists(early) == expected[2]
    assert list(early) == []


@WORKERS
def test_two_loops_at_once_each_get_a_whole_epoch(data, workers):
    expected = epochs(data, 3)
    loader = Loader(data, 10, True, transform=np.copy, num_workers=workers)
    first, second = zip(*zip(loader, loader, strict=True), strict=True)
    assert [lists(first), lists(second), lists(loader)] == expected


def test_set_epoch_names_the_next_loop_and_leaves_a_running_one_alone(data):
    expected, loader = epochs(data, 6), Loader(data, 10, True)
    for epoch in (3, 3, 4, 0):
        loader.set_epoch(epoch)
        assert lists(loader) == expected[epoch]
    running = iter(loader)
    first = next(running)
    loader.set_epoch(5)
    assert lists([first, *running]) == expected[1]
    assert lists(loader) == expected[5]


@pytest.mark.parametrize("shuffle", [False, True, "chunks"])
@pytest.mark.parametrize(
    ("count", "drop_last", "sizes"),
    [(0, False, []), (3, True, []), (3, False, [3]), (9, True, [4, 4]), (9, False, [4, 4, 1])],
)
def test_len_is_the_number_of_batches(data, shuffle, count, drop_last, sizes):
    loader = Loader(data.subset(np.arange(count)), 4, shuffle, drop_last=drop_last)
    assert len(loader) == len(sizes)
    assert [[len(batch) for batch in loader] for _ in range(3)] == [sizes] * 3
    assert loader.state_dict()["position"]["epoch"] == 3


def test_a_file_with_no_rows_gives_no_batches(daemon, tmp_path):
    data = Dataset(id_file(tmp_path / "empty.h5", 0), ("x", "y"))
    for shuffle in (False, True, "chunks"):
        assert list(Loader(data, 4, shuffle, shard=(1, 2))) == []


def test_training_and_validation_run_side_by_side(data):
    validation, seen = Loader(data.subset(range(20)), 10), []
    for batch in Loader(data, 10, True):
        seen.append(batch.tolist())
        assert np.concatenate(list(validation)).tolist() == list(range(20))
    assert [seen] == epochs(data, 1)


@WORKERS
@pytest.mark.parametrize("culprit", ["sampler", "boxes", "transform"])
def test_a_users_error_comes_at_its_batch_with_its_traceback(daemon, path, culprit, workers):
    faulty = {culprit}

    def users_code(who, samples):
        if who in faulty and 57 in samples:
            raise ZeroDivisionError(who)
        return samples

    class Sampler:
        def __iter__(self):
            return (users_code("sampler", [index])[0] for index in range(100))

    loader = Loader(
        Dataset(
            path, Field("y", boxes=lambda s, _: (0, users_code("boxes", s), s + 1)), length=100
        ),
        10,
        sampler=Sampler(),
        transform=lambda batch: users_code("transform", batch[:, 0]),
        num_workers=workers,
    )
    whole, seen = np.arange(100).reshape(10, 10).tolist(), []
    with pytest.raises(ZeroDivisionError, match=culprit) as caught:
        seen.extend(batch.tolist() for batch in loader)
    assert seen == whole[:5]
    assert traceback.extract_tb(caught.tb)[-1].name == "users_code"
    assert loader.state_dict()["position"]["batches"] == 5
    faulty.clear()
    assert lists(loader) == whole


@pytest.mark.parametrize(("bad", "kind"), [(100, IndexError), (1.5, TypeError), (None, TypeError)])
def test_a_bad_index_ends_the_loop_at_its_batch_and_never_silently(data, bad, kind):
    *batches, error, ended = outcomes(Loader(data, 2, sampler=[*range(9), bad, *range(10)]))
    assert batches == [[0, 1], [2, 3], [4, 5], [6, 7]]
    assert isinstance(error, kind)
    assert isinstance(error, h5prefetch.Error)
    assert "ended by an earlier error" in str(ended)


@WORKERS
def test_a_loop_can_go_on_past_a_damaged_batch(daemon, path, workers):
    with h5py.File(path, "r+") as file:
        file["x"].id.write_direct_chunk((32, 0), b"not deflate")
    loader = Loader(Dataset(path, "x"), 8, transform=lambda x: x[:, 0], num_workers=workers)
    seen = list(outcomes(loader))
    assert isinstance(seen.pop(4), OSError)
    assert np.concatenate(seen).tolist() == [*range(32), *range(40, 100)]


@WORKERS
def test_stop_iteration_in_a_transform_does_not_pass_for_the_end(data, workers):
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(Loader(data, transform=lambda _: next(iter(())), num_workers=workers))


def test_workers_run_ahead_and_keep_the_order(data):
    second_done, threads = threading.Event(), set()

    def transform(batch):
        threads.add(threading.current_thread())
        if batch[0] == 0:
            assert second_done.wait(60)
        elif batch[0] == 10:
            second_done.set()
        return int(batch[0]) or None

    assert list(Loader(data, 10, transform=transform, num_workers=2)) == [None, *range(10, 100, 10)]
    until(lambda: not any(each.is_alive() for each in threads), "the workers to end")


@WORKERS
@pytest.mark.parametrize("lookahead", [0, 1, 9])
def test_no_more_than_lookahead_batches_are_drawn_ahead(data, lookahead, workers):
    drawn = []
    sampler = (drawn.append(index) or [index % 100] for index in itertools.count())
    loader = Loader(
        data, batch_sampler=sampler, lookahead=lookahead, transform=np.copy, num_workers=workers
    )
    ahead = [len(drawn) - count for count, _ in zip(range(1, 60), loader, strict=False)]
    assert lookahead // 2 <= max(ahead) <= lookahead


@WORKERS
def test_an_iterator_goes_on_in_the_next_loop_with_nothing_lost(data, workers):
    endless = (index % 100 for index in itertools.count())
    loader = Loader(data, 3, sampler=endless, transform=np.copy, num_workers=workers)
    seen = []
    for epoch in range(4):
        loader.set_epoch(epoch)
        seen += itertools.islice(loader, 11)
        if epoch == 1:
            loader.close()
    assert np.concatenate(seen).tolist() == [index % 100 for index in range(132)]
    with pytest.raises(TypeError, match="no len"):
        len(loader)


def test_a_slow_sampler_is_asked_for_few_batches_at_each_step(data):
    asked, steps = [], []
    sampler = (time.sleep(0.006) or asked.append(1) or [1, 2] for _ in itertools.count())
    for batch in itertools.islice(Loader(data, batch_sampler=sampler), 40):
        assert batch.tolist() == [1, 2]
        steps.append(len(asked))
    assert np.median(np.diff(steps)) <= 2


def test_a_spent_iterator_gives_an_empty_loop(data):
    loader = Loader(data, 2, sampler=iter([5, 5, -1]))
    assert [lists(loader), lists(loader)] == [[[5, 5], [99]], []]


def test_after_a_timeout_the_loop_goes_on_at_the_same_batch(start_daemon, path):
    daemon, seen = start_daemon(), []
    iterator = iter(Loader(Dataset(path, "y"), 10, lookahead=0, timeout=1))
    while not seen:
        with contextlib.suppress(TimeoutError):  # A loaded machine may be that slow.
            seen.append(next(iterator))
    daemon.process.send_signal(signal.SIGSTOP)
    with pytest.raises(TimeoutError, match="timeout=1"):
        next(iterator)
    daemon.process.send_signal(signal.SIGCONT)
    seen += [each for each in outcomes(iterator) if not isinstance(each, TimeoutError)]
    assert np.concatenate(seen).tolist() == list(range(100))


def test_a_loop_can_be_left_and_resumed_while_the_daemon_is_dead(start_daemon, path):
    daemon = start_daemon()
    loader = Loader(Dataset(path, "y"), 10)
    for _ in loader:
        daemon.kill()
        break
    loader.load_state_dict(loader.state_dict())
    daemon.start()
    assert np.concatenate(list(loader)).tolist() == list(range(10, 100))


def test_an_interrupted_loop_ends_and_its_state_goes_on(data):
    interrupts = [KeyboardInterrupt]

    def transform(batch):
        if batch[0] == 30 and interrupts:
            raise interrupts.pop()
        return batch

    loader = Loader(data, 10, transform=transform)
    iterator = iter(loader)
    with pytest.raises(KeyboardInterrupt):
        list(iterator)
    with pytest.raises(RuntimeError, match="earlier error"):
        next(iterator)
    loader.load_state_dict(loader.state_dict())
    assert np.concatenate(list(loader)).tolist() == list(range(30, 100))


@pytest.mark.parametrize("interrupt", [KeyboardInterrupt, SystemExit])
def test_an_interrupt_while_a_worker_starts_leaves_no_thread(data, monkeypatch, interrupt):
    start, started = threading.Thread.start, []

    def interrupted_start(thread):
        thread.daemon = True  # Or a failure would hang the test run.
        start(thread)
        if thread.name.startswith("h5prefetch-transform"):
            started.append(thread)
            raise interrupt

    iterator = iter(Loader(data, 10, transform=len, num_workers=1))
    monkeypatch.setattr(threading.Thread, "start", interrupted_start)
    with pytest.raises(interrupt):
        next(iterator)
    until(lambda: not started[0].is_alive())


def test_the_timeout_covers_a_stuck_worker(data):
    released = threading.Event()
    loader = Loader(data, 10, transform=lambda _: released.wait(60), num_workers=1, timeout=0.5)
    with pytest.raises(TimeoutError):
        list(loader)
    released.set()


def test_close_ends_a_running_loop_and_keeps_the_figures(data):
    loader = Loader(data, 10, sampler=range(100))
    assert loader.stats()["batches"] == 0
    list(loader)
    assert (loader.stats()["batches"], loader.stats()["samples"]) == (10, 100)
    running = iter(loader)
    next(running)
    loader.close()
    with pytest.raises(RuntimeError, match="close"):
        next(running)
    assert loader.stats()["batches"] > 10
    assert len(list(loader)) == 10


@pytest.mark.parametrize(
    "options",
    [
        {"shuffle": True, "sampler": [0]},
        {"batch_size": 2, "batch_sampler": [[0]]},
        {"shuffle": "blocks"},
        {"batch_size": 0},
        {"shard": (2, 2)},
        {"shuffle_buffer": "10%"},
        {"num_workers": -1},
        {"timeout": -1},
        {"lookahead": -1},
        {"output": "tensorflow"},
    ],
)
def test_arguments_that_make_no_sense_are_refused_by_name(data, options):
    with pytest.raises(ValueError, match=f"{next(iter(options))}|rank"):
        Loader(data, **options)
