"""Reads chunks and variable-length values through HDF5."""

import itertools
import math
from typing import Any

import msgspec
import numpy as np
from h5py import h5d, h5s, h5t
from numpy.typing import NDArray

from h5prefetch.chunks.grid import Shape, as_bytes, chunk_box, damage
from h5prefetch.errors import AccessError, Error, Failure, UnsupportedError
from h5prefetch.hdf5.requests import Emit, Node, Outcome, ReadChunks, ReadValues
from h5prefetch.hdf5.worker import library
from h5prefetch.hdf5.worker.library import Id
from h5prefetch.hdf5.worker.sources import OpenDataset, Sources, Virtual
from h5prefetch.model import values, variable
from h5prefetch.model.arrays import Array, run_edges
from h5prefetch.model.members import Members
from h5prefetch.storage.stamps import changed

_SAMPLED_ELEMENTS = 16
_GUESSED_ELEMENT_BYTES = 256


def _open_unchanged(sources: Sources, request: ReadChunks | ReadValues) -> OpenDataset:
    try:
        source = sources.open(request.dataset)
    except Error:
        raise
    except library.FAULTS as error:
        raise library.explained(error) from None
    if source.shape + source.type.axes != request.shape:
        raise changed(request.dataset.file)
    return source


def read_box(sources: Sources, source: OpenDataset, start: Shape, extent: Shape) -> NDArray[Any]:
    """A box of a dataset whose array type, if it has one, is unfolded."""
    return _BoxReader(sources, source, source.type.dtype, source.type.memory).read(start, extent)


def read_element(sources: Sources, source: OpenDataset, number: int) -> Any:
    shape = source.shape + source.type.axes
    start, one = chunk_box(shape, (1,) * len(shape), number)
    return read_box(sources, source, start, one).flat[0]


def answer(request: ReadChunks | ReadValues, sources: Sources, buffer: Any, emit: Emit) -> None:
    source = _open_unchanged(sources, request)
    if isinstance(request, ReadChunks):
        failures = _read_chunks(request, sources, source, buffer, emit)
    else:
        failures = _read_values(request, sources, source, emit)
    scope = sources.scope
    emit(msgspec.msgpack.encode(Outcome(failures, list(scope.stamps), scope.growing)))


def _read_chunks(
    request: ReadChunks, sources: Sources, source: OpenDataset, buffer: Any, emit: Emit
) -> dict[int, Failure]:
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
    return failures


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


def obstacle(file: Id, dataset: Id) -> str:
    """Why references cannot be followed directly, given how the file was created."""
    if file.get_sizes() != (8, 8):
        return "its file has addresses of an unusual size"
    creation = dataset.get_create_plist()
    if creation.fill_value_defined() != h5d.FILL_VALUE_USER_DEFINED:
        return ""
    if variable.is_text(dataset.dtype):
        creation.get_fill_value(fill := np.zeros(1, dataset.dtype))
        if not fill[0]:
            return ""  # As in every netCDF file.
    return "it has a fill value of variable length"


def mean_bytes(sources: Sources, node: Node, shape: Shape) -> int:
    """The packed size of a few values, from all over. `shuffle="chunks"` depends on it."""
    source, count = sources.open(node), math.prod(shape)
    samples = min(count, _SAMPLED_ELEMENTS)
    sizes = []
    for i in range(samples):
        try:
            element = read_element(sources, source, (2 * i + 1) * count // (2 * samples))
        except (AccessError, UnsupportedError):
            raise
        except (*library.FAULTS, ImportError):
            continue  # The loop that needs this element will hear of it.
        sizes.append(len(values.pack(element)))
    return math.ceil(np.mean(sizes)) if sizes else _GUESSED_ELEMENT_BYTES


def _read_values(
    request: ReadValues, sources: Sources, source: OpenDataset, emit: Emit
) -> dict[int, Failure]:
    numbers, inner = np.frombuffer(request.places, np.int64).reshape(2, -1)
    failures: dict[int, Failure] = {}

    for start in range(0, len(numbers), request.at_once):
        found, left = [], [(start, min(start + request.at_once, len(numbers)))]
        while left:  # A fault is narrowed down to its own values.
            first, stop = left.pop()
            try:
                found += _read(sources, source, request, numbers[first:stop], inner[first:stop])
            except (Error, *library.FAULTS) as error:
                if stop - first == 1:
                    failures[first] = library.failure(error)
                    found.append(b"")
                else:
                    left += ((first + stop) // 2, stop), (first, (first + stop) // 2)
        emit(as_bytes(np.array(list(map(len, found)), np.int64)).data)
        emit(b"".join(found))
    return failures


def _read(
    sources: Sources, source: OpenDataset, request: ReadValues, numbers: Array, inner: Array
) -> list[bytes]:
    if numbers[0] < 0 or numbers[-1] >= math.prod(request.shape):
        raise damage("its reference leads nowhere")
    stored, dtype = source.type, source.type.element
    points, within = np.divmod(numbers, math.prod(stored.axes))
    edges = run_edges(points)
    found = _points(sources, source, points[edges[:-1]]).reshape(len(edges) - 1, -1)
    found = found[np.arange(len(found)).repeat(np.diff(edges)), within]
    if request.member is not None:
        members = Members.find(request.member, dtype, request.dataset)
        dtype = members.dtype
        found = members.take(found, dtype).reshape(len(found), -1)[np.arange(len(found)), inner]
    return variable.to_bytes(found, dtype)


def _points(sources: Sources, source: OpenDataset, points: Array) -> Array:
    shape, out = source.shape, np.zeros(len(points), source.type.dtype)
    if not shape or not isinstance(source, Virtual):
        wanted = source.space()
        if shape:
            wanted.select_elements(np.column_stack(np.unravel_index(points, shape)))
        source.read(sources, wanted, h5s.create_simple((len(points),)), out, source.type.memory)
        return out
    # Mappings are followed for boxes alone, so each run along the last axis is a read.
    ones, runs = (1,) * len(shape), points + points // shape[-1] - np.arange(len(points))
    for a, b in itertools.pairwise(run_edges(runs).tolist()):
        wanted, start = source.space(), chunk_box(shape, ones, int(points[a]))[0]
        wanted.select_hyperslab(start, ones, block=(*ones[1:], b - a))
        source.read(sources, wanted, h5s.create_simple((b - a,)), out[a:b], source.type.memory)
    return out
