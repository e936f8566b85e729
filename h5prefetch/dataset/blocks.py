"""Which samples share chunks. `shuffle="chunks"` and saved states depend on every number here."""

import numpy as np

from h5prefetch.dataset.alignment import Samples, block_starts
from h5prefetch.dataset.columns import Rows, Stored
from h5prefetch.model.arrays import Array

_MOST_BLOCKS = 1 << 22


def starts(stored: list[Stored], samples: Samples, buffer: int, unchunked: int) -> Array:
    """Blocks are the chunks of the largest field, or `unchunked` samples where there are none."""
    plain = [each for each in stored if isinstance(each, Rows) and each.row_map.is_identity]
    if not plain:
        return np.arange(0, samples.count, max(unchunked, samples.count // _MOST_BLOCKS))
    largest = max(plain, key=lambda each: each.sample_bytes)
    parts = largest.parts
    sizes = np.array([parts.spread(kind) or unchunked for kind in range(len(parts.kinds))])
    # A window reaches into the next block, which costs less the longer the blocks are.
    reach = 0 if largest.windows is None else 4 * int(np.ptp(largest.windows.offsets))
    sizes *= -(-max(1, min(reach, buffer // 8), parts.rows // _MOST_BLOCKS) // sizes)
    return samples.before(block_starts(parts.starts, sizes[parts.kind]))
