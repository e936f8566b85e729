"""Which daemon a job's ranks end up with, and what it may use."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from daemons import Daemon, until
from processes import is_alive

import h5prefetch

# Every place where a client looks by default is moved into the test's own folder.
PRELUDE = """
import json, multiprocessing, os, sys, warnings
path, folder = sys.argv[1:3]

def load():
    import h5prefetch
    from h5prefetch.wire import addresses
    addresses.SYSTEM_SOCKET = folder + "/system.sock"
    addresses.private_directory = lambda: folder + "/private"
    return h5prefetch, h5prefetch.Dataset(path, "y")

def daemon():
    from h5prefetch.client.endpoint import Endpoint, fetch_status
    from h5prefetch.wire import addresses
    own = Endpoint.find(None)
    return fetch_status(own.path or addresses.private_socket(own.process_job))
"""
SPAWNER = """
def rank(number, barrier, variables):
    os.environ.update(variables)
    _, data = load()
    assert data[number] == number
    barrier.wait(60)
    os.write(1, b"%d\\n" % sum(name.endswith(".sock") for name in os.listdir(folder + "/private")))
    barrier.wait(60)

if __name__ == "__main__":
    variables = json.loads(sys.argv[4])
    if variables:
        load()
    context = multiprocessing.get_context(sys.argv[3])
    barrier = context.Barrier(2)
    ranks = [context.Process(target=rank, args=(n, barrier, variables)) for n in range(2)]
    [each.start() for each in ranks]
    [each.join() for each in ranks]
"""
AGREEING = """
import torch.distributed
h5prefetch, data = load()
loaders = [h5prefetch.Loader(data, 4096, True, seed=None, shard=True) for _ in range(2)]
torch.distributed.init_process_group(
    "gloo", init_method=f"file://{folder}/store", rank=int(sys.argv[3]), world_size=2
)
print(json.dumps([next(iter(each)).tolist() for each in loaders]), flush=True)
torch.distributed.barrier()
"""
OTHER_VERSION = "from h5prefetch.wire import protocol; protocol.VERSION += 1"


@pytest.fixture
def start(run_script, id_path, folder):
    def start(code, *arguments, **env):
        env = {"XDG_RUNTIME_DIR": str(folder)} | env
        return run_script(PRELUDE + code, id_path, folder, *arguments, env=env)

    yield start
    until(lambda: not list(folder.glob("private/*.sock")), "the private daemons to end")


@pytest.mark.parametrize(
    ("method", "variables"),
    [
        ("spawn", {}),
        ("forkserver", {}),
        ("spawn", {"MASTER_ADDR": "node", "MASTER_PORT": "1", "WORLD_SIZE": "2"}),
    ],
)
def test_spawned_ranks_share_one_daemon(id_path, folder, method, variables):
    (folder / "job.py").write_text(PRELUDE + SPAWNER)
    command = [sys.executable, folder / "job.py", id_path, folder, method, json.dumps(variables)]
    env = os.environ | {"XDG_RUNTIME_DIR": str(folder)}
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["1", "1"], done.stderr
    assert done.stderr.count("private daemon") == 1
    until(lambda: not os.listdir(folder / "private"), "the daemon to end")


def test_ranks_that_only_know_their_number_share_one_daemon(start):
    code = "load(); print(daemon().pid, flush=True); sys.stdin.read()"
    ranks = [start(code, PMI_RANK=str(rank), PMI_SIZE="2") for rank in range(2)]
    assert len({rank.line() for rank in ranks}) == 1
    assert "".join(rank.finish()[1] for rank in ranks).count("private daemon") == 1


def test_ranks_agree_on_drawn_seeds_through_torch(start):
    ranks = [start(AGREEING, rank, GLOO_SOCKET_IFNAME="lo") for rank in range(2)]
    shares = [json.loads(rank.finish()[0]) for rank in ranks]
    first, second = (one + other for one, other in zip(*shares, strict=True))
    assert first != second
    assert sorted(first) == sorted(second) == list(range(4096))


@pytest.mark.parametrize("launcher", ["srun", "other", None])
def test_a_ranks_confinement_is_not_the_daemons_but_a_lone_jobs_is(start, launcher):
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < 2:
        pytest.skip("needs two cores")
    variables, expected = {
        "srun": (
            {"SLURM_PROCID": "0", "SLURM_NTASKS": "2", "SLURM_CPU_BIND_TYPE": "mask_cpu:"}
            | {"SLURM_CPU_BIND_LIST": ",".join(hex(1 << core) for core in cores[:2])},
            cores[:2],
        ),
        "other": ({"RANK": "0", "WORLD_SIZE": "2"}, cores),
        None: ({}, cores[:1]),
    }[launcher]
    code = f"os.sched_setaffinity(0, {cores[:1]})\nload(); print(daemon().pid, flush=True); input()"
    job = start(code, CUDA_VISIBLE_DEVICES="3", **variables)
    pid = int(job.line())
    assert sorted(os.sched_getaffinity(pid)) == expected
    confined = b"CUDA_VISIBLE_DEVICES=3" in Path(f"/proc/{pid}/environ").read_bytes()
    assert confined == (launcher is None)
    job.go()
    job.finish()
    until(lambda: not is_alive(pid))


class OtherDaemon(Daemon):
    def answers(self):
        return "serving on" in self.log


def install(daemon, folder):
    for suffix in ("", ".fd"):
        (folder / f"system.sock{suffix}").unlink(missing_ok=True)
        (folder / f"system.sock{suffix}").symlink_to(daemon.socket + suffix)


@pytest.mark.parametrize("upgraded_later", [False, True])
def test_a_service_of_another_version_is_passed_over_unless_it_is_named(
    start, folder, id_path, daemon, monkeypatch, upgraded_later
):
    code = """
warnings.simplefilter("always")
h5prefetch, data = load()
print(flush=True); input()
print(len(list(h5prefetch.Loader(data, 1024))), len(load()[1]), daemon().private)
"""
    monkeypatch.delenv("H5PREFETCH_SOCKET")
    with contextlib.closing(OtherDaemon(prelude=OTHER_VERSION)) as other:
        install(daemon if upgraded_later else other, folder)
        job = start(code)
        job.line()
        install(other, folder)
        job.go()
        output, errors = job.finish()
        assert output == "4 4096 True"
        assert errors.count("not using the service") == 1, errors
        with pytest.raises(ConnectionError, match="speaks protocol"):
            h5prefetch.Dataset(id_path, "y", socket=other.socket)
