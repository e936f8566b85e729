import http.client
import socket
from contextlib import closing

import pytest
from msgspec.structs import replace
from prometheus_client.parser import text_string_to_metric_families
from snapshots import BUSY, GIB

from h5prefetch.daemon import metrics
from h5prefetch.errors import ConfigError


@pytest.fixture
def address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()


def scrape(address):
    with closing(http.client.HTTPConnection(*address, timeout=60)) as connection:
        connection.request("GET", "/metrics")
        text = connection.getresponse().read().decode()
    return {
        (sample.name, *sorted(sample.labels.values())): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }


def test_each_scrape_shows_the_status_of_that_moment(address):
    snapshots = iter([BUSY, replace(BUSY, chunks_decoded=25_000, clients=[])])
    stop = metrics.start(address, lambda: next(snapshots))
    try:
        first, second = scrape(address), scrape(address)
    finally:
        stop()
    (gpu,) = BUSY.devices
    assert first["h5prefetch_chunks_decoded_total",] == 24_000
    assert first["h5prefetch_host_limit_bytes",] == 8 * GIB
    assert first["h5prefetch_device_used_bytes", gpu.uuid, gpu.name] == GIB
    assert first["h5prefetch_clients", "waiting"] == 1
    assert first["h5prefetch_bottlenecks", "decoding"] == 1
    assert second["h5prefetch_chunks_decoded_total",] == 25_000
    assert second["h5prefetch_clients", "waiting"] == 0


def test_a_stopped_server_frees_its_port(address):
    for _ in range(2):
        stop = metrics.start(address, lambda: BUSY)
        try:
            assert scrape(address)["h5prefetch_batches_total",] == 2000
        finally:
            stop()


def test_a_busy_port_names_the_setting():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        host, port = taken.getsockname()
        with pytest.raises(ConfigError, match=rf"port {port}.*\[server\] metrics"):
            metrics.start((host, port), lambda: BUSY)
