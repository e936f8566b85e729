"""The kinds of field, and the nesting that users write them in. They hold no data."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from h5prefetch.conventions import labels
from h5prefetch.dataset.files import Files, as_paths
from h5prefetch.errors import ArgumentTypeError, UsageError
from h5prefetch.model import dtypes
from h5prefetch.model.arrays import Array
from h5prefetch.model.selection import Span
from h5prefetch.user import arguments

Boxes = Callable[[Array, np.random.Generator], tuple[Any, Any, Any]]
Paths = str | bytes | Sequence[str | bytes]
Build = Callable[[Sequence[Any]], Any]


class Field:
    """One array of each batch, and how its samples lie in the files.

    Args:
        path: The dataset, or a list of them. `*` matches within one level and `**` any levels,
            sorted naturally.
        files: This field's own files, in place of the dataset's.
        axis: The axis that samples run along, by number or by name. A tuple runs over several, the
            last fastest. With None, a whole dataset is one sample.
        select: A slice, integer or index list for each remaining axis, as `np.s_[[5, 1], ::2]`; or
            labels by dimension, as `{"level": [850, 500]}`.
        window: Row offsets from the sample's own row. Adds an axis after the batch axis.
        edge: What a window or a box does at the end of a part: "drop", "repeat" or "zero".
        rows: This field's row for each row of the other fields.
        boxes: `f(samples, rng) -> (part, start, stop)`, for patches, crops and ragged ranges.
        ragged: True gives a list of arrays, and "concat" gives `(values, offsets)`.
        dtype: Cast as NumPy's `astype` does. `str` decodes UTF-8.
        member: One member of a compound type. A list stacks several on a new last axis.
        unpack: True applies each part's scale, offset, missing values and time units. False says
            that the stored values are meant, even where parts differ in those.
        offsets: A dataset of integers. Row `i` is `path[offsets[i]:offsets[i + 1]]`, in each part.
        span: A slice: the rows of each part that count, or the dates or labels that do.
        continuous: The parts are one series, so a window may cross from one into the next.
        sparse: Keep the rows of a sparse matrix in CSR form.
        categories: What a categorical column's codes are positions in, in place of the files' own.
        by_position: Join and pair parts as they lie, whatever their names, lengths, coordinates
            and units suggest.
    """

    def __init__(
        self,
        path: Paths,
        *,
        files: Files | None = None,
        axis: int | str | Sequence[int | str] | None = 0,
        select: Any = None,
        window: Iterable[int] | None = None,
        edge: Literal["drop", "repeat", "zero"] = "drop",
        rows: ArrayLike | None = None,
        boxes: Boxes | None = None,
        ragged: bool | Literal["concat"] | None = None,
        dtype: DTypeLike | None = None,
        member: str | Sequence[str] | None = None,
        unpack: bool | None = None,
        offsets: Paths | None = None,
        span: slice | tuple[slice, ...] | None = None,
        continuous: bool = False,
        sparse: bool = False,
        categories: Sequence[Any] | None = None,
        by_position: bool = False,
    ) -> None:
        self.path = _listed(path)
        self.patterns = _patterns(self.path)
        self.files = None if files is None else as_paths(files)
        self.axes = _axes(axis)
        self.labels = _labels(select) if isinstance(select, Mapping) else {}
        self.select = () if isinstance(select, Mapping) else arguments.parse_select(select)
        self.window = _window(window)
        self.edge, self.boxes = edge, boxes
        self.ragged = offsets is not None if ragged is None else ragged
        self.rows = None if rows is None else arguments.integers(rows, "rows")
        self.member = _member(member)
        self.unpack = None if unpack is None else _flag(unpack, "unpack")
        self.dtype = _dtype(dtype)
        self.offsets = None if offsets is None else _patterns(_listed(offsets))
        self.span, self.period = _span(span, self.axes)
        """In rows, and along the last axis in labels. If both could be meant, the files tell."""
        self.sparse = _flag(sparse, "sparse")
        self.categories = None if categories is None else _categories(categories)
        self.continuous = _flag(continuous, "continuous")
        self.by_position = _flag(by_position, "by_position")
        self._check()

    def __repr__(self) -> str:
        member = list(self.member) if isinstance(self.member, tuple) else self.member
        return f"Field({_shown(self.path)}{f', member={_shown(member)}' if member else ''})"

    def _check(self) -> None:
        if self.edge not in ("drop", "repeat", "zero"):
            raise UsageError(f'edge must be "drop", "repeat" or "zero", not {self.edge!r}')
        if self.ragged not in (False, True, "concat"):
            raise UsageError(f'ragged must be False, True or "concat", not {self.ragged!r}')
        if self.unpack and self.dtype is not None and self.dtype.kind not in "fM":
            raise UsageError(
                f"unpacked values are floats or times, so dtype cannot be {self.dtype}"
            )
        if self.unpack is False and self.categories is not None:
            raise UsageError(f"{self} has unpack=False, which keeps stored codes; leave that out")
        if not self.axes and self.window is not None and not self.continuous:
            raise UsageError(
                f"{self} has axis=None, so a window has no axis to lie along; with "
                "continuous=True it takes consecutive parts"
            )
        if self.sparse and self.window is not None:
            raise UsageError(
                f"{self} is sparse, and CSR has no axis for a window; leave out either"
            )
        if len(self.axes) > 1 and self.continuous:
            raise UsageError(f"{self} has several axes, and a series runs along one; name that one")
        if self.offsets is not None:
            self._check_offsets()
        if self.boxes is not None:
            self._check_boxes()

    def _check_offsets(self) -> None:
        if len(self.axes) != 1:
            raise UsageError(f"{self} has offsets, which count along one axis; name that one")
        if self.period is not None and self.span == (Span(step=self.period.step),):
            raise UsageError(
                f"{self} has offsets, whose rows have no labels; count its span in rows"
            )
        if self.window is not None:
            raise UsageError(
                f"{self} has offsets, and rows of unequal lengths make no window; give each row "
                "of the window a Field of its own, with span= or rows="
            )

    def _check_boxes(self) -> None:
        if not self.axes:
            raise UsageError(f"{self} has axis=None, so boxes have no axis to lie along")
        if not callable(self.boxes):
            raise ArgumentTypeError(
                "boxes must be a function: f(samples, rng) -> part, start, stop"
            )
        others = self.window, self.rows, self.offsets, self.span
        if self.continuous or any(each is not None for each in others):
            raise UsageError(
                f"{self} has boxes, which say what to read; leave out window and rows, and "
                "offsets, span and continuous"
            )


class Index:
    """The number of each sample. In a subset or a `concat` it is the number in the parent.

    Args:
        local: Give the sample's place in the dataset that is read, from 0 up to its length.
    """

    def __init__(self, *, local: bool = False) -> None:
        self.local = _flag(local, "local")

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
    """An attribute of a dataset, a group or "/". It repeats as a field with `axis=None` does.

    Args:
        rows: As in `Field`. Each sample gets the attribute of the part that this row lies in.
    """

    def __init__(
        self,
        path: Paths,
        name: str | bytes,
        *,
        files: Files | None = None,
        rows: ArrayLike | None = None,
    ) -> None:
        if not isinstance(name, str | bytes):
            raise ArgumentTypeError(f"an attribute's name must be a string, not {name!r}")
        self.path, self.name = _listed(path), name
        self.patterns = _patterns(self.path)
        self.files = None if files is None else as_paths(files)
        self.rows = None if rows is None else arguments.integers(rows, "rows")

    def __repr__(self) -> str:
        return f"Attr({_shown(self.path)}, {self.name!r})"


Leaf = Field | Index | Seed | Mask | Attr


def encode_name(name: str | bytes) -> bytes:
    return name if isinstance(name, bytes) else name.encode(errors="surrogateescape")


def _listed(path: Any) -> Any:
    """A copy, since a configuration's list may change, or refuse to be pickled."""
    if isinstance(path, tuple) or not (arguments.is_list(path) or isinstance(path, Iterator)):
        return path
    return list(path)


