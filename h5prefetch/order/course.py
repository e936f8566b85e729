"""One epoch's order, from where it is drawn to where it is taken.

A course keeps every draw until its last batch has been taken. So a loop can lose the window, to
another loop or to an error, and go on later with nothing drawn twice.
"""

import time
from collections import deque
from functools import cached_property, partial

import numpy as np

from h5prefetch.client.draws import Draw
from h5prefetch.loader.timing import Timing
from h5prefetch.model.arrays import Array
from h5prefetch.order.schedule import Schedule
from h5prefetch.order.state import Position


class Course:
    def __init__(self, schedule: Schedule, position: Position, timing: Timing) -> None:
        self._schedule, self.epoch, self.ranks = schedule, position.epoch, schedule.ranks()
        self.seed, self._timing = schedule.seed, timing
        self._drawer = schedule.drawer(position)
        self.draws: deque[Draw] = deque()
        self.planned = 0
        """How many of `draws` the window has."""
        self.ahead = 0
        """Batches drawn and not taken."""
        self.drawn = False
        """Whether the order has been drawn to its end."""
        self.error: BaseException | None = None
        """What the batch after all these raises."""
        self.batch_seconds = 0.0
        """What a batch of the latest draw cost in the user's sampler and boxes."""
        self._taken = 0
        """Batches of the first draw."""

    @property
    def all_planned(self) -> bool:
        return self.drawn and self.planned == len(self.draws)

    @property
    def is_over(self) -> bool:
        return self.drawn and not self.draws and self.error is None

    def draw(self, batches: int) -> None:
        began = time.perf_counter()
        schedule, draw = self._schedule, self._drawer.draw(batches)
        ordered = time.perf_counter()
        if schedule.sampler is not None:
            self._timing.sampler += ordered - began
        if schedule.indices is not None:
            draw.samples = schedule.indices[draw.samples]
        if schedule.binding.common_rows < 1 << 31:
            draw.samples = draw.samples.astype(np.int32)  # A long window holds millions.
        schedule.binding.prepare(draw, partial(schedule.rng, self.epoch, self.ranks[0]))
        if draw.boxes:
            self._timing.boxes += time.perf_counter() - ordered
        if schedule.sampler is not None or draw.boxes:
            self.batch_seconds = (time.perf_counter() - began) / batches
        if draw.batches:
            self.draws.append(draw)
            self.ahead += draw.batches
        self.drawn, self.error = draw.last or draw.error is not None, draw.error

    def should_be_drawn(self) -> bool:
        """Whether the sampler has given as many batches as its length promises."""
        return self._drawer.batch == self._promised

    @cached_property
    def _promised(self) -> int | None:
        try:
            return self._schedule.batches()
        except (TypeError, NotImplementedError, OverflowError):
            return None

    def take(self) -> Array:
        """The samples of the next batch."""
        draw, index = self.draws[0], self._taken
        self.ahead -= 1
        self._taken += 1
        if self._taken == draw.batches:
            self.draws.popleft()
            self.planned -= 1
            self._taken = 0
        return draw.samples[draw.edges[index] : draw.edges[index + 1]]

    def unplan(self) -> None:
        """The window has been given up, so all that is left has to be planned again."""
        if self._taken:
            self.draws[0] = _from_batch(self.draws[0], self._taken)
        self.planned = self._taken = 0


def _from_batch(draw: Draw, batch: int) -> Draw:
    at = draw.edges[batch]
    return Draw(
        draw.samples[at:],
        [edge - at for edge in draw.edges[batch:]],
        boxes={key: (a[at:], b[at:], c[at:]) for key, (a, b, c) in draw.boxes.items()},
    )
