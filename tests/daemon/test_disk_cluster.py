"""Nodes that fill one folder together. Here a node is a daemon and a rank, on one machine."""

import contextlib
import os
import shutil
import signal
import stat
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from daemons import Daemon, until, write
from disk_scenes import (
    BUDGET,
    CHUNKS,
    IMAGES,
    await_rest,
    bytes_in,
    cache_files,
    epoch,
    folder_bytes,
    images_file,
    job,
    on_write,
    open_cache_files,
    rank,
)
from web import WebServer

from h5prefetch import Dataset, Index, Loader

# A file named after a node's process holds its writes, or has an errno that fails them.
NODE = """
import pathlib, time
from h5prefetch.planner import tuning
from h5prefetch.storage import cache_lots
tuning.UNIT_BYTES = 100_000
def verdict(_):
    order = pathlib.Path({orders!r}, str(os.getpid()))
    while (text := order.read_text() if order.exists() else "") == "hold":
        time.sleep(0.05)
    return text and getattr(errno, text)
"""
IMPATIENT = "cache_lots.PATIENCE_SECONDS = 0.3"


class Cluster:
    def __init__(self, scratch, stack):
        self.folder, self._scratch, self._stack = scratch / "cache", scratch, stack
        self._nodes = []

    def node(self, more=""):
        prelude = on_write(NODE.format(orders=str(self._scratch))) + more
        daemon = Daemon(BUDGET, "--cache-dir", self.folder, prelude=prelude)
        self._nodes.append(daemon)
        return self._stack.enter_context(contextlib.closing(daemon))

    def order(self, node, text):
        (self._scratch / "next").write_text(text)
        (self._scratch / "next").rename(self._scratch / str(node.process.pid))

    def clear(self):
        """A node that is still leaving would publish into the next test's folder."""
        for node in self._nodes:
            user = f"*-{node.process.pid}.*.user"
            until(lambda user=user: not cache_files(self.folder, user), "a node to leave")
        shutil.rmtree(self.folder, ignore_errors=True)


