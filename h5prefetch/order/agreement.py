"""What the ranks of a run tell each other, through the store of `torch.distributed`.

There is no collective call, which would hang a loader that only one rank runs. Ranks find each
other's entries by counting: one's third loader of a kind meets another's third.
"""

import hashlib
import os
import time
from collections import Counter
from collections.abc import Hashable
from typing import Any

from h5prefetch.client import ranks
from h5prefetch.user.progress import ProgressBar

_PATIENCE_SECONDS, _LOOK_SECONDS = 10.0, 0.005
_turns: Counter[Hashable] = Counter()
_is_forked = False
"""A child must not talk on its parent's connection to the store."""


def take_turn(kind: Hashable) -> int:
    """How many times this process has come here with that, counting this one."""
    _turns[kind] += 1
    return _turns[kind]


def agree(key: object, value: str, leads: bool = True) -> str | None:
    """The value of the first rank to come, or None where there is no store.

    A rank that does not lead waits a while for one that does, so that runs repeat.
    """
    if _is_forked or (distributed := ranks.torch_distributed()) is None:
        return None
    name = f"h5prefetch/{hashlib.blake2b(repr(key).encode(), digest_size=16).hexdigest()}"
    try:
        store: Any = distributed.distributed_c10d._get_default_store()
        with ProgressBar("h5prefetch: waiting for rank 0") as bar:
            while not (leads or store.check([name]) or bar.seconds > _PATIENCE_SECONDS):
                time.sleep(_LOOK_SECONDS)
                bar.tick()
        return str(store.compare_set(name, "", value).decode())
    except RuntimeError:  # The MPI backend has no store, and a rank that has ended takes it along.
        return None


def other_than(key: object, value: object) -> str | None:
    """What another rank has said under this key, if that differs."""
    # The store outlives a restart, after which seeds and ranks may be others.
    first = agree((key, os.environ.get("TORCHELASTIC_RESTART_COUNT")), str(value))
    return None if first == str(value) else first


def job_name() -> str | None:
    """The launcher's. Not from MASTER_ADDR, which nodes may spell differently."""
    if not ranks.are_several():
        return None
    torch = ("MASTER_PORT", "TORCHELASTIC_RUN_ID")
    others = [("SLURM_STEP_ID", "SLURM_JOB_ID"), ("PMIX_NAMESPACE",)]
    for names in [torch, *others] if "RANK" in os.environ else [*others, torch]:
        if names[0] in os.environ:
            return " ".join(os.environ.get(name, "") for name in names)
    return None


def _after_fork() -> None:
    global _is_forked
    _is_forked = ranks.torch_distributed() is not None


os.register_at_fork(after_in_child=_after_fork)
