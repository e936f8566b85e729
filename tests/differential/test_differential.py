import subprocess
import sys
from pathlib import Path

import pytest


def run(*arguments):
    command = [sys.executable, Path(__file__).parent, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize("seed", [0, 4, 5])
def test_random_programs_give_what_h5py_gives(seed):
    done = run("--seed", seed, "--programs", 1)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.startswith("1 programs, 50 steps")


def test_a_late_step_fails_its_seed_alone_and_leaves_no_files(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    done = run("--seed", 5, "--programs", 2, "--step-seconds", 0.001)
    assert done.returncode == 1
    assert "--seed 5 --programs 1" in done.stdout
    assert "failing seeds: [5, 6]" in done.stdout
    assert not list(tmp_path.iterdir())
