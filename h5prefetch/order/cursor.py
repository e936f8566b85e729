"""A loader's place in its order. It is all that `state_dict()` saves.

The cursor moves only when a batch reaches the user, so what has been read ahead never counts. Each
loop has a `Position` that the cursor gives out and moves, and the latest to move is the one saved.
"""

from typing import Any, Generic

from msgspec.structs import replace

from h5prefetch.errors import UsageError
from h5prefetch.model.arrays import Array
from h5prefetch.order import samplers
from h5prefetch.order.batching import Batcher, FromOrder
from h5prefetch.order.ordering import Ordering
from h5prefetch.order.orders import Data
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
        self._epoch_seen: int | None = None
        """The sampler's own, as the latest loop began or a state was loaded."""
        self._named: int | None = None
        """The epoch that a framework has named. The loops until it names another are its passes."""
        self._loaded: Position | None = None
        """Until a loop begins."""
        self._has_moved = self._has_passes = False
        self._has_only_counted = True
        """Whether no epoch has been named or loaded, or compared with the other ranks'."""
        self._first_whole: int | None = None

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

    def next_start(self) -> Position:
        """A loaded place is given up if the sampler has been told another epoch directly."""
        if self._has_only_counted and self._first_whole is not None:
            self._has_only_counted = False
            self.ordering.check_first_whole_epoch(self._first_whole)
        epoch = self._epoch_of_sampler()
        if self._loaded and epoch is not None and epoch != self._epoch_seen:
            self.upcoming = Position(max(0, epoch)) if self.upcoming.batches else self.upcoming
        return self.upcoming

    def start(self, position: Position) -> None:
        """A loop has begun there, which uses its epoch up."""
        self._current = self._running = position
        self._has_moved, self._loaded = True, None
        self._has_passes |= position.passes > 0
        passes = 0 if self._named is None else position.passes + 1
        self.upcoming = Position(max(position.epoch + 1, self.upcoming.epoch), passes=passes)

    def likely_after(self, position: Position) -> Position:
        """Where the loop after that one will start, as far as can be told."""
        is_pass = self._has_passes and self._named is not None
        return Position(position.epoch + 1, passes=position.passes + 1 if is_pass else 0)

    def advance(self, position: Position, samples: Array) -> None:
        """Move past one delivered batch."""
        self._current = self._running = position
        position.batches += 1
        position.samples += len(samples)
        if self.ordering.sampler is not None:
            position.checksum = samplers.checksum(samples, position.checksum)

    def finish(self) -> None:
        """A loop has had its last batch."""
        if self._first_whole is None and self._current is not None:
            self._first_whole = self._current.epoch
        self._current = None

    def leave(self, position: Position | None = None) -> None:
        """The user is no longer in the loop at that position, or in any."""
        if position is None or position is self._running:
            self._running = None

    def set_epoch(self, epoch: int) -> None:
        self.leave()
        self.ordering.may_repeat = self._has_only_counted = False
        self._named = None
        if self.upcoming.epoch != epoch or not self.upcoming.batches:
            self.upcoming = Position(epoch)
        if not self.ordering.one_shot:
            self._current = None
        self._tell_sampler(epoch)

    def name_epoch(self, epoch: int) -> None:
        """As `set_epoch`, for a framework, whose epoch may loop over the loader several times."""
        loaded = self._loaded
        # In a state of format 1, only the sampler may have been told the framework's epoch.
        if loaded and epoch not in (loaded.named_epoch, self._epoch_seen):
            loaded = self._loaded = None
        self.set_epoch(epoch)
        self.upcoming, self._named = loaded or Position(epoch), epoch

    def batches_from(self, position: Position) -> Batcher:
        """The rest of an epoch. It moves `position` to this run's rank and world size."""
        ordering = self.ordering
        world_size = ordering.share().world_size
        taken = position.samples
        if ordering.kind == "batch_sampler":
            taken = position.batches - sum(batches for _, batches in position.earlier)
        if position.world_size != world_size and taken:
            position.earlier.append((position.world_size, taken))
            position.samples = 0
        position.world_size = world_size
        if ordering.sampler is not None:
            self._epoch_seen = self._epoch_of_sampler()
            return samplers.Sampled(ordering, position)
        order = ordering.order(position.order_number, position.earlier)
        return FromOrder(order, position.samples, ordering.batch_size, ordering.drop_last)

    def save(self) -> dict[str, Any]:
        ordering, position = self.ordering, self.position
        if self._current is None:
            ordering.settle_seed()
        if ordering.sampler is not None and not position.batches:
            position = replace(position, rank=ordering.ranks()[0], generators={})
        # Some samplers count their own epochs, and are ahead by now.
        epoch = self._epoch_seen if position.batches else self._epoch_of_sampler()
        return State(
            order=ordering.kind,
            seed=ordering.seed,
            shuffle_buffer=ordering.buffer_bytes,
            blocks=ordering.blocks_digest(),
            sampler_epoch=self._sampler_epoch if epoch is None else epoch,
            generator=samplers.generator_states(ordering.sampler).get(samplers.OWN, b""),
            data=ordering.identity(),
            position=position,
        ).as_json()

    def load(self, saved: Any) -> None:
        """Nothing has changed if this refuses."""
        ordering, state = self.ordering, State.parse(saved)
        position = state.position
        if difference := ordering.difference(state):
            if ordering.strict_resume:
                raise UsageError(
                    f"this state was saved from {difference}; build the loader as it was then, or "
                    "give it strict_resume=False to start the saved epoch from its beginning"
                )
            position = Position(position.epoch, passes=position.passes, rank=position.rank)
        ordering.adopt(state)
        self._has_only_counted = False
        # Between two loops, only a framework knows whether the next is a pass or an epoch.
        self.upcoming = position if position.batches else Position(position.epoch)
        self._loaded, self._current, self._sampler_epoch = position, None, None
        if state.sampler_epoch is not None:
            self._tell_sampler(state.sampler_epoch)
        self._epoch_seen = self._epoch_of_sampler()
        if state.generator and not samplers.is_from_another_rank(ordering, position):
            samplers.set_generators(ordering.sampler, {samplers.OWN: state.generator})
        if self._named is not None and not self._has_moved:  # See `frameworks.restore_state`.
            self.name_epoch(self._named)

    def _tell_sampler(self, epoch: int) -> None:
        self._sampler_epoch = epoch
        if set_epoch := samplers.epoch_setter(self.ordering.sampler):
            set_epoch(epoch)
            if self._loaded:
                self._epoch_seen = self._epoch_of_sampler()

    def _epoch_of_sampler(self) -> int | None:
        epochs = (getattr(each, "epoch", None) for each in samplers.nested(self.ordering.sampler))
        return next((epoch for epoch in epochs if type(epoch) is int), None)
