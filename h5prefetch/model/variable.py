"""Variable-length values: what stands for them in a row, and their form as bytes.

A row holds a *reference* for each value, so rows of them are selected, cached and copied like any
numbers. The values are read last, and laid end to end: text and arrays as their own bytes, and
anything else as `values.pack` gives it.
"""

from itertools import pairwise
from typing import Any

import numpy as np

from h5prefetch.model import dtypes, values
from h5prefetch.model.arrays import Array, Type

REFERENCE = np.dtype([("length", "<u4"), ("address", "<u8"), ("index", "<u4")])
"""As HDF5 stores it: the number of elements, a heap, and an object there. Zeros are empty."""
BY_NUMBER = 0xFFFF_FFFF
"""The index of a reference that only h5py can follow. Its address is then the value's number in
the dataset, and its length a position among that value's members."""


def in_rows(dtype: Type) -> Type:
    return REFERENCE if dtype.hasobject else dtype


def is_text(dtype: Type) -> bool:
    return isinstance(_inner(dtype), type)


def element(dtype: Type) -> Type | None:
    """The type of a variable-length array's elements. None for any other type."""
    inner = _inner(dtype)
    return inner if isinstance(inner, np.dtype) else None


def flat_element(dtype: Type) -> Type | None:
    """What a value is a plain run of. None if it has to be packed."""
    if is_text(dtype):
        return np.dtype(np.uint8)
    inner = element(dtype)
    plain = inner is not None and inner.itemsize and not (inner.hasobject or inner.subdtype)
    return dtypes.native(inner) if inner is not None and plain else None


def fixed_members(dtype: Type) -> Type:
    """A compound without its variable-length members."""
    if not dtype.hasobject:
        return dtype
    if dtype.subdtype is not None:
        inner = fixed_members(dtype.base)
        return np.dtype((inner, dtype.shape)) if inner.itemsize else inner
    members = [(name, fixed_members(dtype[name])) for name in dtype.names or ()]
    return np.dtype([(name, member) for name, member in members if member.itemsize])


def to_bytes(array: Array, dtype: Type) -> list[bytes]:
    """Of each value, as h5py gives them. None is what it leaves where nothing was written."""
    if is_text(dtype):
        return [each or b"" for each in array.flat]
    if (flat := flat_element(dtype)) is None:
        return [b"" if each is None else values.pack(each) for each in array.flat]
    return [b"" if each is None else np.asarray(each, flat).tobytes() for each in array.flat]


def from_bytes(data: Array, edges: list[int], dtype: Type) -> list[Any]:
    """The values that lie between these edges, as h5py gives them. Arrays are views of `data`."""
    if is_text(dtype):
        text = data[edges[0] : edges[-1]].tobytes()
        found = [text[a - edges[0] : b - edges[0]] for a, b in pairwise(edges)]
        return [each.partition(b"\0")[0] for each in found] if b"\0" in text else found
    if (flat := flat_element(dtype)) is None:
        return [
            values.unpack(data[a:b].data) if a < b else _zero(dtype) for a, b in pairwise(edges)
        ]
    size, first = flat.itemsize, edges[0]
    whole = data[first : edges[-1]].view(flat)
    whole = whole if whole.flags.aligned else whole.copy()
    return [whole[(a - first) // size : (b - first) // size] for a, b in pairwise(edges)]


def as_array(found: list[Any], dtype: Type, shape: tuple[int, ...]) -> Array:
    """The array that h5py would give, from its values in row-major order."""
    flat = np.zeros(len(found), dtypes.native(dtype))
    for position, value in enumerate(found):
        flat[position] = value
    return flat.reshape(shape)


def _inner(dtype: Type) -> Any:
    return dtype.metadata.get("vlen") if dtype.metadata else None


def _zero(dtype: Type) -> Any:
    if not dtype.names:
        return b"" if (inner := element(dtype)) is None else np.empty(0, inner)
    zero = np.zeros((), dtypes.native(dtype))
    for name in dtype.names:
        if dtype[name].hasobject:
            zero[name].fill(_zero(dtype[name].base))
    return zero[()]
