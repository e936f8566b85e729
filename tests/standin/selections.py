"""Random selections and their right results, for `read` on the host and on a GPU."""

import numpy as np
from daemons import FALLBACK
from hypothesis import strategies as st

STORAGE = {
    "contiguous": {},
    "swapped": {"dtype": ">f4"},
    "chunked": {"chunks": (7, 2, 3)},
    "gzip": {"chunks": (2, 4, 11), "compression": "gzip", "shuffle": True},
    "fallback": {"chunks": (3, 3, 3), **FALLBACK},
}
"""Options for whole float32 numbers of shape (7, 9, 11)."""


def selections(shape):
    def picks(length):
        position = st.integers(-length, length - 1)
        return st.just(slice(None)) | st.slices(length) | position | st.lists(position, max_size=5)

    return st.tuples(*map(picks, shape))


def expected(values, select):
    for axis, pick in reversed(list(enumerate(select))):
        values = values[(slice(None),) * axis + (pick, ...)]
    return np.asarray(values)
