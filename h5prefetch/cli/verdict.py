"""What `h5prefetch run` does in each process that imports torch, and what it says at the end."""

import os
import sys
from multiprocessing import util
from typing import TYPE_CHECKING

from h5prefetch.cli.main import NO_FORESIGHT
from h5prefetch.dropin import adoption
from h5prefetch.dropin.ledger import Ledger, Why
from h5prefetch.model.status import NOTICEABLE_WAIT

if TYPE_CHECKING:
    from h5prefetch.dropin.record import Record

_LONG_WAIT = 0.2
"""From this share of the loop's time on, declaring the data is worth the trouble."""
_HEAVY_SECONDS = 1e-3
"""From so much of the class's own time for each sample on, it is work on the values."""
_DECLARE = "declare the data, and move the rest of __getitem__ to the Loader's transform"
_MOST_RECORDS = 8
_WORK = {
    "read": "reading",
    "own": "the rest of __getitem__",
    "collate": "collating",
}

_records: dict[int, list["Record"]] = {}
"""By process."""
_forgotten = Ledger()


def begin() -> None:
    adoption.adopt_all(not os.environ.get(NO_FORESIGHT), _watch)


def _watch(record: "Record") -> None:
    if os.getpid() not in _records:
        # Unlike atexit's, this runs in a rank that multiprocessing has started too.
        util.Finalize(None, _tell, exitpriority=0)
    if record not in (records := _records.setdefault(os.getpid(), [])):
        if len(records) == _MOST_RECORDS:  # Some programs make a loader for each epoch.
            records.sort(key=_waited, reverse=True)
            _forgotten.add(records.pop().ledger)
        records.append(record)
        record.traces = []


def _waited(record: "Record") -> float:
    return float(record.ledger.counts["wait_seconds"])


def _tell() -> None:
    rank = os.environ.get("RANK") or os.environ.get("LOCAL_RANK")
    name = "h5prefetch" if rank is None else f"h5prefetch, rank {rank}"
    lines, code = verdict(_records[os.getpid()], suggests=rank in (None, "0"))
    sys.stderr.write("".join(f"{name}: {line}\n" for line in lines) + code)


def verdict(records: list["Record"], suggests: bool) -> tuple[list[str], str]:
    """Some lines, and perhaps code to paste."""
    total, worst = Ledger(), max(records, key=_waited)
    for ledger in (_forgotten, *(record.ledger for record in records)):
        total.add(ledger)
    figures = total.figures(worst.aside)
    if not figures["batches"]:
        return [*figures["not_served"]] or ["no DataLoader gave a batch"], ""
    waited, seconds, reads = figures["wait_seconds"], figures["seconds"], figures["reads"]
    share = waited / seconds
    lines = [f"the loop waited for data for {waited:.1f} of its {seconds:.1f} s ({share:.0%})"]
    if reads:
        served, foreseen = figures["served"], figures["foreseen"]
        lines.append(f"{reads:,} h5py reads, {served:.0%} served, {foreseen:.0%} prefetched")
    for why, count in list(figures["not_served"].items())[:2]:
        lines.append(f"{count:,} stayed with h5py: {why}" if count else why)
    if share < NOTICEABLE_WAIT:
        return [*lines, "loading is not what holds this program up, so there is nothing to do"], ""
    counts = worst.ledger.counts
    work = {name: counts[f"{name}_seconds"] for name in _WORK}
    work["own"] = max(0.0, counts["class_seconds"] - work["read"])
    if reads and sum(work.values()):
        parts = (f"{_WORK[name]} {part / sum(work.values()):.0%}" for name, part in work.items())
        lines.append(f"the work on its first batches was {', '.join(parts)}")
    if Why.THREADS in figures["not_served"]:
        step = "read on the fetching thread: with xarray, leave out chunks= and use h5netcdf"
        return [*lines, f"next: {step}"], ""
    if not reads:
        step = 'if the data is in HDF5 files, read it with h5py, or xarray\'s engine="h5netcdf"'
        return [*lines, f"next: {step}"], ""
    step, code = _for_own_code(worst, work) or _DECLARE, ""
    if suggests and share > _LONG_WAIT:
        from h5prefetch.cli.declaration import declaration

        code = declaration(worst)
    if code:
        return [*lines, f"next: {step}", "this Dataset gives what your class read:"], f"\n{code}\n"
    hint = "; `h5prefetch inspect FILE` writes a Dataset to start from" if step == _DECLARE else ""
    return [*lines, f"next: {step}{hint}"], ""


def _for_own_code(record: "Record", work: dict[str, float]) -> str:
    """Empty unless that sets the speed. Declaring saves calls, but not work on the values."""
    if work["own"] <= max(sum(work.values()) / 2, _HEAVY_SECONDS * len(record.traces or ())):
        return ""
    step = "most of the time is your own code, which no loader shortens, so"
    if (spare := len(os.sched_getaffinity(0)) - record.workers) > 1:
        return f"{step} raise num_workers from {record.workers}: {spare} more cores are allowed"
    return f"{step} do that work on whole batches or on the GPU"
