"""Real distributed runs on gloo over loopback, and how a rank is found."""

import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
from daemons import id_file, until

from h5prefetch import Dataset, Field, Loader

RANK = Path(__file__).with_name("rank.py")
EXAMPLE = Path(__file__).parents[2] / "examples" / "images.py"


def torchrun(folder, *arguments, nodes=({},)):
    """Two ranks in all, and their output. `nodes` holds each node's own variables."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1"]
    command += [f"--master-port={port}", f"--nnodes={len(nodes)}"]
    command += [f"--nproc-per-node={2 // len(nodes)}"]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "XDG_RUNTIME_DIR": str(folder)}
    env["PYTHONPATH"] = str(RANK.parents[1])
    with open(folder / "log", "w") as log:
        options = {"cwd": folder, "stdout": log, "stderr": log}
        agents = [
            subprocess.Popen(
                [*command, f"--node-rank={node}", *arguments], env=env | own, **options
            )
            for node, own in enumerate(nodes)
        ]
    try:
        codes = [agent.wait(280) for agent in agents]
    finally:
        for agent in agents:
            agent.terminate()
    output = (folder / "log").read_text()
    assert not any(codes), output
    return output


def run_ranks(folder):
    id_file(folder / "part-1.h5", 50, chunks=(5, 8), compression="gzip")
    id_file(folder / "part-2.h5", 15, first=50, chunks=(5, 8), compression="gzip")
    torchrun(folder, RANK, folder)
    reports = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]
    for name, each, distinct in (("padded", 33, 65), ("trimmed", 32, 64), ("chunks", 35, 65)):
        epochs = zip(*(map(np.concatenate, report[name]) for report in reports), strict=True)
        for first, second in epochs:
            assert (len(first), len(second), len({*first, *second})) == (each, each, distinct)
        assert len(set(map(str, reports[0][name]))) == 3
    return reports


REFUSED = {
    "one seed, no shard": "shard=True",
    "own seeds, shard": "the same seed",
    "one sampler, no shard": "shard=True",
    "own samplers, shard": "seed it alike",
    "a look on one rank": "set_epoch()",
}


@pytest.mark.timeout(300)
def test_ranks_share_a_daemon_that_starts_by_itself_also_under_lightning(tmp_path):
    first, second = run_ranks(tmp_path)
    assert first["daemon"] == second["daemon"]
    pid, private, decoded = first["daemon"]
    assert (private, decoded) == (True, 13)
    for report in (first, second):
        assert report["lightning"] == [batch for epoch in report["padded"] for batch in epoch]
    for name in "drawn seed", "sampler", "own generator":
        assert sorted({*first[name], *second[name]}) == list(range(65)), name
    assert first["sampler"] == first["sampler alone"][::2]
    assert first["own seeds"] != second["own seeds"]
    for name, remedy in REFUSED.items():
        assert any(remedy in str(report[name]) for report in (first, second)), name
    until(lambda: has_ended(pid), "the daemon to leave")


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.timeout(300)
def test_the_example_learns_on_two_nodes_with_a_daemon_each(start_daemon, tmp_path):
    daemons = [start_daemon(), start_daemon()]
    output = torchrun(tmp_path, EXAMPLE, nodes=[{"H5PREFETCH_SOCKET": d.socket} for d in daemons])
    first, _, last = map(float, re.findall(r"loss (\S+)", output))
    assert last < first / 2
    # Half of each of three epochs, and at most a fourth that was prefetched.
    assert all(3 * 1024 <= daemon.status()["samples"] <= 4 * 1024 for daemon in daemons)


SLURM = {"SLURM_JOB_NAME": "job", "SLURM_PROCID": "1", "SLURM_NTASKS": "4"}
SHELL = SLURM | {"SLURM_PROCID": "0", "SLURM_STEP_ID": "0", "SLURM_PTY_PORT": "45418"}


@pytest.mark.parametrize(
    ("variables", "first"),
    [
        ({}, [0, 1]),
        ({"RANK": "2", "WORLD_SIZE": "3"}, [2, 5]),
        ({"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "2"}, [1, 3]),
        (SLURM | {"SLURM_STEP_ID": "0"}, [1, 5]),
        (SLURM | {"SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2"}, [1, 3]),
        (SLURM | {"SLURM_STEP_ID": "0", "RANK": "5", "WORLD_SIZE": "8"}, [5, 13]),
        (SLURM | {"SLURM_PROCID": "0"}, [0, 1]),
        (SLURM | {"SLURM_PROCID": "0", "SLURM_STEP_ID": "4294967290"}, [0, 1]),
        (SHELL, [0, 1]),
        (SHELL | {"PMI_RANK": "0", "PMI_SIZE": "4"}, [0, 1]),
        (SHELL | {"PMI_RANK": "0", "PMI_SIZE": "2", "MPI_LOCALRANKID": "0"}, [0, 2]),
        (SHELL | {"RANK": "0", "WORLD_SIZE": "2"}, [0, 2]),
        (SHELL | {"SLURM_PROCID": "1"}, [1, 5]),
        (SHELL | {"SLURM_TASK_PID": str(os.getpid())}, [0, 4]),
    ],
)
def test_the_rank_comes_from_the_launcher_even_after_an_early_look(
    data, monkeypatch, variables, first
):
    loader = Loader(data, 2, shard=True)
    assert len(list(loader)) == 50
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    batches = list(loader)
    assert (batches[0].tolist(), len(batches)) == (first, len(loader))


@pytest.mark.parametrize("has_terminal", [False, True])
def test_an_srun_typed_in_a_shell_has_ranks(data, monkeypatch, has_terminal):
    ends = os.openpty()
    stdin = ends[1] if has_terminal else subprocess.DEVNULL
    with subprocess.Popen(["sleep", "60"], stdin=stdin) as task:
        for name, value in (SHELL | {"SLURM_TASK_PID": str(task.pid)}).items():
            monkeypatch.setenv(name, value)
        length = len(Loader(data, shard=True))
        task.kill()
    for end in ends:
        os.close(end)
    assert length == (100 if has_terminal else 25)


@pytest.mark.filterwarnings("error")
def test_a_shuffle_that_every_rank_would_get_is_refused(data, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    for options in ({"shuffle": True}, {"shuffle": "chunks"}, {"shuffle": True, "seed": None}):
        loader = Loader(data, 50, **options)
        for _ in range(2):
            with pytest.raises(ValueError, match=r"same batches.*shard=True.*shard=\(0, 1\)"):
                list(loader)
    meant = (
        {"shuffle": True, "shard": (0, 1)},
        {"shuffle": True, "seed": 1},
        {"sampler": range(100)},
    )
    for options in ({}, *meant):
        assert len(list(Loader(data, 50, **options))) == 2


def test_ranks_with_no_shard_get_their_own_boxes(daemon, path, monkeypatch):
    def boxes(samples, rng):
        return 0, (start := rng.integers(0, 100, len(samples))), start + 1

    data, crops = Dataset(path, Field("y", boxes=boxes), length=20), []
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        loader = Loader(data, 20)
        crops += [batch.ravel().tolist() for _ in range(2) for batch in loader]
    assert [len(each) for each in set(map(tuple, crops))] == [20] * 4
