"""A kill, a full disk or a power cut at each write in turn loses nothing older."""

import contextlib
import errno
import itertools
import os
import re
import shutil
import signal

import h5py
import numpy as np
import pytest
from standin import spawn

import h5prefetch
from h5prefetch import Dataset, Writer, read
from h5prefetch.cli.main import main
from h5prefetch.errors import DamagedError, WriteError

FORMATS = {
    "default": {},
    "latest": {"libver": "latest"},
    "persist": {"fs_strategy": "fsm", "fs_persist": True},
    "paged": {"fs_strategy": "page", "fs_persist": True, "libver": "latest"},
    "user block": {"userblock_size": 1024},
    "ordered": {"track_order": True},
}
ROWS = np.arange(1, 161).reshape(80, 2)
WORDS = np.array([b"word %d" % row for row in range(80)], object)
OLD = np.full((80, 2), -1)
JOBS = {
    "contiguous": ({"length": 80}, {"new": ROWS}),
    "growing": ({"chunks": (1, 2), "compression": "gzip"}, {"new": ROWS}),  # Its index splits.
    "text": ({}, {"new": WORDS}),
    "overwrite": ({"length": 80, "overwrite": True}, {"a": ROWS, "b": ROWS}),
}
# A group's index splits, or changes its form, at the 9th member and at the 13th.
CASES = [(form, job, 8) for form in FORMATS for job in JOBS if job != "contiguous"]
CASES += [(form, "contiguous", members) for form in FORMATS for members in (8, 12)]
CASES += [("default", "contiguous", 132), ("latest", "contiguous", 45)]
SOME_CASES = list(zip(FORMATS, itertools.cycle(JOBS), itertools.cycle([12, 8])))


class Scene:
    """A file of so many members, and a job that adds to it with a flush half way."""

    def __init__(self, folder, form="default", job="contiguous", members=12):
        self.file, (self.options, self.batch) = folder / "out.h5", JOBS[job]
        self.names = [f"d{number:03}" for number in range(members - 3)]
        self.flushed = 0
        with h5py.File(self.file, "w", **FORMATS[form]) as root:
            for number, name in enumerate(self.names):
                root[name] = [number]
            root["words"], root["a"], root["b"] = WORDS[:3], OLD, OLD
            root.attrs["note"] = root["words"].attrs["note"] = "kept"

    def run(self):
        self.flushed = 0
        with Writer(self.file, "/", **self.options) as writer:
            for stop in (40, 80):
                writer.append({key: rows[stop - 40 : stop] for key, rows in self.batch.items()})
                writer.flush(sync=True)
                self.flushed = stop

    def check(self, file, flushed):
        """As a user would find it, who first tries h5py on it and then follows our advice."""
        try:
            with h5py.File(file, "r+") as root:
                root["between"] = ROWS
        except OSError:
            with pytest.raises(DamagedError, match=r"middle of a commit.*Writer\("):
                read(file, "words")
            Writer(file, "/").close()
        with h5py.File(file, "r+") as root:
            root["after"] = ROWS  # It would land on older data if the free space were wrong.
            assert [root[name][0] for name in self.names] == list(range(len(self.names)))
            assert set(self.names) < set(root)
            assert root["words"][:].tolist() == WORDS[:3].tolist()
            assert root.attrs["note"] == root["words"].attrs["note"] == "kept"
            replaced = {key for key in "ab" if not np.array_equal(root[key], OLD)}
            assert replaced in (set(), self.batch.keys())
            for key, rows in self.batch.items():
                if flushed or key in replaced or key == "new" in root:
                    found = root[key][:]
                    assert found[:flushed].tolist() == rows[:flushed].tolist()
                    unwritten = (found == 0) & ("length" in self.options)
                    assert ((found == rows[: len(found)]) | unwritten).all()


