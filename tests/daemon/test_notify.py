import asyncio
import logging
import os
import socket
import uuid

import pytest

from h5prefetch.cli.daemon import JournalFormatter
from h5prefetch.daemon.service import keep_alive, notify


@pytest.fixture(params=["path", "abstract"])
def systemd(request, tmp_path, monkeypatch):
    """A socket that plays systemd's part."""
    monkeypatch.chdir(tmp_path)
    name = "notify" if request.param == "path" else f"@h5prefetch-test-{uuid.uuid4()}"
    monkeypatch.setenv("NOTIFY_SOCKET", name)
    monkeypatch.delenv("WATCHDOG_USEC", raising=False)
    monkeypatch.delenv("WATCHDOG_PID", raising=False)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
        listener.bind(name.replace("@", "\0"))
        listener.settimeout(60)
        yield listener


def receive(listener):
    return dict(line.split("=", 1) for line in listener.recv(4096).decode().splitlines())


def test_a_status_cannot_pass_for_another_message(systemd):
    notify("READY=1", "STATUS=serving\nSTOPPING=1")
    assert receive(systemd) == {"READY": "1", "STATUS": "serving STOPPING=1"}


def test_the_watchdog_is_fed_again_and_again(systemd, monkeypatch):
    monkeypatch.setenv("WATCHDOG_USEC", "20000")
    monkeypatch.setenv("WATCHDOG_PID", str(os.getpid()))

    async def listen():
        feeding = asyncio.create_task(keep_alive())
        messages = [await asyncio.to_thread(receive, systemd) for _ in range(3)]
        feeding.cancel()
        return messages

    assert asyncio.run(listen()) == [{"WATCHDOG": "1"}] * 3


@pytest.mark.parametrize("variables", [{}, {"WATCHDOG_USEC": "20000", "WATCHDOG_PID": "0"}])
def test_nothing_runs_without_a_watchdog_of_our_own(systemd, monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    asyncio.run(asyncio.wait_for(keep_alive(), timeout=60))
    systemd.setblocking(False)
    with pytest.raises(BlockingIOError):
        systemd.recv(4096)


def test_a_dead_socket_costs_only_a_warning(systemd, caplog):
    systemd.close()
    notify("READY=1")
    assert "cannot send READY=1" in caplog.text


def test_every_line_for_the_journal_has_a_priority_and_no_time():
    record = logging.makeLogRecord({"levelno": logging.WARNING, "msg": "first\nsecond"})
    assert JournalFormatter().format(record) == "<4>first\n<4>second"
