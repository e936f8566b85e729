"""What the command line tells each section."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks import layouts, timing, workloads
from benchmarks.workloads import Workload


@dataclass(frozen=True)
class Options:
    names: Sequence[str]
    folder: Path
    scale: float
    peers: bool
    peer_seconds: float

    def workloads(self, *usual: str) -> Iterator[Workload]:
        """The workloads that were named, or else the section's usual ones."""
        return (self.workload(name) for name in self.names or usual)

    def workload(self, name: str, growth: int = 1) -> Workload:
        """A workload with its files made and in the page cache."""
        prepare = layouts.prepare if name in workloads.LAYOUTS else workloads.prepare
        workload = prepare(name, self.folder, self.scale * growth)
        timing.warm(workload)
        return workload
