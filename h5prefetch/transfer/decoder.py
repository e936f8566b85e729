"""Decodes units a few chunks at a time, and spreads each pass over its destinations."""

from collections.abc import Iterator, Sequence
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
from h5prefetch.transfer.spreading import Destination, spreader
from h5prefetch.transfer.store import Store

__all__ = ["Decoder", "Destination"]


class Decoder:
    """The state of one job. It runs on one thread, and holds one pass of chunks at a time."""

    def __init__(self, store: Store, pass_bytes: int, tally: Tally) -> None:
        self._store, self._pass_bytes, self._tally = store, pass_bytes, tally
        self.errors: dict[int, Error] = {}
        """By unit."""

    def visit(
        self,
        table: Table,
        units: Array,
        destinations: Sequence[Destination],
        saver: Saver | None = None,
    ) -> None:
        for _, run in self._runs(table, units):
            spreaders = [found for each in destinations if (found := spreader(run, each))]
            for step in run.passes():
                served = [each for each in spreaders if each.wants(step)]
                # What goes to the disk never passes through a slot, where a client could change it.
                if saver is None and len(served) == 1 and (outs := served[0].own_places(step)):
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

    def fill(self, table: Table, units: Array, addresses: Array, cache: Region) -> None:
        for first, run in self._runs(table, units):
            geometry, starts = run.geometry, addresses[first : first + len(run.units)].tolist()
            for step in run.passes():
                places = starts[step.start : step.stop]
                last = geometry.cached_band_shape(run.bands[step.stop - 1])
                if geometry.plain and last == geometry.band_shape:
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

    def _runs(self, table: Table, units: Array) -> Iterator[tuple[int, PartUnits]]:
        if len(table.parts) == 1:
            yield 0, PartUnits(table.parts[0], units, self._pass_bytes)
            return
        parts = table.part_of_unit(units)
        for first, end in pairwise(run_edges(parts).tolist()):
            yield first, PartUnits(table.parts[parts[first]], units[first:end], self._pass_bytes)

    def _decode(self, run: PartUnits, step: Pass) -> Array:
        conversion = run.geometry.conversion
        chunks = np.empty((len(step.numbers), *run.geometry.chunk_shape), conversion.loaded)
        self._load(run, step, chunks)
        return conversion.apply(chunks, run.layout.packing)

    def _load(self, run: PartUnits, step: Pass, outs: Array | list[Array]) -> None:
        shape = run.geometry.chunk_shape
        errors = self._store.load(run.layout, shape, step.numbers, outs, self._tally)
        for position, error in errors.items():
            self.errors.setdefault(
                int(run.units[step.start + position // len(step.columns)]), error
            )
            # The buffer may hold another client's data.
            out = outs[position] if isinstance(outs, list) else outs[position, ...]
            out.reshape(-1).view(np.uint8).fill(0)
