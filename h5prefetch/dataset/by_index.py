"""Reads that come with no plan, as `data[i]` does. They go through the same cache."""

import contextlib
import os
import weakref
from typing import Any

import numpy as np

from h5prefetch.client.channel import Channel
from h5prefetch.client.delivery import Delivery, Parcel, make_batch
from h5prefetch.client.draws import Contents, Draw
from h5prefetch.client.endpoint import Endpoint
from h5prefetch.dataset.binding import Binding
from h5prefetch.dataset.columns import Shape
from h5prefetch.errors import BudgetError
from h5prefetch.model.arrays import Array

_PIECE_BYTES = 256 << 20
"""A larger read goes in pieces even if it fits, so that it does not push out loaders' windows."""
_PIECE_SAMPLES = 1 << 20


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
        try:
            batches = self._batches(draw)
        except BaseException:
            self._close()
            raise
        self._channel.release()
        # With one sample, the first of `(values, offsets)` is that sample too.
        return [[value[0] for value in batch] for batch in batches] if each else batches

    def _batches(self, draw: Draw) -> list[list[Any]]:
        count = len(draw.samples)
        if count <= _PIECE_SAMPLES:
            self._channel.push(draw)
            if draw.value_bytes > _PIECE_BYTES and count > 1:
                self._channel.restart()
            else:
                parcel = self._take()
                try:
                    # No comprehension, whose closure would let a kept error keep the segment.
                    return list(map(Parcel.next_batch, [parcel] * draw.batches))
                except BudgetError:
                    if count <= 1:
                        raise
                finally:
                    parcel.close()
        contents = self._gather(draw)
        return [
            make_batch(self._binding, draw, batch, contents, _view, np.asarray)
            for batch in range(draw.batches)
        ]

    def _take(self) -> Parcel:
        while not self._channel.wait(None):
            pass
        return self._channel.take()

    def _gather(self, draw: Draw) -> list[Contents]:
        """What one slot would hold, put together in this process from pieces that fit."""
        binding, count, sizes = self._binding, len(draw.samples), self._sizes(draw)
        whole = [Contents(np.empty(size, np.uint8), 0, []) for size in sizes]
        step = max(1, min(count // 2, _PIECE_SAMPLES, count * _PIECE_BYTES // max(1, sum(sizes))))
        done = 0
        while done < count:
            piece = draw.piece(done, done + step)
            try:
                self._append(piece, whole)
                done += step
            except BudgetError:
                if step == 1:
                    raise
                step = max(1, step // 4)
        for column, contents in zip(binding.stored, whole, strict=True):
            contents.start = 0
            column.measure(contents, draw, lambda: binding.samples.rows(draw.samples))
        return whole

    def _append(self, piece: Draw, whole: list[Contents]) -> None:
        """Each `start` in `whole` is how far that field has been filled."""
        self._channel.push(piece)
        with contextlib.closing(self._take()) as parcel:
            for into, read, size in zip(whole, parcel.contents(), self._sizes(piece), strict=True):
                into.memory[into.start :][:size] = read.memory[read.start :][:size]
                into.objects += read.objects
                into.start += size

    def _sizes(self, draw: Draw) -> list[int]:
        common = self._binding.samples.rows(draw.samples)
        return [column.items(draw, common)[1] for column in self._binding.stored]


def _view(contents: Contents, offset: int, shape: Shape, dtype: np.dtype[Any]) -> Array:
    return np.ndarray(shape, dtype, contents.memory, offset)


def _fresh_rng(_: int) -> np.random.Generator:
    """From NumPy's global state, which torch seeds anew for each worker and epoch."""
    return np.random.default_rng(np.random.randint(1 << 62))
