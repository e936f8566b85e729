"""Builds the stand-in driver, works its switches and reads its figures, from any process."""

import atexit
import contextlib
import functools
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import numpy.typing as npt

_SWITCHES = {
    "devices": 2,
    "memory": 1 << 30,
    "exclusive": 0,
    "vmm": 1,
    "can_register": 1,
    "held_pid": 0,
    "held_stream": -1,
    "peers": 1,
    "version": 13000,
    "capturing": 0,
    "hung_pid": 0,
}
_FIGURES = ("contexts", "allocated", "mapped", "waiting", "pinned", "waits", "broken_captures")


@functools.cache
def library_directory() -> str:
    directory = tempfile.mkdtemp(prefix="standin-")
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    source = Path(__file__).with_name("libcuda.c")
    flags = ["-O1", "-shared", "-fPIC", "-pthread", "-Wl,-soname,libcuda.so.1", "-Wl,-Bsymbolic"]
    subprocess.run(["cc", *flags, "-o", f"{directory}/libcuda.so.1", source, "-ldl"], check=True)
    return directory


class Card:
    """The stand-in's GPUs, shared by every process that has `environment()`."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    @classmethod
    def create(cls, directory: Path) -> "Card":
        directory.mkdir(exist_ok=True)
        np.array(list(_SWITCHES.values()), np.int64).tofile(directory / "switches")
        return cls(directory)

    @classmethod
    def current(cls) -> "Card":
        """The one that this process was started on."""
        return cls(Path(os.environ["CUDA_STANDIN"]))

    def environment(self) -> dict[str, str]:
        """The whole environment for a subprocess."""
        inherited = {k: v for k, v in os.environ.items() if k != "CUDA_VISIBLE_DEVICES"}
        libraries = [library_directory(), os.environ.get("LD_LIBRARY_PATH")]
        return inherited | {
            "CUDA_STANDIN": str(self.directory),
            "LD_LIBRARY_PATH": os.pathsep.join(filter(None, libraries)),
            "KVIKIO_COMPAT_MODE": "ON",
            "JAX_PLATFORMS": "cpu",
        }

    def set(self, **switches: int) -> None:
        """Change `memory` (bytes, for each process), `exclusive`, `vmm`, `can_register` or `peers`.

        `capturing` names a process that is capturing a graph, and `hung_pid` one in which CUDA
        never starts. A process reads `devices` and `version` just once, at its first use of CUDA.
        """
        values = np.memmap(self.directory / "switches", np.int64, "r+")
        for name, value in switches.items():
            values[list(_SWITCHES).index(name)] = value

    @contextlib.contextmanager
    def hold(self, pid: int = -1, stream: int = -1) -> Iterator[None]:
        """Keep queued copies and events from ending: everywhere, or in one process or stream."""
        self.set(held_stream=stream, held_pid=pid)
        try:
            yield
        finally:
            self.set(held_pid=0)

    def contexts(self, pid: int | None = None) -> int:
        """The contexts of one process, or of all that live. The other figures go likewise."""
        return self._total("contexts", pid)

    def allocated(self, pid: int | None = None) -> int:
        """Device bytes that a process created and still holds."""
        return self._total("allocated", pid)

    def mapped(self, pid: int | None = None) -> int:
        """Device bytes that a process can reach, whoever created them."""
        return self._total("mapped", pid)

    def waiting(self, pid: int | None = None) -> int:
        """Threads that are blocked on held work."""
        return self._total("waiting", pid)

    def pinned(self, pid: int | None = None) -> int:
        """Page-locked bytes that the driver has allocated, with the C library's rounding."""
        return self._total("pinned", pid)

    def waits(self, pid: int | None = None) -> int:
        """Calls so far that wait for queued work."""
        return self._total("waits", pid)

    def broken_captures(self, pid: int | None = None) -> int:
        return self._total("broken_captures", pid)

    def registered(self, pid: int | None = None) -> list[tuple[int, int]]:
        """The pointer and size of each page-locked range."""
        tables = [figures[len(_FIGURES) :].reshape(-1, 2) for figures in self._figures(pid)]
        return [(start, size) for table in tables for start, size in table.tolist() if size]

    def _total(self, name: str, pid: int | None) -> int:
        index = _FIGURES.index(name)
        return sum(int(figures[index]) for figures in self._figures(pid) if figures.size)

    def _figures(self, pid: int | None) -> Iterator[npt.NDArray[np.int64]]:
        for path in self.directory.glob(f"process-{pid or '*'}"):
            if os.path.exists(f"/proc/{path.name.removeprefix('process-')}"):
                yield np.fromfile(path, np.int64)


def until(condition: Callable[[], object], seconds: float = 60) -> None:
    """Wait for something that another thread or process is about to do."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.001)
