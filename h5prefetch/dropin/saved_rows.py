"""Reads rows straight from the daemon's disk cache, through a descriptor that it has lent.

A read that nobody foresaw would otherwise be a request of its own, which takes many times as long
as the read. A band that the daemon calls saved never changes, and the file checks itself.
"""

from math import prod

import numpy as np

from h5prefetch.client.channel import Channel
from h5prefetch.dropin.lanes import Lane
from h5prefetch.dropin.sources import Read
from h5prefetch.model.arrays import Array
from h5prefetch.storage.cache_file import CacheFile, Label
from h5prefetch.wire import protocol

_ASK_EVERY = 16
"""Requests between two questions about what has been saved, once the first few have passed."""


class SavedRows:
    """One lane's, for as long as its channel is open."""

    def __init__(self, lane: Lane) -> None:
        self._lane, self._requests = lane, 0
        self._lent: tuple[CacheFile, protocol.DiskRows] | None = None
        self._failed = False

    def read(self, read: Read) -> Array | None:
        """None unless the file has all of it."""
        if self._lent is None:
            return None
        (file, where), lane = self._lent, self._lane
        part = lane.part(read)
        band_shape, places = where.band_shapes[part], [(0, 0)]
        for axis, depth in zip(lane.cut.axes, band_shape, strict=True):
            pick, bands = read.picks[axis], -(-read.source.shape[axis] // depth)
            places = [
                (band * bands + position // depth, inside * depth + position % depth)
                for band, inside in places
                for position in ((pick,) if isinstance(pick, int) else pick)
            ]
        if not all(_has(where.saved, where.first_bands[part] + band) for band, _ in places):
            return None
        rows = np.array([band * prod(band_shape) + inside for band, inside in places])
        memory = np.empty(lane.cut.nbytes(read), np.uint8)
        size = len(memory) // len(rows)
        blocks, offsets = where.first_blocks[part] + rows, where.starts[part] + rows * size
        try:
            sizes, starts = np.full(len(rows), size), np.arange(0, len(memory), size)
            file.read_blocks(blocks, offsets, sizes, starts, memory)
        except OSError:
            self._lent, self._failed = None, True  # The daemon will meet the fault, and mend it.
            return None
        return lane.cut.values(read, memory, 0, lane.dtype)

    def refresh(self, channel: Channel) -> None:
        """After a request, which may have had more saved."""
        self._requests += 1
        if self._failed or self._lane.cut.boxes:
            return
        if self._requests > _ASK_EVERY and self._requests % _ASK_EVERY:
            return
        if lent := channel.borrow_disk():
            descriptor, where = lent
            label = Label(where.version, where.about, where.nbytes, where.blocks)
            self._lent = CacheFile(descriptor, label, "" if where.named else None, False), where


def _has(bits: bytes, number: int) -> bool:
    return number >> 3 < len(bits) and bool(bits[number >> 3] >> (number & 7) & 1)
