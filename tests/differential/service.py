"""A real daemon with random settings."""

import gc
import json
import os
import signal
from pathlib import Path

import psutil
from daemons import Daemon, until

MIB = 1 << 20
SETTINGS = {
    "cache": {
        "host": [2 * MIB, 3 * MIB, 4 * MIB, 8 * MIB, 16 * MIB, 128 * MIB],
        "disk": [0, 0, MIB, 4 * MIB, "auto", "auto"],
    },
    "io": {"threads": [1, 2, 3, 8, 64], "reads": [1, 4, 32], "backend": ["posix", "posix", "auto"]},
}
"""The choices for each key of the settings file."""
IMPATIENT = "from h5prefetch.storage import cache_lots; cache_lots.PATIENCE_SECONDS = 0.2"


class Service(Daemon):
    def __init__(self, chance, scratch):
        self._file = scratch / "settings.toml"
        self.settings = {
            section: {key: chance.choice(choices) for key, choices in keys.items()}
            for section, keys in SETTINGS.items()
        }
        if chance.one_in(2):
            self.settings["cache"]["directory"] = str(scratch / "disk cache")
        self._save()
        super().__init__(None, "--config", self._file, prelude=IMPATIENT)
        self.neighbour = None
        """Another node's daemon, with the same settings and the same folder."""
        if "directory" in self.settings["cache"] and chance.one_in(2):
            self.neighbour = Daemon(None, "--config", self._file, prelude=IMPATIENT)

    def __str__(self):
        return f"{self.settings}, with a neighbour: {bool(self.neighbour)}"

    @property
    def budget(self):
        return self.settings["cache"]["host"]

    def resize(self, budget):
        self.settings["cache"]["host"] = budget
        self._save()
        for daemon in filter(None, (self, self.neighbour)):
            daemon.process.send_signal(signal.SIGHUP)
            until(lambda d=daemon: d.status()["host_bytes_limit"] == budget, "the new budget")

    def close(self):
        if self.neighbour:
            self.neighbour.close()
        super().close()

    def workers(self):
        return psutil.Process(self.process.pid).children()

    def check_all_is_back(self):
        """For when no loader, dataset or batch is left."""

        def is_idle():
            gc.collect()  # Each time, since a transform's thread may take a moment to end.
            status = self.status()
            unused = not status["clients"] and not status["window_bytes"]
            # Nodes that decode a band at the same moment may both publish it.
            assert status["disk_bytes_used"] <= status["disk_bytes_limit"] * (
                1 + bool(self.neighbour)
            )
            return unused and status["host_bytes_used"] <= self.budget

        until(is_idle, "the daemon to take back every window", seconds=20)
        until(lambda: not _segments(self.process.pid), "the daemon to unmap", seconds=20)
        until(lambda: not _segments(os.getpid()), "the client to unmap", seconds=20)

    def _save(self):
        lines = []
        for section, keys in self.settings.items():
            lines += [f"[{section}]", *(f"{key} = {json.dumps(v)}" for key, v in keys.items())]
        self._file.write_text("\n".join(lines))


def _segments(pid):
    """A worker's buffer is no segment, and stays as long as the worker."""
    lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
    return [line for line in lines if "memfd:" in line and "h5prefetch-worker" not in line]
