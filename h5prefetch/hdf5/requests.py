"""What the daemon asks of a worker, and how the two talk.

An answer is a series of frames, so that a worker never holds a large one whole. Each request says
what its frames are. In the middle of an answer the worker may ask for a remote file's bytes, since
the daemon has the credentials and the cache.
"""

import enum
import os
import struct
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import msgspec

from h5prefetch.errors import Failure
from h5prefetch.model.layout import Layout, Stamp
from h5prefetch.model.selection import Member
from h5prefetch.storage.remote import current
from h5prefetch.storage.rights import User

Emit = Callable[[Any], object]
"""Sends one frame of an answer: any flat run of bytes."""

Use = Callable[[list[bytes], Any], None]

HEADER = struct.Struct("<BQ")
"""A frame's kind and length."""

BUFFER_BYTES = 4 << 20
"""Shared with each worker. It holds any pass but one of a single larger chunk."""

TOO_LARGE = (
    "it declares more than h5py may hold for one read. If its values or chunks really are that "
    "large, raise the budget with H5PREFETCH_HOST_CACHE, --host-cache or [cache] host; otherwise "
    "the file is damaged"
)


class Frame(enum.IntEnum):
    DATA = 0
    END = 1
    """Ends an answer. It holds a `Failure`, or nothing. A new worker sends one when it is ready."""
    LAST = 2
    """As END, from a worker that then exits to give its memory back."""
    QUESTION = 3
    """About a remote file, from a `Relay`. The reply is DATA, or an END with a `Failure`."""


class Node(msgspec.Struct, frozen=True, gc=False, array_like=True):
    """A group or dataset, as any worker can open it again."""

    file: Stamp
    opened_as: bytes
    """The name that `file` was reached by. Other files are looked for beside it."""
    path: bytes
    address: int
    links: tuple[Stamp, ...] = ()
    """The files whose external links led here."""

    @classmethod
    def of(cls, layout: Layout) -> "Node":
        return cls(layout.file, layout.opened_as or layout.file.path, layout.path, layout.address)

    def __str__(self) -> str:
        return f"{os.fsdecode(self.path)!r} of {os.fsdecode(self.file.path)}"


class GroupLink(msgspec.Struct, frozen=True, gc=False, array_like=True):
    """A member of a group."""

    name: bytes
    kind: int
    address: int
    """Only for a hard link."""


class Branch(msgspec.Struct, gc=False):
    """Members of a large group that matched a `*`, left for several workers to share."""

    pattern: int
    group: Node
    prefix: bytes
    links: list[GroupLink]
    rest: list[bytes]
    marks: set[int] | None
    """Those that a `Writer` had in the group's file."""


class Rules(msgspec.Struct, frozen=True):
    """Which local files a request may use."""

    roots: list[bytes] = []
    """If there are any, only files under them."""
    user: User | None = None
    """Only files that this user could open, where that is not our own."""
    locks: bool = False
    """Only files that no writer has locked, and datasets that no other process has marked."""
    process: int = 0
    """The mark of the process that asks."""


class Find(msgspec.Struct, tag=True):
    """Match patterns in files, or go on along a branch of one file. Frames: `Found`."""

    files: list[bytes]
    patterns: list[bytes]
    cwd: bytes
    rules: Rules
    attribute: bytes | None = None
    """Read this attribute of each match, instead of describing it."""
    branch: Branch | None = None
    explain: bool = False
    """Only fail, with the reason why the first pattern matches nothing."""


class Found(msgspec.Struct, gc=False, omit_defaults=True):
    """Matches in one file, each with its pattern's number and its name."""

    file: int
    layouts: list[tuple[int, bytes, Layout]] = []
    values: list[tuple[int, bytes, bytes]] = []
    branches: list[Branch] = []
    stamps: list[Stamp] = []
    """Every file that was looked at. The last frame of a file has them, its own first."""
    settled: bool = True
    """False when the answer could change though none of those files does."""


class List(msgspec.Struct, tag=True):
    """Describe every dataset under a path. Frames: `Listed`."""

    file: bytes
    path: bytes
    cwd: bytes
    rules: Rules


