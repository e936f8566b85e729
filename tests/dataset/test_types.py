"""Text, opaque and variable-length data: their casts and their ragged forms."""

import h5py
import numpy as np
import pytest
from daemons import write

from h5prefetch import Dataset, Error, Field, Index, Loader

TEXT = h5py.string_dtype()
BLOBS = [b"\xff\xd8\0\0", b"\0", b"ab\0c" * 9000 + b"\0", b"\x01\x02\x03\0", b"z"]


def vlen(rows, dtype="u1"):
    array = np.empty(len(rows), h5py.vlen_dtype(dtype))
    for i, row in enumerate(rows):
        array[i] = np.array(row, dtype)
    return array


@pytest.mark.parametrize("wrap", [np.void, np.bytes_])
def test_scalars_of_unlike_sizes_keep_their_exact_bytes(socket, file, wrap):
    write(file, **{f"images/{n}": wrap(blob) for n, blob in enumerate(BLOBS)})
    data = Dataset(file, (Field("images/*", axis=None, ragged=True), Index()), socket=socket)
    with Loader(data, 2, shuffle=True) as loader:
        got = {int(n): each.tobytes() for batch in loader for each, n in zip(*batch, strict=True)}
    assert got == dict(enumerate(BLOBS))
    assert data[1][0].tobytes() == BLOBS[1]


def test_opaque_scalars_concatenate_as_bytes_or_name_the_remedy(daemon, same, file):
    write(file, **{f"i{n}": np.void(blob) for n, blob in enumerate(BLOBS)})
    joined = Dataset(file, Field("i*", axis=None, ragged="concat"))[[3, 1]]
    same(joined, (np.array([1, 2, 3, 0, 0], "u1"), np.array([0, 4, 5])))
    with pytest.raises(ValueError, match=r"V4.*V1.*ragged=True"):
        Dataset(file, Field("i*", axis=None))


def test_opaque_rows_of_unlike_sizes_take_windows_and_boxes(daemon, same, file):
    a, b = np.frombuffer(b"a\0b\0c\0", "V2"), np.frombuffer(b"d\0\0e\0\0", "V3")
    write(file, x0=a, x1=b)
    same(Dataset(file, Field("x*", window=[0, 1], ragged=True))[:], [a[:2], a[1:], b])
    boxed = Field("x*", boxes=lambda samples, _: (samples, 1, 2), ragged=True)
    same(Dataset(file, boxed, length=2)[:], [a[1:2], b[1:2]])


@pytest.mark.parametrize(
    ("stored", "name"),
    [
        (np.array([b"cat", b"dog"]), "S3"),
        (np.array(["cat", "dog"], TEXT), "variable-length text"),
        (np.zeros(2, "V4"), "opaque"),
        (np.zeros(2, "i4,f4"), "f0"),
        (np.array([(1, "a")], [("n", "i4"), ("s", TEXT)]), "'s'"),
        (vlen([[(1, 2)]], "i4,f4"), "variable-length"),
    ],
)
def test_an_impossible_cast_is_refused_by_the_dataset(daemon, file, stored, name):
    with pytest.raises(ValueError, match=f"'x' of .*data.h5 is .*{name}.* as float32") as caught:
        Dataset(write(file, x=stored), Field("x", dtype="float32"))
    assert isinstance(caught.value, Error)


@pytest.mark.parametrize("dtype", ["S4", TEXT])
def test_text_that_holds_numbers_is_cast_and_a_word_fails_only_its_batch(daemon, file, dtype):
    write(file, x=np.array([b"name", b"1.5", b"-2"], dtype))
    data = Dataset(file, Field("x", dtype="f4"))
    assert [(each, each.dtype) for each in data[1:]] == [(1.5, "f4"), (-2, "f4")]
    with pytest.raises(Error, match=r"'x' of .* as float32 .*name"):
        data[0]


def test_numbers_are_selected_from_a_table_of_text(daemon, file):
    torch = pytest.importorskip("torch")
    write(file, x=(np.array([[b"a", b"1", b"b"]] * 5), {"chunks": (4, 3)}))
    data = Dataset(file, Field("x", select=1, dtype="i2"))
    assert data.spec == ((), np.int16)
    with Loader(data, 5, output="torch") as loader:
        assert torch.equal(next(iter(loader)), torch.ones(5, dtype=torch.int16))


def test_a_word_among_parts_of_numbers_is_named(socket, file):
    write(file, x0=np.arange(2), x1=np.array([b"1", b"one"]))
    with pytest.raises(ValueError, match=r"x1' of .* as float32 .*one"):
        Dataset(file, Field("x*", dtype="f4"), socket=socket)[:]
    with pytest.raises(ValueError, match=r"'x1' of .* as float32"):
        Dataset(write(file, x0=[1], x1=np.array([b"one"])), Field("x*", dtype="f4"), socket=socket)


@pytest.mark.parametrize(("dtype", "length"), [(str, 6), ("U2", 2)])
def test_fixed_length_text_is_decoded_as_utf8(socket, same, file, dtype, length):
    words = ["é", "日本", "", "plain"]
    stored = np.array([word.encode() for word in words], h5py.string_dtype("utf-8", 6))
    write(file, x0=stored, x1=np.array([b"caf\xe9"]))
    data = Dataset(file, Field("x*", dtype=dtype), socket=socket)
    same(data[:], np.array([*words, "caf\udce9"], f"U{length}"))
    assert data.spec == ((), f"U{length}")


def test_fixed_and_variable_parts_do_not_promise_that_a_dtype_helps(daemon, file):
    write(file, x0=np.array([b"a"]), x1=np.array(["a"], TEXT))
    for dtype in (None, str):
        with pytest.raises(ValueError, match="separate Datasets"):
            Dataset(file, Field("x*", dtype=dtype))


@pytest.mark.parametrize("dtype", [None, "f4"])
def test_ragged_gives_variable_length_arrays_the_forms_of_other_fields(daemon, file, dtype):
    torch = pytest.importorskip("torch")
    rows = [[1, 2], [], [3, 0, 0]]
    fields = [Field("x", ragged=ragged, dtype=dtype) for ragged in (False, True, "concat")]
    data = Dataset(write(file, x=vlen(rows)), fields)
    with Loader(data, 3, output="torch") as loader:
        [(plain, listed, (joined, offsets))] = loader
    assert [each.tolist() for each in plain] == [each.tolist() for each in listed] == rows
    assert {type(each) for each in plain} == {np.ndarray}
    assert {each.dtype for each in (*listed, joined)} == {torch.float32 if dtype else torch.uint8}
    assert (joined.tolist(), offsets.tolist()) == ([1, 2, 3, 0, 0], [0, 2, 2, 5])
    assert [each.tolist() for each in data[2]] == [rows[2]] * 3
    assert data[[]][2][1].tolist() == [0]
    assert data.spec[1] == ((None,), dtype or "u1")


def test_variable_length_parts_of_unlike_elements_and_sizes_concatenate(daemon, same, file):
    write(file, x0=vlen([[1] * 500]), x1=vlen([[-2]], "i2"))
    joined = Dataset(file, Field("x*", ragged="concat"))[:]
    same(joined, (np.array([1] * 500 + [-2], "i2"), np.array([0, 500, 501])))
