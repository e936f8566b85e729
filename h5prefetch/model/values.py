"""Attributes, and variable-length values that are no plain runs, as bytes.

The format is msgpack. Bytes and Python numbers stand for themselves, and the rest is a list that
starts with its kind.
"""

from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from h5prefetch.errors import UnsupportedError, UsageError
from h5prefetch.model import dtypes

_TEXT, _ARRAY, _SCALAR = range(3)
_PLAIN = frozenset({bytes, int, float, bool, type(None)})


def pack(value: Any) -> bytes:
    """Raises UnsupportedError for references and anything else that is not data."""
    return msgspec.msgpack.encode(_tree(value))


def unpack(packed: bytes | bytearray | memoryview) -> Any:
    """The value again. Arrays are writable and in native byte order."""
    try:
        return _value(msgspec.msgpack.decode(packed))
    except (msgspec.DecodeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise UsageError(f"these bytes are not a packed value: {error}") from None


def _tree(value: Any) -> Any:
    if type(value) in _PLAIN:
        return value
    if isinstance(value, np.ndarray | np.generic):
        array = np.asarray(value)
        kind = _ARRAY if isinstance(value, np.ndarray) else _SCALAR
        return kind, dtypes.encode(array.dtype), array.shape, _contents(array)
    if isinstance(value, str):
        return _TEXT, value.encode(errors="surrogatepass")
    raise UnsupportedError(
        f"a {type(value).__name__} is not data that can be put in a batch; read it with h5py"
    )


def _contents(array: NDArray[Any]) -> Any:
    if not array.dtype.hasobject:
        return array.tobytes()
    if array.dtype.names is None:
        return [_tree(element) for element in array.flat]
    return [_contents(array[name]) for name in array.dtype.names]


def _value(tree: Any) -> Any:
    if not isinstance(tree, list):
        return tree
    if tree[0] == _TEXT:
        return str(tree[1], errors="surrogatepass")
    kind, code, shape, contents = tree
    stored = dtypes.decode(code)
    array = np.zeros(shape, dtypes.native(stored))
    _fill(array, stored, contents)
    return array if kind == _ARRAY else array[()]


def _fill(array: NDArray[Any], stored: np.dtype[Any], contents: Any) -> None:
    if not stored.hasobject:
        if array.nbytes:
            array[...] = np.frombuffer(contents, stored).reshape(array.shape)
    elif stored.names is None:
        for index, element in zip(np.ndindex(array.shape), contents, strict=True):
            array[index] = _value(element)
    else:
        for name, member in zip(stored.names, contents, strict=True):
            _fill(array[name], _element(stored[name]), member)


def _element(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtype if dtype.subdtype is None else _element(dtype.subdtype[0])
