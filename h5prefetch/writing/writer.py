"""`Writer`: host or GPU batches into an ordinary HDF5 dataset, in fixed memory."""

import os
import threading
import weakref
from collections.abc import Sequence
from typing import Any, NoReturn, Self

import numpy.typing as npt

from h5prefetch.errors import ArgumentTypeError, UsageError
from h5prefetch.writing.batches import Batch, Rows, TooManyRowsError, as_batch, as_rows, fitted
from h5prefetch.writing.codecs import Compression
from h5prefetch.writing.output_file import OutputFile
from h5prefetch.writing.pipeline import Pipeline
from h5prefetch.writing.spec import Request, Spec


class Writer:
    """Streams batches into one dataset, while the caller goes on computing.

    A batch is a NumPy, torch, JAX or CuPy array, or has `__cuda_array_interface__`, and its first
    axis counts rows. It stays the caller's, and may be reused once the call returns. A write that
    fails in the background is raised by the next call.

    Args:
        file: Created if it does not exist. Its other contents are left alone.
        path: The dataset. Missing groups are created.
        sample_shape: The shape of one row; by default the first batch's.
        dtype: The stored type; by default the first batch's.
        length: The number of rows. Without it the dataset grows.
        chunks: The stored chunk shape, rows first; by default about 1 MiB of whole rows.
        compression: `"gzip"`, `"lzf"`, `"zstd"`, or a name and a level, as `("gzip", 1)`.
        overwrite: Replace a dataset that is already at `path`.
    """

    def __init__(
        self,
        file: str | bytes | os.PathLike[str] | os.PathLike[bytes],
        path: str,
        sample_shape: int | Sequence[int] | None = None,
        dtype: npt.DTypeLike | None = None,
        *,
        length: int | None = None,
        chunks: int | Sequence[int] | None = None,
        compression: Compression = None,
        overwrite: bool = False,
    ) -> None:
        request = Request.parse(sample_shape, dtype, length, chunks, compression)
        known = None
        if request.sample_shape is not None and request.dtype is not None:
            known = request.spec(request.sample_shape, request.dtype)
        self._request = request
        self._spec: Spec | None = None
        self._appended = 0
        self._closed = False
        self._lock = threading.Lock()
        self._pipeline = Pipeline(*OutputFile.claim(_file_name(file), _checked(path), overwrite))
        self._finalizer = weakref.finalize(self, self._pipeline.drop)
        self._finalizer.atexit = False  # The pipeline has a more patient handler of its own.
        if known is not None:
            try:
                self._create(known)
            except BaseException:
                self.close()
                raise

    def append(self, batch: Any) -> None:
        """Write a batch after the last one that was appended."""
        self._check_process()
        with self._lock:
            self._check_open()
            (spec, values), length = self._fit(batch), self._request.length
            rows = range(self._appended, self._appended + len(values))
            if length is not None and rows.stop > length:
                raise TooManyRowsError(
                    f"{len(rows)} more rows after {rows.start} would pass the length of {length}. "
                    "Raise `length`, or leave it out to let the dataset grow"
                )
            self._send(spec, rows, values)
            self._appended = rows.stop

    def write(self, rows: Any, batch: Any) -> None:
        """Write a batch to a slice of rows, or to a list of them in any order. Needs `length`."""
        self._check_process()
        with self._lock:
            self._check_open()
            if self._request.length is None:
                raise UsageError("write() needs the Writer's `length`. Give it, or use append()")
            spec, values = self._fit(batch)
            self._send(spec, as_rows(rows, len(values), self._request.length), values)

    def flush(self, *, sync: bool = False) -> None:
        """Wait until every row so far is in the file, where it outlasts this process.

        With `sync`, wait until it is on the disk, where it outlasts a power cut too.
        """
        self._check_process()
        with self._lock:
            self._check_open()
            self._pipeline.flush(sync)

    def close(self) -> None:
        """Flush to the disk, and let go of the file. Closing again does nothing."""
        if self._pipeline.pid == os.getpid():
            with self._lock:
                self._closed = True
                self._finalizer.detach()
                self._pipeline.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise ArgumentTypeError("a Writer cannot be pickled. Give each process a file of its own")

    def _fit(self, value: Any) -> tuple[Spec, Batch]:
        batch = as_batch(value)
        spec = self._spec or self._request.spec(batch.shape[1:], batch.dtype)
        return spec, fitted(batch, spec, self._request.dtype is not None)

    def _send(self, spec: Spec, rows: Rows, batch: Batch) -> None:
        # Only a batch that has passed every check may cost the old dataset.
        if self._spec is None:
            self._create(spec)
        self._pipeline.send(rows, batch)

    def _create(self, spec: Spec) -> None:
        self._pipeline.create(spec)
        self._spec = spec

    def _check_process(self) -> None:
        if self._pipeline.pid != os.getpid():
            raise UsageError("a Writer does not survive a fork. Give each process its own file")

    def _check_open(self) -> None:
        if self._closed or self._pipeline.ended:
            raise UsageError("the Writer is closed")
        self._pipeline.check()


def _file_name(file: Any) -> str:
    try:
        return os.path.abspath(os.path.expanduser(os.fsdecode(file)))
    except TypeError:
        raise ArgumentTypeError(f"file must be a path, not {file!r}") from None


def _checked(path: object) -> str:
    if not isinstance(path, str) or "\0" in path or set(path.split("/")) <= {"", "."}:
        raise UsageError(f"path must name a dataset, as 'results/scores' does, not {path!r}")
    return path
