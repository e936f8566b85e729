"""A dataset whose chunks are compressed on threads, and handed to HDF5 ready made."""

import collections
import itertools
import os
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import numpy.typing as npt

from h5prefetch.system import machine
from h5prefetch.writing.bands import OpenBands
from h5prefetch.writing.batches import Rows, flat_bytes, runs
from h5prefetch.writing.output_file import OutputFile
from h5prefetch.writing.spec import OutputSpec

_MOST_THREADS = 16
_TASK_BYTES = 256 << 10
"""Small chunks share a task, so that the hop between threads is worth its cost."""

_Corner = tuple[int, ...]
_Chunks = list[tuple[_Corner, npt.NDArray[Any]]]
_Encoded = list[tuple[_Corner, Any, int]]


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
        return [(corner, *encode(flat_bytes(self._padded(part)))) for corner, part in chunks]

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
