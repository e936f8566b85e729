"""Loads the passes of a run whose every read and decode has been worked out beforehand.

A decode leaves the processor's caches cold, so each line that runs between two passes costs ten
times what it would in a loop, and all of it under the GIL. That caps the daemon's rate however many
cores it has. Here a pass is a few calls with ready arguments. It only ever says that something is
out of the ordinary, and `Store.load` then takes that pass and tells what.
"""

from collections.abc import Callable
from itertools import pairwise
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from h5prefetch.chunks import codec, filters
from h5prefetch.chunks.index import ChunkIndex
from h5prefetch.model.arrays import Array, offsets
from h5prefetch.model.layout import INFLATED_TOGETHER, Layout
from h5prefetch.model.status import Tally
from h5prefetch.storage.reader import HeldFile
from h5prefetch.transfer.direct import Turns


class Targets(NamedTuple):
    """Chunks by their numbers in the grid, and where in `memory` each goes."""

    numbers: Array
    edges: Array
    """Where each pass starts."""
    chunk_bytes: int
    memory: Array
    places: Array


class _Pass(NamedTuple):
    reads: tuple[Array, Array, Array, Array]
    stored_bytes: int
    streams: list[memoryview]
    outs: list[memoryview]
    shuffled: list[tuple[Array, Array]]


class PlannedLoad:
    def __init__(
        self, layout: Layout, index: ChunkIndex, read: HeldFile, turns: Turns, targets: Targets
    ) -> None:
        self._read, self._turns, self._nbytes = read, turns, targets.chunk_bytes
        self._pipeline = filters.pipeline(layout.filters, 0, self._nbytes)
        self._passes = self._plan(layout, index, targets)
        self._inflater = self._pipeline.inflater if targets.edges[1] >= INFLATED_TOGETHER else None
        self._way = self._inflater.choose() if self._inflater else 0
        self._inflate = self._inflater and self._inflater.compiled(self._way)
        self._done: list[tuple[_Pass, float, float]] = []

    def load(self, number: int) -> bool:
        if (step := self._passes[number]) is None:
            return False
        began = perf_counter()
        if not self._read(*step.reads):
            return False
        reading, decoding = perf_counter() - began, 0.0
        if step.streams or step.shuffled:
            self._turns.get()
            try:
                began = perf_counter()
                if not self._decode(step):
                    return False
                decoding = perf_counter() - began
            finally:
                self._turns.put(None)
        self._done.append((step, reading, decoding))
        return True

    def finish(self, tally: Tally) -> None:
        for step, reading, decoding in self._done:
            count = len(step.reads[0])
            tally.reads += count
            tally.bytes_read += step.stored_bytes
            tally.chunks_decoded += count
            tally.bytes_decoded += count * self._nbytes
            tally.read_seconds += reading
            tally.decode_seconds += decoding
        if self._inflater and self._done:
            cost = min(seconds / step.stored_bytes for step, _, seconds in self._done)
            self._inflater.record(self._way, cost)

    def _decode(self, step: _Pass) -> bool:
        decode: Callable[..., Any] = self._pipeline.decode  # type: ignore[assignment]
        done = self._inflate(step.streams, step.outs) if self._inflate else ()
        try:
            for at, stream in enumerate(step.streams):
                if (
                    not (done and done[at])
                    and len(decode(stream, out=step.outs[at])) != self._nbytes
                ):
                    return False
        except (*codec.FAULTS, codec.UnusualError):
            return False
        for planes, out in step.shuffled:
            filters.unshuffle(planes, out, self._pipeline.shuffled)
        return True

    def _plan(self, layout: Layout, index: ChunkIndex, targets: Targets) -> list[_Pass | None]:
        pipeline, nbytes, edges = self._pipeline, self._nbytes, targets.edges
        starts, sizes, masks = index.entries(targets.numbers)
        sound = (masks == 0) & (starts >= 0) & (sizes <= layout.file.size - starts)
        sound &= (sizes > 0) & (sizes <= pipeline.limit) if pipeline.decode else sizes == nbytes
        sizes *= sound
        firsts = edges[:-1].repeat(np.diff(edges))
        memory, places = targets.memory, targets.places
        if pipeline.shuffled:
            places = (np.arange(len(firsts)) - firsts) * nbytes
            memory = np.empty(places.max() + nbytes, np.uint8)

        # Within each pass, chunks are read and decoded in the order of the file.
        order = np.lexsort((starts, firsts))
        starts, sizes, places = starts[order], sizes[order], places[order]
        totals = offsets(sizes)
        buffer, inside, streams, outs = memory, places, [], []
        if pipeline.decode:
            inside = totals[:-1] - totals[firsts]
            buffer = np.empty(np.diff(totals[edges]).max(), np.uint8)
            source, target = buffer.data, memory.data
            streams = [source[a:b] for a, b in np.stack([inside, inside + sizes], 1).tolist()]
            outs = [target[place : place + nbytes] for place in places.tolist()]
        wholes = np.logical_and.reduceat(sound, edges[:-1]).tolist()
        return [
            _Pass(
                *((starts[a:b], sizes[a:b], inside[a:b], buffer), stored, streams[a:b], outs[a:b]),
                self._shuffled(memory, targets, a, b) if pipeline.shuffled else [],
            )
            if whole
            else None
            for (a, b), whole, stored in zip(
                pairwise(edges.tolist()), wholes, np.diff(totals[edges]).tolist(), strict=True
            )
        ]

    def _shuffled(
        self, planes: Array, targets: Targets, a: int, b: int
    ) -> list[tuple[Array, Array]]:
        nbytes, memory, places = self._nbytes, targets.memory, targets.places[a:b].tolist()
        planes = planes[: (b - a) * nbytes].reshape(-1, nbytes)
        if places == list(range(places[0], places[0] + planes.size, nbytes)):
            return [(planes, memory[places[0] :][: planes.size].reshape(planes.shape))]
        return [(each, memory[at : at + nbytes]) for each, at in zip(planes, places, strict=True)]