def _shown(path: Any) -> str:
    """A list can name thousands of episodes, which would drown a message."""
    if arguments.is_list(path) and len(path) > 3:
        return f"[{path[0]!r}, and {len(path) - 1} more]"
    return repr(path)


def _patterns(path: Any) -> tuple[bytes, ...]:
    paths = path if arguments.is_list(path) else [path]
    paths = [os.fspath(each) if isinstance(each, os.PathLike) else each for each in paths]
    if not paths or not all(isinstance(each, str | bytes) and each for each in paths):
        raise ArgumentTypeError(
            f"a path must name a dataset, or be a list of names, not {path!r:.200}"
        )
    return tuple(map(encode_name, paths))


def _axes(axis: Any) -> tuple[Any, ...]:
    """Numbers, or names."""
    if axis is None:
        return ()
    axes = axis if arguments.is_list(axis) else [axis]
    return tuple(str(a) if isinstance(a, str) else arguments.integer(a, "axis") for a in axes)


def _labels(select: Mapping[Any, Any]) -> dict[str, labels.Wanted]:
    if not all(isinstance(name, str) for name in select):
        raise ArgumentTypeError(f"the keys of select must name dimensions, not {[*select]!r:.200}")
    return {str(name): labels.parse(each, f"select[{name!r}]") for name, each in select.items()}


