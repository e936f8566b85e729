"""The disk cache, through real daemons. `test_disk_faults.py` has what may go wrong with it."""

import json
import os
import stat
import subprocess
import sys

import numpy as np
import pytest
from daemons import id_file, until, write
from disk_scenes import (
    BUDGET,
    IMAGES,
    await_rest,
    cache_files,
    decodes,
    epoch,
    images_file,
    open_cache_files,
)

from h5prefetch import Dataset, Field, Index, Loader

RNG = np.random.default_rng(0)
PAIRS = RNG.integers(0, 1000, (400_000, 2))
CUBE = RNG.integers(0, 99, (12, 50, 30, 70), np.int32)
RECORDS = np.zeros((3000, 70), np.dtype([("a", "u1"), ("b", "f8")], align=True))
RECORDS["b"] = RNG.integers(0, 9, RECORDS.shape)

# The values, their chunks, the field, and the samples that it makes of the values.
LAYOUTS = {
    "tiles": (IMAGES, (250, 7, 7, 1), {}, IMAGES),
    "whole rows": (IMAGES, (20, 40, 40, 3), {}, IMAGES),
    "tiny rows": (PAIRS, (9000, 1), {}, PAIRS),
    "tiny rows of long bands": (CUBE.reshape(-1, 50), (9000, 2), {}, CUBE.reshape(-1, 50)),
    "the last axis": (CUBE, (3, 16, 8, 32), {"axis": 3}, np.moveaxis(CUBE, 3, 0)),
    "two axes": (CUBE, (5, 16, 8, 9), {"axis": (0, 1)}, CUBE.reshape(-1, 30, 70)),
    "lists and a cast": (
        IMAGES,
        (250, 7, 7, 2),
        {"select": np.s_[[30, 2, 3, 2, *range(9, 22)], ::3, [2, 0]], "dtype": "f8"},
        IMAGES[:, [30, 2, 3, 2, *range(9, 22)], ::3][..., [2, 0]].astype("f8"),
    ),
    "two channels and a list": (
        IMAGES,
        (250, 7, 9, 1),
        {"select": np.s_[[30, 2, 3, 2, *range(1, 39)], :, ::2]},
        IMAGES[:, [30, 2, 3, 2, *range(1, 39)], :, ::2],
    ),
    "channels in reverse": (
        IMAGES,
        (250, 7, 9, 1),
        {"select": np.s_[..., ::-1]},
        IMAGES[..., ::-1],
    ),
    "records": (RECORDS, (1100, 3), {}, RECORDS),
}


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return images_file(tmp_path_factory.mktemp("disk") / "images.h5")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_chunk_is_decoded_once_however_small_the_memory(disk_daemon, file, layout):
    values, chunks, options, samples = LAYOUTS[layout]
    write(file, x=(values, {"chunks": chunks, "compression": "lzf"}))
    data = Dataset(file, (Field("x", **options), Index()), socket=disk_daemon.socket)
    with Loader(data, max(2, len(data) // 100), shuffle=True, seed=0) as loader:
        for _ in range(3):
            epoch(loader, samples)
        stats = loader.stats()
    assert stats["decodes_per_chunk"] * 3 <= 1.01
    assert stats["disk_bytes_read"] >= 2 * samples.nbytes
    assert (stats["disk_share"], stats["disk_advice"]) == (1, "")


def test_boxes_and_parts_of_unlike_sizes_come_from_the_disk(disk_daemon, file):
    parts = {f"x{n}": RNG.integers(0, 99, (90 + n, 64, 64), np.int32) for n in range(3)}
    write(file, **{name: (part, {"chunks": (16, 16, 16)}) for name, part in parts.items()})

    def corner(sample):
        return sample % 80, sample * 7 % 50, sample * 11 % 50

    def boxes(samples, _):
        start = np.stack(corner(samples), axis=1)
        return samples % 3, start, start + 10

    field = Field("x*", axis=(0, 1, 2), boxes=boxes)
    data = Dataset(file, (field, Index()), length=600, socket=disk_daemon.socket)
    right = [parts[f"x{n % 3}"][tuple(slice(a, a + 10) for a in corner(n))] for n in range(600)]
    with Loader(data, 8, shuffle=True, seed=0) as loader:
        for _ in range(2):
            epoch(loader, np.array(right))
        stats = loader.stats()
    assert stats["chunks_decoded"] <= 3 * 6 * 16
    assert stats["disk_bytes_read"]


@pytest.mark.parametrize(("edge", "mode"), [("repeat", "edge"), ("zero", "constant")])
def test_windows_of_rows_come_from_the_blocks_that_they_touch(disk_daemon, file, edge, mode):
    values = RNG.integers(0, 99, (20_000, 40), np.int32)
    write(file, x=(values, {"chunks": (1500, 8), "compression": "lzf"}))
    padded = np.pad(values, [(30, 2), (0, 0)], mode)
    right = np.lib.stride_tricks.sliding_window_view(padded, 33, 0).swapaxes(1, 2)
    field = Field("x", window=range(-30, 3), edge=edge)
    data = Dataset(file, (field, Index()), socket=disk_daemon.socket)
    samples = [0, 1, 29, 1499, 1500, 19_998, 19_999, *RNG.integers(0, 20_000, 600).tolist()]
    with Loader(data, 4, sampler=samples) as loader:
        for _ in range(2):
            for found, numbers in loader:
                np.testing.assert_array_equal(found, right[numbers])
        assert loader.stats()["disk_bytes_read"]


def test_jobs_and_reads_by_index_share_one_copy(start_daemon, images):
    daemon = start_daemon(2 * BUDGET, "--disk-cache", "64MiB")
    data = Dataset(images, ("x", Index()))
    with Loader(data, 8, shuffle=True, seed=1) as a, Loader(data, 8, shuffle=True, seed=2) as b:
        for batches in zip(a, b, strict=True):
            for values, numbers in batches:
                np.testing.assert_array_equal(values, IMAGES[numbers])
    for number in range(0, len(IMAGES), 97):
        np.testing.assert_array_equal(data[number][0], IMAGES[number])
    assert decodes(daemon) == 1
    assert IMAGES.nbytes <= daemon.status()["disk_bytes_used"] < 1.1 * IMAGES.nbytes
    assert len(open_cache_files(daemon)) == 1


def test_half_the_room_saves_half_the_decodes(start_daemon, images):
    counts = []
    for disk in (0, IMAGES.nbytes // 2 + (64 << 10)):
        daemon = start_daemon(BUDGET, "--disk-cache", disk)
        with Loader(Dataset(images, ("x", Index())), 8, shuffle=True) as loader:
            epoch(loader)
            advice = loader.stats()["disk_advice"]
        assert ("no room for all" if disk else "it is off: it is set to 0") in advice
        assert daemon.status()["disk_bytes_used"] <= daemon.status()["disk_bytes_limit"] == disk
        counts.append(decodes(daemon))
    assert 1 < counts[1] < 0.75 * counts[0]


def test_nothing_is_written_where_it_cannot_help(start_daemon, tmp_path):
    daemon = start_daemon(BUDGET, "--cache-dir", tmp_path / "cache")
    raw = write(tmp_path / "raw.h5", x=IMAGES)
    small = id_file(tmp_path / "small.h5", 1000, compression="gzip")
    for path in (raw, small):
        with Loader(Dataset(path, "x"), 8, shuffle=True, seed=0) as loader:
            assert [len(list(loader)) for _ in range(2)] == [len(loader)] * 2
            assert not loader.stats()["disk_advice"]
    assert not cache_files(tmp_path / "cache")
    rows = write(tmp_path / "rows.h5", x=(IMAGES, {"chunks": (1, 40, 40, 3), "compression": 1}))
    with Loader(Dataset(rows, ("x", Index())), 8, lookahead=4) as loader:
        for _ in zip(range(100), loader, strict=False):
            pass  # A single pass in order would never read it back.
    assert daemon.status()["disk_bytes_used"] < 16 << 10


def test_a_named_folder_outlives_the_daemon_and_is_private(start_daemon, images, tmp_path):
    folder = tmp_path / "cache"
    for expected in (1, 0):
        daemon = start_daemon(BUDGET, env={"H5PREFETCH_CACHE_DIR": str(folder)})
        with Loader(Dataset(images, ("x", Index())), 8, shuffle=True, seed=0) as loader:
            epoch(loader)
        assert decodes(daemon) == expected, daemon.log
        await_rest(folder)
        daemon.kill()
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert {stat.S_IMODE(path.stat().st_mode) for path in cache_files(folder)} == {0o600}


def test_the_least_recently_used_data_makes_room(start_daemon, images, tmp_path):
    other = images_file(tmp_path / "other.h5")
    for options in ((), ("--cache-dir", tmp_path / "cache")):
        daemon = start_daemon(BUDGET, "--disk-cache", int(1.3 * IMAGES.nbytes), *options)
        for path in (images, other):
            with Loader(Dataset(path, ("x", Index())), 8, shuffle=True, seed=0) as loader:
                epoch(loader)
            until(lambda daemon=daemon: not daemon.status()["window_bytes"])
            await_rest(tmp_path / "cache")
        assert decodes(daemon) == 2
        assert daemon.status()["disk_bytes_used"] < 1.1 * IMAGES.nbytes
    assert len(os.listdir(tmp_path / "cache")) == 1


@pytest.mark.parametrize(
    ("variables", "reason"),
    [({"KUBERNETES_SERVICE_HOST": "x"}, "Kubernetes"), ({"TMPDIR": "/dev/shm"}, "tmpfs")],
)
def test_it_stays_off_by_itself_where_it_could_do_harm(start_daemon, variables, reason):
    status = start_daemon(env=variables).status()
    assert status["disk_bytes_limit"] == 0
    assert reason in status["disk_off"]
    assert "H5PREFETCH_CACHE_DIR" in status["disk_off"]


def command(*arguments, **variables):
    line = [sys.executable, "-m", "h5prefetch", *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, env=os.environ | variables)


def test_a_folder_is_warmed_listed_and_cleared(start_daemon, images, tmp_path):
    folder = tmp_path / "cache"
    assert "--cache-dir" in command("warm", images, "x").stderr
    warmed = command("warm", images, "x", H5PREFETCH_CACHE_DIR=str(folder))
    assert warmed.returncode == 0, warmed.stderr
    (folder / "notes.txt").write_text("mine")
    assert f"{images}:/x" in command("cache", "--cache-dir", folder).stdout

    daemon = start_daemon(BUDGET, "--cache-dir", folder)
    with Loader(Dataset(images, ("x", Index())), 8, shuffle=True, seed=0) as loader:
        epoch(loader)
        assert "in use" in command("cache", "clear", "--cache-dir", folder).stdout
    status = json.loads(command("status", "--json", "--socket", daemon.socket).stdout)
    assert status["chunks_decoded"] == 0
    assert status["disk_bytes_read"] >= IMAGES.nbytes
    daemon.kill()
    command("cache", "clear", "--cache-dir", folder)
    assert os.listdir(folder) == ["notes.txt"]
