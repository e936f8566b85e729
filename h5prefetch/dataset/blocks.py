"""Which samples share chunks. `shuffle="chunks"` and saved states depend on every number here."""

from math import prod

import numpy as np

from h5prefetch.dataset.boxes import RangeField
from h5prefetch.dataset.parts import Parts
from h5prefetch.dataset.rows import Samples
from h5prefetch.dataset.stored import RowField, StoredField
from h5prefetch.model.arrays import Array, ranges, run_edges

_MOST_BLOCKS = 1 << 22
_FEW_REFERENCES, _MANY_VALUE_BYTES = 16384, 512 << 10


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
    sizes = np.array([_chunk_rows(parts, kind) or unchunked for kind in range(len(parts.kinds))])
    # A window reaches into the next block, which costs less the longer the blocks are.
    reach = 0 if field.windows is None else 4 * int(np.ptp(field.windows.offsets))
    least = max(1, min(reach, buffer // 8), int(parts.stored_starts[-1]) // _MOST_BLOCKS)
    sizes *= -(-least // sizes)
    sizes, firsts = sizes[parts.kind], parts.stored_starts
    counts = -(-np.diff(firsts) // sizes)
    result: Array = ranges(np.zeros_like(counts), counts) * sizes.repeat(counts)
    result += firsts[:-1].repeat(counts)
    return result


def _of_ranges(field: RangeField, unchunked: int) -> Array:
    """A row belongs to the chunk that it starts in."""
    parts, firsts = field.parts, []
    for part, kind in enumerate(parts.kind.tolist()):
        edges, length = field.offsets.of_part(part)[:-1], _chunk_rows(parts, kind)
        chunks = edges // length if length else np.arange(len(edges)) // unchunked
        firsts.append(parts.stored_starts[part] + run_edges(chunks)[:-1])
    return np.concatenate(firsts)


def _chunk_rows(parts: Parts, kind: int) -> int | None:
    """How many consecutive rows it takes to use up the chunks of one, if it has chunks."""
    described, axes = parts.kinds[kind], parts.cuts[kind].axes
    if not axes or described.chunks is None:
        return None
    count = prod(described.chunks)
    if 1 < count <= _FEW_REFERENCES and count * described.element_bytes > _MANY_VALUE_BYTES:
        return None  # Its chunks hold only references, and the values far outweigh them.
    if prod(described.chunks[axis] for axis in axes) == 1:
        return 1
    return max(1, described.chunks[axes[0]] * prod(described.shape[a] for a in axes[1:]))
