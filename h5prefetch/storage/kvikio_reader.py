"""Positional reads through kvikio, into host or device memory.

A kvikio future holds neither its file nor its buffer, cannot be cancelled, and goes on writing
if it is dropped. So every future that is made here is also waited for here.
"""

import contextlib
import functools
import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from h5prefetch.errors import DamagedError, DeviceError, Error
from h5prefetch.model.layout import Stamp
from h5prefetch.storage import kvikio_library
from h5prefetch.storage.open_files import OpenFiles
from h5prefetch.storage.reader import Reader
from h5prefetch.storage.stamps import changed, is_current, matches
from h5prefetch.system.running_work import RunningWork

T = TypeVar("T")
FileReads = tuple[Stamp, Sequence[int], Sequence[Any]]
"""A file, offsets in it, and a buffer for each."""

_MOST_READS, _MOST_FILES = 256, 64
"""What one call may have in flight, so that it cannot shut other calls out."""


class KvikioReader(Reader):
    """A `Reader` whose buffers may also be flat `__cuda_array_interface__` objects.

    A device read waits for no stream, so work that uses its buffer must have ended. The data is
    on the GPU when `read` returns.
    """

    name = "kvikio"

    def __init__(self, max_open: int, threads: int) -> None:
        self._kvikio = kvikio_library.load(threads)
        self._files: dict[bool, OpenFiles[Any]] = {
            device: OpenFiles(max_open, functools.partial(self._open, device), _close)
            for device in (False, True)
        }
        self._pid = os.getpid()

    def read(self, file: Stamp, offsets: Sequence[int], buffers: Sequence[Any]) -> None:
        for error in self.read_files([(file, offsets, buffers)]).values():
            raise error

    def read_files(self, reads: Sequence[FileReads]) -> dict[int, Error]:
        """As `read`, with many files' futures in flight together. Gives errors by position."""
        if self._pid != os.getpid():
            raise DeviceError("kvikio's threads do not survive a fork. Use the 'spawn' method")
        if threading.current_thread() is threading.main_thread():
            return _sheltered(functools.partial(self.read_files, reads))
        errors: dict[int, Error] = {}
        for first in range(0, len(reads), _MOST_FILES):
            errors |= self._read(dict(enumerate(reads[first : first + _MOST_FILES], first)))
        return errors

    def close(self) -> None:
        for files in self._files.values():
            files.close()

    def _read(self, reads: dict[int, FileReads]) -> dict[int, Error]:
        flight, stats = _Flight(), {}
        with contextlib.ExitStack() as held, contextlib.closing(flight):
            handles = {}
            for number, (file, offsets, buffers) in reads.items():
                files = self._files[any(hasattr(b, "__cuda_array_interface__") for b in buffers)]
                try:
                    handles[number] = files.acquire(file)
                    held.callback(files.release, file)
                    for offset, buffer in zip(offsets, buffers, strict=True):
                        flight.start(number, handles[number], int(offset), buffer)
                except (OSError, OverflowError, RuntimeError) as error:
                    flight.failures.setdefault(number, error)
            flight.close()
            for number, handle in handles.items():
                try:
                    stats[number] = os.fstat(handle.fileno())
                except OSError as error:
                    flight.failures.setdefault(number, error)
        errors = {n: _translated(reads[n][0], error) for n, error in flight.failures.items()}
        for number, stat in stats.items():
            # A file that was removed or replaced keeps its stamp, but has no links left.
            file = reads[number][0]
            if not matches(file, stat) or not (stat.st_nlink or is_current(file)):
                errors[number] = changed(file)
        return errors

    def _open(self, device: bool, file: Stamp) -> Any:
        # O_PATH never blocks, as opening a FIFO in the file's place would.
        fd = os.open(file.path, os.O_PATH)
        try:
            if not matches(file, os.fstat(fd)):
                raise changed(file)
            return kvikio_library.reopen(self._kvikio, fd, "r", device=device)
        finally:
            os.close(fd)


class _Flight:
    """Futures, each under its file's number."""

    def __init__(self) -> None:
        self._futures: deque[tuple[int, Any, int]] = deque()
        self.failures: dict[int, Exception] = {}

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
            self.failures.setdefault(number, error)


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


def _close(handle: Any) -> None:
    handle.close()


def _translated(file: Stamp, error: Exception) -> Error:
    name = os.fsdecode(file.path)
    if not is_current(file):
        return changed(file)
    cause = "it is truncated" if str(error).endswith("EOF") else error
    translated: Error = DamagedError(
        f"cannot read {name}: {cause}. Check the storage, or restore the file from a copy"
    )
    if "CUDA error" in str(error):
        translated = DeviceError(f"cannot read {name} into GPU memory: {error}")
    translated.__cause__ = error
    return translated
