"""The daemon's two sockets, and the peers on them."""

import asyncio
import contextlib
import errno
import logging
import os
import resource
import secrets
import socket
from collections.abc import Callable
from typing import Protocol

from h5prefetch.daemon.access import Access, Credentials
from h5prefetch.errors import ConfigError, DaemonError, Error, Failure
from h5prefetch.system import libc
from h5prefetch.wire import addresses, protocol
from h5prefetch.wire.router import Receive, RouterConnection

log = logging.getLogger(__name__)

_DESCRIPTORS_PER_CLIENT = 5
_POLL_SECONDS = 1.0


class Receiver(Protocol):
    def receive(self, data: bytes) -> None: ...

    def close(self) -> None: ...


class Peer:
    """A client that has been let in. It lasts until its socket closes or its process ends."""

    receiver: Receiver

    def __init__(
        self, listener: "Listener", connection: socket.socket, credentials: Credentials, number: int
    ) -> None:
        self.credentials, self.number = credentials, number
        self.token = b"c" + secrets.token_bytes(16)  # ZeroMQ reserves ids that start with zero.
        self._listener, self._connection = listener, connection
        self.router: RouterConnection | None = None
        self._loop = asyncio.get_running_loop()
        self._closed = self.hung_up = False
        # A client sends nothing here, so readable means closed.
        self._loop.add_reader(connection, self.close)
        # A forked child can keep a dead client's socket open.
        self._watch = watch_process(credentials.pid, self.close) if credentials.pid else None

    def send(self, message: protocol.Reply) -> None:
        if not self._closed and not (self.router and self.router.send(message)):
            self.hang_up()

    def hang_up(self) -> None:
        """The client then connects again, finds its files anew, and goes on where it was."""
        self.hung_up = True
        self._loop.call_soon(self.close)

    def send_descriptor(self, fd: int) -> None:
        try:
            socket.send_fds(self._connection, [b"d"], [fd], socket.MSG_NOSIGNAL)
        except OSError:
            self.hang_up()

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        self._loop.remove_reader(self._connection)
        self._connection.close()
        if self.router:
            self.router.close()
        if self._watch:
            self._watch.cancel()
        del self._listener.peers[self.token]
        self.receiver.close()


class Listener:
    def __init__(self, path: str, access: Access, admit: Callable[[Peer], Receiver]) -> None:
        self.peers: dict[bytes, Peer] = {}
        self._access, self._admit = access, admit
        self._loop = asyncio.get_running_loop()
        self._count = 0
        self._starting: set[asyncio.Task[object]] = set()
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._most = min(protocol.MAX_CLIENTS, descriptors // 2 // _DESCRIPTORS_PER_CLIENT)
        self._main = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
        self._side = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        umask = os.umask(0o177)
        try:
            self._main.bind(path)
            self._side.bind(addresses.side_socket(path))
            if access.shared:
                access.open_to_groups(path)
                os.chmod(addresses.side_socket(path), 0o666)  # So that a refusal can say why.
        except OSError as error:
            self._main.close()
            self._side.close()
            raise ConfigError(
                f"cannot listen on {path}: {error}; choose another --socket"
            ) from None
        finally:
            os.umask(umask)
        for listening, welcome in ((self._main, self._route), (self._side, self._greet)):
            listening.setblocking(False)
            listening.listen(protocol.MAX_CLIENTS)
            self._listen(listening, welcome)

    def close(self) -> None:
        for listening in (self._side, self._main):
            self._loop.remove_reader(listening)
            listening.close()
        for peer in list(self.peers.values()):
            peer.close()

    def _listen(self, listening: socket.socket, welcome: Callable[[socket.socket], None]) -> None:
        def accept() -> None:
            try:
                connection, _ = listening.accept()
            except OSError as error:
                if error.errno in (errno.EMFILE, errno.ENFILE):
                    log.error("cannot accept a client: %s; raise the limit on open files", error)
                    self._loop.remove_reader(listening)
                    self._loop.call_later(0.5, self._listen, listening, welcome)
            else:
                welcome(connection)

        self._loop.add_reader(listening, accept)

    def _route(self, connection: socket.socket) -> None:
        start = self._loop.connect_accepted_socket(
            lambda: RouterConnection(self._identify), connection
        )
        task = asyncio.create_task(start)
        self._starting.add(task)
        task.add_done_callback(self._starting.discard)

    def _identify(self, token: bytes, router: RouterConnection) -> Receive | None:
        if (peer := self.peers.get(token)) is None:
            return None
        if peer.router:
            peer.router.close()
        peer.router = router
        return peer.receiver.receive

    def _greet(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        hello = protocol.Hello(protocol.VERSION)
        try:
            hello.token = self._let_in(connection)
        except Error as error:
            log.warning("refused a client: %s", error)
            hello.refusal = Failure.of(error)
        with contextlib.suppress(OSError):
            connection.send(protocol.encode(hello), socket.MSG_NOSIGNAL)
        if hello.refusal:
            connection.close()

    def _let_in(self, connection: socket.socket) -> bytes:
        credentials = Credentials.of(connection)
        self._access.check(credentials)
        if len(self.peers) >= self._most:
            raise DaemonError(
                f"the daemon has {self._most} connections, which is its limit; close loaders that "
                "are no longer used, or raise the daemon's limit on open files"
            )
        self._count += 1
        peer = Peer(self, connection, credentials, self._count)
        self.peers[peer.token] = peer
        peer.receiver = self._admit(peer)
        return peer.token


def watch_process(pid: int, ended: Callable[[], None]) -> asyncio.Task[None]:
    """Calls `ended` when a process ends, unless it is cancelled."""

    async def watch() -> None:
        loop, gone = asyncio.get_running_loop(), asyncio.Event()
        try:
            pidfd = libc.open_process(pid)
        except OSError:  # It has ended, or the kernel has no pidfds.
            while _exists(pid):
                await asyncio.sleep(_POLL_SECONDS)
        else:
            loop.add_reader(pidfd, gone.set)
            try:
                await gone.wait()
            finally:
                loop.remove_reader(pidfd)
                os.close(pidfd)
        loop.call_soon(ended)

    return asyncio.create_task(watch())


def _exists(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError as error:
        return error.errno != errno.ESRCH
    return True
