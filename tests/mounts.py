"""A real distributed file system on loopback: SeaweedFS, with a FUSE mount for each node."""

import contextlib
import os
import shutil
import subprocess
from pathlib import Path

from daemons import until
from seaweed import PROGRAM, Seaweed


def why_not():
    """What this machine lacks for that. Empty if nothing."""
    if not PROGRAM.exists():
        return "`make test` installs SeaweedFS"
    usable = os.access("/dev/fuse", os.R_OK | os.W_OK) and shutil.which("fusermount")
    return "" if usable else "there is no FUSE here"


class Mounts:
    def __init__(self, folder):
        self._folder, self._stack = Path(folder), contextlib.ExitStack()
        (self._folder / "server").mkdir()
        self._server = Seaweed(self._folder / "server", volume_mib=1024)
        self._stack.callback(self._server.close)
        self._count = 0

    def add(self, writers=1):
        """A new mount of the whole. With many `writers` at once, large writes may fail."""
        self._count += 1
        point, own = self._folder / f"node{self._count}", self._folder / f"own{self._count}"
        point.mkdir()
        own.mkdir()
        flags = {"filer": self._server.filer, "dir": point, "cacheDir": own, "umask": "000"}
        flags |= {"localSocket": own / "s.sock", "concurrentWriters": writers}
        with open(own / "log", "wb") as log:
            command = [PROGRAM, "mount", *(f"-{name}={value}" for name, value in flags.items())]
            process = subprocess.Popen(command, env={**os.environ, "HOME": str(own)}, stderr=log)
        self._stack.callback(_unmount, process, point)
        until(lambda: process.poll() is not None or point.is_mount(), "SeaweedFS to mount")
        if process.poll() is not None:
            raise PermissionError(f"FUSE refuses to mount: {(own / 'log').read_text()[-300:]}")
        return point

    def close(self):
        self._stack.close()


def _unmount(process, point):
    subprocess.run(["fusermount", "-uzq", point], check=False)
    process.kill()
    process.wait()
