"""Starts a private daemon. One rank does, but it gets the cores and GPUs of them all."""

import contextlib
import fcntl
import multiprocessing
import os
import subprocess
import sys
import threading

from h5prefetch.client import ranks
from h5prefetch.errors import MORE_THREADS, ConfigError, DaemonError
from h5prefetch.system import libc
from h5prefetch.user import progress
from h5prefetch.wire import addresses

# The daemon runs this very copy of the package, wherever it was imported from.
_BOOTSTRAP = """\
import importlib.machinery, importlib.util, sys
split = sys.argv.index("h5prefetchd")
home, *sys.path[:] = sys.argv[1:split]
spec = importlib.machinery.PathFinder.find_spec("h5prefetch", [home])
sys.modules["h5prefetch"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["h5prefetch"])
from h5prefetch.cli.daemon import main
main(sys.argv[split + 1 :])
"""
_HOME = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))


class Spawned:
    def __init__(self, path: str, lock: int) -> None:
        """The daemon inherits `lock`, so that no other rank starts one while it is loading."""
        self._path = path
        # Not our stderr: whoever reads that to its end would have to wait for the daemon too.
        self._output = os.fdopen(libc.memory_file("h5prefetchd-log"), "rb")
        # Where this process has closed its standard streams, the lock may have one's number.
        inherited = fcntl.fcntl(lock, fcntl.F_DUPFD_CLOEXEC, 3)
        arguments = ["h5prefetchd", "--socket", path, "--private", str(os.getpid()), str(inherited)]
        if (cores := _cores()) != os.sched_getaffinity(0):
            arguments += ["--cores", *map(str, sorted(cores))]
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _BOOTSTRAP, _HOME, *_module_path(), *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=self._output,
                env=_environment(),
                pass_fds=[inherited],
                start_new_session=True,  # Ctrl-C in a notebook must not take the cache with it.
            )
        except OSError as error:
            self._output.close()
            raise DaemonError(f"cannot start h5prefetchd with {sys.executable}: {error}") from None
        finally:
            os.close(inherited)
        reaper = threading.Thread(target=self._process.wait, name="h5prefetch-reaper", daemon=True)
        try:
            reaper.start()
        except RuntimeError:
            self._process.kill()
            self._process.wait()
            self._output.close()
            raise DaemonError(f"this process cannot start a thread; {MORE_THREADS}") from None

    def is_running(self) -> bool:
        """False if it was killed, or gave way to another daemon. Raises if it could not start."""
        code = self._process.returncode
        if code is None:
            return True
        self._output.seek(0)
        output = self._output.read().decode(errors="replace").strip()
        if code <= 0 or "is already running" in output:
            return False
        if (lock := addresses.take_lock(self._path)) is not None:
            addresses.remove_lock(self._path, lock)
        kind = ConfigError if code == os.EX_CONFIG else DaemonError
        raise kind(f"the daemon could not start: {output or f'exit status {code}'}")

    def announce(self) -> None:
        if self._process.returncode is None:
            progress.tell(
                "h5prefetch: no service is running, so this job has started a private daemon "
                f"(pid {self._process.pid}, {self._path})"
            )

    def close(self) -> None:
        self._output.close()


def _module_path() -> list[str]:
    """Ours, with the working and the script's folder last, so that they hide no library."""
    folders = [folder for folder in sys.path if isinstance(folder, str)]
    script = getattr(sys.modules.get("__main__"), "__file__", None) or "."
    with contextlib.suppress(FileNotFoundError):
        last = os.getcwd(), os.path.dirname(os.path.realpath(script))
        folders = sorted(map(os.path.abspath, folders), key=lambda f: os.path.realpath(f) in last)
    return list(filter(os.path.isabs, folders))


def _cores() -> set[int]:
    """The job's on this node. The kernel holds the daemon to its cgroup whatever this says."""
    own = os.sched_getaffinity(0)
    return own | (_slurm_cores() or _launcher_cores()) if _has_siblings() else own


def _environment() -> dict[str, str]:
    """Clients name GPUs by UUID, and the daemon uses no others, so it may see them all."""
    variables = dict(os.environ)
    visible = variables.get("CUDA_VISIBLE_DEVICES", "")
    local_ranks = variables.get("LOCAL_WORLD_SIZE", "")
    # A list with a GPU for each rank is the job's, and settings may count on its numbering.
    whole = local_ranks.isdecimal() and len(visible.split(",")) >= int(local_ranks)
    # A MIG instance can only be reached by naming it.
    if _has_siblings() and not whole and "MIG-" not in visible:
        variables.pop("CUDA_VISIBLE_DEVICES", None)
    return variables


def _has_siblings() -> bool:
    return ranks.are_several() or multiprocessing.parent_process() is not None


def _slurm_cores() -> set[int]:
    """`srun` lists the binding of every task on the node."""
    kind = os.environ.get("SLURM_CPU_BIND_TYPE", "")
    items = [each.partition("*")[0] for each in os.getenv("SLURM_CPU_BIND_LIST", "").split(",")]
    with contextlib.suppress(ValueError):
        if kind.startswith("map_cpu"):
            return {int(each, 16 if each.startswith("0x") else 10) for each in items}
        if kind.startswith("mask_cpu"):
            masks = [int(each, 16) for each in items]
            return {n for mask in masks for n in range(mask.bit_length()) if mask >> n & 1}
    return set()


def _launcher_cores() -> set[int]:
    """A launcher divides its own cores between its ranks."""
    try:
        return os.sched_getaffinity(os.getppid())
    except OSError:
        return set()
