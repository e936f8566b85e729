"""The blocks of `shuffle="chunks"`. They follow from the files, never from a daemon's memory."""

import numpy as np

from h5prefetch.model.arrays import Array, distinct
from h5prefetch.order.orders import Blocks
from h5prefetch.order.samples import Samples

_CONTIGUOUS_BYTES = 256 << 10
_PLAN_BYTES = 8
"""What a sample takes of the buffer beside its values."""
_FEWEST_BLOCKS = 1 << 12
"""Of data with no chunks, so that ranks' shares come out nearly equal."""


def find_blocks(data: Samples, indices: Array | None, buffer_bytes: int, world: int) -> Blocks:
    """`indices` are those of a subset."""
    sample_bytes = int(data.sample_bytes) + _PLAN_BYTES
    buffer = max(1, buffer_bytes // sample_bytes)
    count = data.count
    unchunked = max(
        1, min(_CONTIGUOUS_BYTES // sample_bytes, buffer // 64, count // _FEWEST_BLOCKS)
    )
    starts = data.block_starts(buffer, unchunked)

    members = None
    if indices is not None:
        members = indices.argsort(kind="stable")
        starts, count = indices[members].searchsorted(starts), len(indices)
    edges = distinct(starts, [0, count])
    if 1 < len(edges) <= world:
        edges = distinct(np.arange(world + 1) * count // world)  # So that every rank has some.
    return Blocks(edges, buffer, members)
