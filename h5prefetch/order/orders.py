"""One rank's order for one epoch, with random access so that resuming reads nothing."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

import numpy as np

from h5prefetch.model.arrays import Array
from h5prefetch.order.permutation import Permutation

Earlier = Sequence[tuple[int, int]]
"""For each earlier stretch of an epoch: its world size, and the samples that each rank took."""


class Orderable(Protocol):
    """All that an order knows of a dataset: its samples, numbered from 0."""

    @property
    def count(self) -> int: ...

    @property
    def has_boxes(self) -> bool:
        """Whether a sample's number does not say where it is stored."""

    @property
    def sample_bytes(self) -> float: ...

    @property
    def files(self) -> Hashable: ...

    def numbering(self) -> tuple[list[bytes], list[bytes]]:
        """What of the fields, and what of the files, decides which sample has which number."""

    def block_starts(self, buffer: int, unchunked: int) -> Array:
        """The first sample of each stretch that shares chunks, for a buffer of so many samples.

        Data with no chunks is cut every `unchunked` samples.
        """


Data = TypeVar("Data", bound=Orderable)


class Order(Protocol):
    @property
    def length(self) -> int: ...

    def take(self, start: int, stop: int) -> Array: ...


@dataclass(frozen=True)
class Shard:
    rank: int = 0
    world_size: int = 1
    even: bool = True
    trim: bool = False

    def evened(self, own: int, fewest: int, most: int) -> int:
        """How many samples this rank takes, given its own share and the others'."""
        return own if not self.even else fewest if self.trim else most

    def count(self, total: int) -> int:
        """How many it takes of so many, where the ranks take turns."""
        world = self.world_size
        return self.evened(len(range(self.rank, total, world)), total // world, -(-total // world))


class Strided:
    """Rank `r` takes `order[r::world_size]` of what earlier stretches have left."""

    def __init__(self, total: int, key: int | None, shard: Shard, earlier: Earlier = ()) -> None:
        self._permutation = None if key is None else Permutation(total, key)
        self._skipped = min(total, sum(world * taken for world, taken in earlier))
        self._left, self._shard = total - self._skipped, shard
        self.length = shard.count(self._left)

    def take(self, start: int, stop: int) -> Array:
        rank, world = self._shard.rank, self._shard.world_size
        positions = np.arange(rank + start * world, rank + stop * world, world)
        if len(positions) and positions[-1] >= self._left:
            positions %= self._left
        if self._skipped:
            positions += self._skipped
        return positions if self._permutation is None else self._permutation(positions)
