"""Reads rows straight from the daemon's disk cache, through descriptors that it has lent.

A read would otherwise be a request of its own, which takes many times as long as the read. Every
block has its checksum, so nothing that happens to a segment afterwards can give a wrong row.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import msgspec
import numpy as np

from h5prefetch.client.channel import Channel
from h5prefetch.model.arrays import Array
from h5prefetch.model.strips import MARK_BYTES, STRIP_SEEDS, RowLayout
from h5prefetch.native import kernel
from h5prefetch.storage.cache_segment import Segment


class SavedRows:
    """Of a channel's first field, for as long as the channel is open."""

    def __init__(self) -> None:
        self._forget()

    def _forget(self) -> None:
        self._layout: RowLayout | None = None
        self._segments: dict[int, Segment] = {}
        self._known: dict[int, int] = {}
        self._where: Array = np.zeros((0, 3), np.int64)
        """By strip: its segment's number, its offset, and that of its checksums."""
        self.is_whole = False

    def refresh(self, channel: Channel[Any]) -> None:
        """Ask the daemon what has been saved since the last time."""
        lent, descriptors = channel.borrow_segments(self._known)
        new = {number: Segment(descriptor, None) for number, descriptor in descriptors.items()}
        if lent.layout:
            layout = self._layout = msgspec.msgpack.decode(lent.layout, type=RowLayout)
            self._where = np.zeros((layout.first_bands[-1] * (len(layout.cuts) + 1), 3), np.int64)
        changed = lent.segments.keys() != self._segments.keys() or any(lent.segments.values())
        self._segments = {n: new.get(n) or self._segments[n] for n in lent.segments}
        self._known = {number: self._known.get(number, 0) for number in lent.segments}
        for number, data in lent.segments.items():
            lines = np.frombuffer(data, np.int64).reshape(-1, 3)
            self._known[number] += len(lines)
            lines = lines[lines[:, 1] >= 0]
            self._where[lines[:, 0], 0], self._where[lines[:, 0], 1:] = number, lines[:, 1:]
        if changed:
            enough = 0 < len(self._where) <= sum(self._known.values())
            self.is_whole = enough and bool(np.isin(self._where[:, 0], [*self._segments]).all())

    def read(self, rows: Sequence[int], into: Array) -> bool:
        """Rows are numbered as in a plan, and go end to end. False unless all are sound here."""
        if (layout := self._layout) is None:
            return False
        end, strips, blocks = 0, len(layout.cuts) + 1, []
        for row in rows:
            if not 0 <= row < layout.starts[-1]:
                return False
            band, inside, nbytes = layout.locate(row)
            for strip, (a, b) in enumerate(pairwise([0, *layout.cuts, nbytes]), band * strips):
                number, offset, marks = self._where[strip].tolist()
                if (segment := self._segments.get(number)) is None:
                    return False
                offset, mark = offset + inside * (b - a), marks + inside * MARK_BYTES
                seed = layout.seed + strip * STRIP_SEEDS + inside
                blocks.append((segment.descriptor, offset, mark, seed, b - a, b - a, end + a))
            end += nbytes
        if end != into.nbytes or not end:
            return False
        try:
            kernel.loops.read_blocks(np.array(blocks, np.int64), into, ())
        except OSError:
            self._forget()  # The daemon will meet the fault, and mend it.
            return False
        return True
