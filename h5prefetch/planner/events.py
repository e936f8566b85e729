"""What the planner is told, and what it answers. Jobs are commands too."""

from dataclasses import dataclass, field
from typing import Any

from h5prefetch.errors import Failure
from h5prefetch.planner.disk import DiskTable
from h5prefetch.planner.jobs import Job
from h5prefetch.planner.window import Lane, Slot, Window


@dataclass(slots=True)
class Opened:
    """A client wants a window. `Planner.handle` raises `BudgetError` if there is no room."""

    window: Window


@dataclass(slots=True)
class Planned:
    """The next slot of a client's order. One that comes out of turn is ignored."""

    window: Window
    slot: Slot


@dataclass(slots=True)
class Ended:
    """No slot is known from `number` on, so nothing is gained by waiting for more."""

    window: Window
    number: int


@dataclass(slots=True)
class Advanced:
    """The client asks for slot `wanted`, and is done with the `released` ones."""

    window: Window
    wanted: int
    released: list[int] = field(default_factory=list)
    busy_seconds: float = 0.0
    """The time that it spent on the slot before, not counting waits."""


@dataclass(slots=True)
class Restarted:
    """The client gives up its plan. Its next slot is `number`."""

    window: Window
    number: int


@dataclass(slots=True)
class Idled:
    """The client has not asked for anything in a while. It ends with the next `Advanced`."""

    window: Window


@dataclass(slots=True)
class Stalled:
    """The client has been waiting for a while."""

    window: Window


@dataclass(slots=True)
class Closed:
    window: Window


@dataclass(slots=True)
class Attached:
    """A lane has been given a file of the disk cache."""

    window: Window
    lane: Lane
    disk: DiskTable


@dataclass(slots=True)
class DiskChanged:
    """Other nodes have saved more of it, this one owes more, or it is lost."""

    disk: DiskTable


@dataclass(slots=True)
class Resized:
    limit: int


@dataclass(slots=True)
class Finished:
    job: Job
    failures: dict[int, Failure] = field(default_factory=dict)
    """By unit. For `ReadRows` by position in its rows, and for `Follow` by place in its field."""
    broken: Failure | None = None
    """Set when none of the job's work can be trusted."""
    seconds: float = 0.0
    """Its share of the time during which jobs were running."""
    write_seconds: float = 0.0
    decode_seconds: float = 0.0
    """With the reads. These two are its thread's own time."""


@dataclass(slots=True)
class Announce:
    """Tell the client that the slot is ready. It is the client's until it is released."""

    window: Window
    slot: Slot


@dataclass(slots=True)
class Grant:
    """Tell the client how many bytes of batches to plan ahead, and how large to make slots."""

    window: Window
    ahead_bytes: int
    slot_bytes: int


@dataclass(slots=True)
class Rewind:
    """Tell the client that its slots from `number` on were dropped, and must be sent again."""

    window: Window
    number: int


@dataclass(slots=True)
class Allocate:
    """An extent of a window comes into use, until a `Free` of the same range."""

    window: Window
    offset: int
    size: int


@dataclass(slots=True)
class Free:
    """Give pages back to the system before any later command runs. No `memory` means the cache."""

    memory: Any
    offset: int
    size: int


@dataclass(slots=True)
class WantDisk:
    """A lane does not fit in memory. The answer, if there is a disk, is `Attached`."""

    window: Window
    lane: Lane


@dataclass(slots=True)
class Forget:
    """Nothing will touch this closed window's memory again."""

    window: Window


Event = (
    Opened
    | Planned
    | Ended
    | Advanced
    | Restarted
    | Idled
    | Stalled
    | Closed
    | Attached
    | DiskChanged
    | Resized
    | Finished
)
Command = Job | Announce | Grant | Rewind | Allocate | Free | WantDisk | Forget
