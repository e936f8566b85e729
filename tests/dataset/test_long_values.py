"""Variable-length values that far outweigh the chunks which refer to them."""

import h5py
import numpy as np
import pytest

from h5prefetch import Dataset, Index, Loader


@pytest.mark.parametrize("shuffle", [False, True, "chunks"])
def test_one_chunk_may_refer_to_more_than_the_budget(tmp_path, start_daemon, shuffle):
    start_daemon("2MiB")
    values = [np.full(20_000 + i, i, np.uint8) for i in range(250)]
    with h5py.File(tmp_path / "jpegs.h5", "w") as file:
        stored = file.create_dataset("x", (250,), h5py.vlen_dtype("u1"), compression="gzip")
        assert stored.chunks == (250,)
        for i, value in enumerate(values):
            stored[i] = value

    seen = []
    with Loader(Dataset(tmp_path / "jpegs.h5", ("x", Index())), 4, shuffle) as loader:
        for batch, samples in loader:
            for value, sample in zip(batch, samples, strict=True):
                np.testing.assert_array_equal(value, values[sample])
                seen.append(sample)
    assert sorted(seen) == list(range(250))
