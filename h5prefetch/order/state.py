"""A loader's saved position, and the check that it belongs to the same data."""

import hashlib
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from h5prefetch.errors import UsageError
from h5prefetch.model.arrays import Array
from h5prefetch.order.blocks import Blocks
from h5prefetch.order.orders import Orderable

FORMAT = 2
"""The newest. A state that needs nothing of it is saved as format 1."""

Count = Annotated[int, msgspec.Meta(ge=0)]
World = Annotated[int, msgspec.Meta(ge=1)]
Kind = Literal["sequential", "shuffle", "chunks", "sampler", "batch_sampler"]


class Position(msgspec.Struct):
    """How far one rank has come in one epoch, counting delivered batches."""

    epoch: Count = 0
    batches: Count = 0
    samples: Count = 0
    """Since the world last changed its size."""
    world_size: World = 1
    earlier: list[tuple[World, Count]] = []
    checksum: Count = 0
    """Of the indices that a user's sampler has given, to tell whether it gives them again."""
    rank: Count = 0
    """Whose sampler that was."""
    passes: Count = 0
    """The loops before this one since a framework named an epoch. Each counts in `epoch` too."""
    generators: dict[str, bytes] = {}
    """Those that the sampler draws from, as they were when the epoch began."""

    @property
    def named_epoch(self) -> int:
        return self.epoch - self.passes

    @property
    def order_number(self) -> int:
        """What keys the shuffle and the seeds. No pass shares it with another epoch."""
        return self.named_epoch + (self.passes << 32)


class Identity(msgspec.Struct, frozen=True):
    """What decides which sample has which number. It leaves out folders, so that data can move."""

    samples: Count
    fields: str
    files: str
    subset: str

    @classmethod
    def of(cls, data: Orderable, indices: Array | None) -> "Identity":
        fields, files = data.numbering()
        if indices is None:
            return cls(data.count, _digest(fields), _digest(files), "")
        return cls(len(indices), _digest(fields), _digest(files), _digest([_plain(indices)]))

    def difference(self, saved: "Identity") -> str | None:
        reasons = {
            "samples": f"it had {saved.samples} samples, and this dataset has {self.samples}",
            "files": "its files had other names, or another order",
            "fields": "its fields were other datasets, or had other shapes",
            "subset": "it was another subset",
        }
        for name, reason in reasons.items():
            if getattr(self, name) != getattr(saved, name):
                return f"other data: {reason}"
        return None


class State(msgspec.Struct, kw_only=True):
    format: int = 1
    order: Kind
    seed: int
    shuffle_buffer: Annotated[int, msgspec.Meta(ge=1)]
    blocks: str = ""
    """For "chunks", a digest of the blocks and the buffer's length."""
    sampler_epoch: int | None = None
    generator: bytes = b""
    """The sampler's own as it is now, for the epochs after this one."""
    data: Identity
    position: Position

    def as_json(self) -> dict[str, Any]:
        plain: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(self))
        position = self.position
        has_shares = self.order.endswith("sampler") and (
            position.world_size > 1 or position.earlier
        )
        if self.generator or position.generators or position.passes or has_shares:
            return plain | {"format": 2}
        del plain["generator"], plain["position"]["generators"], plain["position"]["passes"]
        return plain

    @classmethod
    def parse(cls, state: Any) -> "State":
        found = state.get("format") if isinstance(state, Mapping) else None
        if isinstance(found, int) and found > FORMAT:
            raise UsageError(
                f"this loader state has format {found}, and this h5prefetch reads up to {FORMAT}; "
                "upgrade h5prefetch"
            )
        try:
            if found not in range(1, FORMAT + 1):
                raise msgspec.ValidationError(f"its format is {found!r}")
            return msgspec.convert(state, cls)
        except msgspec.ValidationError as error:
            raise UsageError(
                f"this is not a loader state ({error}); pass what state_dict() returned"
            ) from None


def digest_blocks(blocks: Blocks) -> str:
    return _digest([_plain(blocks.edges), b"%d" % blocks.buffer])


def _plain(array: Array) -> bytes:
    return np.asarray(array, "<i8").tobytes()


def _digest(pieces: list[bytes]) -> str:
    return hashlib.blake2b(b"\1".join(pieces), digest_size=8).hexdigest()
