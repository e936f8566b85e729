"""Starts a private daemon as a subprocess."""

import contextlib
import logging
import os
import subprocess
import sys
import threading

from h5prefetch import addresses
from h5prefetch.errors import DaemonError

log = logging.getLogger("h5prefetch")

# The daemon runs this very copy of the package, wherever it was imported from.
_BOOTSTRAP = """\
import sys
sys.path[:] = sys.argv.pop(1).split(":")
from h5prefetch.cli.daemon import main
main(sys.argv[2:])
"""


class Spawned:
    def __init__(self, path: str) -> None:
        addresses.make_private_directory()
        self._path = path
        # Not our stderr: whoever reads that to its end would have to wait for the daemon too.
        self._output = os.fdopen(os.memfd_create("h5prefetchd-log"), "rb")
        arguments = ["h5prefetchd", "--socket", path, "--private", str(os.getpid())]
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _BOOTSTRAP, _module_path(), *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=self._output,
                start_new_session=True,  # Ctrl-C in a notebook must not take the cache with it.
            )
        except OSError as error:
            self._output.close()
            raise DaemonError(f"cannot start h5prefetchd with {sys.executable}: {error}") from None
        threading.Thread(target=self._process.wait, name="h5prefetch-reaper", daemon=True).start()

    def is_running(self) -> bool:
        """False if it was killed, or gave way to another daemon. Raises if it could not start."""
        code = self._process.returncode
        if code is None:
            return True
        self._output.seek(0)
        output = self._output.read().decode(errors="replace").strip()
        if code > 0 and "is already running" not in output:
            raise DaemonError(f"the daemon could not start: {output or f'exit status {code}'}")
        return False

    def announce(self) -> None:
        if self._process.returncode is None:
            level = logging.INFO if log.isEnabledFor(logging.INFO) else logging.WARNING
            log.log(
                level,
                "h5prefetch: no service is running, so this job has started a private daemon "
                "(pid %d, %s)",
                self._process.pid,
                self._path,
            )

    def close(self) -> None:
        self._output.close()


def _module_path() -> str:
    """Ours, with the script's folder last, so that nothing in it hides a library."""
    folders = [*sys.path[1:], *sys.path[:1]]
    with contextlib.suppress(FileNotFoundError):
        folders = list(map(os.path.abspath, folders))
    home = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
    if not any(os.path.isdir(os.path.join(each, "h5prefetch")) for each in folders):
        folders.append(home)
    elif sys.path and os.path.abspath(sys.path[0]) == home:
        folders.insert(0, home)
    return ":".join(folders)
