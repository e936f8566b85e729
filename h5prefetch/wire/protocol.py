"""The messages between clients and the daemon: msgpack with named fields, never pickle.

A client first connects to the small Unix socket beside the ZeroMQ one. There the daemon checks who
it is and answers with `Hello`, whose token becomes the client's ZeroMQ routing id. That socket then
carries descriptors, and its end tells either side that the other has gone.
"""

from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from h5prefetch.errors import Failure, UsageError
from h5prefetch.model.arrays import Array
from h5prefetch.model.conversion import Reading
from h5prefetch.model.layout import Notes
from h5prefetch.model.packing import Packing
from h5prefetch.model.selection import View
from h5prefetch.model.status import ClientStatus, Status
from h5prefetch.model.urls import StorageOptions
from h5prefetch.system.versions import Version

VERSION = 3
MAX_MESSAGE_BYTES = 128 << 20
MAX_CLIENTS = 1024
MAX_FIELDS = 1024
MAX_PLANS = 4096

Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 62)]
Amount = Annotated[float, msgspec.Meta(ge=0, le=1 << 62)]
# Lists in requests have bounds, since one of tiny items decodes to many times its size.
Names = Annotated[tuple[bytes, ...], msgspec.Meta(min_length=1, max_length=1 << 22)]
_FOR_EACH_FIELD = msgspec.Meta(max_length=MAX_FIELDS)
_FOR_EACH_PART = msgspec.Meta(max_length=1 << 22)
_FOR_EACH_SLOT = msgspec.Meta(max_length=1 << 16)


class Hello(msgspec.Struct):
    version: int
    token: bytes = b""
    refusal: Failure | None = None


class Message(msgspec.Struct, tag=True, omit_defaults=True):
    pass


class Lookup(msgspec.Struct, frozen=True):
    """Which datasets to find. All paths are absolute or URLs, and globs have been expanded."""

    files: Names
    patterns: Names
    cwd: bytes
    storage: StorageOptions | None = None


class Attach(Message):
    version: int


class Describe(Message):
    lookup: Lookup


class GetAttributes(Message):
    lookup: Lookup
    name: bytes


class FieldSpec(msgspec.Struct, frozen=True, omit_defaults=True):
    files: Count
    """A position in `Open.files`, since fields mostly share one long list."""
    patterns: Names
    digest: bytes
    """From `Described`. If the files are no longer the same, the daemon refuses."""
    view: View
    sample_items: Annotated[int, msgspec.Meta(ge=1, le=1 << 32)]
    sample_bytes: Amount
    boxes: bool = False
    reused: bool = False
    repeat_edges: bool = False
    storage: StorageOptions | None = None
    readings: Annotated[tuple[Reading, ...], _FOR_EACH_PART] = ()
    reading: Annotated[tuple[Count, ...], _FOR_EACH_PART] = ()
    """By part: its place in `readings`. Both are empty where all parts are read as stored."""


class KnownAttribute(msgspec.Struct, frozen=True):
    """One whose values the client holds. The daemon watches its files with the others."""

    lookup: Lookup
    name: bytes
    digest: bytes


class Open(Message):
    """Ask for a window. A connection has at most one."""

    files: Annotated[list[Names], _FOR_EACH_FIELD]
    cwd: bytes
    fields: Annotated[list[FieldSpec], _FOR_EACH_FIELD]
    attributes: Annotated[list[KnownAttribute], _FOR_EACH_FIELD] = []
    planned: bool = True
    batch_samples: Annotated[int, msgspec.Meta(ge=1, le=1 << 40)] = 1
    epoch_samples: Count | None = None
    span: Count | None = None
    """Within how many samples the order uses up a chunk, if it keeps chunks together."""
    hold: Annotated[int, msgspec.Meta(ge=1, le=1024)] = 2
    pinned: bool = False
    device: str | None = None
    """The UUID of the GPU to deliver to."""
    resumes: bytes = b""
    """`Opened.edition`, in the middle of an epoch. Files that have been rewritten are refused."""
    rank: Annotated[int, msgspec.Meta(ge=0, le=1 << 40)] = 0
    world_size: Annotated[int, msgspec.Meta(ge=1, le=1 << 40)] = 1
    """With several ranks, nodes on one folder of the disk cache divide the decoding."""
    fills: bool = False
    """Whether the disk cache is to get all of the fields, though no row is asked for."""


class Items(msgspec.Struct):
    """An integer array: rows, or for boxes a part, a start and a stop on each line."""

    width: Literal[4, 8]
    data: bytes

    @classmethod
    def of(cls, array: Array, bound: int) -> "Items":
        if bound < 1 << 31:
            return cls(4, array.astype(np.int32, copy=False).tobytes())
        return cls(8, array.astype(np.int64, copy=False).tobytes())

    def array(self, line: int = 0) -> Array:
        if len(self.data) % (self.width * max(1, line)):
            raise UsageError("a plan does not hold a whole number of items")
        array = np.frombuffer(self.data, f"i{self.width}")
        return array.reshape(-1, line) if line else array


class SlotPlan(msgspec.Struct):
    number: Count
    samples: Count
    batches: Count
    fields: Annotated[list[Items], _FOR_EACH_FIELD]


