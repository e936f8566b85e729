"""What is known of a stored dataset once h5py has described it."""

import os
from typing import Literal

import msgspec

from h5prefetch.model import dtypes, variable
from h5prefetch.model.packing import Packing

INFLATED_TOGETHER = 4
"""The kernel inflates chunks in sets of so many, and leaves any others to the library."""


class Stamp(msgspec.Struct, frozen=True, gc=False, cache_hash=True):
    """The identity of a source of bytes. Any write changes it, and with it every key that holds it.

    It holds no secret, and outlasts a daemon and a reboot. Only `storage` makes one, and knows
    what its marks mean. Everyone else compares them.
    """

    path: bytes
    """What to call it in messages, and to ask for it by."""
    size: int
    content_mark: int | bytes = 0
    """Changes with the content, unless somebody sets it back."""
    status_mark: int = 0
    """Nobody can set this one back, but it also changes while the content stays."""
    instance_mark: int = 0
    """Tells apart two sources that are otherwise alike. It may change for no reason."""
    access_mark: int = 0
    """Changes with the mode, the owner and the number of links. `status_mark` then does too."""

    @property
    def outline(self) -> tuple[bytes, int, int | bytes]:
        """What stays through a `chmod` or a new hard link. If it does, a loader may go on."""
        return self.path, self.size, self.content_mark

    def is_like(self, other: "Stamp") -> bool:
        """Whether both are certain to have the same content."""
        return self.outline == other.outline and self.status_mark == other.status_mark


class Filter(msgspec.Struct, frozen=True, gc=False):
    """One stage of a chunked dataset's filter pipeline."""

    id: int
    name: str
    parameters: tuple[int, ...] = ()


class Notes(msgspec.Struct, frozen=True, gc=False, omit_defaults=True):
    """What a dataset's own attributes say of its values, besides their packing."""

    units: str = ""
    labelled: bool = False
    """Whether other objects in the file say more, such as its coordinates."""
    bare: bool = False
    """Whether it only marks a dimension."""
    stand_in: str = ""
    """What it is, if its stored values are no data."""
    empty: tuple[tuple[int, ...], str] | None = None
    """The shape and type of the empty array that it stands for."""


class MappedBox(msgspec.Struct, frozen=True, gc=False, array_like=True):
    """A box of a virtual dataset, and the one in its source. They differ only in axes of 1."""

    source: "Layout"
    start: tuple[int, ...]
    extent: tuple[int, ...]
    source_start: tuple[int, ...]
    source_extent: tuple[int, ...]


class Layout(msgspec.Struct, frozen=True, gc=False, omit_defaults=True, cache_hash=True):
    """How one dataset is stored.

    An HDF5 array type is unfolded: `dtype` is its element, and its axes end `shape` and `chunks`.
    """

    file: Stamp
    """The file that holds the dataset, after external links."""
    path: bytes
    """The dataset's path in `file`."""
    shape: tuple[int, ...]
    dtype: str
    """The type that h5py gives, in the stored byte order, as `dtypes.encode` writes it."""
    storage: Literal["contiguous", "chunked", "virtual", "fallback"]
    """The last goes through h5py, and the others are read directly."""
    chunks: tuple[int, ...] | None = None
    """The stored chunks, or the blocks that suit its sources. With None, any block will do."""
    offset: int = 0
    """Where contiguous data starts in the file."""
    chunk_extents: bytes = b""
    """For some datasets of a few chunks, all with every filter: each offset and size, as int64."""
    filters: tuple[Filter, ...] = ()
    fill: bytes = b""
    """One element of an unwritten chunk. Empty for zeros."""
    depends: tuple[Stamp, ...] = ()
    """Other files that the values come from: links, virtual sources and external storage."""
    reason: str = ""
    """Why the dataset needs the fallback, in plain words."""
    element_bytes: int = 0
    """For variable-length types, the estimated mean size of an encoded element."""
    address: int = 0
    """Of the dataset's header. Opening by name is slow in a group with many members."""
    opened_as: bytes = b""
    """The symlink that led to `file`, when other files are looked for beside it."""
    cwd: bytes = b""
    """The client's directory, when other files were found through it."""
    user_block: int = 0
    """Where the file's own addresses count from, for references to variable-length values."""
    packing: Packing | None = None
    notes: Notes | None = None
    boxes: tuple[MappedBox, ...] = ()
    """What a `virtual` dataset is made of. They do not overlap, and `fill` lies between them."""

    @property
    def itemsize(self) -> int:
        """Of an element as it is stored, where that is read directly."""
        return variable.in_rows(dtypes.decode(self.dtype)).itemsize

    def __str__(self) -> str:
        return f"dataset {os.fsdecode(self.path)!r} of {os.fsdecode(self.file.path)}"
