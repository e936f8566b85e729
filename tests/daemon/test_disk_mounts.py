"""Nodes that each have a mount of their own, of a real distributed file system."""

import contextlib
import os
import shutil
import tempfile

import mounts
import pytest
from daemons import until
from disk_scenes import BUDGET, CHUNKS, IMAGES, folder_bytes, images_file, job

pytestmark = pytest.mark.skipif(bool(mounts.why_not()), reason=mounts.why_not())


@pytest.fixture(scope="module")
def points():
    with (
        tempfile.TemporaryDirectory(prefix="h5p-") as folder,
        contextlib.closing(mounts.Mounts(folder)) as system,
    ):
        try:
            found = [system.add(), system.add()]
        except PermissionError as error:
            pytest.skip(str(error))
        yield found


def put(points, source, name):
    """As `cp -p`. These mounts show the modification time for the change time too."""
    shutil.copy2(source, points[0] / name)
    paths, data = [point / name for point in points], source.read_bytes()
    until(lambda: paths[1].exists() and paths[1].read_bytes() == data, "the other node to see it")
    until(lambda: len({path.stat().st_mtime_ns for path in paths}) == 1, "both to agree")
    return paths


def test_nodes_with_and_without_a_local_disk_share_the_work(start_daemon, points, tmp_path):
    """The data is on the mounts too, so each node has another path and device for it."""
    paths = put(points, source := images_file(tmp_path / "images.h5"), "images.h5")
    nodes = [
        start_daemon(BUDGET, "--cache-dir", point / "cache", env={"TMPDIR": scratch})
        for point, scratch in zip(points, (str(tmp_path), "/dev/shm"), strict=True)
    ]

    def decodes(right):
        stats = job(nodes, paths, right)
        until(lambda: not list((points[1] / "cache").glob("*/*.user")), "both to leave")
        return sum(each["chunks_decoded"] for each in stats) / CHUNKS

    assert 1 <= decodes(IMAGES) < 2
    assert IMAGES.nbytes < folder_bytes(points[1] / "cache") < 1.3 * IMAGES.nbytes
    assert decodes(IMAGES) == 0

    before = source.stat()
    os.utime(images_file(source, IMAGES[::-1]), ns=(before.st_atime_ns, before.st_mtime_ns))
    put(points, source, "images.h5")
    assert decodes(IMAGES[::-1]) >= 1
    assert not any("WARNING" in node.log for node in nodes)