@contextlib.contextmanager
def before_each(action, *calls):
    """Call `action` with the name of each such system call, just before it."""

    def spy(name, call):
        return lambda *arguments: (action(name), call(*arguments))[1]

    with pytest.MonkeyPatch.context() as patch:
        for name in calls:
            patch.setattr(os, name, spy(name, getattr(os, name)))
        yield


@pytest.fixture(autouse=True)
def _quick_disk(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda fd: None)


def images(scene, *calls):
    """The file before each of these calls and at the end, and the rows flushed by then."""
    found = []

    def look(_=None):
        found.append((scene.file.read_bytes(), scene.flushed))

    look()
    with before_each(look, *calls):
        scene.run()
    look()
    return found


@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_kill_at_any_write_loses_nothing(tmp_path, case):
    scene, left = Scene(tmp_path, *case), tmp_path / "left.h5"
    size = scene.file.stat().st_size
    # Of the kills that differ only past the old end, before any commit, one stands for all.
    kills = {
        (image[:size], flushed): image for image, flushed in images(scene, "pwrite", "ftruncate")
    }
    for (_, flushed), image in kills.items():
        left.write_bytes(image)
        scene.check(left, flushed)


@pytest.mark.parametrize("case", SOME_CASES, ids=str)
def test_a_power_cut_loses_nothing(tmp_path, case):
    """The disk has the file as of a sync, and any of the sectors that were written since."""
    scene, left, random = Scene(tmp_path, *case), tmp_path / "left.h5", np.random.default_rng(0)
    os.truncate(scene.file, scene.file.stat().st_size + 3000)  # As an earlier kill leaves it.
    for (before, flushed), (after, _) in itertools.pairwise(images(scene, "fsync")):
        longest = max(len(before), len(after))
        old, new = (np.frombuffer(each.ljust(longest, b"\0"), "u1") for each in (before, after))
        arrived = random.random(longest).repeat(512)[:longest] < 0.5
        cuts = itertools.product([arrived, ~arrived], [len(before), len(after)])
        for image in {np.where(chosen, new, old)[:size].tobytes() for chosen, size in cuts}:
            left.write_bytes(image)
            scene.check(left, flushed)


@pytest.mark.parametrize("case", SOME_CASES, ids=str)
def test_a_full_disk_at_any_write_loses_nothing(tmp_path, case):
    scene = Scene(tmp_path, *case)
    start, writes = scene.file.read_bytes(), []
    with before_each(writes.append, "pwrite"):
        scene.run()
    # The many writes of chunks are alike, so a few stand for them.
    for first in range(0, len(writes), 5 if len(writes) > 80 else 1):
        scene.file.write_bytes(start)
        with full_disk(range(first, len(writes) * 2)), pytest.raises(WriteError) as caught:
            scene.run()
        assert caught.value.errno == errno.ENOSPC
        assert is_locked(scene.file) <= ("finishes the commit" in str(caught.value))
        scene.check(scene.file, scene.flushed)


def test_a_disk_that_is_full_for_a_moment_leaves_no_commit_unfinished(tmp_path):
    scene = Scene(tmp_path)
    start = scene.file.read_bytes()
    for write in range(12):
        scene.file.write_bytes(start)
        with full_disk([write]), contextlib.suppress(WriteError):
            scene.run()
        assert not is_locked(scene.file)
        scene.check(scene.file, scene.flushed)


def full_disk(failing):
    count = itertools.count()

    def fail(_):
        if next(count) in failing:
            raise OSError(errno.ENOSPC, "No space left on device")

    return before_each(fail, "pwrite")


def is_locked(file):
    with contextlib.suppress(OSError), h5py.File(file):
        return False
    return True


