"""Collects rows, in any order, into bands: the rows that share their chunks.

A band is compressed once it is full. Rewriting chunks for every stray row would take quadratic
time and leave the file full of dead space, so unfinished bands wait: a few in memory, and the
others in a nameless sparse file beside the output.
"""

import dataclasses
import tempfile
from typing import IO, Any

import numpy as np
import numpy.typing as npt

from h5prefetch.writing.batches import flat_bytes
from h5prefetch.writing.disk import read_all, write_all
from h5prefetch.writing.spec import OutputSpec

_MEMORY_BYTES = 16 << 20


@dataclasses.dataclass(slots=True)
class _Band:
    values: npt.NDArray[Any] | None
    """None for a band in the spill file."""
    received: int = 0
    """Repeats count too, so a band can seem full early. A later row then opens it again."""
    changed: bool = False


class OpenBands:
    """The unfinished bands of one dataset, by number."""

    def __init__(self, spec: OutputSpec, height: int, directory: str) -> None:
        self._spec = spec
        self._shape = (height, *spec.sample_shape)
        self._band_bytes = height * spec.row_bytes
        self._room = max(1, _MEMORY_BYTES // max(1, self._band_bytes))
        self._directory = directory
        self._spill: IO[bytes] | None = None
        self._bands: dict[int, _Band] = {}

    def __contains__(self, number: int) -> bool:
        return number in self._bands

    def open(self, number: int, stored: npt.NDArray[Any] | None) -> None:
        """Begin a band from the rows that the file has for it, or else from zeros."""
        values = np.zeros(self._shape, self._spec.dtype) if self._room else None
        self._room -= values is not None
        self._bands[number] = _Band(values)
        if stored is not None:
            self._place(number, 0, stored)

    def put(self, number: int, row: int, values: npt.NDArray[Any]) -> int:
        """Copy rows to a place within a band. Returns how many the band has now received."""
        band = self._bands[number]
        self._place(number, row, values)
        band.received += len(values)
        band.changed = True
        return band.received

    def take(self, number: int) -> npt.NDArray[Any]:
        """Close a band, and give its memory to the caller."""
        values = self._values(number)
        self._room += self._bands.pop(number).values is not None
        return values

    def changed(self) -> list[int]:
        return sorted(number for number, band in self._bands.items() if band.changed)

    def copy(self, number: int) -> npt.NDArray[Any]:
        """A band as it is now. It stays open, and counts as unchanged."""
        self._bands[number].changed = False
        return self._values(number).copy()

    def close(self) -> None:
        self._bands.clear()
        if self._spill is not None:
            self._spill.close()

    def _place(self, number: int, row: int, values: npt.NDArray[Any]) -> None:
        memory = self._bands[number].values
        if memory is not None:
            memory[row : row + len(values)] = values
        else:
            offset = number * self._band_bytes + row * self._spec.row_bytes
            write_all(self._spill_fd(), flat_bytes(values), offset)

    def _values(self, number: int) -> npt.NDArray[Any]:
        values = self._bands[number].values
        if values is None:
            values = np.empty(self._shape, self._spec.dtype)
            read_all(self._spill_fd(), flat_bytes(values), number * self._band_bytes)
        return values

    def _spill_fd(self) -> int:
        if self._spill is None:
            self._spill = tempfile.TemporaryFile(dir=self._directory)  # noqa: SIM115
        return self._spill.fileno()
