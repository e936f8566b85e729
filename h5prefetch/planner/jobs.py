"""The work that the planner hands out. Each job ends in exactly one `Finished` event."""

from dataclasses import dataclass, field

from h5prefetch.model.arrays import Array
from h5prefetch.planner.backlog import Needs
from h5prefetch.planner.cache import Entry
from h5prefetch.planner.demand import Demand, PackedPlan, Pieces, RowPlaces
from h5prefetch.planner.disk import DiskTable, Saving
from h5prefetch.planner.window import Lane, Slot, Writes


@dataclass(slots=True, eq=False)
class Job:
    lane: Lane
    """The lane that it was made for. A job may read the lane's fixed parts, and nothing else."""
    deadline: int
    writes: list[Writes] = field(default_factory=list, kw_only=True)
    buffer_bytes: int = field(default=0, kw_only=True)
    pass_bytes: int = field(default=0, kw_only=True)
    """How much it decodes at a time, which is what its buffer is for."""
    disk: DiskTable | None = field(default=None, kw_only=True)
    """What it reads from the disk, or writes to it."""
    saving: Saving | None = field(default=None, kw_only=True)
    disk_fault: str = field(default="", kw_only=True)
    """Set by whoever runs it. A fault of the disk's is never an error of the client's."""
    companions: list["Visit | Fill"] = field(default_factory=list, kw_only=True)
    """Jobs of sibling lanes that run with it. They are in no queue, and end with its event."""


@dataclass(slots=True, eq=False)
class Visit(Job):
    """Decode units, and copy every piece that any window needs from them to its place.

    With `saving`, the same decode goes to the disk. With `disk` alone it comes from there.
    """

    units: Array
    deliveries: list[tuple[Lane, Needs]]
    """Both are sorted by unit."""


@dataclass(slots=True, eq=False)
class Fill(Job):
    """Decode units into the cache."""

    units: Array
    addresses: Array
    entry: Entry


@dataclass(slots=True, eq=False)
class Gather(Job):
    """Copy pieces from cached bands, which start at an address for each piece or claimed unit."""

    pieces: Pieces | Needs
    addresses: Array
    pinned: Array


@dataclass(slots=True, eq=False)
class ReadSaved(Job):
    """Read rows from the disk straight into their places."""

    pieces: Pieces


@dataclass(slots=True, eq=False)
class Arrange(Job):
    """Put groups of rows in order on the disk. Each is a strip, and its number there."""

    groups: list[tuple[int, int]]


@dataclass(slots=True, eq=False)
class ReadRows(Job):
    """Read uncompressed rows straight into their places."""

    rows: RowPlaces


@dataclass(slots=True, eq=False)
class Pack(Job):
    """Pack very many rows before their slot is admitted, which would hold up the event loop."""

    slot: Slot
    plan: PackedPlan | None = None
    """Set by whoever runs it."""


@dataclass(slots=True, eq=False)
class Clear(Job):
    """Fill rows with zeros."""

    rows: RowPlaces


@dataclass(slots=True, eq=False)
class Follow(Job):
    """Put variable-length values in the place of the references to them."""

    demand: Demand
    place: int
    room: int
    most: int
    """If they need more than the room and this is not 0, up to so much is read beside the slot."""
    edges: Array | None = None
    """Of the values. This and `overflow` are set by whoever runs it."""
    overflow: Array | None = None
