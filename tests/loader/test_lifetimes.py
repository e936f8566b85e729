"""A batch is the user's for as long as any view of it lives."""

import gc
import multiprocessing
import os
from pathlib import Path

import numpy as np
import pytest
from daemons import id_file, until

from h5prefetch import Dataset, Loader

ROWS = 1024


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """32 MiB, in rows of 32 KiB."""
    path = tmp_path_factory.mktemp("large") / "ids.h5"
    return id_file(path, ROWS, 8192, chunks=(4, 8192), compression="lzf")


def mapping_of(array):
    address = np.asarray(array).ctypes.data
    with open("/proc/self/maps") as maps:
        for line in maps:
            start, stop = (int(each, 16) for each in line.split()[0].split("-"))
            if start <= address < stop:
                return line
    return ""


def test_kept_batches_and_slices_never_change_on_a_tiny_budget(start_daemon, large):
    start_daemon("4MiB")
    with Loader(Dataset(large, ("x", "y")), 8, True) as loader:
        slices = [(x[:1], int(y[0])) for x, y in loader]
        whole = list(loader)
    assert all((x == number).all() for x, number in slices)
    assert all((x == y[:, None]).all() for x, y in whole)
    assert sorted(np.concatenate([y for _, y in whole])) == list(range(ROWS))


def test_edits_in_place_harm_no_one(daemon, large):
    data = Dataset(large, ("x", "y"))
    mine, theirs = Loader(data, 32), Loader(data, 32)
    for _ in range(2):
        for (x, y), (other_x, other_y) in zip(mine, theirs, strict=True):
            assert (x == y[:, None]).all()
            x[:], y[:] = -1, -1
            assert (other_x == other_y[:, None]).all()
            assert other_y.min() >= 0


@pytest.mark.parametrize(
    ("output", "workers"), [("numpy", 0), ("numpy", 2), ("torch", 0), ("jax", 0)]
)
def test_large_batches_are_views_of_shared_memory(daemon, large, output, workers):
    data = Dataset(large, ("x", "y"))
    loader = Loader(data, 64, True, output=output, transform=tuple, num_workers=workers)
    kept = []
    for x, y in loader:
        assert type(x).__module__.startswith(output)
        assert "memfd:" in mapping_of(x)
        kept = kept or [x, int(y[0])]
    loader.close()
    assert (np.asarray(kept[0])[0] == kept[1]).all()


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("close", [False, True])
def test_a_forked_child_keeps_its_batch_while_the_parent_goes_on(start_daemon, large, close):
    start_daemon("8MiB")
    context = multiprocessing.get_context("fork")
    go = context.Event()

    def child(batch, value):
        assert go.wait(60)
        assert (batch == value).all()

    loader, children = Loader(Dataset(large, "x"), 8), []
    for number, batch in enumerate(loader):
        if number == 0:
            assert "memfd:" in mapping_of(batch)
            for value in (-1, -1, -2):
                batch[:] = value
                children.append(context.Process(target=child, args=(batch, value)))
                children[-1].start()
    if close:
        loader.close()
    go.set()
    for each in children:
        each.join()
    assert [each.exitcode for each in children] == [0, 0, 0]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_childs_edits_stay_its_own_and_its_copy_goes_with_the_batch(daemon, large):
    with Loader(Dataset(large, "x"), 8) as loader:
        batch = next(iter(loader))
    child = multiprocessing.get_context("fork").Process(target=batch.fill, args=(-1,))
    child.start()
    child.join()
    assert child.exitcode == 0
    assert (batch == np.arange(8)[:, None]).all()

    def copies():
        return sum("-fork" in os.path.realpath(each) for each in Path("/proc/self/fd").iterdir())

    before = copies()
    del batch
    assert copies() == before - 1


@pytest.mark.parametrize(("disk", "most"), [("0", 1 << 20), ("1GiB", 8 << 20)])
def test_break_frees_the_window(start_daemon, large, disk, most):
    """But for the slots that were lent, which are larger where rows come from a disk cache."""
    daemon = start_daemon("16MiB", "--disk-cache", disk)
    data = Dataset(large, "x")

    def window():
        return daemon.status()["window_bytes"]

    loader = Loader(data, 8, True)
    for count, _ in enumerate(loader):
        if count == 20:
            until(lambda: window() > most, "the window to fill")
            break
    until(lambda: window() <= most, "the window to be freed")


def test_a_dropped_loader_closes(start_daemon, large):
    daemon, data = start_daemon("16MiB"), Dataset(large, "x")
    loader = Loader(data, 8, True)
    next(iter(loader))
    assert daemon.status()["clients"]
    del loader
    until(lambda: not daemon.status()["clients"], "the loader to close")

    class Owner:
        def __init__(self):
            self.loader = Loader(data, 8, transform=self.transform)

        def transform(self, batch):
            return batch

    batch = next(iter(Owner().loader))
    gc.collect()
    until(lambda: not daemon.status()["clients"], "a loader in a cycle to close")
    assert batch[:, 0].tolist() == list(range(8))
