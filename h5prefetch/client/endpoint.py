"""Finds the daemon to use, starts one if there is none, and finds it again after a restart."""

import contextlib
import glob
import hashlib
import multiprocessing
import os
import time
import warnings
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import TypeVar

from h5prefetch.client import ranks
from h5prefetch.client.spawn import Spawned
from h5prefetch.errors import AccessError, DaemonError, WaitError
from h5prefetch.model.status import Status
from h5prefetch.user.progress import ProgressBar
from h5prefetch.wire import addresses, protocol
from h5prefetch.wire.connection import AbsentError, Connection, VersionError, start_threads

T = TypeVar("T")

PATIENCE_SECONDS = 30.0
"""How long a client waits for a daemon that has gone to come back."""
_START_SECONDS = 120.0
_RETRY_SECONDS = 0.05
_passed_over: set[str] = set()
"""Services of another version that the user has been told of."""


def _process_job() -> str:
    """Names the job of a process that no launcher has named."""
    if multiprocessing.parent_process() is None and ranks.are_several():
        return f"children of {os.getppid()}"
    # Random, and handed down by fork, spawn and forkserver, even from a parent that never uses us.
    family = multiprocessing.current_process().authkey
    return hashlib.blake2b(family, digest_size=8, person=b"h5prefetch").hexdigest()


@dataclass(frozen=True)
class Endpoint:
    """A service's path, or else this job's private daemon. It can be pickled."""

    path: str | None
    process_job: str = field(default_factory=_process_job)
    named: bool = True
    """Whether the user chose `path`, so that no other daemon will do."""

    @classmethod
    def find(cls, socket: "str | os.PathLike[str] | None") -> "Endpoint":
        if given := _given(socket):
            _connect_given(given).close()
            return cls(given)
        # A service would go by its own, and might find other files of the same names.
        has_prefixes = any(os.environ.get(f"HDF5_{n}_PREFIX") for n in ("EXT", "VDS", "EXTFILE"))
        for path in () if has_prefixes else _services():
            # A system service that does not admit this user is no reason to fail.
            try:
                with contextlib.suppress(AbsentError, AccessError):
                    Connection(path).close()
                    return cls(path, named=False)
            except VersionError as error:
                _pass_over(path, error)
        return cls(None)

    def connect(self, timeout: float | None = None) -> Connection:
        """Wait for the daemon, but no longer than `timeout`: what is left of a loader's own."""
        began = time.monotonic()
        patience = _START_SECONDS if self.path is None else PATIENCE_SECONDS
        what, note = ("waiting for", "") if self.path else ("starting", "only once")
        bar = ProgressBar(f"h5prefetch: {what} the daemon", note=note)
        with bar, contextlib.closing(self._attempts(timeout)) as attempts:
            while (connection := next(attempts)) is None:
                bar.tick()
                waited = time.monotonic() - began
                if timeout and waited > timeout:
                    raise WaitError(
                        "the daemon has gone, and none was back within the loader's timeout; "
                        "raise that, or start h5prefetchd again"
                    )
                if waited > patience:
                    raise self.gone()
        return connection

    def _attempts(self, timeout: float | None) -> Generator[Connection | None, None, None]:
        while self.path is not None:
            try:
                yield _attempt(self.path, timeout)
            except VersionError as error:  # It has been upgraded since it was found.
                if self.named:
                    raise
                _pass_over(self.path, error)
                break
            time.sleep(_RETRY_SECONDS)
        addresses.make_private_directory()
        path = addresses.private_socket(self.process_job)
        family = addresses.private_socket(self.process_job, launched=False)
        if path != family and multiprocessing.parent_process() is not None:
            # Spawned ranks set a launcher's variables themselves, perhaps after a daemon is up.
            yield _attempt(path, timeout) or _attempt(family, timeout)
        yield from _private_attempts(path, timeout)

    def ask(self, questions: Callable[[Connection], T]) -> T:
        """Put questions on a new connection, and again if the daemon dies meanwhile."""
        deadline = None
        while True:
            with contextlib.closing(self.connect()) as connection, contextlib.suppress(AbsentError):
                return questions(connection)
            deadline = deadline or time.monotonic() + PATIENCE_SECONDS
            if time.monotonic() > deadline:
                raise self.gone()

    def gone(self) -> DaemonError:
        if self.path is None:
            return DaemonError(
                "this job's daemon keeps dying or cannot start; if it runs out of memory, lower "
                "H5PREFETCH_HOST_CACHE, and if out of threads, raise `ulimit -u`. To see its log, "
                "run h5prefetchd yourself"
            )
        return DaemonError(
            f"the daemon on {self.path} has gone and has not come back; start h5prefetchd again, "
            "and see its log for why it ended"
        )


def fetch_status(socket: str | None) -> Status:
    """From the given daemon, else a service, else this user's newest private one."""

    def ask(connection: Connection) -> Status:
        with contextlib.closing(connection):
            return connection.request(protocol.GetStatus(), protocol.Report, timeout=30).status

    given, refusal = _given(socket), None
    for path in [given] if given else [*_services(), *_private_daemons()]:
        try:
            with contextlib.suppress(AbsentError):
                return ask(_connect_given(path) if given else Connection(path))
        except (AccessError, VersionError) as error:
            refusal = error
    raise refusal or DaemonError(
        "no daemon is running; start h5prefetchd, or name its socket with --socket"
    )


def _pass_over(path: str, error: VersionError) -> None:
    if path not in _passed_over:
        _passed_over.add(path)
        message = f"not using the service on {path}, so this job shares no cache with it: {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=4)


def _given(socket: "str | os.PathLike[str] | None") -> str | None:
    path = socket or os.environ.get("H5PREFETCH_SOCKET", "").strip()
    return addresses.checked(path) if path else None


def _connect_given(path: str) -> Connection:
    try:
        return Connection(path)
    except AbsentError:
        raise DaemonError(
            f"no daemon answers on {path}; start one with `h5prefetchd --socket {path}`, or leave "
            "out socket= and H5PREFETCH_SOCKET to let one start by itself"
        ) from None


def _services() -> list[str]:
    user = addresses.user_socket()
    own = [user] if addresses.is_own_directory(os.path.dirname(user)) else []
    return [*own, addresses.SYSTEM_SOCKET]


def _private_daemons() -> list[str]:
    directory, started = addresses.private_directory(), {}
    if addresses.is_own_directory(directory):
        for path in glob.glob(f"{directory}/job-*.sock"):
            with contextlib.suppress(FileNotFoundError):
                started[path] = os.stat(path).st_mtime_ns
    return sorted(started, key=started.__getitem__, reverse=True)


def _attempt(path: str, timeout: float | None) -> Connection | None:
    try:
        return Connection(path, timeout)
    except AbsentError:
        return None


def _private_attempts(path: str, timeout: float | None) -> Generator[Connection | None, None, None]:
    """Several ranks may come at once. The one that gets the lock starts the daemon."""
    spawned = None
    with contextlib.ExitStack() as stack:
        while True:
            connection = _attempt(path, timeout)
            if connection and spawned:
                spawned.announce()
            yield connection
            if not (spawned and spawned.is_running()) and (new := _spawn(path)):
                spawned = stack.enter_context(contextlib.closing(new))
            time.sleep(0.005)


def _spawn(path: str) -> Spawned | None:
    start_threads()  # Before the daemon's can use up the user's limit.
    if (lock := addresses.take_lock(path)) is None:
        return None
    try:
        return Spawned(path, lock)
    finally:
        os.close(lock)
