"""A lane's reads from the disk cache."""

import numpy as np

from h5prefetch.client import saved_rows
from h5prefetch.client.channel import Channel
from h5prefetch.dropin.lanes import Lane
from h5prefetch.dropin.sources import Read
from h5prefetch.model.arrays import Array

_ASK_EVERY = 16
"""Requests between two questions about what has been saved, once the first few have passed."""


class SavedRows:
    """One lane's, for as long as its channel is open."""

    def __init__(self, lane: Lane) -> None:
        self._lane, self._requests, self._rows = lane, 0, saved_rows.SavedRows()

    def read(self, read: Read) -> Array | None:
        """None unless the disk cache has all of it."""
        lane = self._lane
        if lane.cut.boxes:
            return None
        memory = np.empty(lane.cut.nbytes(read), np.uint8)
        if not self._rows.read(np.ravel(lane.items(read)).tolist(), memory):
            return None
        return lane.cut.values(read, memory, 0, lane.dtype)

    def refresh(self, channel: Channel) -> None:
        """After a request, which may have had more saved."""
        self._requests += 1
        if not self._lane.cut.boxes and (
            self._requests <= _ASK_EVERY or not self._requests % _ASK_EVERY
        ):
            self._rows.refresh(channel)