def _categories(given: Any) -> Array:
    """As files have them, with text in UTF-8."""
    listed = labels.parse(given, "categories")
    kinds = {isinstance(each, str) for each in listed} if isinstance(listed, tuple) else ()
    if not isinstance(listed, tuple) or len(kinds) != 1 or len(set(listed)) < len(listed):
        raise ArgumentTypeError(
            f"categories must list names or numbers, each once, not {given!r:.200}"
        )
    return np.array([encode_name(each) if isinstance(each, str) else each for each in listed])


def _flag(value: Any, name: str) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise ArgumentTypeError(f"{name} must be True or False, not {value!r:.200}")
    return bool(value)


def _member(member: Any) -> str | tuple[str, ...] | None:
    if member is None:
        return None
    if isinstance(member, str):
        return str(member)
    names = tuple(member) if arguments.is_list(member) else ()
    if not names or not all(isinstance(each, str) for each in names):
        raise ArgumentTypeError(f"member must be a name or a list of names, not {member!r:.200}")
    return tuple(map(str, names))


def _span(span: Any, axes: tuple[Any, ...]) -> tuple[tuple[Span, ...] | None, slice | None]:
    """A slice for each sample axis. A single one is for the last, which windows move along."""
    if span is None:
        return None, None
    rank = len(axes)
    given = span if isinstance(span, tuple) else (span,)
    if not all(isinstance(each, slice) for each in given):
        raise ArgumentTypeError(
            f"span must be a slice such as np.s_[:-1], not {span!r:.200}; rows= takes a list"
        )
    if not rank or len(given) not in (1, rank):
        raise UsageError(f"span has {len(given)} slices, and the field has {rank} sample axes")
    last, period = given[-1], None
    ends = [end for end in (last.start, last.stop) if end is not None]
    counts = all(isinstance(end, int) or _is_index(end) for end in ends)
    if ends and (isinstance(axes[-1], str) or not counts):
        period = labels.parse_slice(last, "span")
        given = given if counts else (*given[:-1], slice(None, None, last.step))
    slices = []
    for each in given:
        bounds = each.start, each.stop, each.step
        start, stop, step = (b if b is None else arguments.integer(b, "span") for b in bounds)
        if step is not None and step < 1:
            raise UsageError(f"span has the step {step}; give a positive one, or use rows=")
        slices.append(Span(start, stop, step))
    return (Span(),) * (rank - len(slices)) + tuple(slices), period


def _is_index(value: Any) -> bool:
    """An array has `__index__` whatever it holds."""
    return hasattr(value, "__index__") and np.asarray(value).dtype.kind in "iu"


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
        return None if dtype is None else dtypes.native(np.dtype(arguments.plain(dtype)))
    except (TypeError, ValueError):
        raise ArgumentTypeError(
            f'dtype must be a NumPy type such as "float32", not {dtype!r}'
        ) from None


def flatten(fields: Any) -> tuple[list[Leaf], Build]:
    """The leaves in order, and a function that puts one value for each back into their places."""
    leaves: list[Leaf] = []
    build = _flatten(fields, leaves)
    if not leaves:
        raise UsageError("fields is empty; name at least one dataset")
    return leaves, build


def _flatten(node: Any, leaves: list[Leaf]) -> Build:
    if isinstance(node, str | bytes | Leaf):
        leaves.append(Field(node) if isinstance(node, str | bytes) else node)
        return itemgetter(len(leaves) - 1)
    if isinstance(node, Mapping):
        return partial(_dict, [(key, _flatten(child, leaves)) for key, child in node.items()])
    if arguments.is_list(node):
        kind = getattr(type(node), "_make", tuple if isinstance(node, tuple) else list)
        return partial(_sequence, kind, [_flatten(child, leaves) for child in node])
    raise ArgumentTypeError(
        "a field must be a dataset's name, a Field, Index(), Seed(), a Mask or an Attr, or a "
        f"tuple or dict of them, not {node!r:.200}"
    )


def _dict(children: list[tuple[Any, Build]], values: Sequence[Any]) -> dict[Any, Any]:
    return {key: child(values) for key, child in children}


def _sequence(
    kind: Callable[[Iterator[Any]], Any], children: list[Build], values: Sequence[Any]
) -> Any:
    return kind(child(values) for child in children)
