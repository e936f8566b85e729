"""`Writer`: host or GPU batches into ordinary HDF5 datasets, in fixed memory."""

import contextlib
import os
import threading
import weakref
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NoReturn, Self, TypeAlias, TypeVar

import numpy as np
import numpy.typing as npt

from h5prefetch.errors import ArgumentTypeError, Error, UsageError
from h5prefetch.writing import ragged
from h5prefetch.writing.batches import Batch, Rows, TooManyRowsError, as_rows, fitted
from h5prefetch.writing.output_file import OutputFile, is_within
from h5prefetch.writing.spec import Compression, OutputSpec, Request
from h5prefetch.writing.write_queue import WriteQueue

T = TypeVar("T")
ByKey: TypeAlias = T | Mapping[str, Any]
Fitted = dict[str, tuple[OutputSpec, Batch]]

ONE_ARRAY = ""
"""The key of a batch that is no dict. Any other key is a path below the Writer's own."""


class Writer:
    """Streams batches into a dataset, or dicts of them into a group, while the caller computes.

    A batch is a NumPy, torch, JAX or CuPy array, or has `__cuda_array_interface__`, and its first
    axis counts rows. It may also be a list of strings or of arrays of unequal lengths, or
    `(values, offsets)`. It stays the caller's, and may be reused once the call returns. A write
    that fails in the background is raised by the next call.

    For dicts, `sample_shape`, `dtype`, `chunks` and `compression` may be dicts of some of the keys.

    Args:
        file: Created if it does not exist. Its other contents are left alone.
        path: The dataset, or for dicts the group. Missing groups are created.
        sample_shape: One row's, or `(None,)` for any length; by default the first batch's.
        dtype: The stored type; by default the first batch's.
        length: The number of rows. Without it the dataset grows.
        chunks: The stored chunk shape, rows first; by default about 1 MiB of whole rows.
        compression: `"gzip"`, `"lzf"`, `"zstd"`, or a name and a level, as `("gzip", 1)`.
        overwrite: Replace a dataset that is already there.
    """

    def __init__(
        self,
        file: str | bytes | os.PathLike[str] | os.PathLike[bytes],
        path: str,
        sample_shape: ByKey[int | Sequence[int | None] | None] = None,
        dtype: ByKey[npt.DTypeLike | None] = None,
        *,
        length: int | None = None,
        chunks: ByKey[int | Sequence[int] | None] = None,
        compression: ByKey[Compression] = None,
        overwrite: bool = False,
    ) -> None:
        self._requests = _Requests(
            length, sample_shape=sample_shape, dtype=dtype, chunks=chunks, compression=compression
        )
        request, known = self._requests.of(ONE_ARRAY), None
        if request.sample_shape is not None and request.dtype is not None:
            known = request.spec(request.sample_shape, request.dtype)
        self._overwrite = overwrite
        self._specs: dict[str, OutputSpec] = {}
        """By key, for the datasets that have been made."""
        self._appended = 0
        self._closed = False
        self._lock = threading.Lock()
        self._file, self._path = OutputFile.claim(_file_name(file), _checked(path), overwrite)
        self._first = WriteQueue(self._file, self._path)
        """It holds `path`. For dicts it does no more, and each key has one of its own."""
        self._queues = {ONE_ARRAY: self._first}
        self._finalizer = weakref.finalize(self, _drop, self._queues)
        self._finalizer.atexit = False  # Queues have a more patient handler of their own.
        if known is not None:
            try:
                self._create({ONE_ARRAY: known})
            except BaseException:
                self.close()
                raise

    def append(self, batch: Any) -> None:
        """Write a batch after the last one that was appended."""
        self._check_process()
        with self._lock:
            self._check_open()
            (arrays, count), length = self._fit(batch), self._requests.length
            rows = range(self._appended, self._appended + count)
            if length is not None and rows.stop > length:
                raise TooManyRowsError(
                    f"{len(rows)} more rows after {rows.start} would pass the length of {length}. "
                    "Raise `length`, or leave it out to let the dataset grow"
                )
            self._send(rows, arrays)
            self._appended = rows.stop

    def write(self, rows: Any, batch: Any) -> None:
        """Write a batch to a slice of rows, or to a list of them in any order. Needs `length`."""
        self._check_process()
        with self._lock:
            self._check_open()
            if self._requests.length is None:
                raise UsageError("write() needs the Writer's `length`. Give it, or use append()")
            arrays, count = self._fit(batch)
            self._send(as_rows(rows, count, self._requests.length), arrays)

    def flush(self, *, sync: bool = False) -> None:
        """Wait until every row so far is in the file, where it outlasts this process.

        With `sync`, wait until it is on the disk, where it outlasts a power cut too.
        """
        self._check_process()
        with self._lock:
            self._check_open()
            for queue in reversed(self._queues.values()):
                queue.flush(sync and queue is self._first, self._appended)

    def close(self) -> None:
        """Flush to the disk, and let go of the file. Closing again does nothing."""
        if self._first.pid == os.getpid():
            with self._lock, contextlib.ExitStack() as closing:
                self._closed = True
                self._finalizer.detach()
                for queue in self._queues.values():
                    closing.callback(queue.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise ArgumentTypeError("a Writer cannot be pickled. Give each process a file of its own")

    def _fit(self, batch: Any) -> tuple[Fitted, int]:
        """Each key's checked values, and the number of rows."""
        values = _flattened(batch)
        held = self._queues.keys() - {ONE_ARRAY} or self._specs.keys()
        if held and values.keys() != held:
            raise UsageError(
                f"this batch {_described(values)}, but what the Writer holds "
                f"{_described(sorted(held))}. Give every batch the same keys"
            )
        self._requests.check_keys(values)
        arrays = {key: self._fit_one(key, value) for key, value in values.items()}
        counts = {len(array): key for key, (_, array) in arrays.items()}
        if len(counts) > 1:
            each = " and ".join(f"{key!r} has {count}" for count, key in counts.items())
            raise UsageError(f"every key of a batch needs the same number of rows, but {each}")
        return arrays, next(iter(counts))

    def _fit_one(self, key: str, value: Any) -> tuple[OutputSpec, Batch]:
        request, spec = self._requests.of(key), self._specs.get(key)
        stored, chosen = spec.dtype if spec else request.dtype, request.dtype is not None
        try:
            batch = ragged.to_batch(value, stored, request.ragged, chosen)
            spec = spec or request.spec(batch.shape[1:], batch.dtype)
            return spec, fitted(batch, spec, chosen)
        except Error as error:
            if key != ONE_ARRAY:
                error.args = (f"for the key {key!r}, {error}",)
            raise

    def _send(self, rows: Rows, arrays: Fitted) -> None:
        # Only a batch that has passed every check may cost an old dataset.
        if new := {key: spec for key, (spec, _) in arrays.items() if key not in self._specs}:
            self._create(new)
        for key, (_, batch) in arrays.items():
            self._queues[key].send(rows, batch)

    def _create(self, specs: dict[str, OutputSpec]) -> None:
        if ONE_ARRAY in specs:
            self._file.check_no_group(self._path)
        elif len(self._queues) == 1:
            paths = self._file.claim_keys(self._path, list(specs), self._overwrite)
            for key, path in zip(specs, paths, strict=True):
                self._queues[key] = WriteQueue(self._file, path)
        self._first.create({self._queues[key]: spec for key, spec in specs.items()})
        self._specs |= specs

    def _check_process(self) -> None:
        if self._first.pid != os.getpid():
            raise UsageError("a Writer does not survive a fork. Give each process its own file")

    def _check_open(self) -> None:
        if self._closed or self._first.ended:
            raise UsageError("the Writer is closed")
        for queue in self._queues.values():
            queue.check()


def _flattened(batch: Any) -> dict[str, Any]:
    """Each array by its key, with those of nested dicts joined by slashes."""
    if not isinstance(batch, Mapping):
        return {ONE_ARRAY: batch}
    if not batch:
        raise UsageError("a dict has no keys, and so nothing to write")
    found: dict[str, Any] = {}
    for key, value in batch.items():
        if not isinstance(key, str) or "\0" in key or {"", "."} & set(key.split("/")):
            raise ArgumentTypeError(f"a key must be the name of a dataset, not {key!r}")
        for inner, array in _flattened(value).items():
            path = f"{key}/{inner}" if inner else key
            if any(is_within(path, other) or is_within(other, path) for other in found):
                raise UsageError(f"two keys both need the name {path!r}. Rename one")
            found[path] = array
    return found


class _Requests:
    """A Writer's arguments. Each but `length` is one value for all keys, or a dict of some."""

    def __init__(self, length: Any, **arguments: Any) -> None:
        self._by_key = {
            name: _flattened(value) for name, value in arguments.items() if _is_by_key(name, value)
        }
        self._shared = {name: None if name in self._by_key else v for name, v in arguments.items()}
        self.length = Request.parse(length=length, **self._shared).length
        self._parsed: dict[str, Request] = {}
        for values in self._by_key.values():
            for key in values:
                self.of(key)

    def of(self, key: str) -> Request:
        if key not in self._parsed:
            own = {name: values.get(key) for name, values in self._by_key.items()}
            self._parsed[key] = Request.parse(length=self.length, **self._shared | own)
        return self._parsed[key]

    def check_keys(self, keys: Collection[str]) -> None:
        for name, values in self._by_key.items():
            if unknown := sorted(values.keys() - keys):
                raise UsageError(
                    f"`{name}` has the key {unknown[0]!r}, but the batch {_described(keys)}"
                )


def _described(keys: Collection[str]) -> str:
    return "is one array" if ONE_ARRAY in keys else f"is a dict of {', '.join(map(repr, keys))}"


def _is_by_key(name: str, value: Any) -> bool:
    if name == "dtype" and isinstance(value, Mapping):
        with contextlib.suppress(TypeError, ValueError, KeyError):
            np.dtype(value)  # type: ignore[call-overload]
            return False  # NumPy has dicts of its own, for records.
    return isinstance(value, Mapping)


def _drop(queues: dict[str, WriteQueue]) -> None:
    for queue in queues.values():
        queue.drop()


def _file_name(file: Any) -> str:
    try:
        return os.path.abspath(os.path.expanduser(os.fsdecode(file)))
    except TypeError:
        raise ArgumentTypeError(f"file must be a path, not {file!r}") from None


def _checked(path: object) -> str:
    if not isinstance(path, str) or "\0" in path or not path:
        raise UsageError(f"path must name a dataset or group, as 'results' does, not {path!r}")
    return path
