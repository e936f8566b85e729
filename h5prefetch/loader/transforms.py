"""Finishes one loop's batches with the user's function, in the loop or on ordered threads."""

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from typing import Any

from h5prefetch.client.waits import EVERY_EPOCH
from h5prefetch.dataset.fields import Build
from h5prefetch.errors import WaitError
from h5prefetch.loader.lookahead import EpochQueue
from h5prefetch.loader.prefetch import Batch, Prefetcher
from h5prefetch.user.progress import TICK_SECONDS, ProgressBar

Transform = Callable[[Any], Any]

_LOOK_SECONDS = 0.002


class InLoop:
    _stops_loop = True
    """Whether the loop stands still for as long as the function runs."""

    def __init__(
        self, source: Prefetcher, queue: EpochQueue, build: Build, transform: Transform | None
    ) -> None:
        self._source, self._queue, self._build, self._transform = source, queue, build, transform

    def next(self) -> Batch:
        batch = self._source.next(self._queue)
        assert batch is not None
        return self._finish(batch)

    def close(self) -> None:
        """Forget batches that have not been delivered."""

    def _finish(self, batch: Batch) -> Batch:
        if batch.error is not None:
            return batch
        try:
            return Batch(self._apply(self._build(batch.value)), batch.samples, batch.last)
        except Exception as error:
            return Batch(None, batch.samples, batch.last, error)

    def _apply(self, value: Any) -> Any:
        if self._transform is None:
            return value
        began = time.perf_counter()
        try:
            return self._transform(value)
        except StopIteration as error:
            # It would pass for the end of the epoch.
            raise RuntimeError("transform raised StopIteration") from error
        finally:
            if self._stops_loop:
                self._source.timing.transform += time.perf_counter() - began


class OnThreads(InLoop):
    """Only the loop's thread talks to the daemon. Workers just run the function."""

    _stops_loop = False

    def __init__(
        self,
        source: Prefetcher,
        queue: EpochQueue,
        build: Build,
        transform: Transform,
        workers: int,
    ) -> None:
        super().__init__(source, queue, build, transform)
        self._new_pool = partial(ThreadPoolExecutor, workers, "h5prefetch-transform")
        self._pool = self._new_pool()
        ahead = source.lookahead
        self._depth = depth(workers) if ahead is None else min(depth(workers), ahead + 1)
        self._futures: deque[Future[Batch]] = deque()
        self._end: Exception | None = None
        """What the source has raised. The batches before it come first."""

    def next(self) -> Batch:
        timeout, began = self._source.timeout, time.monotonic()
        self._top_up()
        if not self._futures:
            end, self._end = self._end, None
            assert end is not None
            raise end
        with ProgressBar("h5prefetch: waiting for transform", note=EVERY_EPOCH) as bar:
            while not self._futures[0].done():
                left = began + timeout - time.monotonic() if timeout else TICK_SECONDS
                if left <= 0:
                    raise WaitError(
                        f"transform did not finish a batch within timeout={timeout} seconds; raise "
                        "it, or give the Loader more num_workers"
                    )
                self._wait(min(left, TICK_SECONDS))
                self._top_up()
                bar.tick()
        return self._futures.popleft().result()

    def close(self) -> None:
        self._futures.clear()
        self._pool.shutdown(wait=False, cancel_futures=True)

    def _wait(self, seconds: float) -> None:
        """While there is room for more, it is the daemon that holds the workers up."""
        timing, began = self._source.timing, time.perf_counter()
        if self._has_room():
            wait([self._futures[0]], min(seconds, _LOOK_SECONDS))
            timing.daemon += time.perf_counter() - began
        else:
            wait([self._futures[0]], seconds)
            timing.transform += time.perf_counter() - began

    def _has_room(self) -> bool:
        return self._end is None and len(self._futures) < self._depth

    def _top_up(self) -> None:
        while self._has_room():
            try:
                batch = self._source.next(self._queue, in_transform=len(self._futures))
            except Exception as end:
                self._end = end.with_traceback(None) if isinstance(end, StopIteration) else end
                return
            if batch is None:
                return
            self._submit(batch)

    def _submit(self, batch: Batch) -> None:
        # Imported only here, so that a plain loop loads nothing of the GPU layer.
        from h5prefetch.gpu.streams import as_on_this_thread

        try:
            self._futures.append(self._pool.submit(as_on_this_thread(self._finish), batch))
        except BaseException:
            # The pool may have lost track of a thread, which would then block the exit.
            self._pool.shutdown(wait=False)
            self._pool = self._new_pool()
            raise


def depth(workers: int) -> int:
    """How many batches are being transformed, or wait finished, at once."""
    return workers + 2 if workers else 0
