"""Ends a private daemon once every process that has used it is gone."""

import asyncio
import os
from collections.abc import Callable

from h5prefetch.daemon.listener import watch_process

_POLL_SECONDS = 1.0


class Lifetime:
    """A client needs no open connection to keep its daemon, and so its cache, between loaders."""

    def __init__(self, private_to: int | None, stop: Callable[[], None]) -> None:
        self.private, self._stop = private_to is not None, stop
        self._connections = 0
        self._processes: dict[int, int | None] = {}
        if private_to is not None:
            self._watch(private_to)

    def connected(self) -> None:
        self._connections += 1

    def disconnected(self, pid: int, used: bool) -> None:
        """A process that has only asked for the status has not `used` the daemon."""
        self._connections -= 1
        if self.private and used and pid and pid not in self._processes:
            self._watch(pid)
        self._check()

    def _watch(self, pid: int) -> None:
        self._processes[pid] = watch_process(pid, lambda: self._ended(pid))
        if self._processes[pid] is None:
            self._poll(pid)

    def _poll(self, pid: int) -> None:
        """For kernels without pidfds."""
        if os.path.exists(f"/proc/{pid}"):
            asyncio.get_running_loop().call_later(_POLL_SECONDS, self._poll, pid)
        else:
            self._ended(pid)

    def _ended(self, pid: int) -> None:
        if (pidfd := self._processes.pop(pid)) is not None:
            asyncio.get_running_loop().remove_reader(pidfd)
            os.close(pidfd)
        self._check()

    def _check(self) -> None:
        if self.private and not self._processes and not self._connections:
            self._stop()
