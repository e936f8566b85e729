"""One file of the disk cache: data, then a mark for each block of it, then a label.

A block's mark is zero until the block is written. In a file with a name the mark is the block's
checksum, which every read verifies. So nothing is ever synced: what a power cut, a kill or another
program leaves half done or changed is found out when it is read. The label comes last, where any
truncation destroys it.
"""

import os
import struct
import weakref

import imagecodecs
import msgspec
import numpy as np
from numpy.typing import ArrayLike

from h5prefetch.model.arrays import Array
from h5prefetch.native import runs

MARK_BYTES = 4
_END = struct.Struct("<I12s")
"""The label's length, and the format."""
_FORMAT = b"h5prefetch-1"
_LONGEST_LABEL = 1 << 16


class Label(msgspec.Struct, frozen=True):
    version: bytes
    """A digest of all that the data depends on."""
    about: str
    """What it holds, for a person."""
    nbytes: int
    """The room for data."""
    blocks: int

    @property
    def packed(self) -> bytes:
        body = msgspec.msgpack.encode(self)
        return body + _END.pack(len(body), _FORMAT)

    @property
    def file_bytes(self) -> int:
        return self.nbytes + MARK_BYTES * self.blocks + len(self.packed)

    @classmethod
    def read(cls, descriptor: int) -> "Label | None":
        """None if the file is damaged, or of another format."""
        size = os.fstat(descriptor).st_size
        tail = os.pread(descriptor, _LONGEST_LABEL, max(0, size - _LONGEST_LABEL))
        try:
            length, _ = _END.unpack(tail[-_END.size :])
            label = msgspec.msgpack.decode(tail[-_END.size - length : -_END.size], type=cls)
        except (struct.error, ValueError):
            return None
        sound = min(label.nbytes, label.blocks) >= 0 and label.file_bytes == size
        return label if sound and tail.endswith(label.packed) else None


class CacheFile:
    """Safe to call from many threads. Every method raises OSError for any fault.

    It closes when the last reference goes, so no job can meet a descriptor that was reused.
    """

    def __init__(self, descriptor: int, label: Label, path: str | None, writable: bool) -> None:
        weakref.finalize(self, os.close, descriptor)
        self.descriptor, self.label, self.path, self.writable = descriptor, label, path, writable
        self.least_free_bytes = 0
        """Writing stops before the disk has less than this left for other programs."""
        self.serves_devices = path is None
        """Whether kvikio may read it straight into a GPU, where no checksum can be verified."""
        self._packed = label.packed
        self._label_offset = label.file_bytes - len(self._packed)
        self._seed = int.from_bytes(label.version[:4], "little")
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)

    def lay_out(self) -> None:
        """Make a new file a sparse one of its full size."""
        self._write([self._label_offset], [len(self._packed)], [0], self._packed)

    def marked(self, first: int, stop: int) -> Array:
        """For each of these blocks, whether it has been written."""
        marks = np.empty(stop - first, np.uint32)
        self.read_run(self.label.nbytes + MARK_BYTES * first, marks.view(np.uint8))
        written: Array = marks != 0
        return written

    def write(self, offsets: Array, sizes: Array, places: Array, memory: Array) -> None:
        """Write runs of `memory`, with no marks."""
        disk = os.fstatvfs(self.descriptor)
        if disk.f_bavail * disk.f_frsize < self.least_free_bytes:
            raise OSError("other programs are filling the disk")
        self._write(offsets, sizes, places, memory)

    def read_run(self, offset: int, memory: Array) -> None:
        """Fill `memory`, with no checksums."""
        self._read(np.array([offset]), np.array([len(memory)]), np.array([0]), memory)

    def write_blocks(
        self, blocks: Array, offsets: Array, sizes: Array, places: Array, memory: Array
    ) -> None:
        self.write(offsets, sizes, places, memory)
        marks = np.ones(len(blocks), np.uint32)
        if self.path is not None:
            marks = self._checksums(blocks, sizes, places, memory)
        self._write(*self._mark_runs(blocks), marks.view(np.uint8))

    def unmark(self, first: int, stop: int) -> None:
        zeros = bytes(MARK_BYTES * (stop - first))
        self._write([self.label.nbytes + MARK_BYTES * first], [len(zeros)], [0], zeros)

    def read_blocks(
        self, blocks: Array, offsets: Array, sizes: Array, places: Array, memory: Array
    ) -> None:
        self._read(offsets, sizes, places, memory)
        if self.path is not None:
            marks = np.empty(len(blocks), np.uint32)
            runs.read(self.descriptor, *self._mark_runs(blocks), marks.view(np.uint8))
            for at in np.flatnonzero(marks != self._checksums(blocks, sizes, places, memory)):
                # The memory may be a slot, which its client can change or free at any time.
                one, again = slice(at, at + 1), np.empty(sizes[at], np.uint8)
                self.read_run(int(offsets[at]), again)
                if self._checksums(blocks[one], sizes[one], np.array([0]), again) != marks[at]:
                    raise OSError("a checksum is wrong")
                memory[places[at] : places[at] + len(again)] = again

    def check_label(self) -> None:
        """After a read. A write after a truncation would have put zeros where the data was."""
        if os.pread(self.descriptor, len(self._packed), self._label_offset) != self._packed:
            raise OSError("it was cut short or overwritten")

    def _read(self, offsets: Array, sizes: Array, places: Array, memory: Array) -> None:
        runs.read(self.descriptor, offsets, sizes, places, memory)
        self.check_label()

    def _write(
        self, offsets: ArrayLike, sizes: ArrayLike, places: ArrayLike, memory: Array | bytes
    ) -> None:
        arrays = (np.ascontiguousarray(each, np.int64) for each in (offsets, sizes, places))
        first, lengths, starts = arrays
        runs.write(self.descriptor, first, lengths, starts, np.frombuffer(memory, np.uint8))

    def _mark_runs(self, blocks: Array) -> tuple[Array, Array, Array]:
        sizes = np.full(len(blocks), MARK_BYTES)
        return self.label.nbytes + blocks * MARK_BYTES, sizes, np.arange(len(blocks)) * MARK_BYTES

    def _checksums(self, blocks: Array, sizes: Array, places: Array, memory: Array) -> Array:
        """Each starts from the version and the block's number, so no other block can pass."""
        seeds = (blocks + self._seed).astype(np.uint32).tolist()
        view, crc32 = memory.data, imagecodecs.deflate_crc32
        each = zip(places.tolist(), (places + sizes).tolist(), seeds, strict=True)
        return np.array([crc32(view[a:b], seed) or 1 for a, b, seed in each], np.uint32)
