"""A short real job, for any Python that has h5prefetch and its own dependencies alone."""

import json
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import h5py
import hdf5plugin
import numpy as np

import h5prefetch
from h5prefetch.client.endpoint import Endpoint
from h5prefetch.wire import addresses

BUDGET = 8 << 20
ROWS = 4096
FILTERS = {
    "gzip": {"compression": "gzip", "shuffle": True, "fletcher32": True},
    "lzf": {"compression": "lzf"},
    "zstd": hdf5plugin.Zstd(),
    "blosc": hdf5plugin.Blosc(),
    "bitshuffle": hdf5plugin.Bitshuffle(),
}


def make(path):
    values = np.random.default_rng(0).integers(0, 1000, (ROWS, 256), "i4")
    with h5py.File(path, "w") as file:
        for name, options in FILTERS.items():
            file.create_dataset(name, data=values, chunks=(64, 64), **options)
        file["plain"] = values.astype(">i4")
        file["text"] = [f"row {row}" for row in range(ROWS)]
    return values


def command(*arguments):
    return subprocess.check_output([sys.executable, "-m", "h5prefetch", *arguments], text=True)


def train(path, values):
    names = [*FILTERS, "plain"]
    data = h5prefetch.Dataset(path, (names, "text", h5prefetch.Index()))
    with h5prefetch.Loader(data, 64, shuffle=True) as loader:
        for epoch in range(2):
            seen, kept = [], None
            for arrays, text, rows in loader:
                assert all(np.array_equal(array, values[rows]) for array in arrays)
                assert text == [b"row %d" % row for row in rows]
                seen += rows.tolist()
                kept = kept or (arrays[0], rows)
                if not epoch and len(seen) == 256:
                    os.kill(status()["pid"], signal.SIGKILL)
            assert sorted(seen) == list(range(ROWS)) != seen
        stats = loader.stats()
        assert stats["disk_bytes_read"], stats
        (client,) = status()["clients"]
        assert client["window_bytes"] <= BUDGET
    assert np.array_equal(kept[0], values[kept[1]])
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert np.array_equal(pool.apply(data.__getitem__, [7])[0][0], values[7])


def status():
    """Of this job's own daemon, whatever others the machine has."""
    socket = addresses.private_socket(Endpoint(None).process_job)
    return json.loads(command("status", "--json", "--socket", socket))


def write(path, values):
    with h5prefetch.Writer(path, "copy", chunks=(64, 256), compression="gzip") as writer:
        writer.append(values)
    assert np.array_equal(h5prefetch.read(path, "copy"), values)
    with h5py.File(path) as file:
        assert np.array_equal(file["copy"], file["gzip"])


if __name__ == "__main__":
    os.environ["H5PREFETCH_HOST_CACHE"] = str(BUDGET)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "data.h5")
        values = make(path)
        train(path, values)
        write(path, values)
        assert "Dataset(" in command("inspect", path)
    assert "came back right" in command("doctor")
    print("done")
