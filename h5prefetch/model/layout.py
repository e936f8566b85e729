"""What is known of a stored dataset once h5py has described it."""

import os
from typing import Literal

import msgspec

INFLATED_TOGETHER = 4
"""The kernel inflates chunks in sets of so many, and leaves any others to the library."""


class Stamp(msgspec.Struct, frozen=True, gc=False, cache_hash=True):
    """A file's identity. Any write changes it, and with it every key that holds it."""

    path: bytes
    """Absolute, with symlinks resolved."""
    device: int
    inode: int
    size: int
    mtime_ns: int
    ctime_ns: int
    """`cp -p` and `rsync -t` set the other time back, but nothing sets this one."""

    @classmethod
    def of(cls, path: bytes, stat: os.stat_result) -> "Stamp":
        return cls(path, stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)

    @property
    def outline(self) -> tuple[bytes, int, int]:
        """What stays through a `chmod` or a new hard link. If it does, a loader may go on."""
        return self.path, self.size, self.mtime_ns

    def matches(self, stat: os.stat_result) -> bool:
        """The inode is left out, since network and FUSE mounts renumber theirs."""
        return (
            stat.st_ctime_ns == self.ctime_ns
            and stat.st_mtime_ns == self.mtime_ns
            and stat.st_size == self.size
        )

    def is_like(self, other: "Stamp") -> bool:
        """As `matches`."""
        return self.outline == other.outline and self.ctime_ns == other.ctime_ns


class Filter(msgspec.Struct, frozen=True, gc=False):
    """One stage of a chunked dataset's filter pipeline."""

    id: int
    name: str
    parameters: tuple[int, ...] = ()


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
    storage: Literal["contiguous", "chunked", "fallback"]
    """The first two are read directly; `fallback` goes through h5py."""
    chunks: tuple[int, ...] | None = None
    """The stored chunks, or the blocks that suit the fallback. With None, any block will do."""
    offset: int = 0
    """Where contiguous data starts in the file."""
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
    split_chunks: tuple[int, ...] | None = None
    """The stored chunks, where they are read in pieces and `chunks` is therefore None."""
    streamed: bool = False
    """Whether the file is marked as open in a SWMR writer, which holds no lock."""

    def __str__(self) -> str:
        return f"dataset {os.fsdecode(self.path)!r} of {os.fsdecode(self.file.path)}"
