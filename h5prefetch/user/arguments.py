"""Checks for the numbers, index arrays and selections that users pass."""

import operator
from collections.abc import Mapping, MappingView, Sequence
from typing import Any

import numpy as np

from h5prefetch.errors import ArgumentTypeError, OutOfRangeError, UsageError
from h5prefetch.model.arrays import Array
from h5prefetch.model.selection import Pick, Span


def integer(value: Any, name: str, least: int | None = None) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise ArgumentTypeError(f"{name} must be an integer, not {value!r}")
    number = operator.index(value)
    if least is not None and number < least:
        raise UsageError(f"{name} must be at least {least}, not {number}")
    return number


def integers(values: Any, name: str, ndim: int | None = 1) -> Array:
    """A new int64 array. NumPy would silently round floats and read a mask as 0s and 1s."""
    array = _array(values, name)
    if array.dtype.kind == "O" and all(isinstance(each, int) for each in array.flat):
        array = array.clip(-(1 << 62), 1 << 62).astype(np.int64)
    if array.size and array.dtype.kind not in "iu":
        raise ArgumentTypeError(
            f"{name} must be integers, not {array.dtype} such as {array.flat[0]!r}"
        )
    if ndim is not None and array.ndim != ndim:
        raise ArgumentTypeError(
            f"{name} must be a flat list of integers, not of shape {array.shape}"
        )
    return (array.clip(0, 1 << 62) if array.dtype == np.uint64 else array).astype(np.int64)


def first_outside(indices: Array, length: int) -> int | None:
    """Make negative indices count from the end, in place, and find the first that is no sample."""
    if not len(indices) or (indices.min() >= 0 and indices.max() < length):
        return None
    outside = (indices < -length) | (indices >= length)
    indices[(indices < 0) & ~outside] += length
    return int(outside.argmax()) if outside.any() else None


def out_of_range(index: int, length: int) -> OutOfRangeError:
    return OutOfRangeError(
        f"index {index} is out of range for a dataset of {length} samples; use indices below "
        "len(dataset)"
    )


def samples(values: Any, length: int) -> Array:
    """Sample numbers from a list, an array, a slice or a mask."""
    if isinstance(values, slice):
        return np.arange(*values.indices(length))
    mask = _array(values, "indices")
    if mask.dtype == np.bool_ and mask.ndim == 1:
        if len(mask) != length:
            raise OutOfRangeError(f"a mask of {len(mask)} does not fit {length} samples")
        return np.flatnonzero(mask)
    indices = integers(mask, "indices")
    if (position := first_outside(indices, length)) is not None:
        raise out_of_range(indices[position], length)
    return indices


def _array(values: Any, name: str) -> Array:
    try:
        return np.asarray(for_numpy(values))
    except (ValueError, TypeError) as error:
        raise ArgumentTypeError(f"{name} must be an array of integers: {error}") from None


def is_list(value: Any) -> bool:
    """Whether it holds items in an order. Text is one item."""
    if isinstance(value, np.ndarray):
        return value.ndim > 0
    return isinstance(value, Sequence | MappingView) and not isinstance(value, str | bytes)


def for_numpy(value: Any) -> Any:
    """NumPy takes some containers for single objects, and asks others for attributes."""
    if isinstance(value, list | tuple | range | np.ndarray) or not is_list(value):
        return value
    return [for_numpy(each) for each in value]


def plain(value: Any) -> Any:
    """The same nesting in built-in dicts, lists and tuples."""
    if isinstance(value, Mapping):
        return {key: plain(each) for key, each in value.items()}
    if is_list(value):
        return (tuple if isinstance(value, tuple) else list)(map(plain, value))
    return value


def parse_select(select: Any) -> tuple[Pick, ...]:
    """Turn what a user wrote, such as `np.s_[[5, 1], :720:2]`, into picks."""
    if select is None:
        return ()
    items = select if isinstance(select, tuple) or _is_nested(select) else (select,)
    if sum(item is Ellipsis for item in items) > 1:
        raise UsageError(f"select={select!r} has more than one '...'; keep one")
    return tuple(_parse_pick(item) for item in items)


def _is_nested(select: Any) -> bool:
    """A configuration file has no tuples, so a list that holds lists has an entry for each axis."""
    if isinstance(select, np.ndarray | range) or not is_list(select):
        return False
    lists = [is_list(each) for each in select if not isinstance(each, int | np.integer)]
    return bool(lists) and all(lists)


def _parse_pick(item: Any) -> Pick:
    if item is Ellipsis:
        return None
    if isinstance(item, slice):
        bounds = (item.start, item.stop, item.step)
        if item.step == 0 or not all(b is None or hasattr(b, "__index__") for b in bounds):
            raise UsageError(f"select has {item!r}; a slice takes integers and a nonzero step")
        return Span(*(None if b is None else operator.index(b) for b in bounds))
    item = for_numpy(item)
    try:
        array = np.asarray(item)
    except ValueError:
        array = np.asarray(item, object)
    if array.ndim > 1 or (array.size and array.dtype.kind not in "iu"):
        raise ArgumentTypeError(
            f"select has {item!r:.80}; give a slice, an integer or a list of integers for each "
            "axis (np.flatnonzero turns a mask into such a list)"
        )
    return tuple(map(int, array)) if array.ndim else int(array)
