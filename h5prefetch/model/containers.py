"""Lists in whatever class users hold them, such as those of configuration libraries."""

from collections.abc import Mapping, MappingView, Sequence
from typing import Any

import numpy as np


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
