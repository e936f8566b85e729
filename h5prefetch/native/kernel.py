"""The compiled loops of the C files."""

import importlib
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from h5prefetch.model.arrays import Array


class Kernel(Protocol):
    """Each holds no GIL while it runs. Offsets are in bytes, as C-contiguous int64 arrays."""

    def open(self, paths: bytes, descriptors: Array, /) -> None:
        """Fill in `descriptors`, with -1 for what does not open or is not a regular file.

        Each path ends with a zero byte.
        """

    def read(
        self,
        files: Array,
        offsets: Array,
        sizes: Array,
        places: Array,
        memory: Array,
        cast: int = 0,
        /,
    ) -> bool:
        """False if a read fails or a file has changed.

        Each line of `files` is a descriptor, the size and the ctime that it should
        have, and how many of the reads are its own. A size of -1 asks for no check. `cast` is
        from `records.cast_code`, and `sizes` count the bytes in the file.
        """

    def set_depth(self, depth: int, /) -> None:
        """How many reads the process keeps in flight, over all calls, while storage is slow."""

    def copy(
        self, source: Array, starts: Array, target: Array, places: Array, sizes: Array, /
    ) -> None:
        """Copy runs, each of its own size, or all of the only one."""

    def locate_blocks(self, seed: int, where: Array, /, *wanted: Array) -> tuple[bytes, int]:
        """A line of `runs.Blocks` for each slice of some blocks, and their bytes. It keeps the GIL.

        `where` has a descriptor and two offsets for each strip. If one has none, the bytes are -1.
        `wanted` is where a row is cut into slices, then each block's band, number there and place,
        and last the two `DiskLayout.block_sizes`.
        """

    def read_blocks(
        self, blocks: Array | bytes, memory: Array, outputs: tuple[Any, ...], /
    ) -> float:
        """Read and verify each line of `runs.Blocks`. Gives the seconds that reading took.

        With `outputs`, which each have the first five arguments of `place`, the memory is a buffer.
        A pass then begins at each line whose place is 0, and is followed by the links of its lines.
        This and the next three raise OSError.
        """

    def write_blocks(self, blocks: Array, memory: Array, /) -> None:
        """Write each line and its checksums. Their bytes lie end to end, whatever their places."""

    def write_slab(
        self,
        descriptor: int,
        offset: int,
        rows: int,
        group_rows: int,
        row_bytes: int,
        start: int,
        width: int,
        memory: Array,
        sums: Array,
        /,
    ) -> None:
        """Write `width` bytes a row of the strip at `offset`, and note each group's checksum.

        Within a group they lie end to end, after the `start` bytes a row of the slabs before.
        """

    def arrange(
        self, group: Array, edges: Array, sums: Array, forms: Array, links: Array, /
    ) -> None:
        """Read a group's slabs, verify them, put its rows in order, and write it as that one line.

        The slabs lie between `edges` in a row. Each link is a column of the slab that it names.
        """

    def place(
        self,
        forms: Array,
        links: Array,
        positions: Array,
        places: Array,
        memory: Array,
        source: Array,
        /,
    ) -> None:
        """Copy what each `records.Link` says, from blocks in `source`."""

    def list_runs(
        self,
        forms: Array,
        links: Array,
        positions: Array,
        places: Array,
        memory: Array,
        lines: Array,
        flush: Callable[[int], None],
        /,
    ) -> None:
        """As `place` for boxes in files, but only zeros are written. The rest is left to `flush`.

        It is told how many runs `lines` has: the links, offsets, sizes and places, a line of each.
        """

    def pack(
        self,
        units: Array,
        positions: Array,
        places: Array,
        step: int,
        position_bytes: int,
        place_bytes: int,
        /,
    ) -> bytearray:
        """A plan: pieces sorted by unit, with each number's low bytes. Places count steps."""

    def claim(
        self, plans: tuple[Any, ...], heads: Array, firsts: Array, ends: Array, width: int, /
    ) -> bytearray:
        """The places and then the positions that some bands have in plans from `pack`.

        The bands have the ascending first units `heads`, and each is looked for from its plan in
        `firsts` on. `ends` learns where each one's pieces end. A position has `width` bytes.
        """

    def can_cast(self, code: int, /) -> bool: ...

    def decode(
        self,
        chunks: Array,
        files: Array,
        stored: memoryview,
        decoded: memoryview,
        in_place: bool,
        pass_bytes: int,
        codecs: list[Any],
        way: int,
        outputs: tuple[Any, ...],
        hooks: Any,
        /,
    ) -> tuple[int, int, int, int, float, float, float]:
        """Read, decode and place each `records.Chunk`, and leave its status there.

        Args:
            files: As for `read`, in ascending order, but each line ends with the file's number.
            in_place: Whether the chunks say where in `decoded` they go.
            way: From `Inflater.choose`.
            outputs: Each has the first five arguments of `place`, with links in the order of their
                chunks. Then None or `convert(first, stop)`, which gives the source for that range
                of links, and None or `flush()`.
            hooks: Has `read(first, stop)` for chunks that `files` does not serve,
                `refused(chunk, error)` for what a codec raises, and `supply(first, stop)` for a
                pass with chunks that are not sound.

        Returns:
            Reads and their bytes, decodes and their bytes, the seconds of both, and the least
            time for a stored byte in any pass.
        """

    def set_decoders(self, count: int, /) -> None:
        """How many threads may decode at once, or 0 for any number. None may be decoding."""

    def unshuffle(self, planes: Array, out: Array, chunk_bytes: int, item_bytes: int, /) -> None:
        """Undo HDF5's shuffle filter on chunks that lie end to end."""

    def unshuffle_bits(self, planes: Any, out: Any, count: int, item_bytes: int, /) -> None:
        """As `imagecodecs.bitshuffle_decode`, for whole groups of 8 items in blocks of `count`."""

    def walk_heaps(
        self, data: Array, lines: Array, indexes: Array, starts: Array, sizes: Array, /
    ) -> None:
        """Note the start in the file, and the size, of each wanted object with a header in `data`.

        Each line is a stretch of one heap: its place in `data` and its length, its offset in the
        file, the range of that heap's sorted `indexes`, and how many of those are still to be
        found. Offset and count are moved on. `starts` is negative for objects not yet found.
        """

    def permute(self, values: Array, tables: Array, length: int, bits: int, /) -> None:
        """Put values below `length` through the network of `order/permutation.py`, in place.

        Each line of `tables` is a pair of rounds, as uint32: by the low `bits`, then by the rest.
        """

    def inflate(
        self, streams: Sequence[Any], outs: Sequence[Any], few_matches: bool, /
    ) -> list[bool]:
        """Inflate those zlib streams that suit `_inflate.c`, and say which they were.

        Each has then filled its buffer exactly. The other buffers hold anything.
        """


loops: Kernel = importlib.import_module("h5prefetch.native._kernel")
