"""One selection of one dataset into GPU memory, through a fixed amount of host memory."""

import contextlib
from collections.abc import Iterator
from itertools import cycle, pairwise, product
from math import prod
from typing import Any

import numpy as np

from h5prefetch.errors import DeviceError, MissingPackageError, UsageError
from h5prefetch.gpu import arrays, frameworks
from h5prefetch.gpu.cuda import Gpu
from h5prefetch.gpu.device_array import DeviceArray, check_dtype
from h5prefetch.gpu.segment import Pins
from h5prefetch.gpu.streams import Stream
from h5prefetch.model.selection import Pick, Span
from h5prefetch.planner.geometry import Geometry
from h5prefetch.storage.kvikio_library import GUEST_THREADS
from h5prefetch.storage.kvikio_reader import KvikioReader
from h5prefetch.system.memory import HostSegment
from h5prefetch.transfer.selection import Selection

STAGING_BYTES = 64 << 20
"""The size of each of two buffers: one is uploaded while the other is decoded into."""
_MOST_RUNS = 4096
"""A tile is uploaded one run of bytes at a time. Past this, decoding chunks again is cheaper.
So many elements must fit a buffer."""

Tile = tuple[range, ...]
"""Positions in the result, along each of the dataset's axes."""


def read_to_device(selection: Selection, device: Any, output: str, out: Any) -> Any:
    result = out
    if out is None:
        gpu = Gpu.find(device, output)
        frameworks.load(output)
        check_dtype(selection.dtype)
        result = arrays.allocate(selection.shape, selection.dtype, output, gpu)
    target = arrays.device_view(result, writable=True)
    selection.check_out(target.shape, target.dtype)
    if str(device) != "cuda" and Gpu.find(device) is not target.gpu:
        raise UsageError(f"out is on {target.gpu}, but device is {device}; leave device out")
    if target.nbytes:
        # Work that is still queued may use this memory, as `out` or as an array since freed.
        target.gpu.synchronize(target.stream)
        if not _read_directly(selection, target):
            _read_staged(selection, target)
    return arrays.adopt(target, output) if out is None and output == "jax" else result


def _read_directly(selection: Selection, target: DeviceArray) -> bool:
    offset = selection.file_offset(selection.geometry)
    if offset is None or selection.remote:
        return False
    try:
        kvikio = KvikioReader(1, min(selection.threads, GUEST_THREADS))
    except MissingPackageError:
        return False
    with contextlib.closing(kvikio):
        kvikio.read(selection.layout.file, [offset], [target.view(0, target.nbytes)])
    return True


def _read_staged(selection: Selection, target: DeviceArray) -> None:
    geometry, size = selection.geometry, min(STAGING_BYTES, target.nbytes)
    with contextlib.ExitStack() as stack:
        buffers = [_staging(stack, target.gpu, size) for _ in range(1 + (size < target.nbytes))]
        for tile, (memory, stream) in zip(_tiles(geometry), cycle(buffers)):
            stream.synchronize()
            selection.fill(memory, tuple(map(_pick, geometry.cut.picks, tile)))
            starts, nbytes = _runs(tile, geometry.cell, target.dtype.itemsize)
            for number, start in enumerate(starts):
                source = memory.pointer + number * nbytes
                target.gpu.copy_to_device(target.pointer + start, source, nbytes, stream.handle)


def _staging(stack: contextlib.ExitStack, gpu: Gpu, size: int) -> tuple[HostSegment, Stream]:
    memory = stack.enter_context(contextlib.closing(HostSegment.private(size)))
    pins = stack.enter_context(contextlib.closing(Pins(gpu, memory)))
    with contextlib.suppress(DeviceError):  # Copies still work, and merely wait.
        pins.pin(0, size)
    stream = stack.enter_context(contextlib.closing(Stream(gpu)))
    stack.callback(stream.synchronize)
    return memory, stream


def _tiles(geometry: Geometry) -> Iterator[Tile]:
    """Boxes that cover the result and each fit a buffer. They keep chunks whole where they can."""
    cell, runs = geometry.cell, 1
    cuts = [[range(length)] for length in cell]
    for axis, pick in enumerate(geometry.cut.picks):
        fitting = STAGING_BYTES // (runs * prod(cell[axis + 1 :]) * geometry.dtype.itemsize)
        if fitting >= cell[axis]:
            break
        chunk = min(geometry.block[axis], cell[axis])
        tallest = max(1, min(chunk, _MOST_RUNS // runs))
        step = fitting // chunk * chunk or max(fitting, tallest)
        aligned = isinstance(pick, range) and pick.step == 1 and step % chunk == 0
        first = step - (pick[0] % chunk if aligned else 0)
        edges = [0, *range(first, cell[axis], step), cell[axis]]
        cuts[axis] = [range(a, b) for a, b in pairwise(edges)]
        if step <= fitting:
            break
        runs *= step
    return product(*cuts)


def _pick(pick: range | tuple[int, ...], positions: range) -> Pick:
    part = pick[positions.start : positions.stop]
    if isinstance(part, range):
        return Span(part.start, part.stop if part.stop >= 0 else None, part.step)
    return part


def _runs(tile: Tile, cell: tuple[int, ...], itemsize: int) -> tuple[list[int], int]:
    """Where in the result each of a tile's runs of bytes starts, and the length of one."""
    partial = [axis for axis, length in enumerate(cell) if len(tile[axis]) < length]
    if not partial:
        return [0], prod(cell) * itemsize
    last = partial[-1]
    starts: Any = np.zeros(1, np.int64)
    for axis in range(last + 1):
        positions = tile[axis] if axis < last else tile[axis][:1]
        starts = np.add.outer(starts * cell[axis], positions).ravel()
    inner = prod(cell[last + 1 :]) * itemsize
    return (starts * inner).tolist(), len(tile[last]) * inner
