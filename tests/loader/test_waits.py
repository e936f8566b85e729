"""A long wait says what it is for."""

import threading

import hdf5plugin
import pytest
from daemons import id_file

from h5prefetch import Dataset, Loader
from h5prefetch.user import progress


@pytest.fixture
def shown(monkeypatch):
    """What a bar would show, were every wait a long one."""
    shown = []
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    monkeypatch.setattr(progress, "forward", shown.append)
    monkeypatch.setattr(progress, "TICK_SECONDS", 0.005)
    return shown


@pytest.mark.parametrize(
    ("name", "note"), [("_shared_daemon", "first epoch only"), ("tight_daemon", "in every epoch")]
)
def test_a_batchs_wait_has_a_share_and_says_whether_it_recurs(request, file, shown, name, note):
    id_file(file, 4096, 512, chunks=(64, 512), **hdf5plugin.BZip2())
    data = Dataset(file, "x", socket=request.getfixturevalue(name).socket)
    with Loader(data, 128, True) as loader:
        next(iter(loader))
    measured = [wait for wait in shown if wait.label.endswith("a batch") and wait.total]
    assert (measured[-1].label, measured[-1].note) == ("h5prefetch: decoding a batch", note)
    done = [wait.done for wait in measured]
    assert done == sorted(done)
    assert 0 < done[-1] < measured[-1].total <= 64


def test_a_wait_for_transform_is_not_blamed_on_the_data(data, shown, monkeypatch):
    told = threading.Event()
    monkeypatch.setattr(progress, "forward", lambda wait: "transform" in wait.label and told.set())
    with Loader(data, 100, transform=lambda _: told.wait(30), num_workers=1) as loader:
        assert list(loader) == [True]
