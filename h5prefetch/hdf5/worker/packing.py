"""Reads the attributes by which netCDF packs values, and takes them as xarray does."""

import os
from typing import Any, Literal

import h5py
import numpy as np
from h5py import h5a

from h5prefetch.hdf5.worker import library
from h5prefetch.hdf5.worker.library import Id
from h5prefetch.model import dtypes
from h5prefetch.model.arrays import Array
from h5prefetch.model.packing import Packing

_NAMES = (b"scale_factor", b"add_offset", b"_FillValue", b"missing_value", b"_Unsigned")
_MOST_MISSING = 64


def may_be_among(attributes: list[bytes]) -> bool:
    """Whether any of these attribute messages could be one that `packing` reads."""
    return any(name in message for message in attributes for name in _NAMES)


def packing(dataset: Id, code: str) -> Packing | None:
    """None if its values mean what they say. `code` is their encoded type."""
    stored = dtypes.decode(code)
    if stored.kind not in "iuf":
        return None
    try:
        if not h5a.get_num_attrs(dataset):
            return None
        attributes = h5py.AttributeManager(h5py.HLObject(dataset))
        names = [os.fsdecode(name) for name in _NAMES if h5a.exists(dataset, name)]
        found = _parse({name: attributes[name] for name in names}, dtypes.native(stored))
    except (*library.FAULTS, TypeError, ValueError) as error:
        # Only a field that unpacks has any need of them.
        return Packing(fault=f"its attributes cannot be used: {error!s:.200}")
    return None if found == Packing() else found


def _parse(attributes: dict[str, Any], stored: np.dtype[Any]) -> Packing:
    scale, offset = (_number(attributes, name) for name in ("scale_factor", "add_offset"))
    kind = _real_kind(attributes.get("_Unsigned"), stored)
    real = np.dtype(f"{kind}{stored.itemsize}") if kind else stored
    fill = _numbers(attributes, "_FillValue")
    if kind and fill.dtype.kind in "iu":
        fill = fill.astype(real)  # It wraps, as the values do.
    codes = [*fill.tolist(), *_numbers(attributes, "missing_value").tolist()]
    single = scale is not None and scale.dtype.char == "f"
    if offset is not None:
        single = single and offset.dtype.char == "f" and stored.name not in ("int32", "uint32")
    return Packing(
        None if scale is None else float(scale),
        None if offset is None else float(offset),
        single,
        kind,
        tuple(dict.fromkeys(code for code in codes if _can_hold(real, code))),
    )


def _real_kind(unsigned: Any, stored: np.dtype[Any]) -> Literal["", "i", "u"]:
    said = np.ravel(unsigned).tolist()
    if stored.kind == "i" and said in (["true"], [b"true"]):
        return "u"
    return "i" if stored.kind == "u" and said in (["false"], [b"false"]) else ""


def _number(attributes: dict[str, Any], name: str) -> Any:
    if name not in attributes:
        return None
    values = _numbers(attributes, name)
    if len(values) != 1 or not np.isfinite(values[0]):
        raise ValueError(f"{name} is {attributes[name]!r}, and must be one number")
    return values[0]


def _numbers(attributes: dict[str, Any], name: str) -> Array:
    value = attributes.get(name, ())
    values = np.ravel(() if isinstance(value, h5py.Empty) else value)
    if values.dtype.kind not in "iuf" or len(values) > _MOST_MISSING:
        raise ValueError(f"{name} is {value!r}, and must be a number")
    return values


def _can_hold(dtype: np.dtype[Any], value: float) -> bool:
    """A code that no stored value equals marks nothing, and NaN is missing as it is."""
    with np.errstate(all="ignore"):
        return bool(np.array(value).astype(dtype).item() == value)
