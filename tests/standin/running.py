"""Runs a test's body in a new process, since the driver is chosen when a process starts."""

import contextlib
import functools
import inspect
import os
import pickle
import re
import runpy
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import pytest

from standin.card import Card

Test = Callable[..., None]
_MAIN = "from standin.running import main; main()"
_SKIPPED = 77

cleanup = contextlib.ExitStack()
"""Unwound when a test's body ends, since its process has no fixtures."""


def on_standin(test: Test) -> Test:
    """Run the test on a new stand-in, which a parameter named `card` receives.

    Its other arguments, fixtures and parameters alike, must pickle.
    """
    return _isolated(test, ["standin"])


def on_both(test: Test) -> Test:
    """Run the test on the stand-in, and again, marked `gpu`, on a real GPU with `card=None`."""
    return _isolated(test, ["standin", "real"])


def on_gpu(test: Test) -> Test:
    """Run the test, marked `gpu`, in a process of its own on a real GPU, since it needs kernels."""
    rehearsal = pytest.mark.skipif("CUDA_STANDIN" in os.environ, reason="it needs kernels")
    return rehearsal(_isolated(test, ["real"]))


def spawn(
    function: Callable[..., None],
    *arguments: Any,
    env: Mapping[str, str] | None = None,
    **options: Any,
) -> "subprocess.Popen[bytes]":
    """Start a module-level function in a new process. `options` are those of `Popen`."""
    body = inspect.unwrap(function)
    call = pickle.dumps((body.__code__.co_filename, body.__name__, arguments))
    environment = dict(os.environ if env is None else env)
    paths = [str(Path(__file__).parents[1]), environment.get("PYTHONPATH")]
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    command = [sys.executable, "-X", "faulthandler", "-c", _MAIN, call.hex()]
    return subprocess.Popen(command, env=environment, **options)


def main() -> None:
    file, name, arguments = pickle.loads(bytes.fromhex(sys.argv[1]))
    try:
        with cleanup:
            inspect.unwrap(runpy.run_path(file)[name])(*arguments)
    except pytest.skip.Exception as skip:
        print(skip)
        sys.exit(_SKIPPED)


@functools.cache
def why_no_gpu() -> str:
    """Empty if there is a GPU. Another process looks, so that this one can still fork."""
    look = "from h5prefetch.gpu.cuda import Gpu; Gpu.at(0)"
    result = subprocess.run([sys.executable, "-c", look], capture_output=True, text=True)
    return result.stderr.strip() if result.returncode else ""


def _need_gpu(config: pytest.Config) -> None:
    """Only a plain lack of one is a reason to skip, and not even that under `-m gpu`."""
    if reason := why_no_gpu():
        last = reason.rpartition("\n")[2]
        if config.option.markexpr != "gpu" and re.search("no GPU (can be used|is visible)", last):
            pytest.skip(last)
        pytest.fail(f"this test needs a GPU:\n{reason}", pytrace=False)


def _isolated(test: Test, drivers: list[str]) -> Test:
    names = list(inspect.signature(test).parameters)

    @functools.wraps(test)
    def run(driver: str, pytestconfig: pytest.Config, **given: Any) -> None:
        if driver == "real":
            _need_gpu(pytestconfig)
        with tempfile.TemporaryDirectory(prefix="card-") as directory:
            card = Card.create(Path(directory)) if driver == "standin" else None
            arguments = [card if name == "card" else given[name] for name in names]
            _run(test, arguments, card.environment() if card else None)

    wanted = ["driver", "pytestconfig", *(name for name in names if name != "card")]
    kind = inspect.Parameter.KEYWORD_ONLY
    vars(run)["__signature__"] = inspect.Signature([inspect.Parameter(n, kind) for n in wanted])
    cases = [pytest.param(d, marks=[pytest.mark.gpu] if d == "real" else []) for d in drivers]
    return pytest.mark.parametrize("driver", cases)(run)


def _run(test: Test, arguments: list[Any], env: Mapping[str, str] | None) -> None:
    # A file, because a pipe would stay open for as long as any process that the test started.
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = spawn(test, *arguments, env=env, stdout=log, stderr=log)
        try:
            code = process.wait()
        finally:
            process.kill()
            process.wait()
            log.seek(0)
            output = log.read()
            if process.returncode != 1:  # Otherwise it is in the failure below.
                print(output, end="")
    if code == _SKIPPED:
        pytest.skip(output.strip())
    if code:
        pytest.fail(f"the test's process ended with {code}:\n{output}", pytrace=False)
