"""Lets a client that reads by index take saved rows from the disk cache by itself."""

import contextlib
import os

import numpy as np

from h5prefetch.daemon.listener import Peer
from h5prefetch.planner.disk import SAVED
from h5prefetch.planner.window import Window
from h5prefetch.wire import protocol

_MOST_BANDS = 1 << 20
"""The event loop stands still while they are listed. Rows of later ones are asked for as before."""


def lend_disk(window: Window, peer: Peer, known: dict[int, int] | None = None) -> protocol.DiskRows:
    """The file of the window's first field, which holds nothing that the client may not read."""
    disk = window.lanes[0].disk if window.lanes and not window.planned else None
    if disk is None or disk.lost or not (disk.saved and disk.layout.by_row):
        return protocol.DiskRows()
    label, layout = disk.file.label, disk.layout
    with contextlib.suppress(OSError):
        descriptor = os.open(f"/proc/self/fd/{disk.file.descriptor}", os.O_RDONLY)
        try:
            peer.send_descriptor(descriptor)
        finally:
            os.close(descriptor)
        return protocol.DiskRows(
            np.packbits(disk.states[:_MOST_BANDS] == SAVED, bitorder="little").tobytes(),
            *(label.version, label.about, label.nbytes, label.blocks, disk.file.path is not None),
            window.lanes[0].table.band_shape.tolist(),
            *(layout.first_band.tolist(), layout.first_block.tolist(), layout.start.tolist()),
        )
    return protocol.DiskRows()
