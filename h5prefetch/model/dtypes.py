"""NumPy types as text, with the metadata by which h5py marks enums, strings and vlens.

A plain type is its NumPy code, such as `<f4`. Anything else is JSON.
"""

import functools
import json
import re
from typing import Any

import numpy as np

from h5prefetch.errors import UnsupportedError, UsageError

_CODE = re.compile(r"[<>|](?:[biufcSUV]\d+|O|[mM]8(?:\[\w+\])?)", re.ASCII)
_VLEN_STRINGS = {"str": str, "bytes": bytes}


def encode(dtype: np.dtype[Any]) -> str:
    """Raises UnsupportedError for references, which mean nothing outside their open file."""
    tree = _tree(dtype)
    return tree if isinstance(tree, str) else json.dumps(tree, separators=(",", ":"))


@functools.lru_cache(maxsize=1024)
def decode(text: str) -> np.dtype[Any]:
    try:
        return _dtype(json.loads(text) if text.startswith("{") else text)
    except (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError):
        raise UsageError(f"{text!r:.200} does not describe a type") from None


def native(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The same type, offsets and metadata in this machine's byte order."""
    # `isnative` overlooks the elements of array members, so there is no shortcut for compounds.
    plain = dtype.names is None and dtype.subdtype is None
    return dtype if plain and dtype.isnative else dtype.newbyteorder("=")


def _tree(dtype: np.dtype[Any]) -> Any:
    tree: dict[str, Any]
    if dtype.subdtype is not None:
        tree = {"base": _tree(dtype.subdtype[0]), "shape": dtype.subdtype[1]}
    elif dtype.fields is not None:
        members = [(name, *dtype.fields[name][:2]) for name in dtype.names or ()]
        fields = [(name, _tree(member), offset) for name, member, offset in members]
        tree = {"fields": fields, "size": dtype.itemsize}
    elif not _CODE.fullmatch(dtype.str):
        raise UnsupportedError(f"the type {dtype} has no fixed form; use a plain NumPy type")
    elif dtype.metadata:
        tree = {"base": dtype.str}
    else:
        return dtype.str
    if dtype.metadata:
        tree["metadata"] = {key: _mark(key, value) for key, value in dtype.metadata.items()}
    return tree


def _mark(key: str, value: Any) -> Any:
    if key == "ref":
        raise UnsupportedError(
            "HDF5 references mean nothing outside their open file; "
            "name the datasets that they point to instead"
        )
    if key == "vlen":
        return value.__name__ if value is str or value is bytes else _tree(np.dtype(value))
    if key == "enum":
        # h5py leaves a name as bytes when it is not UTF-8.
        return [
            (name if isinstance(name, str) else list(name), int(number))
            for name, number in value.items()
        ]
    return value


def _dtype(tree: Any) -> np.dtype[Any]:
    if isinstance(tree, str):
        if not _CODE.fullmatch(tree):
            raise ValueError(tree)
        return np.dtype(tree)
    form: Any
    if "fields" in tree:
        form = {
            "names": [name for name, _, _ in tree["fields"]],
            "formats": [_dtype(member) for _, member, _ in tree["fields"]],
            "offsets": [offset for _, _, offset in tree["fields"]],
            "itemsize": tree["size"],
        }
    elif "shape" in tree:
        form = (_dtype(tree["base"]), tuple(tree["shape"]))
    else:
        form = _dtype(tree["base"])
    metadata = {key: _unmark(key, value) for key, value in tree.get("metadata", {}).items()}
    dtype: np.dtype[Any] = np.dtype(form, metadata=metadata) if metadata else np.dtype(form)
    return dtype


def _unmark(key: str, value: Any) -> Any:
    if key == "vlen":
        return _VLEN_STRINGS[value] if value in ("str", "bytes") else _dtype(value)
    if key == "enum":
        return {name if isinstance(name, str) else bytes(list(name)): n for name, n in value}
    return value
