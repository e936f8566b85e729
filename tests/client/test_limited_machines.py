"""What a sandbox, a login node or a batch system takes away."""

import contextlib
import os
import subprocess
from pathlib import Path

import pytest
from daemons import until
from processes import segments

from h5prefetch.system import machine

TWO_LOADERS = """
import sys, h5prefetch
data = h5prefetch.Dataset(sys.argv[1], ("x", "y"))
def epoch(batches):
    seen = []
    for x, y in batches:
        assert (x == y[:, None]).all()
        seen += y.tolist()
        yield x, y
    assert sorted(seen) == list(range(len(data)))
first = epoch(h5prefetch.Loader(data, 32, shuffle=True, seed=1))
kept = [next(first) for _ in range(40)]
second = epoch(h5prefetch.Loader(data, 32, shuffle=True, seed=2))
kept += [next(second) for _ in range(40)]
print(flush=True)
input()
kept += [*first, *second]
del first, second
assert all((x == y[:, None]).all() for x, y in kept)
"""

ONE_LOADER = """
import os, sys, h5prefetch
os.environ["MOST_THREADS"] = sys.argv[2]
try:
    print(sum(map(len, h5prefetch.Loader(h5prefetch.Dataset(sys.argv[1], "y"), 512, timeout=60))))
except h5prefetch.Error as error:
    print(repr(str(error)))
"""


@pytest.fixture(scope="module")
def limits(tmp_path_factory):
    library = tmp_path_factory.mktemp("limits") / "limits.so"
    source = Path(__file__).with_name("limits.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
    return {"LD_PRELOAD": str(library)}


def test_the_budget_holds_where_holes_cannot_be_punched(limits, start_daemon, run_script, id_path):
    env = limits | {"NO_HOLES": "1"}
    daemon = start_daemon("6MiB", "--disk-cache", 0, env=env)
    client = run_script(TWO_LOADERS, id_path, env=env)
    client.line()

    def extents():
        """The bytes of each one's file."""
        sizes = []
        for link in segments(daemon.process.pid):
            with contextlib.suppress(FileNotFoundError):
                sizes.append(os.stat(link).st_blocks * 512)
        assert sum(sizes) < 6 << 20
        return sizes

    until(lambda: len(sizes := extents()) > 4 and sum(sizes) > 2 << 20, "the windows to fill")
    client.go()
    client.finish()


@pytest.mark.parametrize("threads", [0, 1])
def test_a_client_that_cannot_start_threads_raises(threads, limits, daemon, run_script, id_path):
    output, _ = run_script(ONE_LOADER, id_path, threads, env=limits).finish()
    assert "ulimit -u" in output


def test_no_daemon_is_left_by_a_client_that_cannot_start_threads(limits, run_script, id_path):
    output, _ = run_script(ONE_LOADER, id_path, 0, env=limits).finish()
    assert "ulimit -u" in output


@pytest.mark.parametrize(
    ("variables", "mebibytes"),
    [
        ({"MEM_PER_NODE": "300"}, 300),
        ({"MEM_PER_CPU": "100", "CPUS_ON_NODE": "4"}, 400),
        ({"MEM_PER_GPU": "100", "GPUS_ON_NODE": "2", "CPUS_ON_NODE": "4"}, 200),
        ({"MEM_PER_NODE": "0"}, None),
        ({"MEM_PER_CPU": "100"}, None),
    ],
)
def test_the_memory_is_what_slurm_gave(variables, mebibytes, monkeypatch):
    whole = machine.memory_limit()
    for name, value in variables.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert machine.memory_limit() == (mebibytes << 20 if mebibytes else whole)


def test_a_daemon_takes_a_quarter_of_its_slurm_job(start_daemon):
    env = {"SLURM_MEM_PER_NODE": "400", "SLURM_CPUS_ON_NODE": "1"}
    status = start_daemon(None, env=env).status()
    assert (status["host_bytes_limit"], status["threads"]) == (100 << 20, 1)
