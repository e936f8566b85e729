"""This process's rank in a distributed run, and what the ranks tell each other.

They talk through the store of `torch.distributed`. There is no collective call, which would hang a
loader that only one rank runs. Ranks find each other's entries by counting: one's third loader of
a kind meets another's third.
"""

import hashlib
import os
import sys
import time
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from h5prefetch.errors import UsageError
from h5prefetch.user import arguments
from h5prefetch.user.progress import ProgressBar

_LAUNCHERS = ("RANK", "WORLD_SIZE"), ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")
_PMI = "PMI_RANK", "PMI_SIZE"
_SLURM = ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"), ("SLURM_PROCID", "SLURM_NTASKS")
_SPECIAL_STEPS = 0xFFFFFFF0
"""From here on, Slurm numbers a batch script, an ssh login and the shell of `salloc`."""
_PATIENCE_SECONDS, _LOOK_SECONDS = 10.0, 0.005
_turns: Counter[Hashable] = Counter()
_is_forked = False
"""A child must not talk on its parent's connection to the store."""


def detect() -> tuple[int, int] | None:
    """From `torch.distributed` if it is running, else from the launcher's variables."""
    if distributed := _distributed():
        return distributed.get_rank(), distributed.get_world_size()
    sources = [*_LAUNCHERS]
    is_shell = _is_slurm_shell()
    # srun sets PMI's for its shell as well. MPICH's launcher, started there, adds one of its own.
    if not is_shell or "MPI_LOCALRANKID" in os.environ:
        sources.append(_PMI)
    if not (is_shell or _is_outside_srun()):
        sources += _SLURM
    for names in sources:
        texts = [os.environ.get(name, "").strip() for name in names]
        if all(texts):
            if not all(text.isdecimal() for text in texts):
                raise UsageError(f"{' and '.join(names)} must be numbers, not {texts}")
            return _checked((int(texts[0]), int(texts[1])))
    return None


def _is_outside_srun() -> bool:
    """A batch script has Slurm's variables too, though it is a single process."""
    step = os.environ.get("SLURM_STEP_ID")
    if step is None:
        return "SLURM_JOB_NAME" in os.environ
    return not step.isdecimal() or int(step) >= _SPECIAL_STEPS


def _is_slurm_shell() -> bool:
    """Whether this was started from the shell of `srun --pty`, which only task 0 gets.

    The tasks of an `srun` typed there inherit the shell's variables, but not its terminal.
    """
    if "SLURM_PTY_PORT" not in os.environ or os.environ.get("SLURM_PROCID") != "0":
        return False
    task = os.environ.get("SLURM_TASK_PID", "none")
    try:
        return task != str(os.getpid()) and os.readlink(f"/proc/{task}/fd/0").startswith("/dev/pts")
    except OSError:  # A container hides the task.
        return os.environ.get("SLURM_STEP_ID") == "0" or os.isatty(0)


def are_several() -> bool:
    try:
        return (detect() or (0, 1))[1] > 1
    except UsageError:
        return False  # A variable such as RANK may mean something else to this program.


def _distributed() -> Any:
    """The module, if it is running."""
    module = sys.modules.get("torch.distributed")
    return module if module and module.is_available() and module.is_initialized() else None


def parse(shard: Any) -> tuple[int, int] | bool:
    if isinstance(shard, np.ndarray | np.bool_):
        shard = shard.tolist()
    return shard if isinstance(shard, bool) else _checked(shard)


def _checked(shard: Any) -> tuple[int, int]:
    if not isinstance(shard, Sequence) or isinstance(shard, str | bytes) or len(shard) != 2:
        raise UsageError(f"shard must be True, False or (rank, world_size), not {shard!r}")
    rank, world_size = (
        arguments.integer(shard[0], "rank"),
        arguments.integer(shard[1], "world_size"),
    )
    if not 0 <= rank < world_size:
        raise UsageError(f"rank {rank} is not in a world of {world_size}; ranks count from 0")
    return rank, world_size


def take_turn(kind: Hashable) -> int:
    """How many times this process has come here with that, counting this one."""
    _turns[kind] += 1
    return _turns[kind]


def agree(key: object, value: str, leads: bool = True) -> str | None:
    """The value of the first rank to come, or None where there is no store.

    A rank that does not lead waits a while for one that does, so that runs repeat.
    """
    if _is_forked or (distributed := _distributed()) is None:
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
    if not are_several():
        return None
    torch = ("MASTER_PORT", "TORCHELASTIC_RUN_ID")
    others = [("SLURM_STEP_ID", "SLURM_JOB_ID"), ("PMIX_NAMESPACE",)]
    for names in [torch, *others] if "RANK" in os.environ else [*others, torch]:
        if names[0] in os.environ:
            return " ".join(os.environ.get(name, "") for name in names)
    return None


def _after_fork() -> None:
    global _is_forked
    _is_forked = _distributed() is not None


os.register_at_fork(after_in_child=_after_fork)
