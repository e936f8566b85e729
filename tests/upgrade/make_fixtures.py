"""Makes a folder of fixtures with the h5prefetch that Python finds, which should be a release:

    mkdir release && git archive COMMIT h5prefetch configs | tar -x -C release
    PYTHONPATH=release python tests/upgrade/make_fixtures.py tests/upgrade/VERSION

It makes the kinds that the folder lacks. One that has been made is never made again.
"""

import json
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from itertools import count, islice
from pathlib import Path

import h5py
import numpy as np
import scenes

import h5prefetch

RELEASE = Path(h5prefetch.__file__).resolve().parents[1]
SHUFFLE = {"batch_size": 8, "shuffle": True, "seed": 5}
CHUNKS = {"batch_size": 8, "shuffle": "chunks", "seed": 6, "shuffle_buffer": 1500}
BATCHES = [[3, 1, 4], [1], [5, 9, 2, 6], [100, 0], [53, 58, 97]]


def ranks(options, world):
    return [options | {"shard": [rank, world]} for rank in range(world)]


# Each has the loaders that ran in turn, as (arguments, batches taken), each from the state of the
# one before; and the loaders that go on from the last state.
STATES = {
    "sequential": ([({"batch_size": 8}, 3)], [{"batch_size": 8}]),
    "unstarted": ([(SHUFFLE, 0)], [SHUFFLE]),
    "shuffle": ([(SHUFFLE, 4)], [SHUFFLE, {"batch_size": 11, "shuffle": True}]),
    "epoch-end": ([(SHUFFLE, 13)], [SHUFFLE]),
    "drop-last": ([(SHUFFLE | {"drop_last": True}, 5)], [SHUFFLE | {"drop_last": True}]),
    "chunks": ([(CHUNKS, 4)], [CHUNKS]),
    "sampler": ([({"batch_size": 4, "sampler": [*range(90, 0, -3)]}, 2)], None),
    "sampler-by-epoch": ([({"batch_size": 8, "sampler": "by epoch"}, 3)], None),
    "batch-sampler": ([({"batch_sampler": BATCHES}, 2)], None),
    "subset": ([(SHUFFLE | {"subset": [*range(100, 10, -2)]}, 2)], None),
    "windows": ([(SHUFFLE | {"fields": "windows"}, 3)], None),
    "boxes": ([(SHUFFLE | {"fields": "boxes"}, 3)], None),
    "sharded-sequential": ([(ranks({"batch_size": 8}, 2)[0], 2)], ranks({"batch_size": 8}, 2)),
    "sharded-shuffle": ([(ranks(SHUFFLE, 2)[0], 2)], ranks(SHUFFLE, 2) + ranks(SHUFFLE, 3)),
    "sharded-chunks": ([(ranks(CHUNKS, 2)[0], 2)], ranks(CHUNKS, 2) + ranks(CHUNKS, 3)),
    "uneven": ([(ranks(SHUFFLE | {"even": False}, 2)[0], 2)], ranks(SHUFFLE | {"even": False}, 2)),
    "resized": ([(ranks(SHUFFLE, 2)[0], 2), (ranks(SHUFFLE, 3)[0], 1)], ranks(SHUFFLE, 2)),
    "resized-chunks": ([(ranks(CHUNKS, 3)[0], 1), (ranks(CHUNKS, 2)[0], 1)], [CHUNKS]),
    "drawn-seed": ([(SHUFFLE | {"seed": None}, 3)], None),
    "random-sampler": ([({"batch_size": 8, "sampler": "random"}, 3)], None),
    "seeds": ([(ranks(SHUFFLE | {"fields": "seeds"}, 2)[1], 3)], None),
    "span": ([(SHUFFLE | {"fields": "span"}, 3)], None),
    "joined": ([(CHUNKS | {"fields": "joined"}, 3)], None),
}
SPLITS = {
    "fractions": {"sizes": [0.7, 0.2, 0.1]},
    "counts": {"sizes": [100, 3], "seed": 4},
    "parts": {"sizes": [1, 1], "by": "part", "seed": 1},
    "files": {"sizes": [0.5, 0.5], "by": "file", "seed": 2},
    "windows-by-file": {"sizes": [1, 1], "by": "file", "fields": "windows"},
    "span": {"sizes": [0.9, 0.1], "fields": "span"},
    "joined": {"sizes": [0.9, 0.1], "fields": "joined"},
}
WRITERS = {
    "contiguous": ("f4", {"length": 50}),
    "growing": ("i8", {"chunks": (16, 2, 3)}),
    "chunked": ("u1", {"length": 50, "chunks": (8, 1, 3)}),
    "gzip": ("f8", {"compression": "gzip", "chunks": (16, 2, 3)}),
    "gzip-1": ("i2", {"length": 50, "compression": ("gzip", 1)}),
    "lzf": ("f2", {"compression": "lzf", "chunks": (16, 2, 3)}),
    "zstd": ("c8", {"length": 50, "compression": "zstd", "chunks": (16, 2, 3)}),
}
EVERY_KEY = """\
[cache]
host = "1.5gb"
device = { default = "5%", 1 = "2 GiB", "GPU-5f3c1b0e-7a52-4d19-9c86-2e4b8d7a6f10" = "8G" }
disk = "30%"
directory = "/scratch/lab/cache"

[io]
backend = "kvikio"
threads = 3
reads = 7

[server]
socket = "ipc:///run/lab/daemon.sock"
allow_groups = ["lab", 1234]
roots = "/data"
metrics = "[::1]:9464"
"""


