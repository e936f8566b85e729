"""Fields that take different things from the same chunks decode them once between them."""

import numpy as np
import pytest
from daemons import write

from h5prefetch import Dataset, Field, Index, Loader

GZIP = {"compression": "gzip", "compression_opts": 1}


def epoch(data, same, expected):
    """The chunks that it took."""
    with Loader(data, 8, shuffle=True) as loader:
        for *batch, at in loader:
            same(batch, expected(at))
        return loader.stats()["chunks_decoded"]


def test_members(daemon, file, same):
    table = np.arange(1600, dtype="f4").view([(name, "f4") for name in "abcd"])
    write(file, t=(table, {"chunks": (20,), **GZIP}))
    data = Dataset(file, (*(Field("t", member=name) for name in "abc"), "t", Index()))
    assert epoch(data, same, lambda at: [*(table[name][at] for name in "abc"), table[at]]) == 20


@pytest.mark.parametrize(("chunks", "touched"), [((4, 8, 50), 10), ((1, 1, 50), 40 * 4)])
def test_channel_lists_under_windows(daemon, file, same, chunks, touched):
    """In chunks of one channel, the two fields have just channel 2 in common."""
    values = np.arange(40 * 8 * 50, dtype="i4").reshape(40, 8, 50)
    past = Field("x", select=np.s_[[5, 1, 2]], window=[0])
    future = Field("x", select=np.s_[[2, 0], ::2], window=[1], dtype="f8")
    data = Dataset(write(file, x=(values, {"chunks": chunks, **GZIP})), (past, future, Index()))

    def expected(at):
        return [values[at, None][:, :, [5, 1, 2]], values[at + 1, None][:, :, [2, 0], ::2] / 1]

    assert epoch(data, same, expected) <= touched
