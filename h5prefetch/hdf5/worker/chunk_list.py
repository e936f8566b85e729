"""Lists a dataset's stored chunks.

HDF5 reads the nodes of an index one after another, and they lie all over the file. So in h5py's
default format, a B-tree of version 1, many nodes are read at once here. From the first one that is
unusual or unsound, HDF5 takes over.
"""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from h5prefetch.chunks.grid import Shape, as_bytes, chunk_counts
from h5prefetch.hdf5.requests import Emit, Node
from h5prefetch.hdf5.worker.files import Files
from h5prefetch.hdf5.worker.headers import LAYOUT, Headers
from h5prefetch.hdf5.worker.library import Id
from h5prefetch.model.arrays import Array
from h5prefetch.model.urls import is_url
from h5prefetch.storage.local import OpenFile

_CHUNKS_A_FRAME = 8192
_CHILDREN = 64
"""The most in a node, in every file that `Headers` reads."""
_MOST_LEVELS = 10


def list_chunks(files: Files, node: Node, emit: Emit) -> None:
    dataset = files.object(node)
    chunk = dataset.get_create_plist().get_chunk()
    counts, listed = chunk_counts(dataset.shape, chunk), 0
    # A remote file fetches a node's children by itself, when HDF5 reads it.
    if not is_url(node.file.path) and (headers := files.headers(node.file)):
        with (
            contextlib.suppress(OSError, ValueError),
            contextlib.closing(OpenFile(node.file)) as file,
        ):
            for numbers, *columns in _Tree(file, headers, node.address, counts).chunks():
                _emit(numbers, columns, emit)
                listed += len(numbers)
            return
    _list_with_hdf5(dataset, chunk, counts, listed, emit)


class _Tree:
    """Raises ValueError or OSError for whatever it leaves to HDF5."""

    def __init__(self, file: OpenFile, headers: Headers, dataset: int, counts: Shape) -> None:
        # To the tree, the bytes of an element are one more axis.
        self._file, self._headers, self._counts = file, headers, (*counts, 1)
        messages, _ = headers.object(dataset) or ([], None)
        body, axes = dict(messages).get(LAYOUT, b""), len(self._counts)
        # The layout's version, the kind of storage, and the axes; then the root and the chunk.
        if body[:3] != bytes((3, 2, axes)):
            raise ValueError("the index is of another kind")
        self._root = np.frombuffer(body, "<i8", 1, 3)
        self._chunk = np.frombuffer(body, "<u4", axes, 11)
        key = [("size", "<u4"), ("mask", "<u4"), ("start", "<i8", (axes,))]
        entries = ("entries", [("key", key), ("address", "<i8")], (_CHILDREN,))
        head = [("signature", "S5"), ("level", "u1"), ("count", "<u2"), ("siblings", "V16")]
        self._node = np.dtype([*head, entries, ("closing", key)])

    def chunks(self) -> Iterator[tuple[Array, Array, Array, Array]]:
        """Numbers, offsets, sizes and filter masks, in the order that HDF5 lists them."""
        last = -1
        for entries in self._below(self._root, None):
            keys = entries["key"]
            places = keys["start"] // self._chunk
            numbers = np.asarray(np.ravel_multi_index(tuple(places.T), self._counts))
            # This also ends the walk of a tree that holds a node many times over.
            if (np.diff(numbers, prepend=last) <= 0).any():
                raise ValueError("the chunks are out of order")
            last = numbers[-1]
            yield numbers, entries["address"], keys["size"], keys["mask"]

    def _below(self, addresses: Array, level: int | None) -> Iterator[Array]:
        """The entries of the leaves under these nodes."""
        step = _CHUNKS_A_FRAME // _CHILDREN
        for first in range(0, len(addresses), step):
            nodes = self._read(addresses[first : first + step])
            level = int(nodes["level"][0]) if level is None else level
            sound = (nodes["signature"] == b"TREE\1") & (nodes["level"] == level)
            sound &= level < _MOST_LEVELS
            if not (sound & (nodes["count"] > 0) & (nodes["count"] <= _CHILDREN)).all():
                raise ValueError("a node is unsound")
            keys = np.column_stack([nodes["entries"]["key"], nodes["closing"]])
            used = np.arange(_CHILDREN + 1) <= nodes["count"][:, None]
            if (keys["start"][used] % self._chunk).any():
                raise ValueError("a key lies between chunks")
            entries = nodes["entries"][np.arange(_CHILDREN) < nodes["count"][:, None]]
            if not ((entries["address"] > 0) & (entries["address"] < self._headers.end)).all():
                raise ValueError("an address is outside the file")
            yield from self._below(entries["address"], level - 1) if level else [entries]

    def _read(self, addresses: Array) -> Array:
        if addresses.min() < 0 or addresses.max() > self._headers.end - self._node.itemsize:
            raise ValueError("a node is outside the file")
        return self._file.read_each(addresses, self._node.itemsize).view(self._node)


def _list_with_hdf5(dataset: Id, chunk: Shape, counts: Shape, skipped: int, emit: Emit) -> None:
    pending: list[Any] = []
    seen = itertools.count()

    def visit(found: Any) -> None:
        if next(seen) >= skipped:
            pending.append(found)
        if len(pending) == _CHUNKS_A_FRAME:
            _emit_found(pending, chunk, counts, emit)
            pending.clear()

    dataset.chunk_iter(visit)
    if pending:
        _emit_found(pending, chunk, counts, emit)


def _emit_found(found: list[Any], chunk: Shape, counts: Shape, emit: Emit) -> None:
    starts, masks, offsets, sizes = zip(*found, strict=True)
    flat = np.fromiter(itertools.chain.from_iterable(starts), np.uint64, len(found) * len(chunk))
    places = flat.reshape(len(found), -1) // np.array(chunk, np.uint64)
    # A writer may have stored chunks beyond the extent that it has published.
    inside = (places < np.array(counts, np.uint64)).all(axis=1)
    if inside.any():
        numbers = np.ravel_multi_index(tuple(places[inside].astype(np.int64).T), counts)
        columns = (np.fromiter(each, np.uint64, len(found)) for each in (offsets, sizes, masks))
        _emit(np.asarray(numbers), [column[inside] for column in columns], emit)


def _emit(numbers: Array, columns: list[Array], emit: Emit) -> None:
    emit(as_bytes(np.ascontiguousarray(numbers, np.int64)).data)
    for column in columns:
        emit(as_bytes(column.astype(np.min_scalar_type(column.max()))).data)
