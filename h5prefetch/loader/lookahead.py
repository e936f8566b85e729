"""The batches of one epoch that have been taken from the order, and not yet delivered.

A group is kept until its last batch has been taken. So a loop can lose the window, to another loop
or to an error, and go on later without asking its sampler for anything twice.
"""

import time
from collections import deque
from functools import cached_property

import numpy as np

from h5prefetch.client.waits import Timing
from h5prefetch.dataset.binding import Binding
from h5prefetch.dataset.groups import BatchGroup
from h5prefetch.model.arrays import Array
from h5prefetch.order.batching import Batches
from h5prefetch.order.cursor import Cursor
from h5prefetch.order.seeds import EpochSeeds
from h5prefetch.order.state import Position
from h5prefetch.user.outputs import narrows


class EpochQueue:
    def __init__(self, cursor: Cursor[Binding], start: Position, timing: Timing) -> None:
        ordering = self._ordering = cursor.ordering
        self._binding, self._timing = ordering.data, timing
        self.start, self.ranks, self.seed = start, ordering.ranks(), ordering.seed
        began = time.perf_counter()
        self._batcher = cursor.batches_from(start)
        if ordering.sampler is not None:
            timing.sampler += time.perf_counter() - began
        self._seeds = EpochSeeds(self.seed, start, *self.ranks)
        self.groups: deque[BatchGroup] = deque()
        self.planned = 0
        """How many of `groups` the window has."""
        self.batches = 0
        """How many are in the queue."""
        self.is_complete = False
        """Whether the order has no more to add."""
        self.error: BaseException | None = None
        """What the batch after all these raises."""
        self.batch_seconds = 0.0
        """What a batch of the latest group cost in the user's sampler and boxes."""
        self._next_batch, self._samples_added = start.batches, 0
        self._taken = 0
        """Batches of the first group."""

    @property
    def all_planned(self) -> bool:
        return self.is_complete and self.planned == len(self.groups)

    @property
    def is_over(self) -> bool:
        return self.is_complete and not self.groups and self.error is None

    @property
    def needs_more(self) -> bool:
        """Whether only the order can tell what comes next."""
        return not (self.groups or self.is_complete)

    def extend(self, batches: int) -> None:
        """Add up to so many batches, as one group."""
        began, first = time.perf_counter(), self._next_batch
        taken = self._batcher.take(batches)
        ordered, has_sampler = time.perf_counter(), self._ordering.sampler is not None
        if has_sampler:
            self._timing.sampler += ordered - began
        group = self._binding.prepare(
            self._group(taken), lambda n: self._seeds.for_boxes(first + n)
        )
        if self._binding.has_boxes:
            self._timing.boxes += time.perf_counter() - ordered
        if has_sampler or self._binding.has_boxes:
            self.batch_seconds = (time.perf_counter() - began) / batches
        if group.batches:
            self.groups.append(group)
            self.batches += group.batches
            self._next_batch += group.batches
            self._samples_added += len(group.samples)
        self.is_complete, self.error = taken.last or group.error is not None, group.error

    def should_be_complete(self) -> bool:
        """Whether the sampler has given as many batches as its length promises."""
        return self._next_batch == self._promised

    def take(self) -> Array:
        """The samples of the next batch."""
        group, index = self.groups[0], self._taken
        self.batches -= 1
        self._taken += 1
        if self._taken == group.batches:
            self.groups.popleft()
            self.planned -= 1
            self._taken = 0
        return group.samples[group.span(index)]

    def unplan(self) -> None:
        """The window has been given up, so all that is left has to be planned again."""
        if self._taken:
            self.groups[0] = self.groups[0].from_batch(self._taken)
        self.planned = self._taken = 0

    def _group(self, taken: Batches) -> BatchGroup:
        binding, subset = self._binding, self._ordering.indices
        samples = taken.indices if subset is None else subset[taken.indices]
        if binding.common_rows < 1 << 31:
            samples = samples.astype(np.int32)  # A long window holds millions.
        group = BatchGroup(samples, taken.edges, error=taken.error)
        if binding.wants_local and subset is not None:
            group.local = taken.indices
        if binding.wants_seeds:
            group.seeds = self._seeds.for_samples(self._samples_added, len(samples))
            if narrows(self._ordering.output):
                group.seeds = group.seeds.astype(np.int32).astype(np.int64)
        return group

    @cached_property
    def _promised(self) -> int | None:
        try:
            return self._ordering.batches()
        except (TypeError, NotImplementedError, OverflowError):
            return None
