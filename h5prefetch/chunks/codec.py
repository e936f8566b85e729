"""What every filter's decoder keeps to."""

from collections.abc import Callable
from typing import Any

Codec = Callable[..., Any]
"""`codec(data, out=buffer)` gives the part of `buffer` that it filled.

It runs in the daemon, on bytes that may be damaged. So it checks whatever its library trusts.
"""

FAULTS = (RuntimeError, ValueError, OverflowError)
"""What a codec raises for bad data."""


class UnusualError(Exception):
    """The chunk may well be sound, but only HDF5 can tell."""


def fitted(out: Any, length: int) -> Any:
    if length > len(out):
        raise ValueError(f"it decodes to {length} bytes, where at most {len(out)} fit")
    return out[:length]
