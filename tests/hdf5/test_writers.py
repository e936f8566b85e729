"""A file that another process is writing is refused, as by h5py, unless that is by SWMR."""

import fcntl
import os

import h5py
import pytest
from daemons import write

from h5prefetch import Dataset, Loader, Writer, read
from h5prefetch.errors import ChangedError

pytestmark = pytest.mark.usefixtures("daemon")

WRITE_HALF = """
import sys, h5py
path, kind = sys.argv[1:]
options = {"libver": "latest" if kind in ("swmr", "unlocked") else None}
with h5py.File(path, "a", locking=kind != "unlocked", **options) as file:
    data = file.create_dataset("x", (4,), "i4", chunks=(2,), maxshape=(None,), compression="gzip")
    if kind == "swmr":
        file.swmr_mode = True
    data[:2] = 1
    if kind != "unflushed":
        file.flush()
    data[2:] = 1
    if kind == "swmr":
        data.flush()
    print(flush=True)
    input()
    data.resize((6,))
    data[4:] = 2
"""


@pytest.mark.parametrize("kind", ["flushed", "unflushed", "unlocked", "known"])
def test_a_file_that_is_being_written_is_refused_until_it_is_closed(run_script, file, kind):
    if kind == "known":
        os.utime(write(file, y=[5]), (1, 1))
        assert Dataset(file, "y")[0] == 5
    with h5py.File(links := file.with_name("links.h5"), "w") as root:
        root["link"] = h5py.ExternalLink(file, "x")
        layout = h5py.VirtualLayout((6,), "i4")
        layout[:] = h5py.VirtualSource(file, "x", (6,))
        root.create_virtual_dataset("virtual", layout)
    ways = [(file, "x"), (links, "link"), (links, "virtual")]
    writer = run_script(WRITE_HALF, file, kind)
    writer.line()
    for way in [*ways, (file, "y")]:
        for use in (Dataset, read):
            with pytest.raises(ChangedError, match=f"{file} is open for writing"):
                use(*way)
    writer.go()
    writer.finish()
    for way in ways:
        assert Dataset(*way)[:].tolist() == read(*way).tolist() == [1, 1, 1, 1, 2, 2]


def test_a_swmr_writers_flushed_rows_are_read(run_script, file):
    writer = run_script(WRITE_HALF, file, "swmr")
    writer.line()
    data = Dataset(file, "x")
    assert [batch.tolist() for batch in Loader(data, 4)] == [read(file, "x").tolist()] == [[1] * 4]
    writer.go()
    writer.finish()
    assert [batch.tolist() for batch in Loader(data, 6)] == [[1, 1, 1, 1, 2, 2]]


@pytest.fixture
def _range_locks(tmp_path):
    with open(tmp_path / "lock", "w+") as file:
        try:
            fcntl.fcntl(file, 37, bytes(32))  # F_OFD_SETLK
        except OSError:
            pytest.skip("it needs open file description locks")


WRITE_LENGTH = """
import sys, h5prefetch
batch = {"x": [1, 1], "text": ["a", "b"], "packed": [1, 1]}
with h5prefetch.Writer(sys.argv[1], "/", length=4, compression={"packed": "gzip"}) as writer:
    for _ in range(2):
        writer.append(batch)
        writer.flush()
        print(flush=True)
        input()
"""


@pytest.mark.usefixtures("_range_locks")
@pytest.mark.parametrize("options", [{}, {"userblock_size": 512}], ids=str)
def test_rows_that_another_processs_writer_has_yet_to_write_are_refused(run_script, file, options):
    with h5py.File(file, "w", **options) as root:
        root["old"], root["soft"] = [5], h5py.SoftLink("/x")
        layout = h5py.VirtualLayout((4,), "i8")
        layout[:] = h5py.VirtualSource(".", "x", (4,))
        root.create_virtual_dataset("virtual", layout)
    writer = run_script(WRITE_LENGTH, file)
    writer.line()
    for use in (Dataset, read):
        for path in ("x", "text", "packed", "soft", "virtual", "pack*"):
            with pytest.raises(ChangedError, match="still to write"):
                use(file, path)
        assert use(file, "old")[0] == 5
    writer.go()
    writer.line()
    assert Dataset(file, "virtual")[:].tolist() == read(file, "packed").tolist() == [1] * 4
    writer.go()
    writer.finish()


READ = """
import sys, h5prefetch
try:
    print(h5prefetch.Dataset(*sys.argv[1:])[0], flush=True)
except OSError as error:
    print(error, flush=True)
"""


@pytest.mark.usefixtures("_range_locks")
def test_a_writers_own_process_reads_its_rows_and_others_do_once_it_is_closed(run_script, file):
    write(file, **{f"g/old{number}": [number] for number in range(1100)})  # Workers share it out.
    with Writer(file, "g/new", length=4) as writer:
        writer.write([0], [7])
        writer.flush()
        assert Dataset(file, "g/*")[0] == read(file, "g/new")[0] == 7
        assert "still to write" in run_script(READ, file, "g/*").line()
    assert run_script(READ, file, "g/*").line().strip() == "7"


def test_read_flushes_this_processs_writer_behind_a_link_too(file):
    with h5py.File(links := file.with_name("links.h5"), "w") as root:
        root["x"] = h5py.ExternalLink(file, "x")
    with h5py.File(file, "w") as root:
        unflushed = root.create_dataset("x", data=[1, 2], compression="gzip")
        assert read(links, "x").tolist() == unflushed[:].tolist()
