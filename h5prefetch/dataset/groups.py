"""A few batches of an order, from when their samples are known until they are delivered."""

from dataclasses import dataclass, field, replace
from typing import Any

from h5prefetch.model.arrays import Array


@dataclass(slots=True)
class BatchGroup:
    """The batches that share one slot."""

    samples: Array
    """Their numbers in the whole dataset."""
    edges: list[int]
    """Where each batch starts in `samples`, then their number."""
    local: Array | None = None
    """Their numbers in a subset, if a field asks for those and they are others."""
    seeds: Array | None = None
    """If a field asks for them."""
    boxes: dict[Any, tuple[Array, ...]] = field(default_factory=dict)
    """What each `boxes` function gave. It is called once, even if the plan is sent again."""
    error: BaseException | None = None
    """What the batch after these raises."""
    shares: dict[int, Any] = field(default_factory=dict)
    """A `concat` keeps each binding's samples here, once the slot is ready."""

    @property
    def batches(self) -> int:
        return len(self.edges) - 1

    def span(self, batch: int) -> slice:
        """Where a batch lies in `samples`."""
        return slice(self.edges[batch], self.edges[batch + 1])

    def piece(self, start: int, stop: int) -> "BatchGroup":
        """These samples, as one batch."""
        at = slice(start, stop)
        return self.select(at, [0, len(self.samples[at])])

    def from_batch(self, batch: int) -> "BatchGroup":
        first = self.edges[batch]
        return self.select(slice(first, None), [edge - first for edge in self.edges[batch:]])

    def failing_at(self, batch: int, error: BaseException) -> "BatchGroup":
        """The batches before this one, which raises."""
        return replace(self.select(slice(self.edges[batch]), self.edges[: batch + 1]), error=error)

    def select(self, at: slice | Array, edges: list[int]) -> "BatchGroup":
        return BatchGroup(
            self.samples[at],
            edges,
            None if self.local is None else self.local[at],
            None if self.seeds is None else self.seeds[at],
            {key: tuple(each[at] for each in arrays) for key, arrays in self.boxes.items()},
        )
