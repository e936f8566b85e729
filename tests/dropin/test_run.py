"""`h5prefetch run`, and what importing the package needs."""

import os
import subprocess
import sys

import pytest
from dropin_classes import ROWS

import h5prefetch

PROGRAM = """
import os, sys
assert not {"torch", "h5py", "numpy"} & set(sys.modules), "a script may set their variables first"
from torch.utils.data import DataLoader
from dropin_classes import InInit

loader = DataLoader(InInit(sys.argv[1]), 8, True, num_workers=1)
for _ in range(2):
    total = sum(rows[:, 0].sum().item() for rows, _ in loader)
print(__name__, total, sys.argv[2:], getattr(sys, "customised", False))
sys.exit(int(os.environ.get("STATUS", 0)))
"""
TOTAL = float(sum(range(1, ROWS * 1024, 1024)))
SUMMARY = "192 h5py reads, 100% served, "


@pytest.fixture
def run(tmp_path):
    (tmp_path / "train.py").write_text(PROGRAM)
    (site := tmp_path / "site").mkdir()
    (site / "sitecustomize.py").write_text("import sys; sys.customised = True")

    def run(*arguments, **env):
        env = os.environ | {"PYTHONPATH": os.pathsep.join([str(site), *sys.path]), **env}
        command = [sys.executable, "-m", *map(str, arguments)]
        return subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True)

    return run


def test_a_script_runs_as_under_python_with_one_private_daemon_for_all_epochs(run, h5, request):
    done = run("h5prefetch", "run", "train.py", h5, "-m", "--", "--help", STATUS="3")
    assert done.stdout == f"__main__ {TOTAL} ['-m', '--', '--help'] True\n", done.stderr
    assert done.returncode == 3
    assert done.stderr.count("private daemon") == 1
    assert f"h5prefetch: {SUMMARY}9" in done.stderr
    assert "h5prefetch: the loop waited for data for " in done.stderr
    pasted = {"daemon": request.getfixturevalue("daemon")}
    exec(done.stderr.partition("class read:\n")[2], pasted)
    assert len(pasted["data"]) == ROWS


def test_a_module_runs_without_foresight(run, h5, daemon):
    done = run("h5prefetch", "run", "--no-foresight", "-m", "train", h5, "--", "--x")
    assert done.stdout == f"__main__ {TOTAL} ['--', '--x'] True\n", done.stderr
    assert f"{SUMMARY}0% prefetched" in done.stderr


def test_under_torchrun_the_ranks_share_a_daemon_and_each_reports(run, h5):
    where = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    launcher = "torch.distributed.run", "--nproc-per-node=2", *where
    done = run(*launcher, "-m", "h5prefetch", "run", "train.py", h5)
    assert done.stdout.count(str(TOTAL)) == 2, done.stderr
    assert done.stderr.count("private daemon") == 1
    assert all(f"rank {rank}: {SUMMARY}" in done.stderr for rank in range(2))


def test_it_asks_for_a_program(run):
    assert "name the program" in run("h5prefetch", "run").stderr


def test_only_the_loader_itself_needs_torch(run_script):
    assert "DataLoader" not in h5prefetch.__all__
    script = """
        import sys
        sys.modules["torch"] = None
        from h5prefetch import *
        try:
            from h5prefetch import DataLoader
        except ImportError as error:
            print(error)
        """
    assert "needs torch" in run_script(script).finish()[0]
