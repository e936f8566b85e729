"""The daemon's two sockets, and the peers on them.

The ZeroMQ socket is driven through its descriptor. That is edge-triggered, and a send can swallow
an edge, so it is looked at again after every send.
"""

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

import zmq

from h5prefetch import addresses, protocol
from h5prefetch.daemon.access import Access, Credentials
from h5prefetch.errors import ConfigError, DaemonError, Error, Failure

log = logging.getLogger(__name__)

_DESCRIPTORS_PER_CLIENT = 5
_MESSAGES_PER_TURN = 32
_NOBLOCK, _MORE = int(zmq.NOBLOCK), int(zmq.SNDMORE)
_EVENTS, _POLLIN = int(zmq.EVENTS), int(zmq.POLLIN)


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
        self._loop = asyncio.get_running_loop()
        self._closed = False
        # A client sends nothing here, so readable means closed.
        self._loop.add_reader(connection, self.close)
        # A forked child can keep a dead client's socket open.
        self._pidfd = watch_process(credentials.pid, self.close)

    def send(self, message: protocol.Reply) -> None:
        if not self._closed and not self._listener.send(self.token, message):
            self._loop.call_soon(self.close)

    def send_descriptor(self, fd: int) -> None:
        try:
            socket.send_fds(self._connection, [b"d"], [fd], socket.MSG_NOSIGNAL)
        except OSError:
            self._loop.call_soon(self.close)

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        self._loop.remove_reader(self._connection)
        self._connection.close()
        if self._pidfd is not None:
            self._loop.remove_reader(self._pidfd)
            os.close(self._pidfd)
        del self._listener.peers[self.token]
        self.receiver.close()


class Listener:
    def __init__(self, path: str, access: Access, admit: Callable[[Peer], Receiver]) -> None:
        self.peers: dict[bytes, Peer] = {}
        self._access, self._admit = access, admit
        self._loop = asyncio.get_running_loop()
        self._count = 0
        self._pump_scheduled = False
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._most = min(protocol.MAX_CLIENTS, descriptors // 2 // _DESCRIPTORS_PER_CLIENT)

        self._context = zmq.Context()
        self._router = self._context.socket(zmq.ROUTER)
        self._router.linger = 0
        self._router.router_mandatory = True
        self._router.maxmsgsize = protocol.MAX_MESSAGE_BYTES
        self._router.rcvhwm = 4
        self._router.backlog = protocol.MAX_CLIENTS
        self._side = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._side.setblocking(False)
        umask = os.umask(0o177)
        try:
            self._router.bind(f"ipc://{path}")
            self._side.bind(addresses.side_socket(path))
            if access.shared:
                access.open_to_groups(path)
                os.chmod(addresses.side_socket(path), 0o666)  # So that a refusal can say why.
            self._side.listen(protocol.MAX_CLIENTS)
        except (OSError, zmq.ZMQError) as error:
            self._side.close()
            self._context.destroy()
            raise ConfigError(
                f"cannot listen on {path}: {error}; choose another --socket"
            ) from None
        finally:
            os.umask(umask)
        self._loop.add_reader(self._side, self._accept)
        self._loop.add_reader(self._router.fileno(), self._pump)
        self._schedule_pump()

    def send(self, token: bytes, message: protocol.Reply) -> bool:
        """False if the peer has gone, or has stopped reading."""
        self._schedule_pump()
        try:
            self._router.send(token, _NOBLOCK | _MORE)
            self._router.send(protocol.encode(message), _NOBLOCK)
        except zmq.ZMQError:
            return False
        return True

    def close(self) -> None:
        self._loop.remove_reader(self._side)
        self._loop.remove_reader(self._router.fileno())
        self._side.close()
        for peer in list(self.peers.values()):
            peer.close()
        self._context.destroy()

    def _accept(self) -> None:
        try:
            connection, _ = self._side.accept()
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                log.error("cannot accept a client: %s; raise the limit on open files", error)
                self._loop.remove_reader(self._side)
                self._loop.call_later(0.5, self._loop.add_reader, self._side, self._accept)
            return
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

    def _schedule_pump(self) -> None:
        if not self._pump_scheduled:
            self._pump_scheduled = True
            self._loop.call_soon(self._pump)

    def _pump(self) -> None:
        self._pump_scheduled = False
        for _ in range(_MESSAGES_PER_TURN):
            if self._router.closed or not self._router.get(_EVENTS) & _POLLIN:  # type: ignore[operator]
                return
            token, *frames = self._router.recv_multipart(_NOBLOCK)
            peer = self.peers.get(token)
            if peer is not None and len(frames) == 1:
                peer.receiver.receive(frames[0])
            else:
                error = DaemonError(f"this is not a client of protocol {protocol.VERSION}")
                self.send(token, protocol.Failed(Failure.of(error)))
        self._schedule_pump()


def watch_process(pid: int, ended: Callable[[], None]) -> int | None:
    """Have `ended` called when a process ends. Returns the descriptor, if it can be watched."""
    try:
        pidfd = os.pidfd_open(pid)
    except (OSError, AttributeError):
        return None
    asyncio.get_running_loop().add_reader(pidfd, ended)
    return pidfd
