"""Decodes units a few chunks at a time, and spreads each pass over its destinations."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise

import numpy as np

from h5prefetch.errors import Error, UsageError
from h5prefetch.model.arrays import Array, run_edges
from h5prefetch.model.memory import Region
from h5prefetch.model.status import Tally
from h5prefetch.planner.table import Table
from h5prefetch.transfer import copies
from h5prefetch.transfer.passes import PartUnits, Pass
from h5prefetch.transfer.saving import Saver
from h5prefetch.transfer.sharing import Passes, RecentChunks, take_turns
from h5prefetch.transfer.spreading import Destination, spreader
from h5prefetch.transfer.store import Store

__all__ = ["Decoder", "Destination"]


class Decoder:
    """The state of one job. It runs on one thread, and holds one pass of chunks at a time."""

    def __init__(
        self, store: Store, pass_bytes: int, tally: Tally, recent: RecentChunks | None = None
    ) -> None:
        """`recent` is for a job that shares its chunks with others."""
        self._store, self._pass_bytes, self._tally, self._recent = store, pass_bytes, tally, recent
        self.errors: dict[int, Error] = {}
        """By unit."""

    def visit(self, table: Table, units: Array, destinations: Sequence[Destination]) -> None:
        take_turns([self.visiting(table, units, destinations)])

    def visiting(
        self,
        table: Table,
        units: Array,
        destinations: Sequence[Destination],
        saver: Saver | None = None,
    ) -> Passes:
        for part, _, run in self._runs(table, units):
            spreaders = [found for each in destinations if (found := spreader(run, each))]
            for step in run.passes():
                yield part, run.bands[step.start], int(step.numbers[0])
                served = [each for each in spreaders if each.wants(step)]
                # What goes to the disk never passes through a slot, where a client could change it.
                alone = saver is None and self._recent is None and len(served) == 1
                if alone and (outs := served[0].own_places(step)):
                    self._load(run, step, outs)
                    continue
                chunks = self._decode(run, step)
                try:
                    for each in served:
                        each.spread(step, chunks)
                    if saver is not None:
                        saver.save(run, step, chunks, self.errors)
                except (ValueError, OverflowError) as error:
                    self._fail_cast(run, step, error)
                del chunks

    def filling(self, table: Table, units: Array, addresses: Array, cache: Region) -> Passes:
        for part, first, run in self._runs(table, units):
            geometry, starts = run.geometry, addresses[first : first + len(run.units)].tolist()
            for step in run.passes():
                yield part, run.bands[step.start], int(step.numbers[0])
                places = starts[step.start : step.stop]
                last = geometry.cached_band_shape(run.bands[step.stop - 1])
                if geometry.plain and last == geometry.band_shape and self._recent is None:
                    shape = (len(places), *geometry.block)
                    self._load(run, step, cache.array(places[0], shape, geometry.dtype))
                    continue
                chunks = self._decode(run, step)
                try:
                    copies.copy_bands(run, step, chunks, places, cache)
                except (ValueError, OverflowError) as error:
                    self._fail_cast(run, step, error)
                del chunks

    def _fail_cast(self, run: PartUnits, step: Pass, error: Exception) -> None:
        """Only text, alone or in a compound, has values that NumPy refuses to cast."""
        stored, wanted = run.geometry.stored, run.geometry.dtype
        if stored == wanted or stored.kind not in "SV":
            raise error
        refusal = UsageError(
            f"{run.layout} is {stored}, which cannot be delivered as {wanted} ({error!s:.200}); "
            "leave out dtype, and convert it in a transform"
        )
        for unit in run.units[step.start : step.stop].tolist():
            self.errors.setdefault(unit, refusal)

    def _runs(self, table: Table, units: Array) -> Iterator[tuple[int, int, PartUnits]]:
        """Each with its part, and the place of its first unit."""
        if len(table.parts) == 1:
            yield 0, 0, PartUnits(table.parts[0], units, self._pass_bytes)
            return
        parts = table.part_of_unit(units)
        for first, end in pairwise(run_edges(parts).tolist()):
            part = int(parts[first])
            yield part, first, PartUnits(table.parts[part], units[first:end], self._pass_bytes)

    def _decode(self, run: PartUnits, step: Pass) -> Array:
        conversion = run.geometry.conversion
        shape = len(step.numbers), *run.geometry.chunk_shape
        allocate = partial(np.empty, shape, conversion.loaded)
        if self._recent is None:
            self._load(run, step, chunks := allocate())
        else:
            load = partial(self._load_chunks, run)
            chunks, errors = self._recent.get(run.layout, step.numbers, allocate, load)
            self._note(run, step, errors)
        return conversion.apply(chunks, run.layout.packing)

    def _load(self, run: PartUnits, step: Pass, outs: Array | list[Array]) -> None:
        self._note(run, step, self._load_chunks(run, step.numbers, outs))

    def _load_chunks(
        self, run: PartUnits, numbers: Array, outs: Array | list[Array]
    ) -> dict[int, Error]:
        errors = self._store.load(run.layout, run.geometry.chunk_shape, numbers, outs, self._tally)
        for position in errors:
            # The buffer may hold another client's data.
            out = outs[position] if isinstance(outs, list) else outs[position, ...]
            out.reshape(-1).view(np.uint8).fill(0)
        return errors

    def _note(self, run: PartUnits, step: Pass, errors: dict[int, Error]) -> None:
        for position, error in errors.items():
            unit = run.units[step.start + position // len(step.columns)]
            self.errors.setdefault(int(unit), error)
