"""The cores and GPUs of a private daemon. One rank starts it, but it serves them all."""

import contextlib
import multiprocessing
import os

from h5prefetch.client import ranks


def cores() -> set[int]:
    """The job's on this node. The kernel holds the daemon to its cgroup whatever this says."""
    own = os.sched_getaffinity(0)
    return own | (_slurm_cores() or _launcher_cores()) if _has_siblings() else own


def environment() -> dict[str, str]:
    """Clients name GPUs by UUID, and the daemon uses no others, so it may see them all."""
    variables = dict(os.environ)
    visible = variables.get("CUDA_VISIBLE_DEVICES", "")
    local_ranks = variables.get("LOCAL_WORLD_SIZE", "")
    # A list with a GPU for each rank is the job's, and settings may count on its numbering.
    whole = local_ranks.isdecimal() and len(visible.split(",")) >= int(local_ranks)
    # A MIG instance can only be reached by naming it.
    if _has_siblings() and not whole and "MIG-" not in visible:
        variables.pop("CUDA_VISIBLE_DEVICES", None)
    return variables


def _has_siblings() -> bool:
    return ranks.are_several() or multiprocessing.parent_process() is not None


def _slurm_cores() -> set[int]:
    """`srun` lists the binding of every task on the node."""
    kind = os.environ.get("SLURM_CPU_BIND_TYPE", "")
    items = [each.partition("*")[0] for each in os.getenv("SLURM_CPU_BIND_LIST", "").split(",")]
    with contextlib.suppress(ValueError):
        if kind.startswith("map_cpu"):
            return {int(each, 16 if each.startswith("0x") else 10) for each in items}
        if kind.startswith("mask_cpu"):
            masks = [int(each, 16) for each in items]
            return {n for mask in masks for n in range(mask.bit_length()) if mask >> n & 1}
    return set()


def _launcher_cores() -> set[int]:
    """A launcher divides its own cores between its ranks."""
    try:
        return os.sched_getaffinity(os.getppid())
    except OSError:
        return set()
