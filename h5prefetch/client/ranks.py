"""Finds this process's rank in a distributed run."""

import os
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from h5prefetch.errors import UsageError
from h5prefetch.model import arguments

_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
)
_SLURM_VARIABLES = (("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"), ("SLURM_PROCID", "SLURM_NTASKS"))


def detect() -> tuple[int, int] | None:
    """From `torch.distributed` if it is running, else from the launcher's variables."""
    if distributed := torch_distributed():
        return distributed.get_rank(), distributed.get_world_size()
    # A batch script has Slurm's variables too, though without srun it is a single process.
    alone = "SLURM_JOB_NAME" in os.environ and "SLURM_STEP_ID" not in os.environ
    for names in _VARIABLES if alone else _VARIABLES + _SLURM_VARIABLES:
        texts = [os.environ.get(name, "").strip() for name in names]
        if all(texts):
            if not all(text.isdecimal() for text in texts):
                raise UsageError(f"{' and '.join(names)} must be numbers, not {texts}")
            return checked((int(texts[0]), int(texts[1])))
    return None


def are_several() -> bool:
    try:
        return (detect() or (0, 1))[1] > 1
    except UsageError:
        return False  # A variable such as RANK may mean something else to this program.


def torch_distributed() -> Any:
    """The module, if it is running."""
    module = sys.modules.get("torch.distributed")
    return module if module and module.is_available() and module.is_initialized() else None


def parse(shard: Any) -> tuple[int, int] | bool:
    if isinstance(shard, np.ndarray | np.bool_):
        shard = shard.tolist()
    return shard if isinstance(shard, bool) else checked(shard)


def checked(shard: Any) -> tuple[int, int]:
    if not isinstance(shard, Sequence) or isinstance(shard, str | bytes) or len(shard) != 2:
        raise UsageError(f"shard must be True, False or (rank, world_size), not {shard!r}")
    rank, world_size = (
        arguments.integer(shard[0], "rank"),
        arguments.integer(shard[1], "world_size"),
    )
    if not 0 <= rank < world_size:
        raise UsageError(f"rank {rank} is not in a world of {world_size}; ranks count from 0")
    return rank, world_size
