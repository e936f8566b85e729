"""Reads a file of the disk cache straight into GPU memory, through kvikio."""

from collections.abc import Sequence
from typing import Any

from h5prefetch.storage import kvikio_library
from h5prefetch.storage.cache_file import CacheFile
from h5prefetch.storage.kvikio_reader import read_all


class DeviceCacheReader:
    """For one thread, which is not the main one."""

    def __init__(self) -> None:
        self._handles: dict[CacheFile, Any] = {}

    def read(self, file: CacheFile, offsets: Sequence[int], buffers: Sequence[Any]) -> None:
        """Raises OSError for any fault, after which the file serves GPUs by way of the host."""
        try:
            if file not in self._handles:
                kvikio = kvikio_library.load(1)
                handle = kvikio_library.reopen(kvikio, file.descriptor, "r", device=True)
                self._handles[file] = handle
            read_all(self._handles[file], list(zip(offsets, buffers, strict=True)))
            file.check_label()
        except (OSError, OverflowError, RuntimeError) as error:
            file.serves_devices = False
            raise OSError(f"cannot read the disk cache into GPU memory: {error}") from error

    def close(self) -> None:
        while self._handles:
            self._handles.popitem()[1].close()
