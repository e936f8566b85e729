"""A client's two sockets to a daemon."""

import contextlib
import functools
import logging
import math
import os
import select
import socket
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import TypeVar

import msgspec
import zmq

from h5prefetch.errors import MORE_THREADS, AccessError, DaemonError, UsageError, WaitError
from h5prefetch.model.sizes import format_size
from h5prefetch.user.progress import TICK_SECONDS, ProgressBar, tell
from h5prefetch.wire import addresses, protocol

T = TypeVar("T", bound=protocol.Message)

HANDSHAKE_SECONDS = 30.0
# Plain integers, since arithmetic on flags is slow.
_NOBLOCK, _EVENTS, _POLLIN = int(zmq.NOBLOCK), int(zmq.EVENTS), int(zmq.POLLIN)
_WAITS: dict[type, tuple[str, str]] = {
    protocol.Describe: ("opening files", "only once"),
    protocol.GetAttributes: ("reading attributes", "only once"),
    protocol.Open: ("preparing to read", "only once"),
    protocol.Verify: ("checking files for changes", "in every epoch"),
}
"""What the user is told of a request that takes long."""
_open: "weakref.WeakSet[Connection]" = weakref.WeakSet()


class AbsentError(Exception):
    """Nothing listens at the address, or what did has gone. Never shown to users as it is."""


class VersionError(DaemonError):
    """A daemon that speaks another protocol."""


class _Version(msgspec.Struct):
    """The one part of a `Hello` that every release shares."""

    version: int


class Connection:
    """For one thread at a time, in the process that made it."""

    def __init__(self, path: str, timeout: float | None = None) -> None:
        self.path = path
        self._handshake_seconds = min(timeout or HANDSHAKE_SECONDS, HANDSHAKE_SECONDS)
        self._pid = os.getpid()
        self._dealer: zmq.Socket[bytes] | None = None
        self._side = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._descriptors: deque[list[int]] = deque()
        """Those that have come ahead of their messages."""
        _open.add(self)
        try:
            self._attach(self._greet())
        except BaseException:
            self.close()
            raise

    def send(self, message: protocol.Request) -> None:
        data = protocol.encode(message)
        if len(data) > protocol.MAX_MESSAGE_BYTES:
            raise UsageError(
                f"a request of {format_size(len(data))} is past the limit of "
                f"{format_size(protocol.MAX_MESSAGE_BYTES)}; use smaller batches or fewer files"
            )
        assert self._dealer is not None
        # When a loop is collected in a cycle, its socket's finalizer may run before its own.
        if not self._dealer.closed:
            self._dealer.send(data, _NOBLOCK)

    def receive(self, timeout: float | None) -> protocol.Reply | None:
        """The next message, or None after `timeout` seconds."""
        dealer = self._dealer
        assert dealer is not None
        deadline = time.monotonic() + timeout if timeout else None
        while not dealer.get(_EVENTS) & _POLLIN:  # type: ignore[operator]
            if timeout == 0:
                return None
            left = None if deadline is None else max(0.0, deadline - time.monotonic()) * 1000
            ready = self._poll.poll(left)
            if not ready:
                return None
            if self._has_hung_up(ready):
                raise AbsentError
        reply = protocol.decode_reply(dealer.recv(_NOBLOCK))
        # ZeroMQ reconnects by itself, so this may be a restarted daemon that does not know us.
        if isinstance(reply, protocol.Failed) and self._has_hung_up(self._poll.poll(0)):
            raise AbsentError
        if isinstance(reply, protocol.Tell):
            _log_once(reply.text, reply.warning)
        return reply

    def request(
        self,
        message: protocol.Request,
        kind: type[T],
        other: Callable[[protocol.Reply], None] | None = None,
        timeout: float | None = None,
    ) -> T:
        """Send a message and wait for its answer. `other` gets whatever else comes meanwhile."""
        self.send(message)
        what, note = _WAITS.get(type(message), ("waiting for the daemon", ""))
        with ProgressBar(f"h5prefetch: {what}", note=note) as bar:
            while not isinstance(reply := self._await(bar, timeout), kind):
                if isinstance(reply, protocol.Failed):
                    raise reply.failure.error()
                if isinstance(reply, protocol.Progress):
                    bar.update(reply.done, reply.total)
                elif other:
                    other(reply)
        return reply

    def receive_descriptor(self) -> int:
        """The descriptor that the daemon sent before the message just received."""
        if not (self._descriptors or self._hear()):
            raise AbsentError
        if not (fds := self._descriptors.popleft()):
            raise DaemonError("this process has too many open files; raise `ulimit -n`")
        return fds[0]

    @contextlib.contextmanager
    def descriptor(self) -> Iterator[int]:
        """As `receive_descriptor`, for the length of the block."""
        fd = self.receive_descriptor()
        try:
            yield fd
        finally:
            os.close(fd)

    def close(self) -> None:
        self._close_side()
        dealer, self._dealer = self._dealer, None
        if dealer is not None and self._pid == os.getpid():
            dealer.close()

    def _await(self, bar: ProgressBar, timeout: float | None) -> protocol.Reply:
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while True:
            left = max(0.0, deadline - time.monotonic())
            if (reply := self.receive(min(left, TICK_SECONDS))) is not None:
                return reply
            if left <= TICK_SECONDS:
                raise self._silent()
            bar.tick()

    def _has_hung_up(self, ready: list[tuple[int, int]]) -> bool:
        """Only a read tells that from a descriptor's coming: gVisor never reports POLLRDHUP."""
        while any(fd == self._side.fileno() for fd, _ in ready):
            if not self._hear():
                return True
            ready = self._poll.poll(0)
        return False

    def _hear(self) -> bool:
        """Take a descriptor from the side socket. False if the daemon has closed that."""
        try:
            data, fds, _, _ = socket.recv_fds(self._side, 1, 1)
        except ConnectionError:
            return False
        for fd in fds:
            os.set_inheritable(fd, False)
        if data:
            self._descriptors.append(fds)
        return bool(data)

    def _close_side(self) -> None:
        self._side.close()
        while self._descriptors:
            for fd in self._descriptors.pop():
                os.close(fd)

    def _greet(self) -> bytes:
        self._side.settimeout(self._handshake_seconds)
        try:
            self._side.connect(addresses.side_socket(self.path))
            data = self._side.recv(1 << 16)
            if not data:
                raise AbsentError
            version = msgspec.msgpack.decode(data, type=_Version).version
            if version == protocol.VERSION:
                hello = msgspec.msgpack.decode(data, type=protocol.Hello)
        except PermissionError:
            raise AccessError(
                f"this user may not connect to {self.path}; ask for one of your groups to be "
                "added to [server] allow_groups, or run a daemon of your own"
            ) from None
        except TimeoutError:
            raise self._silent() from None
        except (OSError, msgspec.DecodeError):
            raise AbsentError from None
        if version != protocol.VERSION:
            raise VersionError(protocol.version_mismatch(protocol.VERSION, version))
        if hello.refusal:
            raise hello.refusal.error()
        return hello.token

    def _attach(self, token: bytes) -> None:
        dealer = self._dealer = _dealer()
        dealer.routing_id, dealer.linger, dealer.sndhwm = token, 0, 0
        dealer.connect(f"ipc://{self.path}")
        self._poll = select.poll()
        self._poll.register(dealer.fileno(), select.POLLIN)
        self._poll.register(self._side, select.POLLIN)
        self.request(
            protocol.Attach(protocol.VERSION), protocol.Done, None, self._handshake_seconds
        )

    def _silent(self) -> WaitError:
        return WaitError(
            f"the daemon on {self.path} does not answer; see that it is not stopped, or restart it"
        )


