"""Index arithmetic on NumPy arrays, so that nothing has to run once for each row."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Type = np.dtype[Any]


def offsets(counts: Any) -> Array:
    """0, then the running totals of `counts`."""
    result = np.zeros(len(counts) + 1, np.int64)
    np.add.accumulate(counts, dtype=np.int64, out=result[1:])
    return result


def ranges(starts: Array, counts: Array) -> Array:
    """`range(start, start + count)` for each pair, end to end."""
    edges = offsets(counts)
    result = (starts - edges[:-1]).repeat(counts)
    result += np.arange(len(result))
    return result


def run_edges(values: Array) -> Array:
    """Where each run of equal values starts, then the length of `values`."""
    changes = np.empty(len(values) + 1, bool)
    changes[0] = changes[-1] = True
    np.not_equal(values[1:], values[:-1], out=changes[1:-1])
    return changes.nonzero()[0]


def lots(edges: Array, size: int) -> list[int]:
    """Where to cut the items between these edges, into lots of at most `size` or of one item."""
    cuts = [0]
    while (first := cuts[-1]) < len(edges) - 1:
        cuts.append(max(first + 1, int(edges.searchsorted(edges[first] + size, "right")) - 1))
    return cuts


def distinct(*arrays: Any) -> Array:
    """Their values in order, once each. `np.unique` would first spend 20 ms importing `np.ma`."""
    values = np.sort(np.concatenate(arrays, axis=None))
    return values[run_edges(values)[:-1]]


def find(haystack: Array, needles: Array) -> tuple[Array, Array]:
    """Each needle's position in the sorted, nonempty `haystack`, and whether it is there."""
    positions = haystack.searchsorted(needles)
    return positions, haystack.take(positions, mode="clip") == needles


def group_order(keys: Array) -> Array:
    """A stable argsort that is linear in time when the keys lie close together."""
    low = keys.min()
    if keys.max() - low < 1 << 16:
        keys = (keys - low).astype(np.uint16)
    return keys.argsort(kind="stable")


def index_type(bound: int) -> np.dtype[Any]:
    """The smallest type worth using for numbers from 0 up to `bound`."""
    return np.dtype(np.uint16 if bound <= 1 << 16 else np.uint32 if bound <= 1 << 32 else np.int64)


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
