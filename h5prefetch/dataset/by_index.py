"""Reads that come with no plan, as `data[i]` does. They go through the same cache."""

import contextlib
import os
import sys
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from h5prefetch.client.channel import Channel
from h5prefetch.client.delivery import Contents, Delivery
from h5prefetch.client.endpoint import Endpoint
from h5prefetch.dataset.binding import Binding, SlotBatches
from h5prefetch.dataset.groups import BatchGroup
from h5prefetch.dataset.sparse import Csr, delivered
from h5prefetch.dataset.stored import host_view
from h5prefetch.errors import BudgetError
from h5prefetch.model.arrays import Array, offsets

_PIECE_BYTES = 256 << 20
"""A larger read goes in pieces even if it fits, so that it does not push out loaders' windows."""
_PIECE_SAMPLES = 1 << 20


class IndexReader:
    """For one thread of one process."""

    def __init__(self, endpoint: Endpoint, binding: Binding) -> None:
        self._binding, self._pid = binding, os.getpid()
        request = binding.open_request(None, planned=False)
        delivery = Delivery("numpy", always_copy=True)
        self._channel = Channel(endpoint, request, delivery=delivery, plan=binding.plan)
        self._close = weakref.finalize(self, self._channel.close)

    def serves(self, binding: Binding) -> bool:
        return binding is self._binding and self._pid == os.getpid() and self._close.alive

    def read(self, local: Array, samples: Array, each: bool) -> list[list[Any]]:
        """The fields' values: for the samples as one batch, or for `each` with no batch axis.

        `local` are their numbers in a subset, and `samples` those in the whole.
        """
        group = _prepared(self._binding, local, samples, each)
        if group.error:
            raise group.error
        if not group.batches:
            return []
        try:
            batches = self._batches(group)
        except BaseException:
            self._close()
            raise
        self._channel.release()
        return [list(map(_only_sample, batch)) for batch in batches] if each else batches

    def _batches(self, group: BatchGroup) -> list[list[Any]]:
        count = len(group.samples)
        if count <= _PIECE_SAMPLES:
            if self._channel.push(group) > _PIECE_BYTES and count > 1:
                self._channel.restart()
            else:
                slot = SlotBatches(self._binding, *self._channel.next())
                try:
                    # No comprehension, whose closure would let a kept error keep the segment.
                    return list(map(SlotBatches.next, [slot] * group.batches))
                except BudgetError:
                    if count <= 1:
                        raise
                finally:
                    slot.close()
        contents = self._gather(group)
        return [
            delivered(
                self._binding.values(group, batch, contents, host_view, np.asarray), np.asarray
            )
            for batch in range(group.batches)
        ]

    def _gather(self, group: BatchGroup) -> list[Contents]:
        """What one slot would hold, put together in this process from pieces that fit."""
        count, sizes = len(group.samples), self._binding.sizes(group)
        whole = [Contents(np.empty(size, np.uint8), 0) for size in sizes]
        values: list[list[tuple[Array, Array]]] = [[] for _ in sizes]
        step = max(1, min(count // 2, _PIECE_SAMPLES, count * _PIECE_BYTES // max(1, sum(sizes))))
        done = 0
        while done < count:
            piece = group.piece(done, done + step)
            try:
                self._append(piece, whole, values)
                done += step
            except BudgetError:
                if step == 1:
                    raise
                step = max(1, step // 4)
        for contents, pieces in zip(whole, values, strict=True):
            contents.start = 0
            if pieces:
                contents.memory, lengths = map(np.concatenate, zip(*pieces, strict=True))
                contents.value_edges = offsets(lengths)
        self._binding.measure(group, whole)
        return whole

    def _append(
        self, piece: BatchGroup, whole: list[Contents], values: list[list[tuple[Array, Array]]]
    ) -> None:
        """Each `start` in `whole` is how far that field has been filled.

        The size of variable-length values is not known beforehand. They go to `values`, with their
        lengths.
        """
        self._channel.push(piece)
        sizes = self._binding.sizes(piece)
        with contextlib.closing(SlotBatches(self._binding, *self._channel.next())) as slot:
            for into, own, read, size in zip(whole, values, slot.contents(), sizes, strict=True):
                data = read.memory[read.start :] if read.overflow is None else read.overflow
                if (edges := read.value_edges) is not None:
                    own.append((data[: edges[-1]].copy(), np.diff(edges)))
                else:
                    into.memory[into.start :][:size] = data[:size]
                    into.start += size


def _prepared(binding: Binding, local: Array, samples: Array, each: bool) -> BatchGroup:
    """The samples with their seeds and boxes, which are drawn here."""
    edges = list(range(len(samples) + 1)) if each else [0, len(samples)]
    group = BatchGroup(samples, edges, local)
    if binding.wants_seeds:
        group.seeds = _fresh_rng().integers(1 << 63, size=len(samples))
    return binding.prepare(group, lambda _: _fresh_rng())


def _only_sample(batch: Any) -> Any:
    """Of a batch of one. The first of `(values, offsets)` is that sample too."""
    if isinstance(batch, np.ndarray):
        if batch.dtype.kind == "M":
            _teach_torch(np.datetime64, _collate_times)
            _teach_torch(np.ndarray, _collate_times)
    elif hasattr(batch, "indptr"):
        _teach_torch(type(batch), _collate_sparse)
        return type(batch)((batch.data, batch.indices, batch.indptr), shape=batch.shape[1:])
    return batch[0]


def _teach_torch(kind: type, collate: Callable[..., Any]) -> None:
    """Its `default_collate` raises for times and sparse rows, and has a table for such types."""
    if module := sys.modules.get("torch.utils.data._utils.collate"):
        known = module.default_collate_fn_map.get(kind)
        if getattr(known, "func", None) is not collate:
            module.default_collate_fn_map[kind] = partial(collate, known)


def _collate_times(known: Any, samples: list[Any], **options: Any) -> Any:
    return np.stack(samples) if samples[0].dtype.kind == "M" else known(samples, **options)


def _collate_sparse(known: Any, samples: list[Any], **options: Any) -> Any:
    if known is not None:
        return known(samples, **options)
    pieces = [Csr(row.data, row.indices, row.indptr, row.shape[-1]) for row in samples]
    places = np.arange(sum(len(each.edges) - 1 for each in pieces))
    return Csr.joined(pieces, places).deliver(sys.modules["torch"].from_numpy)


def _fresh_rng() -> np.random.Generator:
    """From NumPy's global state, which torch seeds anew for each worker and epoch."""
    return np.random.default_rng(np.random.randint(1 << 62))