def make_states(out, data):
    out.mkdir()
    for name, (earlier, later) in STATES.items():
        state = None
        for arguments, batches in earlier:
            with scenes.loader(data, **arguments) as loader:
                loader.load_state_dict(state) if state else loader.set_epoch(2)
                list(islice(loader, batches))
                state = loader.state_dict()
        sequels = []
        for arguments in later or [earlier[-1][0]]:
            with scenes.loader(data, **arguments) as loader:
                loader.load_state_dict(state)
                sequels.append({"arguments": arguments, "epochs": scenes.two_epochs(loader)})
        (out / f"{name}.json").write_text(json.dumps({"state": state, "sequels": sequels}) + "\n")


def make_splits(out, data):
    out.mkdir()
    for name, arguments in SPLITS.items():
        saved = {"arguments": arguments, "sets": scenes.split(data, **arguments)}
        (out / f"{name}.json").write_text(json.dumps(saved) + "\n")


def make_configs(out):
    shutil.copytree(RELEASE / "configs", out)
    (out / "every-key.toml").write_text(EVERY_KEY)
    for path in list(out.iterdir()):
        command = [sys.executable, "-m", "h5prefetch.cli.daemon", "--check", "--config", path]
        path.with_suffix(".checked").write_bytes(subprocess.check_output(command, cwd=RELEASE))


def make_written(out):
    out.mkdir()
    for name, (dtype, options) in WRITERS.items():
        values = scenes.written_values(dtype)
        with h5prefetch.Writer(out / f"{name}.h5", f"results/{dtype}", **options) as writer:
            for rows in np.array_split(np.arange(50), 4):
                if "length" in options:
                    writer.write(rows * 7 % 50, values[rows * 7 % 50])
                else:
                    writer.append(values[rows])


def make_written_dicts(out):
    out.mkdir()
    values = scenes.written_dict()
    for name, options in {"sized": {"length": 20}, "growing": {"compression": "gzip"}}.items():
        with h5prefetch.Writer(out / f"{name}.h5", "results", **options) as writer:
            for rows in slice(7), slice(7, 20):
                batch = {key: each[rows] for key, each in values.items()}
                batch["inner"] = {"ids": batch.pop("inner/ids")}
                writer.append(batch)


def make_journals(out):
    """Files whose writer was killed half way through a commit."""
    out.mkdir()
    for name in ("grown", "replaced"):
        child = multiprocessing.get_context("spawn").Process(
            target=die_in_a_commit, args=[out / f"{name}.h5"]
        )
        child.start()
        child.join()
        assert child.exitcode == -signal.SIGKILL


def die_in_a_commit(file):
    values, grown = scenes.written_values("i8"), file.stem == "grown"
    options = {} if grown else {"libver": "latest", "userblock_size": 512}
    with h5py.File(file, "w", **options) as root:
        root["results"], root["older"] = values, values
    options = {"compression": "gzip", "chunks": (16, 2, 3)} if grown else {"length": 50}
    writer = h5prefetch.Writer(file, "results", overwrite=True, **options)
    if grown:
        writer.append(values[:20])
        writer.flush()
    write, writes = os.pwrite, count()

    def write_or_die(fd, *arguments):
        locked = os.pread(fd, 1, 8 if grown else 520)[0] & 0x80
        if locked and next(writes) == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        return write(fd, *arguments)

    os.pwrite = write_or_die
    writer.append(values[20:])
    writer.close()


if __name__ == "__main__":
    folder = Path(sys.argv[1]).resolve()
    folder.mkdir(exist_ok=True)
    print(f"making {folder} with {RELEASE}")
    with tempfile.TemporaryDirectory() as scratch:
        scenes.write_data(data := Path(scratch))
        for kind, make, *arguments in [
            ("states", make_states, data),
            ("splits", make_splits, data),
            ("configs", make_configs),
            ("written", make_written),
            ("dicts", make_written_dicts),
            ("journals", make_journals),
        ]:
            if not (folder / kind).exists():
                make(folder / kind, *arguments)
