"""Files that have tripped other loaders, each through a whole loop."""

import resource
import shutil
import subprocess
import sys

import h5py
import hdf5plugin
import numpy as np
import pytest
from daemons import id_file, write

from h5prefetch import Dataset, Index, Loader

NOISE = np.random.default_rng(0).integers(0, 256, (4, 4096), np.uint8)
STRIPES = NOISE * np.array([[0], [1], [0], [1]], np.uint8)


def shuffled(file, path="x", **options):
    """An epoch in shuffled order, put back in order."""
    with Loader(Dataset(file, (path, Index()), **options), 3, shuffle=True) as loader:
        values, numbers = map(np.concatenate, zip(*loader, strict=True))
    return values[numbers.argsort()]


def few_descriptors():
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))


def test_chunks_that_skipped_a_filter_are_not_decoded(daemon, same, file):
    write(file, x=(STRIPES, {"chunks": (1, 4096), "compression": "lzf"}))
    same(shuffled(file), STRIPES)


def test_lz4_blocks_that_were_stored_raw_are_copied(daemon, same, file):
    write(file, x=(STRIPES, {"chunks": (4, 4096), **hdf5plugin.LZ4(nbytes=4096)}))
    same(shuffled(file), STRIPES)


def test_a_user_block_shifts_no_layout(daemon, same, file):
    with h5py.File(file, "w", userblock_size=4096) as handle:
        handle.create_dataset("x0", data=NOISE, chunks=(3, 1000))
        handle.create_dataset("x1", data=NOISE)
        handle.create_dataset("x2", NOISE.shape, "u1", fillvalue=7)
    same(shuffled(file, "x*"), np.concatenate([NOISE, NOISE, np.full_like(NOISE, 7)]))


@pytest.mark.parametrize(("fill_time", "fill"), [("ifset", -7), ("never", 0)])
def test_unwritten_chunks_hold_what_h5py_gives(socket, same, file, fill_time, fill):
    with h5py.File(file, "w") as handle:
        handle.create_dataset("dirt", data=np.full((100, 4), 9, "f4"), chunks=(10, 4))
        x = handle.create_dataset(
            "x", (100, 4), "f4", chunks=(10, 4), fillvalue=-7, fill_time=fill_time
        )
        x.attrs["_FillValue"], x[20:30] = 1e37, 1
    expected = np.full((100, 4), fill, "f4")
    expected[20:30] = 1
    shuffled(file, "dirt", socket=socket)
    same(shuffled(file, socket=socket), expected)


def test_chunks_lie_rightly_whichever_axis_can_grow(daemon, same, file):
    values = np.arange(48, dtype="i4").reshape(6, 8)
    with h5py.File(file, "w", libver="latest") as handle:
        for n, limits in enumerate([(6, None), (None, 8), (6, 20), (None, None)]):
            handle.create_dataset(f"x{n}", data=values, chunks=(2, 2), maxshape=limits)
    same(shuffled(file, "x*"), np.tile(values, (4, 1)))


def test_an_array_type_adds_axes(daemon, same, file):
    with h5py.File(file, "w") as handle:
        handle.create_dataset("x", (4,), ("u1", (64, 64)))[:] = NOISE.reshape(4, 64, 64)
    same(shuffled(file), NOISE.reshape(4, 64, 64))


@pytest.mark.parametrize("options", [{}, {"shuffle": True, "compression": "gzip"}], ids=str)
def test_big_endian_values_reach_torch_swapped_once(daemon, file, options):
    torch = pytest.importorskip("torch")
    types = {"f4": torch.float32, "f2": torch.float16, "i2": torch.int16}
    write(file, **{t: (np.arange(24).reshape(6, 4).astype(f">{t}"), options) for t in types})
    with Loader(Dataset(file, tuple(types)), 6, output="torch") as loader:
        for batch in (*loader, *loader):
            assert [each.dtype for each in batch] == list(types.values())
            assert [each.flatten().tolist() for each in batch] == [list(range(24))] * 3


_TWO_EPOCHS = """
import sys, h5prefetch
files, path, count = sys.argv[1:]
loader = h5prefetch.Loader(h5prefetch.Dataset(files, path), 32, shuffle=True)
for _ in range(2):
    assert sorted(int(row[0]) for batch in loader for row in batch) == list(range(int(count)))
"""


def test_more_files_and_sources_than_descriptors_are_all_read(start_daemon, tmp_path):
    layout = h5py.VirtualLayout((1200, 8), "i4")
    for n in range(600):
        source = id_file(tmp_path / f"{n}.h5", 4, first=4 * n, chunks=(2, 8) if n % 2 else None)
        if n < 300:
            layout[4 * n : 4 * n + 4] = h5py.VirtualSource(source, "x", (4, 8))
    with h5py.File(tmp_path / "joined.vds", "w") as handle:
        handle.create_virtual_dataset("x", layout, fillvalue=-1)
    start_daemon(preexec_fn=few_descriptors)
    for files, count in ("*.h5", "2400"), ("joined.vds", "1200"):
        command = [sys.executable, "-c", _TWO_EPOCHS, tmp_path / files, "x", count]
        subprocess.run(command, preexec_fn=few_descriptors, check=True)


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
@pytest.mark.parametrize("errno", [37, 524])
def test_a_file_system_that_refuses_locks_is_read(start_daemon, tmp_path, file, errno):
    source = f"#include <errno.h>\nint flock(int fd, int how) {{ errno = {errno}; return -1; }}"
    shim = tmp_path / "no-flock.so"
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", shim]
    subprocess.run(command, input=source.encode(), check=True)
    write(file, x=([1, 2], {"compression": "gzip"}), text=["a", "bc"])
    start_daemon(env={"LD_PRELOAD": str(shim)})
    x, text = Dataset(file, ("x", "text"))[:]
    assert (x.tolist(), text) == ([1, 2], [b"a", b"bc"])
