"""The compiled loops of the C files."""

import importlib
from collections.abc import Sequence
from typing import Any, Protocol

from h5prefetch.model.arrays import Array


class Loops(Protocol):
    """Each holds no GIL while it runs. Offsets are in bytes, as C-contiguous int64 arrays."""

    def open(self, paths: bytes, descriptors: Array, /) -> None:
        """Fill in `descriptors`, with -1 for what does not open or is not a regular file.

        Each path ends with a zero byte.
        """

    def read(
        self, files: Array, offsets: Array, sizes: Array, places: Array, memory: Array, /
    ) -> bool:
        """False if a read fails or a file has changed.

        Each line of `files` is a descriptor, the size and the ctime that it should
        have, and how many of the reads are its own. A size of -1 asks for no check.
        """

    def set_depth(self, depth: int, /) -> None:
        """How many reads the process keeps in flight, over all calls, while storage is slow."""

    def copy(
        self, source: Array, starts: Array, target: Array, places: Array, sizes: Array, /
    ) -> None:
        """Copy runs, each of its own size."""

    def checksums(self, memory: Array, places: Array, sizes: Array, sums: Array, /) -> None:
        """Replace each seed in `sums` by its run's checksum."""

    def list_runs(self, boxes: Array, rank: int, skip: int, out: Array, /) -> None:
        """Fill `out` with starts, sizes and places. `boxes` are the lines of `strided.Boxes`.

        The first `skip` runs of the first box are left out.
        """

    def write(
        self, descriptor: int, offsets: Array, sizes: Array, places: Array, memory: Array, /
    ) -> None:
        """Write runs of `memory` to a file. Raises OSError."""

    def scatter(
        self,
        chunks: Array,
        starts: Array,
        memory: Array,
        places: Array,
        lengths: Array,
        table: Array,
        item_bytes: int,
        first_column: int,
        columns: int,
        chunk_bytes: int,
        /,
    ) -> None:
        """Copy each row's piece of each column. `lengths` and `table` are `Geometry.strides`."""

    def unshuffle(self, planes: Array, out: Array, chunk_bytes: int, item_bytes: int, /) -> None:
        """Undo HDF5's shuffle filter on chunks that lie end to end."""

    def unshuffle_bits(self, planes: Any, out: Any, count: int, item_bytes: int, /) -> None:
        """As `imagecodecs.bitshuffle_decode`, for whole groups of 8 items in blocks of `count`."""

    def walk_heaps(
        self, data: Array, lines: Array, indexes: Array, starts: Array, sizes: Array, /
    ) -> None:
        """As `heaps.walk`."""

    def inflate(
        self, streams: Sequence[Any], outs: Sequence[Any], few_matches: bool, /
    ) -> list[bool]:
        """Inflate those zlib streams that suit `_inflate.c`, and say which they were.

        Each has then filled its buffer exactly. The other buffers hold anything.
        """


try:
    loops: Loops = importlib.import_module("h5prefetch.native._kernel")
except ImportError:
    loops = None  # type: ignore[assignment]
