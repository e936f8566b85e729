"""What became of the reads, counted wherever batches are made and added up beside the loop."""

import enum
import sys
from collections import defaultdict
from typing import Any, Self


class Why(enum.StrEnum):
    """Why a read stayed with h5py, or was served and not prefetched."""

    CACHED = "h5py's chunk cache has it already"
    CHUNKS = "its filter or its number of chunks suits h5py, and nothing is decoded in vain"
    ELSEWHERE = "the dataset is virtual, compact, external or not yet written"
    WRITABLE = "the file is open for writing"
    CHANGED = "the file has changed since it was opened"
    DRIVER = "the file is not a plain local one"
    TYPE = "its type, filter or conversion is left to h5py"
    INDEX = "its index is left to h5py"
    LARGE = "it is larger than 256 MiB"
    SCATTERED = "too many unrelated datasets are read"
    FAILED = "reading it directly failed, or a chunk is missing"
    REFUSED = "the daemon refused it"
    NO_DAEMON = "there is no daemon"
    THREADS = "it was made on another thread, such as dask's"

    QUICK = "it is as quick to read when it is wanted"
    SAVED = "the disk cache has it"
    OFF = "foresight is off"
    UNPREDICTED = "it did not follow from the sample's index"
    UNORDERED = "the sampler's coming indices are not known"
    BOXES = "a boxes function is called only when its batch is due"


class UnservedError(Exception):
    """The read stays with h5py."""

    def __init__(self, why: str) -> None:
        self.why = why


class Ledger:
    """Goes to the loop's process with each batch."""

    def __init__(self) -> None:
        self.counts: defaultdict[Any, Any] = defaultdict(int)
        """By a name, or by a name and a reason."""
        self.notes: list[tuple[str, Any]] = []
        """What the loop's process is to act on, each with its kind."""

    def add(self, other: Self) -> None:
        for key, count in other.counts.items():
            self.counts[key] += count

    def take(self) -> "Ledger":
        """Move everything into a new ledger."""
        taken = Ledger()
        taken.__dict__, self.__dict__ = self.__dict__, taken.__dict__
        return taken

    def reasons(self, name: str) -> dict[str, int]:
        """The commonest first."""
        found = {str(k[1]): n for k, n in self.counts.items() if k[0] == name and n}
        return dict(sorted(found.items(), key=lambda item: -item[1]))

    def figures(self, aside: str = "") -> dict[str, Any]:
        """`aside` is why nothing is hooked, if so."""
        counts, unserved = self.counts, self.reasons("not_served")
        served = counts["foreseen"] + sum(self.reasons("not_foreseen").values())
        reads = served + sum(unserved.values())
        if not reads and (aside or counts["batches"]):
            unserved = {aside or _no_reads(): 0}
        return {
            "reads": reads,
            "served": served / max(1, reads),
            "foreseen": counts["foreseen"] / max(1, reads),
            "not_served": unserved,
            "not_foreseen": self.reasons("not_foreseen"),
            **{key: counts[key] for key in ("opens", "remembered_opens", "batches")},
            **{key: float(counts[key]) for key in ("seconds", "wait_seconds")},
        }


def _no_reads() -> str:
    names = {"netCDF4": "netCDF4", "tables": "PyTables"}
    others = " or ".join(name for module, name in names.items() if module in sys.modules)
    cause = f"reads through {others} cannot be seen" if others else "the data may be in memory"
    return f"no read went through h5py while a batch was fetched; {cause}"
