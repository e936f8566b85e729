import contextlib
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

import pytest
from daemons import FALLBACK, id_file, until
from processes import (
    FIELDS,
    HOLD_READS,
    children,
    gzip_file,
    ids,
    is_alive,
    is_epoch,
    segments,
    shuffled,
)

import h5prefetch
from h5prefetch.client import endpoint

HOLD_OPENING = """
import os, time
from h5prefetch.daemon.lookups import Lookups
def lanes(self, request, *arguments, real=Lookups.lanes, **options):
    path = os.fsdecode(request.files[0][0])
    while os.path.exists(path + ".hold"):
        open(path + ".held", "w").close()
        time.sleep(0.01)
    return real(self, request, *arguments, **options)
Lookups.lanes = lanes
"""
LOOP = """
import os, signal, sys, h5prefetch
signal.signal(signal.SIGINT, signal.default_int_handler)
loader = h5prefetch.Loader(h5prefetch.Dataset(sys.argv[1], "y"), 32, shuffle=True)
try:
    next(iter(loader))
except KeyboardInterrupt:
    print("interrupted", flush=True)
    input()
    print(sum(map(len, loader)))
"""


def test_a_loop_goes_on_at_the_exact_sample_whenever_the_daemon_is_replaced(start_daemon, id_path):
    def restart(number=signal.SIGKILL):
        daemon.process.send_signal(number)
        daemon.process.wait()
        daemon.start()

    daemon = start_daemon("8MiB")
    with shuffled(id_path) as loader:
        expected = ids(loader) + ids(loader)
    with shuffled(id_path) as loader:
        assert loader.dataset[5]["y"] == 5
        restart()
        loop = iter(loader)
        kept = list(islice(loop, 3))
        restart()
        kept += islice(loop, 40)
        restart(signal.SIGTERM)
        kept += loop
        restart()
        assert loader.dataset[6]["y"] == 6
        kept += loader
    assert ids(kept) == expected


def test_a_new_daemon_that_hears_from_an_old_client_does_not_end_its_loop(
    start_daemon, id_path, dealers
):
    daemon = start_daemon("8MiB")
    with shuffled(id_path) as loader:
        loop = iter(loader)
        found = ids(islice(loop, 3))
        dealer = dealers[-1]
        daemon.kill()
        daemon.start()
        # The request reaches the new daemon once ZeroMQ has reconnected, and is refused.
        loader.stats()
        while not dealer.poll(10):
            loader.stats()
        assert is_epoch(found + ids(loop))


@pytest.mark.parametrize("budget", ["4MiB", "64MiB"], ids=["through the window", "cached"])
def test_the_first_batch_waits_only_for_its_own_chunks(start_daemon, tmp_path, budget):
    start_daemon(budget, prelude=HOLD_READS)
    paths = [gzip_file(tmp_path / "a.h5", 64), gzip_file(tmp_path / "b.h5")]
    Path(f"{paths[1]}.hold").touch()
    order = [40, 3, *range(64, 4096)]
    with h5prefetch.Loader(h5prefetch.Dataset(paths, "x"), 2, sampler=order, timeout=30) as loader:
        assert next(iter(loader))[:, 0].tolist() == [40, 3]
    Path(f"{paths[1]}.hold").unlink()


@pytest.mark.parametrize("prelude", [HOLD_READS, HOLD_OPENING], ids=["reading", "opening"])
def test_a_loop_that_is_waiting_outlives_the_daemon(start_daemon, tmp_path, prelude):
    daemon, path = start_daemon(prelude=prelude), gzip_file(tmp_path / "a.h5", 256)
    Path(f"{path}.hold").touch()
    with ThreadPoolExecutor() as pool, shuffled(path) as loader:
        epoch = pool.submit(ids, loader)
        until(Path(f"{path}.held").exists)
        daemon.kill()
        Path(f"{path}.hold").unlink()
        daemon.start()
        assert is_epoch(epoch.result(), 256)


