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

from h5prefetch import Loader

RANK = Path(__file__).with_name("rank.py")
EXAMPLE = Path(__file__).parents[2] / "examples" / "train.py"


def torchrun(folder, *arguments, nodes=({},)):
    """Two ranks in all, and their output. `nodes` holds each node's own variables."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1"]
    command += [f"--master-port={port}", f"--nnodes={len(nodes)}"]
    command += [f"--nproc-per-node={2 // len(nodes)}"]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "XDG_RUNTIME_DIR": str(folder)}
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


@pytest.mark.timeout(300)
def test_ranks_share_a_daemon_that_starts_by_itself_also_under_lightning(tmp_path):
    first, second = run_ranks(tmp_path)
    assert first["daemon"] == second["daemon"]
    pid, private, decoded = first["daemon"]
    assert (private, decoded) == (True, 13)
    for report in (first, second):
        assert report["lightning"] == [batch for epoch in report["padded"] for batch in epoch]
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


def test_a_distributed_run_with_no_shard_warns_once(data, monkeypatch, recwarn):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    for options in ({}, {"shard": (0, 1)}, {"sampler": range(100)}):
        loader = Loader(data, 50, **options)
        assert len([*loader, *loader]) == 4
    (warning,) = [each for each in recwarn if "shard=True" in str(each.message)]
    assert warning.filename == __file__
