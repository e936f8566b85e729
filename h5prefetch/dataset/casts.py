"""Which casts a field may ask for, and those that the client makes itself.

The daemon casts numbers as it copies them. Text and variable-length values are cast here, so that
a value which will not convert fails its own batch and no other.
"""

from typing import Any

import numpy as np

from h5prefetch.errors import UsageError
from h5prefetch.model.arrays import Array, Type
from h5prefetch.model.variable import element

FAULTS = (ValueError, TypeError, OverflowError)
"""What NumPy raises for a value that will not convert."""


def is_text(dtype: Type) -> bool:
    return dtype.kind == "S" or (dtype.kind == "O" and element(dtype) is None)


def is_opaque(dtype: Type) -> bool:
    return dtype.kind == "V" and dtype.names is None and dtype.subdtype is None


def parses(stored: Type, wanted: Type) -> bool:
    """Whether the cast reads text as numbers or dates, so that only the values can tell."""
    return is_text(stored) and wanted.kind in "iufcmM"


def is_possible(stored: Type, wanted: Type) -> bool:
    if wanted.hasobject or wanted.subdtype:
        return stored.hasobject
    if (inner := element(stored)) is not None:
        return is_possible(inner, wanted)
    if is_opaque(stored):
        return is_opaque(wanted)  # NumPy allows more, and then fails on each value.
    return bool(np.can_cast(stored, wanted, "unsafe"))


def cast(values: Any, wanted: Type) -> Any:
    """As `astype`, but text is UTF-8, and arrays within an array are cast each by itself."""
    array = np.asarray(values)
    if array.dtype == object and isinstance(values, np.ndarray):
        each = np.empty(array.shape, object)
        for index in np.ndindex(array.shape):
            each[index] = cast(array[index], wanted)
        return each
    if array.dtype.kind == "S" and wanted.kind == "U":
        array = _decoded(array)
    result = array.astype(wanted)
    return result if isinstance(values, np.ndarray) else result[()]


def refusal(name: str, stored: Type, wanted: Type, why: str = "") -> UsageError:
    remedy = "leave out dtype, and convert it in a transform"
    if stored.names:
        remedy = f"name a member of it, as member={stored.names[0]!r}, or leave out dtype"
    elif is_opaque(stored):
        remedy = "leave out dtype, and decode each sample's .tobytes() in a transform"
    return UsageError(
        f"{name} is {type_name(stored)}, which cannot be delivered as {type_name(wanted)}"
        f"{why and f' ({why})'}; {remedy}"
    )


def type_name(dtype: Type) -> str:
    if (inner := element(dtype)) is not None:
        return f"variable-length {type_name(inner)}"
    if dtype.kind == "O" and dtype.metadata:
        return "variable-length text (object)"
    if not dtype.itemsize:
        return dtype.name
    if dtype.kind == "S":
        return f"text ({dtype})"
    return f"opaque ({dtype})" if is_opaque(dtype) else str(dtype)


def _decoded(text: Array) -> Array:
    try:
        return text.astype(str)
    except UnicodeDecodeError:
        return np.asarray(np.char.decode(text, "utf-8", "surrogateescape"))
