"""Answers requests, in a worker process or in the caller's."""

import contextlib
import gc
import os
from collections.abc import Iterator
from typing import Any

import msgspec
from h5py._objects import phil

from h5prefetch.errors import DamagedError, Error, Failure
from h5prefetch.hdf5.gate import Gate, Scope
from h5prefetch.hdf5.requests import (
    Emit,
    Find,
    List,
    ListChunks,
    Listed,
    Node,
    ReadChunks,
    ReadValues,
    Request,
    Use,
)
from h5prefetch.hdf5.worker import library, matching, reads
from h5prefetch.hdf5.worker.alike import describe_quickly
from h5prefetch.hdf5.worker.chunk_list import list_chunks
from h5prefetch.hdf5.worker.files import OPENED_AHEAD, Files, flush_writers
from h5prefetch.hdf5.worker.finder import Finder
from h5prefetch.hdf5.worker.links import Links
from h5prefetch.hdf5.worker.sources import Sources
from h5prefetch.storage.remote import current
from h5prefetch.storage.stamps import changed, is_current


class Service:
    def __init__(self, shares_process: bool = False, buffer: Any = b"") -> None:
        """`shares_process` says that the user may have the same files open with h5py."""
        self._files = Files(alone=not shares_process)
        self._buffer, self._shares_process = buffer, shares_process

    def answer(self, request: Request, emit: Emit) -> Failure | None:
        """Emit the answer's frames. An error is returned: its traceback would hold files open."""
        failure = self._answer(request, emit)
        self._files.close_headers()
        if self._files.faults:
            # Whatever HDF5 made of a fetch that failed, this is the cause.
            failure = Failure.of(self._files.faults[0])
            self._files.faults.clear()
            self._files.close()
        return failure

    def _answer(self, request: Request, emit: Emit) -> Failure | None:
        try:
            match request:
                case Find() | List():
                    flush = flush_writers if self._shares_process else None
                    with contextlib.closing(Gate(request.rules, flush)) as gate:
                        if isinstance(request, Find):
                            self._find(request, gate, emit)
                        else:
                            self._list(request, gate, emit)
                case ListChunks():
                    self._index(request, emit)
                case ReadChunks() | ReadValues():
                    sources = Sources(Links(self._files, Scope(request.cwd)), request.version)
                    reads.answer(request, sources, self._buffer, emit)
        except Exception as error:
            return Failure.of(error)
        return None

    def close_files(self) -> None:
        self._files.close()

    def _find(self, request: Find, gate: Gate, emit: Emit) -> None:
        for number, file in enumerate(request.files):
            if not number % OPENED_AHEAD and request.branch is None:
                current.open_soon(request.files[number : number + 2 * OPENED_AHEAD])
            with self._exploring(file, Scope(request.cwd, gate)) as links:
                Finder(request, number, links, emit).run()

    def _list(self, request: List, gate: Gate, emit: Emit) -> None:
        with self._exploring(request.file, Scope(request.cwd, gate)) as links:
            root = self._files.root(request.file, links.scope)
            self._files.file(root.file)
            tops = list(matching.matches(links, root, *matching.start(request.path)))
            if not tops:
                raise matching.no_match(links, root, request.path)
            for top, node in tops:
                for name, found in matching.datasets(links, node, top):
                    emit(msgspec.msgpack.encode(_listed(links, request.file, name, found)))

    def _index(self, request: ListChunks, emit: Emit) -> None:
        file = request.dataset.file
        with self._exploring(file.path, Scope(b"")) as links:
            links.scope.use(file)
            list_chunks(self._files, request.dataset, emit)
            if not is_current(file):
                raise changed(file)

    @contextlib.contextmanager
    def _exploring(self, file: bytes, scope: Scope) -> Iterator[Links]:
        """Turns what h5py raises into our errors."""
        try:
            yield Links(self._files, scope)
        except Error:
            raise
        except library.FAULTS as error:
            for stamp in scope.stamps:
                if not is_current(stamp):
                    raise changed(stamp) from None
            raise _damaged(file, error) from None


def _listed(links: Links, file: bytes, name: bytes, found: Node | Exception) -> Listed:
    try:
        if isinstance(found, Node):
            return Listed(name, describe_quickly(links, found))
    except (Error, *library.FAULTS) as error:
        found = error
    return Listed(
        name, None, Failure.of(found if isinstance(found, Error) else _damaged(file, found))
    )


def _damaged(file: bytes, error: Exception) -> DamagedError:
    return DamagedError(
        f"HDF5 cannot read the structure of {os.fsdecode(file)}: {error}. "
        "If the file is damaged, restore it from a copy"
    )


@contextlib.contextmanager
def h5py_alone() -> Iterator[None]:
    """Hold h5py's own lock, which calls that bypass h5py must hold too, and collect no garbage.

    Freeing an h5py object takes that lock. Were a thread that fetches a remote file to collect one,
    it would wait for HDF5, which waits for its bytes.
    """
    with phil:
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if was_collecting:
                gc.enable()


class LocalWorker:
    """Answers as a `WorkerPool` does.

    No file stays open between calls, since that would stop the user opening it with h5py.
    """

    processes = 1

    def call(self, request: Request, use: Use | None = None) -> list[bytes]:
        frames: list[bytes] = []
        with h5py_alone():
            service = Service(shares_process=True)
            try:
                failure = service.answer(request, lambda frame: frames.append(bytes(frame)))
            finally:
                service.close_files()
        if failure is not None:
            raise failure.error()
        if use:
            use(frames, b"")
        return frames
