"""Lets a client take saved rows from the disk cache by itself, as `client/saved_rows.py` does."""

import contextlib
import os

import msgspec

from h5prefetch.daemon.listener import Peer
from h5prefetch.model.strips import RowLayout
from h5prefetch.planner.window import Window
from h5prefetch.wire import protocol

_MOST_LINES = 1 << 18
"""The event loop stands still while they are listed. The next request brings more."""
_MOST_SEGMENTS = 64
"""Each is a descriptor in each worker. Rows of later ones are asked for as any others are."""


def lend_disk(window: Window, peer: Peer, known: dict[int, int]) -> protocol.DiskRows:
    """The segments of the window's first field, which hold nothing that the client may not read."""
    disk = window.lanes[0].disk if window.lanes else None
    if disk is None or disk.lost or not disk.layout.by_row:
        return protocol.DiskRows()
    table, layout, segments = window.lanes[0].table, disk.layout, {}
    for segment, lines in disk.file.lend(known, _MOST_LINES)[:_MOST_SEGMENTS]:
        with contextlib.suppress(OSError):
            if segment.number not in known:
                descriptor = os.open(f"/proc/self/fd/{segment.descriptor}", os.O_RDONLY)
                try:
                    peer.send_descriptor(descriptor)
                finally:
                    os.close(descriptor)
            segments[segment.number] = lines.tobytes()
    if known or not segments:
        return protocol.DiskRows(segments=segments)
    rows = RowLayout(
        disk.file.seed,
        layout.edges[1:-1].tolist(),
        *(each.tolist() for each in (table.starts, layout.first_band, table.row_bytes)),
        *(each.tolist() for each in (table.lead_shape, table.band_shape)),
    )
    return protocol.DiskRows(layout=msgspec.msgpack.encode(rows), segments=segments)
