"""The blocks of `shuffle="chunks"`. They follow from the files, never from a daemon's memory."""

import numpy as np

from h5prefetch.dataset.alignment import block_starts
from h5prefetch.dataset.binding import Binding
from h5prefetch.dataset.columns import Rows
from h5prefetch.model.arrays import Array, distinct
from h5prefetch.order.orders import Blocks

_CONTIGUOUS_BYTES = 256 << 10
_PLAN_BYTES = 8
"""What a sample takes of the buffer beside its values."""
_MOST_BLOCKS = 1 << 22
_FEWEST_BLOCKS = 1 << 12
"""Of data with no chunks, so that ranks' shares come out nearly equal."""


def find_blocks(binding: Binding, indices: Array | None, buffer_bytes: int, world: int) -> Blocks:
    """Blocks are the chunks of the largest field. `indices` are those of a subset."""
    rows = [column for column in binding.stored if isinstance(column, Rows)]
    sample_bytes = int(sum(column.sample_bytes for column in rows)) + _PLAN_BYTES
    buffer = max(1, buffer_bytes // sample_bytes)
    count = binding.samples.count
    unchunked = max(
        1, min(_CONTIGUOUS_BYTES // sample_bytes, buffer // 64, count // _FEWEST_BLOCKS)
    )

    plain = [column for column in rows if column.row_map.is_identity]
    if plain:
        column = max(plain, key=lambda column: column.sample_bytes)
        parts = column.parts
        sizes = np.array([parts.spread(kind) or unchunked for kind in range(len(parts.kinds))])
        # A window reaches into the next block, which costs less the longer the blocks are.
        reach = 0 if column.windows is None else 4 * int(np.ptp(column.windows.offsets))
        sizes *= -(-max(1, min(reach, buffer // 8), parts.rows // _MOST_BLOCKS) // sizes)
        starts = binding.samples.before(block_starts(parts.starts, sizes[parts.kind]))
    else:
        starts = np.arange(0, count, max(unchunked, count // _MOST_BLOCKS))

    members = None
    if indices is not None:
        members = indices.argsort(kind="stable")
        starts, count = indices[members].searchsorted(starts), len(indices)
    edges = distinct(starts, [0, count])
    if 1 < len(edges) <= world:
        edges = distinct(np.arange(world + 1) * count // world)  # So that every rank has some.
    return Blocks(edges, buffer, members)