_contexts: "dict[int, zmq.Context[zmq.Socket[bytes]]]" = {}


def start_threads() -> None:
    """Those of libzmq, which a first connection starts otherwise."""
    _dealer().close()


def _dealer() -> "zmq.Socket[bytes]":
    """From one context for each process, apart from any that the user's code may terminate."""
    pid = os.getpid()
    try:
        if pid not in _contexts:
            _check_threads()
            _contexts[pid] = zmq.Context()
        return _contexts[pid].socket(zmq.DEALER)
    except zmq.ZMQError as error:
        raise DaemonError(f"cannot make a socket: {error}; raise `ulimit -n`") from None


def _check_threads() -> None:
    """libzmq starts two threads for its first socket, and aborts the process if it cannot."""
    enough, started = threading.Event(), []
    try:
        for _ in range(2):
            thread = threading.Thread(target=enough.wait, daemon=True)
            thread.start()
            started.append(f"/proc/self/task/{thread.native_id}")
    except RuntimeError:
        raise DaemonError(f"this process cannot start a thread; {MORE_THREADS}") from None
    finally:
        enough.set()
    # A thread counts against the limit for a moment after `join` would return.
    deadline = time.monotonic() + 1
    while any(map(os.path.exists, started)) and time.monotonic() < deadline:
        time.sleep(0.0001)


def _after_fork() -> None:
    # The daemon learns that a loader has closed from this socket, so no child may hold it open.
    for connection in list(_open):
        connection._close_side()


os.register_at_fork(after_in_child=_after_fork)


@functools.cache
def _log_once(text: str, warning: bool) -> None:
    log = logging.getLogger("h5prefetch").warning if warning else tell
    log(f"h5prefetch: {text}")
