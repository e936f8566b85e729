"""The remote files of one client.

No byte is read for a client, from the network or from a cache, before its own credentials have
opened the object: `_opened` has only what `look` has put there.
"""

import contextlib
import functools
import hashlib
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import msgspec

from h5prefetch.errors import Error, MissingFileError, UsageError
from h5prefetch.model.arrays import Array
from h5prefetch.model.layout import Layout, Stamp
from h5prefetch.model.urls import StorageOptions, is_url
from h5prefetch.storage.reader import Reader
from h5prefetch.storage.remote import current, objects
from h5prefetch.storage.remote.connections import Connections, Renewing
from h5prefetch.storage.remote.extents import ByteRanges
from h5prefetch.storage.remote.fetcher import Fetcher, OpenObject
from h5prefetch.storage.remote.policy import Policy


class RemoteFiles(Reader):
    """A `Remote` too. It costs nothing until it meets a URL."""

    name = "remote"

    def __init__(self, extents: ByteRanges, policy: Policy, *, in_client: bool = False) -> None:
        self._extents, self._policy = extents, policy
        self._object = Renewing if in_client else Connections.object
        self._lock = threading.Lock()
        self._closed = False
        self._started: Fetcher | None = None
        self._options: StorageOptions | None = None
        self._connections: dict[StorageOptions, Connections] = {}
        self._looks: dict[tuple[Connections, bytes], Stamp] = {}
        self._opened: dict[Stamp, tuple[Connections, OpenObject]] = {}

    @property
    def in_use(self) -> bool:
        return self._started is not None

    def use(self, options: StorageOptions | None) -> None:
        """For the names that the client gives next. It asks one question at a time."""
        self._options = options

    def expect(self, layouts: Iterable[Layout], ranges: Callable[[Layout], Any]) -> None:
        """These datasets will be read. `ranges` gives the offsets and sizes of one's values."""
        for layout in layouts if self.in_use else ():
            self.expect(dict.fromkeys(box.source for box in layout.boxes), ranges)
            if layout.file in self._opened:
                self._file(layout.file).wanted.append(functools.partial(ranges, layout))

    def look(self, names: Sequence[bytes], origin: Stamp | None) -> list[Stamp]:
        connections, names = self._connect(names, origin)
        new = [name for name in dict.fromkeys(names) if (connections, name) not in self._looks]
        self._fetcher.downloads.each(functools.partial(self._look, connections), new)
        return [self._looks[connections, name] for name in names]

    def verify(self, stamps: Iterable[Stamp]) -> None:
        """Ask the servers whether these are unchanged. Local files are passed over."""
        if self.in_use:
            files = [self._file(stamp) for stamp in stamps if is_url(stamp.path)]
            self._fetcher.downloads.each(_verify, files)
            self._fetcher.down_until = 0.0

    def open_soon(self, names: Sequence[bytes], origin: Stamp | None) -> None:
        def start(name: bytes) -> None:
            with contextlib.suppress(MissingFileError):
                self._fetcher.open_soon(self._file(self._look(connections, name)))

        with contextlib.suppress(Error):
            connections, names = self._connect(names, origin)
            self._fetcher.downloads.each(start, list(dict.fromkeys(names)))

    def read_soon(self, file: Stamp, starts: Sequence[int], nbytes: int) -> None:
        for start in starts:
            self._fetcher.read_soon(self._file(file), start, start + nbytes)

    def read_later(self, file: Stamp, offsets: Array, sizes: Array) -> None:
        if file in self._opened:
            self._fetcher.read_later(self._file(file), offsets, sizes)

    def read_bytes(self, file: Stamp, start: int, stop: int) -> Any:
        data = bytearray(max(0, min(stop, file.size) - start))
        if data:
            self._fetcher.read_onward(self._file(file), start, memoryview(data))
        return data

    def read(self, file: Stamp, offsets: Sequence[int], buffers: Sequence[Any]) -> None:
        opened, views = self._file(file), [memoryview(each) for each in buffers]
        pairs = zip(offsets, views, strict=True)
        self._fetcher.read((opened, at, view.cast("B")) for at, view in pairs if view.nbytes)

    def read_many(
        self, files: Sequence[Stamp], edges: list[int], reads: Sequence[Array], memory: Array
    ) -> bool:
        if len(files) == 1:
            return False  # `read` is as quick, and a failure is then not waited for twice.
        rows, view = list(zip(*(each.tolist() for each in reads), strict=True)), memory.data
        try:
            self._fetcher.read(
                (self._file(file), offset, view[place : place + size])
                for file, (a, b) in zip(files, pairwise(edges), strict=True)
                for offset, size, place in rows[a:b]
            )
        except Error:
            return False
        return True

    def close(self) -> None:
        """It blocks for the disk cache, but not for the network."""
        with self._lock:
            self._closed = True
        if self._started:
            self._started.close()
        for connections in self._connections.values():
            connections.close()

    @property
    def _fetcher(self) -> Fetcher:
        assert self._started is not None
        return self._started

    def _file(self, stamp: Stamp) -> OpenObject:
        if stamp not in self._opened:
            raise objects.replaced(os.fsdecode(stamp.path))
        return self._opened[stamp][1]

    def _connect(
        self, names: Sequence[bytes], origin: Stamp | None
    ) -> tuple[Connections, Sequence[bytes]]:
        """What opens these, and the names that it knows them by."""
        if origin is not None:
            self._file(origin)
            connections = self._opened[origin][0]
            return connections, [connections.inherit(name, origin.path) for name in names]
        if (options := self._options) is None:
            raise UsageError("a URL has come without its storage options")
        with self._lock:
            if self._closed:
                raise objects.abandoned(os.fsdecode(names[0]))
            if options not in self._connections:
                self._connections[options] = Connections(options, self._policy)
            self._started = self._started or Fetcher(self._extents)
            return self._connections[options], names

    def _look(self, connections: Connections, name: bytes) -> Stamp:
        if (stamp := self._looks.get((connections, name))) is None:
            found = self._object(connections, name)
            version = self._fetcher.request(os.fsdecode(name), found.look)
            objects.check_identity(os.fsdecode(name), version, connections.options(name))
            identity = msgspec.msgpack.encode((found.address, version.identity))
            key = hashlib.blake2b(identity, digest_size=16).digest()
            stamp = Stamp(name, version.size, key)
            opened = OpenObject(name.decode(), key, found, version)
            self._opened.setdefault(stamp, (connections, opened))
            stamp = self._looks.setdefault((connections, name), stamp)
        return stamp


