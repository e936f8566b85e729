"""Subprocesses that run h5py for the daemon.

h5py has one lock for a whole process, and a damaged file can crash it, so the daemon never imports
it. This module stays light to import, so that a worker can start while the daemon is loading.

Each worker has a keeper thread that starts it, waits for its end and reaps it. The kernel kills a
worker when that thread is gone, which ties it to the daemon even under `kill -9`.
"""

import contextlib
import errno
import mmap
import os
import signal
import socket
import subprocess
import sys
import threading

import msgspec

from h5prefetch.errors import BudgetError, DaemonError, DamagedError, Error, Failure
from h5prefetch.hdf5.requests import (
    BUFFER_BYTES,
    HEADER,
    TOO_LARGE,
    Frame,
    Request,
    Use,
    reply_to,
    subject,
)
from h5prefetch.model import limits
from h5prefetch.system import libc

_ATTEMPTS = 3

# The package comes from the daemon's own copy, and its __init__ is not run: a worker has no use
# for the client that it imports.
_BOOTSTRAP = """\
import importlib.machinery, importlib.util, sys
channel, buffer, parent, home, *sys.path[:] = sys.argv[1:]
spec = importlib.machinery.PathFinder.find_spec("h5prefetch", [home])
sys.modules["h5prefetch"] = importlib.util.module_from_spec(spec)
from h5prefetch.hdf5.worker.main import main
main(int(channel), int(buffer), int(parent))
"""
_ENVIRONMENT = {
    "HDF5_USE_FILE_LOCKING": "FALSE",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}


class _Worker:
    """One process. Only the thread that has taken it from the pool may talk to it."""

    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair()
        try:
            with theirs, open(libc.memory_file("h5prefetch-worker"), "r+b", 0) as buffer:
                buffer.truncate(BUFFER_BYTES)
                self.buffer = mmap.mmap(buffer.fileno(), BUFFER_BYTES)
                self.process = _launch(theirs.fileno(), buffer.fileno())
        except BaseException:
            self._socket.close()
            raise
        self._input = self._socket.makefile("rb", buffering=1 << 16)
        self.reusable = False

    def ask(self, message: bytes, most: int) -> tuple[list[bytes], bytes]:
        self.reusable = False
        self._send(Frame.DATA, message)
        return self.answer(most)

    def answer(self, most: int = 0) -> tuple[list[bytes], bytes]:
        """The frames of an answer, and the failure that ended it, if any."""
        frames: list[bytes] = []
        while True:
            kind, length = HEADER.unpack(self._receive(HEADER.size))
            if kind == Frame.QUESTION and length <= most:
                self._reply(self._receive(length))
                continue
            if (most := most - length) < 0:
                raise BudgetError(TOO_LARGE)
            frame = self._receive(length)
            if kind != Frame.DATA:
                self.reusable = kind == Frame.END
                return frames, frame
            frames.append(frame)

    def discard(self) -> None:
        self.process.kill()
        self._input.close()
        self._socket.close()
        with contextlib.suppress(BufferError):  # The last array over it will unmap it.
            self.buffer.close()

    def _reply(self, question: bytes) -> None:
        try:
            kind, reply = Frame.DATA, reply_to(question)
        except Error as error:
            kind, reply = Frame.END, msgspec.msgpack.encode(Failure.of(error))
        self._send(kind, reply)

    def _send(self, kind: Frame, message: bytes) -> None:
        self._socket.sendall(HEADER.pack(kind, len(message)) + message, socket.MSG_NOSIGNAL)

    def _receive(self, length: int) -> bytes:
        data = self._input.read(length)
        if len(data) < length:
            raise ConnectionResetError("the worker exited")
        return data


