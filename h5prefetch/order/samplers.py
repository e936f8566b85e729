"""Starts a user's sampler for one epoch: at its beginning, or where a saved state left it.

A sampler cannot seek, so resuming draws the delivered indices again and throws them away. For
that, torch's generators are put back to where they were when the epoch began. Ranks that share a
sampler's indices start from the same generators in the same way.
"""

import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from itertools import cycle, islice
from typing import Any

import msgspec
import numpy as np

from h5prefetch.client import ranks
from h5prefetch.errors import UsageError
from h5prefetch.model.arrays import Array
from h5prefetch.order.batching import (
    Batcher,
    Batches,
    FromBatchSampler,
    FromSampler,
    batch_indices,
)
from h5prefetch.order.ordering import SAME_BATCHES, Ordering
from h5prefetch.order.orders import Earlier, Shard
from h5prefetch.order.permutation import key_of
from h5prefetch.order.state import Position
from h5prefetch.user.progress import ProgressBar

GLOBAL, OWN = "torch", "sampler"
"""The names of the generators in a state."""
_GO_ON = "or give the Loader strict_resume=False to go on all the same"


class Sampled(Batcher):
    """The rest of an epoch. It moves `position` to this run's rank."""

    def __init__(self, ordering: Ordering[Any], position: Position) -> None:
        self._ordering, self._position = ordering, position
        self._shares: Dealer | None = None
        self._key: object = None
        sampler, is_resumed = ordering.sampler, position.batches > 0
        before = generator_states(sampler)
        wanted = self._saved_generators() if is_resumed else self._agreed_generators(before)
        start = {name: wanted.get(name, state) for name, state in before.items()}
        if start != before:
            set_generators(sampler, start)
        is_borrowed = GLOBAL in wanted if is_resumed else start.get(GLOBAL) != before.get(GLOBAL)
        try:
            self._batcher = self._start()
            checksum = self._skip()
            self._first: Batches | None = self._batcher.take(1)
            if GLOBAL in start and not _has_drawn(start[GLOBAL]):
                del start[GLOBAL]
                is_borrowed |= is_resumed
        finally:
            if is_borrowed and before:
                set_generators(sampler, {GLOBAL: before[GLOBAL]})
                if not is_resumed:
                    _draw_torch_seed()
        if is_resumed:
            self._check_repeat(checksum)
        elif self._first.error is None:
            self._check_other_ranks(start, self._first.indices)
        position.rank, position.checksum, position.generators = ordering.ranks()[0], checksum, start

    def take(self, batches: int) -> Batches:
        first, self._first = self._first, None
        return self._batcher.take(batches) if first is None else first

    def _start(self) -> FromSampler | FromBatchSampler:
        """With the global generator met in the order in which torch's `DataLoader` meets it."""
        ordering, shard = self._ordering, self._ordering.share()
        sampler: Any = ordering.sampler
        has_batches = ordering.kind == "batch_sampler"
        if has_batches:
            sampler = iter(sampler)
        _draw_torch_seed()
        if shard.world_size > 1 or self._position.earlier:
            if has_batches:
                sampler = map(batch_indices, sampler)
            elif hasattr(sampler, "__array__"):
                sampler = np.asarray(sampler).copy()
            self._shares = Dealer(iter(sampler), shard, ordering.batch_size)
            sampler = self._shares.own(self._position.earlier)
        if has_batches:
            return FromBatchSampler(sampler, ordering.samples)
        return FromSampler(sampler, ordering.samples, ordering.batch_size, ordering.drop_last)

    def _skip(self) -> int:
        """The checksum of what has been delivered."""
        position, subset, so_far = self._position, self._ordering.indices, 0
        samples = position.samples + sum(taken for _, taken in position.earlier)
        with ProgressBar("h5prefetch: resuming the sampler", note="only once") as bar:
            done = 0
            for skipped in self._batcher.skip(position.batches, samples):
                so_far = checksum(skipped if subset is None else subset[skipped], so_far)
                bar.update(done := done + len(skipped), samples)
        return so_far

    def _saved_generators(self) -> dict[str, bytes]:
        ordering, position = self._ordering, self._position
        if not is_from_another_rank(ordering, position):
            return position.generators
        if position.generators and ordering.strict_resume and not epoch_setter(ordering.sampler):
            raise UsageError(
                f"this state has rank {position.rank}'s sampler, so the rest of rank "
                f"{ordering.ranks()[0]}'s epoch would repeat and miss samples; load each rank's "
                f"own state, use one sampler with shard=True, {_GO_ON}"
            )
        return {}

    def _agreed_generators(self, own: dict[str, bytes]) -> dict[str, bytes]:
        """Rank 0's, where ranks share the sampler's indices."""
        ordering, epoch = self._ordering, self._position.epoch
        rank, world_size = ordering.ranks()
        if world_size == 1:
            return own
        kind = "sampler", ordering.identity(), bool(ordering.shard), epoch
        self._key = kind, ranks.take_turn((kind, rank))
        if not (ordering.shard and own):
            return own
        if text := ranks.agree(self._key, msgspec.json.encode(own).decode(), leads=rank == 0):
            return msgspec.json.decode(text, type=dict[str, bytes])
        torch = sys.modules["torch"]
        if torch.initial_seed() >> 32:  # Nobody has seeded it, so it differs on every rank.
            turn = ranks.take_turn((kind, hash(ordering.data.files), rank, world_size))
            seeded = torch.Generator().manual_seed(key_of(ordering.seed, epoch, turn))
            return own | {GLOBAL: _state(seeded)}
        return own

    def _check_repeat(self, checksum: int) -> None:
        ordering, position = self._ordering, self._position
        # Frameworks give rank 0's state to every rank.
        is_own = ordering.ranks()[0] == position.rank
        is_own |= ordering.ranks()[1] == 1 and self._shares is None
        if is_own and checksum != position.checksum and ordering.strict_resume:
            raise UsageError(
                f"the sampler has not repeated the {position.batches} batches that this state was "
                "saved after, so the rest of the epoch would repeat and miss samples; make its "
                f"order follow from a seed and set_epoch(), or from a torch generator, {_GO_ON}"
            )

    def _check_other_ranks(self, generators: dict[str, bytes], first: Array) -> None:
        """Shares need one order. Ranks that each take everything need an order each."""
        ordering = self._ordering
        rank, world_size = ordering.ranks()
        if ordering.shard is True and self._shares is not None:
            head = [np.asarray(each).tolist() for each in self._shares.head]
            if ranks.other_than(self._key, zlib.crc32(repr(head).encode())):
                raise UsageError(
                    f"rank {rank}'s sampler gives other indices than another rank's, so their "
                    "shares would overlap; seed it alike on every rank, or leave out shard if it "
                    "already gives each rank its own"
                )
        draws_alone = not ordering.shard and world_size > 1 and generators
        if draws_alone and ranks.other_than((self._key, generators, first.tolist()), rank):
            raise UsageError(
                f"rank {rank}'s sampler draws the same samples as another rank's; {SAME_BATCHES}"
            )


