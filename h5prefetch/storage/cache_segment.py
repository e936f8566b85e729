"""One file of the disk cache: blocks and their checksums, and once it is published, an index.

Every read verifies every block, against a checksum that was taken before the block was written and
that is seeded by what the block is. So nothing has to be locked or synced to be safe: whatever a
kill, a lost write or another program does to a file is found out when it is read.
"""

import contextlib
import itertools
import os
import struct
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from h5prefetch.model.arrays import Array, lots, offsets, ranges
from h5prefetch.model.strips import MARK_BYTES
from h5prefetch.native import kernel, runs

_END = struct.Struct("<QQ")
"""The label's length and its checksum."""
_COPY_BYTES = 4 << 20
_numbers = itertools.count(1)


class Runs(NamedTuple):
    """Blocks in a file and in memory."""

    offsets: Array
    sizes: Array
    places: Array
    marks: Array
    """The offsets of their checksums."""
    seeds: Array

    def take(self, index: Array | slice) -> "Runs":
        return Runs(*(each[index] for each in self))


class Label(msgspec.Struct):
    about: str
    """What it holds, for a person."""
    index: bytes
    """Where, as int64. Only the writer's kind knows what the numbers mean."""


class Segment:
    """Safe to call from many threads. Every method raises OSError for any fault.

    It closes when the last reference goes, so no job can meet a descriptor that was reused.
    """

    def __init__(self, descriptor: int, path: str | None, size: int = 0, own: bool = True) -> None:
        weakref.finalize(self, os.close, descriptor)
        self.number, self.descriptor = next(_numbers), descriptor
        self.path = path
        """None for a temporary file."""
        self.size = size
        """Without the label."""
        self.own = own
        """Whether this daemon decoded it."""
        self.may_write: Callable[[], bool] = lambda: True
        self.damaged = self.cut = False
        """`cut` says that its space was given back, in part or whole."""
        self.read_bytes = self.reads = 0
        with contextlib.suppress(OSError):
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)

    def write(self, offsets: Array, sizes: Array, places: Array, memory: Array) -> None:
        """With no checksums, which the caller then has to keep."""
        if self.cut or not self.may_write():
            raise OSError("other programs are filling the disk")
        runs.write(self.descriptor, offsets, sizes, places, memory)

    def write_blocks(self, blocks: Runs, memory: Array) -> None:
        sums = runs.checksums(memory, blocks.places, blocks.sizes, blocks.seeds)
        self.write(blocks.offsets, blocks.sizes, blocks.places, memory)
        sizes, places = np.full(len(sums), MARK_BYTES), np.arange(0, sums.nbytes, MARK_BYTES)
        runs.write(self.descriptor, blocks.marks, sizes, places, sums.view(np.uint8))

    def read_run(self, offset: int, size: int) -> Array:
        """With no checksums."""
        memory = np.empty(size, np.uint8)
        runs.read(self.descriptor, np.array([offset]), np.array([size]), np.array([0]), memory)
        return memory

    def append(
        self, source: "Segment", starts: Array, sizes: Array, report: Callable[[int], None]
    ) -> None:
        """Copy runs of another, in long writes. Their checksums go along unverified."""
        counts = -(-sizes // _COPY_BYTES)
        inside = ranges(np.zeros_like(counts), counts) * _COPY_BYTES
        starts = starts.repeat(counts) + inside
        sizes = np.minimum(sizes.repeat(counts) - inside, _COPY_BYTES)
        edges, buffer = offsets(sizes), np.empty(_COPY_BYTES, np.uint8)
        for a, b in itertools.pairwise(lots(edges, _COPY_BYTES)):
            runs.read(source.descriptor, starts[a:b], sizes[a:b], edges[a:b] - edges[a], buffer)
            nbytes = int(edges[b] - edges[a])
            self.write(np.array([self.size]), np.array([nbytes]), np.array([0]), buffer)
            self.size += nbytes
            report(nbytes)

    def truncate(self, size: int) -> None:
        """Give space back at once, whoever has the file open."""
        self.cut, self.size = True, size
        with contextlib.suppress(OSError):
            os.truncate(self.path or self.descriptor, size)

    def seal(self, label: Label, seed: int) -> None:
        body = np.frombuffer(msgspec.msgpack.encode(label), np.uint8)
        data = np.frombuffer(body.tobytes() + _END.pack(len(body), checksum(body, seed)), np.uint8)
        runs.write(
            self.descriptor, np.array([self.size]), np.array([len(data)]), np.array([0]), data
        )

    def label(self, seed: int) -> Label:
        data = self.read_run(self.size, max(0, os.fstat(self.descriptor).st_size - self.size))
        body = data[: -_END.size]
        if data[-_END.size :].tobytes() != _END.pack(len(body), checksum(body, seed)):
            raise OSError("its index is damaged")
        return msgspec.msgpack.decode(body.data, type=Label)


def read_blocks(
    segments: Sequence[Segment], edges: Sequence[int], blocks: Runs, memory: Array
) -> None:
    """Each segment has the blocks between two `edges`. One that fails is marked as damaged."""
    counts = [b - a for a, b in itertools.pairwise(edges)]
    files = np.array([(s.descriptor, -1, 0, n) for s, n in zip(segments, counts, strict=True)])
    offsets, sizes, places, marks, seeds = [each[edges[0] : edges[-1]] for each in blocks]
    if kernel.loops.read_verified(files, offsets, sizes, places, marks, seeds, memory):
        return
    # The memory may be a slot, which its client can change or free at any time.
    for segment, (a, b) in zip(segments, itertools.pairwise(edges), strict=True):
        try:
            for offset, size, place, mark, seed in np.stack(blocks.take(slice(a, b)), 1).tolist():
                data, expected = segment.read_run(offset, size), segment.read_run(mark, MARK_BYTES)
                if checksum(data, seed) != expected.view(np.uint64)[0]:
                    raise OSError("a checksum is wrong")
                memory[place : place + size] = data
        except OSError:
            segment.damaged = True
            raise


def checksum(data: Array, seed: int) -> int:
    return int(runs.checksums(data, np.array([0]), np.array([len(data)]), np.array([seed]))[0])


def seed_of(digest: bytes) -> int:
    """With room to add to it, within int64."""
    return int.from_bytes(digest[:8], "little") >> 2