class Step(Message):
    """The one message that a running loop sends."""

    wanted: Count
    released: Annotated[list[Count], _FOR_EACH_SLOT] = []
    slots: Annotated[list[SlotPlan], msgspec.Meta(max_length=MAX_PLANS)] = []
    ended: Count | None = None
    """The number of the first slot that the order does not have."""
    busy_seconds: Amount = 0.0
    wait_seconds: Amount = 0.0
    held_by: Literal["transform", "sampler", "boxes"] | None = None
    """The user's own code, if that is what the loop mostly waits for."""


class Restart(Message):
    number: Count


class Verify(Message):
    """Ask whether the window's files are still the same."""


class BorrowDisk(Message):
    """Ask for the first field's segments of the disk cache, to read rows from."""

    known: dict[int, Count] = {}
    """By segment: how many of its strips the client has been told of."""


class Stretch(msgspec.Struct, frozen=True):
    """The bytes of a local file among which one dataset's lie."""

    file: bytes
    version: Version
    path: bytes
    start: Count
    stop: Count


class CopyStretches(Message):
    """Ask for these to be copied to the disk cache, which keeps them while this client stays."""

    stretches: Annotated[list[Stretch], msgspec.Meta(max_length=1 << 16)]
    known: Count | None
    """How many finished ones the client has been told of. With None it wants to hear of none."""


class GetStatus(Message):
    pass


class GetStats(Message):
    busy_seconds: Amount = 0.0
    wait_seconds: Amount = 0.0


class Done(Message):
    pass


class Failed(Message):
    failure: Failure


class Progress(Message):
    done: int
    total: int


class Kind(msgspec.Struct, frozen=True):
    """What a client needs to know of a part. Many parts are of one kind."""

    shape: tuple[int, ...]
    dtype: str
    chunks: tuple[int, ...] | None
    element_bytes: int
    packing: Packing | None = None
    notes: Notes | None = None


class Described(Message):
    """The matching parts, as columns."""

    digest: bytes
    kinds: list[Kind]
    kind: list[int]
    file: list[int]
    name: list[bytes]
    inodes: list[tuple[int, int]]
    """The device and inode of each file that the values come from, through links too."""


class Attributes(Message):
    digest: bytes
    file: list[int]
    name: list[bytes]
    packed: list[bytes]


class Opened(Message):
    """The segment's descriptor has been sent on the other socket."""

    size: int
    edition: bytes = b""
    """Stands for the window's files as they are now."""


class Extent(Message):
    """For a `PatchedSegment`: the descriptor of this range has been sent on the other socket."""

    offset: int
    size: int


class Grant(Message):
    ahead_bytes: int
    slot_bytes: int


class Rewind(Message):
    number: int


class DevicePlace(msgspec.Struct):
    """Where a slot's numeric fields lie in GPU memory."""

    segment: int
    """A number that is new to the client comes with a descriptor on the other socket."""
    size: int
    starts: dict[int, int]
    """By field."""
    slots: int
    """How many the ring has. A client that kept views of all of them would wait for ever."""


class Values(msgspec.Struct):
    """Variable-length values lie end to end, from their field's start."""

    edges: bytes
    """As int64: the byte at which each one starts, and then their end."""
    overflow: memoryview | None
    """All of them, if they were too large for the slot."""


class Ready(Message):
    number: int
    offset: int
    size: int
    starts: list[int]
    lent: bool
    failures: list[tuple[int, int, Failure]] = []
    """A field, its first item that could not be read, and why."""
    values: dict[int, Values] = {}
    """By field, for those of variable length."""
    device: DevicePlace | None = None
    retired: list[int] = []
    """Device segments that the daemon will not use again."""


class DiskRows(Message):
    """The segments of the disk cache that a client may read by itself."""

    layout: bytes = b""
    """A packed `RowLayout`, for a client that knows no segment yet."""
    segments: dict[int, bytes] = {}
    """What is new of each. A descriptor has been sent for each one that was not `known`."""


class Copied(Message):
    """With a client's first `shifts`, a read-only descriptor has been sent on the other socket."""

    shifts: list[tuple[Version, bytes, int]]
    """Each finished stretch's version and path, and what to add to an offset in its file."""
    pending: bool


class Tell(Message):
    """A line for the client's log. It may come at any time."""

    text: str
    warning: bool


class Report(Message):
    status: Status


class Stats(Message):
    status: ClientStatus


Request = (
    Attach
    | Describe
    | GetAttributes
    | Open
    | Step
    | Restart
    | Verify
    | BorrowDisk
    | CopyStretches
    | GetStatus
    | GetStats
)
Reply = (
    Done
    | Failed
    | Progress
    | Described
    | Attributes
    | Opened
    | Extent
    | Grant
    | Rewind
    | Ready
    | DiskRows
    | Copied
    | Tell
    | Report
    | Stats
)

_requests = msgspec.msgpack.Decoder(Request)
_replies = msgspec.msgpack.Decoder(Reply)
encode = msgspec.msgpack.encode


def decode_request(data: Any) -> Request:
    try:
        request: Request = _requests.decode(data)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError, OverflowError) as error:
        raise UsageError(f"the daemon cannot read this message: {error}") from None
    return request


def decode_reply(data: bytes) -> Reply:
    reply: Reply = _replies.decode(data)
    return reply


def version_mismatch(client: int, daemon: int) -> str:
    return (
        f"this client speaks protocol {client} and the daemon {daemon}; install the same "
        "h5prefetch release for both, then restart the daemon"
    )
