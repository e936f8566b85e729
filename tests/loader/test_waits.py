"""A long wait says what it is for."""

import threading
from pathlib import Path

import hdf5plugin
import pytest
from daemons import id_file
from processes import HOLD_READS

from h5prefetch import Dataset, Loader
from h5prefetch.client.waits import BatchWait
from h5prefetch.model.status import ClientStatus
from h5prefetch.user import progress


@pytest.fixture
def shown(monkeypatch):
    """What a bar would show, were every wait a long one."""
    shown = []
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    monkeypatch.setattr(progress, "forward", shown.append)
    monkeypatch.setattr(progress, "TICK_SECONDS", 0.005)
    return shown


@pytest.mark.parametrize(("disk", "note"), [("1GiB", "first epoch only"), ("0", "in every epoch")])
def test_a_batchs_wait_has_a_size_and_says_whether_it_recurs(
    start_daemon, file, shown, monkeypatch, disk, note
):
    start_daemon("2MiB", "--disk-cache", disk, prelude=HOLD_READS)
    data = Dataset(id_file(file, 4096, 256, chunks=(64, 256), **hdf5plugin.LZ4()), "x")
    (hold := Path(f"{file}.hold")).touch()

    def show(wait):
        if wait.label.endswith("a batch") and wait.total:
            shown.append(wait)
            hold.unlink(missing_ok=True)

    shown.clear()
    monkeypatch.setattr(progress, "forward", show)
    with Loader(data, 128, True) as loader:
        next(iter(loader))
    assert (shown[0].note, shown[0].done) == (note, 0)
    assert 1 < shown[0].total <= 64


def test_a_waits_share_follows_the_daemons_work(shown, monkeypatch):
    monkeypatch.setattr(progress, "TICK_SECONDS", 0)
    wait = BatchWait()
    for left, decoding in (40, 0), (50, 0.1), (20, 2):
        status = ClientStatus(pid=1, work_left=left, read_seconds=1, decode_seconds=decoding)
        wait.ask(lambda _, status=status: status, 1)
    assert [(each.label.split()[1], each.done, each.total) for each in shown] == [
        ("reading", 0, 40),
        ("reading", 0, 50),
        ("decoding", 30, 50),
    ]


def test_a_wait_for_transform_is_not_blamed_on_the_data(data, shown, monkeypatch):
    told = threading.Event()
    monkeypatch.setattr(progress, "forward", lambda wait: "transform" in wait.label and told.set())
    with Loader(data, 100, transform=lambda _: told.wait(30), num_workers=1) as loader:
        assert list(loader) == [True]
