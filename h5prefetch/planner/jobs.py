"""The work that the planner hands out. Each job ends in exactly one `Finished` event."""

from dataclasses import dataclass, field

from h5prefetch.model.arrays import Array
from h5prefetch.planner.backlog import Claim
from h5prefetch.planner.cache import Entry
from h5prefetch.planner.demand import Pieces, RowPlaces
from h5prefetch.planner.window import Lane, Slot


@dataclass(slots=True, eq=False)
class Job:
    lane: Lane
    """The lane that it was made for. A job may read the lane's fixed parts, and nothing else."""
    deadline: int
    slots: list[tuple[Lane, Slot]] = field(default_factory=list, kw_only=True)
    """The slots that it writes to."""
    buffer_bytes: int = field(default=0, kw_only=True)
    pass_bytes: int = field(default=0, kw_only=True)
    """How much it decodes at a time, which is what its buffer is for."""


@dataclass(slots=True, eq=False)
class Visit(Job):
    """Decode units, and copy every piece that any window needs from them to its place."""

    units: Array
    deliveries: list[tuple[Lane, Claim]]
    """Both are sorted by unit."""


@dataclass(slots=True, eq=False)
class Fill(Job):
    """Decode units into the cache."""

    units: Array
    addresses: Array
    entry: Entry


@dataclass(slots=True, eq=False)
class Gather(Job):
    """Copy pieces from cached bands, which start at `addresses`."""

    pieces: Pieces
    addresses: Array
    pinned: Array


@dataclass(slots=True, eq=False)
class Fetch(Job):
    """Read uncompressed rows straight into their places."""

    rows: RowPlaces


@dataclass(slots=True, eq=False)
class Clear(Job):
    """Fill rows with zeros."""

    rows: RowPlaces
