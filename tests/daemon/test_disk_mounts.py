"""Nodes that each have a mount of their own, of a real distributed file system."""

import contextlib
import os
import shutil
import tempfile

import mounts
import pytest
from daemons import until
from disk_scenes import BUDGET, CHUNKS, IMAGES, await_rest, folder_bytes, images_file, job, rank

pytestmark = pytest.mark.skipif(bool(mounts.why_not()), reason=mounts.why_not())

PATIENT = "from h5prefetch.storage import cache_lots; cache_lots.PATIENCE_SECONDS = 60"


@pytest.fixture(scope="module")
def system():
    with (
        tempfile.TemporaryDirectory(prefix="h5p-") as folder,
        contextlib.closing(mounts.Mounts(folder)) as system,
    ):
        try:
            system.points = [system.add(), system.add()]
        except PermissionError as error:
            pytest.skip(str(error))
        yield system


def test_nodes_with_and_without_a_local_disk_share_the_work(start_daemon, system, tmp_path):
    """The data is on the mounts too, so each node has another path and device for it."""
    points = system.points
    source, paths = images_file(tmp_path / "images.h5"), [point / "images.h5" for point in points]
    shutil.copy2(source, paths[0])
    until(lambda: _times(paths[1]) == _times(paths[0]), "the other node to see it")
    nodes = [
        start_daemon(
            BUDGET, "--cache-dir", point / "cache", env={"TMPDIR": scratch}, prelude=PATIENT
        )
        for point, scratch in zip(points, (str(tmp_path), "/dev/shm"), strict=True)
    ]

    def decodes(right):
        stats = job(nodes, paths, right)
        await_rest(points[1] / "cache")
        return sum(each["chunks_decoded"] for each in stats) / CHUNKS

    assert 1 <= decodes(IMAGES) < 2
    assert IMAGES.nbytes < folder_bytes(points[1] / "cache") < 1.3 * IMAGES.nbytes
    assert decodes(IMAGES) == 0

    assert not any("WARNING" in node.log for node in nodes)

    # These mounts have whole seconds, and show the modification time for the change time too.
    for node in nodes:
        node.kill()
    before, twin = source.stat(), IMAGES.copy()
    twin[500] = IMAGES[0]
    os.utime(images_file(source, twin), ns=(before.st_atime_ns, before.st_mtime_ns))
    shutil.copy2(source, paths[0])
    nodes[0].start()
    assert rank(nodes[0], paths[0], 0, 1, twin)["chunks_decoded"] == CHUNKS


def test_writes_that_fail_on_the_way_give_no_wrong_row(start_daemon, system, tmp_path):
    """With many writers at once, a mount loses large writes, and says so late or never."""
    folder, images = system.add(writers=128) / "lossy", images_file(tmp_path / "images.h5")
    daemon = start_daemon(BUDGET, "--cache-dir", folder, env={"TMPDIR": "/dev/shm"})
    for _ in range(2):
        rank(daemon, images, 0, 1)
    assert daemon.log.count("WARNING") <= 1


def _times(path):
    with contextlib.suppress(FileNotFoundError):
        return path.stat().st_size, path.stat().st_mtime_ns
