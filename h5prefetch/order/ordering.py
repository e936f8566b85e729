"""Which samples come in which epoch, as a loader's arguments say. It holds no position."""

import contextlib
from collections.abc import Iterable, Iterator, Sized
from dataclasses import dataclass, field
from typing import Any, Generic

import numpy as np

from h5prefetch.client import ranks
from h5prefetch.errors import ArgumentTypeError, UsageError
from h5prefetch.model.arrays import Array
from h5prefetch.model.warning import warn
from h5prefetch.order import seeds
from h5prefetch.order.blocks import find_blocks
from h5prefetch.order.orders import Blocks, Earlier, Order, Shard, Strided, by_blocks
from h5prefetch.order.permutation import key_of
from h5prefetch.order.samples import Data
from h5prefetch.order.state import Identity, Kind, State, digest_blocks, refusal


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
    random_seed: seeds.RandomSeed | None = None
    """For `seed=None`, until a loaded state brings a seed."""
    may_repeat: bool = False
    """Whether the user has named neither seed nor epoch, and no loop has begun."""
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

    def ranks(self) -> tuple[int, int]:
        """Beside a sampler, the rank only seeds the boxes."""
        if self._ranks is not None:
            return self._ranks
        if isinstance(self.shard, tuple):
            return self.shard
        return (self._launched() if self.shard or self.sampler is not None else None) or (0, 1)

    def settle_ranks(self) -> None:
        """Keep the first rank found. A look at a batch before ranks start settles nothing."""
        if self._ranks is not None or isinstance(self.shard, tuple):
            return
        if (found := self._launched()) is None:
            return
        self._ranks = self.ranks()
        if found != self._ranks:
            warn(
                f"this is one of {found[1]} ranks, and all will get the same batches; give the "
                "Loader shard=True or a DistributedSampler, or shard=(0, 1) if that is meant"
            )

    def pick_seed(self) -> None:
        self.random_seed = seeds.RandomSeed.for_next((self.identity(), self.kind, self.shard))

    def settle_seed(self) -> None:
        if self.random_seed is not None:
            shuffled = self.kind in ("shuffle", "chunks")
            self.seed = self.random_seed.seed(is_shared=shuffled and self.ranks()[1] > 1)

    def notice_repeat(self) -> None:
        """A new loader for each epoch would train on one order for ever."""
        may_repeat, self.may_repeat = self.may_repeat, False
        if may_repeat and self.kind in ("shuffle", "chunks"):
            files = hash(self.data.files)
            seeds.warn_of_repeat((files, self.identity(), self.kind, self.ranks()))

    def batches(self) -> int:
        """In a whole epoch."""
        if self.sampler is None:
            samples = self.length()
        elif not isinstance(self.sampler, Sized):
            raise ArgumentTypeError("this loader has no len(), because its sampler has none")
        elif self.kind == "batch_sampler":
            return len(self.sampler)
        else:
            samples = len(self.sampler)
        return samples // self.batch_size if self.drop_last else -(-samples // self.batch_size)

    def length(self) -> int:
        """This rank's samples in an order of ours, which are as many in every epoch."""
        shard = self.ranks()
        if shard not in self._lengths:
            self._lengths[shard] = self.order(0, ()).length
        return self._lengths[shard]

    def window_options(self) -> dict[str, Any]:
        """What the daemon can use of the order, for `protocol.Open`."""
        if self.sampler is not None:
            if self.kind == "sampler" and isinstance(self.sampler, Sized):
                with contextlib.suppress(TypeError, NotImplementedError, OverflowError):
                    return {"epoch_samples": min(len(self.sampler), 1 << 62)}
            return {}
        span = None
        if self.kind == "chunks":
            span = self._find_blocks(self.ranks()[1]).buffer
        elif self.kind == "sequential" and not self.data.has_boxes:
            ascending = self.indices is None or (np.diff(self.indices) >= 0).all()
            span = 0 if ascending else None
        return {"epoch_samples": self.length(), "span": span}

    def order(self, epoch: int, earlier: Earlier) -> Order:
        """This rank's, where there is no sampler."""
        shard = Shard(*self.ranks(), self.even, self.drop_last)
        key = key_of(self.seed, epoch)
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

    def adopt(self, state: State) -> None:
        """Become the order that a state was saved in. Nothing has changed if this refuses."""
        self.identity().check(state.data)
        if state.order != self.kind:
            raise refusal(f"a loader ordered by {state.order}, and this one is by {self.kind}")
        if self.kind == "chunks":
            blocks = find_blocks(self.data, self.indices, state.shuffle_buffer, 1)
            if state.blocks != digest_blocks(blocks):
                raise refusal("files chunked in another way, or samples of another size")
        self.seed, self.buffer_bytes = state.seed, state.shuffle_buffer
        self.random_seed, self.may_repeat = None, False
        self._blocks, self._lengths, self._blocks_digest = {}, {}, state.blocks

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
