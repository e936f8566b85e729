"""Members of records that hold variable-length values. The daemon delivers those whole."""

from collections.abc import Callable
from typing import Any

import numpy as np

from h5prefetch.dataset import casts
from h5prefetch.dataset.parts import Parts
from h5prefetch.errors import UsageError
from h5prefetch.model.arrays import offsets

Shape = tuple[int | None, ...]


class RecordMembers:
    """Gives them the forms that they would have as datasets of their own."""

    def __init__(self, parts: Parts) -> None:
        assert parts.late_conversion is not None
        self._parts, self._conversion = parts, parts.late_conversion
        self._wanted, own = parts.field.dtype, self._conversion.dtype
        if self._wanted is not None and not casts.is_possible(own, self._wanted):
            raise casts.refusal(str(parts), own, self._wanted)

    def spec(self, shape: Shape) -> tuple[Shape, casts.Type]:
        """Given the shape of a sample's records."""
        shape, dtype = shape + self._conversion.axes, self._conversion.dtype
        if (element := self._element(shape)) is not None:
            return (None,), element
        return shape, dtype if dtype.hasobject or self._wanted is None else self._wanted

    def batch(self, records: list[Any], shape: Shape, keep: Callable[..., Any]) -> Any:
        samples, ragged = [self._take(each) for each in records], self._parts.field.ragged
        shape, dtype = self.spec(shape)
        if dtype.hasobject:
            return samples
        if ragged is True:
            return [keep(np.asarray(each)) for each in samples]
        pieces = [np.atleast_1d(each) if ragged else np.asarray(each)[None] for each in samples]
        if len({piece.shape[1:] for piece in pieces}) > 1:
            raise UsageError(f"a batch of {self._parts.field} mixes shapes; give it ragged=True")
        empty = np.empty((0, *(n or 0 for n in shape[bool(ragged) :])), dtype)
        values = keep(np.concatenate(pieces or [empty]))
        return (values, keep(offsets([len(each) for each in pieces]))) if ragged else values

    def _element(self, shape: Shape) -> casts.Type | None:
        """Of a lone variable-length array that is to take the forms of other ragged fields."""
        element = casts.element(self._conversion.dtype)
        if shape or element is None or not self._parts.field.ragged:
            return None
        return element if self._wanted is None else self._wanted

    def _take(self, records: Any) -> Any:
        sample = self._conversion.apply(np.asarray(records), None)[()]
        try:
            return sample if self._wanted is None else casts.cast(sample, self._wanted)
        except casts.FAULTS as error:
            types = self._conversion.dtype, np.dtype(self._wanted)
            raise casts.refusal(str(self._parts), *types, f"{error!s:.200}") from None
