"""Decodes chunks with one call of `native/_decode.c`, and does for it whatever is unusual.

That is: reading what has no descriptor, filling in what was never written, asking h5py, and
wording errors. A chunk that fails holds zeros, since its buffer may hold another client's data.
"""

import math
from collections.abc import Iterable
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from h5prefetch.chunks import codec
from h5prefetch.chunks.grid import ChunkIndex, Shape, as_bytes, chunk_error, damage
from h5prefetch.chunks.sources import ChunkSource, ChunkSources
from h5prefetch.errors import DamagedError, Error
from h5prefetch.hdf5.catalog import ChunkIndexes
from h5prefetch.hdf5.requests import Workers
from h5prefetch.model import dtypes
from h5prefetch.model.arrays import Array, distinct, run_edges
from h5prefetch.model.layout import Layout
from h5prefetch.model.status import Tally
from h5prefetch.model.variable import REFERENCE
from h5prefetch.native import kernel
from h5prefetch.native.records import Chunk
from h5prefetch.planner import tuning
from h5prefetch.storage.reader import Reader
from h5prefetch.system.memory import Region
from h5prefetch.transfer.fallback import Fallback, number_references
from h5prefetch.transfer.reading import RunReader
from h5prefetch.transfer.virtual import VirtualBlocks

_NO_FILES: Array = np.empty(0, np.int64)


class InPlace(NamedTuple):
    """Where each chunk's values go, if they are not to pass through a buffer."""

    memory: Array
    places: Array