@pytest.fixture
def cut_short(tmp_path):
    """A scene whose file has half of a commit."""
    scene, found = Scene(tmp_path), []
    for image, _ in images(scene, "pwrite"):
        scene.file.write_bytes(image)
        found += [image] * is_locked(scene.file)
    scene.file.write_bytes(found[len(found) // 2])
    return scene


@pytest.mark.parametrize("way", [os.rename, os.link, os.symlink, shutil.copy])
def test_the_journal_goes_where_the_file_goes(cut_short, tmp_path, way):
    assert os.listdir(tmp_path) == ["out.h5"]
    way(cut_short.file, other := tmp_path / "other.h5")
    assert is_locked(other)
    cut_short.check(other, 0)


def test_a_kill_while_finishing_a_commit_loses_nothing(cut_short, tmp_path):
    cut_short.run = lambda: Writer(cut_short.file, "/").close()
    for image, _ in images(cut_short, "pwrite", "ftruncate"):
        (left := tmp_path / "left.h5").write_bytes(image)
        cut_short.check(left, 0)


@pytest.mark.parametrize("harm", [lambda b: b[:-1], lambda b: b[:-99] + b"?" + b[-98:]])
def test_a_damaged_journal_is_not_applied(cut_short, harm):
    cut_short.file.write_bytes(image := harm(cut_short.file.read_bytes()))
    with pytest.raises(DamagedError):
        Writer(cut_short.file, "/")
    assert cut_short.file.read_bytes() == image


@pytest.mark.usefixtures("daemon")
def test_after_a_real_kill_readers_give_a_remedy_that_works(tmp_path):
    assert spawn(die_in_a_commit, tmp_path).wait() == -signal.SIGKILL
    file = tmp_path / "out.h5"
    with pytest.raises(DamagedError, match="middle of a commit") as caught:
        Dataset(file, "a")[0]
    with pytest.raises(SystemExit, match="middle of a commit"):
        main(["inspect", str(file)])
    exec(
        re.search(r"h5prefetch\.Writer.*close\(\)", str(caught.value))[0],
        {"h5prefetch": h5prefetch},
    )
    assert Dataset(file, "a")[0].tolist() == [-1, -1]


def die_in_a_commit(folder):
    scene, count = Scene(folder), itertools.count()

    def die(_):
        if scene.file.read_bytes()[8] & 0x80 and next(count) == 2:
            os.kill(os.getpid(), signal.SIGKILL)

    with before_each(die, "pwrite"):
        scene.run()


def test_a_kill_while_a_file_is_made_does_not_stop_the_next_writer(tmp_path):
    file, found = tmp_path / "out.h5", []
    with before_each(lambda _: found.append(file.read_bytes()), "pwrite", "ftruncate"):
        Writer(file, "x").append(ROWS)
    for image in found:
        file.write_bytes(image)
        Writer(file, "y").append(ROWS)
        np.testing.assert_array_equal(read(file, "y"), ROWS)


def test_a_commit_by_another_writer_adds_no_half_of_a_row(tmp_path):
    rows = np.ones((12, 3 << 18), "u1")  # Each chunk is stored by itself, and a row has three.
    file, found = tmp_path / "out.h5", []
    with Writer(file, "wide", chunks=(1, 1 << 18)) as wide:
        for number, row in enumerate(rows):
            wide.append(row[None])
            read(file, "wide")  # It waits for the writing thread, and commits nothing.
            Writer(file, f"other{number}", (), "u1").close()
            found.append(read(file, "wide"))
    assert len(found[-1])
    assert all(each.all() for each in found)


@pytest.mark.parametrize("options", [{"length": 80}, {"chunks": (8, 2)}], ids=str)
def test_what_h5py_adds_without_locks_is_kept(tmp_path, options):
    writer = Writer(file := tmp_path / "out.h5", "x", **options)
    writer.append(ROWS[:40])
    writer.flush()
    with h5py.File(file, "r+", locking=False) as root:
        root["theirs"] = np.arange(5000)
    refused = pytest.raises(WriteError, match="something else has written")
    with refused if "chunks" in options else contextlib.nullcontext(), writer:
        writer.append(ROWS[40:])
    np.testing.assert_array_equal(read(file, "theirs"), np.arange(5000))
    np.testing.assert_array_equal(read(file, "x")[:40], ROWS[:40])
