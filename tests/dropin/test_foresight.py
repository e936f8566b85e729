"""What is prefetched, and that nothing runs early, twice or in a copy of the process for it."""

import os
import sqlite3
import tempfile
import threading
import time
from pathlib import Path

import h5py
import numpy as np
import pytest
from daemons import write
from dropin_classes import ROWS, Calls, InInit, compare, settled

from h5prefetch import DataLoader
from h5prefetch.user import progress


@pytest.mark.parametrize("workers", [0, 2])
def test_the_process_is_copied_only_for_torchs_own_workers(h5, daemon, tmp_path, workers):
    """So no thread is left stuck, no weights are doubled, and no library starts over in a copy."""
    log = tmp_path / "forks"
    log.touch()
    os.register_at_fork(
        after_in_child=lambda: watching and os.truncate(log, log.stat().st_size + 1)
    )
    watching, loader = True, DataLoader(InInit(h5), 8, True, num_workers=workers)
    list(loader)
    watching = False
    assert loader.stats()["foreseen"] > 0.9
    assert log.stat().st_size == workers


def test_a_loop_on_one_thread_goes_on_beside_a_matmul_on_another(h5, daemon):
    loader, matrix = DataLoader(InInit(h5), 8, True), np.ones((200, 200))
    (thread := threading.Thread(target=lambda: list(loader), daemon=True)).start()
    while thread.is_alive():
        matrix @ matrix, thread.join(0.005)
    assert loader.stats()["reads"] == ROWS


def test_a_cursor_that_the_class_has_finished_with_locks_no_database(h5, daemon, tmp_path):
    ours, theirs = (sqlite3.connect(tmp_path / "db", timeout=0) for _ in range(2))
    theirs.executescript("create table t(n); insert into t values (0), (1)")
    data = InInit(h5)
    rows = Calls(lambda i: [data.x[i] for _ in ours.execute("select n from t limit 2")], 32)
    for _ in DataLoader(rows, 4, True):
        theirs.execute("insert into t values (2)"), theirs.commit()
    assert theirs.execute("select count(*) from t").fetchone() == (10,)
    ours.close(), theirs.close()


@pytest.fixture
def slow(monkeypatch):
    """A folder on another device than the disk cache, where each of our reads waits."""
    real = os.preadv

    def preadv(descriptor, *arguments):
        if os.readlink(f"/proc/self/fd/{descriptor}").startswith(name):
            time.sleep(0.002)
        return real(descriptor, *arguments)

    monkeypatch.setattr(os, "preadv", preadv)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as name:
        yield Path(name)


def window(index):
    part, row = divmod(index, 64)
    return f"g{part}", np.s_[row : row + 5]


PLACES = {
    "identity": lambda index: ("all", index),
    "arithmetic": lambda index: ("all", np.s_[2 * index + 3 : 2 * index + 9 : 2, 1:]),
    "backwards": lambda index: ("all", 500 - index),
    "a group for each episode, padded": window,
    "trajectories": lambda index: ("runs", np.s_[index // 64, index % 64 : index % 64 + 3]),
    "random crops": lambda index: ("all", np.s_[index, np.random.randint(3) :]),
}


@pytest.mark.parametrize("name", PLACES)
def test_slow_storage_is_read_ahead_in_the_first_epoch(slow, start_daemon, name):
    start_daemon("8MiB", "--disk-cache", 0)
    values = np.arange(600 * 8).reshape(600, 8)
    groups = {f"g{n}": values[n : n + 64] for n in range(4)}
    path = write(slow / "data.h5", all=values, runs=values[:264].reshape(4, 66, 8), **groups)

    def read(index):
        with h5py.File(path) as file:
            key, place = PLACES[name](index)
            return file[key][place]

    stats = compare(lambda: Calls(read, 256), 8, True, collate_fn=list, epochs=1)
    assert stats["foreseen"] > 0.6, stats


def test_a_long_wait_for_slow_storage_has_its_share(slow, monkeypatch):
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    monkeypatch.setattr(progress, "forward", (shown := []).append)
    path = settled(slow / "data.h5", x=np.arange(64))
    with h5py.File(path) as file:
        list(DataLoader(file["x"], 64, foresight=False))
    waits = [wait for wait in shown if "slow storage" in wait.label]
    assert {wait.total for wait in waits} == {64}
    assert waits[0].done < waits[-1].done


def test_variable_length_values_are_read_ahead_too(slow):
    with h5py.File(path := slow / "data.h5", "w") as file:
        file["all"], file["one"] = [f"text {n}" for n in range(128)], ["alone"]
        file["1"], file["2"] = file["all"], file["one"]

    def read(index):
        with h5py.File(path) as file:
            drawn = file["2" if index % 3 else "1"]
            return file["all"][index], drawn[np.random.randint(len(drawn))]

    assert compare(lambda: Calls(read, 128), 8, True, collate_fn=list)["foreseen"] > 0.3


def test_what_nothing_predicts_is_copied_from_slow_storage(slow, start_daemon):
    daemon = start_daemon("8MiB", "--disk-cache", "64MiB")
    values = np.arange(64 * 5000).reshape(64, -1)
    paths = [
        write(slow / f"{n}.h5", x=(values + n, {"chunks": (1, 5000)}), y=values) for n in (0, 1)
    ]

    def read(index):
        row = np.random.default_rng().integers(64)
        with h5py.File(paths[index % 2]) as file:
            return (
                np.array_equal(file["x"][row] - index % 2, file["y"][row])
                and file["y"][row, 0] == 5000 * row
            )

    loader, deadline = DataLoader(Calls(read, 32), 4, num_workers=1), time.monotonic() + 30
    saved = 0
    while time.monotonic() < deadline:
        assert all(batch.all() for batch in loader)
        before, saved = saved, loader.stats()["not_foreseen"].get("the disk cache has it", 0)
        if saved - before == 96:
            break
    assert saved - before == 96
    assert daemon.status()["disk_bytes_used"] > 4 * values.nbytes