def _verify(file: OpenObject) -> None:
    with contextlib.suppress(MissingFileError):
        if file.version.agrees(file.object.look()):
            return
    raise objects.replaced(file.name)


def active() -> RemoteFiles:
    """Those that this thread works with. Not for a worker, which has none of its own."""
    remote = current.get()
    assert isinstance(remote, RemoteFiles)
    return remote


@contextlib.contextmanager
def in_this_process(
    options: StorageOptions | None, extents: ByteRanges | None = None
) -> Iterator[None]:
    """Lets this thread read URLs with no daemon."""
    if options is None:
        yield
        return
    files = RemoteFiles(extents or ByteRanges(), Policy(), in_client=True)
    with contextlib.closing(files):
        files.use(options)
        with current.working_with(files):
            yield


class WithRemote(Reader):
    """Reads local files with one reader, and remote ones with the thread's own."""

    def __init__(self, local: Reader) -> None:
        self.name, self._local = local.name, local
        self.most_descriptors = local.most_descriptors

    def read(self, file: Stamp, offsets: Sequence[int], buffers: Sequence[Any]) -> None:
        (active() if is_url(file.path) else self._local).read(file, offsets, buffers)

    def read_many(
        self, files: Sequence[Stamp], edges: list[int], reads: Sequence[Array], memory: Array
    ) -> bool:
        remote = sum(is_url(file.path) for file in files) if current.peek() else 0
        if 0 < remote < len(files):
            return False
        return (active() if remote else self._local).read_many(files, edges, reads, memory)

    def read_later(self, file: Stamp, offsets: Array, sizes: Array) -> None:
        if is_url(file.path):
            active().read_later(file, offsets, sizes)

    def descriptors(
        self, files: Sequence[Stamp]
    ) -> contextlib.AbstractContextManager[Array | None]:
        remote = current.peek() and any(is_url(file.path) for file in files)
        return contextlib.nullcontext() if remote else self._local.descriptors(files)

    def close(self) -> None:
        self._local.close()
