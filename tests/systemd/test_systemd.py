"""Both units under a real systemd: `make test-systemd`, as root, with debootstrap and qemu."""

import json
import shlex
from typing import NamedTuple

import pytest
from daemons import until

pytestmark = pytest.mark.timeout(3600)

BIN = "/opt/h5prefetch/bin"
SYSTEM_SOCKET = "/run/h5prefetch/daemon.sock"


class Unit(NamedTuple):
    machine: object
    manager: str | None
    """The user who runs systemctl, if that is not root."""
    client: str
    config: str

    @property
    def systemctl(self):
        return "systemctl --user" if self.manager else "systemctl"

    def control(self, verb):
        return self.machine.run(f"{self.systemctl} {verb} h5prefetchd", self.manager)

    def shown(self, name):
        return self.control(f"show --value --property {name}")

    def status(self):
        return json.loads(self.machine.run(f"{BIN}/h5prefetch status --json", self.client))

    def job(self, *interruption, user=None):
        command = shlex.join([f"{BIN}/python", "/source/job.py", "/data/ids.h5", *interruption])
        output = self.machine.run(command, user or self.client)
        assert "private daemon" not in output
        return json.loads(output.splitlines()[-1])

    def set_budget(self, size):
        self.machine.run(f"""sed -i 's/^host = .*/host = "{size}"/' {self.config}""")


@pytest.fixture(scope="module", params=["system", "user"])
def unit(request, machine):
    if request.param == "system":
        return Unit(machine, None, "member", "/etc/h5prefetch/config.toml")
    return Unit(machine, "single", "single", "/home/single/.config/h5prefetch/config.toml")


def test_it_answers_as_soon_as_it_has_started(unit):
    assert unit.shown("StatusText").startswith("serving on")
    status = unit.status()
    assert (status["pid"], status["private"]) == (int(unit.shown("MainPID")), False)


def test_a_reload_resizes_the_cache_and_one_with_a_mistake_fails(unit):
    pid = unit.shown("MainPID")
    unit.set_budget("plenty")
    assert unit.machine.attempt(f"{unit.systemctl} reload h5prefetchd", unit.manager)[0]
    unit.set_budget("6MiB")
    unit.control("reload")
    until(lambda: unit.status()["host_bytes_limit"] == 6 << 20)
    assert unit.shown("MainPID") == pid


def test_a_job_uses_the_disk_cache_inside_the_sandbox(unit):
    unit.set_budget("6MiB")
    unit.control("restart")
    assert unit.job()["disk_bytes_read"] >= 16 << 20
    assert unit.machine.run(f"find {unit.status()['disk_folder']} -type f -size +1M")


def test_a_job_goes_on_over_a_restart_in_mid_epoch(unit):
    pid = unit.shown("MainPID")
    unit.job(f"{unit.systemctl} restart h5prefetchd", user=unit.manager or "root")
    assert unit.shown("MainPID") not in (pid, "0")


def test_the_watchdog_replaces_a_daemon_that_hangs(unit):
    pid = unit.shown("MainPID")
    assert unit.shown("WatchdogTimestampMonotonic") != "0"
    unit.machine.run(f"kill -STOP {pid}")
    until(lambda: unit.shown("MainPID") not in (pid, "0"), seconds=300)
    until(lambda: unit.shown("ActiveState") == "active", seconds=300)
    assert "Watchdog timeout" in unit.machine.run("journalctl --since -5min")
    unit.job()


@pytest.mark.parametrize(("user", "name"), [("stranger", "ids"), ("member", "closed")])
def test_nobody_gets_more_than_they_are_given(machine, user, name):
    job = f"H5PREFETCH_SOCKET={SYSTEM_SOCKET} {BIN}/python /source/job.py /data/{name}.h5"
    status, output = machine.attempt(job, user)
    assert status
    assert "AccessError" in output, output
