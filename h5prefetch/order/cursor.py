"""A loader's place in its order. It is all that `state_dict()` saves.

The cursor moves only when a batch reaches the user, so what has been read ahead never counts. Each
loop has a `Position` that the cursor gives out and moves, and the latest to move is the one saved.
"""

import zlib
from collections.abc import Iterable
from typing import Any, Generic

from h5prefetch.model.arrays import Array
from h5prefetch.model.warning import warn
from h5prefetch.order.batching import Batcher, FromBatchSampler, FromOrder, FromSampler
from h5prefetch.order.ordering import Ordering
from h5prefetch.order.samples import Data
from h5prefetch.order.state import Position, State


class Cursor(Generic[Data]):
    def __init__(self, ordering: Ordering[Data]) -> None:
        self.ordering = ordering
        self.upcoming = Position()
        """Where the next loop starts."""
        self._current: Position | None = None
        """How far the latest loop has come, until its epoch ends or the user names another."""
        self._running: Position | None = None
        """That of the latest loop, until the user has left it."""
        self._sampler_epoch: int | None = None
        """The last that the sampler has been told through the loader."""
        self._has_moved = False

    @property
    def position(self) -> Position:
        return self._current or self.upcoming

    @property
    def epoch(self) -> int:
        """The one that is running, or else the one that the next loop has."""
        if self._running is not None:
            return self._running.epoch
        return self.position.epoch if self.ordering.one_shot else self.upcoming.epoch

    @property
    def is_committed(self) -> bool:
        """Whether anything depends on the files as they were."""
        return self._has_moved or self.ordering.one_shot or self.upcoming.batches > 0

    def start(self, position: Position) -> None:
        """A loop has begun there, which uses its epoch up."""
        self._current = self._running = position
        self._has_moved = True
        self.upcoming = Position(max(position.epoch + 1, self.upcoming.epoch))

    def advance(self, position: Position, samples: Array) -> None:
        """Move past one delivered batch."""
        self._current = self._running = position
        position.batches += 1
        position.samples += len(samples)
        if self.ordering.sampler is not None:
            position.checksum = _checksum(samples, position.checksum)

    def finish(self) -> None:
        """A loop has had its last batch."""
        self._current = None

    def leave(self, position: Position | None = None) -> None:
        """The user is no longer in the loop at that position, or in any."""
        if position is None or position is self._running:
            self._running = None

    def set_epoch(self, epoch: int) -> None:
        self.leave()
        self.ordering.may_repeat = False
        if self.upcoming.epoch != epoch:
            self.upcoming = Position(epoch)
        if not self.ordering.one_shot:
            self._current = None
        self._tell_sampler(epoch)

    def batches_from(self, position: Position) -> Batcher:
        """The rest of an epoch. It moves `position` to this run's rank and world size."""
        ordering = self.ordering
        if ordering.sampler is not None:
            return self._replay(ordering.sampler, position)
        world_size = ordering.ranks()[1]
        if position.world_size != world_size and position.samples:
            position.earlier.append((position.world_size, position.samples))
            position.samples = 0
        position.world_size = world_size
        order = ordering.order(position.epoch, position.earlier)
        return FromOrder(order, position.samples, ordering.batch_size, ordering.drop_last)

    def save(self) -> dict[str, Any]:
        ordering = self.ordering
        if self._current is None:
            ordering.settle_seed()
        known = (getattr(each, "epoch", None) for each in self._samplers())
        return State(
            order=ordering.kind,
            seed=ordering.seed,
            shuffle_buffer=ordering.buffer_bytes,
            blocks=ordering.blocks_digest(),
            sampler_epoch=next((each for each in known if type(each) is int), self._sampler_epoch),
            data=ordering.identity(),
            position=self.position,
        ).as_json()

    def load(self, saved: Any) -> None:
        """Nothing has changed if this refuses."""
        state = State.parse(saved)
        self.ordering.adopt(state)
        self.upcoming, self._current, self._sampler_epoch = state.position, None, None
        if state.sampler_epoch is not None:
            self._tell_sampler(state.sampler_epoch)

    def _tell_sampler(self, epoch: int) -> None:
        self._sampler_epoch = epoch
        for sampler in self._samplers():
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)
                return

    def _samplers(self) -> list[Any]:
        """The sampler, then the one inside it, as torch's `BatchSampler` has."""
        sampler = self.ordering.sampler
        return [sampler, getattr(sampler, "sampler", None)]

    def _replay(self, sampler: Iterable[Any], position: Position) -> Batcher:
        """Resuming takes the delivered batches from the sampler again, and leaves them unread."""
        ordering = self.ordering
        batcher: FromSampler | FromBatchSampler
        if ordering.kind == "batch_sampler":
            batcher = FromBatchSampler(sampler, ordering.samples)
        else:
            batcher = FromSampler(
                sampler, ordering.samples, ordering.batch_size, ordering.drop_last
            )
        rank, checksum, subset = ordering.ranks()[0], 0, ordering.indices
        for skipped in batcher.skip(position.batches, position.samples):
            checksum = _checksum(skipped if subset is None else subset[skipped], checksum)
        # Frameworks give rank 0's state to every rank.
        if rank == position.rank and checksum != position.checksum:
            warn(
                "the sampler has not repeated the order that this state was saved in, so the rest "
                "of this epoch may repeat or miss samples; seed it as it was when the epoch began"
            )
        position.rank, position.checksum = rank, checksum
        return batcher


def _checksum(samples: Array, so_far: int) -> int:
    return zlib.crc32(samples.astype("<i8").data, so_far)
