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
PIP = sys.executable, "-m", "pip"
BUILT = shutil.ignore_patterns("*.so", "__pycache__")
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]

pytestmark = pytest.mark.timeout(900)


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def program(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


def build(folder, **variables):
    """From a copy, so that nothing that was built before gets in."""
    source = folder / "source"
    shutil.copytree(ROOT / "h5prefetch", source / "h5prefetch", ignore=BUILT)
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / name, source)
    run(*PIP, "wheel", "--no-deps", "-w", folder, source, env=os.environ | variables)
    return next(folder.glob("*.whl"))


def create_environment(prefix, *arguments):
    channel = "--override-channels", "--channel", "conda-forge"
    run(program("micromamba"), "create", "-qyp", prefix, "--no-pyc", *channel, *arguments)
    return prefix / "bin" / "python"


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    return build(tmp_path_factory.mktemp("wheel"))


@pytest.fixture
def conda(tmp_path, wheel):
    """Makes an environment of conda-forge's Python with the wheel in it, and gives the Python."""
    prefix = tmp_path / "env"

    def create(version, *requirements):
        python = create_environment(prefix, f"python={version}", "pip")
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


def test_aarch64_under_emulation(tmp_path):
    qemu, compiler = program("qemu-aarch64"), program("aarch64-linux-gnu-gcc")
    prefix = tmp_path / "env"
    real = create_environment(prefix, "--platform=linux-aarch64", "python=3.12")
    wheel = build(
        tmp_path,
        CC=compiler,
        CFLAGS=f"-I{prefix}/include/python3.12",
        LDSHARED=f"{compiler} -shared",
        _PYTHON_HOST_PLATFORM="linux-aarch64",
    )
    tags = "linux", "manylinux2014", "manylinux_2_28"
    theirs = "--python-version=3.12", *(f"--platform={tag}_aarch64" for tag in tags)
    target = prefix / "lib/python3.12/site-packages"
    run(*PIP, "install", "--no-compile", "--only-binary=:all:", *theirs, "-t", target, wheel)
    # The daemon and its workers are started as `sys.executable`, which must be the emulator too.
    python = real.with_name("emulated")
    python.write_text(f'#!/bin/sh\nexec {qemu} -L /usr/aarch64-linux-gnu -0 "$0" {real} "$@"\n')
    python.chmod(0o755)
    job(python, folder=tmp_path)
    shutil.rmtree(prefix)


def test_without_a_compiler_the_install_names_the_remedy(tmp_path):
    with pytest.raises(AssertionError, match="apt install gcc"):
        build(tmp_path, CC="no-such-compiler")
