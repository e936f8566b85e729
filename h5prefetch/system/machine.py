"""The memory, the cores and the disks that this process may use.

A container, a Slurm job or a systemd unit is given less than the machine has, and the tightest
limit may sit on any ancestor of the process's own cgroup. Many clusters enforce none, and there
only Slurm's variables tell the job's share.
"""

import functools
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

PROCESS = Path("/proc/self")
_SLURM_MEBIBYTES = (
    ("SLURM_MEM_PER_NODE",),
    ("SLURM_MEM_PER_CPU", "SLURM_CPUS_ON_NODE"),
    ("SLURM_MEM_PER_GPU", "SLURM_GPUS_ON_NODE"),
)
"""The variables whose product is a job's memory on this node. `--mem=0` asks for all of it."""


def memory_limit() -> int:
    """The tightest limit on this job's memory, or else the machine's RAM, in bytes."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for names in _SLURM_MEBIBYTES:
        factors = _numbers(" ".join(os.environ.get(name, "") for name in names))
        if len(factors) == len(names):
            limits.append(math.prod(factors) << 20)
    for folder, version in _cgroups("memory"):
        # Past memory.high a process is throttled to a crawl, so that counts as a limit too.
        names = ("memory.max", "memory.high") if version == 2 else ("memory.limit_in_bytes",)
        for name in names:
            limits += _numbers(_read(folder / name))
    return min(limits)


def cores() -> int:
    """The cores that the affinity mask, every cgroup's CPU quota and Slurm allow, rounded up."""
    limits = [len(os.sched_getaffinity(0)), *_numbers(os.environ.get("SLURM_CPUS_ON_NODE", ""))]
    for folder, version in _cgroups("cpu"):
        names = ("cpu.max",) if version == 2 else ("cpu.cfs_quota_us", "cpu.cfs_period_us")
        figures = _numbers(" ".join([_read(folder / name) for name in names]))
        if len(figures) == 2:
            quota, period = figures
            limits.append(math.ceil(quota / period))
    return min(limits)


class Mount(NamedTuple):
    root: str
    """What it shows of its file system."""
    point: str
    kind: str
    source: str
    options: str


def mounts() -> list[Mount]:
    """A later one hides an earlier one at the same point."""
    pattern = r"^\S+ \S+ \S+ (\S+) (\S+) .* - (\S+) (\S*) (\S+)$"
    lines = re.findall(pattern, _read(PROCESS / "mountinfo"), re.MULTILINE)
    return [Mount(*map(_unescape, line)) for line in lines]


def file_system(path: str) -> str:
    """The type of the file system that holds `path`, as `mount` shows it."""
    real, kinds = Path(os.path.realpath(path)), {Path(each.point): each.kind for each in mounts()}
    return next((kinds[each] for each in (real, *real.parents) if each in kinds), "unknown")


def _cgroups(controller: str) -> list[tuple[Path, int]]:
    """The folder and version of each visible cgroup that holds the process, ancestors included."""
    memberships = dict(_memberships(_read(PROCESS / "cgroup"), controller))
    found = []
    for version, root, point in _hierarchies(PROCESS, controller):
        if (path := memberships.get(version)) is None:
            continue
        # A container may see only its own cgroup, mounted as the root under another name.
        inside = path.is_relative_to(root) and ".." not in path.parts
        own = path.relative_to(root) if inside else PurePosixPath()
        found += [(point / step, version) for step in (own, *own.parents)]
    return found


def _memberships(text: str, controller: str) -> Iterator[tuple[int, PurePosixPath]]:
    for controllers, path in re.findall(r"^\d+:([^:\n]*):(.*)$", text, re.MULTILINE):
        if not controllers:
            yield 2, PurePosixPath(path)
        elif controller in controllers.split(","):
            yield 1, PurePosixPath(path)


@functools.cache  # The table can be long, and every `read` asks.
def _hierarchies(_: Path, controller: str) -> list[tuple[int, str, Path]]:
    """The version, root and mount point of each hierarchy that may hold the controller."""
    return [
        (2 if kind == "cgroup2" else 1, root, Path(point))
        for root, point, kind, _source, options in mounts()
        if kind == "cgroup2" or (kind == "cgroup" and controller in options.split(","))
    ]


def _unescape(text: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), text)


def _numbers(text: str) -> list[int]:
    """The positive numbers in `text`. No limit is written "max", "-1" or "0"."""
    return [int(word) for word in text.split() if word.isdecimal() and int(word) > 0]


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
