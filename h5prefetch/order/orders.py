"""One rank's order for one epoch, with random access so that resuming reads nothing."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from h5prefetch.model.arrays import Array, offsets, run_edges
from h5prefetch.order.permutation import Permutation, hashes, key_of

Earlier = Sequence[tuple[int, int]]
"""For each earlier stretch of an epoch: its world size, and the samples that each rank took."""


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


class Strided:
    """Rank `r` takes `order[r::world_size]` of what earlier stretches have left."""

    def __init__(self, total: int, key: int | None, shard: Shard, earlier: Earlier = ()) -> None:
        self._permutation = None if key is None else Permutation(total, key)
        self._skipped = min(total, sum(world * taken for world, taken in earlier))
        left = self._left = total - self._skipped
        world = shard.world_size
        self._shard = shard
        self.length = shard.evened(
            len(range(shard.rank, left, world)), left // world, -(-left // world)
        )

    def take(self, start: int, stop: int) -> Array:
        rank, world = self._shard.rank, self._shard.world_size
        positions = np.arange(rank + start * world, rank + stop * world, world)
        if len(positions) and positions[-1] >= self._left:
            positions %= self._left
        if self._skipped:
            positions += self._skipped
        return positions if self._permutation is None else self._permutation(positions)


@dataclass(frozen=True)
class Blocks:
    """Stretches of samples that share chunks."""

    edges: Array
    buffer: int
    """How many samples are mixed at a time."""
    members: Array | None = None
    """The samples in stored order, where their numbers are not."""


class Mixed:
    """Blocks in a given order, cut into buffers that are each shuffled in full."""

    def __init__(self, blocks: Blocks, chosen: Array, key: int) -> None:
        self._blocks, self._key = blocks, key
        self._starts = blocks.edges[chosen]
        self._firsts = offsets(blocks.edges[chosen + 1] - self._starts)
        self.length = int(self._firsts[-1])
        # Buffers of equal size, since a short last one would mix poorly.
        size = -(-self.length // max(1, -(-self.length // blocks.buffer)))
        self._buffers = run_edges(self._firsts[:-1] // max(1, size))
        self._buffer_firsts = self._firsts[self._buffers]
        self._current: tuple[int, Permutation] | None = None

    def take(self, start: int, stop: int) -> Array:
        pieces = [np.empty(0, np.int64)]
        while start < stop:
            number = int(self._buffer_firsts.searchsorted(start, "right")) - 1
            first, end = self._buffer_firsts[number : number + 2].tolist()
            if self._current is None or self._current[0] != number:
                self._current = number, Permutation(end - first, key_of(self._key, number))
            positions = self._current[1](np.arange(start - first, min(stop, end) - first)) + first
            inside = slice(*self._buffers[number : number + 2])
            block = self._firsts[inside].searchsorted(positions, "right") - 1
            pieces.append(positions + (self._starts[inside] - self._firsts[inside])[block])
            start = min(stop, end)
        samples = np.concatenate(pieces)
        return samples if self._blocks.members is None else self._blocks.members[samples]


class Joined:
    """Stretches of other orders, end to end."""

    def __init__(self, pieces: Sequence[tuple[Order, int, int]]) -> None:
        self._pieces = pieces
        self.length = sum(stop - start for _, start, stop in pieces)

    def take(self, start: int, stop: int) -> Array:
        taken = [np.empty(0, np.int64)]
        for order, first, end in self._pieces:
            low, high = max(first, first + start), min(end, first + stop)
            if low < high:
                taken.append(order.take(low, high))
            start, stop = start - (end - first), stop - (end - first)
        return np.concatenate(taken)


def by_blocks(blocks: Blocks, key: int, shard: Shard, earlier: Earlier = ()) -> Order:
    """Each rank mixes whole blocks of its own. After a change of world size, equal stretches."""
    worlds = [*(world for world, _ in earlier), shard.world_size]
    shares: list[Order] = [*_deal(blocks, key, worlds[0])]
    for (_, taken), world in zip(earlier, worlds[1:], strict=True):
        left = Joined([(share, min(taken, share.length), share.length) for share in shares])
        cuts = [left.length * rank // world for rank in range(world + 1)]
        shares = [Joined([(left, cuts[rank], cuts[rank + 1])]) for rank in range(world)]

    own, lengths = shares[shard.rank], [share.length for share in shares]
    length = shard.evened(own.length, min(lengths), max(lengths))
    if length and not own.length:
        own = max(shares, key=lambda share: share.length)
    repeats, rest = divmod(length, max(1, own.length))
    return Joined([*[(own, 0, own.length)] * repeats, (own, 0, rest)])


def _deal(blocks: Blocks, key: int, world: int) -> list[Mixed]:
    """Deal by size, to and fro, so that the shares are close and the same length every epoch."""
    sizes = np.diff(blocks.edges)
    dealt = np.lexsort((hashes(key_of(key, 0), len(sizes)), -sizes))
    turn = np.arange(len(sizes)) % (2 * world)
    owner = np.empty_like(turn)
    owner[dealt] = np.minimum(turn, 2 * world - 1 - turn)
    order = np.lexsort((hashes(key_of(key, 1), len(sizes)), owner))
    cuts = owner[order].searchsorted(np.arange(world + 1))
    return [
        Mixed(blocks, order[cuts[rank] : cuts[rank + 1]], key_of(key, 2, rank))
        for rank in range(world)
    ]
