"""Reads with `preadv`."""

import array
import contextlib
import os
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from h5prefetch.errors import DamagedError, Error
from h5prefetch.model.arrays import Array
from h5prefetch.model.layout import Stamp
from h5prefetch.native import kernel
from h5prefetch.storage.open_files import OpenFiles
from h5prefetch.storage.reader import HeldFile, Reader
from h5prefetch.storage.stamps import changed, is_current, matches

_IOV_MAX = os.sysconf("SC_IOV_MAX")
_NOTHING: Array = np.empty(0, np.int64)


class PosixReader(Reader):
    """Makes one system call of buffers that follow each other in the file."""

    name = "posix"

    def __init__(self, max_open: int) -> None:
        self._files = OpenFiles(max_open, _open, os.close)
        self._at_once = 1 + max_open // 64

    def read(self, file: Stamp, offsets: Sequence[int], buffers: Sequence[Any]) -> None:
        try:
            descriptor = self._files.acquire(file)
            try:
                _read_runs(descriptor, offsets, buffers)
                stat = os.fstat(descriptor)
            finally:
                self._files.release(file)
        except (OSError, EOFError, OverflowError) as error:
            if not is_current(file):
                raise changed(file) from None
            raise DamagedError(
                f"cannot read {os.fsdecode(file.path)}: {error}. "
                "Check the storage, or restore the file from a copy"
            ) from None
        # Not every file system sets the times of a file that was removed or replaced.
        if not matches(file, stat) or not (stat.st_nlink or is_current(file)):
            raise changed(file)

    def read_many(
        self,
        files: Sequence[Stamp],
        edges: list[int],
        reads: Array | Sequence[Array],
        memory: Array,
    ) -> bool:
        """Many reads for each turn at the GIL."""
        if kernel.loops is None:
            return False
        for first in range(0, len(files), self._at_once):
            some = files[first : first + self._at_once]
            bounds = edges[first : first + len(some) + 1]
            offsets, sizes, places = (each[bounds[0] : bounds[-1]] for each in reads)
            descriptors = self._files.acquire_open(some)
            try:
                if None in descriptors and not self._open_rest(kernel.loops, some, descriptors):
                    return False
                each_file = zip(descriptors, some, pairwise(bounds), strict=True)
                lines = [(fd, file.size, file.status_mark, b - a) for fd, file, (a, b) in each_file]
                if not kernel.loops.read(np.array(lines, np.int64), offsets, sizes, places, memory):
                    return False
            except OverflowError:
                return False
            finally:
                held = zip(some, descriptors, strict=True)
                self._files.release(*[file for file, fd in held if fd is not None])
        return True

    @contextlib.contextmanager
    def hold(self, file: Stamp) -> Iterator[HeldFile | None]:
        descriptor, loops = None, kernel.loops
        with contextlib.suppress(OSError, Error, OverflowError):  # `read` tells what is wrong.
            line = array.array("q", (0, file.size, file.status_mark, 0))
            descriptor = self._files.acquire(file) if loops else None
        if loops is None or descriptor is None:
            yield None
            return

        def read(offsets: Array, sizes: Array, places: Array, memory: Array) -> bool:
            line[3] = len(offsets)
            return loops.read(line, offsets, sizes, places, memory)  # type: ignore[arg-type]

        line[0] = descriptor
        try:
            yield read
        finally:
            self._files.release(file)

    def close(self) -> None:
        self._files.close()

    def _open_rest(
        self, loops: kernel.Loops, files: Sequence[Stamp], descriptors: list[int | None]
    ) -> bool:
        """Acquire those with no descriptor yet, where `_open` would wait for the GIL thrice."""
        new = {at: files[at] for at, descriptor in enumerate(descriptors) if descriptor is None}
        opened = np.empty(len(new), np.int64)
        loops.open(b"".join(file.path + b"\0" for file in new.values()), opened)
        pairs = list(zip(new.items(), opened.tolist(), strict=True))
        # With no reads to do, this only checks that they are the right files.
        lines = np.array(
            [(fd, file.size, file.status_mark, 0) for (_, file), fd in pairs], np.int64
        )
        if not loops.read(lines, _NOTHING, _NOTHING, _NOTHING, _NOTHING):
            for descriptor in opened[opened >= 0].tolist():
                os.close(descriptor)
            return False
        for (at, file), descriptor in pairs:
            descriptors[at] = self._files.adopt(file, descriptor)
        return True


def _open(file: Stamp) -> int:
    # Without O_NONBLOCK, a FIFO put in the file's place would hold this thread for ever.
    descriptor = os.open(file.path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    try:
        if not matches(file, os.fstat(descriptor)):
            raise changed(file)
        os.set_blocking(descriptor, True)
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor


def _read_runs(descriptor: int, offsets: Sequence[int], buffers: Sequence[Any]) -> None:
    run: list[Any] = []
    start = end = 0
    for offset, buffer in zip(offsets, buffers, strict=True):
        if offset != end or len(run) == _IOV_MAX:
            if end > start:
                _read_run(descriptor, run, start, end)
            run = []
            start = end = offset
        run.append(buffer)
        try:
            end += buffer.nbytes
        except AttributeError:
            end += len(buffer)
    if end > start:
        _read_run(descriptor, run, start, end)


def _read_run(descriptor: int, run: list[Any], start: int, end: int) -> None:
    while (count := os.preadv(descriptor, run, start)) < end - start:
        if not count:
            raise EOFError(f"it ends before byte {end}")
        start += count
        run = _after(run, count)


def _after(run: list[Any], count: int) -> list[Any]:
    """What is left of the buffers once `count` bytes are filled."""
    rest = []
    for buffer in run:
        view = memoryview(buffer)
        if count < view.nbytes:
            rest.append(view.cast("B")[count:])
        count = max(count - view.nbytes, 0)
    return rest
