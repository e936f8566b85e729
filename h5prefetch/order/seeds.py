"""Seeds that the user has not named: the default, those of `seed=None`, and each sample's."""

import hashlib
import os
import secrets
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from h5prefetch.client import ranks
from h5prefetch.errors import UsageError
from h5prefetch.model.arrays import Array
from h5prefetch.model.warning import warn
from h5prefetch.order.permutation import hashes_at, key_of
from h5prefetch.order.state import Position

_BYTES = 6
"""A state is JSON, and some of its readers hold numbers as doubles."""
_STORE_KEY = "h5prefetch/seed"
_SAMPLE_STREAM = int.from_bytes(b"samples")
"""Keeps the samples' seeds apart from the keys of the shuffles."""
_loaders: Counter[Hashable] = Counter()
_starts: Counter[Hashable] = Counter()


class _Default(int):
    """A 0 that can be told from one that the user chose."""


DEFAULT: int = _Default()


class EpochSeeds:
    """The randomness of one rank's coming batches. It is the same after resuming."""

    def __init__(self, seed: int, position: Position, rank: int, world_size: int) -> None:
        self._entropy = [seed % (1 << 64), position.epoch, rank]
        self._key = key_of(seed, position.epoch, _SAMPLE_STREAM)
        before = sum(world * taken for world, taken in position.earlier)
        self._first, self._step = before + rank + position.samples * world_size, world_size

    def for_boxes(self, batch: int) -> np.random.Generator:
        return np.random.default_rng([*self._entropy, batch])

    def for_samples(self, start: int, count: int) -> Array:
        """Counted from the position. Ranks take turns, so that no two have the same place."""
        places = self._first + np.arange(start, start + count) * self._step
        return (hashes_at(self._key, places) >> np.uint64(1)).astype(np.int64)


def warn_of_repeat(order: Hashable) -> None:
    """A loader is starting on the default seed's first epoch."""
    _starts[order] += 1
    if _starts[order] == 2:
        warn(
            "this Loader repeats the shuffle of an earlier one, since each starts at epoch 0 of "
            "seed 0; keep one Loader for all epochs, call set_epoch(), or give seed=None for a "
            "new order, or seed=0 if the repeat is meant"
        )


@dataclass
class RandomSeed:
    """One loader's `seed=None`.

    Ranks agree with no collective call, which would hang a loader that only one of them runs.
    Each counts its loaders of one kind, and mixes the count with something that the job shares.
    """

    number: int
    own: int = field(default_factory=partial(secrets.randbits, 8 * _BYTES))
    stored: str | None = None

    @classmethod
    def for_next(cls, kind: Hashable) -> "RandomSeed":
        _loaders[kind] += 1
        return cls(_loaders[kind])

    def seed(self, is_shared: bool) -> int:
        """It can change until `torch.distributed` runs, which a framework may start late."""
        self.stored = self.stored or _from_store()
        if job := self.stored or _from_launcher():
            text = f"{job} {self.number}".encode(errors="surrogateescape")
            return int.from_bytes(hashlib.blake2b(text, digest_size=_BYTES).digest())
        if is_shared:
            raise UsageError(
                "with seed=None the ranks must agree on a seed, and neither torch.distributed nor "
                "a launcher joins them; call init_process_group() first, or give all the same seed"
            )
        return self.own


def _from_store() -> str | None:
    """The first rank to come leaves its number for the others."""
    if (distributed := ranks.torch_distributed()) is None:
        return None
    store = distributed.distributed_c10d._get_default_store()
    return str(store.compare_set(_STORE_KEY, "", secrets.token_hex(16)).decode())


def _from_launcher() -> str | None:
    """Not from MASTER_ADDR, which nodes may spell differently."""
    if not ranks.are_several():
        return None
    torch = ("MASTER_PORT", "TORCHELASTIC_RUN_ID")
    others = [("SLURM_STEP_ID", "SLURM_JOB_ID"), ("PMIX_NAMESPACE",)]
    for names in [torch, *others] if "RANK" in os.environ else [*others, torch]:
        if names[0] in os.environ:
            return " ".join(os.environ.get(name, "") for name in names)
    return None
