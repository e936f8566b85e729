import os
import signal
import socket
import subprocess
import sys
import threading
import time
from itertools import islice
from pathlib import Path

import pytest
from daemons import until
from processes import (
    FIELDS,
    HOLD_READS,
    children,
    descriptors,
    figure,
    gzip_file,
    ids,
    is_alive,
    is_epoch,
    segments,
    shuffled,
)

import h5prefetch


def refusal(path):
    command = [sys.executable, "-m", "h5prefetch.cli.daemon", "--socket", path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1
    assert "Traceback" not in done.stderr
    return done.stderr


def test_a_second_daemon_on_a_live_socket_refuses_even_without_the_lock_file(start_daemon):
    daemon = start_daemon()
    assert "already running" in refusal(daemon.socket)
    os.unlink(daemon.socket + ".lock")
    assert "already running" in refusal(daemon.socket)
    assert daemon.status()["pid"] == daemon.process.pid


def test_a_file_in_the_sockets_place_is_left_alone(folder):
    (folder / "notes").write_text("mine")
    assert "not a socket" in refusal(folder / "notes")
    assert "cannot listen" in refusal(folder / "notes" / "d.sock")
    assert "bytes long" in refusal(folder / ("d" * 120))
    assert [path.read_text() for path in folder.iterdir()] == ["mine"]


def test_it_stops_cleanly_although_a_read_never_ends(start_daemon, tmp_path):
    daemon, path = start_daemon(prelude=HOLD_READS), gzip_file(tmp_path / "a.h5", 64)
    Path(f"{path}.hold").touch()
    while not Path(f"{path}.held").exists():
        with pytest.raises(TimeoutError):
            next(iter(shuffled(path, timeout=0.2)))
    workers = children(daemon.process.pid)
    daemon.process.terminate()
    assert daemon.process.wait(60) == 0
    assert os.listdir(daemon.folder) == ["log"]
    until(lambda: not any(map(is_alive, workers)), "the workers to end")


def test_systemd_hears_of_readiness_life_reloads_and_the_end(start_daemon, folder):
    def await_message(word):
        while word not in (message := systemd.recv(4096).decode()):
            pass
        return message

    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(str(folder / "notify"))
        systemd.settimeout(60)
        env = {"NOTIFY_SOCKET": str(folder / "notify"), "WATCHDOG_USEC": "1000000"}
        daemon = start_daemon(env=env)
        assert daemon.socket in await_message("READY=1")
        await_message("WATCHDOG=1")
        await_message("WATCHDOG=1")
        before = time.monotonic_ns() // 1000
        daemon.process.send_signal(signal.SIGHUP)
        _, sent = await_message("RELOADING=1").split("\nMONOTONIC_USEC=")
        assert before <= int(sent) <= time.monotonic_ns() // 1000
        await_message("READY=1")
        daemon.process.terminate()
        await_message("STOPPING=1")
        assert daemon.process.wait(60) == 0


def test_sighup_resizes_the_cache_under_a_running_loop(start_daemon, id_path, tmp_path):
    def resize(mebibytes):
        settings.write_text(f'[cache]\nhost = "{mebibytes}MiB"')
        daemon.process.send_signal(signal.SIGHUP)
        until(lambda: daemon.status()["host_bytes_limit"] == mebibytes << 20)

    settings = tmp_path / "c.toml"
    settings.write_text('[cache]\nhost = "8MiB"')
    daemon = start_daemon(None, "--config", settings)
    with shuffled(id_path) as loader:
        loop = iter(loader)
        found = ids(islice(loop, 10))
        client = loader.stats()["id"]
        resize(64)
        assert is_epoch(found + ids(loop))
        assert is_epoch(ids(loader))
        assert daemon.status()["cache_bytes"] >= 16 << 20

        loop = iter(loader)
        found = ids(islice(loop, 10))
        resize(6)
        settings.write_text('[cache]\nhots = "1GiB"')
        daemon.process.send_signal(signal.SIGHUP)
        until(lambda: "did you mean [cache] host" in daemon.log)
        assert is_epoch(found + ids(loop))
        assert is_epoch(ids(loader))
        until(lambda: daemon.status()["host_bytes_used"] <= 6 << 20)
        assert daemon.status()["host_bytes_limit"] == 6 << 20
        assert loader.stats()["id"] == client


def test_clients_that_come_and_go_leak_nothing_and_leave_the_daemon_asleep(
    start_daemon, id_path, folder
):
    def visit():
        with shuffled(id_path) as loader:
            ids(islice(loader, 2))
        ids(islice(shuffled(id_path), 2))
        assert h5prefetch.Dataset(id_path, FIELDS)[7]["y"] == 7

    def usage():
        return len(descriptors(pid)), len(descriptors()), threading.active_count()

    def is_asleep():
        def switches():
            return [figure(f"{pid}/task/{task}", "voluntary_ctxt_switches") for task in tasks]

        tasks = os.listdir(f"/proc/{pid}/task")
        before = switches()
        time.sleep(1.5)
        return switches() == before

    # With the default budget it watches for other daemons, so it gets a folder that has none.
    alone = f"from h5prefetch.wire import addresses as a; a.private_directory = lambda: '{folder}'"
    env = {"SLURM_MEM_PER_NODE": "32"}
    daemon = start_daemon(None, "--disk-cache", 0, env=env, prelude=alone)
    pid = daemon.process.pid
    visit()
    until(lambda: not segments(pid))
    before = usage()
    for _ in range(15):
        visit()
    until(lambda: not segments(pid) and daemon.status()["window_bytes"] == 0)
    until(lambda: all(now <= then for now, then in zip(usage(), before, strict=True)))
    until(is_asleep, "the daemon to make no wake-ups")
    assert str(id_path) not in descriptors(pid).values()
