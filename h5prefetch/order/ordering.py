"""Which samples come in which epoch, as a loader's arguments say. It holds no position."""

import contextlib
from collections.abc import Hashable, Iterable, Iterator, Sized
from dataclasses import dataclass, field
from typing import Any, Generic

import numpy as np

from h5prefetch.client import ranks
from h5prefetch.errors import ArgumentTypeError, UsageError
from h5prefetch.model.arrays import Array
from h5prefetch.order import seeds
from h5prefetch.order.blocks import Blocks, by_blocks, find_blocks
from h5prefetch.order.orders import Data, Earlier, Order, Shard, Strided
from h5prefetch.order.permutation import key_of
from h5prefetch.order.state import Identity, Kind, State, digest_blocks

SAME_BATCHES = (
    "give the Loader shard=True, so that each takes its share, or shard=(0, 1) if every rank is "
    "meant to get everything"
)


@dataclass
class Ordering(Generic[Data]):
    data: Data
    indices: Array | None
    """Those of a subset."""
    kind: Kind
    sampler: Iterable[Any] | None
    batch_size: int
    drop_last: bool
    seed: int
    buffer_bytes: int
    shard: tuple[int, int] | bool
    even: bool
    is_seed_given: bool
    strict_resume: bool
    output: str | None
    """The framework that the samples' seeds have to fit."""
    random_seed: seeds.RandomSeed | None = None
    """For `seed=None`, until a loaded state brings a seed."""
    may_repeat: bool = False
    """Whether the seed is the default and still open: no epoch named, and no loop begun."""
    _turn: int = 0
    _ranks: tuple[int, int] | None = None
    _blocks: dict[int, Blocks] = field(default_factory=dict)
    _lengths: dict[tuple[int, int], int] = field(default_factory=dict)
    _identity: Identity | None = None
    _blocks_digest: str = ""

    def rebind(self, data: Data) -> None:
        self.data, self._identity = data, None
        self._blocks, self._lengths, self._blocks_digest = {}, {}, ""

    @property
    def samples(self) -> int:
        return self.data.count if self.indices is None else len(self.indices)

    @property
    def one_shot(self) -> bool:
        """Whether the sampler is an iterator, which the next loop continues."""
        return isinstance(self.sampler, Iterator)

    @property
    def is_shuffled(self) -> bool:
        return self.kind in ("shuffle", "chunks")

    def ranks(self) -> tuple[int, int]:
        """With no `shard`, the rank only gives each its own boxes and `Seed()` values."""
        if self._ranks is not None:
            return self._ranks
        if isinstance(self.shard, tuple):
            return self.shard
        is_random = self.sampler is not None or (self.data.has_boxes and not self.is_shuffled)
        return (self._launched() if self.shard or is_random else None) or (0, 1)

    def share(self) -> Shard:
        rank, world_size = self.ranks() if self.shard else (0, 1)
        return Shard(rank, world_size, self.even, self.drop_last)

    def pick_seed(self) -> None:
        kind = "seed", self.identity(), self.kind, self.shard
        self.random_seed = seeds.RandomSeed(ranks.take_turn(kind))

    def settle_seed(self) -> None:
        """For a loop, or for a state from before one."""
        if self.random_seed is not None:
            self.seed = self.random_seed.seed(is_shared=self.is_shuffled and self.ranks()[1] > 1)
        elif self.ranks()[1] == 1:  # Other ranks would not know of a state that this one saves.
            self._settle_default()

    def settle(self) -> None:
        """A loop begins. Keep the first rank found: a look before ranks start settles nothing."""
        self.settle_seed()
        self._settle_default()
        if self._ranks is None and not isinstance(self.shard, tuple) and self._launched():
            if self.is_shuffled:
                self._check_other_ranks()
            self._ranks = self.ranks()

    def check_first_whole_epoch(self, epoch: int) -> None:
        """A look at a batch on one rank alone puts it an epoch ahead of the others for good."""
        rank, world_size = self.ranks()
        if self.shard is not True or world_size == 1 or self.kind == "sequential":
            return
        kind = "epoch", self.identity(), self.kind
        if other := ranks.other_than((kind, ranks.take_turn(kind)), epoch):
            raise UsageError(
                f"rank {rank} ran epoch {epoch} where another ran epoch {other}, so their shares "
                "overlap: one has begun more loops than the other; call set_epoch() before each"
            )

    def batches(self) -> int:
        """In a whole epoch."""
        if self.sampler is None:
            samples = self.length()
        elif not isinstance(self.sampler, Sized):
            raise ArgumentTypeError("this loader has no len(), because its sampler has none")
        else:
            samples = self.share().count(len(self.sampler))
        if self.kind == "batch_sampler":
            return samples
        return samples // self.batch_size if self.drop_last else -(-samples // self.batch_size)

    def length(self) -> int:
        """This rank's samples in an order of ours, which are as many in every epoch."""
        shard = self.ranks()
        if shard not in self._lengths:
            self._lengths[shard] = self.order(0, ()).length
        return self._lengths[shard]

    def window_options(self) -> dict[str, Any]:
        """What the daemon can use of the order, for `protocol.Open`."""
        rank, world_size = self.ranks()
        options: dict[str, Any] = {"rank": rank, "world_size": world_size}
        if self.sampler is None:
            return options | {"epoch_samples": self.length(), "span": self._span()}
        if self.kind == "sampler" and isinstance(self.sampler, Sized):
            with contextlib.suppress(TypeError, NotImplementedError, OverflowError):
                options["epoch_samples"] = min(self.share().count(len(self.sampler)), 1 << 62)
        return options

    def order(self, number: int, earlier: Earlier) -> Order:
        """This rank's, where there is no sampler."""
        shard, key = self.share(), key_of(self.seed, number)
        if self.kind != "chunks":
            return Strided(self.samples, key if self.kind == "shuffle" else None, shard, earlier)
        first_world = earlier[0][0] if earlier else shard.world_size
        return by_blocks(self._find_blocks(first_world), key, shard, earlier)

    def identity(self) -> Identity:
        if self._identity is None:
            self._identity = Identity.of(self.data, self.indices)
        return self._identity

    def blocks_digest(self) -> str:
        if self.kind == "chunks" and not self._blocks_digest:
            self._blocks_digest = digest_blocks(self._find_blocks(1))
        return self._blocks_digest

    def difference(self, state: State) -> str | None:
        """What a state was saved from, if its place means nothing in this order."""
        if difference := self.identity().difference(state.data):
            return difference
        if state.order != self.kind:
            return f"a loader ordered by {state.order}, and this one is by {self.kind}"
        if self.kind == "chunks":
            blocks = find_blocks(self.data, self.indices, state.shuffle_buffer, 1)
            if state.blocks != digest_blocks(blocks):
                return "files chunked in another way, or samples of another size"
        return None

    def adopt(self, state: State) -> None:
        """Become the order that a state was saved in."""
        if self.may_repeat and self.is_shuffled and self.ranks()[1] == 1:
            seeds.note_resumed(self._shuffled(), state.seed)
        self.seed, self.buffer_bytes = state.seed, state.shuffle_buffer
        self.random_seed, self.may_repeat = None, False
        self._blocks, self._lengths, self._blocks_digest = {}, {}, ""

    def _span(self) -> int | None:
        if self.kind == "chunks":
            return self._find_blocks(self.ranks()[1]).buffer
        if self.kind == "sequential" and not self.data.has_boxes:
            return 0 if self.indices is None or (np.diff(self.indices) >= 0).all() else None
        return None

    def _settle_default(self) -> None:
        if self.may_repeat and self.is_shuffled:
            self.seed = seeds.next_default(self._shuffled(), self.ranks()[1])
        self.may_repeat = False

    def _shuffled(self) -> Hashable:
        return hash(self.data.files), self.identity(), self.kind, self.ranks()

    def _check_other_ranks(self) -> None:
        """Shares need one seed. Ranks that each take everything need a seed each."""
        rank, world_size = self._launched() or (0, 1)
        if world_size == 1:
            return
        kind = "shuffle", self.identity(), self.kind, self.shard
        self._turn = self._turn or ranks.take_turn(kind)
        if self.shard:
            if seed := ranks.other_than((kind, self._turn), self.seed):
                raise UsageError(
                    f"rank {rank} shuffles with seed {self.seed} and another with {seed}, so their "
                    "shares would overlap; give every rank the same seed, and the same state"
                )
        elif not self.is_seed_given or ranks.other_than((kind, self._turn, self.seed), rank):
            raise UsageError(
                f"this is one of {world_size} ranks, and all would get the same batches; "
                + SAME_BATCHES
            )

    def _launched(self) -> tuple[int, int] | None:
        try:
            return ranks.detect()
        except UsageError:
            if self.shard:
                raise
            return None  # A variable such as RANK may mean something else to this program.

    def _find_blocks(self, world: int) -> Blocks:
        if world not in self._blocks:
            self._blocks[world] = find_blocks(self.data, self.indices, self.buffer_bytes, world)
        return self._blocks[world]
