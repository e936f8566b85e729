"""How a convention sees a file, and the form in which it says what a dataset means."""

import enum
import hashlib
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from h5prefetch.conventions import labels
from h5prefetch.model.arrays import Array
from h5prefetch.model.packing import Clock

ASKED = b"\0meaning"
"""As an attribute's name, with a `Question` after it, this gives a `Meaning`."""


class Item(ABC):
    """A group or a dataset of an open file."""

    path: str
    """From the root of its own file, with a leading slash."""

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...] | None:
        """None for a group."""

    @property
    @abstractmethod
    def dtype(self) -> np.dtype[Any]: ...

    @property
    @abstractmethod
    def attributes(self) -> Mapping[str, Any]: ...

    @abstractmethod
    def member(self, path: str) -> "Item | None":
        """A path that starts with a slash counts from the root."""

    @abstractmethod
    def values(self, most: int | None = None) -> Array:
        """Of a dataset with more than `most`, only the start of its first line."""

    @abstractmethod
    def referent(self, attribute: str) -> "Item | None":
        """What an attribute that is an object reference leads to."""

    @abstractmethod
    def scales(self) -> "Sequence[Item | None]":
        """The first dimension scale of each axis. Empty if none has any."""


def text(value: Any) -> str:
    """An attribute as text. Libraries store one string in several ways."""
    if isinstance(value, np.ndarray) and value.size == 1:
        value = value.item()
    return os.fsdecode(bytes(value)) if isinstance(value, bytes) else str(value)


def said(item: Item | None, attribute: str) -> str:
    return "" if item is None else text(item.attributes.get(attribute, ""))


def name_of(item: Item) -> str:
    return item.path.rpartition("/")[2]


def parent(item: Item) -> Item | None:
    return item.member(item.path.rpartition("/")[0] or "/")


class Coordinate(NamedTuple):
    labels: Array
    """Numbers, `datetime64[us]`, or text as UTF-8 bytes."""
    units: str = ""
    is_time: bool = False
    fault: str = ""
    """Why the labels of a time are still the stored numbers."""


class Axis(NamedTuple):
    """As a convention finds it. Its coordinate is read only if a field needs that."""

    names: tuple[str, ...] = ()
    coordinate: Callable[[], Coordinate] | None = None


class Question(msgspec.Struct, frozen=True):
    """Which coordinates to read."""

    axes: tuple[int | str, ...] = ()
    """The sample axes."""
    rows: bool = False
    """That of the last sample axis."""
    rest: bool = False
    """Those of the other axes, and what codes stand for."""
    long: bool = False
    """Whether long ones among the rest come with their labels, or only as digests."""


class Dimension(msgspec.Struct, frozen=True, omit_defaults=True, cache_hash=True):
    names: tuple[str, ...] = ()
    digest: bytes = b""
    """Of its labels. Empty if it has none, or if they were not asked for."""
    labels: bytes = b""
    """As `values.pack` gives them. Thousands of files may share long ones, so see `Question`."""
    units: str = ""
    is_time: bool = False
    fault: str = ""

    @property
    def name(self) -> str:
        return self.names[0] if self.names else ""


class Matters(enum.IntEnum):
    """In which fields parts have to share a condition."""

    ALWAYS = 0
    JOINED = 1
    """Unless each part is a sample of its own."""
    SERIES = 2
    """Where the rows of one part go on in the next."""


class Condition(msgspec.Struct, frozen=True, array_like=True):
    """Something under which all of a dataset's values were taken: a level, a grid, a probe."""

    name: str
    shown: str
    units: str
    digest: bytes
    matters: Matters
    axes: tuple[int, ...]
    """Those of the dataset that it lies along."""

    @classmethod
    def of(
        cls, name: str, found: Coordinate, matters: Matters, axes: tuple[int, ...] = ()
    ) -> "Condition":
        """It is the same in any precision, and with any width of text."""
        flat = found.labels.ravel()
        with np.errstate(over="ignore"):
            plain = b"\0".join(flat) if flat.dtype.kind == "S" else (flat.astype("f4") + 0).data
        digest = hashlib.blake2b(plain, digest_size=16).digest()
        return cls(name, labels.listed(flat, 3), found.units, digest, matters, axes)


class Meaning(msgspec.Struct, frozen=True, omit_defaults=True):
    """What the rest of its file says of a dataset, or of a group that stands for an array."""

    dimensions: tuple[Dimension, ...] = ()
    member: str = ""
    """Of a group that stands for an array: the dataset with its values. That names itself too."""
    matrix: tuple[int, int] | None = None
    """The shape of that array, if it is a sparse matrix, which `dimensions` then describes."""
    by_column: bool = False
    codes: Dimension | None = None
    """The categories or columns among which the stored values are positions."""
    factor: float = 1.0
    """Multiplies the scale that its own attributes give."""
    bounds_of: tuple[str, Clock | None] | None = None
    """The units and the clock of the coordinate whose cells it bounds, if it has no units."""
    stand_ins: str = ""
    """Why some of the stored values are no data."""
    unpack_fault: str = ""
    is_coordinate: bool = False
    """Whether its values are the labels of its own dimension."""
    conditions: tuple[Condition, ...] = ()
    rate: float = 0.0
    """The rows a second along its first axis, if it is a recording with a steady pace."""
