"""Text and arrays of unequal lengths, as the object arrays that HDF5 stores with variable length.

Text is held as UTF-8 `bytes`. Every element is a copy, so the user's batch may be reused.
"""

from itertools import pairwise
from typing import Any

import h5py
import numpy as np
from h5py import h5s

from h5prefetch.errors import ArgumentTypeError, UsageError
from h5prefetch.model.arrays import Array, offsets
from h5prefetch.writing.batches import Batch, Rows, as_batch, castable, host_array
from h5prefetch.writing.output_file import OutputFile
from h5prefetch.writing.spec import TEXT, OutputSpec, element_type, storable

Type = np.dtype[Any]


def to_batch(value: Any, stored: Type | None, ragged: bool, chosen_dtype: bool) -> Batch:
    """Any batch. `stored` is the dataset's type, if known, and `ragged` asks for arrays."""
    element = None if stored is None else element_type(stored)
    ragged = ragged or element is not None
    if element is None and stored is not None and not stored.hasobject:
        element = stored  # Should the rows be of unequal lengths.
    strings = _strings(value)
    if strings is not None and (
        ragged or (stored is None and not all(map(_is_text, strings.flat)))
    ):
        rows = [np.frombuffer(_encoded(each), np.uint8) for each in strings.flat]
        return _arrays(rows, element, chosen_dtype).reshape(strings.shape)
    if strings is not None:
        return _text(strings, stored)
    if stored is not None and stored.hasobject and not ragged:
        return _text(_fixed_strings(as_batch(value)), stored)
    if _is_concatenated(value):
        values, edges = map(host_array, value)
        return _arrays([values[a:b] for a, b in pairwise(edges.tolist())], element, chosen_dtype)
    if isinstance(value, np.ndarray) and value.dtype == object and value.ndim:
        return _arrays(list(value.flat), element, chosen_dtype).reshape(value.shape)
    is_list = isinstance(value, list | tuple)
    if ragged or (is_list and len(set(map(_length, value))) > 1):
        rows = list(value if is_list else host_array(as_batch(value)))
        return _arrays(rows, element, chosen_dtype)
    return as_batch(value)


def row_bytes(batch: Array) -> Array:
    """About how much memory each row of an object array takes."""
    sizes = [len(each) if isinstance(each, bytes) else each.nbytes for each in batch.flat]
    by_row: Array = np.array(sizes, np.int64).reshape(len(batch), -1).sum(axis=1)
    return by_row


class HeapSink:
    """HDF5 itself puts the values in its heap, which changes on disk only at a commit."""

    def __init__(self, file: OutputFile, path: str, spec: OutputSpec) -> None:
        self._file, self._path = file, path
        file.replace(path, **spec.options())

    def put(self, rows: Rows, values: Array) -> None:
        # Of a row that is named twice, the last value stays.
        rows, from_end = np.unique(np.asarray(rows)[::-1], return_index=True)
        values = values[::-1][from_end]
        places = np.indices(values.shape).reshape(values.ndim, -1)
        places[0] = rows[places[0]]
        with self._file.editing():
            dataset = self._file.dataset(self._path).id
            if rows[-1] >= dataset.shape[0]:
                dataset.set_extent((int(rows[-1]) + 1, *dataset.shape[1:]))
            if values.size:
                # h5py's own indexing takes rows of one length for a further axis.
                space = dataset.get_space()
                space.select_elements(places.T)
                dataset.write(h5s.create_simple((values.size,)), space, values.reshape(-1))

    def flush(self) -> None:
        self._file.commit()

    def close(self) -> None:
        """It holds nothing."""


def _strings(value: Any) -> Array | None:
    """As an object array, if the batch is made of `str` or `bytes`."""
    if isinstance(value, np.ndarray) and value.dtype.kind not in "OUT":
        return None
    first = value
    while isinstance(first, list | tuple | np.ndarray) and _length(first):
        first = first[0]
    if first is value or not isinstance(first, str | bytes):
        return None
    strings = np.array(value, object)
    for each in strings.flat:
        if not isinstance(each, str | bytes):
            raise ArgumentTypeError(
                f"a batch of text holds {each!r:.80}. Give each row one string, or equally many"
            )
    return strings


def _fixed_strings(batch: Batch) -> Array:
    if batch.nbytes and batch.dtype.kind != "S":
        raise ArgumentTypeError(f"a batch of {batch.dtype} does not suit a dataset of text")
    return host_array(batch).astype(object)


def _is_text(string: str | bytes) -> bool:
    if isinstance(string, str):
        return True
    try:
        return "\0" not in string.decode()
    except UnicodeDecodeError:
        return False


def _encoded(string: str | bytes) -> bytes:
    try:
        return string.encode(errors="surrogateescape") if isinstance(string, str) else bytes(string)
    except UnicodeEncodeError as error:
        raise UsageError(f"{string!r:.80} has no UTF-8 form: {error.reason}") from None


def _text(strings: Array, stored: Type | None) -> Array:
    encoded = list(map(_encoded, strings.flat))
    if stored is not None and not stored.hasobject:
        return np.array(encoded, bytes).reshape(strings.shape)
    for each in encoded:
        if b"\0" in each:
            raise UsageError(
                f"HDF5 text cannot hold the null character in {each!r:.80}. To store any bytes, "
                'give the Writer sample_shape=(None,) and dtype="uint8"'
            )
    return np.array(encoded, TEXT if stored is None else stored).reshape(strings.shape)


def _arrays(rows: list[Any], element: Type | None, chosen_dtype: bool) -> Array:
    rows = list(map(host_array, rows))
    for row in rows:
        if row.ndim != 1:
            raise UsageError(
                f"a variable-length value has one axis, and this batch holds one of shape "
                f"{row.shape}. Flatten each with reshape(-1), or write a key for each column"
            )
    # An empty list says nothing of the type, though NumPy calls it float64.
    telling = [row for row in rows if len(row)] or (rows if element is None else [])
    try:
        joined = np.concatenate(telling) if telling else np.empty(0, element)
    except TypeError as error:
        raise ArgumentTypeError(f"the rows of a batch have no common type: {error}") from None
    dtype = storable(h5py.vlen_dtype(joined.dtype if element is None else element))
    element = h5py.check_vlen_dtype(dtype)
    joined = host_array(castable(joined, element, chosen_dtype)).astype(element, copy=False)
    batch = np.empty(len(rows), dtype)
    for row, (start, stop) in enumerate(pairwise(offsets(list(map(len, rows))).tolist())):
        batch[row] = joined[start:stop]
    return batch


def _is_concatenated(value: Any) -> bool:
    """Whether it is `(values, offsets)`, as `ragged="concat"` gives."""
    if not isinstance(value, tuple) or len(value) != 2:
        return False
    if not all(getattr(each, "shape", None) for each in value) or len(value[1].shape) != 1:
        return False
    edges = host_array(value[1])
    if edges.dtype.kind not in "iu" or not len(edges) or (edges[1:] < edges[:-1]).any():
        return False
    return bool(edges[0] == 0 and edges[-1] == value[0].shape[0])


def _length(value: Any) -> int | None:
    if hasattr(value, "shape"):
        return value.shape[0] if len(value.shape) else None
    return len(value) if isinstance(value, list | tuple) else None
