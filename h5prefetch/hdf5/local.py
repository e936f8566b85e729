"""h5py in the caller's own process, for work that needs no daemon."""

import contextlib
import gc
from collections.abc import Iterator

from h5py._objects import phil

from h5prefetch.hdf5.requests import ReadChunks, Request, Use
from h5prefetch.hdf5.worker.service import Service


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

    def call(self, request: Request) -> list[bytes]:
        frames: list[bytes] = []
        with h5py_alone():
            service = Service(shares_process=True)
            try:
                failure = service.answer(request, lambda frame: frames.append(bytes(frame)))
            finally:
                service.close_files()
        if failure is not None:
            raise failure.error()
        return frames

    def read(self, request: ReadChunks, use: Use) -> None:
        use(self.call(request), b"")

    def close(self) -> None:
        """Nothing outlives a call."""
