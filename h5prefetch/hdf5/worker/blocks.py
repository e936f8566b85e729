"""Reads chunks through HDF5."""

import itertools
import math
from typing import Any

import msgspec
import numpy as np
from h5py import h5s, h5t
from numpy.typing import NDArray

from h5prefetch.chunks.grid import Shape, as_bytes, chunk_box
from h5prefetch.errors import Error
from h5prefetch.hdf5.requests import Emit, Node, Outcome, ReadChunks
from h5prefetch.hdf5.worker import library
from h5prefetch.hdf5.worker.library import Id
from h5prefetch.hdf5.worker.sources import OpenDataset, Sources
from h5prefetch.model import variable
from h5prefetch.storage.stamps import changed


def open_unchanged(sources: Sources, dataset: Node, shape: Shape) -> OpenDataset:
    try:
        source = sources.open(dataset)
    except Error:
        raise
    except library.FAULTS as error:
        raise library.explained(error) from None
    if source.shape + source.type.axes != shape:
        raise changed(dataset.file)
    return source


def read_box(sources: Sources, source: OpenDataset, start: Shape, extent: Shape) -> NDArray[Any]:
    """A box of a dataset whose array type, if it has one, is unfolded."""
    return _BoxReader(sources, source, source.type.dtype, source.type.memory).read(start, extent)


def read_chunks(request: ReadChunks, sources: Sources, buffer: Any, emit: Emit) -> None:
    source = open_unchanged(sources, request.dataset, request.shape)
    dtype, memory = source.type.dtype, source.type.memory
    if dtype.hasobject:
        memory = h5t.py_create(dtype := variable.fixed_members(dtype))
    reader, failures = _BoxReader(sources, source, dtype, memory), {}
    boxes = [chunk_box(request.shape, request.block, number) for number in request.numbers]
    itemsize = variable.fixed_members(source.type.element).itemsize
    edges = [0, *itertools.accumulate(math.prod(extent) * itemsize for _, extent in boxes)]
    shared = np.frombuffer(buffer, np.uint8) if edges[-1] <= len(buffer) else None
    for position, (box, (a, b)) in enumerate(zip(boxes, itertools.pairwise(edges), strict=True)):
        try:
            out = np.empty(b - a, np.uint8) if shared is None else shared[a:b]
            reader.read_into(*box, out)
        except (Error, *library.FAULTS) as error:
            out, failures[position] = np.empty(0, np.uint8), library.failure(error)
        if shared is None:
            emit(out.data)
    scope = sources.scope
    emit(msgspec.msgpack.encode(Outcome(failures, list(scope.stamps), scope.growing)))


class _BoxReader:
    """Memory starts as zeros, as in h5py: HDF5 leaves unwritten parts alone if told never to fill.

    Each box is a call of its own. Given their union, HDF5 would visit every chunk between them.
    """

    def __init__(self, sources: Sources, source: OpenDataset, dtype: Any, memory: Id) -> None:
        self._sources, self._source, self._dtype, self._memory = sources, source, dtype, memory
        self._rank, self._wanted = len(source.shape), source.space()
        self._places: dict[Shape, Id] = {}

    def read(self, start: Shape, extent: Shape) -> NDArray[Any]:
        rank = self._rank
        self._read(start[:rank], extent[:rank], out := np.zeros(extent[:rank], self._dtype))
        inner: Any = [slice(a, a + n) for a, n in zip(start[rank:], extent[rank:], strict=True)]
        box: NDArray[Any] = out[(..., *inner)]
        return box

    def read_into(self, start: Shape, extent: Shape, out: NDArray[np.uint8]) -> None:
        if self._source.type.axes:
            out[:] = as_bytes(np.ascontiguousarray(self.read(start, extent)))
        else:
            out.fill(0)
            self._read(start, extent, out.view(self._dtype).reshape(extent))

    def _read(self, start: Shape, extent: Shape, out: NDArray[Any]) -> None:
        if self._rank:
            self._wanted.select_hyperslab(start, (1,) * self._rank, block=extent)
        if extent not in self._places:
            self._places[extent] = h5s.create_simple(extent or (1,))
        self._source.read(self._sources, self._wanted, self._places[extent], out, self._memory)