class WorkerPool:
    """Up to `processes` workers, started as calls need them."""

    def __init__(self, processes: int) -> None:
        self.processes = processes
        self.budget = 0
        """The daemon's. A worker, and its answer, may take as much for one request."""
        self._changed = threading.Condition()
        self._keepers: set[threading.Thread] = set()
        self._live: set[_Worker] = set()
        self._idle: list[_Worker] = []
        self._starting = 0
        self._waiting = 0
        self._failed_starts = 0
        self._start_error = ""
        self._closed = False

    def prestart(self, n: int) -> None:
        """Start workers until there are `n`, without waiting for them."""
        with self._changed:
            while not self._closed and len(self._keepers) < min(n, self.processes):
                self._start()

    def call(self, request: Request, use: Use | None = None) -> list[bytes]:
        """The frames of the answer. A worker that dies is replaced, and the request repeated."""
        most = max(self.budget, limits.LEAST_WORKER_BYTES)
        message = msgspec.msgpack.encode((most, request))
        deaths = unread = 0
        # A worker that never read the request died of something else, as all idle ones may have.
        while deaths - min(unread, self.processes) < _ATTEMPTS:
            worker = self._take()
            try:
                frames, failure = worker.ask(message, most)
            except OSError as error:
                deaths += 1
                unread += error.errno in (errno.EPIPE, errno.ECONNRESET)
                worker.process.kill()
                if worker.process.wait() == -signal.SIGPROF:
                    break  # It ran out of processor time, and would again.
                continue
            else:
                if use and not failure:
                    use(frames, worker.buffer)
            finally:
                self._give_back(worker)
            if failure:
                raise msgspec.msgpack.decode(failure, type=Failure).error()
            return frames
        self._check_open()
        raise DamagedError(
            f"HDF5 crashed or made no progress on {subject(request)}. The file is probably "
            "damaged: check it with h5dump, and restore it from a copy"
        )

    def close(self) -> None:
        """End the workers. Calls in progress raise DaemonError."""
        with self._changed:
            self._closed = True
            for worker in self._live:
                worker.process.kill()
            keepers = list(self._keepers)
            self._changed.notify_all()
        for keeper in keepers:
            # A process stuck on a dead file system cannot be killed.
            keeper.join(timeout=5)

    def _check_open(self) -> None:
        if self._closed:
            raise DaemonError("the daemon is shutting down")

    def _take(self) -> _Worker:
        """The first worker to come free, which need not be the one that this call starts."""
        with self._changed:
            give_up = self._failed_starts + _ATTEMPTS
            self._waiting += 1
            try:
                while True:
                    self._check_open()
                    if self._idle:
                        return self._idle.pop()
                    if self._failed_starts < give_up:
                        if self._starting < self._waiting and len(self._keepers) < self.processes:
                            self._start()
                    elif not self._keepers:
                        raise DaemonError(
                            f"cannot start a process for h5py: {self._start_error}. "
                            f"Check that {sys.executable} can import h5py"
                        )
                    self._changed.wait()
            finally:
                self._waiting -= 1

    def _give_back(self, worker: _Worker) -> None:
        with self._changed:
            if worker.reusable and worker in self._live:
                self._idle.append(worker)
                self._changed.notify()
            else:
                worker.discard()

    def _start(self) -> None:
        keeper = threading.Thread(target=self._keep, name="h5prefetch-keeper", daemon=True)
        keeper.start()
        self._keepers.add(keeper)
        self._starting += 1

    def _keep(self) -> None:
        worker, failure = None, ""
        try:
            worker = _Worker()
            with self._changed:
                self._live.add(worker)
                if self._closed:
                    worker.process.kill()
            worker.answer()
        except OSError as error:
            failure = str(error)
        with self._changed:
            self._starting -= 1
            if failure:
                self._failed_starts += 1
                self._start_error = failure
            if worker is not None:
                self._give_back(worker)  # One that never answered is discarded.
        if worker is not None:
            worker.process.wait()
        with self._changed:
            self._live -= {worker}
            if worker in self._idle:
                self._idle.remove(worker)
                worker.discard()
            self._keepers.discard(threading.current_thread())
            self._changed.notify_all()


def _launch(channel: int, buffer: int) -> subprocess.Popen[bytes]:
    home = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
    arguments = [str(channel), str(buffer), str(os.getpid()), home, *_module_path()]
    return subprocess.Popen(
        [sys.executable, "-P", "-c", _BOOTSTRAP, *arguments],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        pass_fds=[channel, buffer],
        cwd="/",
        env=os.environ | _ENVIRONMENT,
        start_new_session=True,  # Ctrl-C is for the daemon, which then ends its workers.
    )


def _module_path() -> list[str]:
    """This process's, with the working directory last so that nothing in it hides a library."""
    with contextlib.suppress(FileNotFoundError):
        cwd = os.getcwd()
        return sorted(map(os.path.abspath, sys.path), key=lambda folder: folder == cwd)
    return [folder for folder in sys.path if os.path.isabs(folder)]
