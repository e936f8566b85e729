"""A dataset whose chunks are compressed on threads, and handed to HDF5 ready made.

Rows come in any order and are collected into bands: the rows that share their chunks. A band is
compressed once it is full. Rewriting chunks for every stray row would take quadratic time and leave
the file full of dead space, so unfinished bands wait: a few in memory, and the others in a sparse
temporary file beside the output.
"""

import collections
import dataclasses
import itertools
import os
import tempfile
from concurrent.futures import Future, ThreadPoolExecutor
from typing import IO, Any

import numpy as np
import numpy.typing as npt

from h5prefetch.chunks.grid import as_bytes
from h5prefetch.system import machine
from h5prefetch.writing.batches import Rows, runs
from h5prefetch.writing.disk import read_all, write_all
from h5prefetch.writing.output_file import OutputFile
from h5prefetch.writing.spec import OutputSpec

_MOST_THREADS = 16
_TASK_BYTES = 256 << 10
"""Small chunks share a task, so that the hop between threads is worth its cost."""

_Corner = tuple[int, ...]
_Chunks = list[tuple[_Corner, npt.NDArray[Any]]]
_Encoded = list[tuple[_Corner, Any, int]]

_MEMORY_BYTES = 16 << 20


class ChunkedSink:
    """Used by one thread, which stores the chunks in the order in which their bands filled."""

    def __init__(
        self, file: OutputFile, path: str, spec: OutputSpec, chunks: tuple[int, ...]
    ) -> None:
        self._file, self._path, self._spec, self._chunks = file, path, spec, chunks
        self._height = chunks[0]
        self._bands = OpenBands(spec, self._height, os.path.dirname(file.name))
        self._stored = bytearray()  # For each band, whether the file has it or soon will.
        self._end = spec.length or 0
        self._threads = min(_MOST_THREADS, machine.cores())
        self._pool = ThreadPoolExecutor(self._threads, "h5prefetch-compress")
        self._next_task: _Chunks = []
        self._next_bytes = 0
        # With each task, the number of rows that are whole once it has been stored.
        self._tasks: collections.deque[tuple[Future[_Encoded], int]] = collections.deque()
        self._whole = 0
        self._early: _Encoded = []  # Of a band that is not yet whole.
        file.replace(path, **spec.options())

    def put(self, rows: Rows, values: npt.NDArray[Any]) -> None:
        for row, start, stop in runs(rows, self._height):
            number, within = divmod(row, self._height)
            self._end = max(self._end, row + stop - start)
            if stop - start == self._height and number not in self._bands:
                self._store(number, values[start:stop].copy())
                continue
            if number not in self._bands:
                self._bands.open(number, self._read_back(number))
            if self._bands.put(number, within, values[start:stop]) >= self._rows_in(number):
                self._store(number, self._bands.take(number))

    def flush(self) -> None:
        for number in self._bands.changed():
            self._store(number, self._bands.copy(number))
        self._drain()
        self._file.commit()

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        self._tasks.clear()
        self._bands.close()

    def _rows_in(self, number: int) -> int:
        if self._spec.length is None:
            return self._height
        return min(self._height, self._spec.length - number * self._height)

    def _read_back(self, number: int) -> npt.NDArray[Any] | None:
        if number >= len(self._stored) or not self._stored[number]:
            return None
        self._drain()
        first = number * self._height
        with self._file.editing():
            return np.asarray(self._file.dataset(self._path)[first : first + self._height])

    def _store(self, number: int, band: npt.NDArray[Any]) -> None:
        """Queue a band's chunks. The band is theirs from now on."""
        self._stored.extend(bytes(max(0, number + 1 - len(self._stored))))
        self._stored[number] = True
        steps = self._chunks[1:]
        axes = zip(self._spec.sample_shape, steps, strict=True)
        for corner in itertools.product(*(range(0, size, step) for size, step in axes)):
            if self._next_bytes >= _TASK_BYTES:
                self._submit()
            box = (slice(at, at + step) for at, step in zip(corner, steps, strict=True))
            part = band[(slice(None), *box)]
            self._next_task.append(((number * self._height, *corner), part))
            self._next_bytes += max(part.nbytes, 1024)
        self._whole = max(self._whole, min(self._end, (number + 1) * self._height))
        if self._next_bytes >= _TASK_BYTES:
            self._submit()

    def _submit(self) -> None:
        chunks, self._next_task, self._next_bytes = self._next_task, [], 0
        try:
            future = self._pool.submit(self._encode, chunks)
        except RuntimeError:  # The pool takes no work once the interpreter has begun to exit.
            future = Future()
            future.set_result(self._encode(chunks))
        self._tasks.append((future, self._whole))
        while self._tasks and (len(self._tasks) > 2 * self._threads or self._tasks[0][0].done()):
            self._write_oldest()

    def _drain(self) -> None:
        self._submit()
        while self._tasks:
            self._write_oldest()

    def _encode(self, chunks: _Chunks) -> _Encoded:
        encode = self._spec.codec.encode
        return [(corner, *encode(as_bytes(self._padded(part)).data)) for corner, part in chunks]

    def _padded(self, part: npt.NDArray[Any]) -> npt.NDArray[Any]:
        if part.shape == self._chunks:
            return np.ascontiguousarray(part)
        chunk = np.zeros(self._chunks, part.dtype)
        chunk[tuple(map(slice, part.shape))] = part
        return chunk

    def _write_oldest(self) -> None:
        future, whole = self._tasks.popleft()
        encoded, self._early = self._early + future.result(), []
        with self._file.editing():
            dataset = self._file.dataset(self._path).id
            rows, *sample_shape = dataset.shape
            # Any writer may commit as soon as this block ends, so only whole rows are added.
            if whole > rows:
                dataset.set_extent((whole, *sample_shape))
            for corner, data, mask in encoded:
                if corner[0] < max(whole, rows):
                    dataset.write_direct_chunk(corner, data, mask)
                else:
                    self._early.append((corner, data, mask))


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
            write_all(self._spill_fd(), as_bytes(values), offset)

    def _values(self, number: int) -> npt.NDArray[Any]:
        values = self._bands[number].values
        if values is None:
            values = np.empty(self._shape, self._spec.dtype)
            read_all(self._spill_fd(), as_bytes(values).data, number * self._band_bytes)
        return values

    def _spill_fd(self) -> int:
        if self._spill is None:
            self._spill = tempfile.TemporaryFile(dir=self._directory)  # noqa: SIM115
        return self._spill.fileno()
