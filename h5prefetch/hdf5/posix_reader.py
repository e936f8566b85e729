"""Reads with `preadv`."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from h5prefetch import kernel
from h5prefetch.arrays import Array
from h5prefetch.errors import DamagedError
from h5prefetch.hdf5.open_files import OpenFiles
from h5prefetch.hdf5.stamps import changed, is_current
from h5prefetch.layout import Stamp

_IOV_MAX = os.sysconf("SC_IOV_MAX")


class PosixReader:
    """A `Reader` that makes one system call of buffers that follow each other in the file."""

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
        # A file that was removed or replaced keeps its stamp, but has no links left.
        if not file.matches(stat) or not (stat.st_nlink or is_current(file)):
            raise changed(file)

    def read_many(
        self,
        files: Sequence[Stamp],
        edges: list[int],
        reads: tuple[Array, Array, Array],
        memory: Array,
    ) -> bool:
        """Do many reads for each turn at the GIL. If this says False, `read` tells what is wrong.

        `reads` are offsets, sizes and places in `memory`; those of a file lie between its `edges`.
        """
        if kernel.loops is None:
            return False
        for first in range(0, len(files), self._at_once):
            lines, some = [], files[first : first + self._at_once]
            opened = self._open_all(kernel.loops, some)
            try:
                for at, file in enumerate(some, first):
                    count = edges[at + 1] - edges[at]
                    lines.append((self._files.acquire(file), file.size, file.mtime_ns, count))
                cut = slice(edges[first], edges[first + len(some)])
                offsets, sizes, places = (each[cut] for each in reads)
                if not kernel.loops.read(np.array(lines), offsets, sizes, places, memory):
                    return False
            except (OSError, OverflowError):
                return False
            finally:
                for file in (*some[: len(lines)], *opened):
                    self._files.release(file)
        return True

    def close(self) -> None:
        self._files.close()

    def _open_all(self, loops: kernel.Loops, files: Sequence[Stamp]) -> list[Stamp]:
        """Acquire those that are not open yet, where `_open` would wait for the GIL thrice each."""
        new = [file for file in files if file not in self._files]
        if not new:
            return []
        identities = np.array([(file.device, file.inode) for file in new], np.uint64)
        descriptors = np.empty(len(new), np.int64)
        loops.open(b"".join(file.path + b"\0" for file in new), identities, descriptors)
        opened = [(file, fd) for file, fd in zip(new, descriptors.tolist(), strict=True) if fd >= 0]
        for file, descriptor in opened:
            self._files.adopt(file, descriptor)
        return [file for file, _ in opened]


def _open(file: Stamp) -> int:
    # Without O_NONBLOCK, a FIFO put in the file's place would hold this thread for ever.
    descriptor = os.open(file.path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    try:
        if not file.matches(os.fstat(descriptor)):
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
