"""The wheel on other Pythons, libraries, kernels and processors: `make test-platforms`."""

import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
JOB = Path(__file__).with_name("job.py")
PYTHONS = ["3.11", "3.12", "3.13", "3.14"]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]

pytestmark = pytest.mark.timeout(900)


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def program(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    source = folder / "source"
    for name in run("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).exists():
            (source / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, source / name)
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", folder, source)
    return next(folder.glob("*.whl"))


@pytest.fixture
def conda(tmp_path, wheel):
    """Makes an environment of conda-forge's Python with the wheel in it, and gives the Python."""
    prefix = tmp_path / "env"

    def create(version, *requirements):
        channel = "--override-channels", "--channel", "conda-forge"
        run(program("micromamba"), "create", "-qyp", prefix, *channel, f"python={version}", "pip")
        python = prefix / "bin" / "python"
        run(python, "-m", "pip", "install", "--no-compile", wheel, *requirements)
        return python

    yield create
    shutil.rmtree(prefix, ignore_errors=True)


def job(*command, folder):
    assert run(*command, JOB, cwd=folder) == "done\n"


def test_the_newest_python_with_the_newest_libraries(conda, tmp_path):
    job(conda(PYTHONS[-1]), folder=tmp_path)


@pytest.mark.parametrize("version", PYTHONS[:-1])
def test_an_older_python(version, conda, tmp_path):
    job(conda(version), folder=tmp_path)


def test_the_oldest_libraries_that_we_claim(conda, tmp_path):
    oldest = [each.replace(">=", "==") for each in PROJECT["dependencies"]]
    job(conda(PYTHONS[0], *oldest), folder=tmp_path)


def test_gvisor(tmp_path):
    rights = [] if os.geteuid() == 0 else ["--rootless"]
    options = "--network=none", "--ignore-cgroups", f"--root={tmp_path}", *rights
    job(program("runsc"), *options, "do", sys.executable, folder=tmp_path)
