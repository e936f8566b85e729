"""Moves rows from one place in GPU memory to another: with a CuPy kernel, or by the driver."""

import logging
from itertools import pairwise
from math import gcd
from typing import Any

import numpy as np

from h5prefetch.errors import DeviceError
from h5prefetch.gpu.cuda import Gpu
from h5prefetch.gpu.device_array import DeviceArray
from h5prefetch.gpu.streams import Stream
from h5prefetch.model.arrays import Array, run_edges

log = logging.getLogger(__name__)

_WORDS = {1: "unsigned char", 2: "unsigned short", 4: "unsigned", 8: "uint2", 16: "uint4"}
_THREADS, _MOST_BLOCKS = 256, 1 << 16
# Indexing in CuPy would take a temporary as large as the batch, outside the budget.
_KERNEL = """
extern "C" __global__ void move_rows(
    WORD *target, const WORD *source, const long long *rows, long long count, long long width
) {
    long long first = (long long)blockIdx.x * blockDim.x + threadIdx.x;
    for (long long i = first; i < count * width; i += (long long)gridDim.x * blockDim.x) {
        long long row = i / width, word = i - row * width;
        target[rows[row] * width + word] = source[rows[count + row] * width + word];
    }
}
"""


class DriverMover:
    """One copy for each run of neighbouring rows."""

    least_row_bytes = 8 << 10
    """Smaller rows are sooner uploaded again than moved."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu

    def move(
        self, target: int, to: Array, source: int, rows: Array, row_bytes: int, stream: Stream
    ) -> None:
        """Copy `rows` of `source` to the rows `to` of `target`, in the order of `stream`.

        `to` and `rows` are int64, and both pointers are aligned to 16 bytes.
        """
        serial = np.arange(len(rows))
        edges = np.union1d(run_edges(to - serial), run_edges(rows - serial))
        targets, sources = (target + to * row_bytes).tolist(), (source + rows * row_bytes).tolist()
        for a, b in pairwise(edges.tolist()):
            self._gpu.copy_on_device(targets[a], sources[a], (b - a) * row_bytes, stream.handle)


class KernelMover(DriverMover):
    least_row_bytes = 1

    def __init__(self, gpu: Gpu) -> None:
        import cupy

        super().__init__(gpu)
        self._cupy: Any = cupy
        # Not `with`: going back to GPU 0 afterwards would make a context there.
        cupy.cuda.Device(gpu.index).use()
        self._kernels = {
            size: cupy.RawKernel(_KERNEL.replace("WORD", word), "move_rows")
            for size, word in _WORDS.items()
        }

    def move(
        self, target: int, to: Array, source: int, rows: Array, row_bytes: int, stream: Stream
    ) -> None:
        word = gcd(row_bytes, 16)
        width = row_bytes // word
        blocks = min(_MOST_BLOCKS, -(-len(rows) * width // _THREADS))
        self._cupy.cuda.Device(self._gpu.index).use()
        # CuPy reuses the index's memory only on this stream, and so only behind the kernel.
        with self._cupy.cuda.ExternalStream(stream.handle, self._gpu.index):
            index = self._cupy.asarray(np.concatenate([to, rows]))
            pointers, sizes = map(np.uint64, (target, source)), map(np.int64, (len(rows), width))
            self._kernels[word]((blocks,), (_THREADS,), (*pointers, index, *sizes))


def best_mover(gpu: Gpu) -> DriverMover:
    """The kernel, if it moves rows rightly here. CuPy can import and still lack its compiler."""
    try:
        mover = KernelMover(gpu)
        _prove(mover, gpu)
    except Exception as error:
        log.info("the device cache keeps only large rows, since CuPy does not work: %s", error)
        return DriverMover(gpu)
    return mover


def _prove(mover: DriverMover, gpu: Gpu) -> None:
    values, stream = np.arange(48, dtype=np.uint8).reshape(3, 16), Stream(gpu)
    source, target = DeviceArray.from_host(gpu, values), DeviceArray.empty(gpu, (3, 16), np.uint8)
    rows = np.array([2, 0, 1])
    mover.move(target.pointer, np.arange(3), source.pointer, rows, 16, stream)
    stream.synchronize()
    if not np.array_equal(target.to_host(), values[rows]):
        raise DeviceError("a trial gather gave the wrong rows")