class Listed(msgspec.Struct, frozen=True):
    """A dataset, or the reason why it cannot be served."""

    name: bytes
    layout: Layout | None = None
    failure: Failure | None = None


class ListChunks(msgspec.Struct, tag=True):
    """List a dataset's stored chunks.

    Frames come in fours: chunk numbers as int64, then offsets, sizes and filter masks, each in the
    narrowest unsigned type that holds it.
    """

    dataset: Node


class _ReadDataset(msgspec.Struct, tag=True):
    dataset: Node
    cwd: bytes
    version: int
    """Differs between layouts of one dataset, whose sources may have changed in between."""
    shape: tuple[int, ...]


class ReadChunks(_ReadDataset):
    """Read chunks through h5py.

    Frames: the raw bytes of each chunk, cropped to the dataset, and then an `Outcome`. A compound
    comes without its variable-length members. Chunks that fit the worker's shared buffer lie end to
    end there, and only the `Outcome` is sent.
    """

    block: tuple[int, ...]
    numbers: list[int]


class ReadValues(_ReadDataset):
    """Read variable-length values through h5py.

    Frames come in pairs, the sizes of some values as int64 and their bytes. An `Outcome` ends them.
    """

    member: Member
    places: bytes
    """As int64: the values' sorted numbers, and then their positions among the members."""
    at_once: int


class Outcome(msgspec.Struct):
    failures: dict[int, Failure]
    stamps: list[Stamp]
    """The files that were read."""
    growing: bool
    """Whether the extents of sources, read or not, decided where values went."""


Request = Find | List | ListChunks | ReadChunks | ReadValues


class Workers(Protocol):
    """Somewhere to run h5py. Safe to call from many threads."""

    processes: int

    def call(self, request: Request, use: Use | None = None) -> list[bytes]:
        """The frames of the answer. Raises the `Error` that the request met, if any.

        `use` is given the frames and the shared buffer, while that is valid.
        """


def subject(request: Request) -> str:
    """What a request works on, for messages."""
    if isinstance(request, ListChunks | ReadChunks | ReadValues):
        return f"dataset {request.dataset}"
    if isinstance(request, Find):
        more = len(request.files) - 1
        return os.fsdecode(request.files[0]) + (f" or one of the next {more} files" if more else "")
    return os.fsdecode(request.file)


class _Look(msgspec.Struct, tag=True):
    names: Sequence[bytes]
    origin: Stamp | None


class _OpenSoon(_Look):
    pass


class _Read(msgspec.Struct, tag=True):
    file: Stamp
    start: int
    stop: int


class _ReadSoon(msgspec.Struct, tag=True):
    file: Stamp
    starts: Sequence[int]
    nbytes: int


_QUESTIONS = msgspec.msgpack.Decoder(_Look | _OpenSoon | _Read | _ReadSoon)


class Relay:
    """The `Remote` of a worker. `ask` raises the `Error` that the daemon met."""

    def __init__(self, ask: Callable[[bytes], bytes]) -> None:
        self._send = ask

    def look(self, names: Sequence[bytes], origin: Stamp | None) -> list[Stamp]:
        return msgspec.msgpack.decode(self._ask(_Look(names, origin)), type=list[Stamp])

    def open_soon(self, names: Sequence[bytes], origin: Stamp | None) -> None:
        self._ask(_OpenSoon(names, origin))

    def read_bytes(self, file: Stamp, start: int, stop: int) -> Any:
        return self._ask(_Read(file, start, stop))

    def read_soon(self, file: Stamp, starts: Sequence[int], nbytes: int) -> None:
        self._ask(_ReadSoon(file, starts, nbytes))

    def _ask(self, question: msgspec.Struct) -> bytes:
        return self._send(msgspec.msgpack.encode(question))


def reply_to(question: bytes) -> Any:
    """In the daemon, on the thread whose request the worker is answering."""
    remote = current.get()
    match _QUESTIONS.decode(question):
        case _OpenSoon(names, origin):
            remote.open_soon(names, origin)
        case _Look(names, origin):
            return msgspec.msgpack.encode(remote.look(names, origin))
        case _Read(file, start, stop):
            return remote.read_bytes(file, start, stop)
        case _ReadSoon(file, starts, nbytes):
            remote.read_soon(file, starts, nbytes)
    return b""
