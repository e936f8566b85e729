"""Runs the GPU tests and the benchmark with this interpreter and no network, into one report.

    make gpu-wheels                 # where there is a network
    python3 tests/gpu/offline.py    # on the GPU machine

It changes nothing of the interpreter's environment: wheels that it lacks are unpacked into a
temporary folder. The exit status is 0 only if there is a GPU, and every step passed.
"""

import argparse
import contextlib
import importlib.metadata
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
MOST_BYTES = 40 << 20
ALL_SECONDS, TEST_SECONDS = 525, 220
LAST_FIGURE_SECONDS = 30
TESTS = ["tests/gpu", "tests/writing/test_device_batches.py"]

DESCRIBE = """
import importlib.metadata, os, platform
from h5prefetch.gpu import driver
from h5prefetch.gpu.cuda import Gpu
from h5prefetch.system import memory
from h5prefetch.system import machine
from h5prefetch.storage import kvikio_library
import h5prefetch.cli.daemon, h5py, imagecodecs
print(platform.platform(), "Python", platform.python_version(), machine.cores(), "cores")
print("windows:", memory.shared_segment_type().__name__)
print("GPUDirect Storage driver:", kvikio_library.may_have_gds())
wanted = ("torch", "cupy", "jax", "kvikio", "cuda-bindings", "numpy", "h5py")
found = {(each.name or "").lower(): each.version for each in importlib.metadata.distributions()}
print(", ".join(f"{name} {found[name]}" for name in sorted(found) if name.startswith(wanted)))
print("CUDA", driver.call("cuDriverGetVersion"), Gpu.all())
print(Gpu.at(0).call("cuMemGetInfo")[0] >> 20, "MiB free")
"""


class Report:
    """Written as it goes, so that a run which is cut short leaves what it had."""

    def __init__(self, path: Path, environment: dict[str, str]) -> None:
        self.path, self._environment = path, environment
        self._deadline, self.failed = time.monotonic() + ALL_SECONDS, []
        path.write_text("")

    @property
    def left(self) -> float:
        return self._deadline - time.monotonic()

    def say(self, text: str) -> None:
        print(text, flush=True)
        with self.path.open("a") as file:
            print(text, file=file)

    def step(self, title: str, seconds: float, *arguments: str, fence: str = "```") -> bool:
        """Run this interpreter. Whatever it has started ends with it."""
        self.say(f"\n## {title}\n\n{fence}")
        began, start = time.monotonic(), self.path.stat().st_size
        with self.path.open("ab") as file:
            options = {"stdout": file, "stderr": file, "env": self._environment, "cwd": ROOT}
            process = subprocess.Popen([sys.executable, *arguments], process_group=0, **options)
        try:
            verdict = "failed" if process.wait(min(seconds, self.left - 10)) else "passed"
        except subprocess.TimeoutExpired:
            verdict = "ran out of time"
            os.killpg(process.pid, signal.SIGINT)  # So that pytest says what has failed so far.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(10)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        print(self.path.read_bytes()[start:].decode(errors="replace"), end="")
        self.say(f"{fence}\n\n{title}: {verdict}, in {time.monotonic() - began:.0f} s.")
        if verdict != "passed":
            self.failed.append(title)
        return verdict == "passed"


def download(folder: Path, python: str) -> None:
    for wheel in folder.glob("*.whl"):
        wheel.unlink()
    platforms = [f"--platform=manylinux_2_{minor}_x86_64" for minor in range(17, 29)]
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", folder]
    command += ["--only-binary=:all:", f"--python-version={python}", *platforms]
    command += ["--platform=manylinux2014_x86_64", "-r", Path(__file__).with_name("wheels.txt")]
    subprocess.run(command, check=True)
    size = sum(wheel.stat().st_size for wheel in folder.glob("*.whl"))
    print(f"{folder}: {size / (1 << 20):.1f} MiB, for Python {python} on x86-64")
    if size >= MOST_BYTES:
        sys.exit("that is 40 MiB or more; pin smaller releases in tests/gpu/wheels.txt")


def unpack(wheels: Path, site: Path) -> list[str]:
    """Those that the interpreter lacks. It may lack pip too."""
    unpacked = []
    for wheel in sorted(wheels.glob("*.whl")):
        try:
            importlib.metadata.version(name := wheel.name.partition("-")[0])
        except importlib.metadata.PackageNotFoundError:
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(site)
            unpacked.append(name)
    return unpacked


def standin(folder: Path) -> dict[str, str]:
    sys.path.append(str(ROOT / "tests/standin"))  # Not as a package, which would need pytest.
    return importlib.import_module("card").Card.create(folder / "card").environment()


def check(options: argparse.Namespace, folder: Path) -> list[str]:
    """The steps that failed."""
    site, given = folder / "site", standin(folder) if options.rehearse else dict(os.environ)
    paths = os.pathsep.join(map(str, filter(None, [ROOT, given.get("PYTHONPATH"), site])))
    ours = {"PYTHONPATH": paths, "PYTHONUNBUFFERED": "1", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    ours["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    report, rehearsal = Report(options.report, given | ours), "CUDA_STANDIN" in given
    report.say("# h5prefetch on " + ("the stand-in: no figure counts" if rehearsal else "a GPU"))
    report.say(f"\nFrom {options.wheels}: {', '.join(unpack(options.wheels, site)) or 'nothing'}")
    build = ["setup.py", "--quiet", "build_ext", "--inplace", "--force"]
    build += ["--build-temp", str(folder / "build"), "--build-lib", str(folder / "build")]
    if report.step("Build", 120, *build) and report.step("Machine", 130, "-c", DESCRIBE):
        workers = min(6, len(os.sched_getaffinity(0)) // 2)
        tests = ["-m", "pytest", "-m", "gpu", "-q", "-rsP", "--tb=short", "--show-capture=stdout"]
        tests += ["-p", "xdist", "-p", "pytest_timeout"]
        tests += ["-p", "no:cacheprovider", f"--basetemp={folder / 'tests'}", f"-n={workers}"]
        report.step("Tests", TEST_SECONDS, *tests, *TESTS)
        shutil.rmtree(folder / "tests", ignore_errors=True)
        bench = ["-m", "benchmarks.gpu", f"--within={report.left - LAST_FIGURE_SECONDS:.0f}"]
        bench += ["--size=15MiB", "--seconds=0.05"] * rehearsal
        report.step("Benchmark", ALL_SECONDS, *bench, fence="")
    report.say(f"\n**Failed: {', '.join(report.failed)}**" if report.failed else "\n**Passed**")
    return report.failed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--wheels", type=Path, default=ROOT / "gpu-wheels")
    parser.add_argument("--report", type=Path, default=ROOT / "gpu-report.md")
    parser.add_argument("--rehearse", action="store_true", help="use the stand-in driver")
    parser.add_argument("--download", metavar="3.12", help="only fill --wheels, for this Python")
    options = parser.parse_args()
    if options.download:
        download(options.wheels, options.download)
        return
    with tempfile.TemporaryDirectory(prefix="h5p-gpu-") as folder:
        sys.exit(bool(check(options, Path(folder))))


if __name__ == "__main__":
    main()
