"""The interface to every source of bytes, and the usual reader of local files."""

import functools
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any, Protocol

import numpy as np

from h5prefetch.errors import ChangedError, DamagedError
from h5prefetch.model.arrays import Array
from h5prefetch.model.layout import Stamp
from h5prefetch.native import kernel
from h5prefetch.storage.stamps import changed, check_read, is_current, open_stamped

_NOTHING: Array = np.empty(0, np.int64)


class Reader(Protocol):
    """Positional reads of data files. Safe to call from many threads."""

    name: str
    most_descriptors: int = 1

    def read(self, file: Stamp, offsets: Sequence[int], buffers: Sequence[Any]) -> None:
        """Fill each buffer, a flat run of bytes, from its offset, then check the file's identity.

        No read is still running when this returns or raises.

        Raises:
            ChangedError: the file is gone, or is no longer the one that `file` describes.
            DamagedError: a read failed or passed the end of the file.
        """

    def read_many(
        self, files: Sequence[Stamp], edges: list[int], reads: Sequence[Array], memory: Array
    ) -> bool:
        """Read from several files at once, or say False: `read` then tells what is wrong.

        `reads` are offsets, sizes and places in `memory`; those of a file lie between its `edges`.
        """
        return False

    def read_later(self, file: Stamp, offsets: Array, sizes: Array) -> None:
        """These will be read, a few at a time. A distant source can start on them all."""
        return

    def descriptors(self, files: Sequence[Stamp]) -> AbstractContextManager[Array | None]:
        """Keeps local files open, and gives a line for each as `kernel.read` takes them.

        None if there are more than `most_descriptors`, or if anything is amiss: `read` tells what.
        """
        return nullcontext()

    def close(self) -> None:
        """Close every file. A later read opens it again."""


class _Descriptors(list[int]):
    """Those of one file: none yet, one, or more if threads opened it at once.

    They close when the last reference goes, so a read never meets one that was reused.
    """

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        for descriptor in self:
            close(descriptor)


class PosixReader(Reader):
    """Reads local files with `preadv`, and lends their descriptors to the compiled loops."""

    name = "posix"

    def __init__(self, max_open: int) -> None:
        """It keeps the `max_open` most recently used files open, and any that are being read."""
        self._descriptors_of = functools.lru_cache(max_open)(lambda _: _Descriptors())
        self.most_descriptors = 1 + max_open // 64

    def read(self, file: Stamp, offsets: Sequence[int], buffers: Sequence[Any]) -> None:
        held = self._descriptors_of(file)
        try:
            if not held:
                held.append(open_stamped(file))
            for offset, buffer in zip(offsets, buffers, strict=True):
                _fill(held[0], offset, memoryview(buffer))
            check_read(file, held[0])
        except ChangedError:
            raise
        except (OSError, EOFError, OverflowError) as error:
            if not is_current(file):
                raise changed(file) from None
            raise DamagedError(
                f"cannot read {os.fsdecode(file.path)}: {error}. "
                "Check the storage, or restore the file from a copy"
            ) from None
        finally:
            del held  # Or an error's traceback would keep the file open.

    @contextmanager
    def descriptors(self, files: Sequence[Stamp]) -> Iterator[Array | None]:
        if len(files) > self.most_descriptors:
            yield None
            return
        held, lines = [*map(self._descriptors_of, files)], None
        new = [pair for pair in zip(files, held, strict=True) if not pair[1]]
        with suppress(OverflowError):
            if not new or _open_all(*zip(*new, strict=True)):
                lines = _lines(files, [each[0] for each in held])
        try:
            yield lines
        finally:
            del held, new

    def close(self) -> None:
        self._descriptors_of.cache_clear()


def _open_all(files: Sequence[Stamp], holders: Sequence[_Descriptors]) -> bool:
    """In two calls, where `open_stamped` would wait for the GIL thrice for each."""
    lines, opened = _lines(files, [0] * len(files)), np.empty(len(files), np.int64)
    kernel.loops.open(b"".join(file.path + b"\0" for file in files), opened)
    lines[:, 0] = opened
    # With no reads to do, this only checks that they are the right files.
    if not kernel.loops.read(lines, _NOTHING, _NOTHING, _NOTHING, _NOTHING):
        for descriptor in opened[opened >= 0].tolist():
            os.close(descriptor)
        return False
    for held, descriptor in zip(holders, opened.tolist(), strict=True):
        held.append(descriptor)
    return True


def _lines(files: Sequence[Stamp], descriptors: Sequence[int]) -> Array:
    pairs = zip(descriptors, files, strict=True)
    return np.array([(fd, file.size, file.status_mark, 0) for fd, file in pairs], np.int64)


def _fill(descriptor: int, offset: int, view: memoryview) -> None:
    done = 0
    while done < view.nbytes:
        if not (count := os.preadv(descriptor, [view.cast("B")[done:]], offset + done)):
            raise EOFError(f"it ends before byte {offset + view.nbytes}")
        done += count
