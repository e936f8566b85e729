"""Makes a few batches on a thread while the trainer is in its step, so that `next()` only pops one.

It is for loops whose order and batches involve no code of the user's and no GPU stream, so that
nothing can tell which thread did the work.
"""

import atexit
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue

from h5prefetch.dataset.structure import Build
from h5prefetch.loader.prefetch import Batch, Prefetcher
from h5prefetch.loader.transforms import InLoop, Transform
from h5prefetch.order.course import Course

_STOCK = 4
_SHORTEST_STEP_SECONDS = 0.001
"""In a tighter loop, the two threads would only take the GIL from each other."""
_this_thread = threading.local()


class Stocked(InLoop):
    def __init__(
        self, source: Prefetcher, course: Course, build: Build, transform: Transform | None
    ) -> None:
        super().__init__(source, course, build, transform)
        self._stock: deque[Batch | Exception] = deque()
        self._thread: _StockThread | None = None
        self._left_at = float("inf")
        self._closed = False

    def next(self) -> Batch:
        stock = self._stock
        # After a step the processor's caches are cold, and even a look at the clock is dear.
        # Only the last item can be an error.
        if len(stock) > 2 and self._transform is None:
            return stock.popleft()  # type: ignore[return-value]
        step = time.monotonic() - self._left_at
        if not stock:
            with self._source.lock:
                if not stock:
                    batch = self._source.next(self._course)
                    assert batch is not None
                    stock.append(self._prepare(batch))
        item = stock.popleft()
        if isinstance(item, Exception):
            raise item
        if self._transform is not None:
            item = self._finish(item)
        if len(stock) <= 1 and step > _SHORTEST_STEP_SECONDS and self._source.has_batches_to_spare:
            self._call()
        self._left_at = time.monotonic()
        return item

    def close(self) -> None:
        self._closed = True
        self._stock.clear()
        if self._thread is not None:
            self._thread.calls.put(False)

    def _call(self) -> None:
        if self._thread is None:
            thread = _StockThread(self)
            try:
                thread.start()
            except RuntimeError:
                return  # No thread is to be had, and the loop can do without.
            self._thread = thread
        self._thread.calls.put(True)

    def add_one(self) -> bool:
        source, stock = self._source, self._stock
        with source.lock:
            ours = source.course is self._course and not self._closed
            spare = source.has_batches_to_spare and self._course.draws
            failed = any(isinstance(item, Exception) for item in stock.copy())
            if failed or not (ours and spare) or len(stock) >= _STOCK:
                return False
            try:
                batch = source.next(self._course, held_back=len(stock) + 1)
            except Exception as error:
                stock.append(error)
                return False
            if batch is not None and not self._closed:
                stock.append(self._prepare(batch))
            return batch is not None

    def _prepare(self, batch: Batch) -> Batch:
        """A transform runs in the loop, as the user has asked."""
        return batch if self._transform is not None else self._finish(batch)


class _StockThread(threading.Thread):
    def __init__(self, loop: Stocked) -> None:
        super().__init__(name="h5prefetch-stock", daemon=True)
        self.calls: SimpleQueue[bool] = SimpleQueue()
        self.put_off: list[Callable[[], None]] = []
        # Weakly, since a loop's transform may refer to whatever holds the loop.
        calls = self.calls
        self._loop = weakref.ref(loop, lambda _: calls.put(False))

    def run(self) -> None:
        _this_thread.put_off = self.put_off
        while self.calls.get():
            while (loop := self._loop()) and loop.add_one():
                pass
            del loop
            self._catch_up()
        self._catch_up()

    def _catch_up(self) -> None:
        while self.put_off:
            self.put_off.pop()()


def between_messages(action: Callable[[], None]) -> None:
    """For finalizers, which may interrupt a stocking thread in the middle of a message."""
    put_off = getattr(_this_thread, "put_off", None)
    if put_off is None:
        action()
    else:
        put_off.append(action)


@atexit.register
def _stop_threads() -> None:
    """One that is frozen at exit keeps its lock, and a late `close()` would wait for ever."""
    for thread in threading.enumerate():
        if isinstance(thread, _StockThread) and thread.is_alive():
            thread.calls.put(False)
            thread.join()
