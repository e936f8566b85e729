"""Turns the daemon's counters into the figures that `status` and `stats` show."""

import os
import time
from dataclasses import astuple, dataclass
from operator import sub
from typing import Any, Literal

from msgspec import Struct, structs

from h5prefetch.daemon.listener import Peer
from h5prefetch.daemon.served_window import ServedWindow
from h5prefetch.model.status import NOTICEABLE_WAIT, REMEDIES, Bottleneck, ClientStatus, Tally
from h5prefetch.planner.window import Lane

_WASTEFUL_DECODES = 1.5
_NEARLY_ALL = 0.9
_FILLING = (
    "This epoch read the data into {}, which happens once. Later epochs take it from there, so "
    "there is nothing to change."
)
_FROM_DISK = (
    "Reading the disk cache back takes most of the time. A budget that holds the data, or "
    "H5PREFETCH_CACHE_DIR on a faster disk, would help most."
)
_FROM_CACHE = (
    "All the data is cached, and the loop waits only for it to be copied into batches. "
    "Larger batches or fewer bytes in a sample would help most."
)
_LARGEST_COUNT = 1 << 62
"""Batches that were refused for their size count too, and a message holds 64 bits."""


@dataclass(slots=True)
class Totals:
    """Counters that can be added up over clients, past and present."""

    batches: int = 0
    samples: int = 0
    bytes_delivered: int = 0
    rows: int = 0
    hits: int = 0
    chunk_passes: float = 0.0
    """The decodes that reading each chunk once an epoch would have taken."""

    def __post_init__(self) -> None:
        self.bytes_delivered = min(self.bytes_delivered, _LARGEST_COUNT)

    @classmethod
    def of(cls, served: ServedWindow) -> "Totals":
        window = served.window
        tables = {lane.table.key: lane.table for lane in window.lanes}.values()
        rows = max((int(table.starts[-1]) for table in tables), default=1)
        epoch = window.epoch_samples if window.epoch_samples < float("inf") else rows
        passes = max(1.0, served.samples / max(1, epoch)) if served.samples else 0.0
        chunks = passes * sum(table.chunks for table in tables)
        return cls(
            served.batches, served.samples, served.bytes_delivered, window.rows, window.hits, chunks
        )

    def __add__(self, other: "Totals") -> "Totals":
        return Totals(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))

    @property
    def hit_rate(self) -> float:
        return self.hits / self.rows if self.rows else 0.0

    def decodes_per_chunk(self, decoded: int) -> float:
        return decoded / self.chunk_passes if self.chunk_passes else 0.0


def client_status(peer: Peer, served: ServedWindow) -> ClientStatus:
    window, tally, totals = served.window, served.tally, Totals.of(served)
    seconds = 0.0 if served.began is None else time.monotonic() - served.began
    decodes = totals.decodes_per_chunk(tally.chunks_decoded)
    state: Literal["waiting", "training", "idle"] = "idle" if window.idle else "training"
    bottleneck, remedy = _verdict(served, decodes)
    return ClientStatus(
        id=peer.number,
        pid=peer.credentials.pid,
        uid=peer.credentials.uid,
        name=_name(served),
        device=served.device,
        state="waiting" if served.waiting else state,
        bottleneck=bottleneck,
        remedy=remedy,
        work_left=served.work_left(),
        cached_in=_cache_that_keeps(served),
        batches=served.batches,
        samples=served.samples,
        bytes_delivered=totals.bytes_delivered,
        seconds=seconds,
        wait_seconds=served.wait_seconds,
        window_bytes=window.bytes,
        window_limit=window.grant,
        hit_rate=totals.hit_rate,
        decodes_per_chunk=decodes,
        disk_share=_disk_share(served),
        disk_filling=served.is_filling_disk,
        disk_advice=served.disk_advice,
        **counts(tally, ClientStatus),
    )


def counts(tally: Tally, report: type[Struct]) -> dict[str, Any]:
    """Those that a kind of report shows, under the same names."""
    return {
        name: n for name, n in structs.asdict(tally).items() if name in report.__struct_fields__
    }


def shown(path: str | bytes) -> str:
    return os.fsencode(path).decode(errors="backslashreplace")


def _disk_share(served: ServedWindow) -> float:
    lanes = [lane for lane in served.window.lanes if lane.wants_disk and not lane.resident]
    held = sum(
        lane.table.cached_bytes * lane.disk.saved / len(lane.disk.states)
        for lane in lanes
        if lane.disk
    )
    return held / max(1, _bytes(lanes))


def _verdict(served: ServedWindow, decodes: float) -> tuple[Bottleneck, str]:
    """The bottleneck of the latest epoch, and the remedy that holds for the next."""
    epoch, advice = served.epoch, served.disk_advice
    if epoch.held_by:
        return epoch.held_by, REMEDIES[epoch.held_by]
    if epoch.wait_seconds <= NOTICEABLE_WAIT * (epoch.busy_seconds + epoch.wait_seconds):
        return "trainer", REMEDIES["trainer"]
    work = Tally(*map(sub, structs.astuple(served.tally), structs.astuple(epoch.before)))
    stalls = work.read_seconds + work.write_seconds > work.decode_seconds + work.copy_seconds
    stage: Bottleneck = "storage" if stalls else "decoding"
    if not (cache := _cache_that_keeps(served)):
        if decodes > _WASTEFUL_DECODES and any(lane.span for lane in served.window.lanes):
            stage = "budget"
        return stage, f"{REMEDIES[stage]} {advice}".strip()
    if work.bytes_read:
        return stage, _FILLING.format(cache)
    return stage, _FROM_DISK if stalls else _FROM_CACHE


def _cache_that_keeps(served: ServedWindow) -> str:
    """Where there is room for the window's data, so that its files are read only once."""
    lanes, has_room = served.window.lanes, not served.disk_advice
    # Of values of variable length, the caches keep only the references.
    if any(lane.table.parts[0].layout.element_bytes for lane in lanes):
        return ""
    kept = [lane for lane in lanes if lane.resident or (lane.disk and has_room)]
    if _bytes(kept) < _NEARLY_ALL * _bytes(lanes):
        return ""
    return "memory" if all(lane.resident for lane in kept) else "the disk cache"


def _bytes(lanes: list[Lane]) -> int:
    return sum(lane.table.cached_bytes for lane in lanes)


def _name(served: ServedWindow) -> str:
    if not served.window.lanes:
        return "(no stored field)"
    layout = served.window.lanes[0].table.parts[0].layout
    return shown(layout.file.path + b":" + layout.path)
