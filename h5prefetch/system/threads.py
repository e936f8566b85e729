"""What the standard library's thread pool lacks."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any


class Pool(ThreadPoolExecutor):
    """At a limit on threads, as on a login node, work waits for those that it has."""

    def _adjust_thread_count(self) -> None:
        try:
            super()._adjust_thread_count()
        except RuntimeError:
            if not self._threads:
                raise


class RunningWork:
    """Knows when other threads have stopped writing to a caller's memory, even after Ctrl-C.

    An executor cannot say: an interrupt inside its `submit` can leave a thread at work that it has
    no record of. Only bare locks are used, since an interrupt can leave a `Condition` held.
    """

    def __init__(self) -> None:
        self._closed = False
        self._inside: set[threading.Lock] = set()

    def run(self, work: Callable[..., None], *arguments: Any) -> None:
        """Does nothing after `close`. Not for the main thread."""
        lock = threading.Lock()
        with lock:
            self._inside.add(lock)
            try:
                if not self._closed:
                    work(*arguments)
            finally:
                self._inside.discard(lock)

    def close(self) -> None:
        """Wait for the work that has begun. If this is interrupted, it can be called again."""
        self._closed = True
        for lock in self._inside.copy():
            with lock:
                pass
