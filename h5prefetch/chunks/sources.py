"""Where the chunks of some datasets are stored and how they are decoded, as `Chunk` records."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from h5prefetch.chunks import filters
from h5prefetch.chunks.codec import Codec
from h5prefetch.chunks.grid import UNWRITTEN, ChunkIndex, Shape
from h5prefetch.errors import Error
from h5prefetch.model.arrays import Array, offsets, run_edges
from h5prefetch.model.layout import Layout, Stamp
from h5prefetch.native.records import Chunk

_CONTIGUOUS, _LISTED, _INDEXED, _INDIRECT = range(4)
"""How a dataset's chunks are found. Those of a small one are listed in its layout."""


class ChunkSource(NamedTuple):
    layout: Layout
    block: Shape
    """`layout.chunks` if there are any, and otherwise one run of elements: `(1, ..., 1, k, whole,
    ..., whole)`."""
    dtype: np.dtype[Any]
    """In the stored byte order. For a variable-length type: references, or its fixed members."""


class LocatedChunks(NamedTuple):
    records: Array
    codecs: list[Codec]
    errors: dict[int, Error]
    """By position."""


class ChunkSources:
    def __init__(self, sources: Sequence[ChunkSource]) -> None:
        self.parts = sources
        self.inflater: filters.Inflater | None = None
        self._codecs: list[Codec] = []
        files: dict[Stamp, int] = {}
        kinds: dict[Any, tuple[int, ...]] = {}
        records, ways, lines = [], [], []
        for layout, block, dtype in sources:
            key = layout.filters, layout.storage, layout.shape, block, dtype.itemsize
            if key not in kinds:
                kinds[key] = self._describe(layout, block, dtype.itemsize)
            line, *decoding = kinds[key]
            file = files.setdefault(layout.file, len(files))
            status = Chunk.INDIRECT if (way := _way(layout)) == _INDIRECT else Chunk.SOUND
            records.append((file, layout.file.size, *decoding, layout.offset, 0, 0, 0, status))
            ways.append(way)
            lines.append(line)
        self.files = list(files)
        self._records, self._lines = np.array(records, np.int64), np.array(lines, np.int64)
        self._ways, self._used_ways = np.array(ways), set(ways) - {_INDIRECT}
        listed = [source.layout.chunk_extents for source in sources]
        self._extents = np.frombuffer(b"".join(listed), np.int64).reshape(-1, 2)
        self._first_extent = offsets([len(each) // 16 for each in listed])

    def locate(
        self, part: Array, numbers: Array, index_of: Callable[[Layout], ChunkIndex | None]
    ) -> LocatedChunks:
        """For chunks by their row-major numbers. Those of one part follow each other."""
        located = LocatedChunks(self._records.take(part, axis=0), self._codecs.copy(), {})
        records = located.records
        for way in self._used_ways:
            at = (self._ways.take(part) == way).nonzero()[0]
            if way == _CONTIGUOUS:
                self._locate_blocks(records, at, part[at], numbers[at])
            elif way == _LISTED:
                extents = self._extents[self._first_extent[part[at]] + numbers[at]]
                records[at, Chunk.OFFSET : Chunk.SIZE + 1] = extents
            else:
                for a, b in pairwise(run_edges(part[at]).tolist()):
                    cut = slice(at[a], at[b - 1] + 1)
                    self._look_up(self.parts[part[cut.start]], numbers, cut, index_of, located)
        return located

    def _describe(self, layout: Layout, block: Shape, item_bytes: int) -> tuple[int, ...]:
        """The bytes of a line, and then a record's columns from `NBYTES` to `SHUFFLED`."""
        nbytes = math.prod(block) * item_bytes
        if layout.storage == "chunked":
            pipeline = filters.pipeline(layout.filters, 0, nbytes)
            self.inflater = self.inflater or pipeline.inflater
            return 0, nbytes, *_decoding(pipeline, self._codecs)
        # Blocks restart at each line: the span of the axis that they cut, with the axes after it.
        axis = max((i for i, step in enumerate(block) if step != layout.shape[i]), default=0)
        return math.prod(layout.shape[axis:]) * item_bytes, nbytes, Chunk.CONTIGUOUS, -1, 0, 0

    def _locate_blocks(self, records: Array, at: Array, part: Array, numbers: Array) -> None:
        line, nbytes = self._lines[part], records[at, Chunk.NBYTES]
        lines, block = np.divmod(numbers, -(-line // nbytes))
        records[at, Chunk.OFFSET] += lines * line + block * nbytes
        records[at, Chunk.SIZE] = np.minimum(nbytes, line - block * nbytes)

    def _look_up(
        self,
        source: ChunkSource,
        numbers: Array,
        cut: slice,
        index_of: Callable[[Layout], ChunkIndex | None],
        located: LocatedChunks,
    ) -> None:
        records = located.records[cut]
        try:
            index = index_of(source.layout)
        except Error as error:
            records[:, Chunk.STATUS] = Chunk.FAILED
            located.errors.update(dict.fromkeys(range(cut.start, cut.stop), error))
            return
        if index is None:
            records[:, Chunk.STATUS] = Chunk.INDIRECT
            return
        records[:, Chunk.OFFSET], records[:, Chunk.SIZE], masks = index.entries(numbers[cut])
        for mask in set(masks.tolist()) - {0}:
            if mask == UNWRITTEN:
                records[masks == mask, Chunk.STATUS] = Chunk.UNWRITTEN
                continue
            pipeline = filters.pipeline(source.layout.filters, mask, int(records[0, Chunk.NBYTES]))
            records[masks == mask, Chunk.LIMIT : Chunk.OFFSET] = _decoding(pipeline, located.codecs)


def _way(layout: Layout) -> int:
    if layout.storage == "chunked":
        return _LISTED if layout.chunk_extents else _INDEXED
    return _CONTIGUOUS if layout.storage == "contiguous" else _INDIRECT


def _decoding(pipeline: filters.Pipeline, codecs: list[Codec]) -> tuple[int, int, int, int]:
    """A record's columns from `LIMIT` to `SHUFFLED`. `codecs` gains the one that it names."""
    if pipeline.decode is None:
        return pipeline.limit, -1, 0, pipeline.shuffled
    codecs.append(pipeline.decode)
    return pipeline.limit, len(codecs) - 1, pipeline.inflater is not None, pipeline.shuffled
