"""The few HDF5 functions that h5py does not wrap, or wraps with limits.

They come from the library that h5py has loaded. Callers must hold h5py's lock if other threads
may be using it.
"""

import ctypes
import re
from collections.abc import Callable
from ctypes import byref, c_int, c_int64, c_size_t, c_ssize_t, c_uint, c_uint64, c_void_p
from typing import Any

from h5py import h5i, h5p, h5s

from h5prefetch.chunks.grid import damage
from h5prefetch.errors import BudgetError, Error, Failure, UnsupportedError
from h5prefetch.hdf5.requests import TOO_LARGE
from h5prefetch.model.layout import Filter

Id = Any
"""One of h5py's low-level identifiers. It closes when the last reference to it goes."""

FAULTS = (OSError, RuntimeError, ValueError, KeyError, TypeError, OverflowError, MemoryError)
"""What h5py raises for a file that it cannot make sense of."""

_EXTENSIBLE_ARRAY = 4
_DONT_FILTER_PARTIAL_CHUNKS = 2
_MAX_PARAMETERS = 256

# Looking a symbol up in one of h5py's extensions also searches the libraries that it links.
_hdf5 = ctypes.PyDLL(h5p.__file__)


def _bind(name: str, result: Any, *arguments: Any) -> Callable[..., int]:
    def check(value: Any, *_: Any) -> Any:
        if value < 0:
            raise OSError(f"{name} failed")
        return value

    function = _hdf5[name]
    function.restype, function.argtypes, function.errcheck = result, arguments, check
    return function


_hid, _out = c_int64, c_void_p
_open_by_address = _bind("H5Oopen_by_addr", _hid, _hid, c_uint64)
_index_type = _bind("H5Dget_chunk_index_type", c_int, _hid, _out)
_chunk_options = _bind("H5Pget_chunk_opts", c_int, _hid, _out)
_fill_value = _bind("H5Pget_fill_value", c_int, _hid, _hid, _out)
_filter = _bind("H5Pget_filter2", c_int, _hid, c_uint, _out, _out, _out, c_size_t, _out, _out)
_source_file = _bind("H5Pget_virtual_filename", c_ssize_t, _hid, c_size_t, _out, c_size_t)
_source_path = _bind("H5Pget_virtual_dsetname", c_ssize_t, _hid, c_size_t, _out, c_size_t)
_project = _bind("H5Sselect_project_intersection", _hid, _hid, _hid, _hid)


def explained(error: Exception) -> Error:
    """Our error for one of the `FAULTS` of a read."""
    if isinstance(error, MemoryError) or re.search("allocat|memory", str(error)):
        return BudgetError(TOO_LARGE)
    if re.search("conversion|convert|data type class|not supported|not implemented", str(error)):
        return UnsupportedError(
            f"h5py cannot read this type ({error}); store the values in a plain one, with the "
            "program that wrote them"
        )
    return damage(error)


def failure(error: Exception) -> Failure:
    return Failure.of(error if isinstance(error, Error) else explained(error))


def open_by_address(file: Id, address: int) -> Id:
    return h5i.wrap_identifier(_open_by_address(file.id, address))


def has_extensible_index(dataset: Id) -> bool:
    kind = c_int()
    _index_type(dataset.id, byref(kind))
    return kind.value == _EXTENSIBLE_ARRAY


def has_unfiltered_edges(creation: Id) -> bool:
    options = c_uint()
    _chunk_options(creation.id, byref(options))
    return bool(options.value & _DONT_FILTER_PARTIAL_CHUNKS)


def fill_value(creation: Id, datatype: Id) -> bytes:
    """One element, in a type of fixed size."""
    value = ctypes.create_string_buffer(datatype.get_size())
    _fill_value(creation.id, datatype.id, value)
    return value.raw


def filters(creation: Id) -> tuple[Filter, ...]:
    stages = []
    for i in range(creation.get_nfilters()):
        count, values = c_size_t(_MAX_PARAMETERS), (c_uint * _MAX_PARAMETERS)()
        name = ctypes.create_string_buffer(256)
        code = _filter(creation.id, i, None, byref(count), values, len(name), name, None)
        stages.append(Filter(code, name.value.decode(errors="replace"), (*values[: count.value],)))
    return tuple(stages)


def source_names(creation: Id, mapping: int) -> tuple[bytes, bytes]:
    """The file and dataset of a virtual mapping, which need not be UTF-8."""
    names = []
    for function in (_source_file, _source_path):
        name = ctypes.create_string_buffer(function(creation.id, mapping, None, 0) + 1)
        function(creation.id, mapping, name, len(name))
        names.append(name.value)
    return names[0], names[1]


def project(source: Id, target: Id, within: Id) -> Id:
    """Two selections pair their elements in order. Gives the partners of those `within`."""
    return h5s.SpaceID(_project(source.id, target.id, within.id))
