"""Which samples share chunks. `shuffle="chunks"` and saved states depend on every number here."""

import numpy as np

from h5prefetch.dataset.alignment import Samples, block_starts
from h5prefetch.dataset.stored import RangeField, RowField, StoredField
from h5prefetch.model.arrays import Array, run_edges

_MOST_BLOCKS = 1 << 22


def starts(stored: list[StoredField], samples: Samples, buffer: int, unchunked: int) -> Array:
    """Blocks are the chunks of the largest field, or `unchunked` samples where there are none."""
    plain = [
        each
        for each in stored
        if isinstance(each, RowField | RangeField) and each.row_map.is_identity
    ]
    if not plain:
        return np.arange(0, samples.count, max(unchunked, samples.count // _MOST_BLOCKS))
    largest = max(plain, key=lambda each: each.sample_bytes)
    firsts = (
        _of_rows(largest, buffer, unchunked)
        if isinstance(largest, RowField)
        else _of_ranges(largest, unchunked)
    )
    return samples.before(largest.parts.spans.before(firsts))


def _of_rows(field: RowField, buffer: int, unchunked: int) -> Array:
    parts = field.parts
    sizes = np.array([parts.spread(kind) or unchunked for kind in range(len(parts.kinds))])
    # A window reaches into the next block, which costs less the longer the blocks are.
    reach = 0 if field.windows is None else 4 * int(np.ptp(field.windows.offsets))
    least = max(1, min(reach, buffer // 8), int(parts.stored_starts[-1]) // _MOST_BLOCKS)
    sizes *= -(-least // sizes)
    return block_starts(parts.stored_starts, sizes[parts.kind])


def _of_ranges(field: RangeField, unchunked: int) -> Array:
    """A row belongs to the chunk that it starts in."""
    parts, firsts = field.parts, []
    for part, kind in enumerate(parts.kind.tolist()):
        edges, length = field.offsets.of_part(part)[:-1], parts.spread(kind)
        chunks = edges // length if length else np.arange(len(edges)) // unchunked
        firsts.append(parts.stored_starts[part] + run_edges(chunks)[:-1])
    return np.concatenate(firsts)
