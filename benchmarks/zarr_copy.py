"""A peer that converts first: tensorstore over Zarr, with a row in each inner chunk."""

import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import tensorstore

from benchmarks.timing import check, consume, shuffled
from benchmarks.workloads import Array, Single

_SHARD_BYTES = 256 << 20
_READS = 32
"""In flight, as for the daemon."""


def convert(workload: Single, folder: Path) -> list[Path]:
    """Write the copy, uncompressed, and give its shards."""
    row = [1, *workload.sample_shape]
    with h5py.File(workload.path) as file:
        data = file["data"]
        depth = data.chunks[workload.axis] if data.chunks else 1
        step = depth * max(1, _SHARD_BYTES * workload.count // (depth * data.nbytes))
        layout = tensorstore.ChunkLayout(read_chunk_shape=row, write_chunk_shape=[step, *row[1:]])
        shape = [workload.count, *row[1:]]
        store = _open(folder, create=True, dtype=data.dtype, shape=shape, chunk_layout=layout)
        for start in range(0, workload.count, step):
            rows = slice(start, min(start + step, workload.count))
            store[rows] = np.moveaxis(data[workload.along(rows)], workload.axis, 0)
    return [path for path in (folder / "c").rglob("*") if path.is_file()]


def rate(workload: Single, folder: Path, budget: int, epochs: int) -> float:
    """Samples a second, with half of the budget read ahead and half as tensorstore's cache."""
    context = {
        "file_io_concurrency": {"limit": _READS},
        "cache_pool": {"total_bytes_limit": budget // 2},
    }
    store = _open(folder, context=tensorstore.Context(context), recheck_cached=False)
    order = [rows for epoch in range(epochs) for rows in shuffled(workload, workload.batch, epoch)]
    check(workload, "tensorstore", order[0], [store[order[0]].read().result()])
    ahead = max(2, budget // 2 * workload.samples // (workload.batch * workload.nbytes))
    start = time.perf_counter()
    samples = sum(consume([values]) for values in _read_ahead(store, order, ahead))
    return samples / (time.perf_counter() - start)


def _open(folder: Path, **options: Any) -> Any:
    spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": str(folder)}}
    return tensorstore.open(spec, **options).result()


def _read_ahead(store: Any, order: list[Array], ahead: int) -> Iterator[Array]:
    reads: deque[Any] = deque()
    for rows in order:
        reads.append(store[rows].read())
        if len(reads) == ahead:
            yield reads.popleft().result()
    yield from (read.result() for read in reads)