class Dealer:
    """Deals a sampler's items to the ranks, a round at a time."""

    def __init__(self, items: Iterator[Any], shard: Shard, batch_size: int) -> None:
        self._items, self._shard = items, shard
        self.head: list[Any] = []
        """The items of every rank's first batch. A short last round is padded with them."""
        self._head_length = batch_size * shard.world_size

    def own(self, earlier: Earlier) -> Iterator[Any]:
        shard = self._shard
        for world_size, taken in [*earlier, (shard.world_size, None)]:
            rank = shard.rank % world_size
            for items in islice(self._rounds(world_size), taken):
                yield from items[rank : rank + 1]

    def _rounds(self, world_size: int) -> Iterator[list[Any]]:
        shard = self._shard
        while items := list(islice(self._items, world_size)):
            if len(self.head) < self._head_length:
                self.head += items
            if len(items) < world_size and shard.even:
                if shard.trim:
                    return
                items += islice(cycle(self.head), world_size - len(items))
            yield items


def checksum(samples: Array, so_far: int) -> int:
    return zlib.crc32(samples.astype("<i8").data, so_far)


def is_from_another_rank(ordering: Ordering[Any], position: Position) -> bool:
    """Whether a state tells of a sampler that only another rank has."""
    rank, world_size = ordering.ranks()
    return not ordering.shard and world_size > 1 and rank != position.rank


def nested(sampler: Any) -> list[Any]:
    """A sampler, then the one inside it, as torch's `BatchSampler` has."""
    return [sampler, getattr(sampler, "sampler", None)]


def epoch_setter(sampler: Any) -> Callable[[int], None] | None:
    return next((each.set_epoch for each in nested(sampler) if hasattr(each, "set_epoch")), None)


def generator_states(sampler: Iterable[Any] | None) -> dict[str, bytes]:
    return {name: _state(generator) for name, generator in _generators(sampler).items()}


def set_generators(sampler: Iterable[Any] | None, states: dict[str, bytes]) -> None:
    for name, generator in _generators(sampler).items():
        if name in states:
            generator.set_state(_tensor(states[name]))


def _generators(sampler: Iterable[Any] | None) -> dict[str, Any]:
    if sampler is None or (torch := sys.modules.get("torch")) is None:
        return {}
    found = {GLOBAL: torch.default_generator}
    for each in nested(sampler):
        own = getattr(each, "generator", None)
        if isinstance(own, torch.Generator) and own is not torch.default_generator:
            found[OWN] = own
    return found


def _state(generator: Any) -> bytes:
    return bytes(generator.get_state().numpy())


def _tensor(state: bytes) -> Any:
    return sys.modules["torch"].from_numpy(np.frombuffer(state, np.uint8).copy())


def _has_drawn(start: bytes) -> bool:
    """Whether the global generator has given more than the one number since it was `start`."""
    torch = sys.modules["torch"]
    untouched = torch.Generator().set_state(_tensor(start))
    _draw_torch_seed(untouched)
    return _state(untouched) != _state(torch.default_generator)


def _draw_torch_seed(generator: Any = None) -> None:
    """torch's `DataLoader` takes one number from the global generator as each epoch starts."""
    if torch := sys.modules.get("torch"):
        torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator)
