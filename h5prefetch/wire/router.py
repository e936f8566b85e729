"""The daemon's end of a ZeroMQ connection: ZMTP 3.0, as a ROUTER with no security mechanism.

libzmq takes in a message of any number of frames before its user sees the first, so one client
could fill the daemon's memory. Here each frame's header is judged before its body is kept.
"""

import asyncio
from collections.abc import Callable, Generator
from typing import TypeVar

from h5prefetch.errors import DaemonError, Failure
from h5prefetch.wire import protocol

T = TypeVar("T")
Parser = Generator[int, bytes, T]
"""Yields how many bytes it needs next, and is sent them."""
Receive = Callable[[bytes], None]

MOST_FRAMES = 16
"""A message has one. One with a few gets an answer, and one with more ends its connection."""

_MORE, _LONG, _COMMAND = 1, 2, 4
_GREETING = b"\xff\0\0\0\0\0\0\0\0\x7f\x03\0NULL".ljust(64, b"\0")
_READY = b"\x05READY\x0bSocket-Type\0\0\0\x06ROUTER"
_STRANGER_BYTES = 64 << 10
"""The largest frame from anyone who has not shown a token."""
_MOST_UNREAD = 1000


class _RefusedError(Exception):
    pass


class RouterConnection(asyncio.Protocol):
    def __init__(self, identify: "Callable[[bytes, RouterConnection], Receive | None]") -> None:
        """`identify` is given the routing id, and says who gets the messages, if anyone."""
        self._identify = identify
        self._transport: asyncio.Transport
        self._buffer = bytearray()
        self._parser = self._parse()
        self._needed = next(self._parser)
        self._unread: int | None = None
        """While the client is not reading, how many messages have been sent to it."""

    def send(self, message: protocol.Reply) -> bool:
        """False if the client has gone, or has long stopped reading."""
        if self._unread is not None:
            self._unread += 1
        if self._transport.is_closing() or (self._unread or 0) > _MOST_UNREAD:
            return False
        self._write(0, protocol.encode(message))
        return True

    def close(self) -> None:
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.Transport)
        self._transport = transport
        transport.write(_GREETING)

    def data_received(self, data: bytes) -> None:
        buffer = self._buffer
        buffer += data
        try:
            while len(buffer) >= self._needed and not self._transport.is_closing():
                with memoryview(buffer) as view:
                    taken = bytes(view[: self._needed])
                del buffer[: self._needed]
                self._needed = self._parser.send(taken)
        except _RefusedError:
            self._transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._buffer.clear()
        self._parser.close()

    def pause_writing(self) -> None:
        self._unread = 0
        self._transport.pause_reading()

    def resume_writing(self) -> None:
        self._unread = None
        self._transport.resume_reading()

    def _write(self, flags: int, body: bytes) -> None:
        header = bytes([flags | _LONG]) + len(body).to_bytes(8)
        self._transport.write(header + body)

    def _parse(self) -> Parser[None]:
        greeting = yield len(_GREETING)
        if greeting[0] != 0xFF or greeting[10] < 3 or greeting[12:32] != _GREETING[12:32]:
            raise _RefusedError
        self._write(_COMMAND, _READY)
        _, ready = yield from _frame(_STRANGER_BYTES)
        receive = self._identify(_routing_id(ready), self)
        most = protocol.MAX_MESSAGE_BYTES if receive else _STRANGER_BYTES
        frames = 0
        while True:
            flags, body = yield from _frame(_STRANGER_BYTES if frames else most)
            frames += 1
            if flags & _MORE and frames == MOST_FRAMES:
                raise _RefusedError
            if flags & _MORE:
                continue
            if receive and frames == 1 and not flags & _COMMAND:
                receive(body)
            else:
                error = DaemonError(f"this is not a client of protocol {protocol.VERSION}")
                self.send(protocol.Failed(Failure.of(error)))
            frames, body = 0, b""


def _frame(most: int) -> Parser[tuple[int, bytes]]:
    flags, size = yield 2
    if flags & _LONG:
        size = size << 56 | int.from_bytes((yield 7))
    if size > most:
        raise _RefusedError
    return flags, (yield size)


def _routing_id(ready: bytes) -> bytes:
    """From a READY command, whose properties are names and values that follow their lengths."""
    _, _, rest = ready.partition(b"\x08Identity")
    return rest[4 : 4 + int.from_bytes(rest[:4])]
