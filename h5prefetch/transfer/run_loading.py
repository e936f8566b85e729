"""Loads the passes of one run in turn: into one buffer, or each chunk straight into its place."""

import contextlib
from collections.abc import Generator
from functools import partial

import numpy as np

from h5prefetch.chunks.grid import Out, as_bytes, chunk_at
from h5prefetch.errors import Error
from h5prefetch.model.arrays import Array, offsets
from h5prefetch.model.memory import Region
from h5prefetch.model.status import Tally
from h5prefetch.transfer.passes import PartUnits, Pass
from h5prefetch.transfer.planned import PlannedLoad, Targets
from h5prefetch.transfer.sharing import RecentChunks
from h5prefetch.transfer.store import Store

_FEWEST_PLANNED = 8
"""Working out fewer chunks beforehand costs more than it saves."""


class RunLoader:
    """`errors` gains those of units that fail. Their chunks then hold zeros."""

    def __init__(
        self, store: Store, run: PartUnits, tally: Tally, errors: dict[int, Error]
    ) -> None:
        self._store, self._run, self._tally, self._errors = store, run, tally, errors
        self._geometry = run.geometry
        self._counts = [len(step.numbers) for step in run.passes]

    def passes(self) -> Generator[Array, None, None]:
        """The chunks of each as they are stored, which last until the next."""
        geometry, counts = self._geometry, self._counts
        buffer = self._allocate(max(counts))
        places = np.concatenate(list(map(np.arange, counts))) * geometry.chunk_bytes
        views = [buffer[:count] for count in counts]
        with self._planned(as_bytes(buffer), places) as planned:
            for step, chunks in zip(self._run.passes, views, strict=True):
                if not (planned and planned.load(step.number)):
                    self._note(step, self._load(step.numbers, chunks))
                yield chunks

    def shared(self, recent: RecentChunks, step: Pass) -> Array:
        """The chunks of one pass, which other jobs may have decoded or may still need."""
        allocate = partial(self._allocate, len(step.numbers))
        chunks, errors = recent.get(self._run.layout, step.numbers, allocate, self._load)
        self._note(step, errors)
        return chunks

    def place(self, memory: Region, places: Array) -> None:
        """For units that are one chunk of finished rows each."""
        shape, dtype = self._geometry.block, self._geometry.dtype
        with self._planned(memory.bytes, places) as planned:
            for step in self._run.passes:
                if not (planned and planned.load(step.number)):
                    own = places[step.start : step.stop].tolist()
                    outs = [memory.array(place, shape, dtype) for place in own]
                    self._note(step, self._load(step.numbers, outs))

    def _allocate(self, count: int) -> Array:
        return np.empty((count, *self._geometry.chunk_shape), self._geometry.conversion.loaded)

    def _planned(
        self, memory: Array, places: Array
    ) -> contextlib.AbstractContextManager[PlannedLoad | None]:
        if len(places) < _FEWEST_PLANNED or self._geometry.contiguous:
            return contextlib.nullcontext()
        numbers = np.concatenate([step.numbers for step in self._run.passes])
        edges, nbytes = offsets(self._counts), self._geometry.chunk_bytes
        targets = Targets(numbers, edges, nbytes, memory, places)
        return self._store.planned(self._run.layout, targets, self._tally)

    def _load(self, numbers: Array, outs: Out) -> dict[int, Error]:
        shape = self._geometry.chunk_shape
        errors = self._store.load(self._run.layout, shape, numbers, outs, self._tally)
        for position in errors:
            # The buffer may hold another client's data.
            as_bytes(chunk_at(outs, position)).fill(0)
        return errors

    def _note(self, step: Pass, errors: dict[int, Error]) -> None:
        for position, error in errors.items():
            unit = self._run.units[step.start + position // len(step.columns)]
            self._errors.setdefault(int(unit), error)
