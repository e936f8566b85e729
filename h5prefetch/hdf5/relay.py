"""How a worker reads remote files: it asks the daemon, which has the credentials and the cache.

In the middle of an answer the worker sends a question, and waits for the reply.
"""

from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from h5prefetch.model.layout import Stamp
from h5prefetch.storage.remote import current


class _Look(msgspec.Struct, tag=True):
    names: Sequence[bytes]
    origin: Stamp | None


class _OpenSoon(_Look):
    pass


class _Read(msgspec.Struct, tag=True):
    file: Stamp
    start: int
    stop: int


class _ReadSoon(msgspec.Struct, tag=True):
    file: Stamp
    starts: Sequence[int]
    nbytes: int


_QUESTIONS = msgspec.msgpack.Decoder(_Look | _OpenSoon | _Read | _ReadSoon)


class Relay:
    """The `Remote` of a worker. `ask` raises the `Error` that the daemon met."""

    def __init__(self, ask: Callable[[bytes], bytes]) -> None:
        self._send = ask

    def look(self, names: Sequence[bytes], origin: Stamp | None) -> list[Stamp]:
        return msgspec.msgpack.decode(self._ask(_Look(names, origin)), type=list[Stamp])

    def open_soon(self, names: Sequence[bytes], origin: Stamp | None) -> None:
        self._ask(_OpenSoon(names, origin))

    def read_bytes(self, file: Stamp, start: int, stop: int) -> Any:
        return self._ask(_Read(file, start, stop))

    def read_soon(self, file: Stamp, starts: Sequence[int], nbytes: int) -> None:
        self._ask(_ReadSoon(file, starts, nbytes))

    def _ask(self, question: msgspec.Struct) -> bytes:
        return self._send(msgspec.msgpack.encode(question))


def reply(question: bytes) -> Any:
    """In the daemon, on the thread whose request the worker is answering."""
    remote = current.get()
    match _QUESTIONS.decode(question):
        case _OpenSoon(names, origin):
            remote.open_soon(names, origin)
        case _Look(names, origin):
            return msgspec.msgpack.encode(remote.look(names, origin))
        case _Read(file, start, stop):
            return remote.read_bytes(file, start, stop)
        case _ReadSoon(file, starts, nbytes):
            remote.read_soon(file, starts, nbytes)
    return b""