@pytest.fixture(scope="module")
def _cluster(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield Cluster(tmp_path_factory.mktemp("cluster"), stack)


@pytest.fixture
def cluster(_cluster):
    _cluster.clear()
    return _cluster


@pytest.fixture(scope="module")
def nodes(_cluster):
    """They wait for each other however busy the machine is."""
    with ThreadPoolExecutor() as pool:
        return list(pool.map(_cluster.node, ["cache_lots.PATIENCE_SECONDS = 60"] * 3))


@pytest.fixture(scope="module")
def impatient(_cluster):
    return _cluster.node(IMPATIENT)


@pytest.fixture
def images(tmp_path):
    return images_file(tmp_path / "images.h5")


def total(stats, name="chunks_decoded"):
    return sum(each[name] for each in stats)


PAIRS = np.random.default_rng(0).integers(0, 1000, (200_000, 2))
LAYOUTS = {
    "more bands than nodes": (IMAGES, (250, 10, 10, 1), CHUNKS, 1),
    "a single band": (IMAGES, (1000, 10, 10, 1), CHUNKS // 4, 2),
    "tiny rows": (PAIRS, (10_000, 1), 40, 1),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_chunk_is_decoded_and_kept_once_between_them(cluster, nodes, file, layout):
    values, chunks, count, slices = LAYOUTS[layout]
    write(file, x=(values, {"chunks": chunks, "compression": "lzf"}))
    stats = job(nodes, [file] * 3, values)
    assert total(stats) == count
    assert total(stats, "disk_bytes_written") == values.nbytes
    assert all(each["disk_bytes_from_others"] or each["chunks_decoded"] == count for each in stats)
    await_rest(cluster.folder)
    assert values.nbytes < folder_bytes(cluster.folder) < 1.02 * values.nbytes
    (entry,) = cluster.folder.iterdir()
    assert entry.name.split(".")[2] == str(slices)
    modes = {stat.S_IMODE(path.stat().st_mode) for path in entry.iterdir()}
    assert (stat.S_IMODE(entry.stat().st_mode), modes) == (0o700, {0o600})
    for others in nodes[:2], nodes[2:]:
        assert total(job(others, [file] * len(others), values)) == 0


def test_nodes_that_never_start_are_not_waited_for(cluster, nodes, images):
    assert rank(nodes[0], images, 5, 64)["chunks_decoded"] == CHUNKS


FAULTS = {"killed": signal.SIGKILL, "stopped": signal.SIGSTOP, "slow": signal.SIGCONT}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_lot_of_a_node_that_fails_in_mid_write_is_taken_over(
    cluster, nodes, impatient, images, fault
):
    failing, folder = nodes[0], cluster.folder
    warnings = (impatient.log + failing.log).count("WARNING")
    cluster.order(failing, "hold")

    def is_cleared():
        return not cache_files(folder, "*.[pt]*")

    def is_one_copy():
        return folder_bytes(folder) < 1.02 * IMAGES.nbytes

    with ThreadPoolExecutor() as pool:
        late = pool.submit(rank, failing, images, 0, 2, stay=is_one_copy)
        try:
            until(lambda: cache_files(folder, "*.part"), "it to begin")
            failing.process.send_signal(FAULTS[fault])
            assert rank(impatient, images, 1, 2, stay=is_cleared)["chunks_decoded"] == CHUNKS
        finally:
            cluster.order(failing, "")
            failing.process.send_signal(signal.SIGCONT)
            if fault == "killed":
                failing.kill()
                failing.start()
        late.result()
    assert (impatient.log + failing.log).count("WARNING") == warnings


@pytest.mark.parametrize("code", ["ENOSPC", "EROFS"])
def test_a_node_that_cannot_write_still_reads_what_others_have(cluster, nodes, images, code):
    full = cluster.node()
    cluster.order(full, code)
    with ThreadPoolExecutor() as pool:
        failing = pool.submit(rank, full, images, 0, 2)
        until(lambda: "WARNING" in full.log, "its write to fail")  # Or the other may take all lots.
        rank(nodes[0], images, 1, 2)
        failing.result()
    assert full.log.count("WARNING") == 1
    await_rest(cluster.folder)
    assert rank(full, images, 0, 2)["chunks_decoded"] == 0


def test_a_folder_that_is_read_only_serves_what_it_has(cluster, nodes, images):
    job(nodes[:2], [images] * 2)
    await_rest(cluster.folder)
    cache_files(cluster.folder)[0].unlink()
    reader = cluster.node(
        "from h5prefetch.storage.cache_entry import NamedEntry\n"
        "NamedEntry.create = lambda *_: exec('raise OSError(errno.EROFS, \"read-only\")')"
    )
    assert 0 < rank(reader, images, 0, 2)["disk_share"] < 1
    assert "WARNING" not in reader.log


def test_segments_that_appear_late_or_before_their_bytes(cluster, nodes, images, tmp_path):
    job(nodes[:2], [images] * 2)
    await_rest(cluster.folder)
    segments = {path: path.read_bytes() for path in cache_files(cluster.folder)}
    for number, path in enumerate(segments):
        os.truncate(path, 100) if number % 2 else path.unlink()
    for strip in range(4):
        (path.parent / f"{strip}-{strip + 1}.0.taken").touch()
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(rank, nodes[2], images, 0, 2)
        until(lambda: [each for each in nodes[2].status()["clients"] if each["state"] == "waiting"])
        for path, data in segments.items():
            path.touch(0o600)
            path.write_bytes(data)
        assert waiting.result()["chunks_decoded"] == 0


def empty(path):
    with open(path, "r+b") as file:
        path.unlink()
        file.truncate(0)  # As NFS takes a file from the nodes that have it open.


def overwrite(path):
    with open(path, "r+b") as file:
        file.write(bytes(500_000))


@pytest.mark.parametrize("harm", [os.unlink, empty, overwrite])
def test_a_segment_that_is_removed_or_damaged_under_its_readers(cluster, nodes, images, harm):
    job(nodes, [images] * 3)
    data = [Dataset(images, ("x", Index()), socket=node.socket) for node in nodes[:2]]
    options = {"shuffle": True, "seed": 0}
    with (
        Loader(data[0], 8, shard=(0, 2), **options) as a,
        Loader(data[1], 8, shard=(1, 2), **options) as b,
    ):
        for step, batches in enumerate(pair for _ in range(2) for pair in zip(a, b, strict=True)):
            if step == 1:
                harm(cache_files(cluster.folder)[0])
            for values, numbers in batches:
                np.testing.assert_array_equal(values, IMAGES[numbers])
        decoded = total([a.stats(), b.stats()])
    assert decoded == 0 if harm is os.unlink else decoded > 0


def test_a_rewritten_source_replaces_its_entry(cluster, nodes, images):
    job(nodes[:2], [images] * 2)
    await_rest(cluster.folder)
    before = images.stat()
    images_file(images, IMAGES[::-1])
    os.utime(images, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert total(job(nodes[:2], [images] * 2, IMAGES[::-1])) == CHUNKS
    assert len(list(cluster.folder.iterdir())) == 1


def test_copies_and_other_jobs_keep_to_their_own_entries(cluster, nodes, images, tmp_path):
    copy = shutil.copy2(images, tmp_path / "copy.h5")
    other = images_file(tmp_path / "other.h5", IMAGES[::-1])
    with ThreadPoolExecutor() as pool:
        second = pool.submit(job, nodes[1:], [other] * 2, IMAGES[::-1])
        assert total(job(nodes[:2], [images, copy])) == 2 * CHUNKS
        assert total(second.result()) == CHUNKS


def test_another_release_is_neither_read_nor_disturbed(cluster, nodes, images):
    later = cluster.node("import h5prefetch.daemon.disk_keys as keys; keys._FORMAT = b'later'")
    (old := cluster.folder / f"{'0' * 32}.h5prefetch").write_bytes(bytes(5000))
    assert total(job([nodes[0], later], [images] * 2)) == 2 * CHUNKS
    await_rest(cluster.folder)
    assert total(job([nodes[0], later], [images] * 2)) == 0
    assert old.exists()


@pytest.mark.parametrize("hours", [-5, 5])
def test_what_a_dead_node_with_a_wrong_clock_has_left_is_cleared(cluster, impatient, images, hours):
    rank(impatient, images, 0, 2)
    await_rest(cluster.folder)
    (entry,) = cluster.folder.iterdir()
    cache_files(cluster.folder)[0].unlink()
    dead, then = f"{'0' * 16}-1", time.time() + 3600 * hours
    for name in (f"{dead}.99.user", f"{dead}.ab.part", *(f"{n}-{n + 1}.0.taken" for n in range(4))):
        (entry / name).touch()
    for path in (*entry.iterdir(), entry):
        os.utime(path, (then, then))

    def is_cleared():
        return not cache_files(cluster.folder, "*.[pt]*")

    assert rank(impatient, images, 0, 2, stay=is_cleared)["chunks_decoded"] == CHUNKS // 4
    until(lambda: cache_files(cluster.folder, "*") == cache_files(cluster.folder))


def test_ranks_warm_a_folder_together(cluster, start_daemon, images):
    command = [sys.executable, "-m", "h5prefetch", "warm", images, "x"]
    variables = os.environ | {"H5PREFETCH_CACHE_DIR": str(cluster.folder), "WORLD_SIZE": "2"}
    ranks = [
        # Each has a port of its own, and so a daemon of its own, as on another node.
        subprocess.Popen(
            command,
            env=variables | {"RANK": str(n), "MASTER_ADDR": str(images), "MASTER_PORT": str(n)},
            stdout=subprocess.PIPE,
            text=True,
        )
        for n in range(2)
    ]
    assert all("holds all" in each.communicate()[0] for each in ranks)
    assert folder_bytes(cluster.folder) < 1.02 * IMAGES.nbytes
    assert (
        rank(start_daemon(BUDGET, "--cache-dir", cluster.folder), images, 0, 1)["chunks_decoded"]
        == 0
    )


def test_a_node_with_a_local_disk_copies_the_segments_that_it_reads(cluster, nodes, images):
    rank(nodes[0], images, 0, 1)
    await_rest(cluster.folder)
    far = cluster.node(
        "from h5prefetch.daemon import disk_choice\n"
        "disk_choice.is_local, disk_choice._why_unsafe = lambda _: False, lambda _: ''"
    )
    with Loader(Dataset(images, ("x", Index()), socket=far.socket), 10, shuffle=True) as loader:
        epoch(loader)
        until(lambda: bytes_in(open_cache_files(far)) > IMAGES.nbytes, "copies")
        for path in cache_files(cluster.folder):
            overwrite(path)
        epoch(loader)
        assert loader.stats()["chunks_decoded"] == 0
    until(lambda: not open_cache_files(far), "the copies to go")


LARGE = np.tile(IMAGES, (1, 2, 2, 1))
REMOTE = {
    "chunked": (LARGE, {"chunks": (250, 20, 20, 1), "fletcher32": True}),
    "contiguous": (LARGE, {}),
    "contiguous tiny rows": (np.tile(PAIRS, (1, 4)), {}),
}


@pytest.mark.parametrize("layout", REMOTE)
def test_a_remote_file_is_fetched_once_between_them(cluster, nodes, web, layout):
    (server, url, path), (values, _) = web, REMOTE[layout]
    write(path, x=REMOTE[layout])
    job(nodes, [url] * 3, values)
    assert sum(server.fetches) < 1.2 * path.stat().st_size
    await_rest(cluster.folder)
    assert folder_bytes(cluster.folder) < 1.2 * values.nbytes


@pytest.fixture
def web(tmp_path):
    (tmp_path / "bucket").mkdir()
    with contextlib.closing(WebServer(tmp_path)) as server:
        yield server, f"{server.url}/bucket/a.h5", tmp_path / "bucket" / "a.h5"
