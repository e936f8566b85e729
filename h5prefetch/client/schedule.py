"""Which samples come in which epoch: the loader's ordering arguments, and its position."""

import warnings
import zlib
from collections.abc import Iterable, Iterator, Sized
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from h5prefetch.arrays import Array
from h5prefetch.client import ranks
from h5prefetch.client.binding import Binding
from h5prefetch.client.blocks import find_blocks
from h5prefetch.client.drawers import Drawer, FromBatchSampler, FromOrder, FromSampler
from h5prefetch.client.state import Identity, Kind, Position, State, chunking, refusal
from h5prefetch.errors import ArgumentTypeError
from h5prefetch.ordering.orders import Blocks, Earlier, Order, Shard, Strided, by_blocks
from h5prefetch.ordering.permutation import key_of

_SKIPPED_AT_ONCE = 1024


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
    position: Position = field(default_factory=Position)
    """How far the present epoch has come, or else where the next loop starts."""
    begun: bool = False
    """Whether a loop has had this position, so that the next one takes the next epoch."""
    has_run: bool = False
    _blocks: dict[int, Blocks] = field(default_factory=dict)
    _identity: Identity | None = None

    def rebind(self, binding: Binding) -> None:
        self.binding, self._blocks, self._identity = binding, {}, None

    @property
    def samples(self) -> int:
        return self.binding.samples.count if self.indices is None else len(self.indices)

    @property
    def one_shot(self) -> bool:
        """Whether the sampler is an iterator, which the next loop continues."""
        return isinstance(self.sampler, Iterator)

    def ranks(self) -> tuple[int, int]:
        if self.shard is True:
            return ranks.detect() or (0, 1)
        return self.shard or (0, 1)

    def fix_ranks(self) -> None:
        """Settle the rank for good, as the first epoch begins."""
        if isinstance(self.shard, tuple):
            return
        found = ranks.detect() or (0, 1)
        if self.shard or self.sampler is not None:
            self.shard = found  # Beside a sampler, it only seeds the boxes.
            return
        self.shard = (0, 1)
        if found[1] > 1:
            warnings.warn(
                f"this is one of {found[1]} ranks, and all will get the same batches; give the "
                "Loader shard=True or a DistributedSampler, or shard=(0, 1) if that is meant",
                stacklevel=5,
            )

    def batches(self) -> int:
        """In a whole epoch."""
        if self.sampler is None:
            samples = self._order(0, ()).length
        elif not isinstance(self.sampler, Sized):
            raise ArgumentTypeError("this loader has no len(), because its sampler has none")
        elif self.kind == "batch_sampler":
            return len(self.sampler)
        else:
            samples = len(self.sampler)
        return samples // self.batch_size if self.drop_last else -(-samples // self.batch_size)

    def window_options(self) -> dict[str, Any]:
        """What the daemon can use of the order, for `protocol.Open`."""
        if self.sampler is not None:
            sized = self.kind == "sampler" and isinstance(self.sampler, Sized)
            return {"epoch_samples": len(self.sampler) if sized else None}  # type: ignore[arg-type]
        span = None
        if self.kind == "chunks":
            span = self._find_blocks(self.ranks()[1]).buffer
        elif self.kind == "sequential" and not self.binding.boxed:
            ascending = self.indices is None or (np.diff(self.indices) >= 0).all()
            span = 0 if ascending else None
        return {"epoch_samples": self._order(0, ()).length, "span": span}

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

    def rng(self, epoch: int, batch: int) -> np.random.Generator:
        return np.random.default_rng([self.seed % (1 << 64), epoch, self.ranks()[0], batch])

    def move_to(self, position: Position) -> None:
        self.position, self.begun = position, False

    def count(self, position: Position, samples: Array) -> None:
        """Move past one delivered batch."""
        position.batches += 1
        position.samples += len(samples)
        if self.sampler is not None:
            position.checksum = zlib.crc32(samples.astype("<i8").data, position.checksum)

    def tell_epoch(self, epoch: int) -> None:
        for sampler in self._samplers():
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)
                return

    def save(self, told: int | None) -> dict[str, Any]:
        """`told` is the last epoch that the sampler was told through the loader."""
        known = (getattr(each, "epoch", None) for each in self._samplers())
        return State(
            order=self.kind,
            seed=self.seed,
            shuffle_buffer=self.buffer_bytes,
            blocks=chunking(self.binding) if self.kind == "chunks" else "",
            sampler_epoch=next((each for each in known if type(each) is int), told),
            data=self._identify(),
            position=self.position,
        ).as_json()

    def load(self, state: State) -> None:
        """Nothing has changed if this refuses."""
        self._identify().check(state.data)
        if state.order != self.kind:
            raise refusal(f"a loader ordered by {state.order}, and this one is by {self.kind}")
        if state.blocks and state.blocks != chunking(self.binding):
            raise refusal("files that were chunked in another way")
        self.seed, self.buffer_bytes, self._blocks = state.seed, state.shuffle_buffer, {}
        self.move_to(state.position)
        if state.sampler_epoch is not None:
            self.tell_epoch(state.sampler_epoch)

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
        drawer: Drawer
        if self.kind == "batch_sampler":
            drawer = FromBatchSampler(position.epoch, sampler, self.samples)
        else:
            drawer = FromSampler(
                position.epoch, sampler, self.samples, self.batch_size, self.drop_last
            )
        checksum = 0
        while drawer.batch < position.batches and not drawer.done:
            draw = drawer.draw(min(_SKIPPED_AT_ONCE, position.batches - drawer.batch))
            if draw.error:
                raise draw.error
            samples = draw.samples if self.indices is None else self.indices[draw.samples]
            checksum = zlib.crc32(samples.astype("<i8").data, checksum)
        if checksum != position.checksum:
            warnings.warn(
                "the sampler has not repeated the order that this state was saved in, so the rest "
                "of this epoch may repeat or miss samples; seed it as it was when the epoch began",
                stacklevel=6,
            )
        return drawer
