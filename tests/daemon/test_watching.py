import http.client
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from daemons import write
from processes import HOLD_READS, gzip_file, ids, shuffled

import h5prefetch
from h5prefetch.model.status import DeviceStatus

STATUS = [sys.executable, "-m", "h5prefetch", "status"]
SLOW_DECODING = """
import imagecodecs, time
real = imagecodecs.deflate_decode
imagecodecs.deflate_decode = lambda *arguments, **k: time.sleep(0.1) or real(*arguments, **k)
"""


def test_status_and_metrics_show_a_running_loop(start_daemon, id_path, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (tmp_path / "c.toml").write_text(f"[server]\nmetrics = {port}")
    start_daemon("64MiB", "--config", tmp_path / "c.toml")
    with shuffled(id_path) as loader:
        ids(loader)
        status = json.loads(subprocess.check_output([*STATUS, "--json"]))
        table = subprocess.check_output(STATUS, text=True)
        scraper = http.client.HTTPConnection("127.0.0.1", port)
        scraper.request("GET", "/metrics")
        metrics = scraper.getresponse().read().decode()
        scraper.close()
        stats = loader.stats()
    assert status["chunks_decoded"] == stats["chunks_decoded"] == 128
    assert 0 < status["bytes_read"] <= id_path.stat().st_size
    assert 16 << 20 <= status["host_bytes_used"] <= status["host_bytes_limit"] == 64 << 20
    assert [client["pid"] for client in status["clients"]] == [stats["pid"]]
    assert "ids.h5:/x" in table
    assert "h5prefetch_chunks_decoded_total 128.0" in metrics


def test_watch_follows_a_restart_and_ends_quietly(start_daemon):
    daemon = start_daemon()
    with subprocess.Popen(
        [*STATUS, "--watch", "--json"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as watcher:
        try:
            assert json.loads(watcher.stdout.readline())["pid"] == daemon.process.pid
            daemon.kill()
            daemon.start()
            while json.loads(watcher.stdout.readline())["pid"] != daemon.process.pid:
                pass
        finally:
            watcher.send_signal(signal.SIGINT)
        assert "Traceback" not in watcher.communicate()[1]


def test_status_without_a_daemon_says_so(folder):
    done = subprocess.run([*STATUS, "--socket", folder / "d.sock"], capture_output=True, text=True)
    assert done.returncode == 1
    assert "no daemon answers" in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize("bottleneck", ["storage", "decoding"])
def test_stats_blames_the_slow_stage(start_daemon, tmp_path, bottleneck):
    (tmp_path / "a.h5.slow").touch()
    start_daemon(prelude=HOLD_READS if bottleneck == "storage" else SLOW_DECODING)
    rows = (np.zeros((8, 1024), "i4"), {"chunks": (1, 1024), "compression": "gzip"})
    data = h5prefetch.Dataset(write(tmp_path / "a.h5", x=rows), "x")
    with h5prefetch.Loader(data, sampler=range(8), lookahead=0) as loader:
        list(loader)
        assert loader.stats()["bottleneck"] == bottleneck


def test_stats_blames_a_budget_that_costs_decodes(start_daemon, id_path):
    start_daemon("4MiB", "--disk-cache", 0)
    with shuffled(id_path) as loader:
        for _ in loader:
            pass
        assert loader.stats()["bottleneck"] == "budget"
        assert loader.stats()["decodes_per_chunk"] > 2


def test_no_cores_are_advised_for_data_that_the_disk_cache_keeps(start_daemon, id_path):
    daemon = start_daemon("4MiB", "--disk-cache", "256MiB")
    with shuffled(id_path, 64) as loader:
        list(map(len, loader))
        [client] = daemon.status()["clients"]
        for remedy in (loader.stats()["remedy"], client["remedy"]):
            assert "into the disk cache, which happens once" in remedy
        list(map(len, loader))
        assert not re.search("cores|happens once", loader.stats()["remedy"])


def test_status_names_a_slow_transform_and_its_remedy(daemon, data):
    with h5prefetch.Loader(data, 5, transform=lambda batch: time.sleep(0.03)) as loader:
        list(loader)
        assert loader.stats()["bottleneck"] == "transform"
        table = subprocess.check_output(STATUS, text=True)
    assert re.search(rf"{os.getpid()} .* transform .*\n.*\n *The loop waits for transform", table)


def test_every_key_of_status_and_stats_is_documented(daemon, data):
    page = (Path(__file__).parents[2] / "docs/service.md").read_text()
    rows = re.findall(r"^\| (.*?) \|", page.partition("\n### Keys")[2].partition("\n## ")[0], re.M)
    with h5prefetch.Loader(data) as loader:
        next(iter(loader))
        status = daemon.status()
        keys = {*status, *status["clients"][0], *DeviceStatus.__struct_fields__, *loader.stats()}
    assert set(re.findall(r"`(\w+)`", " ".join(rows))) == keys


def test_stats_blames_a_slow_trainer(daemon, tmp_path):
    with shuffled(gzip_file(tmp_path / "a.h5", 4096, 8), 4) as loader:
        loop = iter(loader)
        while [time.sleep(0.05) for _ in islice(loop, 4)]:
            if loader.stats()["bottleneck"] == "trainer":
                return
    pytest.fail("the trainer was never named")
