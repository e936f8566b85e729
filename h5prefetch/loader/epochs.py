"""What a `for` loop over a loader means: when an epoch begins, ends, and is given up.

Loops over one loader share its window. The one that asks for a batch has it, and the others keep
their place. A loop over an iterator outlives its `for`, since the next one goes on from there.
"""

import os
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from h5prefetch.client.leases import clear_frames
from h5prefetch.dataset.binding import Binding
from h5prefetch.dataset.dataset import Dataset
from h5prefetch.errors import ChangedError, UsageError
from h5prefetch.loader.lookahead import EpochQueue
from h5prefetch.loader.prefetch import Batch, Prefetcher
from h5prefetch.loader.transforms import InLoop, OnThreads, Transform
from h5prefetch.order.cursor import Cursor
from h5prefetch.order.state import Position
from h5prefetch.system import in_use

_pid = os.getpid()
"""A system call for each batch would cost too much. A fork from C leaves this stale."""


def _note_pid() -> None:
    global _pid
    _pid = os.getpid()


os.register_at_fork(after_in_child=_note_pid)


class LoopError(UsageError, RuntimeError):
    """An iterator that cannot go on."""


@dataclass(slots=True)
class Loop:
    position: Position
    queue: EpochQueue
    batches: InLoop
    failed: Batch | None = None
    """A batch that raised. It counts once the loop goes on past it."""
    over: bool = False
    broken: bool = False
    """Whether its order has raised, or it has been interrupted at an unknown place."""


class Loops:
    """A loader's window and loops, in one process."""

    def __init__(
        self,
        dataset: Dataset,
        cursor: Cursor[Binding],
        source: Prefetcher,
        transform: Transform | None,
        workers: int,
    ) -> None:
        self._dataset, self.source = dataset, source
        self.cursor, self._ordering = cursor, cursor.ordering
        self._transform, self._workers = transform, workers
        self.pid = os.getpid()
        self.lock = threading.RLock()
        """Re-entrant, because a transform may ask for `stats()`."""
        self.generation = 0
        """Iterators of an earlier generation have been ended."""
        self._busy = False
        self._lasting: Loop | None = None
        """The unfinished loop over a sampler that is an iterator."""

    def __del__(self) -> None:
        # Not `weakref.finalize`, which would keep alive a loader that its transform refers to.
        if not sys.is_finalizing() and self.pid == os.getpid():
            self.source.close()

    @property
    def inodes(self) -> set[in_use.Inode]:
        return self._ordering.data.inodes

    def begin(self) -> Loop:
        """Start the next epoch. If this raises, the epoch has not been used up."""
        self._busy = True
        try:
            in_use.settle(self.inodes)
            self._ordering.settle()
            self.source.timing.start()
            loop = self._open()
        except ChangedError:
            if self.cursor.is_committed:
                raise
            self._dataset._refresh()
            self._ordering.rebind(self._dataset._binding)
            loop = self._open()
        finally:
            self._busy = False
        self.cursor.start(loop.position)
        return loop

    def next(self, loop: Loop) -> Any:
        if loop.failed is not None:
            self._advance(loop, loop.failed)
            loop.failed = None
        if loop.over:
            raise StopIteration
        self._busy = True
        try:
            batch = loop.batches.next()
        except StopIteration:
            self._complete(loop)
            raise
        except BaseException as error:
            loop.broken = error is loop.queue.error or not isinstance(error, Exception)
            if error is loop.queue.error:
                self._lasting = None
            raise
        finally:
            self._busy = False
        if batch.error is not None:
            loop.failed = batch._replace(error=None)
            raise batch.error
        self._advance(loop, batch)
        return batch.value

    def leave(self, loop: Loop) -> None:
        """An iterator has been dropped. This can run on any thread, at any moment."""
        self.cursor.leave(loop.position)
        if self.pid != os.getpid() or not self.lock.acquire(blocking=False):
            return
        try:
            if loop is not self._lasting:
                loop.batches.close()
            if self.source.queue is loop.queue and not (loop.over or self._busy):
                self.source.timing.stop()
                self.source.let_go()
        finally:
            self.lock.release()

    def forget(self) -> None:
        """End every loop, and drop what has been read ahead."""
        self._end_generation()
        self._lasting = None
        self.source.let_go()

    def close(self) -> None:
        self._end_generation()
        self.source.close()

    def _end_generation(self) -> None:
        self.generation += 1
        self.cursor.leave()
        self.source.timing.stop()

    def _open(self) -> Loop:
        loop = self._lasting or self._new_loop(self.cursor.next_start())
        loop.broken = False
        if self._ordering.one_shot:
            self._lasting = loop
        self.source.begin(loop.queue)
        return loop

    def _new_loop(self, position: Position) -> Loop:
        queue = self.source.queue_from(position)
        if position.batches and self._ordering.sampler is not None and not self._ordering.one_shot:
            if not queue.is_complete:
                queue.extend(1)
            if queue.is_over:  # It was saved after the last batch, before that was known.
                return self._new_loop(Position(position.epoch + 1))
        source, build, transform = self.source, self._dataset._build, self._transform
        if transform is not None and self._workers:
            batches: InLoop = OnThreads(source, queue, build, transform, self._workers)
        else:
            batches = InLoop(source, queue, build, transform)
        return Loop(position, queue, batches)

    def _advance(self, loop: Loop, batch: Batch) -> None:
        self.cursor.advance(loop.position, batch.samples)
        if batch.last:
            self._complete(loop)

    def _complete(self, loop: Loop) -> None:
        loop.over = True
        self.source.timing.stop()
        loop.batches.close()
        self.cursor.finish()
        if loop is self._lasting:
            self._lasting = None


class Epoch:
    """The iterator of one `for` loop."""

    def __init__(self, start: Callable[[], Loops]) -> None:
        self._start = start
        self._begun: tuple[Loops, int, Loop] | None = None
        self._ended = False

    def __del__(self) -> None:
        if self._begun is not None and not sys.is_finalizing():
            self._begun[0].leave(self._begun[2])

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        try:
            return self._next()
        except BaseException as error:
            if isinstance(error, StopIteration) and self._begun is not None:
                self._begun[0].cursor.leave(self._begun[2].position)
            clear_frames(error)
            del self
            raise

    def _next(self) -> Any:
        loops, generation, loop = self._begun or self._begin()
        if loop.over or self._ended:
            raise StopIteration
        if loops.pid != _pid and loops.pid != os.getpid():
            raise LoopError("this loop began before the fork; start a new one in this process")
        with loops.lock:
            if loop.broken or generation != loops.generation:
                cause = "an earlier error" if loop.broken else "close() or load_state_dict()"
                # It says so only once, or code that skips failed batches would never finish.
                self._ended = True
                raise LoopError(f"this loop has been ended by {cause}; start a new one")
            return loops.next(loop)

    def reads(self, inode: in_use.Inode) -> bool:
        assert self._begun is not None
        loops, generation, loop = self._begun
        ended = loop.over or loop.broken or generation != loops.generation
        return not ended and loops.pid == os.getpid() and inode in loops.inodes

    def _begin(self) -> tuple[Loops, int, Loop]:
        loops = self._start()
        with loops.lock:
            self._begun = loops, loops.generation, loops.begin()
        in_use.loops.add(self)
        return self._begun
