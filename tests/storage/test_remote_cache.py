"""How much is fetched, and how many requests wait for each other."""

import threading

import h5py
import numpy as np
import pytest
from daemons import id_file, until, write
from processes import FIELDS, ids, is_epoch

import h5prefetch
from h5prefetch import Dataset, Index, Loader

NOISE = np.random.default_rng(0).integers(0, 256, (1200, 10_000), np.uint8)
STORAGE = {
    "contiguous": {},
    "rows": {"chunks": (1, 10_000), "compression": "gzip", "compression_opts": 0},
    "tiles": {"chunks": (300, 100), "fletcher32": True},
}


@pytest.fixture
def url(server, bucket):
    write(bucket / "a.h5", **{name: (NOISE, options) for name, options in STORAGE.items()})
    return f"{server.url}/bucket/a.h5"


def shuffle(url, name, epochs=1, **options):
    with Loader(Dataset(url, (name, Index()), **options), 40, shuffle=True) as loader:
        for _ in range(epochs):
            right = [np.array_equal(values, NOISE[numbers]) for values, numbers in loader]
            assert right == [True] * 30


@pytest.mark.parametrize("name", STORAGE)
def test_each_byte_is_fetched_once_in_few_requests(disk_daemon, server, url, name):
    shuffle(url, name, epochs=2, socket=disk_daemon.socket)
    assert sum(server.fetches) < 1.15 * NOISE.nbytes, "and nothing of the other datasets"
    assert len(server.fetches) < 150


def test_a_few_samples_fetch_little(disk_daemon, server, url):
    data = Dataset(url, "rows", socket=disk_daemon.socket)
    assert np.array_equal(data[[5, 900]], NOISE[[5, 900]])
    assert np.array_equal(h5prefetch.read(url, "contiguous", 700), NOISE[700])
    assert sum(server.fetches) < 3 << 20


def test_once_half_is_fetched_the_rest_follows(disk_daemon, server, url):
    data = Dataset(url, "contiguous", socket=disk_daemon.socket)
    for start in range(0, 800, 40):
        assert np.array_equal(data[start : start + 40], NOISE[start : start + 40])
    until(lambda: sum(server.fetches) >= NOISE.nbytes)
    assert np.array_equal(data[1160:], NOISE[1160:])
    assert sum(server.fetches) < 1.15 * NOISE.nbytes


def test_two_loaders_share_their_fetches(disk_daemon, server, url):
    data = Dataset(url, ("contiguous", Index()), socket=disk_daemon.socket)
    ranks = [Loader(data, 20, shuffle=True, seed=n) for n in range(2)]
    for batches in zip(*ranks, strict=True):
        assert all(np.array_equal(values, NOISE[numbers]) for values, numbers in batches)
    assert sum(server.fetches) < 1.15 * NOISE.nbytes


def test_a_second_run_fetches_nothing_and_damage_is_fetched_anew(
    start_daemon, server, url, bucket, tmp_path
):
    small = [id_file(bucket / f"{n}.h5", 2, first=2 * n, chunks=(1, 8)).name for n in range(40)]
    cache = tmp_path / "cache"

    def run():
        server.log.clear()
        daemon = start_daemon("64MiB", "--cache-dir", cache)
        shuffle(url, "rows")
        data = Dataset([f"{server.url}/bucket/{name}" for name in small], FIELDS)
        assert is_epoch(ids(Loader(data, 8, shuffle=True)), 80)
        until(lambda: not list(cache.glob("*/*.part")))
        daemon.kill()
        return server.fetches

    assert run()
    assert not run()
    assert server.log, "it checks that the objects are unchanged"
    for path in cache.glob("*/*.segment"):
        with open(path, "r+b") as file:
            for offset in range(40, path.stat().st_size - 4096, 1_000_003):
                file.seek(offset)
                file.write(b"damage")
    assert run()


def test_memory_stays_bounded_once_the_disk_cache_is_full(start_daemon, server, bucket):
    with h5py.File(bucket / "a.h5", "w") as file:
        file.create_dataset("x", (300, 1 << 19), "u1")[-1] = 1
    daemon = start_daemon("24MiB", "--disk-cache", "3MiB")

    def peak():
        with open(f"/proc/{daemon.process.pid}/status") as status:
            return next(int(line.split()[1]) << 10 for line in status if "VmHWM" in line)

    data = Dataset(f"{server.url}/bucket/a.h5", "x")
    before = peak()
    assert sum(batch[:, 0].sum() for batch in Loader(data, 4, shuffle=True)) == 1
    assert peak() - before < 100 << 20
    status = daemon.status()
    assert status["disk_bytes_used"] <= status["disk_bytes_limit"]


def meeting(count, chosen):
    """Holds the chosen replies until so many wait at once. The event says whether they did."""
    met, waiting = threading.Event(), []

    def meddle(reply):
        if chosen(reply) and not met.is_set():
            waiting.append(reply)
            if len(waiting) >= count:
                met.set()
            if not met.wait(5):
                waiting.clear()

    return meddle, met


@pytest.mark.parametrize("method", ["HEAD", "GET"])
@pytest.mark.parametrize("virtual", [False, True])
def test_many_files_are_opened_at_once(daemon, server, bucket, method, virtual):
    layout = h5py.VirtualLayout((60,), "i8")
    for n in range(60):
        id_file(bucket / f"part{n}.h5", 1, first=n)
        layout[n] = h5py.VirtualSource(f"part{n}.h5", "y", (1,))
    with h5py.File(bucket / "all.h5", "w") as file:
        file.create_virtual_dataset("y", layout)
    server.meddle, met = meeting(25, lambda reply: reply.method == method and "part" in reply.path)
    names = ["all"] if virtual else [f"part{n}" for n in range(60)]
    data = Dataset([f"{server.url}/bucket/{name}.h5" for name in names], "y")
    assert met.is_set()
    assert data[:].tolist() == [*range(60)]


def test_the_nodes_of_a_chunk_index_are_fetched_at_once(server, bucket):
    write(bucket / "a.h5", x=(NOISE, STORAGE["rows"]))
    size = (bucket / "a.h5").stat().st_size

    def is_inner(reply):
        start = int(reply.headers.get("Content-Range", " 0-").split(" ")[1].split("-")[0])
        return 0 < start < size - (128 << 10)

    server.meddle, met = meeting(15, is_inner)
    assert np.array_equal(h5prefetch.read(f"{server.url}/bucket/a.h5", "x", 7), NOISE[7])
    assert met.is_set()
