"""One file of the disk cache: blocks and their checksums, and once it is published, an index.

Every read verifies every block, against a checksum that was taken before the block was written and
that is seeded by what the block is. So nothing has to be locked or synced to be safe: whatever a
kill, a lost write or another program does to a file is found out when it is read.
"""

import contextlib
import itertools
import os
import weakref
from collections.abc import Callable

import msgspec
import numpy as np

from h5prefetch.model.arrays import Array, lots, offsets, ranges, round_up
from h5prefetch.model.strips import MARK_BYTES
from h5prefetch.native import kernel, runs

PAGE = 4096
_COPY_BYTES = 4 << 20
_numbers = itertools.count(1)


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
        self.read_cost = 0
        """As the bytes that could have been copied instead."""
        with contextlib.suppress(OSError):
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)

    def check_room(self) -> None:
        if self.cut or not self.may_write():
            raise OSError("other programs are filling the disk")

    def write(self, offset: int, marks: int, seed: int, step: int, data: Array) -> None:
        """The numbers are those of `Blocks`."""
        line = np.array([self.descriptor, offset, marks, seed, step, len(data), 0])
        kernel.loops.write_blocks(line, data)

    def read(self, offset: int, marks: int, seed: int, step: int, size: int) -> Array:
        return _read(self.descriptor, offset, marks, seed, step, size)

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
            self.check_room()
            if os.pwrite(self.descriptor, buffer.data[:nbytes], self.size) < nbytes:
                raise OSError("the disk took only a part of a write")
            self.size += nbytes
            report(nbytes)

    def truncate(self, size: int) -> None:
        """Give space back at once, whoever has the file open."""
        self.cut, self.size = True, size
        with contextlib.suppress(OSError):
            os.truncate(self.path or self.descriptor, size)

    def seal(self, label: Label, seed: int) -> None:
        body = np.frombuffer(msgspec.msgpack.encode(label), np.uint8)
        self.write(self.size + MARK_BYTES, self.size, seed, len(body), body)

    def label(self, seed: int) -> Label:
        size = max(1, os.fstat(self.descriptor).st_size - self.size - MARK_BYTES)
        body = self.read(self.size + MARK_BYTES, self.size, seed, size, size)
        return msgspec.msgpack.decode(body.data, type=Label)


def _read(descriptor: int, offset: int, marks: int, seed: int, step: int, size: int) -> Array:
    """The numbers are those of `Blocks`. Raises OSError."""
    data = np.empty(size, np.uint8)
    kernel.loops.read_blocks(np.array([descriptor, offset, marks, seed, step, size, 0]), data, ())
    return data


def copy_marks_bytes(size: int) -> int:
    """A copy of a data file has a checksum for each page, and then its bytes."""
    return round_up((size // PAGE + 1) * MARK_BYTES, PAGE)


def copy_pages(shift: int, size: int, start: int) -> tuple[int, int, int, int]:
    """The `Blocks` from `start`, which begins a page, of a copy whose bytes lie at `shift`."""
    marks = shift - copy_marks_bytes(size) + start // PAGE * MARK_BYTES
    return shift + start, marks, (shift + start) // PAGE, PAGE


def read_copy(descriptor: int, shift: int, size: int, offset: int, into: Array) -> None:
    """Raises OSError unless every byte is the one that was copied."""
    if offset + into.nbytes > size:
        raise OSError("the copy is too short")
    start, stop = offset // PAGE * PAGE, min(size, round_up(offset + into.nbytes, PAGE))
    data = _read(descriptor, *copy_pages(shift, size, start), stop - start)
    into.reshape(-1).view(np.uint8)[:] = data[offset - start :][: into.nbytes]


def seed_of(digest: bytes) -> int:
    """With room to add to it, within int64."""
    return int.from_bytes(digest[:8], "little") >> 2
