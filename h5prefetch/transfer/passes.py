"""Cuts a job's units into passes that fit a decoding buffer."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from h5prefetch.model.arrays import Array
from h5prefetch.planner.table import TablePart


class Pass(NamedTuple):
    """The same columns of the run's units from `start` to `stop`."""

    number: int
    start: int
    stop: int
    columns: range
    numbers: Array
    """In the chunk grid, band by band."""


class PartUnits:
    """Sorted units of one part."""

    def __init__(self, part: TablePart, units: Array, pass_bytes: int) -> None:
        geometry = self.geometry = part.geometry
        self.layout, self.units = part.layout, units
        bands, groups = np.divmod(units - part.first_unit, geometry.band_units)
        self.bands: list[int] = bands.tolist()
        self._groups: list[int] = groups.tolist()
        self._firsts = geometry.first_chunks(bands)[:, None]
        self._width = geometry.pass_chunks(pass_bytes)
        self.together = max(1, self._width // geometry.columns) if geometry.band_units == 1 else 1
        """How many units share a pass."""
        self._axes = (1, 0, *(axis + 2 for axis in geometry.cut.axes + geometry.cut.rest))
        self.passes = [Pass(number, *each) for number, each in enumerate(self._cut())]

    def _cut(self) -> Iterator[tuple[int, int, range, Array]]:
        geometry, width, count = self.geometry, self._width, len(self.bands)
        for start in range(0, count, self.together):
            stop = min(start + self.together, count)
            first = self._groups[start] * geometry.unit_columns
            end = min(geometry.columns, first + geometry.unit_columns)
            for low in range(first, end, width):
                high = min(low + width, end)
                numbers = self._firsts[start:stop] + geometry.column_chunks[low:high]
                yield start, stop, range(low, high), numbers.ravel()

    def sample_major(self, step: Pass, chunks: Array) -> Array:
        """A view of a pass's chunks with the axes column, band, the sample axes and the rest."""
        shape = (step.stop - step.start, len(step.columns), *self.geometry.block)
        return chunks.reshape(shape).transpose(self._axes)
