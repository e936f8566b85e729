"""A sound file is read, or called unsupported. It is never called damaged."""

import h5py
import numpy as np
import pytest
import tables

from h5prefetch import Dataset, Field, read
from h5prefetch.errors import UnsupportedError

pytestmark = pytest.mark.usefixtures("daemon")


@pytest.mark.parametrize("more", [[], [("name", "S3"), ("inner", [("flags", "?", (2,))])]], ids=len)
def test_pytables_bools_are_bytes_of_0_and_1(file, more):
    rows = np.zeros(5, [("n", "i4"), ("ok", "?"), *more])
    rows["n"], rows["ok"] = range(5), [0, 1, 1, 0, 1]
    if more:
        rows["name"], rows["inner"]["flags"][::2, 1] = b"ab", True
    with tables.open_file(file, "w") as root:
        root.create_table("/", "table", rows)
        root.create_array("/", "array", rows["ok"].copy())
        root.create_vlarray("/", "ragged", tables.BoolAtom()).append([True, False])
    assert Dataset(file, "table")[:].tobytes() == read(file, "table").tobytes() == rows.tobytes()
    assert Dataset(file, Field("table", member="ok"))[:].tolist() == rows["ok"].tolist()
    assert read(file, "ragged")[0].tolist() == [1, 0]
    assert read(file, "array").tolist() == rows["ok"].tolist()


@pytest.mark.parametrize("name", ["times", "nine bits"])
def test_a_type_that_h5py_cannot_read_is_unsupported(file, name):
    with tables.open_file(file, "w") as root:
        root.create_table("/", "times", {"t": tables.Time32Col()}).append([(1,)])
    with h5py.File(file, "a") as root:
        nine = h5py.h5t.decode(h5py.h5t.STD_B16LE.encode()[:-2] + b"\x09\0")
        stored = h5py.h5d.create(root.id, b"nine bits", nine, h5py.h5s.create_simple((2,)))
        stored.write(h5py.h5s.ALL, h5py.h5s.ALL, np.ones(2, "u2"), nine)
    for use in (read, lambda *where: Dataset(*where)[:]):
        with pytest.raises(UnsupportedError) as caught:
            use(file, name)
        assert "damaged" not in str(caught.value).replace(str(file), "")
