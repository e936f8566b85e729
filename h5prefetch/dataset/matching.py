"""Which fields of several datasets correspond, and whether their samples can share a batch."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from h5prefetch.dataset import casts
from h5prefetch.dataset.fields import Index, Leaf, Seed
from h5prefetch.dataset.stored import Spec, common_shape
from h5prefetch.errors import UsageError

_FORMS = {np.ndarray: "one array", list: "a list", tuple: "(values, offsets)"}


def places(first: Any, other: Any) -> list[int] | None:
    """For each field of one structure, its place in another. None if they are not alike.

    Both hold their fields' numbers. The order of a dict's keys is no matter.
    """
    found = list(_places(first, other))
    return None if None in found else [each for each in found if each is not None]


def _places(first: Any, other: Any) -> Iterator[int | None]:
    if isinstance(first, int) and isinstance(other, int):
        yield other
    elif isinstance(first, dict) and isinstance(other, dict) and first.keys() == other.keys():
        for key, child in first.items():
            yield from _places(child, other[key])
    elif _is_list(first) and _is_list(other) and len(first) == len(other):
        for pair in zip(first, other, strict=True):
            yield from _places(*pair)
    else:
        yield None


def _is_list(node: Any) -> bool:
    return isinstance(node, tuple | list)


def common_spec(leaves: list[Leaf], specs: list[Spec], empty: list[Any]) -> Spec:
    """Of one field. The lists go by dataset, and `empty` has its batches of no samples."""
    for leaf, spec, value in zip(leaves, specs, empty, strict=True):
        fault = _mismatch((leaves[0], leaf), specs[0], spec, type(empty[0]), type(value))
        if fault:
            raise UsageError(f"{leaves[0]} cannot be joined with {leaf}: {fault}")
    widest = max(specs, key=lambda spec: spec.dtype.itemsize).dtype
    return Spec(common_shape([spec.shape for spec in specs]), widest)


def _mismatch(leaves: tuple[Leaf, Leaf], a: Spec, b: Spec, form: type, other_form: type) -> str:
    if any(isinstance(leaf, Index | Seed) for leaf in leaves) and len(set(map(repr, leaves))) > 1:
        return "give every dataset the same in that place"
    if form is not other_form:
        return (
            f"a batch of one is {_FORMS[form]}, and of the other {_FORMS[other_form]}; give both "
            "the same ragged="
        )
    if a.dtype != b.dtype and not (a.dtype.kind == b.dtype.kind and a.dtype.kind in "SU"):
        return (
            f"one is {casts.type_name(a.dtype)}, and the other {casts.type_name(b.dtype)}; give "
            "both the same dtype="
        )
    first = int(form is tuple)
    lengths = zip(a.shape[first:], b.shape[first:], strict=False)
    unlike = len(a.shape) != len(b.shape) or any(None not in n and n[0] != n[1] for n in lengths)
    if unlike and form is not list:
        return (
            f"their samples have shapes {a.shape} and {b.shape}; give both ragged=True for a "
            "list, or select= to crop them alike"
        )
    return ""
