"""Positional reads through kvikio, into host or device memory.

A kvikio future holds neither its file nor its buffer, cannot be cancelled, and goes on writing
if it is dropped. So every future that is made here is also waited for here.

cuFile fails on file systems, drivers and memory that it does not support, in the same words as on
a bad disk. So whatever fails is read again with `preadv`, which alone can say what is wrong.
"""

import contextlib
import logging
import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from typing import Any, TypeVar

import numpy as np

from h5prefetch.errors import Error
from h5prefetch.gpu.cuda import DEFAULT_STREAM
from h5prefetch.gpu.device_array import DeviceArray
from h5prefetch.model.layout import Stamp
from h5prefetch.storage import kvikio_library
from h5prefetch.storage.reader import PosixReader, Reader
from h5prefetch.storage.stamps import changed, check_read, file_ids, is_current, is_open_as
from h5prefetch.system.threads import RunningWork

T = TypeVar("T")
FileReads = tuple[Stamp, Sequence[int], Sequence[Any]]
"""A file, offsets in it, and a buffer for each."""

_MOST_READS, _MOST_FILES = 256, 64
"""What one call may have in flight, so that it cannot shut other calls out."""
_STAGING_BYTES = 4 << 20

_log = logging.getLogger("h5prefetch")
given_up: dict[int | None, str] = {}
"""What this process has said of each file system that it no longer reads with kvikio."""


class KvikioReader(Reader):
    """A `Reader` whose buffers may also be `DeviceArray`s.

    A device read waits for no stream, so work that uses its buffer must have ended. The data is
    on the GPU when `read` returns.
    """

    name = "kvikio"

    def __init__(self, max_open: int, threads: int) -> None:
        # A `CuFile` closes when its last reference goes.
        self._handle = lru_cache(max_open)(partial(_open, kvikio_library.load(threads)))
        self._posix = PosixReader(max_open)

    def read(self, file: Stamp, offsets: Sequence[int], buffers: Sequence[Any]) -> None:
        for error in self.read_files([(file, offsets, buffers)]).values():
            raise error

    def read_files(self, reads: Sequence[FileReads]) -> dict[int, Error]:
        """As `read`, with many files' futures in flight together. Gives errors by position."""
        tried = {
            number: each
            for number, each in enumerate(reads)
            if not (given_up and _file_system(each[0]) in given_up)
        }
        failures, errors = self.attempt(tried), {}
        for number, (file, offsets, buffers) in enumerate(reads):
            try:
                if number in failures or number not in tried:
                    self._read_plainly(file, offsets, buffers)
                if number in failures:
                    _give_up(file, failures[number])
            except Error as error:
                errors[number] = error
        return errors

    def attempt(self, reads: dict[int, FileReads]) -> dict[int, str]:
        """With kvikio alone. Gives the words of each failure."""
        if threading.current_thread() is threading.main_thread():
            return _sheltered(partial(self.attempt, reads))
        failures: dict[int, str] = {}
        items = list(reads.items())
        for first in range(0, len(items), _MOST_FILES):
            failures |= self._attempt(dict(items[first : first + _MOST_FILES]))
        return failures

    def close(self) -> None:
        self._posix.close()
        self._handle.cache_clear()

    def _attempt(self, reads: dict[int, FileReads]) -> dict[int, str]:
        handles = {}
        with contextlib.closing(_Flight()) as flight:
            for number, (file, offsets, buffers) in reads.items():
                try:
                    handles[number] = self._handle(file, _on_device(buffers))
                    for offset, buffer in zip(offsets, buffers, strict=True):
                        flight.start(number, handles[number], int(offset), buffer)
                except (OSError, OverflowError, RuntimeError) as error:
                    flight.failures.setdefault(number, str(error))
        for number, handle in handles.items():
            try:
                check_read(reads[number][0], handle.fileno())
            except OSError as error:
                flight.failures.setdefault(number, str(error))
        return flight.failures

    def _read_plainly(self, file: Stamp, offsets: Sequence[int], buffers: Sequence[Any]) -> None:
        if not _on_device(buffers):
            self._posix.read(file, offsets, buffers)
            return
        staging = np.empty(min(_STAGING_BYTES, max(each.nbytes for each in buffers)), np.uint8)
        for offset, buffer in zip(offsets, buffers, strict=True):
            for start in range(0, buffer.nbytes, _STAGING_BYTES):
                piece, gpu = staging[: buffer.nbytes - start], buffer.gpu
                self._posix.read(file, [offset + start], [piece])
                target = buffer.pointer + start
                gpu.copy_to_device(target, piece.ctypes.data, piece.nbytes, DEFAULT_STREAM)
                gpu.synchronize(DEFAULT_STREAM)


class _Flight:
    """Futures, each under its file's number."""

    def __init__(self) -> None:
        self._futures: deque[tuple[int, Any, int]] = deque()
        self.failures: dict[int, str] = {}

    def start(self, number: int, handle: Any, offset: int, buffer: Any) -> None:
        if len(self._futures) >= _MOST_READS:
            self._finish_oldest()
        if size := getattr(buffer, "nbytes", None) or len(buffer):
            self._futures.append((number, handle.pread(buffer, size, offset), size))

    def close(self) -> None:
        while self._futures:
            self._finish_oldest()

    def _finish_oldest(self) -> None:
        number, future, size = self._futures.popleft()
        try:
            # Through cuFile, passing the end of the file gives a short count and no error.
            if future.get() != size:
                raise RuntimeError("EOF")
        except Exception as error:
            self.failures.setdefault(number, str(error))


def _sheltered(work: Callable[[], T]) -> T:
    # A signal can raise between any two lines of the main thread, even between making a future
    # and keeping it. No other thread is interrupted.
    running, thread = RunningWork(), ThreadPoolExecutor(1, "h5prefetch-kvikio")
    results: list[T] = []
    try:
        thread.submit(running.run, lambda: results.append(work())).result()
        return results[0]
    except BaseException:
        while not _shut(running):
            pass
        raise
    finally:
        thread.shutdown(wait=False)


def _shut(running: RunningWork) -> bool:
    try:
        running.close()
    except BaseException:  # Whatever a signal's handler raises.
        return False
    return True


def _open(kvikio: Any, file: Stamp, device: bool) -> Any:
    # O_PATH never blocks, as opening a FIFO in the file's place would.
    fd = os.open(file.path, os.O_PATH)
    try:
        if not is_open_as(file, fd):
            raise changed(file)
        return kvikio_library.reopen(kvikio, fd, "r", device=device)
    finally:
        os.close(fd)


def _on_device(buffers: Sequence[Any]) -> bool:
    return any(isinstance(buffer, DeviceArray) for buffer in buffers)


def _file_system(file: Stamp) -> int | None:
    return next((device for device, _ in file_ids([file])), None)


def _give_up(file: Stamp, cause: str) -> None:
    if not is_current(file):  # Only `preadv` still had it open.
        raise changed(file)
    name = os.fsdecode(file.path).encode(errors="backslashreplace").decode()
    notice = (
        f"kvikio failed on {name} ({cause}). The file is sound, and its file system is now read "
        "with preadv"
    )
    if given_up.setdefault(_file_system(file), notice) is notice:
        _log.warning("%s", notice)
