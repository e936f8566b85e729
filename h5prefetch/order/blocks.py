"""`shuffle="chunks"`. Its blocks follow from the files, never from a daemon's memory."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from h5prefetch.model.arrays import Array, distinct, offsets, run_edges
from h5prefetch.order.orders import Earlier, Order, Orderable, Shard
from h5prefetch.order.permutation import Permutation, hashes, key_of

_CONTIGUOUS_BYTES = 256 << 10
_PLAN_BYTES = 8
"""What a sample takes of the buffer beside its values."""
_FEWEST_BLOCKS = 1 << 12
"""Of data with no chunks, so that ranks' shares come out nearly equal."""


@dataclass(frozen=True)
class Blocks:
    """Stretches of samples that share chunks."""

    edges: Array
    buffer: int
    """How many samples are mixed at a time."""
    members: Array | None = None
    """The samples in stored order, where their numbers are not."""


def find_blocks(data: Orderable, indices: Array | None, buffer_bytes: int, world: int) -> Blocks:
    """`indices` are those of a subset."""
    sample_bytes = int(data.sample_bytes) + _PLAN_BYTES
    buffer = max(1, buffer_bytes // sample_bytes)
    count = data.count
    unchunked = max(
        1, min(_CONTIGUOUS_BYTES // sample_bytes, buffer // 64, count // _FEWEST_BLOCKS)
    )
    starts = data.block_starts(buffer, unchunked)

    members = None
    if indices is not None:
        members = indices.argsort(kind="stable")
        starts, count = indices[members].searchsorted(starts), len(indices)
    edges = distinct(starts, [0, count])
    if 1 < len(edges) <= world:
        edges = distinct(np.arange(world + 1) * count // world)  # So that every rank has some.
    return Blocks(edges, buffer, members)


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


class JoinedOrder:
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
        left = JoinedOrder([(share, min(taken, share.length), share.length) for share in shares])
        cuts = [left.length * rank // world for rank in range(world + 1)]
        shares = [JoinedOrder([(left, cuts[rank], cuts[rank + 1])]) for rank in range(world)]

    own, lengths = shares[shard.rank], [share.length for share in shares]
    length = shard.evened(own.length, min(lengths), max(lengths))
    if length and not own.length:
        own = max(shares, key=lambda share: share.length)
    repeats, rest = divmod(length, max(1, own.length))
    return JoinedOrder([*[(own, 0, own.length)] * repeats, (own, 0, rest)])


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
