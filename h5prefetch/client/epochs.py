"""What a `for` loop over a loader means: when an epoch begins, ends, and is given up."""

import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, Self

from h5prefetch.client.dataset import Dataset
from h5prefetch.client.prefetch import Prefetcher
from h5prefetch.client.schedule import Schedule
from h5prefetch.client.state import Position
from h5prefetch.client.transforms import InLoop, Result
from h5prefetch.errors import ChangedError, UsageError


class Run:
    """A loader's connection and threads, in one process. One loop at a time has them."""

    def __init__(
        self, dataset: Dataset, schedule: Schedule, source: Prefetcher, results: InLoop
    ) -> None:
        self._dataset, self._schedule = dataset, schedule
        self.source, self._results = source, results
        self.pid = os.getpid()
        self.lock = threading.Lock()
        self._loop: weakref.ref[Epoch] | None = None
        self._unfinished = False
        """Whether a loop has left batches of its epoch behind."""
        self._position = schedule.position

    def begin(self, loop: "Epoch") -> None:
        schedule = self._schedule
        self._loop = weakref.ref(loop, self._leave)
        if self._unfinished and schedule.one_shot and schedule.position is self._position:
            return  # An iterator goes on where it was left, and what was drawn ahead is not lost.
        self._results.abandon()
        if schedule.begun:
            schedule.move_to(Position(schedule.position.epoch + 1))
        schedule.fix_ranks()
        self._position, schedule.begun, self._unfinished = schedule.position, True, True
        self.source.begin(self._position)
        try:
            self.source.open()
        except ChangedError:
            if self._position.batches or schedule.one_shot or schedule.has_run:
                raise
            self._dataset._refresh()
            schedule.rebind(self._dataset._binding)
            self.source.begin(self._position)
            self.source.open()
        schedule.has_run = True

    def next(self, loop: "Epoch") -> tuple[Any, bool]:
        """A batch, and whether it is known to be the last. Raises StopIteration if none is left."""
        schedule = self._schedule
        try:
            if not loop.begun:
                loop.begun = True
                result = self._first(loop)
            elif self._loop is None or self._loop() is not loop:
                raise _SupersededError(
                    "this loop's epoch has been ended by another loop over the same Loader, by "
                    "load_state_dict() or by close(); give each loop a Loader of its own"
                )
            else:
                result = self._results.next()
        except StopIteration:
            self._complete()
            raise
        except _SupersededError:
            raise
        except BaseException:
            # An interrupt can come between any two lines, so nothing half done is trusted.
            self.close()
            raise
        schedule.count(self._position, result.samples)
        if result.last:
            self._complete()
        return result.value, result.last

    def _leave(self, loop: "weakref.ref[Epoch]") -> None:
        """A loop has been left. This can run on any thread, at any moment."""
        if self.pid != os.getpid() or not self.lock.acquire(blocking=False):
            return
        try:
            if self._loop is loop and self._unfinished and not self._schedule.one_shot:
                self.interrupt()
        finally:
            self.lock.release()

    def interrupt(self) -> None:
        self._loop, self._unfinished = None, False
        self._results.abandon()
        self.source.abandon()

    def close(self) -> None:
        self._loop, self._unfinished = None, False
        self._results.abandon()
        self.source.close()

    def shut_down(self) -> None:
        if self.pid == os.getpid():
            self.close()
            self._results.close()

    def _first(self, loop: "Epoch") -> Result:
        self.begin(loop)
        resumed = self._position.batches > 0 and not self._schedule.one_shot
        try:
            return self._results.next()
        except StopIteration:
            if not resumed or self._schedule.sampler is None:
                raise
        # The state was saved after a sampler's last batch, before that was known to be the last.
        self._complete()
        self.begin(loop)
        return self._results.next()

    def _complete(self) -> None:
        schedule = self._schedule
        if self._unfinished and schedule.position is self._position:
            schedule.move_to(Position(self._position.epoch + 1))
        self._unfinished = False


class _SupersededError(UsageError, RuntimeError):
    pass


class Epoch:
    """The iterator of one `for` loop."""

    def __init__(self, start: Callable[[], Run]) -> None:
        self._start = start
        self._run: Run | None = None
        self._over = False
        self.begun = False

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if self._over:
            raise StopIteration
        run = self._run = self._run or self._start()
        if run.pid != os.getpid():
            raise UsageError("this loop began before the fork; start a new one in this process")
        with run.lock:
            self._over = True
            value, last = run.next(self)
            self._over = last
            return value
