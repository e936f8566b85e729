"""Reads that come with no plan, as `data[i]` does. They go through the same cache."""

import os
import weakref
from typing import Any

import numpy as np

from h5prefetch.arrays import Array
from h5prefetch.client.binding import Binding
from h5prefetch.client.channel import Channel
from h5prefetch.client.delivery import Delivery
from h5prefetch.client.draws import Draw
from h5prefetch.client.endpoint import Endpoint


class IndexReader:
    """For one thread of one process."""

    def __init__(self, endpoint: Endpoint, binding: Binding) -> None:
        self._binding, self._pid = binding, os.getpid()
        request = binding.open_request(None, planned=False)
        self._channel = Channel(endpoint, binding, request, Delivery("numpy", always_copy=True))
        self._close = weakref.finalize(self, self._channel.close)

    def serves(self, binding: Binding) -> bool:
        return binding is self._binding and self._pid == os.getpid() and self._close.alive

    def read(self, samples: Array, each: bool) -> list[list[Any]]:
        """The fields' values: for the samples as one batch, or for `each` with no batch axis."""
        draw = Draw(samples, list(range(len(samples) + 1)) if each else [0, len(samples)])
        self._binding.prepare(draw, _fresh_rng)
        if draw.error:
            raise draw.error
        if not draw.batches:
            return []
        channel = self._channel
        try:
            channel.push(draw)
            while not channel.wait(None):
                pass
            parcel = channel.take()
            batches = [parcel.next_batch() for _ in range(draw.batches)]
        except BaseException:
            self._close()
            raise
        channel.release()
        # With one sample, the first of `(values, offsets)` is that sample too.
        return [[value[0] for value in batch] for batch in batches] if each else batches


def _fresh_rng(_: int) -> np.random.Generator:
    """From NumPy's global state, which torch seeds anew for each worker and epoch."""
    return np.random.default_rng(np.random.randint(1 << 62))
