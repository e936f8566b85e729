"""Positional reads through kvikio, into host or device memory.

A kvikio future holds neither its file nor its buffer, cannot be cancelled, and goes on writing
if it is dropped. So every future that is made here is also waited for here.
"""

import functools
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from h5prefetch.errors import DamagedError, DeviceError, Error
from h5prefetch.model.layout import Stamp
from h5prefetch.model.running_work import RunningWork
from h5prefetch.storage import kvikio_library
from h5prefetch.storage.open_files import OpenFiles
from h5prefetch.storage.reader import Reader
from h5prefetch.storage.stamps import changed, is_current, matches

_GROUP = 256
"""The most reads that one call has in flight, so that it cannot shut other calls out."""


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
        if self._pid != os.getpid():
            raise DeviceError("kvikio's threads do not survive a fork. Use the 'spawn' method")
        if threading.current_thread() is threading.main_thread():
            _sheltered(functools.partial(self._read, file, offsets, buffers))
        else:
            self._read(file, offsets, buffers)

    def close(self) -> None:
        for files in self._files.values():
            files.close()

    def _read(self, file: Stamp, offsets: Sequence[int], buffers: Sequence[Any]) -> None:
        reads = list(zip(map(int, offsets), buffers, strict=True))
        files = self._files[any(hasattr(b, "__cuda_array_interface__") for b in buffers)]
        try:
            handle = files.acquire(file)
            try:
                read_all(handle, reads)
                stat = os.fstat(handle.fileno())
            finally:
                files.release(file)
        except (OSError, OverflowError, RuntimeError) as error:
            raise _translated(file, error) from error
        # A file that was removed or replaced keeps its stamp, but has no links left.
        if not matches(file, stat) or not (stat.st_nlink or is_current(file)):
            raise changed(file)

    def _open(self, device: bool, file: Stamp) -> Any:
        # O_PATH never blocks, as opening a FIFO in the file's place would.
        fd = os.open(file.path, os.O_PATH)
        try:
            if not matches(file, os.fstat(fd)):
                raise changed(file)
            return kvikio_library.reopen(self._kvikio, fd, "r", device=device)
        finally:
            os.close(fd)


def read_all(handle: Any, reads: list[tuple[int, Any]]) -> None:
    """Fill each buffer from its offset in a `CuFile`. None is in flight when this ends."""
    for first in range(0, len(reads), _GROUP):
        _read_group(handle, reads[first : first + _GROUP])


def _sheltered(work: Callable[[], None]) -> None:
    # A signal can raise between any two lines of the main thread, even between making a future
    # and keeping it. No other thread is interrupted.
    running, thread = RunningWork(), ThreadPoolExecutor(1, "h5prefetch-kvikio")
    try:
        thread.submit(running.run, work).result()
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


def _read_group(handle: Any, reads: list[tuple[int, Any]]) -> None:
    futures: list[tuple[Any, int]] = []
    try:
        for offset, buffer in reads:
            if size := getattr(buffer, "nbytes", None) or len(buffer):
                futures.append((handle.pread(buffer, size, offset), size))
    finally:
        failures = [failure for future, size in futures if (failure := _wait(future, size))]
    if failures:
        raise failures[0]


def _wait(future: Any, size: int) -> Exception | None:
    try:
        count = future.get()
    except Exception as error:
        return error
    # Through cuFile, passing the end of the file gives a short count and no error.
    return None if count == size else RuntimeError("EOF")


def _close(handle: Any) -> None:
    handle.close()


def _translated(file: Stamp, error: Exception) -> Error:
    name = os.fsdecode(file.path)
    if not is_current(file):
        return changed(file)
    if "CUDA error" in str(error):
        return DeviceError(f"cannot read {name} into GPU memory: {error}")
    cause = "it is truncated" if str(error).endswith("EOF") else error
    return DamagedError(
        f"cannot read {name}: {cause}. Check the storage, or restore the file from a copy"
    )
