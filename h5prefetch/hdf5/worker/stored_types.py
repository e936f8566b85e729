"""What h5py makes of a stored type, and whether its raw bytes are already those values."""

import struct
from typing import Any, NamedTuple

import numpy as np
from h5py import h5t

from h5prefetch.errors import UnsupportedError
from h5prefetch.hdf5.worker.library import Id
from h5prefetch.model import dtypes, variable

_MAX_KNOWN = 256
_ONE_LOW_BIT = struct.pack("<HH", 0, 1)
"""The offset and precision that end a bool's encoded type."""


class StoredType(NamedTuple):
    dtype: np.dtype[Any]
    """As h5py gives it, an array type included."""
    element: np.dtype[Any]
    axes: tuple[int, ...]
    """Of an array type."""
    code: str
    """`element`, encoded."""
    memory: Id
    """The HDF5 type to read with."""
    reason: str
    """Why the raw bytes will not do. Empty when they will."""


_known: dict[bytes, StoredType] = {}


def analyse(dataset: Id) -> StoredType:
    """Raises UnsupportedError for references, and for types that NumPy lacks."""
    stored = dataset.get_type()
    key = stored.encode()
    if key not in _known:
        if len(_known) == _MAX_KNOWN:
            _known.clear()
        _known[key] = _analyse(stored)
    return _known[key]


def _analyse(stored: Id) -> StoredType:
    try:
        dtype = stored.dtype
        memory = h5t.py_create(dtype) if dtype.hasobject else _memory(stored, dtype)
    except (TypeError, ValueError) as error:
        raise UnsupportedError(
            f"NumPy has no type for its values ({error}); store them in a plain type"
        ) from None
    element, axes = dtype, ()
    while element.subdtype is not None:
        element, axes = element.subdtype[0], axes + element.subdtype[1]
    if dtype.hasobject:
        reason = (
            "" if _is_flat(stored, element) else "its variable-length values are not plain runs"
        )
    elif not _is_plain(stored, dtype):
        reason = "HDF5 converts its stored type when it is read"
    else:
        reason = ""
    return StoredType(dtype, element, axes, dtypes.encode(element), memory, reason)


def _memory(stored: Id, dtype: np.dtype[Any]) -> Id:
    """As h5py's, which has no conversion for the bit fields in which PyTables stores bools."""
    kind = stored.get_class()
    if kind == h5t.BITFIELD and dtype.itemsize == 1:
        return h5t.STD_B8LE
    if kind == h5t.ARRAY and dtype.subdtype is not None:
        return h5t.array_create(_memory(stored.get_super(), dtype.subdtype[0]), dtype.subdtype[1])
    if kind != h5t.COMPOUND or dtype.fields is None:
        return h5t.py_create(dtype)
    compound = h5t.create(h5t.COMPOUND, dtype.itemsize)
    for i, name in enumerate(dtype.names or ()):
        member, offset = dtype.fields[name][:2]
        compound.insert(
            stored.get_member_name(i), offset, _memory(stored.get_member_type(i), member)
        )
    return compound


def _is_flat(stored: Id, dtype: np.dtype[Any]) -> bool:
    """Whether each element refers to bytes that are its value as they are."""
    while stored.get_class() == h5t.ARRAY:
        stored = stored.get_super()
    if variable.is_text(dtype):
        return True
    inner = variable.element(dtype)
    if inner is None or variable.flat_element(dtype) is None or inner != dtypes.native(inner):
        return False
    return _is_plain(stored.get_super(), inner)


def _is_plain(stored: Id, dtype: np.dtype[Any]) -> bool:
    """Whether reading would leave the bytes of every value as they are."""
    if stored.get_size() != dtype.itemsize:
        return False
    if stored.equal(h5t.py_create(dtype)):
        return True
    kind = stored.get_class()
    if kind == h5t.COMPOUND and dtype.fields is not None:
        members = [dtype.fields[name] for name in dtype.names or ()]
        return len(members) == stored.get_nmembers() and all(
            stored.get_member_offset(i) == member[1]
            and _is_plain(stored.get_member_type(i), member[0])
            for i, member in enumerate(members)
        )
    if kind == h5t.ARRAY and dtype.subdtype is not None:
        return _is_plain(stored.get_super(), dtype.subdtype[0])
    if kind == h5t.ENUM and dtype.kind in "iu":
        return _is_plain(stored.get_super(), np.dtype(dtype.str))
    if kind == h5t.STRING:
        # HDF5 clears what follows a terminator, and in one byte nothing can.
        return dtype.itemsize == 1 and stored.get_strpad() == h5t.STR_NULLTERM
    if kind == h5t.BITFIELD and stored.encode().endswith(_ONE_LOW_BIT):
        return dtype.itemsize == 1
    # A single byte has no order, though HDF5 records one.
    alike = {"|u1": (h5t.STD_U8BE, h5t.STD_B8LE, h5t.STD_B8BE), "|i1": (h5t.STD_I8BE,)}
    return any(stored.equal(other) for other in alike.get(dtype.str, ()))
