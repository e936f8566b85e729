"""Decodes units a few chunks at a time, and spreads each pass over its destinations."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise

from h5prefetch.errors import Error, UsageError
from h5prefetch.model.arrays import Array, run_edges
from h5prefetch.model.memory import Region
from h5prefetch.model.status import Tally
from h5prefetch.planner.table import Table
from h5prefetch.transfer import copies
from h5prefetch.transfer.passes import PartUnits, Pass
from h5prefetch.transfer.run_loading import RunLoader
from h5prefetch.transfer.saving import Saver
from h5prefetch.transfer.sharing import Passes, RecentChunks, take_turns
from h5prefetch.transfer.spreading import Destination, Spreader, spreader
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

    def visit(
        self,
        table: Table,
        units: Array,
        destinations: Sequence[Destination],
        saver: Saver | None = None,
    ) -> None:
        take_turns([self.visiting(table, units, destinations, saver)])

    def visiting(
        self,
        table: Table,
        units: Array,
        destinations: Sequence[Destination],
        saver: Saver | None = None,
    ) -> Passes:
        for part, _, run in self._runs(table, units):
            spreaders = [found for each in destinations if (found := spreader(run, each))]
            served = [[each for each in spreaders if each.wants(step)] for step in run.passes]
            # What goes to the disk never passes through a slot, where a client could change it.
            own = spreaders[0].own_places() if saver is None and len(spreaders) == 1 else None
            yield from self._decode(part, run, own, partial(self._serve, run, served, saver))

    def filling(self, table: Table, units: Array, addresses: Array, cache: Region) -> Passes:
        for part, first, run in self._runs(table, units):
            geometry, starts = run.geometry, addresses[first : first + len(run.units)]
            whole = geometry.cached_band_shape(run.bands[-1]) == geometry.band_shape
            own = (cache, starts) if geometry.plain and whole else None
            copy = partial(_copy_bands, run, starts.tolist(), cache)
            yield from self._decode(part, run, own, copy)

    def _decode(
        self,
        part: int,
        run: PartUnits,
        own: tuple[Region, Array] | None,
        use: Callable[[Pass, Array], None],
    ) -> Passes:
        """Decode chunks into their `own` places, or else give each pass of them to `use`."""
        loader, recent = RunLoader(self._store, run, self._tally, self.errors), self._recent
        if own and recent is None:
            loader.place(*own)
            return
        conversion, packing = run.geometry.conversion or None, run.layout.packing
        with contextlib.closing(loader.passes()) as passes:
            for step in run.passes:
                if recent is not None:
                    yield part, run.bands[step.start], int(step.numbers[0])
                chunks = next(passes) if recent is None else loader.shared(recent, step)
                try:
                    use(step, chunks if conversion is None else conversion.apply(chunks, packing))
                except (ValueError, OverflowError) as error:
                    self._fail_cast(run, step, error)
                del chunks

    def _serve(
        self,
        run: PartUnits,
        served: list[list[Spreader]],
        saver: Saver | None,
        step: Pass,
        chunks: Array,
    ) -> None:
        for each in served[step.number]:
            each.spread(step, chunks)
        if saver is not None:
            saver.save(run, step, chunks, self.errors)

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
        if len(table.parts) == 1 and len(units):
            yield 0, 0, PartUnits(table.parts[0], units, self._pass_bytes)
            return
        parts = table.part_of_unit(units)
        for first, end in pairwise(run_edges(parts).tolist()):
            part = int(parts[first])
            yield part, first, PartUnits(table.parts[part], units[first:end], self._pass_bytes)


def _copy_bands(
    run: PartUnits, addresses: list[int], cache: Region, step: Pass, chunks: Array
) -> None:
    copies.copy_bands(run, step, chunks, addresses[step.start : step.stop], cache)
