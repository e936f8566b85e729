"""Knows when other threads have stopped writing to a caller's memory, even after Ctrl-C.

An executor cannot say. An interrupt inside its `submit` can leave a thread at work that it has no
record of, and that its `shutdown` does not wait for.
"""

import threading
from collections.abc import Callable
from typing import Any


class RunningWork:
    """Only bare locks are used, since an interrupt can leave a `Condition` held."""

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
