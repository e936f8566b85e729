"""Dicts of arrays, and arguments that differ by key. A key is a path below the Writer's own."""

import contextlib
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from h5prefetch.errors import ArgumentTypeError, UsageError
from h5prefetch.writing.spec import Request

ONE_ARRAY = ""
"""The key of a batch that is no dict."""


def flattened(batch: Any) -> dict[str, Any]:
    """Each array by its key, with those of nested dicts joined by slashes."""
    if not isinstance(batch, Mapping):
        return {ONE_ARRAY: batch}
    if not batch:
        raise UsageError("a dict has no keys, and so nothing to write")
    found: dict[str, Any] = {}
    for key, value in batch.items():
        if not isinstance(key, str) or "\0" in key or {"", "."} & set(key.split("/")):
            raise ArgumentTypeError(f"a key must be the name of a dataset, not {key!r}")
        for inner, array in flattened(value).items():
            path = f"{key}/{inner}" if inner else key
            if any(is_within(path, other) or is_within(other, path) for other in found):
                raise UsageError(f"two keys both need the name {path!r}. Rename one")
            found[path] = array
    return found


def is_within(path: str, group: str) -> bool:
    return f"{path}/".startswith(f"{group}/")


class Requests:
    """A Writer's arguments. Each but `length` is one value for all keys, or a dict of some."""

    def __init__(self, length: Any, **arguments: Any) -> None:
        self._by_key = {
            name: flattened(value) for name, value in arguments.items() if _is_by_key(name, value)
        }
        self._shared = {name: None if name in self._by_key else v for name, v in arguments.items()}
        self.length = Request.parse(length=length, **self._shared).length
        self._parsed: dict[str, Request] = {}
        for values in self._by_key.values():
            for key in values:
                self.of(key)

    def of(self, key: str) -> Request:
        if key not in self._parsed:
            own = {name: values.get(key) for name, values in self._by_key.items()}
            self._parsed[key] = Request.parse(length=self.length, **self._shared | own)
        return self._parsed[key]

    def check_keys(self, keys: Collection[str]) -> None:
        for name, values in self._by_key.items():
            if unknown := sorted(values.keys() - keys):
                raise UsageError(
                    f"`{name}` has the key {unknown[0]!r}, but the batch {described(keys)}"
                )


def described(keys: Collection[str]) -> str:
    return "is one array" if ONE_ARRAY in keys else f"is a dict of {', '.join(map(repr, keys))}"


def _is_by_key(name: str, value: Any) -> bool:
    if name == "dtype" and isinstance(value, Mapping):
        with contextlib.suppress(TypeError, ValueError, KeyError):
            np.dtype(value)  # type: ignore[call-overload]
            return False  # NumPy has dicts of its own, for records.
    return isinstance(value, Mapping)
