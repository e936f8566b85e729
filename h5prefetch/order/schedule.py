"""Which samples come in which epoch: the loader's ordering arguments, and its position."""

import contextlib
import warnings
import zlib
from collections.abc import Iterable, Iterator, Sized
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from h5prefetch.client import ranks
from h5prefetch.dataset.binding import Binding
from h5prefetch.errors import ArgumentTypeError, UsageError
from h5prefetch.model.arrays import Array
from h5prefetch.order import seeds
from h5prefetch.order.blocks import find_blocks
from h5prefetch.order.drawers import Drawer, FromBatchSampler, FromOrder, FromSampler
from h5prefetch.order.orders import Blocks, Earlier, Order, Shard, Strided, by_blocks
from h5prefetch.order.permutation import key_of
from h5prefetch.order.state import Identity, Kind, Position, State, digest_blocks, refusal


@dataclass
class Schedule:
    binding: Binding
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
    upcoming: Position = field(default_factory=Position)
    """Where the next loop starts."""
    current: Position | None = None
    """How far the latest loop has come, until its epoch ends or the user names another."""
    told_epoch: int | None = None
    """The last that the sampler has been told through the loader."""
    drawn_seed: seeds.Drawn | None = None
    """For `seed=None`, until a loaded state brings a seed."""
    may_repeat: bool = False
    """Whether the user has named neither seed nor epoch, and no loop has begun."""
    _has_run: bool = False
    _ranks: tuple[int, int] | None = None
    _blocks: dict[int, Blocks] = field(default_factory=dict)
    _lengths: dict[tuple[int, int], int] = field(default_factory=dict)
    _identity: Identity | None = None
    _blocks_digest: str = ""

    def rebind(self, binding: Binding) -> None:
        self.binding, self._identity = binding, None
        self._blocks, self._lengths, self._blocks_digest = {}, {}, ""

    @property
    def is_committed(self) -> bool:
        """Whether anything depends on the files as they were."""
        return self._has_run or self.one_shot or self.upcoming.batches > 0

    @property
    def samples(self) -> int:
        return self.binding.samples.count if self.indices is None else len(self.indices)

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
            warnings.warn(
                f"this is one of {found[1]} ranks, and all will get the same batches; give the "
                "Loader shard=True or a DistributedSampler, or shard=(0, 1) if that is meant",
                stacklevel=6,
            )

    def draw_seed(self) -> None:
        self.drawn_seed = seeds.Drawn.for_next((self._identify(), self.kind, self.shard))

    def settle_seed(self) -> None:
        if self.drawn_seed is not None:
            shuffled = self.kind in ("shuffle", "chunks")
            self.seed = self.drawn_seed.seed(is_shared=shuffled and self.ranks()[1] > 1)

    def notice_repeat(self) -> None:
        """A new loader for each epoch would train on one order for ever."""
        may_repeat, self.may_repeat = self.may_repeat, False
        if may_repeat and self.kind in ("shuffle", "chunks"):
            files = hash(tuple(parts.lookup.files for parts in self.binding.parts.values()))
            seeds.warn_of_repeat((files, self._identify(), self.kind, self.ranks()))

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
            self._lengths[shard] = self._order(0, ()).length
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
        elif self.kind == "sequential" and not self.binding.boxed:
            ascending = self.indices is None or (np.diff(self.indices) >= 0).all()
            span = 0 if ascending else None
        return {"epoch_samples": self.length(), "span": span}

    def drawer(self, position: Position) -> Drawer:
        """For the rest of an epoch. It moves `position` to this run's world size."""
        if self.sampler is not None:
            return self._sampler_drawer(self.sampler, position)
        world_size = self.ranks()[1]
        if position.world_size != world_size and position.samples:
            position.earlier.append((position.world_size, position.samples))
            position.samples = 0
        position.world_size = world_size
        order = self._order(position.epoch, position.earlier)
        return FromOrder(
            position.epoch,
            position.batches,
            order,
            position.samples,
            self.batch_size,
            self.drop_last,
        )

    def rng(self, epoch: int, rank: int, batch: int) -> np.random.Generator:
        return np.random.default_rng([self.seed % (1 << 64), epoch, rank, batch])

    def start(self, position: Position) -> None:
        self.current, self._has_run = position, True
        self.upcoming = Position(max(position.epoch + 1, self.upcoming.epoch))

    def count(self, position: Position, samples: Array) -> None:
        """Move past one delivered batch."""
        self.current = position
        position.batches += 1
        position.samples += len(samples)
        if self.sampler is not None:
            position.checksum = zlib.crc32(samples.astype("<i8").data, position.checksum)

    def set_epoch(self, epoch: int) -> None:
        self.may_repeat = False
        if self.upcoming.epoch != epoch:
            self.upcoming = Position(epoch)
        if not self.one_shot:
            self.current = None
        self._tell_epoch(epoch)

    def save(self) -> dict[str, Any]:
        if self.current is None:
            self.settle_seed()
        known = (getattr(each, "epoch", None) for each in self._samplers())
        if self.kind == "chunks" and not self._blocks_digest:
            self._blocks_digest = digest_blocks(self._find_blocks(1))
        return State(
            order=self.kind,
            seed=self.seed,
            shuffle_buffer=self.buffer_bytes,
            blocks=self._blocks_digest,
            sampler_epoch=next((each for each in known if type(each) is int), self.told_epoch),
            data=self._identify(),
            position=self.current or self.upcoming,
        ).as_json()

    def load(self, state: State) -> None:
        """Nothing has changed if this refuses."""
        self._identify().check(state.data)
        if state.order != self.kind:
            raise refusal(f"a loader ordered by {state.order}, and this one is by {self.kind}")
        if self.kind == "chunks":
            blocks = find_blocks(self.binding, self.indices, state.shuffle_buffer, 1)
            if state.blocks != digest_blocks(blocks):
                raise refusal("files chunked in another way, or samples of another size")
        self.seed, self.buffer_bytes = state.seed, state.shuffle_buffer
        self.drawn_seed, self.may_repeat = None, False
        self._blocks, self._lengths, self._blocks_digest = {}, {}, state.blocks
        self.upcoming, self.current, self.told_epoch = state.position, None, None
        if state.sampler_epoch is not None:
            self._tell_epoch(state.sampler_epoch)

    def _tell_epoch(self, epoch: int) -> None:
        self.told_epoch = epoch
        for sampler in self._samplers():
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)
                return

    def _launched(self) -> tuple[int, int] | None:
        try:
            return ranks.detect()
        except UsageError:
            if self.shard:
                raise
            return None  # A variable such as RANK may mean something else to this program.

    def _samplers(self) -> list[Any]:
        """The sampler, then the one inside it, as torch's `BatchSampler` has."""
        return [self.sampler, getattr(self.sampler, "sampler", None)]

    def _identify(self) -> Identity:
        if self._identity is None:
            self._identity = Identity.of(self.binding, self.indices)
        return self._identity

    def _order(self, epoch: int, earlier: Earlier) -> Order:
        shard = Shard(*self.ranks(), self.even, self.drop_last)
        key = key_of(self.seed, epoch)
        if self.kind != "chunks":
            return Strided(self.samples, key if self.kind == "shuffle" else None, shard, earlier)
        first_world = earlier[0][0] if earlier else shard.world_size
        return by_blocks(self._find_blocks(first_world), key, shard, earlier)

    def _find_blocks(self, world: int) -> Blocks:
        if world not in self._blocks:
            self._blocks[world] = find_blocks(self.binding, self.indices, self.buffer_bytes, world)
        return self._blocks[world]

    def _sampler_drawer(self, sampler: Iterable[Any], position: Position) -> Drawer:
        """Resuming draws the delivered batches again and throws them away, unread."""
        drawer: FromSampler | FromBatchSampler
        if self.kind == "batch_sampler":
            drawer = FromBatchSampler(position.epoch, sampler, self.samples)
        else:
            drawer = FromSampler(
                position.epoch, sampler, self.samples, self.batch_size, self.drop_last
            )
        rank, checksum = self.ranks()[0], 0
        for skipped in drawer.skip(position.batches, position.samples):
            samples = skipped if self.indices is None else self.indices[skipped]
            checksum = zlib.crc32(samples.astype("<i8").data, checksum)
        # Frameworks give rank 0's state to every rank.
        if rank == position.rank and checksum != position.checksum:
            warnings.warn(
                "the sampler has not repeated the order that this state was saved in, so the rest "
                "of this epoch may repeat or miss samples; seed it as it was when the epoch began",
                stacklevel=2,
            )
        position.rank, position.checksum = rank, checksum
        return drawer
