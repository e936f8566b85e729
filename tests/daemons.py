"""Real daemons and small files for tests."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time

import h5py
import msgspec
import numpy as np

from h5prefetch.client.endpoint import fetch_status
from h5prefetch.errors import DaemonError

FALLBACK = {"compression": 40001, "allow_unknown_filter": True}
"""Options for a dataset that only h5py reads. HDF5 skips this filter, which nobody has."""


class Daemon:
    """An `h5prefetchd` process. `prelude` is Python that runs in it first, as to hold its reads."""

    def __init__(self, budget="256MiB", *arguments, env=None, prelude="", **popen):
        # Not under pytest's folder, whose path can be too long for a socket.
        self.folder = tempfile.mkdtemp(prefix="h5p-")
        self.socket = os.path.join(self.folder, "d.sock")
        self._command = [
            *(sys.executable, "-c", f"{prelude}\nfrom h5prefetch.cli.daemon import main\nmain()"),
            *("--socket", self.socket, *map(str, arguments)),
            *(("--host-cache", str(budget)) if budget else ()),
        ]
        self._options = {"env": os.environ | (env or {}), **popen}
        self.start()

    def start(self):
        with open(os.path.join(self.folder, "log"), "ab") as log:
            self.process = subprocess.Popen(self._command, stderr=log, **self._options)
        until(self.answers, "the daemon to start")

    def answers(self):
        assert self.process.poll() is None, self.log
        try:
            return self.status()
        except DaemonError:
            return None

    @property
    def log(self):
        with open(os.path.join(self.folder, "log")) as log:
            return log.read()

    def status(self):
        return msgspec.to_builtins(fetch_status(self.socket))

    def kill(self):
        self.process.kill()
        self.process.wait()

    def close(self):
        """Stop it, and fail if it met an internal error."""
        self.process.send_signal(signal.SIGCONT)
        self.process.terminate()
        try:
            self.process.wait(20)
        finally:
            self.kill()
            log = self.log
            shutil.rmtree(self.folder)
        assert "Traceback" not in log, log


def until(condition, what="a condition", seconds=60):
    """Wait for something that another process brings about."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.01)
    return result


def write(path, **datasets):
    """A file of datasets, each an array or a pair of an array and options for h5py."""
    with h5py.File(path, "w") as file:
        for name, value in datasets.items():
            data, options = value if isinstance(value, tuple) else (value, {})
            file.create_dataset(name, data=data, **options)
    return path


def id_file(path, rows, width=8, first=0, **options):
    """A file with `i` in every element of row `i` of `x` and `y`. `options` are those of `x`."""
    ids = np.arange(first, first + rows)
    return write(path, x=(ids.astype("i4")[:, None].repeat(width, 1), options), y=ids)