def test_with_no_daemon_back_it_raises_and_a_held_batch_keeps_only_itself(
    start_daemon, id_path, monkeypatch
):
    monkeypatch.setattr(endpoint, "PATIENCE_SECONDS", 0.2)
    daemon, earlier = start_daemon("16MiB"), segments()
    loop = iter(shuffled(id_path, timeout=1000))
    kept = next(loop)
    expected = ids([kept])
    (segment,) = set(segments()) - set(earlier)
    with open(segment, "rb") as window:
        until(lambda: next(loop) and os.fstat(window.fileno()).st_blocks * 512 > 4 << 20)
        daemon.kill()
        with pytest.raises(ConnectionError, match="has not come back"):
            ids(loop)
        assert ids([kept]) == expected
        assert os.fstat(window.fileno()).st_blocks * 512 < 1 << 20


@pytest.mark.parametrize("number", [signal.SIGSTOP, signal.SIGKILL], ids=["stopped", "gone"])
def test_timeout_holds_without_a_daemon(start_daemon, id_path, monkeypatch, number):
    # Past the limit on a test, so that only `timeout` can end the wait.
    monkeypatch.setattr(endpoint, "PATIENCE_SECONDS", 1000)
    monkeypatch.setattr("h5prefetch.wire.connection.HANDSHAKE_SECONDS", 1000)
    daemon = start_daemon("8MiB")
    fresh = shuffled(id_path, timeout=0.2)
    data = h5prefetch.Dataset(id_path, FIELDS)
    running = h5prefetch.Loader(data, 32, sampler=list(range(4096)) * 10, timeout=1)
    loop = None
    while loop is None:
        with contextlib.suppress(TimeoutError):  # A loaded machine may be that slow.
            next(attempt := iter(running))
            loop = attempt
    daemon.process.send_signal(number)
    for batches in (loop, fresh):
        with pytest.raises(TimeoutError):
            ids(batches)


def test_a_killed_client_is_reclaimed_while_its_children_live(start_daemon, id_path, run_script):
    daemon = start_daemon("8MiB")
    client = run_script(
        """
        import ctypes, os, sys, h5prefetch
        loop = iter(h5prefetch.Loader(h5prefetch.Dataset(sys.argv[1], "x"), 32, shuffle=True))
        batch = next(loop)
        # A fork that Python does not hear of leaves the child with every socket.
        if child := ctypes.PyDLL(None).fork():
            print(child, flush=True)
        os.read(0, 1)
        os._exit(0)
        """,
        id_path,
    )
    child = int(client.line())
    assert daemon.status()["window_bytes"] > 0
    client.process.kill()
    until(lambda: not daemon.status()["clients"] and daemon.status()["window_bytes"] == 0)
    until(lambda: not segments(daemon.process.pid))
    assert is_alive(child)


def test_a_client_killed_while_its_window_is_opening_leaves_nothing(
    start_daemon, tmp_path, run_script
):
    daemon, path = start_daemon(prelude=HOLD_OPENING), gzip_file(tmp_path / "a.h5", 256)
    Path(f"{path}.hold").touch()
    client = run_script(LOOP, path)
    until(Path(f"{path}.held").exists)
    client.close()
    assert not daemon.status()["clients"]
    Path(f"{path}.hold").unlink()
    assert is_epoch(ids(shuffled(path)), 256)
    until(lambda: not segments(daemon.process.pid) and daemon.status()["window_bytes"] == 0)


def test_ctrl_c_ends_a_waiting_loop_and_the_loader_still_works(start_daemon, tmp_path, run_script):
    start_daemon(prelude=HOLD_READS)
    path = gzip_file(tmp_path / "a.h5", 256)
    Path(f"{path}.hold").touch()
    client = run_script(LOOP, path)
    until(Path(f"{path}.held").exists)
    client.process.send_signal(signal.SIGINT)
    assert client.line() == "interrupted"
    Path(f"{path}.hold").unlink()
    client.go()
    assert client.finish()[0] == "256"


def test_killed_workers_are_replaced(start_daemon, tmp_path):
    daemon = start_daemon("4MiB", "--disk-cache", 0)  # Or the first batches would decode it all.
    path = id_file(tmp_path / "a.h5", 2048, 1024, chunks=(32, 1024), **FALLBACK)
    loop = iter(shuffled(path))
    found = ids(islice(loop, 3))
    killed = children(daemon.process.pid)
    for pid in killed:
        os.kill(pid, signal.SIGKILL)
    assert is_epoch(found + ids(loop), 2048)
    assert set(children(daemon.process.pid)) - set(killed)
