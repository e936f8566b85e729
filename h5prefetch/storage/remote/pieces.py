"""What is to be read of an object, and where it goes."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from h5prefetch.errors import DamagedError
from h5prefetch.model.arrays import Array
from h5prefetch.storage.remote.extents import REQUEST_BYTES, Run
from h5prefetch.storage.remote.objects import RemoteObject, Version
from h5prefetch.storage.remote.segments import BLOCK_BYTES

NEAR_BYTES = 32 << 10
"""A gap of this size costs less to fetch than another request does."""
_GROUP_BYTES = 2 * REQUEST_BYTES

Ranges = Callable[[], tuple[Array, Array]]
"""Gives offsets and sizes. It may block."""


@dataclass(eq=False)
class OpenObject:
    """One version of an object, as one client reaches it."""

    name: str
    key: bytes
    object: RemoteObject
    version: Version
    wanted: list[Ranges] = field(default_factory=list)
    """Where the datasets that the client reads are stored."""
    misses: int = 0
    _stretches: tuple[Array, Array] | None = None

    def blocks(self, start: int, stop: int) -> Run:
        stop = -(-stop // BLOCK_BYTES) * BLOCK_BYTES
        return start // BLOCK_BYTES * BLOCK_BYTES, min(stop, self.version.size)

    def widened(self, run: Run, span: int) -> Run:
        """Out to multiples of `span`, but only over what is wanted."""
        starts, stops = self._stretches = self._stretches or stretches(self.wanted)
        at = starts.searchsorted(run[0], "right") - 1
        first = max(run[0] // span * span, int(starts[at]))
        last = min(-(-run[1] // span) * span, int(stops[at]))
        return self.blocks(min(first, run[0]), max(last, run[1]))


Piece = tuple[OpenObject, int, memoryview]
"""A place in an object, and the memory to fill from there."""


@dataclass(slots=True)
class Group:
    """Pieces that lie so close together that they share their requests."""

    file: OpenObject
    start: int
    stop: int
    pieces: list[tuple[int, memoryview]]

    @property
    def cost(self) -> int:
        return self.stop - self.start + NEAR_BYTES

    def fill(self, start: int, data: memoryview) -> None:
        """Copy what the pieces have of these bytes."""
        stop = start + len(data)
        for offset, target in self.pieces:
            first, last = max(start, offset), min(stop, offset + len(target))
            if first < last:
                target[first - offset : last - offset] = data[first - start : last - start]


def groups(pieces: Iterable[Piece]) -> Iterator[Group]:
    group = None
    for file, start, target in _split(pieces):
        stop = start + len(target)
        near = group and group.file is file and group.start <= start <= group.stop + NEAR_BYTES
        if group and near and stop - group.start <= _GROUP_BYTES:
            group.stop = max(group.stop, stop)
            group.pieces.append((start, target))
            continue
        if group:
            yield group
        group = Group(file, start, stop, [(start, target)])
    if group:
        yield group


def _split(pieces: Iterable[Piece]) -> Iterator[Piece]:
    for file, start, target in pieces:
        if start < 0 or start + len(target) > file.version.size:
            raise DamagedError(
                f"cannot read {file.name}: it ends before byte {start + len(target)}. "
                "Restore the file from a copy"
            )
        for at in range(0, len(target), _GROUP_BYTES):
            yield file, start + at, target[at : at + _GROUP_BYTES]


def stretches(wanted: list[Ranges]) -> tuple[Array, Array]:
    """The starts and stops of the runs of blocks that hold these. The first starts at 0."""
    pairs = zip(*(ranges() for ranges in wanted), ([0], [0]), strict=True)
    offsets, sizes = (np.concatenate(each, dtype="i8", casting="unsafe").clip(0) for each in pairs)
    order = offsets.argsort()
    starts = offsets[order] // BLOCK_BYTES * BLOCK_BYTES
    stops = np.maximum.accumulate(-(-(offsets + sizes)[order] // BLOCK_BYTES) * BLOCK_BYTES)
    breaks = starts[1:] > stops[:-1] + NEAR_BYTES
    return starts[np.append(True, breaks)], stops[np.append(breaks, True)]
