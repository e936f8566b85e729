"""The interface to every source of bytes."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

from h5prefetch.model.arrays import Array
from h5prefetch.model.layout import Stamp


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
        self,
        files: Sequence[Stamp],
        edges: list[int],
        reads: Array | Sequence[Array],
        memory: Array,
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
