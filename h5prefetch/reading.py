"""`read`: a whole dataset, or a selection of it, in one array. It runs in the caller's process."""

import contextlib
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from h5prefetch import dtypes, values
from h5prefetch.arrays import Array
from h5prefetch.client.fields import encode_name
from h5prefetch.client.files import Path, working_directory
from h5prefetch.errors import ArgumentTypeError, UsageError
from h5prefetch.hdf5.catalog import Catalog
from h5prefetch.hdf5.local import LocalWorker
from h5prefetch.hdf5.posix_reader import PosixReader
from h5prefetch.hdf5.store import Store
from h5prefetch.layout import Layout
from h5prefetch.memory.host import Region
from h5prefetch.outputs import host_converter, resolve
from h5prefetch.planning.demand import Pieces
from h5prefetch.planning.geometry import UNIT_BYTES
from h5prefetch.planning.table import Table
from h5prefetch.selection import View, parse_select
from h5prefetch.status import Tally
from h5prefetch.transfer.decoder import Decoder, Destination

_PASS_BYTES = 1 << 20


def read(
    file: Path,
    path: str | bytes,
    select: Any = None,
    *,
    device: Any = "cpu",
    output: str | None = None,
    out: Any = None,
) -> Any:
    """Read and decode a dataset in parallel.

    Args:
        select: A slice, integer or index list for each axis. Each list acts on its own axis.
        device: "cuda" or "cuda:N" reads into GPU memory.
        output: "numpy", "torch", "cupy" or "jax". By default NumPy, or CuPy on a GPU.
        out: An array of the result's shape and type to read into, which is then returned.
    """
    name, _ = resolve(output, device)
    layout = describe(file, path)
    dtype = dtypes.native(dtypes.decode(layout.dtype))
    table = _table(layout, select, dtype)
    shape = table.geometries[0].cut.row_shape
    if dtype.hasobject:
        memory = Region(np.empty(0, np.uint8))
        _fill(table, memory)
        packed = memory.array(0, table.geometries[0].cell, dtype).ravel().tolist()
        return values.unpack_array(packed, dtype, shape)
    convert = host_converter(name)
    array = np.empty(shape, dtype) if out is None else _host_view(out, shape, dtype)
    _fill(table, Region(array.reshape(-1).view(np.uint8)))
    return convert(array) if out is None else out


def describe(file: Path, path: str | bytes) -> Layout:
    cwd = working_directory()
    absolute = os.path.join(cwd, os.path.expanduser(os.fsencode(file)))
    matches = Catalog(LocalWorker()).describe([absolute], [encode_name(path)], cwd)
    if len(matches) > 1:
        raise UsageError(f"{path!r} matches {len(matches)} datasets; name one, or use a Dataset")
    return matches[0].layout


def _table(layout: Layout, select: Any, dtype: np.dtype[Any]) -> Table:
    """The selection as the single row of a table, so that it takes a loader's own path."""
    table = Table([layout], View((), parse_select(select), dtypes.encode(dtype)))
    table.bind(table.sources)
    return table


def _fill(table: Table, memory: Region) -> None:
    layout, geometry = table.sources[0].layout, table.geometries[0]
    threads = len(os.sched_getaffinity(0))
    with contextlib.closing(PosixReader(max_open=1)) as reader:
        store = Store(LocalWorker(), reader, threads)

        def read_bytes(number: int) -> None:
            start = number * 4 * UNIT_BYTES
            reader.read(layout.file, [layout.offset + start], [memory.view(start, 4 * UNIT_BYTES)])

        def decode(number: int) -> None:
            decoder, unit, zero = Decoder(store, _PASS_BYTES, Tally()), [number], [0]
            pieces = Pieces(np.array(unit), np.array(zero), np.array(zero))
            decoder.visit(table, pieces.unit, [Destination(pieces, memory)])
            for error in decoder.errors.values():
                raise error

        if geometry.direct:
            _in_parallel(read_bytes, -(-geometry.row_bytes // (4 * UNIT_BYTES)), 2 * threads)
        else:
            _in_parallel(decode, geometry.units, 2 * threads)


def _in_parallel(work: Callable[[int], None], count: int, threads: int) -> None:
    pool = ThreadPoolExecutor(threads, "h5prefetch-read")
    try:
        list(pool.map(work, range(count)))
    finally:
        pool.shutdown(cancel_futures=True)


def _host_view(out: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    if not hasattr(out, "__array__"):
        raise ArgumentTypeError(f"out must be an array, not {type(out).__name__}")
    array = np.asarray(out)
    if (array.shape, array.dtype) != (shape, dtype):
        raise UsageError(
            f"out is {array.dtype} of shape {array.shape}; it must be {dtype} of shape {shape}"
        )
    if not (array.flags.c_contiguous and array.flags.writeable):
        raise UsageError("out must be writable and C-contiguous")
    return array
