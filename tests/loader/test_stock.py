"""Nothing changes for a trainer whose batches are made ahead on a thread."""

import gc
import subprocess
import sys
import threading
import time
from itertools import islice

import h5py
import pytest
from daemons import id_file, until

from h5prefetch import Dataset, Loader
from h5prefetch.client.channel import Channel
from h5prefetch.loader import stock
from h5prefetch.loader.prefetch import Prefetcher

ROWS, BATCH = 384, 2
"""Batches are 64 KiB, and so are views of their slots."""


def large_file(path):
    return id_file(path, ROWS, 8192, chunks=(2, 8192), compression="lzf")


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    return large_file(tmp_path_factory.mktemp("stock") / "ids.h5")


@pytest.fixture(autouse=True)
def _paced(monkeypatch):
    """Any step is long enough, slots are one batch each, and no thread outlives its test."""
    monkeypatch.setattr(stock, "_SHORTEST_STEP_SECONDS", 0)
    monkeypatch.setattr("h5prefetch.client.delivery.Delivery.one_batch_a_slot", True)
    gc.collect()
    until(lambda: not threads(), "earlier threads to end", 20)
    yield
    gc.collect()
    until(lambda: not threads(), "the threads to end", 20)


def threads():
    return [each for each in threading.enumerate() if each.name == "h5prefetch-stock"]


def stock_of(loop):
    return loop._begun[2].batches._stock


def until_stocked(loop):
    """The batches up to a point where the thread has made some that the loop has not had."""
    batches = []
    for batch in loop:
        batches.append(batch)
        time.sleep(0.005)
        if len(stock_of(loop)) > 1:
            assert threads()
            return batches
    pytest.fail("nothing was stocked")


def ids(batches):
    numbers = []
    for x, y in batches:
        assert (x == y[:, None]).all()
        numbers += y.tolist()
    return numbers


def loader_of(path, **options):
    return Loader(Dataset(path, ("x", "y")), BATCH, **options)


def test_epochs_keep_their_order_and_kept_batches_their_values(daemon, large):
    plain = loader_of(large, shuffle=True, lookahead=64)
    with plain, loader_of(large, shuffle=True) as loader:
        for _ in range(2):
            expected, loop = ids(plain), iter(loader)
            assert ids([*until_stocked(loop), *loop]) == expected
            until(lambda: not threads(), "the thread to end with its epoch")


def test_a_transform_stays_on_the_loops_thread(daemon, large):
    seen = set()
    with loader_of(large, transform=lambda b: seen.add(threading.get_ident()) or b) as loader:
        loop = iter(loader)
        assert ids([*until_stocked(loop), *loop]) == list(range(ROWS))
    assert seen == {threading.get_ident()}


def test_a_state_counts_only_delivered_batches(daemon, large):
    with loader_of(large) as loader:
        loop = iter(loader)
        head = ids(until_stocked(loop))
        loader.load_state_dict(loader.state_dict())
        until(lambda: not threads(), "the ended loop's thread to end", 20)
        with pytest.raises(RuntimeError, match="load_state_dict"):
            next(loop)
        assert head + ids(loader) == list(range(ROWS))


def test_two_loops_each_keep_their_place(daemon, large):
    with loader_of(large) as loader:
        one, two = iter(loader), iter(loader)
        first, second = ids(until_stocked(one)), ids(until_stocked(two))
        for _ in range(3):
            first += ids(islice(one, 3))
            second += ids(islice(two, 3))
        assert first + ids(one) == second + ids(two) == list(range(ROWS))


def test_a_break_ends_the_thread_and_the_next_epoch_is_whole(daemon, large):
    with loader_of(large) as loader:
        until_stocked(iter(loader))
        until(lambda: not threads(), "the thread to end", 20)
        assert ids(loader) == list(range(ROWS))


def test_close_frees_the_stock_of_a_loop_that_is_still_held(daemon, large):
    with loader_of(large) as loader:
        loop = iter(loader)
        kept = until_stocked(loop)
    until(lambda: not threads(), "the thread to end", 20)
    assert not stock_of(loop)
    assert ids(kept) == list(range(BATCH * len(kept)))


