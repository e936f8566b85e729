"""Seeds that the user has not named: the default, those of `seed=None`, and each sample's."""

import hashlib
import secrets
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from h5prefetch.client import ranks
from h5prefetch.errors import UsageError
from h5prefetch.model.arrays import Array
from h5prefetch.order.permutation import hashes_at, key_of
from h5prefetch.order.state import Position

_BYTES = 6
"""A state is JSON, and some of its readers hold numbers as doubles."""
_LATER = 1 << 47
"""The default seeds of a process's later loaders count from here, apart from users' own."""
_SAMPLE_STREAM = int.from_bytes(b"samples")
"""Keeps the samples' seeds apart from the keys of the shuffles."""
_defaults_used: Counter[Hashable] = Counter()
"""By what is shuffled."""


class _Default(int):
    """A 0 that can be told from one that the user chose."""


DEFAULT: int = _Default()


class EpochSeeds:
    """The randomness of one rank's coming batches. It is the same after resuming."""

    def __init__(self, seed: int, position: Position, rank: int, world_size: int) -> None:
        self._entropy = [seed % (1 << 64), position.order_number, rank]
        self._key = key_of(seed, position.order_number, _SAMPLE_STREAM)
        before = sum(world * taken for world, taken in position.earlier)
        self._first, self._step = before + rank + position.samples * world_size, world_size

    def for_boxes(self, batch: int) -> np.random.Generator:
        return np.random.default_rng([*self._entropy, batch])

    def for_samples(self, start: int, count: int) -> Array:
        """Counted from the position. Ranks take turns, so that no two have the same place."""
        places = self._first + np.arange(start, start + count) * self._step
        return (hashes_at(self._key, places) >> np.uint64(1)).astype(np.int64)


def next_default(shuffled: Hashable, world_size: int) -> int:
    """0, then others, or a new loader for each epoch would train on one order for ever."""
    used = _defaults_used[shuffled]
    if used and world_size > 1:
        raise UsageError(
            "this Loader would repeat the shuffle of an earlier one, and cannot pick another, "
            "since the other ranks may not have made the same loaders; keep one Loader for all "
            "epochs, call its set_epoch(), or give seed=0 if the repeat is meant"
        )
    _defaults_used[shuffled] += 1
    return _LATER + used if used else 0


def note_resumed(shuffled: Hashable, seed: int) -> None:
    """So that the loaders after a resumed one get the seeds that they had in the unbroken run."""
    if seed == 0 or 0 < seed - _LATER < 1 << 24:
        _defaults_used[shuffled] = max(_defaults_used[shuffled], seed % _LATER + 1)


@dataclass
class RandomSeed:
    """One loader's `seed=None`: its turn among its kind, mixed with what the job shares."""

    turn: int
    own: int = field(default_factory=partial(secrets.randbits, 8 * _BYTES))
    stored: str | None = None

    def seed(self, is_shared: bool) -> int:
        """It can change until `torch.distributed` runs, which a framework may start late."""
        self.stored = self.stored or ranks.agree("seed", secrets.token_hex(16))
        if job := self.stored or ranks.job_name():
            text = f"{job} {self.turn}".encode(errors="surrogateescape")
            return int.from_bytes(hashlib.blake2b(text, digest_size=_BYTES).digest())
        if is_shared:
            raise UsageError(
                "with seed=None the ranks must agree on a seed, and neither torch.distributed nor "
                "a launcher joins them; call init_process_group() first, or give all the same seed"
            )
        return self.own
