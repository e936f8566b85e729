"""What fields learn from a file beside its rows reaches them from remote files too."""

import h5py
import numpy as np
from daemons import write

from h5prefetch import Dataset, Field, Loader


def test_offsets_packing_and_members(daemon, store, bucket, same):
    table = np.array([(1, 2.5), (3, 4.5)], "i2,f4")
    for n in 1, 2:
        arrays = {"g/x": np.arange(5, dtype="i2"), "g/at": [0, n, 5], "table": table}
        with h5py.File(write(bucket / f"{n}.h5", **arrays), "a") as file:
            file["g/x"].attrs["scale_factor"] = n
    url, options = store
    fields = Field("**/x", offsets="**/at", unpack=True), Field("table", member="f1")
    data = Dataset([f"{url}/1.h5", f"{url}/2.h5"], fields, storage_options=options)
    [(rows, members)] = Loader(data, 4)
    assert [row.tolist() for row in rows] == [[0], [1, 2, 3, 4], [0, 2], [4, 6, 8]]
    same(members, np.tile(table["f1"], 2))
