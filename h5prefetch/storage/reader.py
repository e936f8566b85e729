"""The interface that the `preadv` and kvikio readers share."""

from collections.abc import Sequence
from typing import Any, Protocol

from h5prefetch.model.layout import Stamp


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

    def close(self) -> None:
        """Close every file. A later read opens it again."""
