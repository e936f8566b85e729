"""h5py in the caller's own process, for work that needs no daemon."""

from h5py._objects import phil

from h5prefetch.hdf5.requests import ReadChunks, Request, Use
from h5prefetch.hdf5.worker.service import Service


class LocalWorker:
    """Answers as a `WorkerPool` does.

    No file stays open between calls, since that would stop the user opening it with h5py.
    """

    processes = 1

    def call(self, request: Request) -> list[bytes]:
        frames: list[bytes] = []
        # h5py's own lock, which the calls that bypass h5py must hold too.
        with phil:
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
