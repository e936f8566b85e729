"""Workers start anywhere, are replaced when they die, and never outlive their owner."""

import contextlib
import fcntl
import gc
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import psutil
import pytest
from daemons import FALLBACK, until, write
from processes import is_alive

from h5prefetch.errors import DaemonError, DamagedError
from h5prefetch.hdf5 import pool as pool_module
from h5prefetch.hdf5.pool import WorkerPool
from h5prefetch.hdf5.worker.files import Files
from h5prefetch.hdf5.worker.service import LocalWorker
from h5prefetch.storage.local import look_up

OWNER = """
import os, sys
from h5prefetch.hdf5.catalog import Catalog
from h5prefetch.hdf5.pool import WorkerPool
import h5prefetch.transfer.store
sys.path.insert(0, "")
Catalog(WorkerPool(1)).describe([os.fsencode(sys.argv[1])], [b"x"], b"/")
print("h5py" in sys.modules, flush=True)
input()
"""


@pytest.fixture
def data(file):
    with h5py.File(file, "w") as f:
        f.create_dataset("x", data=np.arange(8), chunks=(4,), **FALLBACK)
    return file


@pytest.fixture
def pool():
    pool = WorkerPool(1)
    yield pool
    pool.close()


def before_each_request(monkeypatch, act):
    ask = pool_module._Worker.ask

    def wrapped(worker, *request):
        act(psutil.Process(worker.process.pid))
        return ask(worker, *request)

    monkeypatch.setattr(pool_module._Worker, "ask", wrapped)


def test_a_killed_worker_is_replaced_and_nothing_leaks(make_stack, pool, data, monkeypatch):
    descriptors, victims = psutil.Process().num_fds(), []

    def kill_the_first(process):
        if not victims:
            process.kill()
        victims.append(process)

    before_each_request(monkeypatch, kill_the_first)
    (stack := make_stack(pool)).check(data)
    stack.store.reader.close()
    pool.close()
    assert len(set(victims)) == 2
    until(lambda: not any(process.is_running() for process in victims))
    until(lambda: psutil.Process().num_fds() <= descriptors)


@pytest.mark.parametrize("request_sent", [False, True])
def test_idle_workers_that_are_killed_together_are_not_held_against_a_file(
    make_stack, data, monkeypatch, request_sent
):
    """The pool may hand out each of them before it learns of their end."""
    pool, victims, answer = WorkerPool(4), [], pool_module._Worker.answer

    def strike(process):
        if len(victims) < pool.processes:
            victims.append(process)
            process.suspend()
            until(lambda: process.status() == psutil.STATUS_STOPPED)
            if not request_sent:
                process.kill()
                until(lambda: not process.is_running())

    def kill_and_answer(worker, *most):
        if worker.process.pid in [victim.pid for victim in victims]:
            worker.process.kill()
        return answer(worker, *most)

    before_each_request(monkeypatch, strike)
    monkeypatch.setattr(pool_module._Worker, "answer", kill_and_answer)
    with contextlib.closing(pool):
        make_stack(pool).check(data)
    assert len(victims) == 4


def test_a_request_that_keeps_killing_workers_names_its_file(make_stack, pool, data, monkeypatch):
    before_each_request(monkeypatch, psutil.Process.kill)
    with pytest.raises(DamagedError, match=data.name):
        make_stack(pool).layout(data)


def test_closing_ends_a_call_in_progress(make_stack, pool, data, monkeypatch):
    held = threading.Event()
    before_each_request(monkeypatch, lambda process: (process.suspend(), held.set()))
    with ThreadPoolExecutor(1) as threads:
        call = threads.submit(make_stack(pool).layout, data)
        held.wait()
        pool.close()
        assert isinstance(call.exception(), DaemonError)


@pytest.mark.parametrize("python", ["/bin/false", "/no/such/python"])
def test_workers_that_cannot_start_are_an_error(make_stack, pool, data, monkeypatch, python):
    monkeypatch.setattr(sys, "executable", python)
    with pytest.raises(DaemonError, match="cannot start"):
        make_stack(pool).layout(data)


def test_a_worker_ignores_its_owners_folder_and_dies_with_it(data):
    (data.parent / "h5py.py").write_text("raise SystemExit")
    command = [sys.executable, "-P", "-c", OWNER, data]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=data.parent, **pipes) as owner:
        assert owner.stdout.readline() == b"False\n"
        [worker] = psutil.Process(owner.pid).children()
        assert not any("hdf5plugin" in region.path for region in worker.memory_maps())
        worker.suspend()  # So that it cannot just notice its socket closing.
        owner.kill()
    until(lambda: not is_alive(worker.pid))


def test_no_lock_is_held_and_hdf5s_switch_has_a_stale_one_ignored(stack, data, monkeypatch):
    stack.load(stack.layout(data))
    with open(data, "rb") as holder:
        fcntl.flock(holder, fcntl.LOCK_EX | fcntl.LOCK_NB)
        os.utime(data, (1, 1))
        with pytest.raises(OSError, match="HDF5_USE_FILE_LOCKING=FALSE"):
            stack.layout(data)
        monkeypatch.setenv("HDF5_USE_FILE_LOCKING", "FALSE")
        assert stack.load(stack.layout(data)).tolist() == [*range(8)]


@pytest.mark.parametrize("local", [False, True])
def test_a_file_under_a_swmr_writer_is_read(make_stack, workers, file, local):
    stack = make_stack(LocalWorker() if local else workers)
    with h5py.File(file, "w", libver="latest") as f:
        f.create_dataset("x", data=np.arange(8), chunks=(4,), maxshape=(None,))
        f.swmr_mode = True
        assert stack.load(stack.layout(file)).tolist() == [*range(8)]


@pytest.mark.parametrize("locking", [None, False, True, "best-effort"])
@pytest.mark.parametrize("mode", ["r", "r+"])
def test_the_local_worker_shares_a_file_with_the_user(make_stack, data, mode, locking):
    stack = make_stack(LocalWorker())
    with h5py.File(data, mode, locking=locking) as f:
        if mode == "r+":
            unflushed = f.create_dataset("y", data=np.arange(8), chunks=(4,), compression=1)
            stack.assert_same(stack.load(stack.layout(data, "y")), unflushed[...])
        stack.assert_same(stack.load(stack.layout(data)), f["x"][...])
    h5py.File(data, "w").close()  # This fails if any handle was left open.


def test_garbage_that_holds_a_file_open_does_not_hide_its_rewrite(tmp_path):
    path, files = write(tmp_path / "a.h5", old=np.arange(9)), Files(alone=True)
    other = write(tmp_path / "b.h5", new=np.arange(9), more=np.arange(9))
    gc.disable()
    try:
        cycle = [h5py.h5d.open(files.file(look_up(bytes(path))), b"old")]
        cycle.append(cycle)
        del cycle
        shutil.copyfile(other, path)
        assert list(h5py.h5g.open(files.file(look_up(bytes(path))), b"/")) == [b"more", b"new"]
    finally:
        gc.enable()
        files.close()
