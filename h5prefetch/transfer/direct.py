"""Loads chunks from the file's own bytes, without h5py.

Whatever runs here for each chunk holds the GIL, and so caps the daemon's rate however many cores
it has. Hence the flat loops.
"""

import math
import time
from collections.abc import Sequence
from queue import SimpleQueue
from typing import Any

import numpy as np
from numpy.typing import NDArray

from h5prefetch.chunks import codec, filters
from h5prefetch.chunks.grid import Out, Shape, as_bytes, damage
from h5prefetch.chunks.index import ChunkIndex, Entry
from h5prefetch.errors import DamagedError, Error
from h5prefetch.model.layout import INFLATED_TOGETHER, Layout
from h5prefetch.model.status import Tally
from h5prefetch.storage.reader import Reader

_GAP_BYTES = 8192
"""Reading through a gap this small, such as a node of the index, beats a second read."""

Turns = SimpleQueue[None]
"""Holds an item for each thread that may still start decoding. A `Semaphore` is far slower."""


class DirectLoad:
    """One call of `Store.load`. `errors` gathers the causes, by position."""

    def __init__(
        self, reader: Reader, layout: Layout, block: Shape, out: Out, tally: Tally
    ) -> None:
        self.errors: dict[int, Error] = {}
        self.unusual: list[int] = []
        """The positions of chunks that are left to HDF5."""
        self._reader = reader
        self._layout = layout
        self._block = block
        self._tally = tally
        self._itemsize = layout.itemsize
        self._nbytes = math.prod(block) * self._itemsize
        self._chunks: Any  # Indexed by position, it gives a chunk's bytes.
        if isinstance(out, np.ndarray):
            self._chunks = as_bytes(out).reshape(len(out), self._nbytes)
        else:
            self._chunks = [as_bytes(chunk) for chunk in out]

    def contiguous(self, numbers: NDArray[np.int64]) -> None:
        shape, nbytes = self._layout.shape, self._nbytes
        # Chunks restart at each line: the span of the axis that they cut, with the axes after it.
        axis = max((i for i, step in enumerate(self._block) if step != shape[i]), default=0)
        line = math.prod(shape[axis:]) * self._itemsize
        per_line, base = -(-line // nbytes), self._layout.offset
        entries = []
        for position, number in enumerate(numbers.tolist()):
            start = number % per_line * nbytes
            size = nbytes if start + nbytes <= line else line - start
            entries.append((base + number // per_line * line + start, size, 0, position))
        entries.sort()
        self._read_in_place(entries, self._chunks)

    def chunked(self, index: ChunkIndex, numbers: NDArray[np.int64], decoders: Turns) -> None:
        entries, unwritten = index.find(numbers)
        if unwritten:
            self._fill(unwritten)
        masks = {entry[2] for entry in entries}
        for mask in masks:
            alike = entries if len(masks) == 1 else [e for e in entries if e[2] == mask]
            pipeline = filters.pipeline(self._layout.filters, mask, self._nbytes)
            self._load_chunks(self._plausible(alike, pipeline), pipeline, decoders)
        decoded = len(entries) - len(self.errors) - len(self.unusual)
        self._tally.chunks_decoded += decoded
        self._tally.bytes_decoded += decoded * self._nbytes

    def _fill(self, positions: list[int]) -> None:
        fill = self._layout.fill
        pattern = np.frombuffer(fill * (self._nbytes // len(fill)), np.uint8) if fill else 0
        if isinstance(self._chunks, np.ndarray):
            self._chunks[positions] = pattern
        else:
            for position in positions:
                self._chunks[position][:] = pattern

    def _plausible(self, entries: list[Entry], pipeline: filters.Pipeline) -> list[Entry]:
        """Fail the entries that a damaged index gave, before anything is allocated for them."""
        least, most = 1 if pipeline.decode else self._nbytes, pipeline.limit
        end = self._layout.file.size
        sound = [e for e in entries if least <= e[1] <= most and e[0] + e[1] <= end]
        if len(sound) < len(entries):
            for offset, size, _, position in set(entries).difference(sound):
                self.errors[position] = damage(
                    f"the index gives {size} bytes at offset {offset} for a chunk of "
                    f"{self._nbytes} bytes, in a file of {end}"
                )
        return sound

    def _load_chunks(
        self, entries: list[Entry], pipeline: filters.Pipeline, decoders: Turns
    ) -> None:
        targets = self._chunks
        if pipeline.shuffled:
            targets = np.empty((len(self._chunks), self._nbytes), np.uint8)
        stored: list[memoryview] = []
        if pipeline.decode is None:
            self._read_in_place(entries, targets)
            if not pipeline.shuffled:
                return
        else:
            stored = self._read_stored(entries)
        decoders.get()
        try:
            started = time.perf_counter()
            if pipeline.decode is not None:
                self._decode(pipeline, entries, stored, targets)
            if pipeline.shuffled:
                self._unshuffle(entries, targets, pipeline.shuffled)
            self._tally.decode_seconds += time.perf_counter() - started
        finally:
            decoders.put(None)

    def _decode(
        self, pipeline: filters.Pipeline, entries: list[Entry], stored: list[Any], targets: Any
    ) -> None:
        nbytes, errors, decode = self._nbytes, self.errors, pipeline.decode
        positions = [entry[3] for entry in entries]
        if errors:
            stored = [data for data, at in zip(stored, positions, strict=True) if at not in errors]
            positions = [at for at in positions if at not in errors]
        outs = [targets[at] for at in positions]

        def decode_one(index: int) -> None:
            assert decode is not None
            try:
                if (length := len(decode(stored[index], out=outs[index]))) != nbytes:
                    raise ValueError(f"it decodes to {length} bytes instead of {nbytes}")
            except codec.FAULTS as error:
                errors[positions[index]] = damage(error)
            except codec.UnusualError:
                self.unusual.append(positions[index])

        if pipeline.inflater and len(stored) >= INFLATED_TOGETHER:
            pipeline.inflater.run(stored, outs, decode_one)
        else:
            for index in range(len(stored)):
                decode_one(index)

    def _unshuffle(self, entries: list[Entry], planes: filters.Bytes, size: int) -> None:
        if isinstance(self._chunks, np.ndarray) and len(entries) == len(planes):
            filters.unshuffle(planes, self._chunks, size)
        else:
            for _, _, _, position in entries:
                filters.unshuffle(planes[position], self._chunks[position], size)

    def _read_in_place(self, entries: list[Entry], targets: Any) -> None:
        nbytes = self._nbytes
        buffers = [
            targets[position] if size == nbytes else targets[position][:size]
            for _, size, _, position in entries
        ]
        self._read([entry[0] for entry in entries], buffers, entries, buffers)

    def _read_stored(self, entries: list[Entry]) -> list[memoryview]:
        """Each chunk's stored bytes. Neighbours in the file are read together."""
        offsets: list[int] = []  # Of each run, in the file.
        bounds: list[int] = []  # Of each run, in the buffer.
        spans = []
        end, used = -_GAP_BYTES - 1, 0
        for offset, size, _, _ in entries:
            gap = offset - end
            if gap == 0 or (0 < gap <= _GAP_BYTES and gap <= size):
                used += gap
            else:
                offsets.append(offset)
                bounds.append(used)
            spans.append(slice(used, used + size))
            end = offset + size
            used += size
        buffer = np.empty(used, np.uint8)
        view, ends = buffer.data, [*bounds[1:], used]
        stored = [view[span] for span in spans]
        if len(offsets) < 2 or not self._read_at_once(offsets, bounds, ends, buffer):
            runs = [view[a:b] for a, b in zip(bounds, ends, strict=False)]
            self._read(offsets, runs, entries, stored)
        return stored

    def _read_at_once(
        self, offsets: list[int], starts: list[int], ends: list[int], buffer: filters.Bytes
    ) -> bool:
        """One turn at the GIL for all runs. If this says False, `_read` tells what is wrong."""
        began, reads = time.perf_counter(), np.array([offsets, ends, starts], np.int64)
        reads[1] -= reads[2]
        if not self._reader.read_many([self._layout.file], [0, len(offsets)], reads, buffer):
            return False
        self._count_reads(began, len(offsets), len(buffer))
        return True

    def _read(
        self, offsets: list[int], runs: Sequence[Any], entries: list[Entry], places: Sequence[Any]
    ) -> None:
        """Read `runs`, which cover the `places` of `entries`."""
        file, started = self._layout.file, time.perf_counter()
        try:
            self._reader.read(file, offsets, runs)
        except DamagedError:
            # One bad sector must not fail its neighbours.
            for (offset, _, _, position), place in zip(entries, places, strict=True):
                try:
                    self._reader.read(file, [offset], [place])
                except DamagedError as error:
                    self.errors[position] = error
        self._count_reads(started, len(runs), sum(map(len, runs)))

    def _count_reads(self, began: float, reads: int, nbytes: int) -> None:
        self._tally.read_seconds += time.perf_counter() - began
        self._tally.reads += reads
        self._tally.bytes_read += nbytes
