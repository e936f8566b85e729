"""MATLAB 7.3, which stores an empty array as its sizes, and an object as a handle."""

import numpy as np

from h5prefetch.conventions.meaning import Item, said
from h5prefetch.model.layout import Notes

OWN = ("MATLAB_class", "MATLAB_empty", "MATLAB_object_decode")
_TYPES = {"double": "f8", "single": "f4", "logical": "u1", "char": "u2"}
_MOST_AXES = 32


def notes(item: Item) -> Notes | None:
    """Of a dataset whose stored values are no data."""
    if np.any(item.attributes.get("MATLAB_empty", 0)):
        if (kind := said(item, "MATLAB_class")) == "canonical empty":
            return None  # It is only there for references to lead to.
        sizes = (
            item.values().ravel()[::-1].tolist() if np.prod(item.shape or ()) <= _MOST_AXES else []
        )
        is_integer = kind.removeprefix("u") in ("int8", "int16", "int32", "int64")
        dtype = np.dtype(kind if is_integer else _TYPES.get(kind, "f8"))
        # HDF5 has MATLAB's axes in reverse.
        shape = tuple(map(int, sizes)) if 0 in sizes and min(sizes) == 0 else (0,)
        return Notes(empty=(shape, dtype.str))
    if "MATLAB_object_decode" in item.attributes:
        return Notes(stand_in=f"the handle of a MATLAB {said(item, 'MATLAB_class')}")
    return None


def hint(group: Item) -> str:
    if "MATLAB_sparse" not in group.attributes:
        return ""
    return "it is a MATLAB sparse matrix; read 'data' and 'ir' with offsets= naming 'jc'"
