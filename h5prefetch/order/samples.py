"""All that an order knows of the data."""

from collections.abc import Hashable
from typing import Protocol, TypeVar

from h5prefetch.model.arrays import Array


class Samples(Protocol):
    """A whole dataset's samples, numbered from 0."""

    @property
    def count(self) -> int: ...

    @property
    def has_boxes(self) -> bool:
        """Whether a sample's number does not say where it is stored."""

    @property
    def sample_bytes(self) -> float: ...

    @property
    def files(self) -> Hashable: ...

    def numbering(self) -> tuple[list[bytes], list[bytes]]:
        """What of the fields, and what of the files, decides which sample has which number."""

    def block_starts(self, buffer: int, unchunked: int) -> Array:
        """The first sample of each stretch that shares chunks, for a buffer of so many samples.

        Data with no chunks is cut every `unchunked` samples.
        """


Data = TypeVar("Data", bound=Samples)
