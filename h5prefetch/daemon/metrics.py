"""The daemon's status as Prometheus metrics, computed only when they are scraped."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import get_args

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, InfoMetricFamily, Metric
from prometheus_client.registry import Collector

from h5prefetch.errors import ConfigError
from h5prefetch.model.status import Bottleneck, Status

# Each metric's name, the attribute that it reports and its help.
_COUNTERS = (
    ("chunks_decoded", "chunks_decoded", "Chunks decoded."),
    ("decoded_bytes", "bytes_decoded", "Bytes that decoding produced."),
    ("read_bytes", "bytes_read", "Bytes read from storage."),
    ("disk_read_bytes", "disk_bytes_read", "Bytes read back from the disk cache."),
    ("disk_written_bytes", "disk_bytes_written", "Bytes written to the disk cache."),
    ("delivered_bytes", "bytes_delivered", "Bytes delivered in batches."),
    ("batches", "batches", "Batches delivered."),
    ("samples", "samples", "Samples delivered."),
)
_GAUGES = (
    ("uptime_seconds", "uptime_seconds", "Time since the daemon started."),
    ("host_used_bytes", "host_bytes_used", "Host memory in use."),
    ("host_limit_bytes", "host_bytes_limit", "The host memory budget."),
    ("disk_used_bytes", "disk_bytes_used", "Disk space that holds decoded data."),
    ("disk_limit_bytes", "disk_bytes_limit", "The most that the disk cache may take."),
    ("cache_bytes", "cache_bytes", "Host memory that holds decoded data."),
    ("window_bytes", "window_bytes", "Host memory that holds batches."),
    ("buffer_bytes", "buffer_bytes", "Host memory that holds decoding buffers."),
    ("hit_ratio", "hit_rate", "The share of rows that came from the cache."),
    ("decodes_per_chunk", "decodes_per_chunk", "Decodes of a chunk in one pass over the data."),
)
_DEVICE_GAUGES = (
    ("device_used_bytes", "bytes_used", "GPU memory in use."),
    ("device_limit_bytes", "bytes_limit", "The GPU memory budget."),
    ("device_cache_bytes", "cache_bytes", "GPU memory that holds decoded data."),
)


def start(address: tuple[str, int], snapshot: Callable[[], Status]) -> Callable[[], None]:
    """Serve metrics on a thread, which calls `snapshot`. Returns the function that stops it."""
    host, port = address
    registry = CollectorRegistry(auto_describe=False)
    registry.register(_StatusCollector(snapshot))
    try:
        server, thread = start_http_server(port, host, registry)
    except (OSError, UnicodeError) as error:
        raise ConfigError(
            f"cannot serve metrics on {host} port {port}: {error}. "
            "Set [server] metrics to a free port on an address of this machine"
        ) from None

    def stop() -> None:
        server.shutdown()
        server.server_close()
        thread.join()

    return stop


class _StatusCollector(Collector):
    def __init__(self, snapshot: Callable[[], Status]) -> None:
        self._snapshot = snapshot

    def collect(self) -> Iterator[Metric]:
        status = self._snapshot()
        build = {"version": status.version, "backend": status.backend}
        yield InfoMetricFamily("h5prefetch", "The daemon's version and reader.", value=build)
        for name, attribute, text in _COUNTERS:
            yield CounterMetricFamily(f"h5prefetch_{name}", text, getattr(status, attribute))
        for name, attribute, text in _GAUGES:
            yield GaugeMetricFamily(f"h5prefetch_{name}", text, getattr(status, attribute))
        yield from _devices(status)
        yield from _clients(status)


def _devices(status: Status) -> Iterator[Metric]:
    for name, attribute, text in _DEVICE_GAUGES:
        family = GaugeMetricFamily(f"h5prefetch_{name}", text, labels=["uuid", "name"])
        for device in status.devices:
            family.add_metric([device.uuid, device.name], getattr(device, attribute))
        yield family


def _clients(status: Status) -> Iterator[Metric]:
    # Counts, not a series for each client: those would pile up without end, and would show
    # users' file names to anyone who can reach the port.
    for name, label, kinds in (
        ("clients", "state", ("waiting", "training", "idle")),
        ("bottlenecks", "bottleneck", get_args(Bottleneck)),
    ):
        counts = Counter(getattr(client, label) for client in status.clients)
        family = GaugeMetricFamily(f"h5prefetch_{name}", f"Clients by {label}.", labels=[label])
        for kind in kinds:
            family.add_metric([kind], counts[kind])
        yield family
