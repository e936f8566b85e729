"""Keeps many requests in flight, within a bound on the bytes that they hold."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from h5prefetch.errors import RemoteError

T = TypeVar("T")

MOST_REQUESTS = 64
"""For each client. Stores serve one connection slowly, and many at once as fast."""
_QUEUED = 16 * MOST_REQUESTS
"""Each request that waits takes memory, and there may be a million files."""
_ALWAYS = 2
"""A client may have so many whatever the others hold, so that a stalled host stops no other."""


class Allowance:
    """The bytes in flight for all clients."""

    def __init__(self, limit: int) -> None:
        self.limit, self.used = limit, 0
        self.lock = threading.Lock()


class Downloads:
    """One client's requests, which start in the order that they came in."""

    def __init__(self, allowance: Allowance) -> None:
        self.closed = False
        self._threads = ThreadPoolExecutor(MOST_REQUESTS, "h5prefetch-remote")
        self._allowance = allowance
        self._waiting: deque[tuple[int, Callable[[], None]]] = deque()
        self._running = 0

    def submit(self, nbytes: int, work: Callable[[], None]) -> None:
        """`work` is always called, even after `close`. It must not raise."""
        with self._allowance.lock:
            if not self.closed:
                self._waiting.append((nbytes, work))
                self._start()
                return
        work()

    def each(self, work: Callable[[T], object], items: Sequence[T]) -> None:
        """Make many small requests at once, and raise the first error."""
        if len(items) == 1:
            work(items[0])
            return
        for first in range(0, len(items), _QUEUED):
            with self._allowance.lock:
                if self.closed:
                    raise RemoteError("the client has gone")
                results = self._threads.map(work, items[first : first + _QUEUED])
            list(results)

    def close(self) -> None:
        with self._allowance.lock:
            self.closed = True
            waiting, self._waiting = self._waiting, deque()
        self._threads.shutdown(wait=False)
        for _, work in waiting:
            work()

    def _start(self) -> None:
        allowance = self._allowance
        while self._waiting and self._running < MOST_REQUESTS:
            nbytes, work = self._waiting[0]
            if self._running >= _ALWAYS and allowance.used + nbytes > allowance.limit:
                return
            self._threads.submit(self._run, nbytes, work)
            self._waiting.popleft()
            self._running += 1
            allowance.used += nbytes

    def _run(self, nbytes: int, work: Callable[[], None]) -> None:
        try:
            work()
        finally:
            with self._allowance.lock:
                self._running -= 1
                self._allowance.used -= nbytes
                self._start()
