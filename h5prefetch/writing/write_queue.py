"""Carries batches from the caller's thread, through staging, to the thread that writes.

That thread alone uses the dataset once it exists. It never refers to the `Writer`, so it can
finish the work of one that has been dropped.
"""

import atexit
import contextlib
import functools
import itertools
import logging
import os
import queue
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

import numpy as np
import numpy.typing as npt

from h5prefetch.errors import Error
from h5prefetch.gpu.device_array import DeviceArray
from h5prefetch.gpu.streams import Event
from h5prefetch.model.arrays import run_edges
from h5prefetch.system import in_use
from h5prefetch.writing import ragged
from h5prefetch.writing.batches import Batch, Rows
from h5prefetch.writing.chunked import ChunkedSink
from h5prefetch.writing.contiguous import ContiguousSink
from h5prefetch.writing.output_file import OutputFile
from h5prefetch.writing.ragged import HeapSink
from h5prefetch.writing.spec import OutputSpec
from h5prefetch.writing.staging import PIECE_BYTES, Staging

_DROP_SECONDS = 10.0
_LOOK_SECONDS = 0.05

_Sink = ContiguousSink | ChunkedSink | HeapSink

_log = logging.getLogger("h5prefetch")
_running: set["WriteQueue"] = set()


class WriteQueue:
    """Owns a claim on one dataset, and gives it back when it is closed."""

    def __init__(self, file: OutputFile, path: str) -> None:
        self.pid, self.inode = os.getpid(), file.inode
        self._file, self._path = file, path
        self._spec: OutputSpec
        self._staging: Staging
        self._sink: _Sink | None = None
        self._failure: Error | None = None
        self._reported = self._dropped = False
        # Unlike other queues this one may be used from a finalizer.
        self._jobs: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="h5prefetch-write", daemon=True)
        self._thread.start()
        _running.add(self)
        in_use.writers.add(self)

    @property
    def ended(self) -> bool:
        return not self._thread.is_alive()

    def create(self, specs: dict["WriteQueue", OutputSpec]) -> None:
        """Make this queue's dataset, or those of its group's keys, all in one commit."""
        self._file.check_unread()
        self._call(functools.partial(self._create, specs))

    def send(self, rows: Rows, batch: Batch) -> None:
        """Queue a copy of the batch, waiting while staging is full."""
        self._file.check_unread()
        if isinstance(batch, np.ndarray) and batch.dtype.hasobject:
            self._send_variable(rows, batch)
            return
        row_bytes = max(self._spec.row_bytes, batch.nbytes // max(1, len(batch)), 1)
        step = max(1, PIECE_BYTES // row_bytes)
        if isinstance(batch, DeviceArray) and row_bytes > self._staging.capacity:
            batch = batch.to_host()  # A huge row fits in staging only once it is narrowed.
        for start in range(0, len(rows), step):
            with self._piece():
                if isinstance(batch, DeviceArray):
                    self._send_device(rows[start : start + step], batch, start)
                else:
                    self._send_host(rows[start : start + step], batch[start : start + step])

    def flush(self, sync: bool, appended: int) -> None:
        self._call(functools.partial(self._attempt, self._flush, sync))
        self.check()
        if self._sink is not None and appended == self._spec.length:
            self._file.unmark(self._path)

    def settle(self) -> None:
        """Wait for the queued work, from any thread. The queue may have been closed."""
        if self.pid == os.getpid():
            reached = threading.Event()
            self._jobs.put(reached.set)
            while not (self.ended or reached.wait(_LOOK_SECONDS)):
                pass

    def close(self) -> None:
        """Finish, and raise a failure that the caller has not yet been told of."""
        self._jobs.put(None)
        self._thread.join()
        if not self._reported:
            self.check()

    def drop(self, timeout: float | None = _DROP_SECONDS) -> None:
        """Finish for a caller who is gone."""
        if self.pid != os.getpid():
            return
        self._dropped = True
        self._jobs.put(None)
        # The collector can strike in a thread that holds what the writing thread needs. So the
        # wait has an end, and the work goes on after it.
        if threading.current_thread() is not self._thread:
            self._thread.join(timeout)

    def check(self) -> None:
        if self._failure is not None:
            self._reported = True
            raise self._failure

    @contextlib.contextmanager
    def _piece(self) -> Iterator[None]:
        """The staging that is taken within is freed once the work queued within is done."""
        self.check()
        try:
            yield
        finally:
            self._jobs.put(functools.partial(self._staging.free, self._staging.head))

    def _send_host(self, rows: Rows, values: npt.NDArray[Any]) -> None:
        offset = self._staging.take(len(rows) * self._spec.row_bytes)
        staged = self._staging.host(offset, values.shape, self._spec.dtype)
        np.copyto(staged, values, casting="unsafe")
        self._queue(self._put, rows, staged)

    def _send_variable(self, rows: Rows, values: npt.NDArray[Any]) -> None:
        """These are copies already, and take room in staging only so that their memory is bound."""
        if not len(rows):
            return
        sizes = ragged.row_bytes(values)
        edges = run_edges(sizes.cumsum() // PIECE_BYTES).tolist()
        for start, stop in itertools.pairwise(edges):
            with self._piece():
                self._staging.take(min(int(sizes[start:stop].sum()), self._staging.capacity))
                self._queue(self._put, rows[start:stop], values[start:stop])

    def _send_device(self, rows: Rows, batch: DeviceArray, start: int) -> None:
        gpu, sink, row_bytes = batch.gpu, self._sink, batch.nbytes // len(batch)
        piece = batch.view(start * row_bytes, len(rows) * row_bytes)
        ring = self._staging.device(gpu) if self._goes_direct(rows, piece, batch.dtype) else None
        copied = Event(gpu)
        offset = self._staging.take(piece.nbytes)
        # On the batch's own stream the copy follows the kernels that make it, and precedes the
        # kernels that reuse it, and the caller waits for neither.
        if ring is not None and isinstance(sink, ContiguousSink):
            target = ring.view(offset, piece.nbytes)
            gpu.copy_on_device(target.pointer, piece.pointer, piece.nbytes, piece.stream)
            put = functools.partial(sink.put_device, int(rows[0]), target)
        else:
            self._staging.pin(gpu)
            staged = self._staging.host(offset, (len(rows), *batch.shape[1:]), batch.dtype)
            gpu.copy_to_host(staged.ctypes.data, piece.pointer, piece.nbytes, piece.stream)
            put = functools.partial(self._put, rows, staged)
        copied.record(piece.stream)
        self._jobs.put(functools.partial(self._await_copy, copied, piece))
        self._queue(put)
        if not piece.ordered:
            copied.synchronize()

    def _goes_direct(self, rows: Rows, piece: DeviceArray, dtype: np.dtype[Any]) -> bool:
        as_stored = isinstance(rows, range) and dtype == self._spec.dtype and piece.nbytes > 0
        sink = self._sink
        return as_stored and isinstance(sink, ContiguousSink) and sink.takes_device_rows()

    def _queue(self, work: Callable[..., None], *arguments: Any) -> None:
        self._jobs.put(functools.partial(self._attempt, work, *arguments))

    def _call(self, work: Callable[[], None]) -> None:
        # HDF5 calls back into Python, where an interrupt in the caller's thread would wreck it.
        done: Future[None] = Future()

        def job() -> None:
            try:
                work()
                done.set_result(None)
            except Exception as error:
                done.set_exception(self._translated(error))

        self._jobs.put(job)
        done.result()

    # The rest runs in the writing thread.

    def _run(self) -> None:
        for job in iter(self._jobs.get, None):
            job()
            del job  # It may hold the user's batch.
        self._attempt(self._flush)
        try:
            self._release()
        except Exception as error:
            self._failure = self._failure or self._translated(error)
        if self._dropped and self._failure is not None and not self._reported:
            _log.error("a Writer that was never closed failed: %s", self._failure)
        _running.discard(self)

    def _attempt(self, work: Callable[..., None], *arguments: Any) -> None:
        if self._failure is None:
            try:
                work(*arguments)
            except Exception as error:
                self._failure = self._translated(error)

    def _translated(self, error: Exception) -> Error:
        if isinstance(error, Error):
            return error
        failure = self._file.failed(error)
        failure.__cause__ = error
        return failure

    def _create(self, specs: dict["WriteQueue", OutputSpec]) -> None:
        with self._file.transaction():
            self._file.remove_dataset(self._path)
            made = [
                (each, spec, Staging(spec.row_bytes), _sink(self._file, each._path, spec))
                for each, spec in specs.items()
            ]
        for each, spec, staging, sink in made:
            if each._sink is not None:
                each._sink.close()
            each._spec, each._staging, each._sink = spec, staging, sink

    def _await_copy(self, copied: Event, _source: DeviceArray) -> None:
        # Even after a failure: staging and the source must outlive the copy.
        try:
            copied.synchronize()
        except Error as error:
            self._failure = self._failure or error

    def _put(self, rows: Rows, values: npt.NDArray[Any]) -> None:
        if self._sink is not None:
            self._sink.put(rows, values.astype(self._spec.dtype, copy=False))

    def _flush(self, sync: bool = False) -> None:
        if self._sink is not None:
            self._sink.flush()
        if sync:
            self._file.sync()

    def _release(self) -> None:
        try:
            if self._sink is not None:
                self._sink.close()
                self._staging.close()
            self._file.sync()  # After a failure too, for the rows that were flushed before it.
        finally:
            self._file.release(self._path)


def _sink(file: OutputFile, path: str, spec: OutputSpec) -> _Sink:
    if spec.dtype.hasobject:
        return HeapSink(file, path, spec)
    if spec.chunks is None:
        return ContiguousSink(file, path, spec)
    return ChunkedSink(file, path, spec, spec.chunks)


@atexit.register
def _finish_all() -> None:
    for each in list(_running):
        each.drop(None)