class Store:
    """Blocking, and safe to call from many threads."""

    def __init__(self, workers: Workers, reader: Reader, decoders: int = 0) -> None:
        """With `decoders`, only so many threads of the process decode at once. Others can read."""
        self.reader, self.workers = reader, workers
        self._indexes = ChunkIndexes(workers)
        if decoders:
            kernel.loops.set_decoders(decoders)

    def decode(
        self, layout: Layout, block: Shape, numbers: Array, out: Array, tally: Tally
    ) -> dict[int, Error]:
        """Write chunks into `out`, one after another, and give the errors by position.

        Parts outside the dataset hold anything. `ChunkSource` explains `block` and `out`'s type.
        """
        if not out.nbytes:
            return {}
        sources, part = (
            ChunkSources([ChunkSource(layout, block, out.dtype)]),
            np.zeros_like(numbers),
        )
        target = InPlace(as_bytes(out), np.arange(0, out.nbytes, out.nbytes // len(numbers)))
        chunks = Chunks(self, sources, part, numbers, tally)
        chunks.decode(tuning.UNIT_BYTES, (), target)
        return chunks.errors

    def index(self, layout: Layout) -> ChunkIndex | None:
        return self._indexes.get(layout)

    def ask(
        self, source: ChunkSource, numbers: list[int], outs: list[Array], tally: Tally
    ) -> dict[int, Error]:
        """For chunks that are not read from their own bytes. Gives the causes by position."""
        layout, block, dtype = source
        variable = dtypes.decode(layout.dtype).hasobject
        if variable and dtype == REFERENCE:
            number_references(layout.shape, block, numbers, outs)
            return {}
        # A reference does not say which source's heap it means, so those are left to h5py.
        if layout.storage == "virtual" and not variable:
            return VirtualBlocks(self.reader, self.decode, layout, tally).fill(block, numbers, outs)
        return Fallback(self.workers, layout, block, outs, tally).fill(numbers)

    def ranges(self, layout: Layout) -> tuple[Array, Array]:
        """The offsets and sizes of the bytes that are read directly."""
        if dtypes.decode(layout.dtype).hasobject:  # Its values may be anywhere.
            return np.array([0]), np.array([layout.file.size])
        if layout.storage == "chunked" and (index := self.index(layout)):
            return index.ranges
        nbytes = math.prod(layout.shape) * layout.itemsize
        return np.array([layout.offset]), np.array([nbytes * (layout.storage == "contiguous")])

    def forget(self, layouts: Iterable[Layout]) -> None:
        """Let these layouts' chunk indexes be dropped. A later job holds its index again."""
        for layout in layouts:
            self._indexes.forget([layout, *(box.source for box in layout.boxes)])


class Chunks:
    """One job's chunks, by part and number. `read`, `refused` and `supply` are the C's hooks."""

    def __init__(
        self, store: Store, sources: ChunkSources, part: Array, numbers: Array, tally: Tally
    ) -> None:
        self._store, self._sources, self._tally = store, sources, tally
        self._part, self._numbers = part, numbers
        self.records, self._codecs, self._causes = sources.locate(part, numbers, store.index)
        self.errors: dict[int, Error] = {}
        self.from_h5py: list[int] = []
        """Both by position."""

    def decode(self, pass_bytes: int, outputs: tuple[Any, ...], in_place: InPlace | None) -> None:
        records, sources, tally = self.records, self._sources, self._tally
        most = records.max(axis=0).tolist()
        pass_bytes = max(most[Chunk.NBYTES], min(pass_bytes, most[Chunk.NBYTES] * len(records)))
        if in_place:
            self.decoded, records[:, Chunk.AT] = in_place
        else:
            self.decoded = np.empty(pass_bytes, np.uint8)
        self._stored = np.empty(_staging_bytes(most, pass_bytes), np.uint8)
        way = sources.inflater.choose() if sources.inflater else 0
        numbers = [0] if len(sources.files) == 1 else distinct(records[:, Chunk.FILE]).tolist()
        with self._store.reader.descriptors([sources.files[each] for each in numbers]) as files:
            if files is not None:
                files[:, -1] = numbers
            held, stored = _NO_FILES if files is None else files, self._stored.data
            buffers = stored, self.decoded.data, bool(in_place), pass_bytes
            done = kernel.loops.decode(records, held, *buffers, self._codecs, way, outputs, self)
        reads, nbytes, count, decoded, reading, decoding, cost = done
        if sources.inflater and cost:
            sources.inflater.record(way, cost)
        tally.reads += reads
        tally.bytes_read += nbytes
        tally.chunks_decoded += count
        tally.bytes_decoded += decoded
        tally.read_seconds += reading
        tally.decode_seconds += decoding

    def read(self, first: int, stop: int) -> None:
        if first == 0 and stop < len(self.records):
            self._announce(self.records[self.records[:, Chunk.STATUS] == Chunk.SOUND])
        records = self.records[first:stop]
        sound, raw = records[:, Chunk.STATUS] == Chunk.SOUND, records[:, Chunk.STAGED] < 0
        self._read(first + (sound & raw).nonzero()[0], Chunk.AT, self.decoded)
        self._read(first + (sound & ~raw).nonzero()[0], Chunk.STAGED, self._stored)

    def refused(self, position: int, error: BaseException) -> None:
        if isinstance(error, codec.UnusualError):
            self.records[position, Chunk.STATUS] = Chunk.INDIRECT
        elif isinstance(error, codec.FAULTS):
            self._causes[position] = damage(error)
        else:
            raise error

    def supply(self, first: int, stop: int) -> None:
        positions = first + self.records[first:stop, Chunk.STATUS].nonzero()[0]
        for a, b in pairwise(run_edges(self._part[positions]).tolist()):
            self._supply(self._sources.parts[self._part[positions[a]]], positions[a:b].tolist())

    def _announce(self, records: Array) -> None:
        file, offsets, sizes = records[:, [Chunk.FILE, Chunk.OFFSET, Chunk.SIZE]].T
        for a, b in pairwise(run_edges(file).tolist()):
            self._store.reader.read_later(self._sources.files[file[a]], offsets[a:b], sizes[a:b])

    def _read(self, positions: Array, column: int, memory: Array) -> None:
        if not len(positions):
            return
        file, *reads = self.records[positions][:, [Chunk.FILE, Chunk.OFFSET, Chunk.SIZE, column]].T
        reader = RunReader(self._store.reader, self._sources.files, Tally())
        order = np.lexsort((reads[0], file))
        reader.read(file[order], [each[order] for each in reads], Region(memory))
        for number, error in reader.errors.items():
            failed = positions[file == number]
            if isinstance(error, DamagedError) and len(failed) > 1:
                for one in failed[:, None]:  # One bad sector must not fail its neighbours.
                    self._read(one, column, memory)
            else:
                self.records[failed, Chunk.STATUS] = Chunk.FAILED
                self._causes.update(dict.fromkeys(failed.tolist(), error))

    def _supply(self, source: ChunkSource, positions: list[int]) -> None:
        layout, block, dtype = source
        nbytes = math.prod(block) * dtype.itemsize
        lines = list(zip(positions, self.records[positions].tolist(), strict=True))
        indirect = {
            at: line[Chunk.AT] for at, line in lines if line[Chunk.STATUS] == Chunk.INDIRECT
        }
        if indirect:
            self._ask(source, list(indirect), indirect.values())
        for position, line in lines:
            status, at = line[Chunk.STATUS], line[Chunk.AT]
            if status == Chunk.IMPLAUSIBLE:
                offset, size = self.records[position, [Chunk.OFFSET, Chunk.SIZE]].view(np.uint64)
                self._causes[position] = damage(
                    f"the index gives {size} bytes at offset {offset} for a chunk of {nbytes} "
                    f"bytes, in a file of {layout.file.size}"
                )
            if cause := self._causes.get(position):
                number = int(self._numbers[position])
                self.errors[position] = chunk_error(layout, block, number, cause)
                self.decoded[at : at + nbytes] = 0
            elif status == Chunk.UNWRITTEN:
                self.decoded[at : at + nbytes] = _filled(layout.fill, nbytes)

    def _ask(self, source: ChunkSource, positions: list[int], places: Iterable[int]) -> None:
        outs: list[Array] = [
            np.ndarray(source.block, source.dtype, self.decoded, at) for at in places
        ]
        try:
            causes = self._store.ask(source, self._numbers[positions].tolist(), outs, self._tally)
        except Error as error:
            causes = dict.fromkeys(range(len(positions)), error)
        self._causes.update({positions[at]: cause for at, cause in causes.items()})
        if source.layout.storage != "virtual":
            self.from_h5py += positions


def _filled(fill: bytes, nbytes: int) -> Array | int:
    return np.frombuffer(fill * (nbytes // len(fill)), np.uint8) if fill else 0


def _staging_bytes(most: list[int], pass_bytes: int) -> int:
    """`most` has the largest of each column. A size that a damaged index gave allocates nothing."""
    coded, shuffled = most[Chunk.CODEC] >= 0, most[Chunk.SHUFFLED] > 0
    if not (coded or shuffled):
        return 0
    largest = min(most[Chunk.SIZE], most[Chunk.LIMIT])
    stored = max(largest, pass_bytes + pass_bytes // 64)  # What does not compress grows a little.
    return stored + pass_bytes * (coded and shuffled)
