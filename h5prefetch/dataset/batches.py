"""Makes the batches of a ready slot, one by one."""

from typing import Any

from h5prefetch.client.delivery import Contents, ReadySlot
from h5prefetch.dataset.binding import Binding
from h5prefetch.dataset.groups import BatchGroup
from h5prefetch.dataset.sparse import delivered
from h5prefetch.errors import Error


class SlotBatches:
    """It holds the slot's lease until its last batch has been made."""

    def __init__(self, binding: Binding, group: BatchGroup, slot: ReadySlot) -> None:
        self._binding, self._group, self._slot = binding, group, slot
        self._made = 0
        self._failure: tuple[int, Error] | None = None
        """The first sample that could not be read, and why."""
        for field, item, failure in slot.failures:
            sample = binding.sample_of(group, field, item)
            if self._failure is None or sample < self._failure[0]:
                self._failure = sample, failure.error()
        binding.measure(group, slot.contents)

    @property
    def left(self) -> int:
        return self._group.batches - self._made

    def next(self) -> list[Any]:
        """The value of each field."""
        batch, group, slot = self._made, self._group, self._slot
        self._made += 1
        try:
            if self._failure and (self._failure[0] < group.edges[batch + 1] or not slot.size):
                raise self._failure[1]
            values = self._binding.values(group, batch, slot.contents, slot.array, slot.convert)
            return values if self._binding.in_place else delivered(values, slot.convert)
        finally:
            if not self.left:
                self.close()

    def contents(self) -> list[Contents]:
        """Each stored field's values as they lie in the slot, in place of batches."""
        if self._failure:
            raise self._failure[1]
        return self._slot.contents

    def close(self) -> None:
        self._failure = None
        self._slot.close()
