"""The figures that the daemon reports about itself and its clients."""

from typing import Literal

import msgspec

OwnCode = Literal["transform", "sampler", "boxes"]
Bottleneck = Literal["storage", "decoding", "budget", "trainer", OwnCode]

NOTICEABLE_WAIT = 0.05
"""The share of its time that a loop must stand still for, before anything is blamed."""
REMEDIES = {
    "trainer": "Batches were ready as fast as this loop took them.",
    "storage": "Reading takes most of the time. Faster or local storage would help most.",
    "decoding": "Decoding and copying take most of the time. More cores would help most.",
    "budget": (
        "Each chunk is decoded several times, since the data does not fit the budget. "
        'A larger budget or shuffle="chunks" would help most.'
    ),
    "transform": (
        "The loop waits for transform. Raise num_workers if it releases the GIL; otherwise work "
        "on whole batches, or on the GPU."
    ),
    "sampler": "The loop waits for the sampler. Give its order as an array, or use shuffle=True.",
    "boxes": "The loop waits for a boxes function. Compute all of a batch's boxes with NumPy.",
}
"""By bottleneck. Data that a cache keeps has others."""


class Tally(msgspec.Struct):
    """Work done. A job fills in one of its own, and the daemon adds those up."""

    chunks_decoded: int = 0
    """Stored chunks and fallback blocks. Contiguous data is read, never decoded."""
    bytes_decoded: int = 0
    bytes_read: int = 0
    disk_bytes_read: int = 0
    """From the disk cache. `bytes_read` counts only the data files."""
    disk_bytes_from_others: int = 0
    """The part of that which other daemons decoded: other nodes, or earlier jobs."""
    disk_bytes_written: int = 0
    """What this daemon decoded for the disk cache."""
    reads: int = 0
    read_seconds: float = 0.0
    decode_seconds: float = 0.0
    copy_seconds: float = 0.0
    write_seconds: float = 0.0
    rows_copied: int = 0
    """These four count rows and boxes by the path that served them."""
    rows_read: int = 0
    rows_decoded: int = 0
    rows_from_h5py: int = 0

    def add(self, other: "Tally") -> None:
        for name in self.__struct_fields__:
            setattr(self, name, getattr(self, name) + getattr(other, name))


class ClientStatus(msgspec.Struct, kw_only=True):
    """One open loader, or one process that reads a dataset by index."""

    id: int = 0
    pid: int = 0
    uid: int = 0
    name: str = ""
    """The first field's file and path."""
    device: str = "cpu"
    state: Literal["waiting", "training", "idle"] = "idle"
    """`waiting`: the client waits for the daemon. Otherwise the daemon waits for the client."""
    bottleneck: Bottleneck = "trainer"
    remedy: str = REMEDIES["trainer"]
    work_left: int = 0
    """The units and jobs that the batch it waits for still needs."""
    cached_in: str = ""
    """Where there is room for its data, so that the files are read only once."""
    batches: int = 0
    samples: int = 0
    bytes_delivered: int = 0
    seconds: float = 0.0
    """Since its first batch was asked for."""
    wait_seconds: float = 0.0
    window_bytes: int = 0
    window_limit: int = 0
    hit_rate: float = 0.0
    """The share of rows that came from data already in the cache."""
    decodes_per_chunk: float = 0.0
    """For each pass over the data."""
    chunks_decoded: int = 0
    bytes_read: int = 0
    read_seconds: float = 0.0
    decode_seconds: float = 0.0
    copy_seconds: float = 0.0
    write_seconds: float = 0.0
    disk_bytes_read: int = 0
    disk_bytes_from_others: int = 0
    disk_bytes_written: int = 0
    rows_copied: int = 0
    """From the cache in memory. These four count rows and boxes by the path that served them."""
    rows_read: int = 0
    """As runs of bytes, of a data file or the disk cache."""
    rows_decoded: int = 0
    rows_from_h5py: int = 0
    disk_share: float = 0.0
    """The share of its data that the disk cache holds, of that which it could help with."""
    disk_filling: bool = False
    """Whether more of it is on its way to a named folder."""
    disk_advice: str = ""
    """Why the disk cache does not hold all of that, and what to do. Empty if nothing is amiss."""


class DeviceStatus(msgspec.Struct, kw_only=True):
    """One GPU that the daemon has memory on."""

    uuid: str
    name: str
    bytes_used: int
    bytes_limit: int
    cache_bytes: int


class Status(msgspec.Struct, kw_only=True):
    """The whole daemon. Counters run from its start."""

    version: str
    pid: int
    socket: str
    private: bool
    uptime_seconds: float
    backend: str
    backend_reason: str
    threads: int
    host_bytes_used: int
    host_bytes_limit: int
    cache_bytes: int
    window_bytes: int
    buffer_bytes: int
    chunks_decoded: int
    bytes_decoded: int
    bytes_read: int
    bytes_delivered: int
    batches: int
    samples: int
    hit_rate: float
    decodes_per_chunk: float
    disk_bytes_used: int = 0
    disk_bytes_limit: int = 0
    disk_bytes_read: int = 0
    disk_bytes_from_others: int = 0
    disk_bytes_written: int = 0
    disk_folder: str = ""
    disk_off: str = ""
    """Why there is no disk cache, if there is none."""
    devices: list[DeviceStatus]
    clients: list[ClientStatus]
