"""The kinds of field, as users write them. They are checked here and hold no data."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from h5prefetch.dataset.files import Files, as_paths
from h5prefetch.errors import ArgumentTypeError, UsageError
from h5prefetch.model import arguments, containers, dtypes
from h5prefetch.model.arrays import Array
from h5prefetch.model.selection import parse_select

Boxes = Callable[[Array, np.random.Generator], tuple[Any, Any, Any]]
Paths = str | bytes | Sequence[str | bytes]


class Field:
    """One array of each batch, and how its samples lie in the files.

    Args:
        path: The dataset, or a list of them. `*` matches within one level, sorted naturally.
        files: This field's own files, in place of the dataset's.
        axis: The axis that samples run along. A tuple runs over several, the last fastest. With
            None, a whole dataset is one sample.
        select: A slice, integer or index list for each remaining axis, as `np.s_[[5, 1], ::2]`.
        window: Row offsets from the sample's own row. Adds an axis after the batch axis.
        edge: What a window or a box does at the end of a part: "drop", "repeat" or "zero".
        rows: This field's row for each row of the other fields.
        boxes: `f(samples, rng) -> (part, start, stop)`, for patches, crops and ragged ranges.
        ragged: True gives a list of arrays, and "concat" gives `(values, offsets)`.
        dtype: Cast as NumPy's `astype` does. `str` decodes UTF-8.
    """

    def __init__(
        self,
        path: Paths,
        *,
        files: Files | None = None,
        axis: int | Sequence[int] | None = 0,
        select: Any = None,
        window: Iterable[int] | None = None,
        edge: Literal["drop", "repeat", "zero"] = "drop",
        rows: ArrayLike | None = None,
        boxes: Boxes | None = None,
        ragged: bool | Literal["concat"] = False,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.path = _listed(path)
        self.patterns = _patterns(self.path)
        self.files = None if files is None else as_paths(files)
        self.axes = _axes(axis)
        self.select = parse_select(select)
        self.window = _window(window)
        self.edge, self.boxes, self.ragged = edge, boxes, ragged
        self.rows = None if rows is None else arguments.integers(rows, "rows")
        self.dtype = _dtype(dtype)
        self._check()

    def __repr__(self) -> str:
        return f"Field({_shown(self.path)})"

    def _check(self) -> None:
        if self.edge not in ("drop", "repeat", "zero"):
            raise UsageError(f'edge must be "drop", "repeat" or "zero", not {self.edge!r}')
        if self.ragged not in (False, True, "concat"):
            raise UsageError(f'ragged must be False, True or "concat", not {self.ragged!r}')
        if not self.axes and (self.window is not None or self.boxes is not None):
            raise UsageError(
                f"{self} has axis=None, so a window or boxes have no axis to lie along"
            )
        if self.boxes is None:
            return
        if not callable(self.boxes):
            raise ArgumentTypeError(
                "boxes must be a function: f(samples, rng) -> part, start, stop"
            )
        if self.window is not None or self.rows is not None:
            raise UsageError(f"{self} has boxes, which say what to read; leave out window and rows")


class Index:
    """The number of each sample. In a subset or a `concat` it is the number in the parent.

    Args:
        local: Give the sample's place in the dataset that is read, from 0 up to its length.
    """

    def __init__(self, *, local: bool = False) -> None:
        if not isinstance(local, bool | np.bool_):
            raise ArgumentTypeError(f"local must be True or False, not {local!r}")
        self.local = bool(local)

    def __repr__(self) -> str:
        return "Index(local=True)" if self.local else "Index()"


class Seed:
    """A non-negative int64 for each sample, to seed its augmentation with.

    It follows from the loader's seed, the epoch and the sample's place in the order, so it differs
    in each epoch and repeats on resume. Outside a loader it comes from NumPy's global generator.
    """

    def __repr__(self) -> str:
        return "Seed()"


class Mask:
    """True where a row of `field`'s window is real, and false where `edge` filled it in."""

    def __init__(self, field: Field) -> None:
        if not isinstance(field, Field) or field.window is None:
            raise UsageError(f"Mask takes a Field that has a window, not {field!r}")
        self.field = field

    def __repr__(self) -> str:
        return f"Mask({self.field})"


class Attr:
    """An attribute of a dataset, a group or "/". It repeats as a field with `axis=None` does."""

    def __init__(self, path: Paths, name: str | bytes, *, files: Files | None = None) -> None:
        if not isinstance(name, str | bytes):
            raise ArgumentTypeError(f"an attribute's name must be a string, not {name!r}")
        self.path, self.name = _listed(path), name
        self.patterns = _patterns(self.path)
        self.files = None if files is None else as_paths(files)

    def __repr__(self) -> str:
        return f"Attr({_shown(self.path)}, {self.name!r})"


Leaf = Field | Index | Seed | Mask | Attr


def encode_name(name: str | bytes) -> bytes:
    return name if isinstance(name, bytes) else name.encode(errors="surrogateescape")


def _listed(path: Any) -> Any:
    """A copy, since a configuration's list may change, or refuse to be pickled."""
    if isinstance(path, tuple) or not (containers.is_list(path) or isinstance(path, Iterator)):
        return path
    return list(path)


def _shown(path: Any) -> str:
    """A list can name thousands of episodes, which would drown a message."""
    if containers.is_list(path) and len(path) > 3:
        return f"[{path[0]!r}, and {len(path) - 1} more]"
    return repr(path)


def _patterns(path: Any) -> tuple[bytes, ...]:
    paths = path if containers.is_list(path) else [path]
    paths = [os.fspath(each) if isinstance(each, os.PathLike) else each for each in paths]
    if not paths or not all(isinstance(each, str | bytes) and each for each in paths):
        raise ArgumentTypeError(
            f"a path must name a dataset, or be a list of names, not {path!r:.200}"
        )
    return tuple(map(encode_name, paths))


def _axes(axis: Any) -> tuple[int, ...]:
    if axis is None:
        return ()
    axes = axis if containers.is_list(axis) else [axis]
    return tuple(arguments.integer(each, "axis") for each in axes)


def _window(window: Any) -> Array | None:
    if window is None:
        return None
    if not isinstance(window, Iterable):
        raise ArgumentTypeError(f"window must be row offsets, such as range({window!r})")
    offsets = arguments.integers(list(window), "window")
    if not len(offsets):
        raise UsageError("window is empty; give at least one row offset")
    return offsets


def _dtype(dtype: Any) -> np.dtype[Any] | None:
    try:
        return None if dtype is None else dtypes.native(np.dtype(containers.plain(dtype)))
    except (TypeError, ValueError):
        raise ArgumentTypeError(
            f'dtype must be a NumPy type such as "float32", not {dtype!r}'
        ) from None
