"""Client processes, and what /proc says of any process."""

import contextlib
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
from daemons import id_file

import h5prefetch

FIELDS = {"x": "x", "y": "y"}


def preloading(source):
    """A daemon's prelude, which starts it again with a C file of this folder preloaded."""
    return f"""
import os, subprocess, sys, tempfile
if "h5p-preload" in os.environ.get("LD_PRELOAD", ""):
    os.unlink(os.environ.pop("LD_PRELOAD"))
else:
    library = tempfile.mkstemp(".so", "h5p-preload")[1]
    source = {str(Path(__file__).with_name(source))!r}
    compiler = os.environ.get("CC", "cc")
    subprocess.run([compiler, "-shared", "-fPIC", source, "-o", library], check=True)
    os.execve(sys.executable, sys.orig_argv, os.environ | {{"LD_PRELOAD": library}})
"""


HOLD_READS = preloading("held_reads.c")
"""A read of FILE waits while FILE.hold exists, and makes FILE.held. FILE.slow adds 0.1 s."""


def gzip_file(path, rows=4096, width=1024, chunk_rows=32):
    """An ID file, by default of 16 MiB in 128 chunks."""
    return id_file(path, rows, width, chunks=(chunk_rows, width), compression="gzip")


def shuffled(path, batch_size=32, seed=0, **options):
    data = h5prefetch.Dataset(path, FIELDS)
    return h5prefetch.Loader(data, batch_size, True, seed=seed, **options)


def ids(batches):
    """The IDs of these batches in order, once every element has been checked."""
    found = []
    for batch in batches:
        assert (batch["x"] == batch["y"][:, None]).all()
        found += batch["y"].tolist()
    return found


def is_epoch(found, rows=4096):
    return np.array_equal(np.sort(found), np.arange(rows))


class Script:
    """A Python process that talks in lines. It ends when its input does."""

    def __init__(self, code, *arguments, env=None, **popen):
        self.process = subprocess.Popen(
            [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)],
            **dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE),
            text=True,
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1"} | (env or {}),
            **popen,
        )
        self.pid = self.process.pid

    def line(self):
        line = self.process.stdout.readline()
        assert line, self.process.stderr.read()
        return line.strip()

    def go(self):
        print(file=self.process.stdin, flush=True)

    def finish(self):
        """Its remaining output, and its errors."""
        output, errors = self.process.communicate()
        assert self.process.returncode == 0, errors
        return output.strip(), errors

    def close(self):
        with self.process:
            self.process.kill()


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def children(pid):
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            if int(stat.read_text().rpartition(")")[2].split()[1]) == pid:
                found.append(int(stat.parent.name))
    return found


def descriptors(pid="self"):
    """What each open descriptor names, by its path in /proc."""
    found = {}
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            found[link] = os.readlink(link)
    return found


def segments(pid="self"):
    return [
        link for link, name in descriptors(pid).items() if name.startswith("/memfd:h5prefetch ")
    ]


def figure(pid, name):
    """A number from /proc/PID/status. Sizes are in bytes."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    number, *unit = next(line.split()[1:] for line in lines if line.startswith(name + ":"))
    return int(number) * (1024 if unit else 1)
