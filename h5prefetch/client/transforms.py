"""Runs a user's function on finished batches, in the loop or on threads that keep the order."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple

from h5prefetch.arrays import Array
from h5prefetch.client.prefetch import Prefetcher
from h5prefetch.client.structure import Build

_LOOK_SECONDS = 0.002


class Result(NamedTuple):
    value: Any
    samples: Array
    last: bool


class InLoop:
    def __init__(
        self, source: Prefetcher, build: Build, transform: Callable[[Any], Any] | None
    ) -> None:
        self._source, self._build, self._transform = source, build, transform

    def next(self) -> Result:
        batch = self._source.next()
        assert batch is not None
        return Result(self._finish(batch.values), batch.samples, batch.last)

    def abandon(self) -> None:
        """Forget batches that have not been delivered."""

    def close(self) -> None:
        self.abandon()

    def _finish(self, values: list[Any]) -> Any:
        batch = self._build(values)
        if self._transform is None:
            return batch
        try:
            return self._transform(batch)
        except StopIteration as error:
            # It would pass for the end of the epoch.
            raise RuntimeError("transform raised StopIteration") from error


class OnThreads(InLoop):
    """Only the loop's thread talks to the daemon. Workers just run the function."""

    def __init__(
        self, source: Prefetcher, build: Build, transform: Callable[[Any], Any], workers: int
    ) -> None:
        super().__init__(source, build, transform)
        self._pool = ThreadPoolExecutor(workers, "h5prefetch-transform")
        self._depth = depth(workers)
        self._queue: deque[tuple[Future[Any], Array, bool]] = deque()
        self._end: BaseException | None = None

    def next(self) -> Result:
        self._top_up()
        if not self._queue:
            end, self._end = self._end, None
            assert end is not None
            raise end
        while self._has_room() and not wait([self._queue[0][0]], _LOOK_SECONDS).done:
            self._top_up()
        future, samples, last = self._queue.popleft()
        self._source.held_back = len(self._queue)
        return Result(future.result(), samples, last)

    def abandon(self) -> None:
        while self._queue:
            self._queue.pop()[0].cancel()
        self._end, self._source.held_back = None, 0

    def close(self) -> None:
        self.abandon()
        self._pool.shutdown(wait=False)

    def _has_room(self) -> bool:
        ahead = self._source.lookahead
        limit = self._depth if ahead is None else min(self._depth, ahead + 1)
        return self._end is None and len(self._queue) < limit

    def _top_up(self) -> None:
        while self._has_room():
            try:
                batch = self._source.next(patient=not self._queue)
            except Exception as end:
                self._end = end  # The batches before it come first.
                return
            if batch is None:
                return
            future = self._pool.submit(self._finish, batch.values)
            self._queue.append((future, batch.samples, batch.last))
            self._source.held_back = len(self._queue)


def depth(workers: int) -> int:
    """How many batches are being transformed, or wait finished, at once."""
    return workers + 2 if workers else 0
