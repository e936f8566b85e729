"""A daemon's status with plausible figures."""

from msgspec.structs import replace

from h5prefetch.model.status import ClientStatus, DeviceStatus, Status

MIB, GIB = 1 << 20, 1 << 30

WAITING = ClientStatus(
    id=1,
    pid=4_194_301,
    uid=1000,
    name="/scratch/datasets/pathology/camelyon/train/pt-1.h5:images",
    device="cpu",
    state="waiting",
    bottleneck="decoding",
    batches=1000,
    samples=64_000,
    bytes_delivered=9 * GIB,
    seconds=100.0,
    wait_seconds=40.0,
    window_bytes=900 * MIB,
    window_limit=GIB,
    hit_rate=0.25,
    decodes_per_chunk=4.2,
    chunks_decoded=12_000,
    bytes_read=20 * GIB,
    read_seconds=5.0,
    decode_seconds=150.0,
    copy_seconds=20.0,
)
TRAINING = replace(
    WAITING, id=2, pid=77, name="b.h5:x", device="cuda:0", state="training", bottleneck="trainer"
)
BUSY = Status(
    version="0.1.0",
    pid=4242,
    socket="/run/h5prefetch/daemon.sock",
    private=False,
    uptime_seconds=4000.0,
    backend="posix",
    backend_reason="KvikIO is installed, but it cannot read without a driver for the GPU",
    threads=16,
    host_bytes_used=6 * GIB,
    host_bytes_limit=8 * GIB,
    cache_bytes=4 * GIB,
    window_bytes=1800 * MIB,
    buffer_bytes=248 * MIB,
    chunks_decoded=24_000,
    bytes_decoded=70 * GIB,
    bytes_read=40 * GIB,
    bytes_delivered=18 * GIB,
    batches=2000,
    samples=128_000,
    hit_rate=0.25,
    decodes_per_chunk=4.2,
    devices=[
        DeviceStatus(
            uuid="GPU-5f3c1b0e-7a52-4d19-9c86-2e4b8d7a6f10",
            name="NVIDIA H100 80GB HBM3",
            bytes_used=GIB,
            bytes_limit=8 * GIB,
            cache_bytes=512 * MIB,
        )
    ],
    clients=[WAITING, TRAINING],
)
