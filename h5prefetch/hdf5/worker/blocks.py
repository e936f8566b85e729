"""Reads and lists chunks."""

import itertools
from typing import Any

import msgspec
import numpy as np
from h5py import h5s, h5t
from numpy.typing import NDArray

from h5prefetch.chunks.grid import Shape, as_bytes, chunk_box, chunk_counts
from h5prefetch.errors import Error, Failure
from h5prefetch.hdf5.requests import Emit, Node, Outcome, Read
from h5prefetch.hdf5.worker import library
from h5prefetch.hdf5.worker.library import Id
from h5prefetch.hdf5.worker.sources import OpenDataset, Sources
from h5prefetch.model import variable
from h5prefetch.storage.stamps import changed

_CHUNKS_A_FRAME = 8192


def open_unchanged(sources: Sources, dataset: Node, shape: Shape) -> OpenDataset:
    source = sources.open(dataset)
    if source.shape + source.type.axes != shape:
        raise changed(dataset.file)
    return source


def read_box(
    sources: Sources, source: OpenDataset, start: Shape, extent: Shape, fixed: bool = False
) -> NDArray[Any]:
    """A box of a dataset whose array type, if it has one, is unfolded.

    With `fixed`, it leaves out a compound's variable-length members.
    """
    rank, dtype, memory = len(source.shape), source.type.dtype, source.type.memory
    if fixed and dtype.hasobject:
        memory = h5t.py_create(dtype := variable.fixed_members(dtype))
    # Zeros, as in h5py: HDF5 leaves unwritten parts alone when the fill time is "never".
    out = np.zeros(extent[:rank], dtype)
    wanted = source.space()
    if rank:
        wanted.select_hyperslab(start[:rank], (1,) * rank, block=extent[:rank])
    source.read(sources, wanted, h5s.create_simple(extent[:rank] or (1,)), out, memory)
    inner: Any = [slice(a, a + n) for a, n in zip(start[rank:], extent[rank:], strict=True)]
    box: NDArray[Any] = out[(..., *inner)]
    return box


def read_chunks(request: Read, sources: Sources, emit: Emit) -> None:
    failures = {}
    for position, number in enumerate(request.numbers):
        frame: Any = b""
        try:
            frame = _chunk(request, sources, number)
        except Error as error:
            failures[position] = Failure.of(error)
        except library.FAULTS as error:
            failures[position] = Failure.of(library.explained(error))
        emit(frame)
    scope = sources.scope
    emit(msgspec.msgpack.encode(Outcome(failures, list(scope.stamps), scope.growing)))


def list_chunks(dataset: Id, emit: Emit) -> None:
    chunks = dataset.get_create_plist().get_chunk()
    counts = chunk_counts(dataset.shape, chunks)
    pending: list[Any] = []

    def visit(chunk: Any) -> None:
        pending.append(chunk)
        if len(pending) == _CHUNKS_A_FRAME:
            _emit_chunks(pending, chunks, counts, emit)
            pending.clear()

    dataset.chunk_iter(visit)
    if pending:
        _emit_chunks(pending, chunks, counts, emit)


def _chunk(request: Read, sources: Sources, number: int) -> Any:
    source = open_unchanged(sources, request.dataset, request.shape)
    box = read_box(sources, source, *chunk_box(request.shape, request.block, number), fixed=True)
    return as_bytes(np.ascontiguousarray(box)).data


def _emit_chunks(found: list[Any], chunks: Shape, counts: Shape, emit: Emit) -> None:
    starts, masks, offsets, sizes = zip(*found, strict=True)
    flat = np.fromiter(itertools.chain.from_iterable(starts), np.uint64, len(found) * len(chunks))
    places = flat.reshape(len(found), -1) // np.array(chunks, np.uint64)
    # A writer may have stored chunks beyond the extent that it has published.
    inside = (places < np.array(counts, np.uint64)).all(axis=1)
    if not inside.any():
        return
    numbers = np.ravel_multi_index(tuple(places[inside].astype(np.int64).T), counts)
    emit(as_bytes(np.asarray(numbers, np.int64)).data)
    for column in (offsets, sizes, masks):
        array = np.fromiter(column, np.uint64, len(found))[inside]
        emit(as_bytes(array.astype(np.min_scalar_type(array.max()))).data)
