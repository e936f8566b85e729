"""Reads local files with `preadv`, and lends their descriptors to the compiled loops."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from h5prefetch.errors import DamagedError
from h5prefetch.model.arrays import Array
from h5prefetch.model.layout import Stamp
from h5prefetch.native import kernel
from h5prefetch.storage.open_files import OpenFiles
from h5prefetch.storage.reader import Reader
from h5prefetch.storage.stamps import changed, is_current, matches

_IOV_MAX = os.sysconf("SC_IOV_MAX")
_NOTHING: Array = np.empty(0, np.int64)


class PosixReader(Reader):
    """Makes one system call of buffers that follow each other in the file."""

    name = "posix"

    def __init__(self, max_open: int) -> None:
        self._files = OpenFiles(max_open, _open, os.close)
        self.most_descriptors = 1 + max_open // 64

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

    @contextlib.contextmanager
    def descriptors(self, files: Sequence[Stamp]) -> Iterator[Array | None]:
        if len(files) > self.most_descriptors:
            yield None
            return
        held, lines = self._files.acquire_open(files), None
        try:
            with contextlib.suppress(OverflowError):
                if None not in held or self._open_rest(files, held):
                    lines = _lines(files, held)
            yield lines
        finally:
            self._files.release(
                *[file for file, fd in zip(files, held, strict=True) if fd is not None]
            )

    def close(self) -> None:
        self._files.close()

    def _open_rest(self, files: Sequence[Stamp], held: list[int | None]) -> bool:
        """Acquire those with no descriptor yet, where `_open` would wait for the GIL thrice."""
        new = {at: files[at] for at, descriptor in enumerate(held) if descriptor is None}
        lines, opened = _lines(new.values(), [0] * len(new)), np.empty(len(new), np.int64)
        kernel.loops.open(b"".join(file.path + b"\0" for file in new.values()), opened)
        lines[:, 0] = opened
        # With no reads to do, this only checks that they are the right files.
        if not kernel.loops.read(lines, _NOTHING, _NOTHING, _NOTHING, _NOTHING):
            for descriptor in opened[opened >= 0].tolist():
                os.close(descriptor)
            return False
        for (at, file), descriptor in zip(new.items(), opened.tolist(), strict=True):
            held[at] = self._files.adopt(file, descriptor)
        return True


def _lines(files: Iterable[Stamp], descriptors: Sequence[int | None]) -> Array:
    pairs = zip(descriptors, files, strict=True)
    return np.array([(fd, file.size, file.status_mark, 0) for fd, file in pairs], np.int64)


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