def test_a_loop_that_its_transform_refers_to_is_collected(daemon, large):
    class Trainer:
        def __init__(self):
            self.loop = iter(loader_of(large, transform=self.augment))

        def augment(self, batch):
            return batch

    until_stocked(Trainer().loop)
    until(lambda: (gc.collect(), not threads())[1], "the thread to end", 20)


def test_a_loader_collected_on_the_thread_is_closed_between_messages(daemon, large, monkeypatch):
    events, holder = [], [iter(loader_of(large))]
    until_stocked(holder[0])
    source, close = holder[0]._begun[0].source, Prefetcher.close
    dropped = threading.Event()

    def drop(*_, **__):
        dropped.wait(20)
        holder.clear()
        events.append("message ended")

    with source.lock:
        monkeypatch.setattr(source, "next", drop)
        monkeypatch.setattr(source, "close", lambda: (events.append("closed"), close(source)))
        stock_of(holder[0]).clear()
        holder[0]._begun[2].batches._call()
    dropped.set()
    until(lambda: not threads(), "the thread to end", 20)
    assert events == ["message ended", "closed"]


def test_no_batch_is_lost_if_no_thread_can_start(daemon, large, monkeypatch):
    refused = []

    def start(_):
        refused.append(True)
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(stock._StockThread, "start", start)
    with loader_of(large) as loader:
        paced = (batch for batch in loader if refused or not time.sleep(0.005))
        assert ids(paced) == list(range(ROWS))
    assert refused


def test_an_error_comes_at_its_own_batch(daemon, tmp_path):
    path, bad = large_file(tmp_path / "damaged.h5"), ROWS - 64
    with h5py.File(path, "r+") as file:
        file["x"].id.write_direct_chunk((bad, 0), b"\xffnot lzf")
    with loader_of(path) as loader:
        loop = iter(loader)
        seen = ids(until_stocked(loop))
        seen += ids(islice(loop, (bad - len(seen)) // BATCH - 8))
        for _ in range(8):
            time.sleep(0.005)
            seen += ids([next(loop)])
        with pytest.raises(OSError, match="damaged"):
            next(loop)
        assert seen + ids(loop) == [*range(bad), *range(bad + BATCH, ROWS)]


def test_the_loop_goes_on_with_the_next_daemon(start_daemon, large):
    daemon = start_daemon()
    with loader_of(large) as loader:
        loop = iter(loader)
        batches = until_stocked(loop)
        daemon.kill()
        batches += islice(loop, 2)
        daemon.start()
        assert ids([*batches, *loop]) == list(range(ROWS))


EXIT = """
import os, sys, threading, time
from h5prefetch import Dataset, Loader
from h5prefetch.client.delivery import Delivery
from h5prefetch.client.channel import Channel
from h5prefetch.loader.prefetch import Prefetcher

Delivery.one_batch_a_slot = True
inside, take = threading.Event(), Prefetcher._take

def slow(*arguments):
    if threading.current_thread() is not threading.main_thread():
        inside.set()
        time.sleep(0.1)
    return take(*arguments)

Prefetcher._take = slow

def batches():
    with Loader(Dataset(sys.argv[1], "x"), 2) as loader:
        yield from loader

sys.last_value = batches()  # As an uncaught error does, so that it is closed late.
while not inside.wait(0.005):
    next(sys.last_value)
if child := os.fork():
    assert os.waitpid(child, 0)[1] == 0
    inside.clear()
    while not inside.wait(0.005):
        next(sys.last_value)
"""


def test_a_process_and_its_fork_exit_while_the_thread_is_at_work(daemon, large):
    subprocess.run([sys.executable, "-c", EXIT, large], check=True, timeout=60)


def test_a_slot_in_hand_is_stocked_before_the_window_has_any_to_spare(daemon, large, monkeypatch):
    monkeypatch.setattr("h5prefetch.client.delivery.Delivery.one_batch_a_slot", False)
    monkeypatch.setattr(Channel, "stride", property(lambda _: 1, lambda *_: None), raising=False)
    with loader_of(large) as loader:
        loop = iter(loader)
        assert ids([*until_stocked(loop), *loop]) == list(range(ROWS))
