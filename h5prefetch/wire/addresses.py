"""Where daemons listen."""

import contextlib
import fcntl
import hashlib
import os
import stat
import struct
import sys

from h5prefetch import __version__
from h5prefetch.errors import AccessError, ConfigError

SYSTEM_SOCKET = "/run/h5prefetch/daemon.sock"
_MAX_PATH_BYTES = 107 - len(".fd")
_SETTINGS = ("CONFIG", "HOST_CACHE", "DISK_CACHE", "CACHE_DIR")
_LAUNCHERS = (
    ("TORCHELASTIC_RUN_ID", "MASTER_ADDR", "MASTER_PORT"),
    ("SLURM_JOB_ID", "SLURM_STEP_ID"),
    ("MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE"),
    ("PMIX_NAMESPACE",),
)


def side_socket(path: str) -> str:
    return path + ".fd"


def lock_file(path: str) -> str:
    return path + ".lock"


def take_lock(path: str) -> int | None:
    """A descriptor that holds the lock of this socket, or None if another has it."""
    name = lock_file(path)
    while True:
        fd = os.open(name, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        try:
            _lock(fd)
            # A daemon that was just leaving may have removed the file that is now locked.
            with contextlib.suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(fd), os.stat(name)):
                    return fd
        except BlockingIOError:
            os.close(fd)
            return None
        except BaseException:
            os.close(fd)
            raise
        os.close(fd)


def _lock(fd: int) -> None:
    """Some file systems refuse one kind of lock, or both. A daemon probes the socket as well."""
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise
    except OSError:
        try:
            fcntl.fcntl(fd, fcntl.F_OFD_SETLK, struct.pack("hhqqq", fcntl.F_WRLCK, 0, 0, 0, 0))
        except BlockingIOError:
            raise
        except OSError:
            pass


def remove_lock(path: str, fd: int) -> None:
    with contextlib.suppress(OSError):
        os.unlink(lock_file(path))
    os.close(fd)


def checked(path: "str | os.PathLike[str]") -> str:
    """An absolute socket path that is short enough to bind."""
    path = os.path.abspath(os.path.expanduser(os.fsdecode(path).removeprefix("ipc://")))
    if len(os.fsencode(path)) > _MAX_PATH_BYTES:
        raise ConfigError(
            f"the socket path {path} is {len(os.fsencode(path))} bytes long, and at most "
            f"{_MAX_PATH_BYTES} fit in a Unix socket's address; choose a shorter one"
        )
    return path


def private_directory() -> str:
    """Not under TMPDIR, which may be long, shared between nodes, or different for each rank."""
    return f"/tmp/h5prefetch-{os.geteuid()}"


def user_socket() -> str:
    runtime = os.environ.get("XDG_RUNTIME_DIR")
    directory = os.path.join(runtime, "h5prefetch") if runtime else private_directory()
    return os.path.join(directory, "daemon.sock")


def private_socket(process_job: str, launched: bool = True) -> str:
    """The same for all ranks of a launched job, and different for other jobs and settings."""
    job: list[str | None] = [process_job]
    for names in _LAUNCHERS if launched else ():
        if all(name in os.environ for name in names):
            job = [os.environ[name] for name in names]
            break
    job += [os.environ.get(f"H5PREFETCH_{name}") for name in _SETTINGS]
    text = ascii((job, sys.prefix, __version__))
    digest = hashlib.blake2b(text.encode(), digest_size=8).hexdigest()
    return os.path.join(private_directory(), f"job-{digest}.sock")


def is_own_directory(path: str) -> bool:
    """Whether nobody else could have put a socket there. Anyone can make a directory in /tmp."""
    try:
        found = os.lstat(path)
    except OSError:
        return False
    return stat.S_ISDIR(found.st_mode) and found.st_uid == os.geteuid() and not found.st_mode & 0o22


def make_private_directory() -> None:
    path = private_directory()
    try:
        os.makedirs(path, 0o700, exist_ok=True)
    except OSError as error:
        raise AccessError(f"cannot make {path} for the daemon's socket: {error.strerror}") from None
    if not is_own_directory(path):
        raise AccessError(
            f"{path} belongs to someone else or is open to others; remove it, or run h5prefetchd "
            "with --socket and set H5PREFETCH_SOCKET"
        )
