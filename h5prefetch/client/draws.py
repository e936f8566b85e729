"""A few batches of an order, from when they are drawn until they are delivered."""

import mmap
from dataclasses import dataclass, field
from typing import Any

from h5prefetch.model.arrays import Array


@dataclass(slots=True)
class Draw:
    """The batches that share one slot."""

    samples: Array
    edges: list[int]
    """Where each batch starts in `samples`, then their number."""
    epoch: int = 0
    first_batch: int = 0
    last: bool = False
    """Whether the epoch is known to end with it."""
    error: BaseException | None = None
    """What the batch after these raises."""
    boxes: dict[int, tuple[Array, Array, Array]] = field(default_factory=dict)
    """What each `boxes` function gave. It is called once, even if the plan is sent again."""
    value_bytes: int = 0

    @property
    def nbytes(self) -> int:
        """What it counts for against the daemon's grant."""
        return max(mmap.PAGESIZE, self.value_bytes)

    @property
    def batches(self) -> int:
        return len(self.edges) - 1

    def piece(self, start: int, stop: int) -> "Draw":
        """These samples and their boxes, as one batch."""
        at = slice(start, stop)
        boxes = {key: (a[at], b[at], c[at]) for key, (a, b, c) in self.boxes.items()}
        return Draw(self.samples[at], [0, len(self.samples[at])], boxes=boxes)

    def cut(self, batch: int, error: BaseException) -> None:
        """Keep the batches before `batch`, which fails."""
        self.edges = self.edges[: batch + 1]
        end = self.edges[-1]
        self.samples, self.error, self.last = self.samples[:end], error, False
        self.boxes = {key: (a[:end], b[:end], c[:end]) for key, (a, b, c) in self.boxes.items()}


@dataclass(slots=True)
class Contents:
    """One stored field's values in one ready slot."""

    memory: Any
    """The slot's base array."""
    start: int
    objects: list[bytes | None]
    shapes: list[tuple[int, ...]] | None = None
    """Each sample's, where they may differ."""
    edges: list[int] = field(default_factory=list)
    """With `shapes`: each sample's first element, then their number."""
