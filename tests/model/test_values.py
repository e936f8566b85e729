"""Types and values survive the trip between processes."""

import h5py
import numpy as np
import pytest

from h5prefetch.errors import UnsupportedError, UsageError
from h5prefetch.model import dtypes, values
from h5prefetch.model.names import natural_key

ENUM = h5py.enum_dtype({"no": 0, "sí": 7, b"\xe9": 9}, ">i2")
PADDED = np.dtype(
    {"names": ["b", "a"], "formats": [">f4", ENUM], "offsets": [8, 2], "itemsize": 20}
)
NESTED = np.dtype([("p", PADDED, (2, 3)), ("s", h5py.string_dtype("utf-8", 5))])
RAGGED = np.dtype([("n", ">i4", (2,)), ("v", h5py.vlen_dtype("f4")), ("s", h5py.string_dtype())])


def marks(dtype):
    """Everything about a type that `==` overlooks."""
    inner = [dtype[name] for name in dtype.names or ()] + list(dtype.subdtype or ())[:1]
    return dict(dtype.metadata or {}), [marks(each) for each in inner]


def objects(*elements):
    return np.fromiter(elements, object)


@pytest.mark.parametrize(
    "dtype",
    [
        *map(np.dtype, ["?", ">u2", "f2", "g", "G", "V7", "S3", ">U4", "M8[25ms]", "(2,3)>f8"]),
        *[ENUM, PADDED, NESTED, RAGGED, h5py.opaque_dtype(np.dtype("M8[s]"))],
        *[h5py.string_dtype("ascii"), h5py.vlen_dtype(h5py.vlen_dtype(PADDED))],
    ],
    ids=str,
)
def test_a_type_keeps_its_form_and_metadata(dtype):
    decoded = dtypes.decode(dtypes.encode(dtype))
    assert (decoded, marks(decoded)) == (dtype, marks(dtype))
    assert marks(dtypes.native(dtype)) == marks(dtype)


def test_native_order_reaches_every_member_and_keeps_offsets():
    member = dtypes.native(NESTED)["p"].base
    assert (member.fields["b"], member["a"], member.itemsize) == ((np.dtype("f4"), 8), "i2", 20)


@pytest.mark.parametrize("text", ["", "f4,f4", "<f3", "{", "{}", '{"base":[]}', '{"fields":1}'])
def test_a_malformed_type_is_a_usage_error(text):
    with pytest.raises(UsageError):
        dtypes.decode(text)


@pytest.mark.parametrize(
    "value",
    [
        *[b"", b"\xff", "caf\udce9", np.float16(1.5), np.bool_(True), np.bytes_(b"ab")],
        *[np.bytes_(b""), np.arange(6, dtype=">i4").reshape(2, 3), np.zeros((0, 2))],
        *[np.ones(2, NESTED), np.ones(2, NESTED)[0], objects("a", b"b").reshape(2, 1)],
        objects(objects(np.arange(2), np.arange(2)), objects()),
        np.array([((1, 2), np.ones(3, "f4"), b"x")], RAGGED)[0],
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_value_comes_back_equal(stack, value):
    stack.assert_same(values.unpack(values.pack(value)), value)


def test_arrays_come_back_native_and_writable():
    array = values.unpack(values.pack(np.arange(3, dtype=">f8")))
    assert array.dtype.isnative
    assert array.flags.writeable


@pytest.mark.parametrize("value", [h5py.Reference(), np.empty(0, h5py.ref_dtype)])
def test_references_are_refused(value):
    with pytest.raises(UnsupportedError):
        values.pack(value)


def test_names_sort_by_their_numbers_and_folders():
    names = [b"1", b"a/2/z", b"a/10/b", b"a-b/1", b"pt-02", b"pt-2", b"pt-10"]
    assert sorted(set(names), key=natural_key) == names
