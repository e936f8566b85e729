"""The interface to every source of bytes."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

from h5prefetch.model.arrays import Array
from h5prefetch.model.layout import Stamp

HeldFile = Callable[[Array, Array, Array, Array], bool]
"""`read_many` for one file. It takes offsets, sizes, places and the memory."""


class Reader(Protocol):
    """Positional reads of data files. Safe to call from many threads."""

    name: str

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
        """Do many reads at less cost than `read`, or say False: `read` then tells what is wrong.

        `reads` are offsets, sizes and places in `memory`; those of a file lie between its `edges`.
        """
        return False

    def hold(self, file: Stamp) -> AbstractContextManager[HeldFile | None]:
        """Keep a file open for reads that cost next to nothing under the GIL, if there are such."""
        return nullcontext()

    def close(self) -> None:
        """Close every file. A later read opens it again."""
