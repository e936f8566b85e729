"""Where each chunk of a dataset is stored."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from h5prefetch.errors import DamagedError

_OVERHEAD_BYTES = 1024  # An index's arrays and its key, however few its chunks.

Entry = tuple[int, int, int, int]
"""A stored chunk: its offset, size and filter mask, and its position in the query."""


class ChunkIndex:
    """Arrays with an entry for each stored chunk, in the order of their numbers."""

    __slots__ = ("_masks", "_numbers", "_offsets", "_sizes", "nbytes")

    def __init__(self, frames: list[bytes], chunks: int) -> None:
        """Takes over `frames`, the answer to an `Index` request, freeing them as it goes."""
        counts = [len(frame) // 8 for frame in frames[::4]]
        numbers, *columns = (_column(frames, i, counts) for i in range(4))
        if not _ascends(numbers):
            order = np.argsort(numbers)
            numbers = numbers[order]
            columns = [column[order] for column in columns]
            if not _ascends(numbers):
                raise DamagedError("the index lists a chunk twice")
        self._offsets, self._sizes, self._masks = columns
        self._numbers = None if len(numbers) == chunks else numbers.view(np.int64)
        self.nbytes = _OVERHEAD_BYTES + sum(column.nbytes for column in columns)
        self.nbytes += 0 if self._numbers is None else numbers.nbytes

    @property
    def ranges(self) -> tuple[NDArray[Any], NDArray[Any]]:
        """The offsets and sizes of all stored chunks."""
        return self._offsets, self._sizes

    def entries(self, numbers: NDArray[np.int64]) -> NDArray[np.int64]:
        """Their offsets, sizes and filter masks. All are 0 for a chunk that was never written."""
        found = np.zeros((3, len(numbers)), np.int64)
        if len(self._sizes):
            rows = numbers if self._numbers is None else self._numbers.searchsorted(numbers)
            for line, column in zip(found, (self._offsets, self._sizes, self._masks), strict=True):
                line[:] = column.take(rows, mode="clip")
            if self._numbers is not None:
                found *= self._numbers.take(rows, mode="clip") == numbers
        return found

    def find(self, numbers: NDArray[np.int64]) -> tuple[list[Entry], list[int]]:
        """The stored chunks in file order, and the positions of those never written."""
        positions: Iterable[int]
        if self._numbers is None:
            rows, positions, unwritten = numbers, range(len(numbers)), []
        elif not len(self._numbers):
            return [], list(range(len(numbers)))
        else:
            rows = self._numbers.searchsorted(numbers)
            stored = self._numbers.take(rows, mode="clip") == numbers
            rows = rows[stored]
            positions, unwritten = stored.nonzero()[0].tolist(), (~stored).nonzero()[0].tolist()
        offsets, sizes, masks = self._offsets[rows], self._sizes[rows], self._masks[rows]
        entries = zip(offsets.tolist(), sizes.tolist(), masks.tolist(), positions, strict=True)
        return sorted(entries), unwritten


def _column(frames: list[bytes], column: int, counts: list[int]) -> NDArray[Any]:
    pieces = [
        np.frombuffer(frame, f"u{len(frame) // count}")
        for frame, count in zip(frames[column::4], counts, strict=True)
    ]
    frames[column::4] = [b""] * len(counts)
    return np.concatenate(pieces) if pieces else np.empty(0, np.uint64)


def _ascends(numbers: NDArray[Any]) -> bool:
    return bool((numbers[1:] > numbers[:-1]).all())
