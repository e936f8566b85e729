"""Reads with `preadv` wherever kvikio turns out not to work.

cuFile fails on file systems, drivers and memory that it does not support, in the same words as on
a bad disk. So only a second try with `preadv` can say that a file is damaged.
"""

import logging
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from h5prefetch.errors import DamagedError, DeviceError, Error
from h5prefetch.gpu.cuda import DEFAULT_STREAM
from h5prefetch.gpu.device_array import DeviceArray
from h5prefetch.model.layout import Stamp
from h5prefetch.storage.kvikio_reader import FileReads, KvikioReader
from h5prefetch.storage.reader import Reader
from h5prefetch.storage.stamps import device

_STAGING_BYTES = 4 << 20

_log = logging.getLogger("h5prefetch")
_given_up: dict[int | None, str] = {}
"""What this process has said of each file system that it no longer reads with kvikio."""


def notices() -> list[str]:
    return list(_given_up.values())


class WithStandby(Reader):
    """A `Reader` into host memory or `DeviceArray`s."""

    def __init__(self, kvikio: KvikioReader, posix: Reader) -> None:
        self.name = kvikio.name
        self._kvikio, self._posix = kvikio, posix

    def read(self, file: Stamp, offsets: Sequence[int], buffers: Sequence[Any]) -> None:
        for error in self.read_files([(file, offsets, buffers)]).values():
            raise error

    def read_files(self, reads: Sequence[FileReads]) -> dict[int, Error]:
        """As `read`, with many files' reads in flight together. Gives errors by position."""
        numbers = range(len(reads))
        tried = [n for n in numbers if not (_given_up and device(reads[n][0]) in _given_up)]
        failed = self._kvikio.read_files([reads[number] for number in tried])
        errors = {tried[position]: error for position, error in failed.items()}
        doubtful = [n for n, e in errors.items() if isinstance(e, DamagedError | DeviceError)]
        for number in set(numbers).difference(tried).union(doubtful):
            try:
                self._read_plainly(*reads[number])
                if number in errors:
                    _give_up(reads[number][0], errors.pop(number))
            except Error as error:
                errors[number] = error
        return errors

    def close(self) -> None:
        self._kvikio.close()
        self._posix.close()

    def _read_plainly(self, file: Stamp, offsets: Sequence[int], buffers: Sequence[Any]) -> None:
        if not any(isinstance(buffer, DeviceArray) for buffer in buffers):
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


def _give_up(file: Stamp, error: Exception) -> None:
    name = os.fsdecode(file.path).encode(errors="backslashreplace").decode()
    notice = (
        f"kvikio failed on {name} ({error.__cause__ or error}). The file is sound, and its file "
        "system is now read with preadv"
    )
    if _given_up.setdefault(device(file), notice) is notice:
        _log.warning("%s", notice)
