"""One pass over samples in the order of their files, planned ahead as a loader's epoch is."""

import contextlib
from collections import deque
from collections.abc import Generator
from functools import partial
from typing import Any

import numpy as np

from h5prefetch.client.channel import Channel
from h5prefetch.client.delivery import Delivery
from h5prefetch.client.endpoint import Endpoint
from h5prefetch.dataset.batches import SlotBatches
from h5prefetch.dataset.binding import Binding
from h5prefetch.dataset.groups import BatchGroup
from h5prefetch.errors import BudgetError
from h5prefetch.model.arrays import Array

_BATCH_BYTES = 2 << 20
_MOST_BATCH_SAMPLES = 1 << 16
_PROBED_SAMPLES = 16


class Scan:
    """Boxes and seeds are the same in every pass."""

    def __init__(self, endpoint: Endpoint, binding: Binding, subset: Array | None) -> None:
        self._endpoint, self._binding, self._subset = endpoint, binding, subset
        self._local = None if subset is None else subset.argsort(kind="stable")
        self.total = binding.count if subset is None else len(subset)
        self.done = 0

    def batches(self) -> Generator[list[Any], None, None]:
        """The fields' values, in batches as large as the daemon's budget allows."""
        if not self.total:
            return
        probe = self._group(0, _PROBED_SAMPLES)
        sample_bytes = self._binding.plan(probe).nbytes / len(probe.samples)
        sample_bytes = max(sample_bytes, self._binding.sample_bytes, 1)
        size = int(np.clip(_BATCH_BYTES // sample_bytes, 1, _MOST_BATCH_SAMPLES))
        while self.done < self.total:
            try:
                yield from self._rest(size)
            except BudgetError:
                if size == 1:
                    raise
                size = max(1, size // 4)

    def _rest(self, size: int) -> Generator[list[Any], None, None]:
        binding, first = self._binding, self._group(self.done, size)
        request = binding.open_request(
            first,
            batch_samples=len(first.samples),
            epoch_samples=self.total,
            span=None if binding.has_boxes else 0,
        )
        starts, groups = iter(range(self.done, self.total, size)), deque[BatchGroup]()
        with contextlib.closing(Channel(self._endpoint, request, Delivery("numpy"))) as channel:
            while self.done < self.total:
                while channel.has_room and (start := next(starts, None)) is not None:
                    groups.append(self._group(start, size))
                    channel.push(partial(binding.plan, groups[-1]))
                    channel.ended = start + size >= self.total
                if channel.wait(None):
                    group = groups.popleft()
                    batch = SlotBatches(binding, group, channel.take()).next()
                    self.done += len(group.samples)
                    yield batch

    def _group(self, start: int, size: int) -> BatchGroup:
        samples = local = np.arange(start, min(start + size, self.total))
        if self._subset is not None and self._local is not None:
            local = self._local[local]
            samples = self._subset[local]
        rng = np.random.default_rng(start)
        seeds = rng.integers(1 << 63, size=len(samples)) if self._binding.wants_seeds else None
        group = BatchGroup(samples, [0, len(samples)], local, seeds)
        group = self._binding.prepare(group, lambda _: rng)
        if group.error is not None:
            raise group.error
        return group
