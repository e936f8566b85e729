"""Fields that take different things from the same chunks: other channels, members or types.

Each has units and cached rows of its own, but all have the same bands. So when a round decodes some
bands for one lane, the jobs of its *siblings* for those bands become *companions* of that round's
jobs: they run on the same thread at the same time, and are served from the same decoded chunks.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from h5prefetch.model.arrays import Array, distinct, find, ranges, run_edges
from h5prefetch.planner.geometry import Geometry
from h5prefetch.planner.table import Table


def find_siblings(tables: Sequence[Table]) -> list[list[int]]:
    """For each table, the places of its siblings."""
    groups = defaultdict(list)
    for place, table in enumerate(tables):
        if table.units:
            groups[tuple(part.layout for part in table.parts)].append(place)
    result: list[list[int]] = [[] for _ in tables]
    for group in groups.values():
        for count, a in enumerate(group):
            for b in (each for each in group[:count] if _share_chunks(tables[a], tables[each])):
                result[a].append(b)
                result[b].append(a)
    return result


def _share_chunks(a: Table, b: Table) -> bool:
    if a.parts[0].key == b.parts[0].key:
        return False  # These have the very same units.
    pairs = _geometries(a, b)
    # Finished rows of a contiguous dataset are read straight into their places.
    if any(_grid(x) != _grid(y) or (x.contiguous and (x.plain or y.plain)) for x, y in pairs):
        return False
    return any(x.units and np.isin(x.column_chunks, y.column_chunks).any() for x, y in pairs)


def _geometries(a: Table, b: Table) -> set[tuple[Geometry, Geometry]]:
    return {(x.geometry, y.geometry) for x, y in zip(a.parts, b.parts, strict=True)}


def _grid(geometry: Geometry) -> object:
    return geometry.cut.axes, geometry.chunk_shape, geometry.conversion.loaded, geometry.units > 0


class Leaders:
    """Which of a round's jobs decodes the chunks of a sibling's unit."""

    def __init__(self, table: Table, jobs: Sequence[Array]) -> None:
        """`jobs` has each one's units."""
        self._table, units = table, np.concatenate(jobs)
        order = units.argsort()
        self._units = units[order]
        self._jobs = np.arange(len(jobs)).repeat([len(each) for each in jobs])[order]

    def units_of(self, sibling: Table) -> Array:
        """Those that lie in the round's bands and have a job to go with, job by job."""
        part, band, _ = self._table.bands_of(self._units)
        heads = distinct(sibling.first_unit[part] + band * sibling.band_units[part])
        units = ranges(heads, sibling.band_units[sibling.part_of_unit(heads)])
        jobs = self.jobs_of(sibling, units)
        return units[jobs >= 0][jobs[jobs >= 0].argsort(kind="stable")]

    def jobs_of(self, sibling: Table, units: Array) -> Array:
        """For each unit, the job that has its first chunk or the nearest before, or else -1."""
        table, (part, band, inside) = self._table, sibling.bands_of(units)
        own = table.first_unit[part] + band * table.band_units[part]
        for a, b in pairwise(run_edges(part).tolist()) if table.most_band_units > 1 else ():
            ours, theirs = table.parts[part[a]].geometry, sibling.parts[part[a]].geometry
            chunks = theirs.column_chunks[inside[a:b] * theirs.unit_columns]
            columns = (ours.column_chunks.searchsorted(chunks, "right") - 1).clip(0)
            own[a:b] += columns // ours.unit_columns
        position, found = find(self._units, own)
        return np.where(found, self._jobs.take(position, mode="clip"), -1)
